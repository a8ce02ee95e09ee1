//! The user's writer, kept from harming the pool that calls it.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Turns a panic into an error, since rows are written in the middle of an allocation.
pub struct Guarded(Option<Box<dyn Write + Send>>);

impl Guarded {
    pub fn new(out: Box<dyn Write + Send>) -> Self {
        Self(Some(out))
    }

    /// A writer that has panicked is not called again.
    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Write) -> io::Result<T>) -> io::Result<T> {
        let result =
            self.0.as_mut().and_then(|out| catch_unwind(AssertUnwindSafe(|| call(out))).ok());
        result.unwrap_or_else(|| {
            self.close();
            Err(io::Error::other("the writer panicked"))
        })
    }

    fn close(&mut self) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.0.take().map(drop)));
    }
}

impl Write for Guarded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.call(|out| out.write(bytes))? {
            written if written <= bytes.len() => Ok(written),
            _ => Err(io::Error::other("the writer claims more bytes than it was given")),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.call(|out| out.flush())
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        self.close();
    }
}
