//! What a file's syntax or edition means for its fields. Protobuf lets a file, a field or an enum set each feature.

use prost::Message;
use prost_reflect::{EnumDescriptor, FieldDescriptor};

use super::descriptors::{EnumOptions, Features, FieldOptions, FileOptions};
use crate::schema::file::File;

const EXPLICIT: i32 = 1;
pub(super) const IMPLICIT: i32 = 2;
pub(super) const LEGACY_REQUIRED: i32 = 3;
const OPEN: i32 = 1;
const CLOSED: i32 = 2;
pub(super) const PACKED: i32 = 1;
const EXPANDED: i32 = 2;
const LENGTH_PREFIXED: i32 = 1;
pub(super) const DELIMITED: i32 = 2;

const EDITION_2023: i32 = 1000;
const EDITION_2024: i32 = 1001;

impl Features {
    /// The error says why the file's definitions cannot be understood.
    pub(super) fn of(file: &File) -> Result<Self, String> {
        let name = file.name();
        let (field_presence, enum_type, repeated_field_encoding) = match file.syntax() {
            ("" | "proto2", _) => (EXPLICIT, CLOSED, EXPANDED),
            ("proto3", _) => (IMPLICIT, OPEN, PACKED),
            ("editions", Some(EDITION_2023 | EDITION_2024)) => (EXPLICIT, OPEN, PACKED),
            // A later edition may have other defaults, or name values in another way.
            ("editions", _) => return Err(format!("{name} is in an edition other than 2023 and 2024")),
            (other, _) => return Err(format!("{name} has the unknown syntax {other:?}")),
        };
        let defaults = Self { field_presence, enum_type, repeated_field_encoding, message_encoding: LENGTH_PREFIXED };
        let options = FileOptions::decode(file.options().as_slice());
        Ok(defaults.with(options.map_err(|_| format!("the options of {name} cannot be decoded"))?.features))
    }

    pub(super) fn with(self, own: Option<Self>) -> Self {
        let own = own.unwrap_or_default();
        let or = |own: i32, inherited| if own == 0 { inherited } else { own };
        Self {
            field_presence: or(own.field_presence, self.field_presence),
            enum_type: or(own.enum_type, self.enum_type),
            repeated_field_encoding: or(own.repeated_field_encoding, self.repeated_field_encoding),
            message_encoding: or(own.message_encoding, self.message_encoding),
        }
    }
}

/// Whether a back end would read a number that the enum does not name as no value at all.
pub(crate) fn is_closed(values: &EnumDescriptor) -> bool {
    let options = values.options().transcode_to::<EnumOptions>();
    options.is_ok_and(|options| options.features.is_some_and(|features| features.enum_type == CLOSED))
}

/// What a field's options say of its use.
#[derive(Clone, Copy)]
pub(crate) struct Annotations {
    pub(crate) required: bool,
    pub(crate) output_only: bool,
    pub(crate) input_only: bool,
    pub(crate) deprecated: bool,
}

impl Annotations {
    pub(crate) fn of(field: &FieldDescriptor) -> Self {
        let options: FieldOptions = field.options().transcode_to().unwrap_or_default();
        let [required, output_only, input_only] = [2, 3, 4].map(|behavior| options.behavior.contains(&behavior));
        Self { required: required || field.is_required(), output_only, input_only, deprecated: options.deprecated }
    }
}

/// Whether the options of a field or an extension have `debug_redact`.
pub(crate) fn is_redacted(options: &prost_reflect::DynamicMessage) -> bool {
    options.transcode_to::<FieldOptions>().ok().is_none_or(|options| options.debug_redact)
}
