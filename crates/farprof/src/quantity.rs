//! Times and sizes, as options spell them.

use std::time::Duration;

const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// A number above zero, then one of `units` in any letter case.
fn scaled(text: &str, units: &[(&[&str], f64)]) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let (_, scale) = units.iter().find(|(names, _)| names.contains(&&text[number.len()..]))?;
    Some(number.trim_end().parse::<f64>().ok()? * scale).filter(|value| *value > 0.0)
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let units: [(&[&str], f64); 5] =
        [(&["", "s"], 1.0), (&["ms"], 1e-3), (&["m", "min"], 60.0), (&["h"], 3600.0), (&["d"], 86_400.0)];
    let parsed = scaled(text, &units).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    parsed
        .filter(|time| *time <= YEAR)
        .ok_or("give a time above zero and up to a year, such as 2.5, 90s, 10m or 1h")
}

pub fn bytes(text: &str) -> Result<u64, &'static str> {
    let units: [(&[&str], f64); 3] = [(&["k", "kb"], 1e3), (&["m", "mb"], 1e6), (&["g", "gb"], 1e9)];
    scaled(text, &units)
        .map(|bytes| bytes as u64)
        .ok_or("give a size with its unit, such as 500k, 100M or 2G")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_scale_and_nonsense_is_refused() {
        for (text, milliseconds) in [("2.5", 2500), ("10M", 600_000), ("250ms", 250), ("1 h", 3_600_000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(milliseconds)));
        }
        for text in ["", "0", "-1", "nan", "inf", "1e300", "5x", "é", "m"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert_eq!((bytes("1.5MB"), bytes("100").ok()), (Ok(1_500_000), None));
    }
}
