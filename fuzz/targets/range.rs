//! See [`fencepool_fuzz::range`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(range);
