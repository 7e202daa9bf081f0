//! From JSON to the wire format.

use std::fmt;

use base64::Engine;
use prost::encoding::{WireType, encode_key, encode_varint};
use prost_reflect::{DynamicMessage, Kind};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use tidegate_rpc::status::BASE64;

use super::MAX_DEPTH;
use crate::edge::json::wire;
use crate::schema::layout::{Arity, FieldSet, Item, Layout, Shape};

/// The message in `text`, if it leaves alone the fields numbered `taken` and the others of their `oneof`s.
pub(in crate::edge::json) fn read(layout: &Layout, text: &[u8], taken: impl Iterator<Item = u32>) -> Option<Vec<u8>> {
    let shape = layout.0.first()?;
    let seen = taken.filter_map(|number| shape.place_of(number)).fold(0, |set: FieldSet, place| set | (1 << place));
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
        let (start, mut in_order) = (self.bytes.len(), true);
        while let Some(name) = map.next_key::<&str>()? {
            let place = *shape.places.get(name).ok_or_else(give_up::<A::Error>)?;
            let field = &shape.fields[place];
            let item = field.item.as_ref().filter(|_| seen & field.excludes == 0).ok_or_else(give_up::<A::Error>)?;
            in_order &= seen >> place == 0 && field.arity != Arity::Map;
            seen |= 1 << place;
            map.next_value_seed(Slot { output: self, number: Some(field.number), arity: field.arity, item })?;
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
        while items.next_element_seed(Slot { output: self, number, arity: Arity::Optional, item })?.is_some() {}
        Ok(())
    }

    fn key(&mut self, number: Option<u32>, wire_type: WireType) {
        if let Some(number) = number {
            encode_key(number, wire_type, &mut self.bytes);
        }
    }

    fn delimited(&mut self, number: Option<u32>, payload: &[u8]) {
        self.key(number, WireType::LengthDelimited);
        encode_varint(payload.len() as u64, &mut self.bytes);
        self.bytes.extend_from_slice(payload);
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
        self.key(number, WireType::LengthDelimited);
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
struct Slot<'o, 'l> {
    output: &'o mut Output<'l>,
    /// The items of a packed list have none.
    number: Option<u32>,
    arity: Arity,
    item: &'l Item,
}

impl<'l> Slot<'_, 'l> {
    fn is_single(&self) -> bool {
        matches!(self.arity, Arity::Implicit | Arity::Optional)
    }

    fn scalar<E: Error>(&self) -> Result<&'l Kind, E> {
        match self.item {
            Item::Scalar(kind) if self.is_single() => Ok(kind),
            _ => Err(give_up()),
        }
    }

    fn bits<E: Error>(self, encoded: Option<(WireType, u64)>) -> Result<(), E> {
        let (wire_type, bits) = encoded.ok_or_else(give_up::<E>)?;
        if bits != 0 || self.arity != Arity::Implicit {
            self.output.key(self.number, wire_type);
            match wire_type {
                WireType::ThirtyTwoBit => self.output.bytes.extend((bits as u32).to_le_bytes()),
                WireType::SixtyFourBit => self.output.bytes.extend(bits.to_le_bytes()),
                _ => encode_varint(bits, &mut self.output.bytes),
            }
        }
        Ok(())
    }

    fn bytes<E: Error>(self, payload: &[u8]) -> Result<(), E> {
        if !payload.is_empty() || self.arity != Arity::Implicit {
            self.output.delimited(self.number, payload);
        }
        Ok(())
    }
}

fn integer(kind: &Kind, number: i128) -> Option<(WireType, u64)> {
    let zigzag = |number: i64| ((number << 1) ^ (number >> 63)) as u64;
    Some(match kind {
        Kind::Int32 | Kind::Enum(_) => (WireType::Varint, i64::from(i32::try_from(number).ok()?) as u64),
        Kind::Int64 => (WireType::Varint, i64::try_from(number).ok()? as u64),
        Kind::Uint32 => (WireType::Varint, u32::try_from(number).ok()?.into()),
        Kind::Uint64 => (WireType::Varint, number.try_into().ok()?),
        Kind::Sint32 => (WireType::Varint, zigzag(i32::try_from(number).ok()?.into())),
        Kind::Sint64 => (WireType::Varint, zigzag(number.try_into().ok()?)),
        Kind::Fixed32 => (WireType::ThirtyTwoBit, u32::try_from(number).ok()?.into()),
        Kind::Fixed64 => (WireType::SixtyFourBit, number.try_into().ok()?),
        Kind::Sfixed32 => (WireType::ThirtyTwoBit, (i32::try_from(number).ok()? as u32).into()),
        Kind::Sfixed64 => (WireType::SixtyFourBit, i64::try_from(number).ok()? as u64),
        _ => return float(kind, i32::try_from(number).ok()?.into()),
    })
}

fn float(kind: &Kind, number: f64) -> Option<(WireType, u64)> {
    match kind {
        Kind::Double => Some((WireType::SixtyFourBit, number.to_bits())),
        Kind::Float if number.abs() <= f64::from(f32::MAX) => {
            Some((WireType::ThirtyTwoBit, (number as f32).to_bits().into()))
        }
        _ => None,
    }
}

impl<'de> DeserializeSeed<'de> for Slot<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.item {
            Item::Special(message) if self.is_single() => {
                let special = DynamicMessage::deserialize(message.clone(), deserializer)?;
                self.bytes(&wire::encode(&special))
            }
            _ => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Slot<'_, '_> {
    type Value = ();

    fn expecting(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        let is_bool = matches!(self.scalar::<E>()?, Kind::Bool);
        self.bits(is_bool.then_some((WireType::Varint, value.into())))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        let kind = self.scalar::<E>()?;
        self.bits(integer(kind, number.into()))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        let kind = self.scalar::<E>()?;
        self.bits(integer(kind, number.into()))
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        let kind = self.scalar::<E>()?;
        self.bits(float(kind, number))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        match self.scalar::<E>()? {
            Kind::String => self.bytes(text.as_bytes()),
            Kind::Bytes => self.bytes(&BASE64.decode(text).map_err(|_| give_up::<E>())?),
            kind @ Kind::Enum(values) => {
                self.bits(values.get_value_by_name(text).and_then(|value| integer(kind, value.number().into())))
            }
            kind => self.bits(text.parse().ok().and_then(|number| integer(kind, number))),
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
                output.nested(number, |output| output.fields(&layout.0[*place], 0, map)).map(drop)
            }
            (Arity::Map, _) => {
                // A key that comes twice is sent twice, and the last wins there too.
                while let Some(key) = map.next_key::<&str>()? {
                    output.nested(number, |output| {
                        output.delimited(Some(1), key.as_bytes());
                        map.next_value_seed(Slot { output, number: Some(2), arity: Arity::Optional, item })
                    })?;
                }
                Ok(())
            }
            _ => Err(give_up()),
        }
    }
}
