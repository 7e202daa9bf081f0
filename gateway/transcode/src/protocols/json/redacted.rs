//! A message as a bystander may see it.

use bytes::Bytes;
use prost_reflect::MessageDescriptor;

use super::write::Writer;
use super::{HttpConfig, as_value, salvage};
use crate::schema::Secrets;

/// Stands for a value that is not shown.
pub const HIDDEN: &str = "[hidden]";

pub struct Redacted {
    pub value: prost_types::Value,
    /// The first type of an `Any` that the schema lacks. What such an `Any` holds is hidden.
    pub unknown_type: Option<String>,
}

/// Its JSON, without the values of fields that have `debug_redact`, or of the `others` that are secret. The error says
/// why there is none.
pub fn value(descriptor: &MessageDescriptor, message: Bytes, others: &[Secrets]) -> Result<Redacted, String> {
    let message = salvage::decode(descriptor, message).map_err(|_| format!("it is no {}", descriptor.full_name()))?;
    let mut text = Vec::new();
    let mut writer = Writer::new(&mut text, false, false);
    writer.redacts = Some(others);
    writer.message(&message).map_err(|fault| format!("it has no JSON: {fault}"))?;
    let unknown_type = writer.unknown_type;
    Ok(Redacted { value: as_value(&text, &HttpConfig::default()).ok_or("it is nested too deeply")?, unknown_type })
}
