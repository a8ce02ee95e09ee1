//! What stands in for the methods of `CudaSlice`, and the options of an allocation.

use std::pin::pin;
use std::task::{Context, Waker};

use cudarc::driver::DevicePtr;
use fencepool::{Deadline, ErrorKind};

use super::{Bench, LEN, add, add_views, assert_all, later};
use crate::rig::{MIB, block_on, finish};

#[test]
fn views_show_and_change_only_their_elements() {
    let Bench { a, .. } = &Bench::new(2 * MIB);
    let (stream, mut all) = (a.stream(), a.clone_htod(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]).unwrap());
    let inner = all.slice(1..=4).unwrap().slice(1..).unwrap();
    assert_eq!((inner.len(), inner.num_bytes()), (3, 12));
    assert_eq!(stream.clone_dtoh(&inner).unwrap(), [2.0f32, 3.0, 4.0]);
    assert_eq!(stream.clone_dtoh(&all.split_at(4).unwrap().1).unwrap(), [4.0, 5.0]);

    let (mut first, rest) = all.split_at_mut(2).unwrap();
    add_views(a, first.as_view_mut(), rest.slice(2..).unwrap());
    stream.memset_zeros(&mut all.slice_mut(3..4).unwrap()).unwrap();
    assert_eq!(stream.clone_dtoh(&all).unwrap(), [4.0, 6.0, 2.0, 0.0, 4.0, 5.0]);
}

#[test]
fn a_view_past_the_end_is_an_error_that_gives_the_numbers() {
    let Bench { a, .. } = &Bench::new(2 * MIB);
    let mut all = a.alloc_zeros::<u32>(6).unwrap();
    let error = all.slice(2..7).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("2..7"), "{error}");
    let (three, two) = (3, 2);
    assert!(all.try_slice(three..two).is_none() && all.try_slice(..=usize::MAX).is_none());
    assert!(all.try_split_at(7).is_none() && all.try_split_at_mut(7).is_none());
    assert!(all.slice_mut(..3).unwrap().try_slice_mut(..4).is_none());
    assert!(all.slice(6..).unwrap().is_empty());
}

#[test]
fn bytes_take_another_type_only_where_it_fits_and_is_aligned() {
    let Bench { a, .. } = &Bench::new(2 * MIB);
    let mut bytes = a.alloc_zeros::<u8>(12).unwrap();
    // SAFETY: any bytes are valid as either type.
    unsafe {
        let mut tail = bytes.slice_mut(4..).unwrap();
        a.stream().memcpy_htod(&[u32::MAX], &mut tail.transmute_mut::<u32>(1).unwrap()).unwrap();
        let words = bytes.transmute::<u32>(3).unwrap();
        assert_eq!(a.stream().clone_dtoh(&words).unwrap(), [0, u32::MAX, 0]);
        assert!(bytes.transmute::<u32>(4).is_none() && bytes.transmute::<u32>(1 << 62).is_none());
        assert!(bytes.slice(1..).unwrap().transmute::<u32>(1).is_none());
    }
}

#[test]
fn a_clone_follows_a_write_on_another_queue_and_is_its_own() {
    let bench = Bench::new(8 * MIB);
    let (mut original, one) = (bench.filled(1.0), bench.filled(1.0));
    let stall = bench.stall(bench.b.stream());
    add(&bench.b, &mut original, &one);
    let clone = original.try_clone().unwrap();
    add(&bench.b, &mut original, &one);
    later(stall);
    assert_all(bench.a.stream(), &clone, 2.0);
    assert_all(bench.a.stream(), &original, 3.0);
    let (_, refused) = bench.a.capture(|| clone.try_clone().unwrap_err()).unwrap();
    assert_eq!(refused.kind(), ErrorKind::Invalid);
}

#[test]
fn a_buffer_keeps_its_order_when_it_loses_and_gains_a_type() {
    let bench = Bench::new(8 * MIB);
    let (mut typed, one) = (bench.filled(1.0), bench.filled(1.0));
    let stall = bench.stall(bench.b.stream());
    add(&bench.b, &mut typed, &one);
    let third = super::CudaQueue::new(&bench.pool).unwrap();
    // SAFETY: there is no other handle, and the bytes are floats.
    let typed = unsafe { third.from_buffer::<f32>(typed.into_buffer().unwrap()) }.unwrap();
    let copy = typed.try_clone().unwrap();
    later(stall);
    assert_eq!(typed.len(), LEN);
    assert_all(third.stream(), &copy, 2.0);

    let queue = bench.a.queue();
    for unfit in [queue.alloc(6).unwrap(), queue.alloc_transient(8).unwrap()] {
        // SAFETY: it is refused.
        assert_eq!(
            unsafe { third.from_buffer::<u32>(unfit) }.unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
    finish(queue);
    bench.rig.may_leak(&["host_bytes"]);
}

#[test]
fn a_request_sets_the_deadline_and_the_alignment() {
    let Bench { a, .. } = &Bench::new(2 * MIB);
    let _first = a.alloc_zeros::<u8>(1).unwrap();
    let aligned = a.alloc_zeros_with::<u32>(3, |it| it.alignment(1 << 16)).unwrap();
    assert_eq!((aligned.device_ptr(a.stream()).0 % (1 << 16), aligned.len()), (0, 3));
    let kind = |made: fencepool::Result<_>| made.map(drop).unwrap_err().kind();
    let no_room = a.alloc_zeros_with::<f32>(2 * LEN, |it| it.deadline(Deadline::NOW));
    assert_eq!(kind(no_room), ErrorKind::TimedOut);
    assert_eq!(kind(a.alloc_zeros_with(1, |it| it.alignment(3))), ErrorKind::Invalid);
}

#[test]
fn a_task_waits_for_memory_and_for_an_event() {
    let bench = Bench::new(2 * MIB);
    let mut idle = Context::from_waker(Waker::noop());
    let held = bench.a.clone_htod(&vec![1.0f32; 2 * LEN]).unwrap();
    let mut zeros = pin!(bench.a.alloc_zeros_async::<f32>(LEN, |it| it));
    assert!(zeros.as_mut().poll(&mut idle).is_pending());
    drop(held);
    assert_all(bench.a.stream(), &block_on(zeros).unwrap(), 0.0);

    let stall = bench.stall(bench.a.stream());
    let mut event = pin!(bench.a.queue().record().unwrap());
    assert!(event.as_mut().poll(&mut idle).is_pending());
    std::thread::scope(|threads| {
        threads.spawn(|| later(stall));
        block_on(event.as_mut()).unwrap();
        assert!(event.is_complete().unwrap());
    });
}
