//! A value that one call takes from another's reply, and the fields that it fits.
//!
//! Types are compared by their names, since the two calls have different schemas, at different times.

use prost_reflect::Kind;

use super::fault::{Fault, excerpt};
use crate::schema::layout::Form;

/// The type of a string that has references within it.
pub(super) const TEXT: &str = "text";
const INTEGERS: [&str; 4] = ["int32", "int64", "uint32", "uint64"];
const WRITTEN_AS_TEXT: [&str; 3] =
    ["message google.protobuf.Timestamp", "message google.protobuf.Duration", "message google.protobuf.FieldMask"];

pub(super) struct Reference {
    /// As it was written, such as `${charge.id}`.
    pub(super) written: String,
    pub(super) type_name: String,
    /// Empty if the value is not set, and `None` while only its type is known.
    pub(super) json: Option<String>,
}

impl Reference {
    pub(super) fn check_type(&self, kind: &Kind, is_list: bool) -> Result<(), Fault> {
        let wanted = type_name(kind, is_list);
        if fits(&self.type_name, &wanted) {
            return Ok(());
        }
        Err(format!("{} is of type {}, and the field is of type {wanted}", excerpt(&self.written), self.type_name)
            .into())
    }

    pub(super) fn is_scalar(&self) -> bool {
        let name = self.type_name.as_str();
        WRITTEN_AS_TEXT.contains(&name) || !["list ", "map ", "message "].iter().any(|start| name.starts_with(start))
    }

    pub(super) fn unset(&self) -> Fault {
        format!("{} is not set in the reply, and a value is needed here", excerpt(&self.written)).into()
    }
}

/// Such as "int64" or "list of message shop.v1.Item". Types with the same JSON have the same name.
pub(super) fn type_name(kind: &Kind, is_list: bool) -> String {
    match kind {
        _ if is_list => return format!("list of {}", type_name(kind, false)),
        Kind::Message(entry) if entry.is_map_entry() => {
            let [key, value] = [entry.map_entry_key_field(), entry.map_entry_value_field()].map(|it| it.kind());
            return format!("map from {} to {}", type_name(&key, false), type_name(&value, false));
        }
        Kind::Message(message) => {
            return match message.get_field(1).filter(|_| Form::of(message) == Form::Wrapper).map(|it| it.kind()) {
                Some(Kind::Message(_)) | None => format!("message {}", message.full_name()),
                Some(wrapped) => type_name(&wrapped, false),
            };
        }
        Kind::Enum(values) => return format!("enum {}", values.full_name()),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => "int32",
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => "int64",
        Kind::Uint32 | Kind::Fixed32 => "uint32",
        Kind::Uint64 | Kind::Fixed64 => "uint64",
        Kind::Float => "float",
        Kind::Double => "double",
        Kind::Bool => "bool",
        Kind::String => "string",
        Kind::Bytes => "bytes",
    }
    .to_owned()
}

/// A number that turns out to be too large for its field is refused then, and never cut.
fn fits(given: &str, wanted: &str) -> bool {
    if let Some((given, wanted)) = given.strip_prefix("list of ").zip(wanted.strip_prefix("list of ")) {
        return fits(given, wanted);
    }
    match (given, wanted) {
        (_, "message google.protobuf.Value") | (TEXT, "string") | ("float" | "int32" | "uint32", "double") => true,
        (TEXT, _) => WRITTEN_AS_TEXT.contains(&wanted),
        _ => given == wanted || (INTEGERS.contains(&given) && INTEGERS.contains(&wanted)),
    }
}
