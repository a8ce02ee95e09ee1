//! Typed buffers that work wherever cudarc takes a device pointer or a host slice.
//!
//! | file | job |
//! |---|---|
//! | `queue`, `growable`, `home` | Allocating, resizing, and what a buffer keeps of its queue |
//! | `buffer`, `view`, `pinned` | What the user holds |
//! | `tracked` | Declaring a use of some bytes, on any stream |
//! | `uses` | Which earlier uses it has to follow, in captures and outside them |
//! | `lent` | Uses that each record an event |
//! | `refusal` | Failing a use, where cudarc takes no error |

mod buffer;
mod growable;
mod home;
mod lent;
mod pinned;
mod queue;
mod refusal;
mod tracked;
mod uses;
mod view;

pub use buffer::CudaBuffer;
pub use pinned::{PinnedBuffer, Staging};
pub use queue::CudaQueue;
pub use view::{CudaView, CudaViewMut, KernelArgument};
