//! The page that `torch.cuda._memory_viz` writes. Its script holds the pickle, in base64.

use std::io::{self, BufRead, BufReader, Read};

use base64::engine::general_purpose::STANDARD;
use base64::read::DecoderReader;

use crate::trace::decode::Input;
use crate::trace::{advice, limits};
use crate::{Error, Result};

/// Finds `"base64": "`, and reads from there to the closing quote.
pub(in crate::trace) fn pickle<'a>(page: Input<'a>) -> Result<Input<'a>> {
    let mut page = page.take(limits::TOKEN);
    let (mut before, mut piece) = (Vec::new(), Vec::new());
    while page.read_until(b'"', &mut piece)? > 0 {
        let colon = piece.iter().filter(|byte| !byte.is_ascii_whitespace()).eq(b":\"");
        if before == b"base64\"" && colon {
            let decoded = DecoderReader::new(Quoted(Some(page.into_inner())), &STANDARD);
            return Ok(Box::new(BufReader::new(Decoded(decoded))));
        }
        before = std::mem::take(&mut piece);
    }
    Err(Error::input(format!(
        "the page has no snapshot in it, as those of torch.cuda._memory_viz.trace_plot() have: {}",
        advice::RECORD
    )))
}

/// Ends at a quote.
struct Quoted<'a>(Option<Input<'a>>);

impl Read for Quoted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(page) = &mut self.0 else { return Ok(0) };
        let count = page.read(buffer)?;
        let Some(quote) = buffer[..count].iter().position(|&byte| byte == b'"') else {
            return Ok(count);
        };
        // Gzip checks its sum only at the end.
        io::copy(&mut page.take(limits::TOKEN), &mut io::sink())?;
        self.0 = None;
        Ok(quote)
    }
}

/// Says where a decoder's error comes from.
struct Decoded<R>(R);

impl<R: Read> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            io::Error::other(format!("the snapshot in the page is damaged or cut short ({error})"))
        })
    }
}
