//! Whether the messages of one revision of a method mean the same to another.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use prost_reflect::{DescriptorPool, EnumDescriptor, ExtensionDescriptor, FieldDescriptor, Kind, MessageDescriptor};

use super::link::is_redacted;
use super::revision::ANY;
use super::{Method, Schema, Types};

const MAX_VERDICTS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Compatibility {
    /// The reader has every field and value, with the same name, number and type, and as secret.
    Full,
    /// It lacks some, and passes over them, or lacks their marks.
    Partial,
    /// It would misread this one.
    Conflict(Arc<str>),
}

/// How other revisions would take the messages of one method, or of a whole schema.
#[derive(Default)]
pub(super) struct Verdicts(Mutex<HashMap<u64, Compatibility>>);

impl Verdicts {
    fn on(&self, revision: u64, compare: impl FnOnce() -> Compatibility) -> Compatibility {
        let mut verdicts = self.0.lock();
        if verdicts.len() == MAX_VERDICTS && !verdicts.contains_key(&revision) {
            verdicts.clear();
        }
        verdicts.entry(revision).or_insert_with(compare).clone()
    }
}

impl Types {
    fn read_by(&self, reader: &Self) -> Compatibility {
        let mut comparison = Comparison::default();
        comparison.add_method(self, reader);
        let own = comparison.run();
        if !comparison.has_met_any || matches!(own, Compatibility::Conflict(_)) {
            return own;
        }
        match self.all_read_by(reader) {
            Compatibility::Full => own,
            worse => worse,
        }
    }

    /// For all that an `Any` may hold. A schema's methods share the verdict, or each would go through every type.
    fn all_read_by(&self, reader: &Self) -> Compatibility {
        self.whole.verdicts.on(reader.of_whole_schema(), || {
            let mut comparison = Comparison::default();
            comparison.add_all(self.input.parent_pool(), reader.input.parent_pool());
            comparison.run()
        })
    }
}

impl Method {
    /// How `reader` would take its messages. Where either has no types, nothing is known against it.
    pub fn read_by(&self, reader: &Self) -> Compatibility {
        let (Ok(own), Ok(other)) = (&self.types, &reader.types) else { return Compatibility::Partial };
        if std::ptr::eq(self, reader) || self.revision() == reader.revision() {
            return Compatibility::Full;
        }
        own.verdicts.on(reader.revision(), || own.read_by(other))
    }

    /// A type in an `Any` that `reader` does not describe may be another there too.
    pub fn may_be_misread_by(&self, reader: &Self) -> bool {
        match self.read_by(reader) {
            Compatibility::Full => false,
            Compatibility::Partial => self.holds_any() && reader.types.is_ok(),
            Compatibility::Conflict(_) => true,
        }
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        matches!(self.read_by(other), Compatibility::Conflict(_))
    }
}

impl Schema {
    /// The path of each method whose messages `other` would misread, with a field or value that it would.
    pub fn conflicts_with(&self, other: &Self) -> impl Iterator<Item = (String, Arc<str>)> {
        let pairs = || self.methods().filter_map(|method| Some((method, &**other.method(&method.path)?)));
        // Most releases have no conflict, which one pass over the types shows, however many methods share them.
        let mut comparison = Comparison::default();
        for (own, reader) in pairs().filter_map(|(own, reader)| own.types.as_ref().ok().zip(reader.types.as_ref().ok()))
        {
            comparison.add_method(own, reader);
        }
        comparison.add_all(&self.types, &other.types);
        let suspects = matches!(comparison.run(), Compatibility::Conflict(_)).then(pairs);
        suspects.into_iter().flatten().filter_map(|(own, reader)| match own.read_by(reader) {
            Compatibility::Conflict(name) => Some((own.path.clone(), name)),
            Compatibility::Full | Compatibility::Partial => None,
        })
    }
}

/// The field of `other` that JSON would take `field` for.
pub(crate) fn namesake(field: &FieldDescriptor, other: &MessageDescriptor) -> Option<FieldDescriptor> {
    other.get_field_by_name(field.name()).or_else(|| other.get_field_by_json_name(field.json_name()))
}

pub(crate) fn extension_namesake(own: &ExtensionDescriptor, other: &MessageDescriptor) -> Option<ExtensionDescriptor> {
    other.get_extension_by_full_name(own.full_name())
}

