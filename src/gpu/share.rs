//! Opening a pool's memory to other GPUs and to network cards.

use crate::{Device, Pool, Result};

impl Pool {
    /// Lets kernels on `peer` read and write this pool's memory: what it has now, and all that it
    /// obtains later. Enabling peer access on the context does not do that for pages.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `peer` is another vendor's, or has no way to
    /// this device's memory. Otherwise whatever the driver reports; the call can then be repeated.
    pub fn allow_peer(&self, peer: &Device) -> Result<()> {
        self.core.memories().try_for_each(|memory| memory.allow_peer(&*peer.state.backend))
    }

    /// Makes sure that a network card can register this pool's memory for GPUDirect RDMA: what it has
    /// now, and all that it obtains later. Keep a buffer alive for as long as it is registered.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot do that for this memory.
    pub fn allow_rdma(&self) -> Result<()> {
        self.core.memories().try_for_each(|memory| memory.allow_rdma())
    }
}
