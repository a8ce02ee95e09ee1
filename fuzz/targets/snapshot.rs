//! See [`fencepool_fuzz::snapshot`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(snapshot);
