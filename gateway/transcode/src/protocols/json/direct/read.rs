//! From JSON to the wire format.

use std::fmt;

use base64::Engine;
use prost::encoding::{WireType, encode_key, encode_varint};
use prost_reflect::Kind;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use tidegate_rpc::status::BASE64;

use super::MAX_DEPTH;
use crate::protocols::json::numbers;
use crate::protocols::json::read::Reader;
use crate::protocols::json::tree::Json;
use crate::protocols::json::wire::{self, Raw};
use crate::schema::layout::{Arity, FieldSet, Item, Layout, Shape};

/// The message in `text`, if it leaves alone the fields numbered `taken` and the others of their `oneof`s.
pub(in crate::protocols::json) fn read(
    layout: &Layout,
    text: &[u8],
    taken: impl Iterator<Item = u32>,
) -> Option<Vec<u8>> {
    let shape = layout.0.first()?;
    let mut seen = FieldSet::default();
    taken.filter_map(|number| shape.place_of(number)).for_each(|place| _ = seen.insert(shape.fields[place].slot));
    let mut output = Output { layout, bytes: Vec::with_capacity(text.len()), depth: 0 };
    let mut deserializer = serde_json::Deserializer::from_str(str::from_utf8(text).ok()?);
    deserializer.deserialize_map(Root { output: &mut output, shape, seen }).ok()?;
    deserializer.end().ok()?;
    Some(output.bytes)
}

fn give_up<E: Error>() -> E {
    E::custom("")
}

struct Output<'l> {
    layout: &'l Layout,
    bytes: Vec<u8>,
    depth: usize,
}

impl<'l> Output<'l> {
    fn fields<'de, A: MapAccess<'de>>(
        &mut self,
        shape: &'l Shape,
        mut seen: FieldSet,
        mut map: A,
    ) -> Result<(), A::Error> {
        let (start, mut in_order, mut last) = (self.bytes.len(), true, 0);
        while let Some(name) = map.next_key::<&str>()? {
            let place = *shape.places.get(name).ok_or_else(give_up::<A::Error>)?;
            let field = &shape.fields[place];
            let item = field.item.as_ref().filter(|_| seen.insert(field.slot)).ok_or_else(give_up::<A::Error>)?;
            in_order &= place >= last && field.arity != Arity::Map;
            last = place;
            map.next_value_seed(FieldSlot { output: self, number: Some(field.number), arity: field.arity, item })?;
        }
        if !in_order {
            let is_map = |number| shape.place_of(number).is_some_and(|place| shape.fields[place].arity == Arity::Map);
            wire::sort_fields(&mut self.bytes[start..], is_map);
        }
        Ok(())
    }

    fn items<'de, A: SeqAccess<'de>>(
        &mut self,
        number: Option<u32>,
        item: &'l Item,
        mut items: A,
    ) -> Result<(), A::Error> {
        while items.next_element_seed(FieldSlot { output: self, number, arity: Arity::Optional, item })?.is_some() {}
        Ok(())
    }

    /// Puts a key and a length before what `fill` writes, and returns that length.
    fn nested<E: Error>(
        &mut self,
        number: Option<u32>,
        fill: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<usize, E> {
        if self.depth == MAX_DEPTH {
            return Err(give_up());
        }
        if let Some(number) = number {
            encode_key(number, WireType::LengthDelimited, &mut self.bytes);
        }
        let place = self.bytes.len();
        self.bytes.push(0);
        self.depth += 1;
        fill(self)?;
        self.depth -= 1;
        let length = self.bytes.len() - place - 1;
        if length < 0x80 {
            self.bytes[place] = length as u8;
        } else {
            let mut prefix = Vec::new();
            encode_varint(length as u64, &mut prefix);
            self.bytes.splice(place..=place, prefix);
        }
        Ok(length)
    }
}

struct Root<'o, 'l> {
    output: &'o mut Output<'l>,
    shape: &'l Shape,
    seen: FieldSet,
}

impl<'de> Visitor<'de> for Root<'_, '_> {
    type Value = ();

