//! The files that a command reads and writes. A mistake in the options costs no file its contents.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use same_file::Handle;

use crate::{Error, Result};

/// A file, or standard input.
pub(super) struct Source(Option<PathBuf>);

impl Source {
    pub fn new(path: Option<&Path>) -> Result<Self> {
        if path.is_none() && io::stdin().is_terminal() {
            return Err(Error::input(
                "name a TRACE file, or pipe one in; --help lists the formats",
            ));
        }
        Ok(Self(path.filter(|path| *path != Path::new("-")).map(Path::to_owned)))
    }

    pub fn open(&self) -> Result<Box<dyn Read>> {
        Ok(match &self.0 {
            Some(path) => Box::new(File::open(path).map_err(|error| named(path, &error))?),
            None => Box::new(io::stdin().lock()),
        })
    }

    pub fn length(&self) -> Option<u64> {
        Some(self.0.as_ref()?.metadata().ok().filter(fs::Metadata::is_file)?.len())
    }

    /// For messages.
    pub fn name(&self) -> String {
        self.0.as_ref().map_or("standard input".into(), |path| path.display().to_string())
    }

    /// For a page that may be passed on, so without the folders.
    pub fn title(&self) -> String {
        self.0
            .as_deref()
            .and_then(Path::file_name)
            .map_or_else(|| self.name(), |name| name.display().to_string())
    }

    fn handle(&self) -> Option<Handle> {
        match &self.0 {
            // Opening a named pipe again could wait for ever.
            Some(path) => self.length().and_then(|_| Handle::from_path(path).ok()),
            None => Handle::stdin().ok(),
        }
    }
}

/// A file that is known to be writable before the replay, and untouched until the first write.
pub(super) struct Output {
    path: PathBuf,
    handle: Handle,
    existed: bool,
    written: bool,
}

impl Output {
    pub fn claim(path: &Path, source: &Source, other: Option<&Self>) -> Result<Self> {
        let existed = path.symlink_metadata().is_ok();
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let handle = file.and_then(Handle::from_file).map_err(|error| named(path, &error))?;
        if source.handle().as_ref() == Some(&handle) {
            return Err(
                Error::input("it is the trace, and would be overwritten").about(path.display())
            );
        }
        if other.is_some_and(|other| other.handle == handle) {
            return Err(Error::input("--log and --report need a file each").about(path.display()));
        }
        Ok(Self { path: path.to_owned(), handle, existed, written: false })
    }

    fn replace_or_append(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = self.handle.as_file_mut();
        if !std::mem::replace(&mut self.written, true) && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        file.write(bytes)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.replace_or_append(bytes).map_err(|error| named(&self.path, &error))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if !self.existed && !self.written {
            // An empty file left behind is harmless.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
