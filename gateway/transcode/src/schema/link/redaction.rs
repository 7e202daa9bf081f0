//! Finds the fields that a team's own option marks as secret.
//!
//! Protobuf redacts a field with `[(privacy) = SECRET]` if that enum value has `debug_redact`, however deep in the
//! option it is. An option that the schema does not define may be such a one, so it hides its field too.

use std::collections::{HashMap, HashSet};

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::descriptors::{EnumProto, FieldProto, FileProto, MessageProto};
use super::symbols::Symbols;
use crate::schema::file::join;

const FIELD_OPTIONS: &str = "google.protobuf.FieldOptions";
const MAX_DEPTH: usize = 16;

/// Whether the number of an option is protobuf's own, in its public registry, gogoproto's or `google.api.field_info`.
fn is_well_known(option: u32) -> bool {
    matches!(option, ..2000 | 65_001..65_100 | 291_403_980)
}

enum FieldType {
    Scalar,
    Named(String),
    Undefined,
}

#[derive(Default)]
pub(super) struct Marks {
    /// The values that have `debug_redact`, by the name of their enum.
    secret: HashMap<String, HashSet<i32>>,
    /// By the field's message and number. Two options may have the same.
    types: HashMap<String, HashMap<u32, Vec<FieldType>>>,
}

impl Marks {
    pub(super) fn of<'a>(definitions: impl Iterator<Item = &'a FileProto>, symbols: &Symbols) -> Self {
        let mut marks = Self::default();
        marks.types.insert(FIELD_OPTIONS.to_owned(), HashMap::new());
        for proto in definitions {
            marks.add_enums(&proto.package, proto.enumeration.as_slice(), proto.message.as_slice());
            marks.add_fields(symbols, &proto.package, proto.extension.iter(), proto.message.as_slice());
        }
        marks
    }

    fn add_enums(&mut self, scope: &str, enums: &[EnumProto], messages: &[MessageProto]) {
        for values in enums {
            for value in values.value.iter().filter(|it| it.options.as_ref().is_some_and(|it| it.debug_redact)) {
                self.secret.entry(join(scope, &values.name)).or_default().insert(value.number);
            }
        }
        for message in messages {
            self.add_enums(&join(scope, &message.name), &message.enum_type, &message.nested_type);
        }
    }

    fn add_fields<'a>(
        &mut self,
        symbols: &Symbols,
        scope: &str,
        fields: impl Iterator<Item = &'a FieldProto>,
        messages: &[MessageProto],
    ) {
        for field in fields {
            let kind = match field.type_name.as_str() {
                "" if field.extendee.is_empty() => continue,
                "" => FieldType::Scalar,
                name => symbols
                    .find(scope, name)
                    .map_or(FieldType::Undefined, |(full, _)| FieldType::Named(full.to_owned())),
            };
            let owner = if field.extendee.is_empty() { scope } else { field.extendee.trim_start_matches('.') };
            self.types.entry(owner.to_owned()).or_default().entry(field.number as u32).or_default().push(kind);
        }
        for message in messages {
            let fields = message.field.iter().chain(&message.extension);
            self.add_fields(symbols, &join(scope, &message.name), fields, &message.nested_type);
        }
    }

    /// Whether the encoded `options` of a field hold a secret value.
    pub(super) fn hide(&self, options: &[u8]) -> bool {
        self.is_secret(FIELD_OPTIONS, options, 0).unwrap_or(true)
    }

    /// `bytes` are a message of the type `name`, or packed values of that enum. `None` if they are malformed.
    fn is_secret(&self, name: &str, mut bytes: &[u8], depth: usize) -> Option<bool> {
        if let Some(secret) = self.secret.get(name) {
            let mut values = std::iter::from_fn(|| decode_varint(&mut bytes).ok());
            return Some(values.any(|value| secret.contains(&(value as i32))));
        }
        let Some(fields) = self.types.get(name) else { return Some(false) };
        (depth < MAX_DEPTH).then_some(())?;
        while !bytes.is_empty() {
            let (number, wire_type) = decode_key(&mut bytes).ok()?;
            if wire_type == WireType::EndGroup {
                break;
            }
            let before = bytes;
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
            let mut value = &before[..before.len() - bytes.len()];
            if wire_type == WireType::LengthDelimited {
                decode_varint(&mut value).ok()?;
            }
            let is_trusted = depth == 0 && is_well_known(number);
            let absent = if depth == 0 { &[FieldType::Undefined][..] } else { &[] };
            // Further in, a number that is used twice is a fault, and following each would take exponential time.
            let most = if depth == 0 { usize::MAX } else { 1 };
            for kind in fields.get(&number).map_or(absent, Vec::as_slice).iter().take(most) {
                let is_secret = match kind {
                    FieldType::Scalar => false,
                    FieldType::Named(name) => self.is_secret(name, value, depth + 1)?,
                    FieldType::Undefined => !is_trusted,
                };
                if is_secret {
                    return Some(true);
                }
            }
        }
        Some(false)
    }
}
