//! fencepool's [`Stream`] and [`Marker`], on a timeline semaphore.

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use ash::vk;
use fencepool::backend::{Completion, Marker, Stream};
use fencepool::{Error, ErrorKind, Queue, Result};

use crate::context::{Context, failed};
use crate::scheduler::{Scheduler, Work};
use crate::timeline::Timeline;

/// Command buffers that run one after the other, each seeing what the last one wrote.
#[derive(Debug)]
pub struct VulkanStream {
    scheduler: Arc<Scheduler>,
    timeline: Arc<Timeline>,
}

#[derive(Debug)]
struct Value {
    timeline: Arc<Timeline>,
    value: AtomicU64,
}

/// A command buffer with a pool of its own, so that any thread may record or destroy it.
#[derive(Debug)]
pub struct Commands {
    context: Arc<Context>,
    pool: vk::CommandPool,
    pub buffer: vk::CommandBuffer,
}

impl VulkanStream {
    pub(crate) fn new(scheduler: &Arc<Scheduler>) -> Result<Self> {
        Ok(Self { scheduler: scheduler.clone(), timeline: Timeline::new(&scheduler.context)? })
    }

    /// A queue's stream, if it is of this backend.
    pub fn of(queue: &Queue) -> Option<&Self> {
        (queue.stream() as &dyn Any).downcast_ref()
    }

    /// Enqueues the commands that `record` writes.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports, or the error with which the stream has failed.
    ///
    /// # Safety
    ///
    /// The commands are valid on a compute queue, and touch only what is this stream's to touch
    /// when it gets there.
    pub unsafe fn run(&self, record: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Result<()> {
        let commands = Commands::begin(&self.scheduler.context)?;
        let (device, buffer) = (&commands.context.device, commands.buffer);
        record(device, buffer);
        // A semaphore orders the host after the writes, but does not make them visible to it.
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::MEMORY_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ | vk::AccessFlags::HOST_WRITE);
        let (from, to) = (vk::PipelineStageFlags::ALL_COMMANDS, vk::PipelineStageFlags::HOST);
        // SAFETY: the buffer is recording, and only this thread has it.
        unsafe {
            device.cmd_pipeline_barrier(buffer, from, to, Default::default(), &[barrier], &[], &[]);
            device.end_command_buffer(buffer).map_err(failed("vkEndCommandBuffer"))?;
        }
        self.scheduler.enqueue(&self.timeline, Work::Run(commands))
    }

    /// The marker as this backend's, if it is of this device.
    fn value<'a>(&self, marker: &'a dyn Marker) -> Result<&'a Value> {
        ((marker as &dyn Any).downcast_ref::<Value>())
            .filter(|marker| Arc::ptr_eq(&marker.timeline.context, &self.timeline.context))
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the marker is of another device"))
    }
}

// SAFETY: batches are numbered under one lock, and each waits for the one before it.
unsafe impl Stream for VulkanStream {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        Ok(Arc::new(Value { timeline: self.timeline.clone(), value: 0.into() }))
    }

    /// Every batch signals already, so this calls no driver.
    fn record(&self, marker: &dyn Marker) -> Result<()> {
        let marker = self.value(marker)?;
        if !Arc::ptr_eq(&marker.timeline, &self.timeline) {
            return Err(Error::new(ErrorKind::Invalid, "the marker is of another stream"));
        }
        marker.value.store(self.scheduler.last(&self.timeline), Relaxed);
        Ok(())
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let Value { timeline, value } = self.value(marker)?;
        self.scheduler.enqueue(&self.timeline, Work::WaitFor(timeline.clone(), value.load(Relaxed)))
    }

    fn hold(&self) -> Result<Completion> {
        let (scheduler, outcome) = (self.scheduler.clone(), Arc::new(OnceLock::new()));
        scheduler.enqueue(&self.timeline, Work::Hold(outcome.clone()))?;
        Ok(Box::new(move |result| {
            let _ = outcome.set(result);
            scheduler.resume();
        }))
    }
}

// SAFETY: it reports completion only once the driver says that the semaphore has its value.
unsafe impl Marker for Value {
    fn query(&self) -> Result<bool> {
        self.timeline.is_reached(self.value.load(Relaxed))
    }

    fn notify(self: Arc<Self>, done: Completion) {
        self.timeline.notify(self.value.load(Relaxed), done);
    }
}

impl Commands {
    fn begin(context: &Arc<Context>) -> Result<Self> {
        let device = &context.device;
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(context.family);
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        // SAFETY: the device is alive, and only this thread has the pool.
        unsafe {
            let pool = device.create_command_pool(&info, None);
            let pool = pool.map_err(failed("vkCreateCommandPool"))?;
            let mut this = Self { context: context.clone(), pool, buffer: Default::default() };
            let info = vk::CommandBufferAllocateInfo::default().command_pool(pool);
            let buffers = device.allocate_command_buffers(&info.command_buffer_count(1));
            this.buffer = buffers.map_err(failed("vkAllocateCommandBuffers"))?[0];
            let info = vk::CommandBufferBeginInfo::default().flags(once);
            let begun = device.begin_command_buffer(this.buffer, &info);
            begun.map(|()| this).map_err(failed("vkBeginCommandBuffer"))
        }
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: its batch has ended, or was never submitted.
        unsafe { self.context.device.destroy_command_pool(self.pool, None) };
    }
}
