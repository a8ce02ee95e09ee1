//! Device, managed and pinned memory, in slabs or page by page.

use std::any::Any;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;

use super::device::Device;
use super::driver::{Abilities, Call, Driver, Kind, pointer};
use super::{GpuStream, hold, process};
use crate::backend::{Memory, Slab, Stream};
use crate::sync::shim::Mutex;
use crate::{Caching, Error, ErrorKind, Properties, Result, Usage};

/// Host-visible memory comes in whole pages of the host.
const HOST_PAGE: u64 = 4096;

#[derive(Debug)]
struct GpuMemory {
    device: Arc<Device>,
    kind: Kind,
    page_size: Option<u64>,
    /// The driver's handle for the page that is mapped at each address.
    pages: Mutex<HashMap<u64, u64>>,
    /// Slabs that were released while a stream was held, and that the driver has yet to get.
    parked: Arc<Mutex<Vec<Slab>>>,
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
        page_size: abilities.page_size.filter(|_| paged && kind == Kind::Device),
        pages: Mutex::default(),
        parked: Arc::default(),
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

fn size_t(size: u64) -> Result<usize> {
    usize::try_from(size).map_err(|_| Error::fixed(ErrorKind::OutOfMemory, "no such address space"))
}

impl GpuMemory {
    fn slab(&self, handle: u64, address: u64, size: u64) -> Slab {
        let slab = Slab::new(handle, size).with_address(address);
        match NonNull::new(pointer(handle)) {
            Some(host) if self.kind != Kind::Device => slab.with_host_pointer(host),
            _ => slab,
        }
    }

    /// The smallest parked slab that holds `size`. Using it keeps a pool that trims and grows
    /// during a long hold from piling up memory.
    fn unpark(&self, size: u64) -> Option<Slab> {
        let mut parked = self.parked.lock();
        let fits = parked.iter().enumerate().filter(|(_, slab)| slab.size() >= size);
        let (at, _) = fits.min_by_key(|(_, slab)| slab.size())?;
        let slab = parked.swap_remove(at);
        Some(self.slab(slab.handle(), slab.address()?, size))
    }

    /// # Safety
    ///
    /// `handle` is a fresh allocation of this kind.
    unsafe fn address_of(&self, driver: &dyn Driver, handle: u64) -> Call<u64> {
        let address = match self.kind {
            Kind::Device | Kind::Managed => handle,
            // SAFETY: the caller's word.
            Kind::Pinned | Kind::WriteCombined => unsafe { driver.pinned_address(handle)? },
        };
        // Neither header promises a number, and promise 1 rests on this one.
        if address == 0 || !(address | handle).is_multiple_of(self.alignment()) {
            let text = format!("the driver returned {address:#x}, which is not aligned to 256");
            return Err(Error::new(ErrorKind::Failed, text).into());
        }
        Ok(address)
    }

    fn page(&self) -> Result<usize> {
        let page_size = self.page_size.ok_or_else(crate::backend::memory::no_pages)?;
        size_t(page_size)
    }
}

// SAFETY: slabs and pages are the driver's own allocations, whose alignment is checked. The bytes
// behind a host pointer come from the operating system, so each has some fixed value.
unsafe impl Memory for GpuMemory {
    fn properties(&self) -> Properties {
        properties(self.kind)
    }

    fn is_reached_by(&self, stream: &dyn Stream) -> Option<bool> {
        let theirs =
            (stream as &dyn Any).downcast_ref::<GpuStream>().map(|it| it.device().abilities);
        let ours = self.device.abilities;
        let is_near =
            |theirs: Abilities| self.kind != Kind::Device || theirs.ordinal == ours.ordinal;
        Some(theirs.is_some_and(|theirs| theirs.vendor == ours.vendor && is_near(theirs)))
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
        if let Some(slab) = self.unpark(size) {
            return Ok(slab);
        }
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
        parked.lock().push(slab);
        hold::when_none(move || {
            let mut parked = parked.lock();
            let Some(at) = parked.iter().position(|other| other.handle() == slab.handle()) else {
                return Ok(());
            };
            parked.swap_remove(at);
            drop(parked);
            // SAFETY: the caller gave the slab up, and it was still parked, so nobody has it.
            device.call(|driver| unsafe { driver.free(kind, slab.handle()) })
        })
    }

    fn page_size(&self) -> Option<u64> {
        self.page_size
    }

    fn reserve(&self, size: u64) -> Result<Slab> {
        let (page, bytes) = (self.page()?, size_t(size)?);
        if bytes == 0 || bytes % page != 0 {
            return Err(Error::invalid("a virtual range is a whole number of pages"));
        }
        let at = self.device.call(|driver| driver.reserve(bytes, page))?;
        Ok(self.slab(at, at, size))
    }

    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        let (size, at) = (self.page()?, range.handle() + offset);
        let page = self.device.call(|driver| {
            let page = driver.create_page(size)?;
            // SAFETY: the caller says that the place is reserved and unmapped. Each step that fails
            // undoes those before it, and nothing has touched the page.
            unsafe {
                let mapped = driver.map(at, size, page).and_then(|()| {
                    driver.set_access(at, size).inspect_err(|_| drop(driver.unmap(at, size)))
                });
                mapped.inspect_err(|_| drop(driver.release_page(page)))?;
            }
            Ok(page)
        })?;
        self.pages.lock().insert(at, page);
        Ok(())
    }

    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        let (size, at) = (self.page()?, range.handle() + offset);
        // SAFETY: the caller says that the page is mapped and idle, and it is unmapped whole.
        self.device.call(|driver| unsafe {
            driver.unmap(at, size)?;
            let page = self.pages.lock().remove(&at);
            page.map_or(Ok(()), |page| driver.release_page(page))
        })
    }

    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        let size = size_t(range.size())?;
        // SAFETY: the caller says that this is a whole reservation, with nothing mapped.
        self.device.call(|driver| unsafe { driver.unreserve(range.handle(), size) })
    }

    unsafe fn free_foreign(&self, address: u64) -> Result<()> {
        let (device, kind) = (self.device.clone(), self.kind);
        // SAFETY: the caller says that the driver allocated it, and that it is idle.
        hold::when_none(move || device.call(|driver| unsafe { driver.free(kind, address) }))
    }
}
