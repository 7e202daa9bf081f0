//! gRPC-Web's text and JSON, each against a plainer way of doing the same.

use std::path::Path;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use gateway_spec::HttpConfig;
use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::Value;

use super::json::{self, wire};
use super::web::TextDecoder;
use crate::schema::HiddenTypes;
use crate::schema::{Schema, Types};

fn types() -> &'static Types {
    static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/protocols/fuzz.proto");
        Schema::from_protos(&[file], &[]).expect("the file compiles")
    });
    SCHEMA.method("/S/Do").and_then(|method| method.types.as_ref().ok()).expect("the method has JSON")
}

/// Text means what its groups of four mean one by one, however it is cut. The first byte says how.
pub fn grpc_web_text(input: &[u8]) {
    let Some((&cut, text)) = input.split_first() else { return };
    let mut decoder = TextDecoder::default();
    let found: Option<Vec<_>> = text.chunks(usize::from(cut) + 1).map(|chunk| decoder.decode(chunk).ok()).collect();
    let letters: Vec<u8> = text.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect();
    let expected: Option<Vec<_>> = letters.chunks_exact(4).map(|group| BASE64_STANDARD.decode(group).ok()).collect();
    assert_eq!(found.map(|parts| parts.concat()), expected.map(|parts| parts.concat()));
}

/// What the direct reader takes means the same to the general one and to prost-reflect, and any message that is taken
/// survives being written and read again.
pub fn json_requests(text: &[u8]) {
    let (types, config) = (types(), HttpConfig::default());
    let decode =
        |bytes: &[u8]| DynamicMessage::decode(types.input.clone(), bytes).expect("what is sent can be decoded");
    let general = json::read(&types.input, text, &config, HiddenTypes::NONE).map(|message| wire::encode(&message));
    let direct = json::read_directly(types.input_layout(), text, [].into_iter(), &config);
    if let Some(direct) = &direct {
        assert_eq!(general.as_ref().ok(), Some(&wire::encode(&decode(direct))));
    }
    let Ok(bytes) = general else { return };
    // A reply may nest fewer `Any`s than a request.
    if text.iter().filter(|byte| **byte == b'@').count() > 8 {
        return;
    }
    let written = json::write(&decode(&bytes), &config).expect("a request has JSON");
    assert_eq!(
        json::read(&types.input, &written, &config, HiddenTypes::NONE).map(|message| wire::encode(&message)).ok(),
        Some(bytes.clone())
    );

    // prost-reflect drops -0.0, finds NaN unequal to itself, and rounds a float twice.
    let written = String::from_utf8(written).expect("JSON is UTF-8");
    if direct.is_some()
        && !["-0.0", "NaN", "\"f\""].iter().any(|odd| written.contains(odd))
        && let Ok(theirs) =
            DynamicMessage::deserialize(types.input.clone(), &mut serde_json::Deserializer::from_slice(text))
    {
        assert_eq!(decode(&bytes), decode(&theirs.encode_to_vec()));
    }
}

/// The direct writer makes of any bytes what the general one makes, or leaves them to it.
pub fn json_replies(wire: &[u8]) {
    let (types, config, wire) = (types(), HttpConfig::default(), Bytes::copy_from_slice(wire));
    let general = json::decode_reply(&types.output, wire.clone()).and_then(|message| json::write(&message, &config));
    let meaning = |text: Vec<u8>| (text.len(), serde_json::from_slice::<Value>(&text).ok());
    assert_eq!(json::write_reply(types, wire, &config).ok().map(meaning), general.ok().map(meaning));
}
