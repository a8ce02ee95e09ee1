//! The live peak, tags, each member's accounts, time spent waiting, and events.

use std::thread;
use std::time::Duration;

use fencepool::backend::sim::Sim;
use fencepool::{Deadline, Device, ErrorKind, Member, Pool, Request, Result};

use crate::simulated::*;

fn tagged(size: u64, tag: &'static str) -> Request {
    Request::new(size).tag(tag)
}

#[test]
fn the_live_peak_spans_the_members_and_starts_again_from_what_is_live() -> Result<()> {
    let members = builder(&Sim::new()).member(Member::fixed(KIB, 256, 4)).member(Member::heap());
    let pool = members.track_peak(true).build()?;
    let [queue] = queues(&pool);
    let _block = pool.allocate(1, ANYONE)?;
    drop(queue.alloc(MIB)?);
    drop((queue.alloc(MIB)?, queue.alloc_many(KIB, 2)?));
    assert_eq!(pool.stats().peak_reserved_bytes, Some(MIB + 3 * KIB));
    assert_eq!([pool.reset_peak()?, pool.reset_peak()?], [MIB + 3 * KIB, KIB]);
    drop(queue.alloc(4 * KIB)?);
    assert_eq!(pool.reset_peak()?, 5 * KIB);

    let plain = builder(&Sim::new()).build()?;
    assert_eq!(plain.stats().peak_reserved_bytes, None);
    assert_error(plain.reset_peak(), ErrorKind::Invalid, "track_peak(true)");
    Ok(())
}

#[test]
fn a_tag_counts_until_the_release_whichever_way_that_comes() -> Result<()> {
    let pool = Pool::builder(&Device::host()).build()?;
    let [queue, other] = queues(&pool);
    let request = tagged(1000, "kv");
    let live = || pool.live_by_tag().iter().map(|&(_, bytes)| bytes).sum::<u64>();
    let mut recording = None;
    for _ in 0..2 {
        let [dropped, elsewhere, cloned] = [(); 3].map(|()| queue.alloc(request).unwrap());
        let (clone, transient) = (cloned.clone(), queue.alloc_transient(request)?);
        let [released, unused, adopted] = [(); 3].map(|()| pool.allocate(request, ANYONE).unwrap());
        let adopted = queue.adopt(adopted)?;
        assert_eq!(pool.live_by_tag(), [("kv", 7 * KIB)]);
        drop((dropped, cloned, unused, transient));
        other.free(elsewhere);
        released.release(queue.now());
        assert_eq!(live(), 2 * KIB);
        drop((clone, adopted));
        let untagged = [(); 7].map(|()| queue.alloc(1000).unwrap());
        assert_eq!(live(), 0);
        drop(untagged);
        assert_eq!(live(), 0);
        recording = recording.or_else(|| pool.record_trace(std::io::sink()).ok());
    }
    recording.unwrap().finish()
}

#[test]
fn a_growable_buffer_counts_for_the_pages_that_it_has() -> Result<()> {
    let pool = builder(&Sim::new()).track_peak(true).build()?;
    let ([queue], recording) = (queues(&pool), pool.record_trace(std::io::sink())?);
    let mut cache = queue.alloc_growable(tagged(1 << 30, "kv"))?;
    for (len, pages) in [(1, 1), (3 * PAGE, 3), (PAGE + 1, 2)] {
        queue.resize(&mut cache, len)?;
        assert_eq!(pool.live_by_tag(), [("kv", pages * PAGE)]);
        assert_eq!(pool.member_stats()[0].reserved_bytes, pages * PAGE);
    }
    drop(cache);
    assert_eq!([pool.reset_peak()?, pool.reset_peak()?], [3 * PAGE, 0]);
    assert_eq!(pool.live_by_tag(), [("kv", 0)]);
    recording.finish()
}

#[test]
fn a_counted_release_allocates_nothing() -> Result<()> {
    let pool = builder(&Sim::new()).track_peak(true).build()?;
    let [queue] = queues(&pool);
    let held = (queue.alloc(tagged(KIB, "kv"))?, pool.allocate(tagged(KIB, "kv"), ANYONE)?);
    assert_eq!(crate::allocations::during(|| drop(held)), 0);
    Ok(())
}

