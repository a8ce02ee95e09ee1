//! Runs of pages, moves, and who may touch them.

use std::ffi::c_void;
use std::thread;
use std::time::Duration;

use fencepool::{ErrorKind, Member, Pool, Properties};
use fencepool_gpu::OnQueue;
use fencepool_testkit::conformance::run_pages;

use crate::rig::{MIB, OUT_OF_MEMORY, Rig, UNKNOWN, Vendor, finish, on_both, write};

const PAGE: u64 = 2 * MIB;

on_both! {
    fn pages_conform(rig) {
        let memory = rig.backend_with(0, true).memory(Properties::DEVICE).unwrap();
        let report = run_pages(&*memory, &OnQueue(rig.device(0, true).queue().unwrap()));
        assert!(report.passed() && report.skipped() == rig.pick(0, 2), "{report}");
    }

    fn a_run_sets_access_once_and_is_undone_whole(rig) {
        let memory = rig.backend_with(0, true).memory(Properties::DEVICE).unwrap();
        let range = memory.reserve(8 * PAGE).unwrap();
        // SAFETY: the pages lie in the range, and nothing touches them.
        unsafe {
            for (step, skip) in [("MemCreate", 2), ("MemMap", 3), ("MemSetAccess", 0)] {
                rig.fail(step, skip, OUT_OF_MEMORY);
                let unfinished = memory.commit_run(&range, PAGE, 4).unwrap_err();
                assert_eq!((unfinished.error.kind(), unfinished.left), (ErrorKind::OutOfMemory, 0));
                assert_eq!(rig.taken("device_bytes"), 0);
            }
            rig.fail("MemSetAccess", 0, UNKNOWN);
            rig.fail("MemUnmap", 3, UNKNOWN);
            assert_eq!(memory.commit_run(&range, 0, 4).unwrap_err().left, 1);
            assert_eq!(rig.taken("device_bytes"), PAGE);

            let calls = || ["MemCreate", "MemMap", "MemSetAccess"].map(|it| rig.calls(it));
            let (before, time) = (calls(), rig.count("modelled_ns"));
            memory.commit_run(&range, PAGE, 7).unwrap();
            assert_eq!(calls(), [before[0] + 7, before[1] + 7, before[2] + 1]);
            assert_eq!(rig.count("modelled_ns") - time, (7 * 31 + 38) * 1000);
            (0..8).for_each(|page| memory.decommit(&range, page * PAGE).unwrap());
            memory.unreserve(range).unwrap();
        }
    }

    fn the_capacity_is_the_cards(rig) {
        rig.set("capacity", 80 << 30);
        let capacity = |kind| rig.backend(0).memory(kind).unwrap().capacity();
        assert_eq!([Properties::DEVICE, Properties::HOST].map(capacity), [80 << 30, u64::MAX]);
    }

    fn a_pool_uses_slabs_if_no_range_can_be_reserved(rig) {
        rig.set("ranges", 0);
        let before = rig.calls("MemCreate");
        let queue = rig.pool_with(0, true).build().unwrap().queue().unwrap();
        write(&queue, queue.alloc(MIB).unwrap().address(), 1);
        assert_eq!((rig.calls("MemCreate"), rig.taken("device_bytes")), (before, PAGE));
    }

    fn a_peer_touches_memory_from_before_and_after_it_was_allowed(rig) {
        for pages in [true, false] {
            let members = [Member::heap().sizes(..=4 * MIB), Member::direct()];
            let pool = members.into_iter().fold(rig.pool_with(0, pages), |pool, it| pool.member(it));
            let (pool, peer) = (pool.build().unwrap(), rig.device(1, pages));
            let (home, away) = (pool.queue().unwrap(), peer.queue().unwrap());
            let sizes = [4 * MIB, MIB, 8 * MIB];
            let before = sizes.map(|size| home.alloc(size).unwrap());
            // SAFETY: the double reports memory that is out of reach.
            let touch = || drop(unsafe { away.gpu_stream().unwrap().fill(before[0].address(), 1, 1) });
            assert!(!pages || rig.breach(touch).contains("cannot reach"));
            pool.allow_peer(&peer).unwrap();
            pool.allow_peer(&peer).unwrap();
            pool.allow_peer(&rig.device(0, pages)).unwrap();
            for buffer in before.iter().chain(&sizes.map(|size| home.alloc(size).unwrap())) {
                let last = buffer.address() + buffer.len() - 4;
                away.use_buffer(buffer).unwrap();
                write(&away, last, 7);
                finish(&away);
                let witness = rig.read(&home, last);
                finish(&home);
                assert_eq!(witness.saw(), 7);
            }
        }
    }

    fn a_peer_that_has_no_way_to_the_memory_is_refused(rig) {
        rig.set("peers", 0);
        let pool = rig.pool_with(0, true).build().unwrap();
        for peer in [rig.device(1, true), fencepool::Device::host()] {
            assert_eq!(pool.allow_peer(&peer).unwrap_err().kind(), ErrorKind::Unsupported);
        }
        pool.queue().unwrap().alloc(MIB).unwrap();
    }
}

