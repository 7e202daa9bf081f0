use std::collections::HashSet;

use fastrand::Rng;
use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

use crate::edge::{HttpConfig, json as library};
use crate::schema::Schema;
use crate::schema::layout::Layout;

const SCALARS: &str =
    "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64 bool string bytes E M";
const SPECIALS: &str = "google.protobuf.Duration google.protobuf.Int64Value google.protobuf.Value";
const CASES: usize = 1500;

/// A schema whose one message has each type in each arity, for half of the types.
fn schema(half: usize) -> Schema {
    let types = SCALARS.split(' ').chain(SPECIALS.split(' ')).skip(half).step_by(2).chain(["M"]);
    let mut fields = String::new();
    for (place, name) in types.enumerate() {
        let n = 1 + 200 * place;
        fields += &format!(
            "{name} one_{n} = {n}; optional {name} maybe_{n} = {}; repeated {name} list_{n} = {};
             map<string, {name}> map_{n} = {}; oneof choice_{n} {{ {name} left_{n} = {}; bool right_{n} = {}; }}",
            n + 1,
            n + 2,
            n + 3,
            n + 4,
            n + 5,
        );
    }
    let text = format!(
        "syntax = 'proto3'; import 'google/protobuf/duration.proto'; import 'google/protobuf/struct.proto';
         import 'google/protobuf/wrappers.proto'; enum E {{ ZERO = 0; ONE = 1; MINUS = -1; }}
         message M {{ {fields} repeated int32 loose = 9000 [packed = false]; }} service S {{ rpc Do(M) returns (M); }}"
    );
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("all.proto"), text).unwrap();
    Schema::from_protos(&[directory.path().to_owned()], &[]).unwrap()
}

/// Calls `check` with random JSON, which is mostly right. `check` tells whether the short cut took it.
fn for_random_messages(mut check: impl FnMut(&MessageDescriptor, &Layout, &Value, &mut Rng) -> bool) {
    let mut random = Rng::with_seed(1);
    for schema in [schema(0), schema(1)] {
        let types = schema.method("/S/Do").unwrap().types.as_ref().unwrap();
        let mut taken = 0;
        for _ in 0..CASES {
            let json = random_message(&types.input, &mut random, 0);
            taken += usize::from(check(&types.input, types.input_layout().unwrap(), &json, &mut random));
        }
        assert!((CASES / 5..CASES).contains(&taken), "the short cut took {taken} of {CASES}");
    }
}

fn random_message(message: &MessageDescriptor, random: &mut Rng, depth: usize) -> Value {
    let mut object = Map::new();
    for _ in 0..random.usize(..=3_usize.saturating_sub(depth)) {
        let field = random.choice(message.fields().collect::<Vec<_>>()).unwrap();
        let (name, count) = (if random.bool() { field.name() } else { field.json_name() }, random.usize(..3));
        let value = match field.kind() {
            kind if random.u8(..40) == 0 => random_value(&kind, random, depth),
            Kind::Message(entry) if field.is_map() => {
                let kind = entry.map_entry_value_field().kind();
                Value::Object((0..count).map(|n| (format!("key {n}"), random_value(&kind, random, depth))).collect())
            }
            kind if field.is_list() => Value::Array((0..count).map(|_| random_value(&kind, random, depth)).collect()),
            kind => random_value(&kind, random, depth),
        };
        object.insert(name.to_owned(), value);
    }
    object.into()
}

