//! Uses that do not conflict are not ordered. A stream that finishes beside a stalled one shows that.

use fencepool::gpu::CudaQueue;

use super::{Bench, LEN, add, add_views, assert_all, later};
use crate::rig::{MIB, finish};

#[test]
fn two_streams_that_read_one_buffer_do_not_wait_for_each_other() {
    let bench @ Bench { a, b, .. } = &Bench::new(8 * MIB);
    let (mut sum, mut copy) = (a.alloc_zeros(LEN).unwrap(), b.alloc_zeros::<f32>(LEN).unwrap());
    let mut weights = bench.filled(2.0);
    assert_eq!(bench.records_and_waits(|| weights.end_uses().unwrap()), (1, 0));
    let stall = bench.stall(a.stream());
    let calls = bench.records_and_waits(|| {
        for _ in 0..5 {
            add(a, &mut sum, &weights);
            b.stream().memcpy_dtod(&weights, &mut copy).unwrap();
        }
    });
    assert_eq!(calls, (0, 1), "the one wait is for the upload");
    finish(b.queue());
    drop(stall);
    assert_all(b.stream(), &copy, 2.0);
    assert_all(a.stream(), &sum, 10.0);
}

#[test]
fn a_prefetch_into_one_half_runs_beside_a_kernel_on_the_other() {
    let bench @ Bench { a, b, .. } = &Bench::new(8 * MIB);
    let (mut layers, mut sum) = (bench.filled(1.0), a.alloc_zeros(100).unwrap());
    layers.end_uses().unwrap();
    let (now, mut next) = layers.split_at_mut(100).unwrap();
    let stall = bench.stall(a.stream());
    let calls = bench.records_and_waits(|| {
        add_views(a, sum.as_view_mut(), now.as_view());
        b.stream().memcpy_htod(&[5.0; 100], &mut next).unwrap();
    });
    assert_eq!(calls, (0, 1), "the one wait is for the upload");
    finish(b.queue());
    drop(stall);

    let stall = bench.stall(b.stream());
    b.stream().memcpy_htod(&[7.0; 100], &mut next).unwrap();
    let read = || add_views(a, sum.as_view_mut(), next.as_view());
    assert_eq!(bench.records_and_waits(read), (1, 1));
    later(stall);
    assert_all(a.stream(), &sum, 8.0);
}

#[test]
fn a_reader_waits_only_up_to_the_marked_end_of_a_write() {
    let bench @ Bench { a, b, .. } = &Bench::new(8 * MIB);
    let mut sum = a.alloc_zeros(LEN).unwrap();
    let slow_write = bench.stall(b.stream());
    let mut layer = b.clone_htod(&vec![3.0; LEN]).unwrap();
    layer.end_uses().unwrap();
    let _next_prefetch = bench.stall(b.stream());
    add(a, &mut sum, &layer);
    later(slow_write);
    finish(a.queue());
    assert_all(a.stream(), &sum, 3.0);
}

/// Random copies between views on four streams, of which some are stalled, against an array on the
/// host. Short views pass the number of uses that a buffer tells apart.
#[test]
fn any_copies_between_views_give_the_result_of_program_order() {
    const WORDS: usize = 2048;
    let bench @ Bench { a, b, .. } = &Bench::new(8 * MIB);
    let c = CudaQueue::new(&bench.pool).unwrap();
    let lent = bench.cuda.context().new_stream().unwrap();
    let streams = [a.stream(), b.stream(), c.stream(), &lent];
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut expected: Vec<u32> = (0..WORDS as u32).collect();
        let mut buffer = a.clone_htod(&expected).unwrap();
        let mut stalls = Vec::new();
        for _ in 0..400 {
            let (stream, len) =
                (streams[random.usize(..4)], random.usize(1..[4, 200][seed as usize % 2]));
            let mid = random.usize(len..=WORDS - len);
            let (low, high) = (random.usize(..=mid - len), random.usize(..=WORDS - mid - len));
            let (mut first, mut rest) = buffer.split_at_mut(mid).unwrap();
            let mut ends = [
                (low, first.slice_mut(low..low + len).unwrap()),
                (mid + high, rest.slice_mut(high..high + len).unwrap()),
            ];
            random.shuffle(&mut ends);
            let [(from, source), (to, mut target)] = ends;
            stream.memcpy_dtod(&source, &mut target).unwrap();
            expected.copy_within(from..from + len, to);
            match random.u8(..40) {
                0 => stalls.push(bench.stall(stream)),
                1..4 => target.end_uses().unwrap(),
                _ => {}
            }
        }
        random.shuffle(&mut stalls);
        stalls
            .into_iter()
            .for_each(|_stall| std::thread::sleep(std::time::Duration::from_millis(1)));
        assert!(a.stream().clone_dtoh(&buffer).unwrap() == expected, "seed {seed}");
    }
}
