//! Opening a device. Nothing here is particular to fencepool.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use ash::ext::debug_utils;
use ash::{Entry, vk};
use fencepool::{Error, ErrorKind, Result};

/// Turns a call's failure into an error that names it.
pub fn failed(call: &'static str) -> impl Fn(vk::Result) -> Error {
    move |code| {
        let kind = match code {
            // The pool waits these out.
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_OUT_OF_HOST_MEMORY
            | vk::Result::ERROR_TOO_MANY_OBJECTS => ErrorKind::OutOfMemory,
            vk::Result::ERROR_INCOMPATIBLE_DRIVER
            | vk::Result::ERROR_INITIALIZATION_FAILED
            | vk::Result::ERROR_LAYER_NOT_PRESENT => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        };
        Error::new(kind, format_args!("{call} failed: {code:?}"))
    }
}

/// A context may be dropped on a thread that `main` does not wait for. That unloads the driver, which
/// must not happen while an exit runs the driver's handlers. So a drop holds this lock.
static IS_EXITING: Mutex<bool> = Mutex::new(false);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

extern "C" fn exiting() {
    *IS_EXITING.lock().unwrap() = true;
}

/// Every object of the device holds this, so it goes last.
pub struct Context {
    pub device: ash::Device,
    pub family: u32,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub largest_allocation: u64,
    /// How many more the device allows, which may be as few as 4,096 in all.
    pub allocations_left: AtomicU32,
    instance: ManuallyDrop<Instance>,
}

struct Instance {
    raw: ash::Instance,
    messenger: vk::DebugUtilsMessengerEXT,
    /// The messenger points into this.
    _messages: Option<Box<Sender<String>>>,
    entry: Entry,
}

unsafe extern "system" fn report(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    messages: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes its message, and the sender that `Instance` keeps.
    let (text, messages) =
        unsafe { ((*data).message_as_c_str(), &*messages.cast::<Sender<String>>()) };
    let _ = messages.send(text.unwrap_or_default().to_string_lossy().into_owned());
    vk::FALSE
}

impl Instance {
    fn new(messages: Option<Box<Sender<String>>>) -> Result<Self> {
        // SAFETY: the loader's initialisers ask nothing of us, and `Self` keeps it loaded.
        let entry = unsafe { Entry::load() }.map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format_args!("there is no Vulkan loader: {cause}"))
        })?;
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let layers = [c"VK_LAYER_KHRONOS_validation".as_ptr()];
        let extensions = [debug_utils::NAME.as_ptr()];
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        if messages.is_some() {
            info = info.enabled_layer_names(&layers).enabled_extension_names(&extensions);
        }
        // SAFETY: all that `info` points to outlives the call.
        let raw = unsafe { entry.create_instance(&info, None) };
        let raw = raw.map_err(failed("vkCreateInstance"))?;
        let mut this = Self { raw, messenger: Default::default(), _messages: messages, entry };
        if let Some(messages) = this._messages.as_deref() {
            type Severity = vk::DebugUtilsMessageSeverityFlagsEXT;
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(Severity::WARNING | Severity::ERROR)
                .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
                .pfn_user_callback(Some(report))
                .user_data(std::ptr::from_ref(messages).cast_mut().cast());
            // SAFETY: the extension is on, and the sender outlives the messenger.
            this.messenger = unsafe { this.utils().create_debug_utils_messenger(&info, None) }
                .map_err(failed("vkCreateDebugUtilsMessengerEXT"))?;
        }
        Ok(this)
    }

    fn utils(&self) -> debug_utils::Instance {
        debug_utils::Instance::new(&self.entry, &self.raw)
    }

    /// A device, and its queue family.
    fn choose(&self) -> Result<(vk::PhysicalDevice, u32)> {
        // SAFETY: the instance is alive.
        let all = unsafe { self.raw.enumerate_physical_devices() };
        let usable = |physical| {
            // SAFETY: the device is this instance's.
            let (properties, families) = unsafe {
                let families = self.raw.get_physical_device_queue_family_properties(physical);
                (self.raw.get_physical_device_properties(physical), families)
            };
            let family =
                families.iter().position(|it| it.queue_flags.contains(vk::QueueFlags::COMPUTE))?;
            (properties.api_version >= vk::API_VERSION_1_2).then_some((physical, family as u32))
        };
        (all.map_err(failed("vkEnumeratePhysicalDevices"))?.into_iter().find_map(usable))
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, "no Vulkan 1.2 device can compute"))
    }
}

impl Context {
    /// With `messages`, the validation layer is on and reports there.
    pub fn open(messages: Option<Sender<String>>) -> Result<Arc<Self>> {
        let instance = Instance::new(messages.map(Box::new))?;
        let (physical, family) = instance.choose()?;
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&[1.0])];
        let mut features = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
        let info =
            vk::DeviceCreateInfo::default().queue_create_infos(&queues).push_next(&mut features);
        let mut more = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut more);
        // SAFETY: the device is this instance's, and has Vulkan 1.2, so timeline semaphores too.
        let (memory, device) = unsafe {
            instance.raw.get_physical_device_properties2(physical, &mut properties);
            let memory = instance.raw.get_physical_device_memory_properties(physical);
            (memory, instance.raw.create_device(physical, &info, None))
        };
        // Handlers run last to first, so this one precedes the driver's.
        atexit(exiting);
        Ok(Arc::new(Self {
            device: device.map_err(failed("vkCreateDevice"))?,
            family,
            memory,
            allocations_left: properties.properties.limits.max_memory_allocation_count.into(),
            largest_allocation: more.max_memory_allocation_size,
            instance: ManuallyDrop::new(instance),
        }))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let is_exiting = IS_EXITING.lock().unwrap();
        if !*is_exiting {
            // SAFETY: each object and each batch held this, so none is left.
            unsafe {
                self.device.destroy_device(None);
                ManuallyDrop::drop(&mut self.instance);
            }
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: the device has gone, and both are ours.
        unsafe {
            if self.messenger != Default::default() {
                self.utils().destroy_debug_utils_messenger(self.messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.handle().fmt(f)
    }
}
