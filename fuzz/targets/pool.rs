//! See [`fencepool_fuzz::pool`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(pool);
