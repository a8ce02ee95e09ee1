//! Byte counts as people write and read them.

use std::fmt;

const PREFIXES: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// Reads bytes, or a size such as `512MiB` or `1.5 GB`. A part of a byte is dropped.
pub(crate) fn parse(text: &str) -> Result<u64, String> {
    let malformed = || "write bytes, or a size such as 512MiB or 1.5GB".to_owned();
    let text = text.trim().replace('_', "").to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(malformed());
    }
    let unit = match PREFIXES.iter().zip(1..).find(|(prefix, _)| unit.starts_with(**prefix)) {
        Some((_, power)) if matches!(&unit[1..], "IB" | "I") => 1024u128.pow(power),
        Some((_, power)) if &unit[1..] == "B" => 1000u128.pow(power),
        Some(_) if unit.len() == 1 => {
            return Err(format!("say which is meant: {number}{unit}iB or {number}{unit}B"));
        }
        None if matches!(unit, "" | "B") && fraction.is_empty() => 1,
        _ => return Err(malformed()),
    };
    let bytes = || {
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        u64::try_from(digits.parse::<u128>().ok()?.checked_mul(unit)? / scale).ok()
    };
    bytes().ok_or_else(|| "it does not fit in 64 bits".to_owned())
}

/// Prints a byte count in the largest binary unit that it fills.
pub(crate) struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(PREFIXES.len());
        f.pad(&match power {
            0 => format!("{} B", self.0),
            _ => format!(
                "{:.2} {}iB",
                self.0 as f64 / (1u64 << (10 * power)) as f64,
                PREFIXES[power - 1]
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_and_binary_units_are_exact() {
        assert_eq!(parse("512MiB"), Ok(512 << 20));
        assert_eq!(parse("1.5GB"), Ok(1_500_000_000));
        assert_eq!(parse(" 0.1 kib "), Ok(102));
        assert_eq!(parse("18_446_744_073_709_551_615"), Ok(u64::MAX));
    }

    #[test]
    fn what_could_mean_two_things_or_nothing_is_refused() {
        assert!(parse("8G").unwrap_err().contains("8GiB or 8GB"));
        for text in [
            "",
            "GB",
            "-1",
            "1.5",
            "1,5GB",
            "1e9",
            "1.2.3MB",
            "5é",
            "18446744073709551616",
            "99999PB",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_count_is_printed_in_the_unit_it_fills() {
        let printed = [0, 1023, 1024, 3 << 29, u64::MAX].map(|n| Bytes(n).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16384.00 PiB"]);
    }
}
