//! Virtual ranges, and the pages that are mapped in them.
//!
//! Each page is a handle and a mapping of its own, so that it can be given back or moved alone.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::device::Device;
use super::driver::{Call, Driver};
use super::hold;
use crate::backend::{Slab, Unfinished};
use crate::sync::shim::{Mutex, MutexGuard};
use crate::{Error, ErrorKind, Result};

/// The driver's handle, with one reference for each mapping.
type Page = Arc<u64>;

#[derive(Debug)]
pub struct Pages {
    device: Arc<Device>,
    pub size: u64,
    /// Held across the driver's calls, so that no page misses a peer.
    state: Mutex<State>,
    /// By address, pages that were given back while a stream was held, and are still mapped.
    parked: Arc<Mutex<HashMap<u64, Page>>>,
}

#[derive(Debug)]
struct State {
    mapped: BTreeMap<u64, Page>,
    /// The devices that may touch them.
    readers: Vec<i32>,
}

pub fn size_t(size: u64) -> Result<usize> {
    usize::try_from(size).map_err(|_| Error::fixed(ErrorKind::OutOfMemory, "no such address space"))
}

pub fn place(range: &Slab, offset: u64) -> u64 {
    range.address().unwrap_or_default() + offset
}

/// # Safety
///
/// Nothing maps the page by this reference.
unsafe fn let_go(driver: &dyn Driver, page: Page) -> Call {
    // SAFETY: this was the last reference.
    Arc::into_inner(page).map_or(Ok(()), |handle| unsafe { driver.release_page(handle) })
}

impl Pages {
    /// `None` if the device has no virtual memory. Some say that they have, and refuse every range.
    pub fn new(device: &Arc<Device>) -> Option<Self> {
        let state = State { mapped: BTreeMap::new(), readers: vec![device.abilities.ordinal] };
        let (size, state) = (device.abilities.page_size?, Mutex::new(state));
        let pages = Self { device: device.clone(), size, state, parked: Arc::default() };
        // SAFETY: nothing is mapped in it.
        let tried = pages.reserve(size).and_then(|range| unsafe { pages.unreserve(range) });
        (!tried.is_err_and(|error| error.kind() == ErrorKind::Unsupported)).then_some(pages)
    }

    /// The handle is the start of the reservation. It has a page to spare, since HIP may ignore the
    /// alignment.
    pub fn reserve(&self, size: u64) -> Result<Slab> {
        if size == 0 || !size.is_multiple_of(self.size) {
            return Err(Error::invalid("a virtual range is a whole number of pages"));
        }
        let padded = size_t(size.saturating_add(self.size))?;
        let start = self.device.call(|driver| driver.reserve(padded, self.size as usize))?;
        Ok(Slab::new(start, size).with_address(start.next_multiple_of(self.size)))
    }

