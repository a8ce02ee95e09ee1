//! CSV as people save it: any line ending and separator, titles, quotes, spaces and blank rows.
//!
//! This is not the `csv` crate because a message needs the exact line, a row needs a bound, and
//! hand-typed files have spaces before their quotes.

use std::io::BufRead;
use std::ops::Range;

use super::decode::Input;
use super::{advice, limits};
use crate::size::Bytes;
use crate::{Error, Position, Result};

/// The names of the columns that a format needs.
pub(super) type Columns = [&'static str; 4];

const SEPARATORS: [u8; 4] = *b",;\t|";

pub(super) struct Table<'a> {
    input: Input<'a>,
    /// The lines read so far, and the first line of the current row.
    lines: u64,
    first_line: u64,
    /// Whether a line feed that comes next only finishes a CRLF.
    after_return: bool,
    /// Whether the file ends in the current row, with no line ending.
    unfinished: bool,
    separator: u8,
    header: Vec<String>,
    columns: [usize; 4],
    /// The current row, with its quoted fields unescaped in place.
    text: Vec<u8>,
    fields: Vec<Range<usize>>,
}

impl<'a> Table<'a> {
    /// Reads down to the first line that has all the columns of a layout, and says which.
    pub fn open<const N: usize>(input: Input<'a>, layouts: [Columns; N]) -> Result<(Self, usize)> {
        let mut table = Self {
            input,
            lines: 0,
            first_line: 1,
            after_return: false,
            unfinished: false,
            separator: b',',
            header: Vec::new(),
            columns: [0; 4],
            text: Vec::new(),
            fields: Vec::new(),
        };
        match table.find_header(&layouts) {
            Ok(layout) => Ok((table, layout)),
            Err(error) => Err(error.at(table.position())),
        }
    }

    fn find_header(&mut self, layouts: &[Columns]) -> Result<usize> {
        let (mut first_text, mut known) = (None, None);
        let mut nearest: Option<(usize, Error)> = None;
        while self.lines < limits::TITLE_LINES && self.start_row()? {
            let line = self.text.clone();
            if !trim(&self.text).is_empty() {
                first_text.get_or_insert(self.position());
            }
            known = known.or_else(|| advice::recognise(&line));
            for separator in SEPARATORS {
                self.separator = separator;
                self.text.clone_from(&line);
                // A title may hold a stray quote, so a header never spans lines.
                if self.split(false).is_err() {
                    continue;
                }
                self.header =
                    (0..self.fields.len()).map(|at| column_name(self.field(at))).collect();
                for (layout, names) in layouts.iter().enumerate() {
                    let missing: Vec<_> = names
                        .iter()
                        .filter(|name| !self.header.iter().any(|has| has == *name))
                        .collect();
                    if missing.is_empty() {
                        for (at, name) in names.iter().enumerate() {
                            self.columns[at] = self.column(name)?.unwrap_or_default();
                        }
                        return Ok(layout);
                    }
                    if missing.len() < nearest.as_ref().map_or(3, |(count, _)| *count) {
                        let message = format!(
                            "the header has no column {:?}: it needs {}",
                            missing[0],
                            names.join(",")
                        );
                        nearest = Some((missing.len(), Error::input(message).at(self.position())));
                    }
                }
            }
        }
        if let Some(what) = known {
            return Err(advice::unusable(what).at(first_text.unwrap_or(self.position())));
        }
        let headers = layouts.iter().map(|names| names.join(",")).collect::<Vec<_>>().join(" or ");
        Err(match (nearest, first_text) {
            (Some((_, error)), _) => error,
            (None, Some(position)) => Error::input(format!(
                "not a trace: expected a PyTorch snapshot or profile, or the CSV header {headers} in the first {} lines. For a snapshot, {}",
                limits::TITLE_LINES,
                advice::RECORD
            ))
            .at(position),
            (None, None) => Error::input(format!("the file is empty: expected a PyTorch snapshot or profile, or the CSV header {headers}")).at(Position::Line(1)),
        })
    }

    /// The index of the column with this name, if there is one.
    pub fn column(&self, name: &str) -> Result<Option<usize>> {
        let mut found = (0..self.header.len()).filter(|&at| self.header[at] == name);
        match (found.next(), found.next()) {
            (_, Some(_)) => {
                Err(Error::input(format!("the header has two columns named {name:?}: remove one")))
            }
            (at, None) => Ok(at),
        }
    }

    /// Moves to the next row that holds data. False at the end.
    pub fn advance(&mut self) -> Result<bool> {
        self.skip_to_data().map_err(|error| error.at(self.position()))
    }

    fn skip_to_data(&mut self) -> Result<bool> {
        for _ in 0..=limits::BLANK_ROWS {
            if !self.start_row()? {
                return Ok(false);
            }
            // An id may begin with `#`, so only a line that is no row can be a comment.
            if self.text.starts_with(b"#")
                && (self.header[0] == "op" || !self.text.contains(&self.separator))
            {
                continue;
            }
            self.split(true)?;
            let Some(last) = self.fields.iter().rposition(|field| !field.is_empty()) else {
                continue;
            };
            if last >= self.header.len() {
                return Err(Error::input(format!(
                    "the row has {} fields and the header {}: quote a field that holds {:?}",
                    last + 1,
                    self.header.len(),
                    char::from(self.separator)
                )));
            }
            let repeats_header =
                |&at: &usize| self.field(at).eq_ignore_ascii_case(self.header[at].as_bytes());
            if !self.columns.iter().all(repeats_header) {
                return Ok(true);
            }
        }
        Err(Error::input(format!(
            "more blank rows in a run than the limit of {}",
            limits::BLANK_ROWS
        )))
    }

