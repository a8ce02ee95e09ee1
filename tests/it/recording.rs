//! The rows that a pool writes about itself. The command's tests replay them.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use fencepool::backend::sim::{Pace, Sim};
use fencepool::{ErrorKind, Member, Pool, Result, Semaphore};

use crate::allocations;
use crate::simulated::*;

#[derive(Clone, Default)]
struct Text(Arc<Mutex<Vec<u8>>>);

impl Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The rows of `work` on one line, with the queues called A, B, ... as they first appear.
fn rows(pool: &Pool, work: impl FnOnce() -> Result<()>) -> Result<String> {
    let text = Text::default();
    let recording = pool.record_trace(text.clone())?;
    work()?;
    recording.finish()?;
    let text = String::from_utf8(text.0.lock().unwrap().clone()).unwrap();
    let mut streams = Vec::new();
    let rows = text.strip_prefix("op,id,size,stream\n").unwrap().lines().map(|row| {
        let (start, stream) = row.rsplit_once(',').unwrap();
        if stream == "host" {
            return row.to_owned();
        }
        if !streams.contains(&stream) {
            streams.push(stream);
        }
        let letter = b'A' + streams.iter().position(|&it| it == stream).unwrap() as u8;
        format!("{start},{}", letter as char)
    });
    Ok(rows.collect::<Vec<_>>().join(" "))
}

fn sim() -> Sim {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    sim
}

#[test]
fn every_kind_of_pool_records_a_warm_queue_and_nothing_before_or_after() -> Result<()> {
    for member in [Member::heap(), Member::fixed(KIB, 256, 4), Member::direct()] {
        let pool = builder(&sim()).member(member).build()?;
        let queue = pool.queue()?;
        let (earlier, mut outliving) = (queue.alloc(1000)?, None);
        drop(queue.alloc(1000)?);
        let first = rows(&pool, || {
            drop((earlier, queue.alloc(1000)?));
            outliving = Some(queue.alloc(1000)?);
            Ok(())
        })?;
        assert_eq!(first, "alloc,1,1000,A free,1,,A alloc,3,1000,A");
        let second = rows(&pool, || queue.alloc_transient(7).map(|it| drop((outliving, it))))?;
        assert_eq!(second, "alloc,1,7,A free,1,,A");
    }
    Ok(())
}

#[test]
fn uses_events_and_host_waits_are_rows() -> Result<()> {
    let pool = pool(&sim(), 8 * PAGE);
    let [a, b, c] = queues(&pool);
    let rows = rows(&pool, || {
        let buffer = a.alloc(KIB)?;
        let event = a.record()?;
        b.wait(&event)?;
        b.free(buffer);
        event.synchronize(patience())?;
        let buffer = b.alloc(MIB)?;
        c.use_buffer(&buffer)?;
        drop(buffer);
        c.synchronize(patience())
    })?;
    let expected = "alloc,1,1024,A record,0,,A wait,0,,B free,1,,B wait,0,,host sync,,,host \
        alloc,7,1048576,B record,1,,B wait,1,,C use,7,,C free,7,,B record,2,,C sync,,,C";
    assert_eq!(rows, expected);
    Ok(())
}

#[test]
fn a_semaphore_is_an_event_and_the_pools_own_waits_are_left_out() -> Result<()> {
    let (pool, semaphore) = (pool(&Sim::new(), PAGE), Semaphore::new(0)?);
    let [a, b] = queues(&pool);
    let rows = rows(&pool, || {
        drop(a.alloc(PAGE)?);
        let _held = b.alloc(PAGE)?;
        b.signal(&semaphore.at(5))?;
        a.wait_for(&semaphore.at(3))
    })?;
    assert_eq!(pool.stats().waits, 1);
    assert_eq!(
        rows,
        "alloc,1,2097152,A free,1,,A alloc,3,2097152,B record,0,,B wait,0,,A free,3,,B"
    );
    Ok(())
}

