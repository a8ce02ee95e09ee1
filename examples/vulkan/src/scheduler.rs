//! Many independent streams on one `VkQueue`.
//!
//! A batch that waits holds up its whole queue, and a device may have only one. So a batch stays on
//! the host until every signal that it waits for has been submitted. Whatever the driver has is then
//! sure to finish, and one thread can wait for the batches in turn.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};

use ash::vk;
use fencepool::{Error, ErrorKind, Result};

use crate::context::{Context, failed};
use crate::stream::Commands;
use crate::timeline::Timeline;

#[derive(Debug)]
pub enum Work {
    Run(Commands),
    WaitFor(Arc<Timeline>, u64),
    /// Waits until the host gives an outcome, and then calls `resume`.
    Hold(Arc<OnceLock<Result<()>>>),
}

/// Waits for `value - 1` on its timeline, does its work, and signals `value`.
#[derive(Debug)]
struct Batch {
    timeline: Arc<Timeline>,
    value: u64,
    work: Work,
}

#[derive(Debug)]
pub struct Scheduler {
    pub context: Arc<Context>,
    /// Oldest first, so each comes after those that it waits for. Its lock is also the queue's.
    backlog: Mutex<Vec<Batch>>,
    queue: vk::Queue,
    /// Batches that have left the backlog, and whether they were submitted.
    ended: Sender<(Batch, bool)>,
}

impl Batch {
    fn waits(&self) -> impl Iterator<Item = (&Timeline, u64)> {
        let other = match &self.work {
            Work::WaitFor(timeline, value) => Some((&**timeline, *value)),
            _ => None,
        };
        [(&*self.timeline, self.value - 1)].into_iter().chain(other)
    }

    /// Whether the driver may have it, or the failure that it inherits.
    fn is_ready(&self) -> Result<bool> {
        self.waits().try_for_each(|(timeline, value)| timeline.check(value))?;
        let released = match &self.work {
            Work::Hold(outcome) => outcome.get().cloned().transpose()?.is_some(),
            _ => true,
        };
        Ok(released && self.waits().all(|(it, value)| it.submitted.load(Relaxed) >= value))
    }
}

impl Scheduler {
    /// Its thread ends once this has been dropped and the last batch has ended.
    pub fn start(context: Arc<Context>) -> Result<Arc<Self>> {
        let (ended, batches) = mpsc::channel::<(Batch, bool)>();
        let retire = move || {
            // Lavapipe 22.3 still touches a batch's semaphores after it has signalled. So the last batch
            // keeps them until another has ended, or the device is idle.
            let mut last = None;
            for (batch, submitted) in batches {
                if submitted {
                    batch.timeline.retire(batch.value);
                }
                batch.timeline.tell();
                if submitted {
                    last = Some(batch);
                }
            }
            if let Some(batch) = last {
                // SAFETY: the scheduler has gone, so nothing else uses the queue.
                let _ = unsafe { batch.timeline.context.device.device_wait_idle() };
            }
        };
        (std::thread::Builder::new().name("vulkan-retire".into()).spawn(retire))
            .map_err(|cause| Error::new(ErrorKind::Failed, format_args!("no thread: {cause}")))?;
        // SAFETY: the device was made with this queue.
        let queue = unsafe { context.device.get_device_queue(context.family, 0) };
        Ok(Arc::new(Self { context, backlog: Mutex::default(), queue, ended }))
    }

    pub fn enqueue(&self, timeline: &Arc<Timeline>, work: Work) -> Result<()> {
        let mut backlog = self.backlog.lock().unwrap();
        let value = timeline.enqueued.fetch_add(1, Relaxed) + 1;
        backlog.extend(self.offer(Batch { timeline: timeline.clone(), value, work }));
        timeline.check(value)
    }

    /// The value that follows all that has been enqueued on `timeline`.
    pub fn last(&self, timeline: &Timeline) -> u64 {
        // The lock gives this its place among the stream's other calls.
        let _backlog = self.backlog.lock().unwrap();
        timeline.enqueued.load(Relaxed)
    }

    /// Submits what a hold has let go.
    pub fn resume(&self) {
        let backlog = &mut *self.backlog.lock().unwrap();
        *backlog = backlog.drain(..).filter_map(|batch| self.offer(batch)).collect();
    }

    /// Submits a batch, fails it, or gives it back. The caller has the lock.
    fn offer(&self, batch: Batch) -> Option<Batch> {
        let outcome = match batch.is_ready() {
            Ok(false) => return Some(batch),
            ready => ready.and_then(|_| self.submit(&batch)),
        };
        match &outcome {
            Ok(()) => batch.timeline.submitted.store(batch.value, Relaxed),
            Err(error) => batch.timeline.fail(batch.value, error.clone()),
        }
        self.ended.send((batch, outcome.is_ok())).expect("the thread outlives its sender");
        None
    }

    fn submit(&self, batch: &Batch) -> Result<()> {
        let (waits, wait_values): (Vec<_>, Vec<_>) =
            batch.waits().map(|(timeline, value)| (timeline.semaphore, value)).unzip();
        let stages = [vk::PipelineStageFlags::ALL_COMMANDS; 2];
        let (signals, signal_values) = ([batch.timeline.semaphore], [batch.value]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&wait_values)
            .signal_semaphore_values(&signal_values);
        let mut info = vk::SubmitInfo::default()
            .wait_semaphores(&waits)
            .wait_dst_stage_mask(&stages[..waits.len()])
            .signal_semaphores(&signals)
            .push_next(&mut values);
        if let Work::Run(commands) = &batch.work {
            info = info.command_buffers(std::slice::from_ref(&commands.buffer));
        }
        // SAFETY: the queue is locked, and the batch keeps all that it names until it has ended.
        unsafe { self.context.device.queue_submit(self.queue, &[info], vk::Fence::null()) }
            .map_err(failed("vkQueueSubmit"))
    }
}
