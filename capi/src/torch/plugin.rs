//! The entry points of the Python package's full allocator, which its csrc/plugin.h declares. The
//! package carries its own copy of the library, so they are no part of the C ABI.
//!
//! Every stream that they are given is alive during the call.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use super::books::{Key, books};
use super::card::Card;
use super::tensors::{self, Care};
use super::{lasting, order};
use crate::status::{answer, fencepool_status, guard};

/// What PyTorch's own addresses are multiples of.
const ALIGNMENT: u64 = 512;

#[repr(C)]
#[derive(Default)]
struct Grant {
    address: u64,
    /// The pool's committed bytes afterwards.
    committed: u64,
}

impl From<(u64, u64)> for Grant {
    fn from((address, committed): (u64, u64)) -> Self {
        Self { address, committed }
    }
}

/// What the pool counts as live, although it has been freed.
#[repr(C)]
#[derive(Default)]
struct Held {
    bytes: u64,
    count: u64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fencepool_plugin_alloc(
    size: u64,
    device: c_int,
    stream: *mut c_void,
    result: Option<&mut MaybeUninit<Grant>>,
) -> fencepool_status {
    let home = Key::new(device, stream);
    // SAFETY: it is PyTorch's current stream, on which the tensor is about to be used.
    let alloc = || unsafe { tensors::alloc(device, home, (size, ALIGNMENT), Care::MakeRoom) };
    answer(result, Grant::default(), || alloc().map(Grant::from))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fencepool_plugin_record_stream(
    address: u64,
    device: c_int,
    stream: *mut c_void,
) -> fencepool_status {
    // SAFETY: PyTorch asks its users to keep the stream until the tensor is freed.
    guard(|| unsafe { tensors::record_stream(address, Key::new(device, stream)) })
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_alloc_segment(
    size: u64,
    device: c_int,
    result: Option<&mut MaybeUninit<Grant>>,
) -> fencepool_status {
    answer(result, Grant::default(), || tensors::alloc_segment(device, size).map(Grant::from))
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_free_segment(address: u64, device: c_int) -> fencepool_status {
    guard(|| tensors::free_segment(device, address))
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_committed(device: c_int) -> u64 {
    Card::if_open(device).map_or(0, Card::read_committed)
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_held(device: c_int) -> Held {
    let books = books();
    let tensors = books.streams.values().flat_map(|known| &known.held).chain(&books.deferred);
    let sizes = tensors.filter(|it| it.card.device == device).map(|it| it.buffer.len());
    let segments = books.returned.iter().filter(|it| it.0 == device).map(|it| it.2.size());
    sizes.chain(segments).fold(Held::default(), |Held { bytes, count }, size| Held {
        bytes: bytes + size,
        count: count + 1,
    })
}

/// The most bytes that one more allocation could get.
#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_spare(
    device: c_int,
    result: Option<&mut MaybeUninit<u64>>,
) -> fencepool_status {
    answer(result, 0, || {
        let card = Card::open(device)?;
        Ok(card.room()?.saturating_sub(card.live.get()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_limit(device: c_int) -> u64 {
    Card::if_open(device).map_or(u64::MAX, Card::limit)
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_set_limit(device: c_int, bytes: u64) -> fencepool_status {
    guard(|| Card::open(device)?.set_limit(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_trim(device: c_int, bytes: u64) -> fencepool_status {
    guard(|| Card::if_open(device).map_or(Ok(()), |card| card.trim(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_empty_cache() -> fencepool_status {
    guard(|| order::empty_cache(true))
}

/// Lets kernels on `peer` touch the memory of `device`.
#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_allow_peer(device: c_int, peer: c_int) -> fencepool_status {
    guard(|| Card::open(device)?.allow_peer(Card::open(peer)?))
}

/// A stream of PyTorch's own, which is never destroyed.
#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_stream_created(stream: *mut c_void) {
    lasting(0, stream);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fencepool_plugin_event_recorded(
    event: usize,
    device: c_int,
    stream: *mut c_void,
) -> fencepool_status {
    // SAFETY: the hook runs inside PyTorch's own record on this stream, which is alive.
    guard(|| unsafe { order::recorded(event, device, Key::new(device, stream)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fencepool_plugin_event_awaited(
    event: usize,
    device: c_int,
    stream: *mut c_void,
) -> fencepool_status {
    // SAFETY: the hook runs inside PyTorch's own wait on this stream, which is alive.
    guard(|| unsafe { order::waited(event, device, Key::new(device, stream)) })
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_event_deleted(event: usize) -> fencepool_status {
    guard(|| {
        order::forget_event(event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_synchronizing_stream(
    device: c_int,
    stream: *mut c_void,
) -> fencepool_status {
    guard(|| {
        order::synchronizing_stream(Key::new(device, stream));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_synchronizing_device(device: c_int) -> fencepool_status {
    guard(|| Card::if_open(device).map_or(Ok(()), order::synchronizing_device))
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_begin_capture() -> fencepool_status {
    guard(|| {
        order::begin_capture();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn fencepool_plugin_end_capture() -> fencepool_status {
    guard(order::end_capture)
}
