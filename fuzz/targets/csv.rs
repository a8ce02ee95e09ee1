//! See [`fencepool_fuzz::csv`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(csv);
