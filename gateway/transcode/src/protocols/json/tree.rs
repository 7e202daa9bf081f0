//! A parsed JSON text that keeps what `serde_json::Value` loses: the digits of each number, and repeated keys.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::reference::Reference;
use super::survey::string_length;

pub(super) enum Json<'a> {
    Null,
    Bool(bool),
    /// As it was written.
    Number(&'a str),
    String(Cow<'a, str>),
    Array(Vec<Json<'a>>),
    Object(Vec<Member<'a>>),
    /// Never parsed: it takes the place of a string in a template.
    Reference(Box<Reference>),
}

pub(super) type Member<'a> = (Cow<'a, str>, Json<'a>);

impl<'a> Json<'a> {
    pub(super) fn parse(text: &'a [u8]) -> serde_json::Result<Self> {
        let mut deserializer = serde_json::Deserializer::from_slice(text);
        let json = Builder { after_last_number: text }.deserialize(&mut deserializer)?;
        deserializer.end()?;
        Ok(json)
    }

    /// The error for this value, where `wanted` should have been.
    pub(super) fn is_not(&self, wanted: &str) -> String {
        let found = match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::String(_) => "a string",
            Self::Array(_) => "a list",
            Self::Object(_) => "a map",
            Self::Reference(_) => "a reference",
        };
        format!("expected {wanted}, and found {found}")
    }
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null | Self::Reference(_) => serializer.serialize_unit(),
            Self::Bool(value) => serializer.serialize_bool(*value),
            Self::Number(digits) => {
                serde_json::from_str::<&RawValue>(digits).map_err(serde::ser::Error::custom)?.serialize(serializer)
            }
            Self::String(text) => serializer.serialize_str(text),
            Self::Array(items) => serializer.collect_seq(items),
            Self::Object(members) => {
                // A job that is submitted again is known by its text, in whatever order its members came.
                let mut members: Vec<_> = members.iter().map(|(name, value)| (name, value)).collect();
                members.sort_by_key(|(name, _)| *name);
                serializer.collect_map(members)
            }
        }
    }
}

/// serde_json gives only the rounded value of a number. It meets numbers in order, so this finds each in the text.
struct Builder<'a> {
    after_last_number: &'a [u8],
}

impl<'a> Builder<'a> {
    fn number<E: Error>(&mut self) -> Result<Json<'a>, E> {
        let mut rest = self.after_last_number;
        loop {
            rest = match rest {
                [] | [b'0'..=b'9' | b'-', ..] => break,
                [b'"', after @ ..] => after.get(string_length(after) + 1..).unwrap_or_default(),
                [_, after @ ..] => after,
            };
        }
        let is_part = |byte: &&u8| matches!(byte, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-');
        let (number, after) = rest.split_at(rest.iter().take_while(is_part).count());
        self.after_last_number = after;
        str::from_utf8(number).map(Json::Number).map_err(E::custom)
    }
}

impl<'a> DeserializeSeed<'a> for &mut Builder<'a> {
    type Value = Json<'a>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Json<'a>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for &mut Builder<'a> {
    type Value = Json<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<Json<'a>, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Json<'a>, E> {
        Ok(Json::Bool(value))
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<Json<'a>, E> {
        self.number()
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<Json<'a>, E> {
        self.number()
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<Json<'a>, E> {
        self.number()
    }

    fn visit_borrowed_str<E: Error>(self, text: &'a str) -> Result<Json<'a>, E> {
        Ok(Json::String(Cow::Borrowed(text)))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Json<'a>, E> {
        Ok(Json::String(Cow::Owned(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut sequence: A) -> Result<Json<'a>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = sequence.next_element_seed(&mut *self)? {
            items.push(item);
        }
        Ok(Json::Array(items))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Json<'a>, A::Error> {
        let mut members = Vec::new();
        while let Some(key) = map.next_key_seed(&mut *self)? {
            let Json::String(key) = key else { return Err(A::Error::custom("a key must be a string")) };
            members.push((key, map.next_value_seed(&mut *self)?));
        }
        Ok(Json::Object(members))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    const NUMBER: &str = "-?(0|[1-9][0-9]{0,25})(\\.[0-9]{1,25})?([eE][-+]?[0-9]{1,2})?";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_number_keeps_its_text_among_strings_of_digits(noise in r#"["\\1e,é-]{0,6}"#, a in NUMBER, b in NUMBER) {
            let noise = json!(noise);
            let text = format!("{{{noise}:{a},{noise}:true,{noise}:{noise},{noise}: {b} }}");
            let Json::Object(members) = Json::parse(text.as_bytes()).unwrap() else { panic!("{text}") };
            let is_kept = matches!(members[..], [(_, Json::Number(x)), _, _, (_, Json::Number(y))] if x == a && y == b);
            prop_assert!(is_kept, "{}", text);
        }
    }
}