    /// # Safety
    ///
    /// As for [`Memory::unreserve`](crate::backend::Memory::unreserve).
    pub unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        let (device, padded) = (self.device.clone(), size_t(range.size() + self.size)?);
        // SAFETY: no page is committed, and jobs run in turn, so the parked ones are unmapped by then.
        let job = move || device.call(|driver| unsafe { driver.unreserve(range.handle(), padded) });
        if self.device.abilities.unmapping_waits { hold::when_none(job) } else { job() }
    }

    /// Maps `count` new pages from `at` on, or else the pages that are mapped at `from`.
    ///
    /// # Safety
    ///
    /// The places are reserved, and nothing is committed there.
    pub unsafe fn map_run(
        &self,
        at: u64,
        count: u64,
        from: Option<&[u64]>,
    ) -> Result<(), Unfinished> {
        let (mut state, mut done) = (self.lock()?, 0);
        let mapped = self.device.call(|driver| {
            while done < count {
                let to = at + done * self.size;
                let source = from.map(|from| state.mapped.get(&from[done as usize]).cloned());
                let source = source.map(|it| it.ok_or(Error::invalid("the page is not committed")));
                // SAFETY: `to` lies in the run, which is reserved and not mapped.
                let page = unsafe { self.map(driver, to, source.transpose()?)? };
                state.mapped.insert(to, page);
                done += 1;
            }
            match size_t(count * self.size)? {
                0 => Ok(()),
                // SAFETY: all of it is mapped.
                size => unsafe { driver.set_access(at, size, &state.readers) },
            }
        });
        mapped.map_err(|error| {
            // SAFETY: nothing has touched them here.
            Unfinished::after(error, done, |page| unsafe {
                let to = at + page * self.size;
                // Once the place is unmapped, it is as it was.
                self.give_back(&mut state, to).or_else(|it| match state.mapped.contains_key(&to) {
                    true => Err(it),
                    false => Ok(()),
                })
            })
        })
    }

    unsafe fn map(&self, driver: &dyn Driver, at: u64, source: Option<Page>) -> Call<Page> {
        if let Some(page) = self.parked.lock().remove(&at) {
            self.device.postpone(-(self.size as i64));
            return Ok(page);
        }
        let size = self.size as usize;
        let page = source.map_or_else(|| driver.create_page(size).map(Arc::new), Ok)?;
        // SAFETY: the caller says that the place is reserved and unmapped.
        match unsafe { driver.map(at, size, *page) } {
            Ok(()) => Ok(page),
            Err(refusal) => {
                // SAFETY: it has not been mapped.
                let _ = unsafe { let_go(driver, page) };
                Err(refusal)
            }
        }
    }

    /// Removes one mapping, and releases the page with its last.
    ///
    /// # Safety
    ///
    /// A page is mapped at `at`, and nothing touches it there any more.
    pub unsafe fn unmap(&self, at: u64) -> Result<()> {
        // SAFETY: nothing touches the page at this address any more.
        unsafe { self.give_back(&mut *self.lock()?, at) }
    }

    unsafe fn give_back(&self, state: &mut State, at: u64) -> Result<()> {
        // An earlier call has unmapped it, and then failed to release it.
        if !state.mapped.contains_key(&at) {
            return Ok(());
        }
        let size = self.size as usize;
        // SAFETY: the address is a mapped page that nothing touches, and it is unmapped whole.
        let unmap = move |device: &Device, take: &mut dyn FnMut() -> Option<Page>| unsafe {
            device.call(|driver| {
                driver.unmap(at, size)?;
                take().map_or(Ok(()), |page| let_go(driver, page))
            })
        };
        if !self.device.abilities.unmapping_waits {
            return unmap(&self.device, &mut || state.mapped.remove(&at));
        }
        if let Some(result) =
            hold::unless_any(|| unmap(&self.device, &mut || state.mapped.remove(&at)))
        {
            return result;
        }
        let (device, parked) = (self.device.clone(), self.parked.clone());
        parked.lock().extend(state.mapped.remove_entry(&at));
        device.postpone(size as i64);
        hold::when_none(move || {
            // Kept until the place is unmapped, so that nobody maps it meanwhile.
            let mut parked = parked.lock();
            let Some(page) = parked.remove(&at) else { return Ok(()) };
            let mut page = Some(page);
            let result = unmap(&device, &mut || page.take());
            device.postpone(-(size as i64));
            result
        })
    }

    /// Lets `peer` touch every page, also those that are mapped later.
    pub fn allow(&self, peer: i32) -> Result<()> {
        let mut state = self.lock()?;
        if state.readers.contains(&peer) {
            return Ok(());
        }
        // Two ranges never touch, since each has a page to spare.
        let places: Vec<u64> = state.mapped.keys().copied().collect();
        self.device.call(|driver| {
            places.chunk_by(|one, next| one + self.size == *next).try_for_each(|run| {
                // SAFETY: all of it is mapped.
                unsafe { driver.set_access(run[0], run.len() * self.size as usize, &[peer]) }
            })
        })?;
        state.readers.push(peer);
        Ok(())
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        super::process::check().map(|()| self.state.lock())
    }
}
