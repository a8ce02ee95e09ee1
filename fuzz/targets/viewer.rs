//! See [`fencepool_fuzz::viewer`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(viewer);
