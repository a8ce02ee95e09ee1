//! Why a command stopped, and the exit status that says so.

use std::{fmt, io};

use fencepool::ErrorKind;

/// The result of anything that can stop a command.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where a row stands in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// A line of a text file, from 1.
    Line(u64),
    /// An entry in a recording's list of events, from 1.
    Entry(u64),
    /// An offset in an unpacked binary file.
    Byte(u64),
    /// Before a recording's first entry: the row allocates a buffer that was live by then.
    Start,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(n) => write!(f, "line {n}"),
            Self::Entry(n) => write!(f, "entry {n}"),
            Self::Byte(n) => write!(f, "byte {n}"),
            Self::Start => f.write_str("the start of the recording"),
        }
    }
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A bad file or option, or a backend that is not there.
    Input,
    /// An allocation cannot be served.
    NoRoom,
    /// A stream found another buffer's bytes in its own.
    Corruption,
    /// The backend failed.
    Backend,
}

/// A cause, a message for people, and the place in the trace if there is one.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    cause: Cause,
    file: Option<String>,
    position: Option<Position>,
    message: String,
}

impl Error {
    /// An error with no place yet.
    #[cold]
    pub fn new(cause: Cause, message: impl fmt::Display) -> Self {
        Self(Box::new(Details { cause, file: None, position: None, message: message.to_string() }))
    }

    /// A [`Cause::Input`] error.
    pub fn input(message: impl fmt::Display) -> Self {
        Self::new(Cause::Input, message)
    }

    /// Names the place, unless one is named already.
    #[must_use]
    pub fn at(mut self, position: Position) -> Self {
        self.0.position.get_or_insert(position);
        self
    }

    /// Says first what was being tried.
    #[must_use]
    pub fn context(mut self, tried: impl fmt::Display) -> Self {
        self.0.message = format!("{tried}: {}", self.0.message);
        self
    }

    /// Names the file, unless one is named already.
    #[must_use]
    pub fn about(mut self, file: impl fmt::Display) -> Self {
        self.0.file.get_or_insert_with(|| file.to_string());
        self
    }

    /// What kind of thing went wrong.
    pub fn cause(&self) -> Cause {
        self.0.cause
    }

    /// The place in the trace.
    pub fn position(&self) -> Option<Position> {
        self.0.position
    }

    /// The exit status: 2 if the replay could not be tried, 1 if it was tried and failed.
    pub fn status(&self) -> u8 {
        if self.cause() == Cause::Input { 2 } else { 1 }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.0.file {
            write!(f, "{file}: ")?;
        }
        if let Some(position) = self.0.position {
            write!(f, "{position}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::input(error)
    }
}

impl From<fencepool::Error> for Error {
    fn from(error: fencepool::Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::TooLarge | ErrorKind::OutOfMemory => Cause::NoRoom,
            ErrorKind::Unavailable => Cause::Input,
            _ => Cause::Backend,
        };
        Self::new(cause, error)
    }
}

/// Text from a file, made fit for a message: quoted, short, and with no terminal escapes.
pub(crate) fn quoted(text: &[u8]) -> String {
    const SHOWN: usize = 60;
    let more = if text.len() > SHOWN { "..." } else { "" };
    format!("{:?}{more}", String::from_utf8_lossy(&text[..text.len().min(SHOWN)]))
}
