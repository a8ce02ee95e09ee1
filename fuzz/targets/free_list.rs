//! See [`fencepool_fuzz::free_list`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(free_list);