#[test]
fn reservations_are_recorded_on_the_timelines_of_their_frontiers() -> Result<()> {
    let pool = builder(&sim()).member(Member::fixed(KIB, 256, 1)).build()?;
    let queue = pool.queue()?;
    let rows = rows(&pool, || {
        drop(pool.allocate(KIB, ANYONE)?);
        for _ in 0..2 {
            pool.acquire(KIB, &queue.frontier())?.ready().unwrap().release(queue.now());
        }
        Ok(())
    })?;
    let expected =
        "alloc,1,1024,host free,1,,host alloc,3,1024,A free,3,,A alloc,5,1024,A free,5,,A";
    assert_eq!(rows, expected);
    Ok(())
}

#[test]
fn a_recorded_release_does_not_allocate_and_afterwards_neither_does_an_allocation() -> Result<()> {
    let pool = pool(&sim(), PAGE);
    let all: [_; 6] = queues(&pool);
    let rows = rows(&pool, || {
        let buffer = all[0].alloc(KIB)?;
        all.iter().for_each(|queue| queue.record_use(&buffer));
        assert_eq!(allocations::during(|| drop(buffer)), 0);
        Ok(())
    })?;
    assert_eq!(rows.matches("use,1").count(), 5);
    let churn = || (0..10).for_each(|_| drop(all[0].alloc(KIB).unwrap()));
    churn();
    assert_eq!(allocations::during(churn), 0);
    Ok(())
}

#[test]
fn a_full_disk_or_a_second_recording_is_an_error_that_leaves_the_pool_working() -> Result<()> {
    let pool = pool(&sim(), PAGE);
    let (queue, recording) = (pool.queue()?, pool.record_trace(io::Cursor::new([0; 100]))?);
    assert_error(pool.record_trace(io::sink()), ErrorKind::Invalid, "already");
    (0..2000).try_for_each(|_| queue.alloc(KIB).map(drop))?;
    assert_error(recording.finish(), ErrorKind::Failed, "cannot write the trace");
    assert_eq!(rows(&pool, || queue.alloc(1).map(drop))?, "alloc,1,1,A free,1,,A");
    Ok(())
}

#[test]
fn each_free_names_its_own_buffer() -> Result<()> {
    let mut outliving = None;
    let pool = pool(&sim(), PAGE);
    let queue = pool.queue()?;
    let work = || {
        let (first, _second) = (queue.alloc(1)?, queue.alloc(2)?);
        drop(first);
        queue.alloc(3).map(|third| outliving = Some(third))
    };
    assert_eq!(rows(&pool, work)?, "alloc,1,1,A alloc,2,2,A free,1,,A alloc,4,3,A free,2,,A");
    Ok(())
}

#[test]
fn a_reservation_belongs_to_the_queue_whose_open_epoch_it_names() -> Result<()> {
    let pool = pool(&sim(), PAGE);
    let mut both = queues::<2>(&pool);
    both.sort_by_key(|queue| queue.now().timeline());
    let [a, b] = &both;
    let work = || {
        let closed = a.record()?.point();
        pool.allocate(1, &[closed, b.now()].into_iter().collect())?.release(closed);
        Ok(())
    };
    assert_eq!(rows(&pool, work)?, "record,0,,A alloc,2,1,B free,2,,A");
    Ok(())
}

#[test]
fn a_recording_ends_with_its_handle_and_leaves_the_pool_as_it_was() -> Result<()> {
    let pool = pool(&sim(), PAGE);
    let queue = pool.queue()?;
    drop(pool.record_trace(io::sink())?);
    (0..2).try_for_each(|_| queue.alloc(KIB).map(drop))?;
    assert_eq!(allocations::during(|| drop(queue.alloc(KIB))), 0);
    let recording = pool.record_trace(io::sink())?;
    pool.close(patience())?;
    recording.finish()?;
    assert_error(queue.alloc(KIB), ErrorKind::Closed, "closed");
    Ok(())
}

#[test]
fn a_writer_that_panics_as_it_is_dropped_harms_nothing() -> Result<()> {
    struct Spiteful;

    impl std::io::Write for Spiteful {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    impl Drop for Spiteful {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }

    let pool = pool(&Sim::new(), PAGE);
    drop(pool.record_trace(Spiteful)?);
    pool.allocate(PAGE, ANYONE).map(drop)
}
