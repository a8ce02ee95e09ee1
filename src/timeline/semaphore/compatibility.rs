//! Who may wait for a semaphore, and who may signal it.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

bitflags::bitflags! {
    /// Who may wait for a [`Semaphore`](crate::Semaphore), and who may signal it. Anyone may query
    /// it or fail it.
    ///
    /// ```
    /// use fencepool::Compatibility;
    ///
    /// let flags: Compatibility = "DEVICE_SIGNAL|HOST_WAIT".parse()?;
    /// assert_eq!(flags.to_string(), "HOST_WAIT|DEVICE_SIGNAL");
    /// # Ok::<(), fencepool::Error>(())
    /// ```
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Compatibility: u8 {
        /// The host may wait: by blocking, a callback, a future or a file descriptor.
        const HOST_WAIT = 1;
        /// The host may signal, also by importing a file descriptor.
        const HOST_SIGNAL = 1 << 1;
        /// Queues may wait, and a timepoint may be exported as a driver's event.
        const DEVICE_WAIT = 1 << 2;
        /// Queues may signal, and a driver's event may be imported.
        const DEVICE_SIGNAL = 1 << 3;
        /// `HOST_WAIT|HOST_SIGNAL`.
        const HOST_ONLY = Self::HOST_WAIT.bits() | Self::HOST_SIGNAL.bits();
        /// `DEVICE_WAIT|DEVICE_SIGNAL`.
        const DEVICE_ONLY = Self::DEVICE_WAIT.bits() | Self::DEVICE_SIGNAL.bits();
        /// All four.
        const ALL = Self::HOST_ONLY.bits() | Self::DEVICE_ONLY.bits();
    }
}

impl Compatibility {
    #[inline]
    pub(crate) fn require(self, flag: Self) -> Result<()> {
        if self.contains(flag) { Ok(()) } else { Err(self.lacks(flag)) }
    }

    #[cold]
    fn lacks(self, flag: Self) -> Error {
        Error::new(ErrorKind::Invalid, format_args!("this needs {flag}; the semaphore has {self}"))
    }
}

/// The fewest names that spell the flags, joined by `|`. No flags print as nothing.
impl fmt::Display for Compatibility {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            ("ALL", Self::ALL),
            ("HOST_ONLY", Self::HOST_ONLY),
            ("HOST_WAIT", Self::HOST_WAIT),
            ("HOST_SIGNAL", Self::HOST_SIGNAL),
            ("DEVICE_ONLY", Self::DEVICE_ONLY),
            ("DEVICE_WAIT", Self::DEVICE_WAIT),
            ("DEVICE_SIGNAL", Self::DEVICE_SIGNAL),
        ];
        let (mut left, mut separator) = (*self, "");
        for (name, flags) in names {
            if left.contains(flags) {
                write!(f, "{}{name}", std::mem::replace(&mut separator, "|"))?;
                left -= flags;
            }
        }
        Ok(())
    }
}

/// Names joined by `|`, with or without spaces. An unknown name is [`ErrorKind::Invalid`].
impl FromStr for Compatibility {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().is_empty() {
            return Ok(Self::empty());
        }
        let flag = |name: &str| {
            Self::from_name(name).ok_or_else(|| {
                let known = "HOST_WAIT, HOST_SIGNAL, DEVICE_WAIT, DEVICE_SIGNAL, HOST_ONLY, \
                             DEVICE_ONLY and ALL";
                let cause = format!("unknown compatibility flag {name:?}; the flags are {known}");
                Error::new(ErrorKind::Invalid, cause)
            })
        };
        text.split('|').map(str::trim).map(flag).collect()
    }
}