    fn expecting(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        self.output.fields(self.shape, self.seen, map)
    }
}

/// Where one JSON value goes.
struct FieldSlot<'o, 'l> {
    output: &'o mut Output<'l>,
    /// The items of a packed list have none.
    number: Option<u32>,
    arity: Arity,
    item: &'l Item,
}

impl<'l> FieldSlot<'_, 'l> {
    fn is_single(&self) -> bool {
        matches!(self.arity, Arity::Implicit | Arity::Optional)
    }

    fn scalar<E: Error>(&self) -> Result<&'l Kind, E> {
        match self.item {
            Item::Scalar(kind) if self.is_single() => Ok(kind),
            _ => Err(give_up()),
        }
    }

    /// Gives up at `None`.
    fn put<E: Error>(self, value: Option<Raw<'_>>) -> Result<(), E> {
        let value = value.ok_or_else(give_up::<E>)?;
        if self.arity != Arity::Implicit || !value.is_default() {
            wire::put(self.number, value, &mut self.output.bytes);
        }
        Ok(())
    }

    fn integer<E: Error>(self, number: i128) -> Result<(), E> {
        let kind = self.scalar::<E>()?;
        let is_taken = |values| i32::try_from(number).is_ok_and(|number| numbers::takes_number(values, number));
        self.put(Raw::integer(kind, number).filter(|_| kind.as_enum().is_none_or(is_taken)))
    }
}

impl<'de> DeserializeSeed<'de> for FieldSlot<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.item {
            Item::Special(message) if self.is_single() => {
                let text = <&RawValue>::deserialize(deserializer)?.get();
                let reader = Reader { depth: self.output.depth + 1, ..Reader::STRICT };
                let special = Json::parse(text.as_bytes()).ok().and_then(|json| reader.message(message, &json).ok());
                self.put(special.map(|special| wire::encode(&special)).as_deref().map(Raw::Delimited))
            }
            // These are read from their text, since serde_json would round a float twice and a tiny number to zero.
            Item::Scalar(kind @ (Kind::Float | Kind::Double)) if self.is_single() => {
                let text = <&RawValue>::deserialize(deserializer)?.get();
                let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text);
                self.put(match kind {
                    Kind::Float => numbers::float(text).map(f32::to_bits).map(Raw::Fixed32),
                    _ => numbers::float(text).map(f64::to_bits).map(Raw::Fixed64),
                })
            }
            _ => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for FieldSlot<'_, '_> {
    type Value = ();

    fn expecting(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        let is_bool = matches!(self.scalar::<E>()?, Kind::Bool);
        self.put(is_bool.then_some(Raw::Varint(value.into())))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.integer(number.into())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.integer(number.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        match self.scalar::<E>()? {
            Kind::String => self.put(Some(Raw::Delimited(text.as_bytes()))),
            Kind::Bytes => self.put(BASE64.decode(text).ok().as_deref().map(Raw::Delimited)),
            kind @ Kind::Enum(values) => {
                self.put(values.get_value_by_name(text).and_then(|value| Raw::integer(kind, value.number().into())))
            }
            _ => self.integer(text.parse().map_err(|_| give_up::<E>())?),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        let Self { output, number, arity, item } = self;
        let start = output.bytes.len();
        match arity {
            Arity::List => output.items(number, item, items)?,
            Arity::PackedList => {
                if output.nested(number, |output| output.items(None, item, items))? == 0 {
                    output.bytes.truncate(start);
                }
            }
            _ => return Err(give_up()),
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self { output, number, arity, item } = self;
        match (arity, item) {
            (Arity::Optional, Item::Message(place)) => {
                let layout = output.layout;
                output.nested(number, |output| output.fields(&layout.0[*place], FieldSet::default(), map)).map(drop)
            }
            (Arity::Map, _) => {
                let mut keys = Vec::new();
                while let Some(key) = map.next_key::<&str>()? {
                    keys.push(key);
                    output.nested(number, |output| {
                        wire::put(Some(1), Raw::Delimited(key.as_bytes()), &mut output.bytes);
                        map.next_value_seed(FieldSlot { output, number: Some(2), arity: Arity::Optional, item })
                    })?;
                }
                keys.sort_unstable();
                if keys.windows(2).any(|pair| pair[0] == pair[1]) { Err(give_up()) } else { Ok(()) }
            }
            _ => Err(give_up()),
        }
    }
}
