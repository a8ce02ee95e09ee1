//! Device, managed and pinned memory, in slabs or page by page.

use std::any::Any;
use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::Arc;

use super::device::Device;
use super::driver::{Call, Driver, Kind, pointer};
use super::pages::{Pages, place, size_t};
use super::{GpuStream, contents, hold, process};
use crate::backend::memory::{no_moves, no_pages};
use crate::backend::{Backend, Memory, Slab, Stream, Unfinished};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Mutex};
use crate::{Caching, Error, ErrorKind, Properties, Result, Usage};

/// Host-visible memory comes in whole pages of the host.
const HOST_PAGE: u64 = 4096;

#[derive(Debug)]
struct GpuMemory {
    device: Arc<Device>,
    kind: Kind,
    capacity: u64,
    pages: Option<Pages>,
    /// The other devices that may touch it.
    peers: Mutex<BTreeSet<i32>>,
    /// Slabs that were released while a stream was held, and that the driver has yet to get.
    parked: Arc<Mutex<Vec<Slab>>>,
    /// The growth that was admitted last has room only if it takes one of those.
    only_parked: AtomicBool,
}

/// The first kind of memory that serves `wanted`. Device memory grows by pages if `paged`.
pub fn choose(device: &Arc<Device>, wanted: Properties, paged: bool) -> Result<Arc<dyn Memory>> {
    let abilities = device.abilities;
    let kind = [Kind::Device, Kind::Pinned, Kind::WriteCombined, Kind::Managed]
        .into_iter()
        .filter(|&kind| kind != Kind::Managed || abilities.managed)
        .find(|&kind| properties(kind).satisfies(wanted))
        .ok_or_else(|| {
            let text = format!("this {} device has no memory with {wanted:?}", abilities.vendor);
            Error::new(ErrorKind::Unsupported, text)
        })?;
    Ok(Arc::new(GpuMemory {
        device: device.clone(),
        kind,
        capacity: match kind {
            Kind::Device => device.call(|driver| driver.total_memory())?,
            _ => u64::MAX,
        },
        pages: (paged && kind == Kind::Device).then(|| Pages::new(device)).flatten(),
        peers: Mutex::default(),
        parked: Arc::default(),
        only_parked: AtomicBool::new(false),
    }))
}

fn properties(kind: Kind) -> Properties {
    let properties = match kind {
        Kind::Device => Properties::DEVICE,
        Kind::Pinned => Properties::HOST.with_caching(Caching::Cached),
        Kind::WriteCombined => Properties::HOST.with_caching(Caching::Uncached),
        Kind::Managed => Properties::SHARED.with_caching(Caching::Cached),
    };
    properties.with_usage(Usage::all())
}

/// The device behind one of this crate's GPU backends.
fn device_of(backend: &dyn Backend) -> Option<&Arc<Device>> {
    let backend: &dyn Any = backend;
    #[cfg(feature = "cuda")]
    if let Some(cuda) = backend.downcast_ref::<crate::backend::cuda::Cuda>() {
        return Some(&cuda.device);
    }
    #[cfg(feature = "hip")]
    if let Some(hip) = backend.downcast_ref::<crate::backend::hip::Hip>() {
        return Some(&hip.device);
    }
    None
}

impl GpuMemory {
    fn slab(&self, handle: u64, address: u64, size: u64) -> Slab {
        let slab = Slab::new(handle, size).with_address(address);
        match NonNull::new(pointer(handle)) {
            Some(host) if self.kind != Kind::Device => slab.with_host_pointer(host),
            _ => slab,
        }
    }

    /// Takes back a parked slab. A larger one would hold more than the pool counts for it.
    fn unpark(&self, size: u64) -> Option<Slab> {
        let mut parked = self.parked.lock();
        let at = parked.iter().position(|slab| slab.size() == size)?;
        self.device.postpone(-(size as i64));
        Some(parked.swap_remove(at))
    }

