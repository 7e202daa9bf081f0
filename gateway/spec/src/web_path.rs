//! The paths of requests for web back ends: their one normal spelling, and the patterns that match them.

use std::borrow::Cow;
use std::fmt::Write;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use tidegate_rpc::catalog;

use crate::values::Glob;

/// `path` with no empty, `.` or `..` segment, and with each escape spelt as RFC 3986 prefers (section 6.2.2).
pub fn normalize(path: &str) -> Result<Cow<'_, str>, &'static str> {
    if !path.starts_with('/') {
        return Err("it does not start with a slash");
    }
    if path.is_ascii() && !path.contains('%') && !path.contains("//") && !path.contains("/.") {
        return Ok(path.into());
    }
    let (mut spelt, mut bytes) = (String::with_capacity(path.len()), path.bytes());
    while let Some(first) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        let byte = match first {
            b'%' => {
                digit().zip(digit()).map(|(high, low)| (high * 16 + low) as u8).ok_or("it has a broken % escape")?
            }
            plain => plain,
        };
        if byte == 0 {
            return Err("it has a NUL");
        } else if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || (first != b'%' && byte.is_ascii()) {
            spelt.push(byte.into());
        } else {
            let _ = write!(spelt, "%{byte:02X}");
        }
    }
    Ok(without_dots(&spelt).into())
}

fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            name => kept.push(name),
        }
    }
    if kept.is_empty() || matches!(path.rsplit('/').next(), Some("" | "." | "..")) {
        kept.push("");
    }
    format!("/{}", kept.join("/"))
}

/// A normal path as patterns see it: decoded, but for the escapes that would change its segments.
pub fn comparable(normal: &str) -> Cow<'_, str> {
    if !normal.contains('%') {
        return normal.into();
    }
    let shielded = normal.replace("%25", "%2525").replace("%2F", "%252F").replace("%5C", "%255C");
    percent_decode_str(&shielded).decode_utf8_lossy().into_owned().into()
}

/// What lenient servers may take a [`comparable`] path for. They decode slashes, take a backslash for one, drop
/// `;parameters` and resolve dots, each in its own mix.
pub fn other_readings(path: &str) -> Vec<String> {
    if !path.contains(['%', '\\', ';']) {
        return Vec::new();
    }
    let steps: [fn(&str) -> String; 5] = [
        without_parameters,
        |path| path.replace("%2F", "/"),
        |path| path.replace("%5C", "/").replace('\\', "/"),
        without_parameters,
        without_dots,
    ];
    let mut readings = vec![path.to_owned()];
    for step in steps {
        readings.extend(readings.iter().map(|reading| step(reading)).collect::<Vec<_>>());
        readings.sort_unstable();
        readings.dedup();
    }
    readings.retain(|reading| reading != path);
    readings
}

fn without_parameters(path: &str) -> String {
    path.split('/').map(|segment| segment.split(';').next().unwrap_or_default()).collect::<Vec<_>>().join("/")
}

/// Whether Tidegate answers `path` itself.
pub fn is_own(path: &str) -> bool {
    let first = catalog::service_of(path);
    matches!(first, "_tidegate" | "tidegate") || (catalog::is_reserved(first) && path.len() > first.len() + 1)
}

/// A route's `path`.
#[derive(Clone, Debug, PartialEq)]
pub struct PathPattern(Glob);

impl PathPattern {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    pub fn is_catch_all(&self) -> bool {
        self.as_str() == "/*"
    }

    /// `path` is [`comparable`]. A `guarded` pattern matches every spelling that some server takes for the same.
    pub fn matches(&self, path: &str, guarded: bool) -> bool {
        let is_directory = |path: &str, same: fn(&str, &str) -> bool| {
            self.as_str().strip_suffix("/*").is_some_and(|directory| match directory.contains(['*', '?']) {
                true => self.0.matches(&format!("{path}/")),
                false => same(directory, path),
            })
        };
        if self.0.matches(path) || is_directory(path, str::eq) {
            return true;
        }
        guarded && {
            let bare = without_parameters(path);
            let bare = bare.trim_end_matches('/');
            self.0.matches_any_case(bare) || self.0.matches_any_case(&format!("{bare}/"))
        }
    }