pub(crate) fn has_number(message: &MessageDescriptor, number: u32) -> bool {
    message.get_field(number).is_some() || message.get_extension(number).is_some()
}

/// A type may be renamed, unless its name gives it its meaning, as with `Timestamp` and `Duration`.
pub(crate) fn may_be_alike(own: &MessageDescriptor, other: &MessageDescriptor) -> bool {
    own.full_name() == other.full_name() || [own, other].iter().all(|it| it.package_name() != "google.protobuf")
}

/// What the wire format of a field or an extension depends on.
struct Shape {
    number: u32,
    kind: Kind,
    /// Whether it is a list, a map and a group.
    form: [bool; 3],
}

impl From<FieldDescriptor> for Shape {
    fn from(it: FieldDescriptor) -> Self {
        Self { number: it.number(), kind: it.kind(), form: [it.is_list(), it.is_map(), it.is_group()] }
    }
}

impl From<ExtensionDescriptor> for Shape {
    fn from(it: ExtensionDescriptor) -> Self {
        Self { number: it.number(), kind: it.kind(), form: [it.is_list(), it.is_map(), it.is_group()] }
    }
}

/// Its errors name the conflict.
#[derive(Default)]
struct Comparison {
    waiting: Vec<(MessageDescriptor, MessageDescriptor)>,
    is_partial: bool,
    has_met_any: bool,
}

impl Comparison {
    fn add_method(&mut self, own: &Types, other: &Types) {
        self.waiting.extend([(own.output.clone(), other.output.clone()), (own.input.clone(), other.input.clone())]);
    }

    fn add_all(&mut self, own: &DescriptorPool, other: &DescriptorPool) {
        for message in own.all_messages() {
            match other.get_message_by_name(message.full_name()) {
                Some(namesake) => self.waiting.push((message, namesake)),
                None => self.is_partial = true,
            }
        }
    }

    fn run(&mut self) -> Compatibility {
        let mut seen = HashSet::new();
        while let Some((own, other)) = self.waiting.pop() {
            if seen.insert((own.full_name().to_owned(), other.full_name().to_owned()))
                && let Err(name) = self.messages(&own, &other)
            {
                return Compatibility::Conflict(name.into());
            }
        }
        if self.is_partial { Compatibility::Partial } else { Compatibility::Full }
    }

    fn messages(&mut self, own: &MessageDescriptor, other: &MessageDescriptor) -> Result<(), String> {
        if !may_be_alike(own, other) {
            return Err(own.full_name().to_owned());
        }
        self.has_met_any |= own.full_name() == ANY;
        for field in own.fields() {
            let namesake = namesake(&field, other);
            self.is_partial |= is_redacted(&field.options()) && namesake.iter().any(|it| !is_redacted(&it.options()));
            self.fields(field.full_name(), field.clone().into(), namesake.map(Shape::from), other)?;
        }
        for it in own.extensions() {
            self.fields(it.full_name(), it.clone().into(), extension_namesake(&it, other).map(Shape::from), other)?;
        }
        Ok(())
    }

    fn fields(
        &mut self,
        name: &str,
        own: Shape,
        namesake: Option<Shape>,
        of: &MessageDescriptor,
    ) -> Result<(), String> {
        let Some(other) = namesake else {
            self.is_partial = true;
            return if has_number(of, own.number) { Err(name.to_owned()) } else { Ok(()) };
        };
        match (own.kind, other.kind) {
            _ if (own.number, own.form) != (other.number, other.form) => return Err(name.to_owned()),
            (Kind::Message(own), Kind::Message(other)) => self.waiting.push((own, other)),
            (Kind::Enum(own), Kind::Enum(other)) => self.enums(&own, &other)?,
            (own, other) if own != other => return Err(name.to_owned()),
            _ => {}
        }
        Ok(())
    }

    fn enums(&mut self, own: &EnumDescriptor, other: &EnumDescriptor) -> Result<(), String> {
        for value in own.values() {
            match other.get_value_by_name(value.name()) {
                Some(namesake) if namesake.number() == value.number() => {}
                None if other.get_value(value.number()).is_none() => self.is_partial = true,
                _ => return Err(value.full_name().to_owned()),
            }
        }
        Ok(())
    }
}