    /// # Safety
    ///
    /// `handle` is a fresh allocation of this kind.
    unsafe fn address_of(&self, driver: &dyn Driver, handle: u64) -> Call<u64> {
        let address = match self.kind {
            Kind::Device | Kind::Managed => handle,
            // SAFETY: the handle is a live pinned allocation of this driver.
            Kind::Pinned | Kind::WriteCombined => unsafe { driver.pinned_address(handle)? },
        };
        // Neither header promises a number, and promise 1 rests on this one.
        if address == 0 || !(address | handle).is_multiple_of(self.alignment()) {
            let text = format!("the driver returned {address:#x}, which is not aligned to 256");
            return Err(Error::new(ErrorKind::Failed, text).into());
        }
        Ok(address)
    }

    /// Whether the driver may be asked for more.
    fn take_admission(&self) -> Result<()> {
        let cause = "the driver still holds what was given back while a stream is held";
        match self.only_parked.swap(false, Relaxed) {
            true => Err(Error::fixed(ErrorKind::OutOfMemory, cause)),
            false => Ok(()),
        }
    }

    fn pages(&self) -> Result<&Pages> {
        self.pages.as_ref().ok_or_else(no_pages)
    }
}

// SAFETY: slabs and pages are the driver's own allocations, whose alignment is checked. The bytes
// behind a host pointer come from the operating system, so each has some fixed value.
unsafe impl Memory for GpuMemory {
    fn properties(&self) -> Properties {
        properties(self.kind)
    }

    fn is_reached_by(&self, stream: &dyn Stream) -> Option<bool> {
        let Some(stream) = (stream as &dyn Any).downcast_ref::<GpuStream>() else {
            return Some(false);
        };
        let (ours, theirs) = (self.device.abilities, stream.device().abilities);
        let is_near = theirs.ordinal == ours.ordinal || self.peers.lock().contains(&theirs.ordinal);
        Some(theirs.vendor == ours.vendor && (is_near || self.kind != Kind::Device))
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn admits(&self, size: u64, room: u64) -> bool {
        let fits = size.saturating_add(self.device.postponed()) <= room
            // The child of a fork takes no lock, and gets its error from the call that follows.
            || process::check().is_err()
            || hold::unless_any(|| ()).is_some();
        let only_parked = !fits && self.parked.lock().iter().any(|slab| slab.size() == size);
        self.only_parked.store(only_parked, Relaxed);
        fits || only_parked
    }

    fn conform(&self, size: u64) -> u64 {
        match self.kind {
            Kind::Device => size,
            _ => size.checked_next_multiple_of(HOST_PAGE).unwrap_or(size),
        }
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        process::check()?;
        if size == 0 {
            return Err(Error::invalid("a slab cannot be empty"));
        }
        let room = self.take_admission();
        if let Some(slab) = self.unpark(size) {
            return Ok(slab);
        }
        room?;
        let bytes = size_t(self.conform(size))?;
        self.device.call(|driver| {
            let handle = driver.allocate(self.kind, bytes)?;
            // SAFETY: it was just allocated, and nobody else has seen it.
            let address = unsafe {
                self.address_of(driver, handle).inspect_err(|_| {
                    let (device, kind) = (self.device.clone(), self.kind);
                    let _ = hold::when_none(move || device.call(|d| d.free(kind, handle)));
                })?
            };
            Ok(self.slab(handle, address, size))
        })
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        process::check()?;
        let (device, kind, parked) = (self.device.clone(), self.kind, self.parked.clone());
        device.postpone(slab.size() as i64);
        parked.lock().push(slab);
        hold::when_none(move || {
            let mut parked = parked.lock();
            let Some(at) = parked.iter().position(|other| other.handle() == slab.handle()) else {
                return Ok(());
            };
            parked.swap_remove(at);
            drop(parked);
            // SAFETY: the caller gave the slab up, and it was still parked, so nobody has it.
            let result = device.call(|driver| unsafe { driver.free(kind, slab.handle()) });
            device.postpone(-(slab.size() as i64));
            result
        })
    }

    fn page_size(&self) -> Option<u64> {
        self.pages.as_ref().map(|pages| pages.size)
    }

    fn reserve(&self, size: u64) -> Result<Slab> {
        self.pages()?.reserve(size)
    }

    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: a run of one page asks the same as this call.
        unsafe { self.commit_run(range, offset, 1) }.map_err(|unfinished| unfinished.error)
    }

