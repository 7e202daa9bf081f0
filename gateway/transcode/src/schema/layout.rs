//! A message and all that it contains, as flat tables. Asking prost-reflect's descriptors costs more than the answer.

use std::collections::HashMap;

use prost_reflect::{EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor};

/// A set of one message's fields, by their places. Only a very wide message makes it allocate.
#[derive(Default)]
pub(crate) struct FieldSet {
    first: u128,
    others: Vec<bool>,
}

impl FieldSet {
    /// Tells whether it is new.
    pub(crate) fn insert(&mut self, place: usize) -> bool {
        let Some(other) = place.checked_sub(u128::BITS as usize) else {
            let before = self.first;
            self.first |= 1 << place;
            return self.first != before;
        };
        self.others.resize(self.others.len().max(other + 1), false);
        !std::mem::replace(&mut self.others[other], true)
    }
}

/// Bounds the memory of one method, since each has tables of its own.
const MAX_SHAPES: usize = 256;

/// The first shape is the message itself.
pub(crate) struct Layout(pub Vec<Shape>);

pub(crate) struct Shape {
    /// In the order of their numbers.
    pub fields: Vec<Field>,
    /// The place of each field, under both spellings of its name.
    pub places: HashMap<String, usize>,
}

pub(crate) struct Field {
    pub number: u32,
    /// `"jsonName":`, then `"proto_name":`.
    pub keys: [String; 2],
    pub(crate) arity: Arity,
    /// `None` for what the tables do not describe.
    pub(crate) item: Option<Item>,
    /// Its own place, or one that all fields of its `oneof` share.
    pub(crate) slot: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arity {
    /// One value, left out when it is the default.
    Implicit,
    Optional,
    List,
    PackedList,
    /// With text for its keys.
    Map,
}

pub(crate) enum Item {
    Scalar(Kind),
    /// The place of its shape.
    Message(usize),
    /// A well-known type, with JSON of its own, that can hold no `Any`.
    Special(MessageDescriptor),
}

/// The way in which JSON spells a message.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// An object of its fields, as for all but these well-known types.
    Fields,
    Any,
    Timestamp,
    Duration,
    FieldMask,
    /// The value of its one scalar field, as for `Int64Value`.
    Wrapper,
    /// The value of its one map or list: `Struct` and `ListValue`.
    Collection,
    Value,
}

impl Form {
    pub(crate) fn of(message: &MessageDescriptor) -> Self {
        match message.full_name().strip_prefix("google.protobuf.").unwrap_or_default() {
            "Any" => Self::Any,
            "Timestamp" => Self::Timestamp,
            "Duration" => Self::Duration,
            "FieldMask" => Self::FieldMask,
            "DoubleValue" | "FloatValue" | "Int64Value" | "UInt64Value" | "Int32Value" | "UInt32Value"
            | "BoolValue" | "StringValue" | "BytesValue" => Self::Wrapper,
            "Struct" | "ListValue" => Self::Collection,
            "Value" => Self::Value,
            _ => Self::Fields,
        }
    }
}

/// Whether JSON spells the value of this enum as `null`.
pub(crate) fn is_null_value(values: &EnumDescriptor) -> bool {
    values.full_name() == "google.protobuf.NullValue"
}

impl Layout {
    pub(super) fn new(root: &MessageDescriptor) -> Option<Self> {
        let mut messages = vec![has_shape(root).then(|| root.clone())?];
        let mut shapes = Vec::new();
        while let Some(message) = messages.get(shapes.len()).cloned() {
            shapes.push(Shape::new(&message, &mut messages));
        }
        Some(Self(shapes))
    }
}

impl Shape {
    fn new(message: &MessageDescriptor, messages: &mut Vec<MessageDescriptor>) -> Self {
        let mut all: Vec<_> = message.fields().collect();
        all.sort_by_key(FieldDescriptor::number);
        let names = all.iter().map(FieldDescriptor::name).zip(0..);
        let json_names = all.iter().map(FieldDescriptor::json_name).zip(0..);
        let places = names.chain(json_names).map(|(name, place)| (name.to_owned(), place)).collect();
        Self { fields: all.iter().map(|field| Field::new(field, &all, messages)).collect(), places }
    }

    pub(crate) fn place_of(&self, number: u32) -> Option<usize> {
        self.fields.binary_search_by_key(&number, |field| field.number).ok()
    }
}

impl Field {
    fn new(field: &FieldDescriptor, all: &[FieldDescriptor], messages: &mut Vec<MessageDescriptor>) -> Self {
        let (arity, kind) = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let has_text_keys = entry.map_entry_key_field().kind() == Kind::String;
                (Arity::Map, has_text_keys.then(|| entry.map_entry_value_field().kind()))
            }
            kind if field.is_list() => (if field.is_packed() { Arity::PackedList } else { Arity::List }, Some(kind)),
            kind if field.supports_presence() => (Arity::Optional, Some(kind)),
            kind => (Arity::Implicit, Some(kind)),
        };
        let first = field.containing_oneof().and_then(|oneof| oneof.fields().next()).unwrap_or_else(|| field.clone());
        Self {
            number: field.number(),
            keys: [field.json_name(), field.name()].map(|name| format!("{}:", serde_json::Value::from(name))),
            arity,
            item: kind.filter(|_| !field.is_group()).and_then(|kind| Item::new(kind, messages)),
            slot: all.partition_point(|other| other.number() < first.number()),
        }
    }
}

impl Item {
    fn new(kind: Kind, messages: &mut Vec<MessageDescriptor>) -> Option<Self> {
        match kind {
            Kind::Enum(values) if is_null_value(&values) => None,
            Kind::Message(message) if has_shape(&message) => {
                if !messages.contains(&message) && messages.len() < MAX_SHAPES {
                    messages.push(message.clone());
                }
                messages.iter().position(|known| *known == message).map(Self::Message)
            }
            Kind::Message(message) => {
                (!matches!(Form::of(&message), Form::Fields | Form::Any)).then_some(Self::Special(message))
            }
            scalar => Some(Self::Scalar(scalar)),
        }
    }
}

fn has_shape(message: &MessageDescriptor) -> bool {
    Form::of(message) == Form::Fields
}