#[test]
fn a_time_out_and_a_failed_close_name_the_tags_that_are_live() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let ask = |size, tag| pool.allocate(tagged(size, tag), ANYONE);
    drop(ask(KIB, "scratch")?);
    let _held = (ask(MIB, "weights")?, ask(KIB, "kv")?, ask(KIB, "kv")?);
    let words = "; live by tag: kv 2048, weights 1048576";
    let error = assert_error(pool.allocate(at_once(MIB), ANYONE), ErrorKind::TimedOut, words);
    assert_eq!(error.shortage().unwrap().live_by_tag, [("kv", 2 * KIB), ("weights", MIB)]);
    assert_error(pool.close(Deadline::NOW), ErrorKind::TimedOut, words);
    assert_eq!(pool.live_by_tag(), [("kv", 2 * KIB), ("scratch", 0), ("weights", MIB)]);
    Ok(())
}

#[test]
fn each_member_has_its_own_accounts() -> Result<()> {
    let members = builder(&Sim::new()).member(Member::fixed(MIB, 256, 4)).member(Member::heap());
    let pool = members.build()?;
    let [queue] = queues(&pool);
    let _held = (queue.alloc_many(MIB, 3)?, queue.alloc(5 * MIB)?);
    drop(queue.alloc(2 * MIB)?);
    let members = pool.member_stats().into_iter().map(|it| {
        let bytes = [it.reserved_bytes, it.free_bytes, it.pending_bytes, it.committed_bytes];
        (it.reservations, bytes.map(|bytes| bytes / MIB))
    });
    assert_eq!(members.collect::<Vec<_>>(), [(3, [3, 1, 0, 4]), (1, [5, 3, 2, 8])]);
    Ok(())
}

#[test]
fn time_spent_waiting_grows_only_while_a_request_waits() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let waits = || (pool.stats().blocked, pool.stats().blocked_now);
    let held = pool.allocate(PAGE, ANYONE)?;
    assert!(pool.allocate(at_once(PAGE), ANYONE).is_err());
    assert_eq!((waits(), pool.stats().blocked_time), ((0, 0), Duration::ZERO));
    let so_far = Duration::from_millis(2);
    thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || pool.allocate(PAGE, ANYONE).map(drop));
        until(|| pool.stats().blocked_time >= so_far);
        assert_eq!(waits(), (1, 1));
        drop(held);
        blocked.woken()
    })?;
    let ended = pool.stats().blocked_time;
    assert!(ended >= so_far);
    assert_eq!((waits(), pool.stats().blocked_time), ((1, 0), ended));
    Ok(())
}

#[cfg(feature = "tracing")]
mod events {
    use std::sync::{Arc, Mutex};

    use tracing::span::{Attributes, Id, Record};
    use tracing::{Event, Metadata, Subscriber};

    use super::*;

    /// Keeps the fields of each event as one line.
    struct Lines(Arc<Mutex<Vec<String>>>);

    impl Subscriber for Lines {
        fn enabled(&self, metadata: &Metadata<'_>) -> bool {
            metadata.target() == "fencepool"
        }
        fn event(&self, event: &Event<'_>) {
            let mut fields = Vec::new();
            event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
                fields.push(format!("{field}={value:?}"));
            });
            self.0.lock().unwrap().push(fields.join(" "));
        }
        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    #[test]
    fn growth_and_waits_are_events_and_reuse_is_not() -> Result<()> {
        let (pool, lines) = (pool(&Sim::new(), PAGE), Arc::<Mutex<Vec<String>>>::default());
        // With one subscriber only, `tracing` would let another test's thread turn these events off.
        let _other = tracing::Dispatch::new(Lines(Arc::default()));
        let _subscribed = tracing::subscriber::set_default(Lines(lines.clone()));
        drop(pool.allocate(PAGE, ANYONE)?);
        let held = pool.allocate(PAGE, ANYONE)?;
        assert!(pool.allocate(at_once(1), ANYONE).is_err());
        thread::scope(|threads| {
            threads.spawn(|| {
                until(|| pool.stats().blocked_now == 1);
                drop(held);
            });
            pool.allocate(tagged(2, "kv").priority(3), ANYONE).map(drop)
        })?;
        pool.trim(0)?;
        let starts = [
            "message=committed bytes changed member=0 from=0 to=2097152",
            "message=a request gave up size=1 cause=\"over budget for 1 bytes",
            "message=a request waits size=2 tag=\"kv\" priority=3",
            "message=served after a wait size=2 tag=\"kv\" seconds=",
            "message=committed bytes changed member=0 from=2097152 to=0",
        ];
        let lines = lines.lock().unwrap();
        assert_eq!(lines.len(), starts.len(), "{lines:#?}");
        assert!(lines.iter().zip(starts).all(|(it, start)| it.starts_with(start)), "{lines:#?}");
        Ok(())
    }
}
