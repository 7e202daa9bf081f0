//! A call in a job file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tidegate_proto::tasks::v1::{Call, Header};
use tidegate_rpc::text;

use crate::commands::tasks::input::read;

const MAX_BODY: ByteSize = ByteSize::b(tidegate_rpc::MAX_CALL_BODY_BYTES as u64);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { method = \"/shop.v1.Orders/Create\", body = { .. } }")]
pub(super) struct CallEntry {
    pub(super) method: String,
    /// The request as ProtoJSON.
    pub(super) body: Option<toml::Value>,
    pub(super) json_file: Option<PathBuf>,
    /// Holds the encoded request message.
    pub(super) body_file: Option<PathBuf>,
    #[serde(default)]
    pub(super) metadata: BTreeMap<String, String>,
}

impl CallEntry {
    pub(super) fn read(self) -> anyhow::Result<Call> {
        let header = |(name, value): (String, String)| Header { name: name.to_lowercase(), value: value.into() };
        let mut call =
            Call { method: self.method, metadata: self.metadata.into_iter().map(header).collect(), ..Call::default() };
        match (self.body, self.json_file, self.body_file) {
            (None, None, None) => {}
            (Some(toml::Value::String(json)), None, None) if json.trim_start().starts_with('{') => {
                call.json_body = json
            }
            (Some(body), None, None) => call.json_body = as_json(body).to_string(),
            (None, Some(path), None) => {
                call.json_body =
                    text::decode(&contents(&path)?).with_context(|| format!("cannot read {path:?}"))?.into();
                ensure!(
                    !call.json_body.trim().is_empty(),
                    "{path:?} is empty; write {{}} for a request with no fields"
                );
            }
            (None, None, Some(path)) => {
                call.body = contents(&path)?;
                ensure!(
                    !is_json(&call.body),
                    "{path:?} holds JSON, and body_file takes an encoded message; name it as json_file, or write \
                     body = {{ .. }}"
                );
            }
            _ => bail!("give it only one of body, json_file and body_file"),
        }
        Ok(call)
    }
}

fn contents(path: &Path) -> anyhow::Result<Bytes> {
    read(path, MAX_BODY).with_context(|| format!("cannot read {path:?}"))
}

/// A message that begins with a string of 123 bytes begins as JSON does, with a newline and a brace.
fn is_json(bytes: &[u8]) -> bool {
    let is_object = |text: &str| serde_json::from_str::<BTreeMap<String, IgnoredAny>>(text).is_ok();
    text::decode(bytes).is_ok_and(|text| is_object(&text)) && <() as prost::Message>::decode(bytes).is_err()
}

fn as_json(value: toml::Value) -> Value {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => number.into(),
        toml::Value::Float(number) if number.is_nan() => "NaN".into(),
        toml::Value::Float(f64::INFINITY) => "Infinity".into(),
        toml::Value::Float(f64::NEG_INFINITY) => "-Infinity".into(),
        toml::Value::Float(number) => number.into(),
        toml::Value::Boolean(value) => value.into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(as_json).collect(),
        toml::Value::Table(members) => members.into_iter().map(|(name, value)| (name, as_json(value))).collect(),
    }
}
