//! See [`fencepool_fuzz::rmm`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(rmm);