    /// Whether this matches every path that `other` does.
    pub(crate) fn covers(&self, other: &Self, guarded: bool) -> bool {
        self.0.covers(other.as_str(), guarded) || other.0.literal().is_some_and(|path| self.matches(path, guarded))
    }

    /// Whether every path that it matches begins with the whole segments of `prefix`.
    pub(crate) fn is_below(&self, prefix: &Prefix) -> bool {
        self.as_str().strip_prefix(prefix.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = |why| format!("{text:?} is not a path, since {why}; write one like \"/app/*\" or \"/robots.txt\"");
        let normal = normalize(text).map_err(advice)?;
        if text.contains(['?', '#', ';', '\\']) {
            return Err(advice("it has ?, #, ; or \\"));
        }
        // A guard with another product's wildcards would guard nothing.
        if text.contains(['{', '}', '[', ']', '^', '|']) || text.contains("/:") || text.ends_with("/.*") {
            return Err(format!(
                "{text:?} has a wildcard other than *; write * for any text, or escape the character by %"
            ));
        }
        if is_own(&normal) {
            return Err(format!("Tidegate answers {text:?} itself; choose another path"));
        }
        let Ok(glob) = comparable(&normal).parse();
        Ok(Self(glob))
    }
}

/// Whole segments at the start of a path, with no slash at their end.
#[derive(Clone, Debug, PartialEq)]
pub struct Prefix(String);

impl Prefix {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `path` without as many segments as this has, however they are spelt.
    pub fn strip<'a>(&self, path: &'a str) -> &'a str {
        path.match_indices('/').nth(self.0.matches('/').count()).map_or("/", |(place, _)| &path[place..])
    }
}

impl FromStr for Prefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let prefix = text.strip_suffix('/').unwrap_or(text);
        let is_plain = prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte));
        if !is_plain || prefix.ends_with('/') || !normalize(prefix).is_ok_and(|normal| normal == prefix) {
            return Err(format!("{text:?} is not a prefix; write one like \"/api\", of letters, digits and - . _ ~"));
        }
        if is_own(prefix) {
            return Err(format!("Tidegate answers {text:?} itself; choose another prefix"));
        }
        Ok(Self(prefix.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn odd_spellings_become_the_normal_one() {
        for (odd, normal) in [
            ("//a///b", "/a/b"),
            ("/a/./b/../c/", "/a/c/"),
            ("/../../a/..", "/"),
            ("/a/b/..", "/a/"),
            ("/%61/%2e%2E/%7eb", "/~b"),
            ("/a%2fb%3f/é", "/a%2Fb%3F/%C3%A9"),
            ("/.well-known/a..b", "/.well-known/a..b"),
        ] {
            assert_eq!(normalize(odd).unwrap(), normal);
        }
        for broken in ["a", "*", "/%", "/%4", "/%zz", "/%+1", "/a%00"] {
            assert!(normalize(broken).is_err(), "{broken}");
        }
    }

    #[test]
    fn a_guarded_pattern_matches_more_spellings() {
        for (pattern, path, open, guarded) in [
            ("/a/*", "/a", true, true),
            ("/a/*", "/a/b/c", true, true),
            ("/*/b/*", "/a/b", true, true),
            ("/caf%C3%A9", "/café", true, true),
            ("/a/*", "/ab", false, false),
            ("/a/*", "/A;x=1/b", false, true),
            ("/a/*", "/A", false, true),
            ("/a", "/a/", false, true),
            ("/a/", "/a", false, true),
        ] {
            let parsed: PathPattern = pattern.parse().unwrap();
            assert_eq!((parsed.matches(path, false), parsed.matches(path, true)), (open, guarded), "{pattern} {path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_normal_path_stays_as_it_is_and_leads_nowhere_else(path in "/(/|\\.|%2e|%2f|%25|%|2|e|é|;){0,12}") {
            if let Ok(normal) = normalize(&path) {
                prop_assert_eq!(&normalize(&normal).unwrap(), &normal);
                prop_assert!(!normal.contains("//") && comparable(&normal).split('/').all(|it| it != ".." && it != "."));
                prop_assert_eq!(comparable(&normal).matches('/').count(), normal.matches('/').count());
            }
        }
    }
}
