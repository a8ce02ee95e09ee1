//! See [`fencepool_fuzz::profiler`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(profiler);
