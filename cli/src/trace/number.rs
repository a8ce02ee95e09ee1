//! Whole numbers in CSV fields, as programs and spreadsheets write them.

use super::limits;
use crate::error::quoted;
use crate::size::{self, Bytes};
use crate::{Error, Result};

/// A size in bytes, from a table with this separator.
pub(super) fn size(field: &[u8], separator: u8) -> Result<u64> {
    checked_size(bytes(field, separator)?)
}

/// The size of a request that failed, which no limit applies to.
pub(super) fn request(field: &[u8], separator: u8) -> Result<u64> {
    let size = bytes(field, separator)?;
    u64::try_from(size).or_else(|_| checked_size(size))
}

fn bytes(field: &[u8], separator: u8) -> Result<i128> {
    let with_unit = || size::parse(str::from_utf8(field).ok()?).ok().map(i128::from);
    let has_unit = matches!(field.last(), Some(b'B' | b'b'));
    has_unit.then(with_unit).flatten().map_or_else(|| integer("size", field, separator), Ok)
}

/// Any format's size, held to the same bounds.
pub(super) fn checked_size(size: i128) -> Result<u64> {
    match u64::try_from(size) {
        Ok(size) if size <= limits::SIZE => Ok(size),
        _ if size < 0 => Err(Error::input(format!("the size {size} is negative"))),
        _ => Err(Error::input(format!(
            "the size {size} is too large: the limit is {}",
            Bytes(limits::SIZE)
        ))),
    }
}

/// The whole number in the column `name`.
pub(super) fn integer(name: &str, field: &[u8], separator: u8) -> Result<i128> {
    if (1..20).contains(&field.len()) && field.iter().all(u8::is_ascii_digit) {
        return Ok(field.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')).into());
    }
    if field.is_empty() {
        return Err(Error::input(format!("the {name} is missing")));
    }
    formatted(&String::from_utf8_lossy(field), separator)
        .map_err(|fault| Error::input(format!("the {name} {} {fault}", quoted(field))))
}

fn formatted(text: &str, separator: u8) -> Result<i128, &'static str> {
    const MALFORMED: &str = "is not a whole number";
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let (sign, mut text) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    if text.contains(['e', 'E']) && text.replace(',', ".").parse::<f64>().is_ok() {
        let fault = "is in scientific notation, which may have lost digits: write it in full";
        return exact_scientific(text).map(|value| sign * value).ok_or(fault);
    }
    if let Some((whole, last)) = text.rsplit_once(['.', ',']) {
        // Where commas separate fields, they are not the decimal mark.
        let groups = separator == b',' && text[whole.len()..].starts_with(',');
        if last.len() == 3 && digits(last) && digits(whole) && whole.len() <= 3 && !groups {
            return Err("could be thousands or a fraction: write digits only");
        }
        // pandas writes a column that has gaps as 1024.0.
        if !last.is_empty()
            && last.bytes().all(|byte| byte == b'0')
            && (last.len() != 3 || digits(whole) && !groups)
        {
            text = whole;
        }
    }
    let mark = text.chars().find(|c| ",._' \u{a0}\u{202f}\u{2019}".contains(*c));
    let groups: Vec<_> = text.split(mark.unwrap_or(',')).collect();
    if !groups.iter().all(|group| digits(group))
        || groups[1..].iter().any(|group| group.len() != 3 || groups[0].len() > 3)
    {
        return Err(MALFORMED);
    }
    groups.concat().parse::<i128>().map(|value| sign * value).map_err(|_| "is too large")
}

/// A whole number such as `9.95328E+05`, which gives every digit down to the units.
fn exact_scientific(text: &str) -> Option<i128> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let (units, rest) = fraction.split_at_checked(exponent.parse().ok()?)?;
    let value: u64 = [whole, units].concat().parse().ok()?;
    rest.bytes().all(|digit| digit == b'0').then_some(value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_with_one_meaning_is_read() {
        for text in [
            "1024000",
            "+1024000",
            "1024000.0",
            "1024000.000",
            "1,024,000",
            "1.024.000",
            "1 024 000",
            "1,024,000.00",
            "1.024.000,00",
            "1000 KiB",
            "1.024000E+06",
            "1,02400000e6",
        ] {
            for separator in *b",;" {
                assert_eq!(size(text.as_bytes(), separator).unwrap(), 1_024_000, "{text}");
            }
        }
        assert_eq!(size(b"1,000", b',').unwrap(), 1000);
    }

    #[test]
    fn a_spelling_with_two_meanings_or_none_names_its_fault() {
        for (text, fault) in [
            ("1.000", "thousands or a fraction"),
            ("1,024", "thousands or a fraction"),
            ("1.23457E+11", "scientific"),
            ("1.0245E+03", "scientific"),
            ("1e-1", "scientific"),
            ("1024.5", "not a whole number"),
            ("1024.500", "not a whole number"),
            ("1,024.500", "not a whole number"),
            ("12 34", "not a whole number"),
            ("-", "not a whole number"),
            ("-1", "negative"),
            ("281474976710657", "too large"),
            (&"9".repeat(50), "too large"),
        ] {
            let message = size(text.as_bytes(), b';').unwrap_err().to_string();
            assert!(message.contains(fault), "{text}: {message}");
        }
    }
}
