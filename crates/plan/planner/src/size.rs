//! Sizes as people read and write them.

use std::fmt;
use std::str::FromStr;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Prints in binary units. Parses as vLLM does: `k`, `m`, `g` and `MB` are decimal; `K`, `M`, `G` and `MiB` binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let units = [(GIB << 10, "TiB", 2), (GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)];
        let (unit, name, digits) = units.into_iter().find(|&(unit, ..)| self.0 >= unit).unwrap_or((1, "B", 0));
        f.pad(&format!("{:.digits$} {name}", self.0 as f64 / unit as f64))
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "write a number with an optional unit, such as 4096, 8k, 800MB or 1.5GiB".to_string();
        let text = text.trim();
        let (number, suffix) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let unit = unit(suffix.trim_start()).ok_or_else(malformed)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.len() > 12 || (unit == 1 && fraction.bytes().any(|digit| digit != b'0')) {
            return Err(malformed());
        }
        let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
        let value = digits.saturating_mul(unit.into()) / 10u128.pow(fraction.len() as u32);
        if value > 1 << 60 { Err("that is too large".into()) } else { Ok(Self(value as u64)) }
    }
}

fn unit(suffix: &str) -> Option<u64> {
    let Some(letter) = suffix.chars().next().filter(|_| suffix != "B") else { return Some(1) };
    let power = "kmgt".find(letter.to_ascii_lowercase())? as u32 + 1;
    let binary = match suffix[1..].to_ascii_lowercase().as_str() {
        "" => letter.is_ascii_uppercase(),
        "b" => false,
        "i" | "ib" => true,
        _ => return None,
    };
    Some(if binary { 1024u64 } else { 1000 }.pow(power))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_decides_between_decimal_and_binary() {
        let cases = [
            ("4096", 4096),
            ("8k", 8000),
            ("8K", 8192),
            ("25.6k", 25600),
            ("1.5g", 1_500_000_000),
            ("800MB", 800_000_000),
            ("640MiB", 640 * MIB),
            ("1.5 GiB", 1536 * MIB),
            ("2Gi", 2 * GIB),
        ];
        for (text, bytes) in cases {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", ".", "GiB", "-1", "1.5", "1.2.3g", "1e9", "1é", "12 parsecs", "99999999999T"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_unit_that_they_fill() {
        let printed = [0, 1536, 269_030_016, 3 * GIB].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(printed, ["0 B", "1.5 KiB", "256.6 MiB", "3.00 GiB"]);
    }
}
