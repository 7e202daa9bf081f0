//! Reads the values of flags.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

/// Reads `NAME=VALUE`.
pub(crate) fn pair<T: FromStr<Err: Display>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.parse().map_err(|error| format!("{value:?}: {error}"))?))
}

/// Reads a duration such as `90s` or `1h30m`, short enough to add to any time.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration > CENTURY { Err("it is more than a century".to_owned()) } else { Ok(duration) }
}

/// Reads a number of cores, as thousandths.
pub(crate) fn cpu_millis(text: &str) -> Result<u32, String> {
    let cores = text.parse::<f64>().ok().filter(|cores| (0.0..=1e6).contains(cores));
    cores
        .map(|cores| (cores * 1000.0).round() as u32)
        .ok_or_else(|| "write a number of cores, such as 2 or 0.5".to_owned())
}
