//! What kind of memory a request needs, and what kind a backend has.

/// Who can touch the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Visibility {
    /// Don't care.
    #[default]
    Any,
    /// Pinned host memory.
    Host,
    /// Memory on the device.
    Device,
    /// Shared (managed) memory, at one address for both.
    Both,
    /// The host writes it and the device reads it.
    Upload,
    /// The device writes it and the host reads it.
    Readback,
}

/// How the CPU caches the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Caching {
    /// Don't care.
    #[default]
    Any,
    /// Cached: fast to read back.
    Cached,
    /// Write-combined: fast to write once, slow to read.
    Uncached,
}

bitflags::bitflags! {
    /// What the device may do with the memory. The empty set means don't care.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Usage: u8 {
        /// Kernels read and write it.
        const STORAGE = 1;
        /// Kernels read constants from it.
        const UNIFORM = 1 << 1;
        /// Copies read it.
        const TRANSFER_SOURCE = 1 << 2;
        /// Copies and fills write it.
        const TRANSFER_TARGET = 1 << 3;
    }
}

bitflags::bitflags! {
    /// What may be done with a buffer's bytes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// They may be read.
        const READ = 1;
        /// They may be written.
        const WRITE = 1 << 1;
    }
}

/// Visibility, usage and caching. By default a request cares about none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Properties {
    visibility: Visibility,
    usage: Usage,
    caching: Caching,
}

impl Properties {
    /// Any memory.
    pub const ANY: Self = Self::new(Visibility::Any);
    /// Memory on the device.
    pub const DEVICE: Self = Self::new(Visibility::Device);
    /// Shared (managed) memory.
    pub const SHARED: Self = Self::new(Visibility::Both);
    /// Pinned host memory.
    pub const HOST: Self = Self::new(Visibility::Host);

    /// Memory of this visibility, with any usage and caching.
    pub const fn new(visibility: Visibility) -> Self {
        Self { visibility, usage: Usage::empty(), caching: Caching::Any }
    }

    /// Sets the usage.
    #[must_use]
    pub const fn with_usage(self, usage: Usage) -> Self {
        Self { usage, ..self }
    }

    /// Sets the caching.
    #[must_use]
    pub const fn with_caching(self, caching: Caching) -> Self {
        Self { caching, ..self }
    }

    /// Who can touch the memory.
    pub const fn visibility(self) -> Visibility {
        self.visibility
    }

    /// What the device may do with it.
    pub const fn usage(self) -> Usage {
        self.usage
    }

    /// How the CPU caches it.
    pub const fn caching(self) -> Caching {
        self.caching
    }

    /// What a backend whose one kind of memory does everything gives for this request.
    #[cfg(feature = "std")]
    pub(crate) fn or_device(self) -> Self {
        let visibility = Some(self.visibility).filter(|&wanted| wanted != Visibility::Any);
        Self { visibility: visibility.unwrap_or(Visibility::Device), usage: Usage::all(), ..self }
    }

    /// Whether memory with these properties serves a request for `wanted`. Visibility has to match,
    /// except that pinned host memory also serves uploads and readbacks.
    #[inline]
    pub fn satisfies(self, wanted: Self) -> bool {
        let visible = match wanted.visibility {
            Visibility::Any => true,
            Visibility::Upload | Visibility::Readback if self.visibility == Visibility::Host => {
                true
            }
            visibility => self.visibility == visibility,
        };
        visible
            && self.usage.contains(wanted.usage)
            && (wanted.caching == Caching::Any || self.caching == wanted.caching)
    }
}
