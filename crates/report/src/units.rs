//! Numbers as people read them. CSV and JSON keep the exact integers.

use farprof_wire::Unit;

pub fn quantity(unit: Unit, value: u64) -> String {
    match unit {
        Unit::Count => count(value),
        Unit::Nanoseconds => scaled(value, 1000.0, &["ns", "µs", "ms", "s"]),
        Unit::Bytes => scaled(value, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"]),
    }
}

pub fn count(value: u64) -> String {
    let mut digits = value.to_string();
    for place in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(place, ',');
    }
    digits
}

/// `1 thread`, `2 threads`, `3 processes`.
pub fn counted(value: u64, noun: &str) -> String {
    let ending = match value {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", count(value))
}

/// To three digits.
fn scaled(value: u64, step: f64, units: &[&str]) -> String {
    let (mut number, mut unit) = (value as f64, 0);
    while number >= step - 0.5 && unit + 1 < units.len() {
        (number, unit) = (number / step, unit + 1);
    }
    let decimals = match number {
        _ if value == 0 => return "0".to_owned(),
        _ if unit == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{number:.decimals$} {}", units[unit])
}

/// Only all is `100%` and only none is `0%`, so rounding never hides a remainder.
pub fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole as f64 {
        _ if part == 0 => "0%".to_owned(),
        _ if part == whole => "100%".to_owned(),
        ..0.05 => "<0.1%".to_owned(),
        share if part < whole => format!("{:.1}%", share.min(99.9)),
        share => format!("{share:.1}%"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_never_round_to_all_or_none() {
        assert_eq!([count(999), count(1000), count(12_345_678)], ["999", "1,000", "12,345,678"]);
        assert_eq!(quantity(Unit::Nanoseconds, 999_999_999), "1.00 s");
        assert_eq!(quantity(Unit::Nanoseconds, 12_340_000), "12.3 ms");
        assert_eq!(quantity(Unit::Bytes, 3 << 19), "1.50 MiB");
        assert_eq!([percent(99_999, 100_000), percent(1, 100_000), percent(0, 0)], ["99.9%", "<0.1%", "0%"]);
    }
}
