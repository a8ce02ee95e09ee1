//! From the bytes of a file to plain ones (no gzip, UTF-16 or byte-order mark), and their format.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;

use super::row::Format;
use super::{advice, limits};
use crate::size::Bytes;
use crate::{Error, Result};

pub(super) type Input<'a> = Box<dyn BufRead + 'a>;

const BUFFER: usize = 64 << 10;
const GZIP: &[u8] = b"\x1f\x8b";
const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

/// Files that people bring by mistake, and what to tell them.
const OTHERS: [(&[u8], &str); 8] = [
    (GZIP, "gzipped more than twice: unpack it first"),
    (b"PK\x03\x04", "a zip archive, workbook or torch.save file: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd: unpack it first, or use gzip"),
    (b"\xfd7zXZ", "packed with xz: unpack it first, or use gzip"),
    (b"BZh9", "packed with bzip2: unpack it first, or use gzip"),
    (b"\xff\xfe\0\0", "in UTF-32: save it as UTF-8"),
    (b"\0\0\xfe\xff", "in UTF-32: save it as UTF-8"),
];

/// Any CSV comes back as [`Format::Native`]: only its header can tell which it is.
pub(super) fn open<'a>(input: impl Read + 'a) -> Result<(Input<'a>, Format)> {
    let (mut head, mut input) = peek(input)?;
    // Twice, since downloads pack packed files again.
    for _ in 0..2 {
        if head.starts_with(GZIP) {
            (head, input) =
                peek(Unpacked { gzip: MultiGzDecoder::new(input), left: limits::UNPACKED })?;
        }
    }
    if let Some((_, what)) = OTHERS.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(Error::input(format!("the file is {what}")));
    }
    // POSIX's mark, or GNU's, after the first member's name and attributes.
    let mark = head.get(257..).unwrap_or_default();
    if mark.starts_with(b"ustar\0") || mark.starts_with(b"ustar  \0") {
        return Err(Error::input("the file is a tar archive: unpack it first"));
    }
    let unit: Option<fn([u8; 2]) -> u16> = match head[..] {
        [0x80, 2..=5, ..] => return Ok((input, Format::Snapshot)),
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(u16::from_be_bytes),
        _ => None,
    };
    if let Some(unit) = unit {
        (head, input) = peek(Utf16 { input, unit, text: Cursor::default() })?;
    }
    let mut text = &head[..];
    while let Some(rest) = text.strip_prefix(UTF8_MARK) {
        input.read_exact(&mut [0; UTF8_MARK.len()])?;
        text = rest;
    }
    // Two characters, since a title above a CSV header may begin with a bracket.
    let mut marks = text.iter().filter(|byte| !byte.is_ascii_whitespace());
    let json = matches!(
        (marks.next(), marks.next()),
        (Some(b'{'), Some(b'"' | b'}') | None) | (Some(b'['), Some(b'{' | b'[' | b']') | None)
    );
    if json {
        return Ok((input, Format::Profiler));
    }
    let start = text.trim_ascii_start().to_ascii_lowercase();
    let page = ["<!doctype", "<html", "<?xml", "<svg", "<!--"]
        .iter()
        .any(|tag| start.starts_with(tag.as_bytes()));
    match advice::recognise(text) {
        Some(what) if page => Err(advice::unusable(what)),
        _ => Ok((input, if page { Format::Viewer } else { Format::Native })),
    }
}

/// The first bytes, and a reader that still starts with them.
fn peek<'a>(mut input: impl Read + 'a) -> io::Result<(Vec<u8>, Input<'a>)> {
    let mut head = Vec::new();
    input.by_ref().take(1024).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(BufReader::with_capacity(BUFFER, Cursor::new(head).chain(input)))))
}

struct Unpacked<'a> {
    gzip: MultiGzDecoder<Input<'a>>,
    left: u64,
}

impl Read for Unpacked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged =
            |error| io::Error::other(format!("the gzip data is damaged or cut short ({error})"));
        let count = self.gzip.read(buffer).map_err(damaged)?;
        self.left = self.left.checked_sub(count as u64).ok_or_else(|| {
            io::Error::other(format!(
                "the file unpacks to more than the limit of {}",
                Bytes(limits::UNPACKED)
            ))
        })?;
        Ok(count)
    }
}

/// Reads UTF-16 as UTF-8.
struct Utf16<'a> {
    input: Input<'a>,
    unit: fn([u8; 2]) -> u16,
    text: Cursor<String>,
}

impl Utf16<'_> {
    fn refill(&mut self) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.input.by_ref().take(BUFFER as u64).read_to_end(&mut bytes)?;
        // Keep the two halves of a character together.
        if bytes.last_chunk().is_some_and(|last| (0xd800..0xdc00).contains(&(self.unit)(*last))) {
            self.input.by_ref().take(2).read_to_end(&mut bytes)?;
        }
        let (units, odd) = bytes.as_chunks();
        match char::decode_utf16(units.iter().copied().map(self.unit)).collect() {
            Ok(text) if odd.is_empty() => self.text = Cursor::new(text),
            _ => return Err(io::Error::other("the UTF-16 text is damaged or cut short")),
        }
        Ok(())
    }
}

impl Read for Utf16<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.text.fill_buf()?.is_empty() {
            self.refill()?;
        }
        self.text.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn unpacking_stops_at_its_limit() {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(&[b'x'; 5000]).unwrap();
        let packed = packer.finish().unwrap();
        let unpack = |left| {
            let input: Input<'_> = Box::new(&packed[..]);
            Unpacked { gzip: MultiGzDecoder::new(input), left }.read_to_end(&mut Vec::new())
        };
        assert_eq!(unpack(5000).unwrap(), 5000);
        assert!(unpack(4999).unwrap_err().to_string().contains("limit"));
    }

    #[test]
    fn a_character_that_straddles_two_reads_stays_whole() {
        let text = "a".repeat(BUFFER / 2 - 2) + "😀z";
        let bytes: Vec<u8> =
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect();
        assert_eq!(io::read_to_string(open(&bytes[..]).unwrap().0).unwrap(), text);
    }
}
