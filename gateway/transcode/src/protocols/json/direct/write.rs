//! From the wire format to JSON.

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::encoding::WireType;
use prost_reflect::{DynamicMessage, Kind};
use serde::Serialize;

use super::MAX_DEPTH;
use crate::protocols::json::wire::{Raw, take_field, take_value};
use crate::protocols::json::write::{Writer, close};
use crate::schema::layout::{Arity, Field, FieldSet, Item, Layout};

/// The JSON of a message, without its default values.
pub(in crate::protocols::json) fn write(layout: &Layout, message: &[u8], use_proto_names: bool) -> Option<Vec<u8>> {
    let mut output = Output { layout, text: Vec::with_capacity(2 * message.len() + 32), use_proto_names };
    output.message(0, message, 0)?;
    Some(output.text)
}

struct Output<'l> {
    layout: &'l Layout,
    text: Vec<u8>,
    use_proto_names: bool,
}

impl Output<'_> {
    fn message(&mut self, shape: usize, mut bytes: &[u8], depth: usize) -> Option<()> {
        let layout = self.layout;
        let (shape, mut seen) = (layout.0.get(shape).filter(|_| depth <= MAX_DEPTH)?, FieldSet::default());
        self.text.push(b'{');
        while !bytes.is_empty() {
            let (number, first) = take_field(&mut bytes)?;
            let field = &shape.fields[shape.place_of(number)?];
            // A field that comes in parts would have to be merged.
            let item = field.item.as_ref().filter(|_| seen.insert(field.slot))?;

            let start = self.text.len();
            self.text.extend_from_slice(field.keys[usize::from(self.use_proto_names)].as_bytes());
            match field.arity {
                Arity::Implicit | Arity::Optional => {
                    if self.item(item, first, depth)? && field.arity == Arity::Implicit {
                        self.text.truncate(start);
                        continue;
                    }
                }
                Arity::List | Arity::PackedList => self.list(item, run(field, first, &mut bytes), depth)?,
                Arity::Map => self.map(item, run(field, first, &mut bytes), depth)?,
            }
            self.text.push(b',');
        }
        close(&mut self.text, b'}');
        Some(())
    }

    fn list<'b>(&mut self, item: &Item, values: impl Iterator<Item = Raw<'b>>, depth: usize) -> Option<()> {
        self.text.push(b'[');
        for value in values {
            match (value, packed_as(item)) {
                (Raw::Delimited(mut packed), Some(wire_type)) => loop {
                    self.item(item, take_value(wire_type, &mut packed)?, depth)?;
                    self.text.push(b',');
                    if packed.is_empty() {
                        break;
                    }
                },
                _ => {
                    self.item(item, value, depth)?;
                    self.text.push(b',');
                }
            }
        }
        close(&mut self.text, b']');
        Some(())
    }

    fn map<'b>(&mut self, item: &Item, entries: impl Iterator<Item = Raw<'b>>, depth: usize) -> Option<()> {
        let mut keys = HashSet::new();
        self.text.push(b'{');
        for entry in entries {
            let Raw::Delimited(mut entry) = entry else { return None };
            let ((1, Raw::Delimited(key)), (2, value)) = (take_field(&mut entry)?, take_field(&mut entry)?) else {
                return None;
            };
            (entry.is_empty() && keys.insert(key)).then_some(())?;
            self.json(&str::from_utf8(key).ok()?)?;
            self.text.push(b':');
            self.item(item, value, depth)?;
            self.text.push(b',');
        }
        close(&mut self.text, b'}');
        Some(())
    }

    /// Tells whether the value is the default of a scalar.
    fn item(&mut self, item: &Item, value: Raw<'_>, depth: usize) -> Option<bool> {
        match (item, value) {
            (Item::Scalar(kind), _) => return self.scalar(kind, value),
            (Item::Message(shape), Raw::Delimited(bytes)) => self.message(*shape, bytes, depth + 1)?,
            (Item::Special(message), Raw::Delimited(bytes)) => {
                let special = DynamicMessage::decode(message.clone(), bytes).ok()?;
                Writer::new(&mut self.text, self.use_proto_names, false).message(&special).ok()?;
            }
            _ => return None,
        }
        Some(false)
    }

    fn scalar(&mut self, kind: &Kind, value: Raw<'_>) -> Option<bool> {
        let zigzag = |bits: u64| (bits >> 1) as i64 ^ -((bits & 1) as i64);
        match (kind, value) {
            (Kind::String, Raw::Delimited(bytes)) => self.bare(str::from_utf8(bytes).ok()?),
            (Kind::Bytes, Raw::Delimited(bytes)) => self.bare(BASE64_STANDARD.encode(bytes)),
            (Kind::Bool, Raw::Varint(bits)) => self.bare(bits != 0),
            (Kind::Int32, Raw::Varint(bits)) => self.bare(bits as i32),
            (Kind::Uint32, Raw::Varint(bits)) => self.bare(bits as u32),
            (Kind::Sint32, Raw::Varint(bits)) => self.bare(zigzag((bits as u32).into())),
            (Kind::Fixed32, Raw::Fixed32(bits)) => self.bare(bits),
            (Kind::Sfixed32, Raw::Fixed32(bits)) => self.bare(bits as i32),
            (Kind::Int64, Raw::Varint(bits)) | (Kind::Sfixed64, Raw::Fixed64(bits)) => self.quoted(bits as i64),
            (Kind::Uint64, Raw::Varint(bits)) | (Kind::Fixed64, Raw::Fixed64(bits)) => self.quoted(bits),
            (Kind::Sint64, Raw::Varint(bits)) => self.quoted(zigzag(bits)),
            (Kind::Float, Raw::Fixed32(bits)) => {
                self.json(&Some(f32::from_bits(bits)).filter(|n| n.is_finite())?)?;
                // By its bits, since -0.0 equals the default and is not it.
                Some(bits == 0)
            }
            (Kind::Double, Raw::Fixed64(bits)) => {
                self.json(&Some(f64::from_bits(bits)).filter(|n| n.is_finite())?)?;
                Some(bits == 0)
            }
            (Kind::Enum(values), Raw::Varint(bits)) => {
                self.json(&values.get_value(bits as i32)?.name())?;
                Some(bits as i32 == 0)
            }
            _ => None,
        }
    }

    fn bare<T: Serialize + Default + PartialEq>(&mut self, value: T) -> Option<bool> {
        self.json(&value)?;
        Some(value == T::default())
    }

    fn quoted<T: Serialize + Default + PartialEq>(&mut self, value: T) -> Option<bool> {
        self.text.push(b'"');
        let is_default = self.bare(value);
        self.text.push(b'"');
        is_default
    }

    fn json(&mut self, value: &impl Serialize) -> Option<()> {
        serde_json::to_writer(&mut self.text, value).ok()
    }
}

/// `first`, and the values of the same field that follow it directly.
fn run<'b>(field: &Field, first: Raw<'b>, bytes: &mut &'b [u8]) -> impl Iterator<Item = Raw<'b>> {
    std::iter::once(first).chain(std::iter::from_fn(move || {
        let mut rest = *bytes;
        let (_, value) = take_field(&mut rest).filter(|(number, _)| *number == field.number)?;
        *bytes = rest;
        Some(value)
    }))
}

fn packed_as(item: &Item) -> Option<WireType> {
    match item {
        Item::Scalar(kind) => Some(kind.wire_type()).filter(|wire_type| *wire_type != WireType::LengthDelimited),
        Item::Message(_) | Item::Special(_) => None,
    }
}