    /// The current row's fields, in the order of the layout's columns.
    pub fn row(&self) -> [&[u8]; 4] {
        self.columns.map(|at| self.field(at))
    }

    /// One field of the current row. A short row's last fields are empty.
    pub fn field(&self, at: usize) -> &[u8] {
        self.fields.get(at).map_or(&[], |range| &self.text[range.clone()])
    }

    pub fn is_unfinished(&self) -> bool {
        self.unfinished
    }

    pub fn separator(&self) -> u8 {
        self.separator
    }

    pub fn position(&self) -> Position {
        Position::Line(self.first_line)
    }

    fn start_row(&mut self) -> Result<bool> {
        self.text.clear();
        self.first_line = self.lines + 1;
        self.append_line()
    }

    /// Adds the next line to `text`, without its ending. False at the end of the file.
    fn append_line(&mut self) -> Result<bool> {
        let start = self.text.len();
        loop {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                (self.lines, self.unfinished) = (self.lines + 1, true);
                return Ok(self.text.len() > start);
            }
            let skip = usize::from(std::mem::take(&mut self.after_return) && buffer[0] == b'\n');
            let rest = &buffer[skip..];
            let end = rest.iter().position(|&byte| byte == b'\n' || byte == b'\r');
            let length = end.unwrap_or(rest.len());
            self.text.extend_from_slice(&rest[..length]);
            self.after_return = rest.get(length) == Some(&b'\r');
            self.input.consume(skip + length + usize::from(end.is_some()));
            if self.text.len() > limits::LINE {
                let limit = Bytes(limits::LINE as u64);
                return Err(Error::input(format!(
                    "the row is longer than the limit of {limit}, or a quote is not closed"
                )));
            }
            if end.is_some() {
                self.lines += 1;
                return Ok(true);
            }
        }
    }

    /// Cuts `text` into `fields`. With `more_lines`, a quoted field may go on past the line.
    fn split(&mut self, more_lines: bool) -> Result<()> {
        if self.split_plain() {
            return Ok(());
        }
        self.fields.clear();
        let mut start = 0;
        loop {
            let mut end = self.next_separator(start);
            let mut field = self.trimmed(start..end);
            if self.text[field.clone()].starts_with(b"\"") {
                let close;
                (field, close) = self.unquote(field.start + 1, more_lines)?;
                end = self.next_separator(close);
                if !trim(&self.text[close..end]).is_empty() {
                    return Err(Error::input("there is text after a closing quote"));
                }
            }
            self.fields.push(field);
            if end == self.text.len() {
                return Ok(());
            }
            start = end + 1;
        }
    }

    /// Cuts a row as programs write it, in one pass. False if it may have a quote or a space.
    fn split_plain(&mut self) -> bool {
        self.fields.clear();
        let (separator, mut start) = (self.separator, 0);
        for (at, &byte) in self.text.iter().enumerate() {
            if byte == separator {
                self.fields.push(start..at);
                start = at + 1;
            } else if !(b'#'..=b'~').contains(&byte) {
                return false;
            }
        }
        self.fields.push(start..self.text.len());
        true
    }

    fn next_separator(&self, start: usize) -> usize {
        self.text[start..]
            .iter()
            .position(|&byte| byte == self.separator)
            .map_or(self.text.len(), |at| start + at)
    }

    /// Unescapes in place the quoted text at `start`. Returns it, and the index past its quote.
    fn unquote(&mut self, start: usize, more_lines: bool) -> Result<(Range<usize>, usize)> {
        let (mut from, mut to) = (start, start);
        loop {
            if from == self.text.len() {
                self.text.push(b'\n');
                if !(more_lines && self.append_line()?) {
                    return Err(Error::input("a quote is not closed"));
                }
            }
            if self.text[from] == b'"' {
                from += 1;
                if self.text.get(from) != Some(&b'"') {
                    return Ok((self.trimmed(start..to), from));
                }
            }
            self.text[to] = self.text[from];
            (from, to) = (from + 1, to + 1);
        }
    }

    fn trimmed(&self, range: Range<usize>) -> Range<usize> {
        let inner = trim(&self.text[range.clone()]);
        range.start + inner.start..range.start + inner.end
    }
}

/// The part of `text` inside any spaces, those that cannot be seen included.
#[inline]
fn trim(text: &[u8]) -> Range<usize> {
    if text.first().is_none_or(u8::is_ascii_graphic) && text.last().is_none_or(u8::is_ascii_graphic)
    {
        return 0..text.len();
    }
    // The last is the end-of-file mark that DOS tools append.
    let blank = |c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}' | '\u{1a}');
    let (rest, inner) = match str::from_utf8(text) {
        Ok(text) => (text.trim_start_matches(blank).len(), text.trim_matches(blank).len()),
        Err(_) => (text.trim_ascii_start().len(), text.trim_ascii().len()),
    };
    text.len() - rest..text.len() - rest + inner
}

/// Some tools write their header as a comment.
fn column_name(field: &[u8]) -> String {
    String::from_utf8_lossy(field).trim_start_matches(['#', ' ']).to_lowercase()
}
