//! The CUDA and HIP backends on the driver doubles. `./tasks gpu` builds those and runs this.

mod backend;
mod branches;
mod contracts;
mod events;
mod foreign;
mod graph_memory;
mod graphs;
mod growable;
mod neighbours;
mod pages;
mod pools;
mod process;
mod replay;
mod rig;
mod sleep;
mod typed;
