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

/// A file that is known to be writable before the replay, and is neither made nor changed until
/// the first write. So a command that is interrupted leaves no empty one.
pub(super) struct Output {
    path: PathBuf,
    /// From the start for a pipe or a device, which is opened once.
    file: Option<File>,
}

impl Output {
    /// One for each path that is given.
    pub fn claim<const N: usize>(
        paths: [Option<&Path>; N],
        source: &Source,
    ) -> Result<[Option<Self>; N]> {
        let (mut outputs, mut probes) = ([const { None }; N], Vec::<Probe>::new());
        for (output, path) in outputs.iter_mut().zip(paths) {
            let Some(path) = path else { continue };
            let probe = Probe::open(path).map_err(|error| named(path, &error))?;
            let refuse = |why| Err(Error::input(why).about(path.display()));
            if source.handle().as_ref() == Some(&probe.handle) {
                return refuse("it is the trace, and would be overwritten");
            }
            if probes.iter().any(|other| other.handle == probe.handle) {
                return refuse("--log and --report need a file each");
            }
            let file = (!path.is_file()).then(|| probe.handle.as_file().try_clone()).transpose()?;
            *output = Some(Self { path: path.to_owned(), file });
            probes.push(probe);
        }
        Ok(outputs)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = self.file.take().map_or_else(|| File::create(&self.path), Ok);
        file.and_then(|file| self.file.insert(file).write(bytes))
            .map_err(|error| named(&self.path, &error))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A file that is open for writing. It is removed again if opening made it.
struct Probe {
    handle: Handle,
    made: Option<PathBuf>,
}

impl Probe {
    fn open(path: &Path) -> io::Result<Self> {
        let existed = path.exists();
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        let made = (!existed).then(|| path.canonicalize()).transpose()?;
        Ok(Self { handle: Handle::from_file(file)?, made })
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // If this fails, the file is about to be written anyway.
        let _ = self.made.as_ref().map(fs::remove_file);
    }
}

fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
