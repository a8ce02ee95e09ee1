//! Finding a driver's shared library, and saying what is missing.

use std::error::Error as _;
use std::ffi::OsStr;

use libloading::Library;

use crate::{Error, ErrorKind, Result};

/// A library that stays loaded, and the name by which it was found.
#[derive(Debug)]
pub struct Loaded {
    library: &'static Library,
    pub name: String,
}

impl Loaded {
    /// The first of `names` that loads.
    pub fn first(vendor: &str, names: &[&OsStr]) -> Result<Self> {
        let mut causes = Vec::new();
        for name in names {
            // SAFETY: loading runs the library's initialisers, and a driver's ask nothing of us.
            match unsafe { Library::new(*name) } {
                Ok(library) => {
                    // A driver has threads of its own, and cannot be unloaded.
                    let library = Box::leak(Box::new(library));
                    return Ok(Self { library, name: name.to_string_lossy().into_owned() });
                }
                Err(error) => causes.push(error.source().unwrap_or(&error).to_string()),
            }
        }
        let (name, cause) = (names[0].to_string_lossy(), &causes[0]);
        let text = format!("the {vendor} driver's library {name} cannot be loaded ({cause})");
        Err(Error::new(ErrorKind::Unavailable, text))
    }

    /// # Safety
    ///
    /// `T` is a pointer, and nothing is called through it unless it has the function's type.
    pub unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: `T` is the function's type wherever it is called, and the library is never unloaded.
        let found = unsafe { self.library.get::<T>(name.as_bytes()) };
        found.map(|function| *function).map_err(|_| {
            let text = format!("{} has no {name}: the driver is too old", self.name);
            Error::new(ErrorKind::Unavailable, text)
        })
    }

    /// The error of a library that loads, but does not start.
    pub fn unusable(&self, cause: impl Into<Error>) -> Error {
        let text = format!("{} has no device to offer: {}", self.name, cause.into());
        Error::new(ErrorKind::Unavailable, text)
    }
}

/// Checks a device's number against how many there are.
pub fn check_ordinal(vendor: &str, ordinal: usize, count: i32) -> Result<i32> {
    i32::try_from(ordinal).ok().filter(|&ordinal| ordinal < count).ok_or_else(|| {
        let text = format!("there is no {vendor} device {ordinal}: the driver has {count}");
        Error::new(ErrorKind::Unavailable, text)
    })
}

/// Declares tables of functions, each of which loads whole or names what is missing.
macro_rules! tables {
    ($(struct $table:ident { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* })*) => {$(
        #[derive(Debug)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            pub fn load(library: &$crate::backend::gpu::library::Loaded) -> $crate::Result<Self> {
                // SAFETY: each has the type that the header gives it.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    )*};
}
pub(crate) use tables;