    unsafe fn commit_run(&self, range: &Slab, offset: u64, pages: u64) -> Result<(), Unfinished> {
        self.take_admission()?;
        // SAFETY: the pages lie in a range that this memory reserved, and are not mapped.
        unsafe { self.pages()?.map_run(place(range, offset), pages, None) }
    }

    /// Where unmapping waits for the device, a move would stall the host, which it is there to avoid.
    fn moves_pages(&self) -> bool {
        self.pages.is_some() && !self.device.abilities.unmapping_waits
    }

    unsafe fn remap(
        &self,
        from: &[(Slab, u64)],
        range: &Slab,
        offset: u64,
    ) -> Result<(), Unfinished> {
        if !self.moves_pages() {
            return Err(no_moves().into());
        }
        let from: Vec<u64> = from.iter().map(|(range, offset)| place(range, *offset)).collect();
        // SAFETY: the sources are mapped, and their new places are reserved and not mapped.
        unsafe { self.pages()?.map_run(place(range, offset), from.len() as u64, Some(&from)) }
    }

    unsafe fn unmap(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: a retired page is mapped there, and the work at that address has completed.
        unsafe { self.pages()?.unmap(place(range, offset)) }
    }

    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: a page is mapped there, and its work has completed.
        unsafe { self.pages()?.unmap(place(range, offset)) }
    }

    fn can_sleep(&self) -> bool {
        self.pages.is_some()
    }

    unsafe fn save(&self, range: &Slab, offset: u64, size: u64) -> Result<Vec<u8>> {
        // SAFETY: committed pages are mapped, and nothing touches these.
        unsafe { contents::save(&self.device, place(range, offset), size) }
    }

    unsafe fn restore(
        &self,
        range: &Slab,
        offset: u64,
        size: u64,
        saved: Option<&[u8]>,
    ) -> Result<()> {
        // SAFETY: committed pages are mapped, and nothing touches these.
        unsafe { contents::restore(&self.device, place(range, offset), size, saved) }
    }

    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        // SAFETY: this memory reserved the range, and no page of it is still committed.
        unsafe { self.pages()?.unreserve(range) }
    }

    fn allow_peer(&self, peer: &dyn Backend) -> Result<()> {
        let ours = self.device.abilities;
        let stranger =
            Error::fixed(ErrorKind::Unsupported, "the peer is not a GPU of the same driver");
        let peer =
            device_of(peer).filter(|it| it.abilities.vendor == ours.vendor).ok_or(stranger)?;
        let ordinal = peer.abilities.ordinal;
        // Every device sees pinned and managed memory as it is.
        if self.kind == Kind::Device && ordinal != ours.ordinal {
            peer.reach_peer(&self.device)?;
            self.pages.iter().try_for_each(|pages| pages.allow(ordinal))?;
            self.peers.lock().insert(ordinal);
        }
        Ok(())
    }

    /// A page cannot be opened once it exists, so each is created open where the device can.
    fn allow_rdma(&self) -> Result<()> {
        let (slabs, pages) = self.device.abilities.rdma;
        let cause = match self.kind {
            Kind::Managed => "a network card cannot register managed memory",
            Kind::Device if !slabs => "the device does not report GPUDirect RDMA",
            Kind::Device if !pages && self.pages.is_some() => {
                "the device has GPUDirect RDMA only for slabs: use `with_slabs`"
            }
            _ => return Ok(()),
        };
        Err(Error::fixed(ErrorKind::Unsupported, cause))
    }

    unsafe fn free_foreign(&self, address: u64) -> Result<()> {
        let (device, kind) = (self.device.clone(), self.kind);
        // SAFETY: the caller says that the driver allocated it, and that it is idle.
        hold::when_none(move || device.call(|driver| unsafe { driver.free(kind, address) }))
    }
}
