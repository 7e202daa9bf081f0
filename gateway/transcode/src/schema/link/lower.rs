//! Rewrites a definition with full type names, and as the proto2 or proto3 that means the same as its edition.

use std::collections::{BTreeSet, HashSet};

use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};

use super::definition::Definition;
use super::descriptors::{EnumProto, Features, FieldOptions, FieldProto, MessageProto};
use super::features::{DELIMITED, IMPLICIT, LEGACY_REQUIRED, PACKED};
use super::redaction::Marks;
use super::symbols::{Sort, Symbols, meanings};
use crate::schema::file::join;

/// A type that no file defines.
pub(super) struct Missing {
    pub(super) name: String,
    /// The full names that it may have.
    pub(super) meanings: Vec<String>,
}

pub(super) struct Lowering<'a> {
    symbols: &'a Symbols,
    marks: &'a Marks,
    features: Features,
    /// The places of the definitions that it refers to.
    pub(super) needs: BTreeSet<usize>,
    pub(super) missing: Vec<Missing>,
    pub(super) fault: Option<String>,
    /// The message, number and name of each field that is to be redacted.
    pub(super) secrets: Vec<(String, u32, String)>,
    has_implicit_fields: bool,
    /// prost-reflect takes no enum in proto3 that starts above zero, and no two names such as `a_b` and `ab`.
    fits_proto3: bool,
}

impl<'a> Lowering<'a> {
    pub(super) fn new(symbols: &'a Symbols, marks: &'a Marks, features: Features) -> Self {
        let (needs, missing, secrets) = Default::default();
        Self {
            symbols,
            marks,
            features,
            needs,
            missing,
            secrets,
            fault: None,
            has_implicit_fields: false,
            fits_proto3: true,
        }
    }

    /// For anything but a service.
    pub(super) fn of(definition: &mut Definition<'_>, symbols: &'a Symbols, marks: &'a Marks) -> Self {
        let (mut lowering, proto) =
            (Self::new(symbols, marks, definition.features.clone().unwrap_or_default()), &mut definition.proto);
        proto.message.iter_mut().for_each(|message| lowering.message(&proto.package, message));
        proto.enumeration.iter_mut().for_each(|values| lowering.enumeration(values));
        proto.extension.iter_mut().for_each(|extension| lowering.field(&proto.package, extension, false));
        // In proto2 an implicit field gains presence. Its default is then sent if it is given, which means the same.
        proto.syntax = if lowering.has_implicit_fields && lowering.fits_proto3 { "proto3" } else { "proto2" }.into();
        lowering
    }

    /// Makes `name` a full one.
    pub(super) fn refer(&mut self, scope: &str, name: &mut String) -> Option<Sort> {
        let Some((full, symbol)) = self.symbols.find(scope, name) else {
            let meanings = meanings(scope, name).collect();
            self.missing.push(Missing { name: name.trim_start_matches('.').to_owned(), meanings });
            return None;
        };
        *name = format!(".{full}");
        self.needs.insert(symbol.within);
        Some(symbol.sort)
    }

    fn message(&mut self, outer: &str, message: &mut MessageProto) {
        let (scope, is_map_entry) = (join(outer, &message.name), message.is_map_entry());
        let mut names = HashSet::new();
        for field in &mut message.field {
            self.fits_proto3 &= names.insert(field.name.replace('_', "").to_ascii_lowercase());
            self.field(&scope, field, is_map_entry);
        }
        // A message can do without an extension of another that it only houses.
        let is_known = |name: &str| name.is_empty() || self.symbols.find(&scope, name).is_some();
        message.extension.retain(|it| !is_option(it) && is_known(&it.extendee) && is_known(&it.type_name));
        message.extension.iter_mut().for_each(|extension| self.field(&scope, extension, false));
        message.nested_type.iter_mut().for_each(|nested| self.message(&scope, nested));
        message.enum_type.iter_mut().for_each(|values| self.enumeration(values));
    }

    fn enumeration(&mut self, values: &mut EnumProto) {
        self.fits_proto3 &= values.value.first().is_some_and(|first| first.number == 0);
        values.value.iter_mut().for_each(|value| value.options = None);
        let options = values.options.get_or_insert_default();
        let enum_type = self.features.with(options.features).enum_type;
        (options.features, options.allow_alias) = (Some(Features { enum_type, ..Features::default() }), true);
    }

    fn field(&mut self, scope: &str, field: &mut FieldProto, in_map_entry: bool) {
        let encoded = field.options.concat();
        let mut options = FieldOptions::decode(encoded.as_slice()).unwrap_or_else(|_| {
            self.fault = Some(format!("the options of {} cannot be decoded", join(scope, &field.name)));
            FieldOptions::default()
        });
        options.debug_redact |= self.marks.hide(&encoded);
        let features = self.features.with(options.features.take());
        let sort = (!field.type_name.is_empty()).then(|| self.refer(scope, &mut field.type_name)).flatten();
        let is_extension = !field.extendee.is_empty();
        if is_extension {
            self.refer(scope, &mut field.extendee);
        }
        if options.debug_redact {
            let message = if is_extension { field.extendee.trim_start_matches('.') } else { scope };
            self.secrets.push((message.to_owned(), field.number as u32, field.name.clone()));
        }
        if sort == Some(Sort::Message) && features.message_encoding == DELIMITED && !in_map_entry {
            field.kind = Type::Group.into();
        }
        let is_message = sort.is_some_and(|sort| sort != Sort::Enum);
        let is_repeated = field.label == i32::from(Label::Repeated);
        if is_repeated && !is_message {
            options.packed.get_or_insert(features.repeated_field_encoding == PACKED);
        }
        field.options = Vec::from_iter(Some(options.encode_to_vec()).filter(|encoded| !encoded.is_empty()));
        if is_repeated {
            return;
        }
        if features.field_presence == LEGACY_REQUIRED {
            field.label = Label::Required.into();
        }
        let has_presence = features.field_presence != IMPLICIT || is_message || field.oneof_index.is_some();
        field.proto3_optional |= has_presence || is_extension;
        self.has_implicit_fields |= !field.proto3_optional;
    }
}

/// Whether an extension declares an option. Those that matter are read by their numbers, so none is needed.
pub(super) fn is_option(extension: &FieldProto) -> bool {
    extension.extendee.trim_start_matches('.').starts_with("google.protobuf.")
}
