//! Safe calls that are given what they do not expect: another's object, or code that panics.

use std::io::{self, Write};
use std::panic::resume_unwind;
use std::sync::mpsc;

use fencepool::backend::sim::Sim;
use fencepool::{Deadline, Device, ErrorKind, Frontier, Pool, Queue, Result, Semaphore};

const MIB: u64 = 1 << 20;

/// Keeps a queue busy until the result is dropped. A simulated one is busy until told otherwise.
fn busy(queue: &Queue) -> mpsc::Sender<()> {
    let (running, stop) = mpsc::channel();
    let _ = queue.submit([], move |[]| _ = stop.recv());
    running
}

#[test]
fn a_marker_is_not_recorded_on_another_stream() -> Result<()> {
    let sim = Sim::new();
    for device in [Device::host(), Device::new(sim.clone())] {
        let pool = Pool::builder(&device).budget(2 * MIB).build()?;
        let (a, idle, semaphore) = (pool.queue()?, pool.queue()?, Semaphore::new(0)?);
        let (buffer, _running) = (a.alloc(2 * MIB)?, busy(&a));
        drop(buffer);
        a.signal(&semaphore.at(1))?;

        let marker = semaphore.at(1).marker()?.unwrap();
        assert_eq!(idle.stream().record(&*marker).unwrap_err().kind(), ErrorKind::Invalid);
        sim.complete(idle.stream());
        assert!(pool.acquire(2 * MIB, &Frontier::new())?.ready().is_none());
        assert!(!semaphore.at(1).is_reached()?);
    }
    Ok(())
}

#[test]
fn a_markers_callback_that_panics_loses_only_itself() -> Result<()> {
    let sim = Sim::new();
    for device in [Device::host(), Device::new(sim.clone())] {
        let (queue, semaphore) = (device.queue()?, Semaphore::new(0)?);
        let running = busy(&queue);
        queue.signal(&semaphore.at(1))?;
        let (marker, (tell, told)) = (semaphore.at(1).marker()?.unwrap(), mpsc::channel());
        marker.clone().notify(Box::new(|_| resume_unwind(Box::new(()))));
        marker.notify(Box::new(move |outcome| tell.send(outcome).unwrap()));
        drop(running);
        sim.complete_all();
        told.recv().unwrap()?;
        let later = queue.record()?;
        sim.complete_all();
        later.synchronize(Deadline::NEVER)?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Writer {
    PanicsInWrite,
    PanicsInFlush,
    PanicsInWriteAndDrop,
    ClaimsTooMuch,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::PanicsInFlush => Ok(bytes.len()),
            Self::ClaimsTooMuch => Ok(usize::MAX),
            _ => resume_unwind(Box::new(())),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        resume_unwind(Box::new(()))
    }
}

struct Owned(Writer);

impl Write for Owned {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.0 == Writer::PanicsInWriteAndDrop {
            resume_unwind(Box::new(()));
        }
    }
}

#[test]
fn a_trace_writer_that_misbehaves_harms_only_its_trace() -> Result<()> {
    use Writer::*;
    for writer in [PanicsInWrite, PanicsInFlush, PanicsInWriteAndDrop, ClaimsTooMuch] {
        let pool = Pool::builder(&Device::host()).build()?;
        let (queue, recording) = (pool.queue()?, pool.record_trace(Owned(writer))?);
        // Enough rows to fill the recording's buffer.
        (0..2000).try_for_each(|_| queue.alloc(256).map(drop))?;
        let stats = pool.stats();
        assert_eq!((stats.reserved_bytes, stats.free_bytes), (0, stats.committed_bytes));
        let error = recording.finish().unwrap_err();
        assert!(error.to_string().contains("the writer"), "{writer:?}: {error}");
        pool.record_trace(io::sink())?.finish()?;
    }
    Ok(())
}
