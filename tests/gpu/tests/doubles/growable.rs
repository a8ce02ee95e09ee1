//! Buffers that grow in place, typed or not.

use fencepool::gpu::CudaQueue;
use fencepool::{Deadline, ErrorKind};

use crate::rig::{MIB, Rig, UNKNOWN, Vendor, finish, on_both, write};

const WORDS: usize = (2 * MIB / 4) as usize;

on_both! {
    fn it_grows_by_pages_and_not_by_slabs(rig) {
        let slabs = rig.pool_with(0, false).build().unwrap().queue().unwrap();
        assert_eq!(slabs.alloc_growable(MIB).unwrap_err().kind(), ErrorKind::Unsupported);
        let queue = rig.pool_with(0, true).build().unwrap().queue().unwrap();
        let mut cache = queue.alloc_growable(64 * MIB).unwrap();
        queue.resize(&mut cache, 4).unwrap();
        write(&queue, cache.address(), 7);
        queue.resize(&mut cache, 5 * MIB).unwrap();
        write(&queue, cache.address() + 4 * MIB, 8);
        let seen = [0, 4 * MIB].map(|at| rig.read(&queue, cache.address() + at));
        finish(&queue);
        assert_eq!((seen.map(|it| it.saw()), queue.pool().stats().committed_bytes), ([7, 8], 6 * MIB));
    }
}

#[test]
fn a_typed_one_keeps_its_elements_and_zeroes_the_new() -> Result<(), Box<dyn std::error::Error>> {
    let rig = Rig::new(Vendor::Cuda);
    let pool = rig.pool(0).budget(4 * MIB).build()?;
    let (a, b) = (CudaQueue::new(&pool)?, CudaQueue::new(&pool)?);
    let (mut cache, mut plain) =
        (a.alloc_growable::<u32>(1 << 30)?, b.clone_htod(&vec![9u32; WORDS])?);
    assert_eq!(b.resize(&mut plain, 1).unwrap_err().kind(), ErrorKind::Invalid);
    let at_once = b.resize_with(&mut cache, 2 * WORDS, |it| it.deadline(Deadline::NOW));
    assert_eq!(at_once.unwrap_err().kind(), ErrorKind::TimedOut);
    drop(plain);
    a.resize(&mut cache, 3)?;
    a.stream().memcpy_htod(&[1, 2, 3], &mut cache)?;
    a.resize(&mut cache, 2)?;
    rig.fail("MemsetD8Async", 0, UNKNOWN);
    assert!(b.resize(&mut cache, 2 * WORDS).is_err() && cache.len() == 2);
    b.resize(&mut cache, 2 * WORDS)?;
    let found = a.stream().clone_dtoh(&cache)?;
    assert!(
        found.len() == 2 * WORDS && found[..2] == [1, 2] && found[2..].iter().all(|&it| it == 0)
    );
    Ok(())
}

#[test]
fn under_a_graph_it_grows_and_does_not_shrink() -> Result<(), Box<dyn std::error::Error>> {
    let rig = Rig::new(Vendor::Cuda);
    let a = CudaQueue::new(&rig.pool(0).build()?)?;
    let mut cache = a.alloc_growable::<u32>(4 * WORDS)?;
    a.resize(&mut cache, 2)?;
    let (graph, refused) = a.capture(|| {
        a.stream().memset_zeros(&mut cache).unwrap();
        a.resize(&mut cache, 3).unwrap_err()
    })?;
    assert!(refused.to_string().contains("cannot capture"));
    assert!(a.resize(&mut cache, 0).unwrap_err().to_string().contains("a graph has it"));
    a.resize(&mut cache, 2 * WORDS)?;
    a.stream().memcpy_htod(&[1, 2, 3], &mut cache)?;
    graph.launch(a.queue())?;
    assert_eq!(a.stream().clone_dtoh(&cache)?[..4], [0, 0, 3, 0]);
    Ok(())
}