#[test]
fn work_that_is_pending_on_a_page_shows_at_its_new_place() {
    let rig = Rig::new(Vendor::Cuda);
    let memory = rig.backend(0).memory(Properties::DEVICE).unwrap();
    let (range, device) = (memory.reserve(8 * PAGE).unwrap(), rig.device(0, true));
    let (old, new, first) =
        (device.queue().unwrap(), device.queue().unwrap(), range.address().unwrap());
    let from = [(range, PAGE), (range, 0)];
    // SAFETY: the double reports what breaks the contract.
    unsafe {
        memory.commit_run(&range, 0, 2).unwrap();
        let stall = rig.stall(old.stream());
        write(&old, first, 7);
        for (step, skip) in [("MemMap", 1), ("MemSetAccess", 0)] {
            rig.fail(step, skip, UNKNOWN);
            assert_eq!(memory.remap(&from, &range, 4 * PAGE).unwrap_err().left, 0);
        }
        memory.remap(&from, &range, 4 * PAGE).unwrap();
        new.wait(&old.record().unwrap()).unwrap();
        let witness = rig.read(&new, first + 5 * PAGE);
        assert!(rig.breach(|| drop(memory.unmap(&range, 0))).contains("not finished"));
        thread::sleep(Duration::from_millis(20));
        drop(stall);
        finish(&new);
        assert_eq!(witness.saw(), 7);
        [0, PAGE].into_iter().for_each(|offset| memory.unmap(&range, offset).unwrap());
        assert_eq!(rig.taken("device_bytes"), 2 * PAGE);
        [4, 5].into_iter().for_each(|page| memory.decommit(&range, page * PAGE).unwrap());
        memory.unreserve(range).unwrap();
    }
}

#[test]
fn a_network_card_can_register_memory_from_before_and_after_it_was_allowed() {
    const IS_GPU_DIRECT_RDMA_CAPABLE: i32 = 15;
    let rig = Rig::new(Vendor::Cuda);
    let _context = rig.make_current(0);
    let attribute =
        rig.function::<extern "C" fn(*mut c_void, i32, u64) -> i32>("cuPointerGetAttribute");
    let is_open = |address| {
        let mut open = 0i32;
        assert_eq!(attribute((&raw mut open).cast(), IS_GPU_DIRECT_RDMA_CAPABLE, address), 0);
        open == 1
    };
    for (rdma, pages) in [(1, true), (1, false), (0, true), (0, false)] {
        rig.set("rdma", rdma);
        let pool = Pool::builder(&rig.device(0, pages)).build().unwrap();
        let queue = pool.queue().unwrap();
        let before = queue.alloc(PAGE).unwrap();
        let refusal = pool.allow_rdma().err().map(|error| error.kind());
        assert_eq!(refusal, (rdma == 0).then_some(ErrorKind::Unsupported));
        let after = queue.alloc(PAGE).unwrap();
        assert_eq!([before.address(), after.address()].map(is_open), [rdma == 1; 2]);
    }
}
