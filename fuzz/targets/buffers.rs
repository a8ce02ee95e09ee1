//! See [`fencepool_fuzz::buffers`].
#![cfg_attr(fuzzing, no_main)]
fencepool_fuzz::target!(buffers);
