//! A memory type, as fencepool's [`Memory`].

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ash::vk::{self, Handle, MemoryPropertyFlags as Flags};
use fencepool::backend::{Memory, Slab};
use fencepool::{
    Buffer, Caching, Error, ErrorKind, Properties, Resolved, Result, Usage, Visibility,
};

use crate::context::{Context, failed};

/// The `VkBuffer` that a buffer of this backend lies in, and its offset there. `None` if it has no
/// memory.
pub fn locate(buffer: &Buffer) -> Option<(vk::Buffer, u64)> {
    let Resolved::Memory { slab, offset, .. } = buffer.resolve() else { return None };
    Some((vk::Buffer::from_raw(slab.handle()), offset))
}

#[derive(Debug)]
pub struct MemoryType {
    context: Arc<Context>,
    index: u32,
    properties: Properties,
    granule: u64,
    largest: u64,
    /// What is bound to each slab's buffer.
    bound: Mutex<HashMap<vk::Buffer, vk::DeviceMemory>>,
}

/// A buffer for every use, so that one slab serves all requests.
fn create_buffer(context: &Context, size: u64) -> Result<(vk::Buffer, vk::MemoryRequirements)> {
    type Use = vk::BufferUsageFlags;
    let usage = Use::STORAGE_BUFFER | Use::UNIFORM_BUFFER | Use::TRANSFER_SRC | Use::TRANSFER_DST;
    let info = vk::BufferCreateInfo::default().size(size).usage(usage);
    // SAFETY: the device is alive, and the size is not 0.
    unsafe {
        let buffer = context.device.create_buffer(&info, None).map_err(failed("vkCreateBuffer"))?;
        Ok((buffer, context.device.get_buffer_memory_requirements(buffer)))
    }
}

/// What a type with these flags is, when it is used for `visibility`.
fn describe(flags: Flags, visibility: Visibility) -> Option<Properties> {
    // The pool never flushes, so memory that is mapped has to be coherent.
    let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
    let (visibility, needs) = match visibility {
        Visibility::Any | Visibility::Device => (Visibility::Device, Flags::DEVICE_LOCAL),
        Visibility::Both => (Visibility::Both, Flags::DEVICE_LOCAL | mapped),
        _ => (Visibility::Host, mapped),
    };
    let caching = match (visibility, flags.contains(Flags::HOST_CACHED)) {
        (Visibility::Device, _) => Caching::Any,
        (_, true) => Caching::Cached,
        (_, false) => Caching::Uncached,
    };
    // Any other flag is for a feature that is not turned on.
    let usable = flags.contains(needs)
        && (Flags::DEVICE_LOCAL | mapped | Flags::HOST_CACHED).contains(flags);
    usable.then(|| Properties::new(visibility).with_caching(caching).with_usage(Usage::all()))
}

impl MemoryType {
    pub fn choose(context: &Arc<Context>, wanted: Properties) -> Result<Self> {
        // Buffers of one usage all allow the same types, and have the same alignment.
        let (probe, needs) = create_buffer(context, 1)?;
        // SAFETY: nothing else has seen it.
        unsafe { context.device.destroy_buffer(probe, None) };
        let reads_back = wanted.visibility() == Visibility::Readback;
        // Vulkan lists the plainest and fastest type first, and the first minimum wins.
        let (index, kind, properties) = (0..)
            .zip(context.memory.memory_types_as_slice())
            .filter(|(index, _)| needs.memory_type_bits & (1 << index) != 0)
            .filter_map(|(index, kind)| {
                Some((index, kind, describe(kind.property_flags, wanted.visibility())?))
            })
            .filter(|(.., properties)| properties.satisfies(wanted))
            .min_by_key(|(.., properties)| reads_back && properties.caching() != Caching::Cached)
            .ok_or_else(|| {
                Error::new(ErrorKind::Unsupported, format_args!("no memory type has {wanted:?}"))
            })?;
        let heap = context.memory.memory_heaps[kind.heap_index as usize].size;
        Ok(Self {
            context: context.clone(),
            index,
            properties,
            granule: needs.alignment,
            largest: heap.min(context.largest_allocation),
            bound: Mutex::default(),
        })
    }

