//! The kinds of value in a configuration file. Each is checked as it is read, so that its error has a line.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};
use tidegate_rpc::status::code_name;
use tonic::Code;
use wildmatch::WildMatch;

/// Anything longer is a mistake, and could overflow a clock.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// A value that is written as a string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Text<T>(pub T);

impl<T> Deref for Text<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// A value that is written as a string or, if `NUMBERS`, as a whole number.
struct Parser<T, const NUMBERS: bool>(std::marker::PhantomData<T>);

impl<T: FromStr<Err: Display>, const NUMBERS: bool> Visitor<'_> for Parser<T, NUMBERS> {
    type Value = T;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if NUMBERS { "a number, or a string in quotes" } else { "a string in quotes" })
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        // A number that does not parse gets the better message, such as one that asks for a unit.
        let value = number.to_string().parse().map_err(E::custom)?;
        if NUMBERS { Ok(value) } else { Err(E::invalid_type(serde::de::Unexpected::Signed(number), &self)) }
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Parser::<T, false>(std::marker::PhantomData)).map(Self)
    }
}

impl<T> JsonSchema for Text<T> {
    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string" })
    }
}

/// A value that is written as a string or as a whole number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextOrNumber<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for TextOrNumber<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Parser::<T, true>(std::marker::PhantomData)).map(Self)
    }
}

impl<T> JsonSchema for TextOrNumber<T> {
    fn schema_name() -> Cow<'static, str> {
        "TextOrNumber".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "integer"] })
    }
}

/// A length of time, such as `250ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time<const MAY_BE_ZERO: bool>(Duration);

/// A time that may be zero.
pub(crate) type Delay = Text<Time<true>>;
/// A time of at least a millisecond.
pub(crate) type Period = Text<Time<false>>;

impl<const MAY_BE_ZERO: bool> Text<Time<MAY_BE_ZERO>> {
    pub const fn millis(millis: u64) -> Self {
        Self(Time(Duration::from_millis(millis)))
    }

    pub const fn seconds(seconds: u64) -> Self {
        Self::millis(seconds * 1000)
    }

    pub fn get(self) -> Duration {
        let Self(Time(time)) = self;
        time
    }
}

impl<const MAY_BE_ZERO: bool> FromStr for Time<MAY_BE_ZERO> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(time) if time > LONGEST => Err(format!("{text:?} is too long; write at most a year")),
            Ok(time) if !MAY_BE_ZERO && time.as_millis() == 0 => {
                Err(format!("{text:?} is too short; write 1ms or more"))
            }
            Ok(time) => Ok(Self(time)),
            Err(_) => Err(format!("{text:?} is not a time; write a number and a unit, such as \"250ms\" or \"5s\"")),
        }
    }
}

/// A number of bytes, such as `64KiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteCount(usize);

pub(crate) type Size = TextOrNumber<ByteCount>;

impl Size {
    pub const fn bytes(bytes: usize) -> Self {
        Self(ByteCount(bytes))
    }

    pub fn get(self) -> usize {
        let Self(ByteCount(bytes)) = self;
        bytes
    }
}

impl FromStr for ByteCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.as_u64()).ok());
        bytes.map(Self).ok_or_else(|| format!("{text:?} is not a size; write bytes, or a unit as in \"64KiB\""))
    }
}

/// A status code other than OK, by name in any case or by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ErrorCode(Code);

/// A list of status codes.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct Codes(Vec<TextOrNumber<ErrorCode>>);

impl Codes {
    pub fn of(codes: &[Code]) -> Self {
        Self(codes.iter().map(|code| TextOrNumber(ErrorCode(*code))).collect())
    }

