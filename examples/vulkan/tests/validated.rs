//! The backend on a real driver, with the validation layer on. `./tasks vulkan` picks lavapipe.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use ash::vk;
use fencepool::backend::Backend;
use fencepool::{
    Buffer, Caching, Deadline, Device, Error, ErrorKind, Pool, Properties, Queue, Request,
    Semaphore, Visibility,
};
use fencepool_testkit::conformance;
use fencepool_vulkan::{Vulkan, VulkanStream, locate};

const MIB: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// What the layer says of `test`, up to and including the device's destruction.
fn complaints(test: impl FnOnce(Vulkan)) -> Vec<String> {
    let (vulkan, messages) = Vulkan::validated().unwrap();
    test(vulkan);
    let next = || match messages.recv_timeout(PATIENCE) {
        Err(RecvTimeoutError::Timeout) => panic!("the device was never destroyed"),
        message => message.ok(),
    };
    std::iter::from_fn(next).collect()
}

fn validly(test: impl FnOnce(Device)) {
    let complaints = complaints(|vulkan| test(Device::new(vulkan)));
    assert!(complaints.is_empty(), "{complaints:#?}");
}

fn fill(queue: &Queue, buffer: &Buffer, byte: u8) {
    queue.use_buffer(buffer).unwrap();
    let ((raw, offset), word) = (locate(buffer).unwrap(), u32::from_ne_bytes([byte; 4]));
    let stream = VulkanStream::of(queue).unwrap();
    // SAFETY: the queue uses the buffer.
    unsafe { stream.run(|vk, list| vk.cmd_fill_buffer(list, raw, offset, buffer.len(), word)) }
        .unwrap();
}

fn copy(queue: &Queue, from: &Buffer, to: &Buffer) {
    let [source, target] = [from, to].map(|buffer| {
        queue.use_buffer(buffer).unwrap();
        locate(buffer).unwrap()
    });
    let region = [vk::BufferCopy { src_offset: source.1, dst_offset: target.1, size: to.len() }];
    let stream = VulkanStream::of(queue).unwrap();
    // SAFETY: the queue uses both buffers.
    unsafe { stream.run(|vk, list| vk.cmd_copy_buffer(list, source.0, target.0, &region)) }
        .unwrap();
}

fn holds(buffer: &Buffer, byte: u8) -> bool {
    buffer
        .read_bytes(Deadline::after(PATIENCE), |bytes| bytes.iter().all(|&it| it == byte))
        .unwrap()
}

fn on_the_host(queue: &Queue, size: u64) -> Buffer {
    queue.alloc(Request::new(size).properties(Properties::HOST)).unwrap()
}

#[test]
fn it_conforms_with_nothing_skipped() {
    validly(|device| {
        let report = conformance::run(&device);
        println!("{report}");
        assert!(report.passed() && report.skipped() == 0, "{report}");
    });
}

#[test]
fn the_layer_is_listening() {
    let leak = |vulkan: Vulkan| _ = vulkan.memory(Properties::DEVICE).unwrap().allocate(256);
    assert!(complaints(leak).iter().any(|text| text.contains("has not been destroyed")));
}

#[test]
fn bytes_pass_through_each_kind_of_memory() {
    validly(|device| {
        let queue = device.queue().unwrap();
        let kinds =
            [Visibility::Upload, Visibility::Device, Visibility::Both, Visibility::Readback];
        let buffers = kinds
            .map(|kind| queue.alloc(Request::new(4096).properties(Properties::new(kind))).unwrap());
        buffers[0].with_bytes(Deadline::NEVER, |bytes| bytes.fill(7)).unwrap();
        buffers.windows(2).for_each(|two| copy(&queue, &two[0], &two[1]));
        assert!(holds(&buffers[3], 7) && holds(&buffers[2], 7));
        let hidden = buffers[1].read_bytes(Deadline::NEVER, |_| ());
        assert_eq!(hidden.unwrap_err().kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn what_the_device_cannot_give_is_refused_at_once() {
    validly(|device| {
        let queue = Pool::builder(&device).timeout(PATIENCE).build().unwrap().queue().unwrap();
        assert_eq!(queue.alloc(1 << 39).unwrap_err().kind(), ErrorKind::TooLarge);
        let absent = Request::new(256).properties(Properties::DEVICE.with_caching(Caching::Cached));
        let error = device.queue().unwrap().alloc(absent).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn memory_changes_streams_only_after_its_commands() {
    validly(|device| {
        let pool = Pool::builder(&device).budget(2 * MIB).timeout(PATIENCE).build().unwrap();
        let (queues, host) = ([(); 3].map(|()| pool.queue().unwrap()), device.queue().unwrap());
        let seen: Vec<_> = (0..30).map(|_| on_the_host(&host, 4096)).collect();
        let stall = queues[0].stream().hold().unwrap();
        for (turn, seen) in seen.iter().enumerate() {
            // Filled on one stream and read on the next, which a stream that is not ordered after
            // both would come between.
            let (writer, reader) = (&queues[turn % 3], &queues[(turn + 2) % 3]);
            let buffer = writer.alloc(2 * MIB).unwrap();
            fill(writer, &buffer, turn as u8 + 1);
            reader.wait(&writer.record().unwrap()).unwrap();
            copy(reader, &buffer, seen);
        }
        assert!(queues.iter().all(|queue| !queue.record().unwrap().is_complete().unwrap()));
        stall(Ok(()));
        assert!((1..).zip(&seen).all(|(byte, seen)| holds(seen, byte)));
        assert_eq!(pool.stats().commits, 1);
    });
}

#[test]
fn a_queue_waits_for_another_backend_and_skips_its_work_after_a_failure() {
    validly(|device| {
        let (queue, host) = (device.queue().unwrap(), Device::host().queue().unwrap());
        let (buffer, gate) = (on_the_host(&queue, 256), Semaphore::new(0).unwrap());
        host.wait_for(&gate.at(1)).unwrap();
        queue.wait(&host.record().unwrap()).unwrap();
        fill(&queue, &buffer, 1);
        assert!(!queue.record().unwrap().is_complete().unwrap());
        gate.signal(1).unwrap();
        assert!(holds(&buffer, 1));

        let (doomed, (raw, offset)) = (device.queue().unwrap(), locate(&buffer).unwrap());
        doomed.wait_for(&gate.at(2)).unwrap();
        let stream = VulkanStream::of(&doomed).unwrap();
        // SAFETY: it never runs.
        unsafe { stream.run(|vk, list| vk.cmd_fill_buffer(list, raw, offset, 256, 0)) }.unwrap();
        gate.fail(Error::new(ErrorKind::Failed, "given up"));
        assert!(doomed.synchronize(Deadline::NEVER).unwrap_err().to_string().contains("given up"));
        // The driver's one queue would have run it by the time that it has run this.
        fill(&queue, &on_the_host(&queue, 256), 2);
        queue.synchronize(Deadline::after(PATIENCE)).unwrap();
        assert!(holds(&buffer, 1));
    });
}
