//! The bytes of a pool that sleeps, on their way to the host and back.
//!
//! Each transfer has a stream to itself, which no other work can hold up. The host's side is pageable,
//! since pinning a device's worth of memory takes long and freeing it may wait for the whole device.

use super::device::Device;
use super::driver::{Call, Driver, Handle, Refusal};
use super::pages::size_t;
use crate::Result;
use crate::backend::memory::room_to_save;

/// Returns when the work that `enqueue` gives a new stream has finished. If that cannot be known,
/// the device counts as faulted, so that no page is unmapped under the work.
fn run(device: &Device, enqueue: impl FnOnce(&dyn Driver, Handle) -> Call) -> Result<()> {
    device.call(|driver| {
        let stream = driver.create_stream()?;
        let done = enqueue(driver, stream).and_then(|()| {
            // SAFETY: the stream has just been made, and is destroyed only below.
            unsafe { driver.synchronize(stream) }.map_err(|it| Refusal { sticky: true, ..it })
        });
        // SAFETY: nothing else has the stream. If the driver keeps it, the transfer is no worse.
        _ = unsafe { driver.destroy_stream(stream) };
        done
    })
}

/// # Safety
///
/// `size` bytes are mapped at `address`, and nothing writes them.
pub unsafe fn save(device: &Device, address: u64, size: u64) -> Result<Vec<u8>> {
    let (mut saved, size) = (room_to_save(size)?, size_t(size)?);
    let to = saved.as_mut_ptr().expose_provenance() as u64;
    let mut is_enqueued = false;
    let copied = run(device, |driver, stream| {
        // SAFETY: both sides have `size` bytes, and the host's is not freed ahead of the copy.
        unsafe { driver.copy(stream, to, address, size) }.map(|()| is_enqueued = true)
    });
    if let Err(error) = copied {
        if is_enqueued {
            std::mem::forget(saved);
        }
        return Err(error);
    }
    // SAFETY: the copy has written them all.
    unsafe { saved.set_len(size) };
    Ok(saved)
}

/// # Safety
///
/// `size` bytes are mapped at `address`, a multiple of 4, and nothing touches them.
pub unsafe fn restore(
    device: &Device,
    address: u64,
    size: u64,
    saved: Option<&[u8]>,
) -> Result<()> {
    let size = size_t(size)?;
    // SAFETY: the device's side is mapped, and the host's is borrowed until the work has finished.
    run(device, |driver, stream| unsafe {
        match saved {
            Some(saved) => {
                let from = saved.as_ptr().expose_provenance() as u64;
                driver.copy(stream, address, from, saved.len().min(size))
            }
            None => driver.fill(stream, address, 0, size / 4),
        }
    })
}
