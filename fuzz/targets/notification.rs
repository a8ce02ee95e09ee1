//! See [`fencepool_fuzz::notification`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(notification);