fn random_value(kind: &Kind, random: &mut Rng, depth: usize) -> Value {
    let choices = match kind {
        _ if random.u8(..15) == 0 => json!([
            null,
            true,
            "",
            "x",
            "1e2",
            "-_8",
            "NaN",
            1.5,
            1e39,
            [],
            {},
            [null],
            "-1",
            -1,
            i32::MIN,
            i32::MAX,
            u32::MAX,
            1_u64 << 31,
            1_u64 << 32,
            i64::MIN,
            i64::MAX,
            u64::MAX,
            "18446744073709551616",
        ]),
        Kind::Message(message) => match message.name() {
            "Duration" => json!(["0s", "-1.5s"]),
            "Int64Value" => json!([0, "5"]),
            "Value" => json!([null, { "a": [1, "b"], "c": {} }]),
            _ => return random_message(message, random, depth + 1),
        },
        Kind::Enum(_) => json!(["ZERO", "ONE", "MINUS", 1, 7]),
        Kind::Bool => json!([true, false]),
        Kind::String => json!(["", "a,", "é\"\n", "long ".repeat(30)]),
        Kind::Bytes => json!(["", "+/8=", "AA"]),
        Kind::Double | Kind::Float => json!([0, 3, -0.1, 1e30]),
        Kind::Uint32 | Kind::Uint64 | Kind::Fixed32 | Kind::Fixed64 => json!([0, 1, "300", u32::MAX]),
        _ => json!([0, 1, -1, "-300", i32::MIN, i32::MAX]),
    };
    random.choice(choices.as_array().unwrap()).unwrap().clone()
}

#[test]
fn what_is_read_is_what_prost_reflect_reads() {
    for_random_messages(|message, layout, json, _| {
        let (text, config) = (json.to_string(), HttpConfig::default());
        let Some(bytes) = library::read_directly(Some(layout), text.as_bytes(), [].into_iter(), &config) else {
            return false;
        };
        let expected = library::read(message, text.as_bytes(), &config).unwrap_or_else(|e| panic!("{text}: {e}"));
        let read = DynamicMessage::decode(message.clone(), bytes.as_slice()).unwrap();
        assert_eq!(library::wire::encode(&read), library::wire::encode(&expected), "{text}");
        true
    });
}

#[test]
fn what_is_written_is_what_prost_reflect_writes_even_for_damaged_bytes() {
    for_random_messages(|message, layout, json, random| {
        let config = HttpConfig { use_proto_names: random.bool(), ..HttpConfig::default() };
        let Ok(read) = library::read(message, json.to_string().as_bytes(), &config) else { return false };
        let mut bytes = library::wire::encode(&read);
        match (random.u8(..6), bytes.len()) {
            (0 | 1, length @ 1..) => bytes[random.usize(..length)] = random.u8(..) >> random.u8(..8),
            (2, _) => bytes.extend(read.encode_to_vec()),
            _ => {}
        }
        let Some(text) = super::write(layout, &bytes, config.use_proto_names) else { return false };
        let expected = library::write(&library::decode_reply(message, bytes.into()).unwrap(), &config).unwrap();
        let parse = |text: &[u8]| serde_json::from_slice::<Value>(text).unwrap();
        assert_eq!((parse(&text), text.len()), (parse(&expected), expected.len()));
        true
    });
}

#[test]
fn a_message_has_the_same_bytes_however_its_json_is_ordered() {
    let (schema, config) = (schema(1), HttpConfig::default());
    let types = schema.method("/S/Do").unwrap().types.as_ref().unwrap();
    let mut random = Rng::with_seed(1);
    let mut object = |members: &mut [String]| {
        random.shuffle(members);
        format!("{{{}}}", members.join(","))
    };
    let mut encodings = HashSet::new();
    for _ in 0..20 {
        let entries = object(&mut ["a", "b", "c", "dd"].map(|key| format!(r#""{key}":1"#)));
        let inner = object(&mut [format!(r#""map_1":{entries}"#), r#""loose":[2,1]"#.to_owned()]);
        let text = object(&mut [format!(r#""one_1801":{entries}"#), format!(r#""one_2001":{inner}"#)]);
        encodings.insert(library::wire::encode(&library::read(&types.input, text.as_bytes(), &config).unwrap()));
        encodings
            .insert(library::read_directly(types.input_layout(), text.as_bytes(), [].into_iter(), &config).unwrap());
    }
    assert_eq!(encodings.len(), 1);
}