    /// Fills in `buffer` and `memory` as it goes, so that the caller can undo a failure.
    fn build(
        &self,
        size: u64,
        buffer: &mut vk::Buffer,
        memory: &mut vk::DeviceMemory,
    ) -> Result<Slab> {
        let (device, needs);
        (device, (*buffer, needs)) = (&self.context.device, create_buffer(&self.context, size)?);
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.size)
            .memory_type_index(self.index);
        let slab = Slab::new(buffer.as_raw(), size);
        // SAFETY: the memory is of a type and a size that the buffer allows, and nobody else has
        // either. It is mapped only if its type is visible to the host.
        unsafe {
            *memory = device.allocate_memory(&info, None).map_err(failed("vkAllocateMemory"))?;
            device.bind_buffer_memory(*buffer, *memory, 0).map_err(failed("vkBindBufferMemory"))?;
            if self.properties.visibility() == Visibility::Device {
                return Ok(slab);
            }
            let first = device.map_memory(*memory, 0, size, Default::default());
            let first = NonNull::new_unchecked(first.map_err(failed("vkMapMemory"))?.cast::<u8>());
            // Safe code will read these bytes, and Vulkan leaves them undefined.
            first.write_bytes(0, size as usize);
            Ok(slab.with_host_pointer(first))
        }
    }

    /// # Safety
    ///
    /// Each is null or this object's, and nothing uses it.
    unsafe fn destroy(&self, buffer: vk::Buffer, memory: vk::DeviceMemory) {
        // SAFETY: the caller's word. Freeing memory unmaps it.
        unsafe {
            self.context.device.destroy_buffer(buffer, None);
            self.context.device.free_memory(memory, None);
        }
        self.context.allocations_left.fetch_add(1, Relaxed);
    }
}

// SAFETY: each slab is an allocation of its own. Those that are mapped are coherent and zeroed.
unsafe impl Memory for MemoryType {
    fn properties(&self) -> Properties {
        self.properties
    }

    fn largest_slab(&self) -> u64 {
        self.largest - self.largest % self.granule
    }

    fn conform(&self, size: u64) -> u64 {
        size.checked_next_multiple_of(self.granule).unwrap_or(size)
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        // The pool keeps to this, but the method is safe for anyone to call.
        if !(1..=self.largest_slab()).contains(&size) {
            return Err(Error::new(ErrorKind::Invalid, format_args!("no slab has {size} bytes")));
        }
        (self.context.allocations_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)))
            .map_err(|_| Error::new(ErrorKind::OutOfMemory, "the device allows no more slabs"))?;
        let (mut buffer, mut memory) = Default::default();
        let slab = self.build(size, &mut buffer, &mut memory);
        match slab {
            Ok(_) => _ = self.bound.lock().unwrap().insert(buffer, memory),
            // SAFETY: nobody has seen them.
            Err(_) => unsafe { self.destroy(buffer, memory) },
        }
        slab
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        let buffer = vk::Buffer::from_raw(slab.handle());
        let memory = self.bound.lock().unwrap().remove(&buffer).unwrap_or_default();
        // SAFETY: the caller says that the slab is this object's, and idle.
        unsafe { self.destroy(buffer, memory) };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lavapipe has one type, with every flag. These are a discrete card's.
    #[test]
    fn a_type_is_used_only_for_what_its_flags_allow() {
        let system = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let serves = |flags| {
            [Visibility::Device, Visibility::Host, Visibility::Both]
                .map(|visibility| describe(flags, visibility).is_some())
        };
        assert_eq!(serves(Flags::DEVICE_LOCAL), [true, false, false]);
        assert_eq!(serves(system), [false, true, false]);
        assert_eq!(serves(system | Flags::DEVICE_LOCAL), [true; 3]);
        assert_eq!(serves(Flags::HOST_VISIBLE | Flags::HOST_CACHED), [false; 3]);
        assert_eq!(serves(Flags::DEVICE_LOCAL | Flags::PROTECTED), [false; 3]);
        let caching = |flags| describe(flags, Visibility::Upload).unwrap().caching();
        assert_eq!(caching(system), Caching::Uncached);
        assert_eq!(caching(system | Flags::HOST_CACHED), Caching::Cached);
    }
}