    pub fn contains(&self, code: Code) -> bool {
        self.0.contains(&TextOrNumber(ErrorCode(code)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for ErrorCode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let codes = || (1..=16).map(Code::from_i32);
        tidegate_rpc::status::code_named(text).filter(|code| *code != Code::Ok).map(Self).ok_or_else(|| {
            let advice = crate::error::suggest(&text.to_uppercase(), codes().map(code_name));
            format!("{text:?} is not the code of a gRPC error; {advice}")
        })
    }
}

/// Text in which `*` stands for any characters and `?` for one.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob {
    text: String,
    /// `None` when the text has no wildcard.
    pattern: Option<WildMatch>,
}

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        self.pattern.as_ref().map_or_else(|| self.text == text, |pattern| pattern.matches(text))
    }

    pub fn matches_any_case(&self, text: &str) -> bool {
        match self.pattern {
            Some(_) => WildMatch::new_case_insensitive(&self.text).matches(text),
            None => self.text.eq_ignore_ascii_case(text),
        }
    }

    /// Whether this matches every text that the glob `other` does.
    pub(crate) fn covers(&self, other: &str, any_case: bool) -> bool {
        if self.pattern.is_none() {
            return if any_case { self.text.eq_ignore_ascii_case(other) } else { self.text == other };
        }
        let fold = |letter: char| if any_case { letter.to_ascii_lowercase() } else { letter };
        let pattern: Vec<_> = self.text.chars().map(fold).collect();
        // A state is the set of places that a text can have reached in the pattern. A star may match nothing.
        let reach = |place: usize| place..=place + pattern[place..].iter().take_while(|token| **token == '*').count();
        // `None` is a letter that the pattern does not name, which is the hardest that a wildcard can stand for.
        let step = |state: &BTreeSet<usize>, letter: Option<char>| -> BTreeSet<usize> {
            let next = state.iter().filter_map(|&place| match *pattern.get(place)? {
                '*' => Some(place),
                token => (token == '?' || Some(token) == letter).then_some(place + 1),
            });
            next.flat_map(reach).collect()
        };
        let mut states = BTreeSet::from([reach(0).collect::<BTreeSet<_>>()]);
        for token in other.chars().map(fold) {
            if token != '*' {
                states = states.iter().map(|state| step(state, (token != '?').then_some(token))).collect();
                continue;
            }
            let mut pending: Vec<_> = states.iter().cloned().collect();
            while let Some(state) = pending.pop() {
                let next = step(&state, None);
                if states.insert(next.clone()) {
                    pending.push(next);
                }
            }
        }
        states.iter().all(|state| state.contains(&pattern.len()))
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The one text that matches, if there is no wildcard.
    pub fn literal(&self) -> Option<&str> {
        self.pattern.is_none().then_some(&self.text)
    }
}

impl FromStr for Glob {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self { text: text.to_owned(), pattern: text.contains(['*', '?']).then(|| WildMatch::new(text)) })
    }
}

/// The name of a metadata entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MetadataName(HeaderName);

impl MetadataName {
    pub fn header(&self) -> &HeaderName {
        &self.0
    }
}

impl FromStr for MetadataName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let valid = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        let name = HeaderName::from_str(text).ok().filter(|_| valid);
        name.map(Self).ok_or_else(|| format!("{text:?} is not a metadata name; use letters, digits, _, - and ."))
    }
}

impl Ord for MetadataName {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.as_str().cmp(other.0.as_str())
    }
}

impl PartialOrd for MetadataName {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// The name of a metadata entry that configuration may set or remove.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EditableName(MetadataName);

impl EditableName {
    pub fn header(&self) -> &HeaderName {
        self.0.header()
    }
}

impl FromStr for EditableName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const OF_HTTP: [&str; 9] = [
            "connection",
            "content-length",
            "content-type",
            "host",
            "keep-alive",
            "proxy-connection",
            "te",
            "transfer-encoding",
            "upgrade",
        ];
        let name: MetadataName = text.parse()?;
        let lower = name.0.as_str();
        if lower.starts_with("grpc-") || lower.starts_with("tidegate-") || OF_HTTP.contains(&lower) {
            return Err(format!("{lower} belongs to the protocol and cannot be changed; choose another name"));
        }
        Ok(Self(name))
    }
}

/// The value of a metadata entry. It may be a credential, so neither `Debug` nor an error shows it.
#[derive(Clone, PartialEq)]
pub struct MetadataValue(HeaderValue);

impl MetadataValue {
    pub fn header_value(&self) -> HeaderValue {
        self.0.clone()
    }
}

impl std::fmt::Debug for MetadataValue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("MetadataValue(..)")
    }
}

impl FromStr for MetadataValue {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let valid = text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) && text.trim() == text;
        let value = HeaderValue::from_str(text).ok().filter(|_| valid);
        value.map(Self).ok_or("a metadata value is printable ASCII with no space at either end; use base64 for more")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_glob_covers_another_if_it_matches_all_that_the_other_does(
            wide in "[ab*?]{0,4}",
            narrow in "[ab*?]{0,4}",
        ) {
            let mut texts = vec![String::new()];
            for token in narrow.chars() {
                let parts = match token {
                    '*' => (0..6).map(|length| "z".repeat(length)).collect(),
                    '?' => vec!["z".to_owned()],
                    letter => vec![letter.to_string()],
                };
                texts = texts.iter().flat_map(|text| parts.iter().map(move |part| format!("{text}{part}"))).collect();
            }
            let wide: Glob = wide.parse().unwrap();
            prop_assert_eq!(wide.covers(&narrow, false), texts.iter().all(|text| wide.matches(text)));
        }
    }
}
