//! Holds the short cut to the general way, and both to the values that were sent.

use std::collections::HashSet;

use fastrand::Rng;
use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};
use tidegate_proto::calls::v1::{DurableCall, GetCallResponse};

use super::{decode_reply, direct, read, read_directly, reply_as_value, wire, write};
use crate::protocols::HttpConfig;
use crate::schema::layout::Layout;
use crate::schema::{HiddenTypes, Schema};

const SCALARS: &str =
    "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64 bool string bytes E M";
const SPECIALS: &str = "Duration Int64Value Value Timestamp DoubleValue FloatValue FieldMask Struct NullValue Any";
const CASES: usize = 1500;

/// A schema whose one message has each type in each arity, for half of the types.
fn schema(half: usize) -> Schema {
    let specials = SPECIALS.split(' ').map(|name| format!("google.protobuf.{name}"));
    let types = SCALARS.split(' ').map(str::to_owned).chain(specials).skip(half).step_by(2).chain(["M".to_owned()]);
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
    compile(
        "proto3",
        &format!(
            "enum E {{ ZERO = 0; ONE = 1; MINUS = -1; }} message M {{ {fields} repeated int32 loose = 9000 [packed = false]; }}"
        ),
    )
}

/// A schema whose method `/S/Do` takes and gives the `M` of `definitions`.
pub(super) fn compile(syntax: &str, definitions: &str) -> Schema {
    let files = ["any", "descriptor", "duration", "field_mask", "struct", "timestamp", "wrappers"];
    let imports = files.map(|file| format!("import 'google/protobuf/{file}.proto';")).concat();
    let text = format!("syntax = '{syntax}'; {imports} {definitions} service S {{ rpc Do(M) returns (M); }}");
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("all.proto"), text).unwrap();
    Schema::from_protos(&[directory.path().to_owned()], &[]).unwrap()
}

/// The bytes of a request, after checking that the short cut makes the same message of it or leaves it alone.
pub(super) fn encoded(schema: &Schema, text: &str) -> Result<Vec<u8>, String> {
    let (types, config) = (schema.method("/S/Do").unwrap().types.as_ref().unwrap(), HttpConfig::default());
    let general = read(&types.input, text.as_bytes(), &config, HiddenTypes::NONE).map(|message| wire::encode(&message));
    if let Some(bytes) = read_directly(types.input_layout(), text.as_bytes(), [].into_iter(), &config) {
        let message = DynamicMessage::decode(types.input.clone(), bytes.as_slice()).unwrap();
        assert_eq!(general.as_ref().ok(), Some(&wire::encode(&message)), "{text}");
    }
    general.map_err(|error| error.message().to_owned())
}

/// The JSON of a reply, after checking that the short cut writes the same or leaves it alone.
pub(super) fn written(schema: &Schema, bytes: &[u8]) -> Result<String, String> {
    let types = schema.method("/S/Do").unwrap().types.as_ref().unwrap();
    let general = write(&decode_reply(&types.output, bytes.to_vec().into()).unwrap(), &HttpConfig::default());
    if let Some(text) = direct::write(types.output_layout().unwrap(), bytes, false) {
        assert_eq!(general.as_ref().ok(), Some(&text));
    }
    general.map(|text| String::from_utf8(text).unwrap()).map_err(|error| error.message().to_owned())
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
            -0.0,
            "-0",
            1.0,
            1e-60,
            "1e-999",
            "Infinity",
            "inf",
            "+1",
        ]),
        Kind::Message(message) => match message.name() {
            "Duration" => json!(["0s", "-1.5s"]),
            "Int64Value" => json!([0, "5"]),
            "Value" => json!([null, -0.0, { "a": [1, "b"], "c": {} }]),
            "Struct" => json!([{}, { "": null, "a": 0.1 }]),
            "Timestamp" => json!(["1970-01-01T00:00:00Z", "1969-12-31T23:59:59.5-01:30"]),
            "DoubleValue" | "FloatValue" => json!([0, -0.0, 0.1, "NaN", "-Infinity"]),
            "FieldMask" => json!(["", "aB.c,d"]),
            "Any" => {
                json!([{}, { "@type": "/M", "loose": [1] }, { "@type": "/google.protobuf.FloatValue", "value": -0.0 }])
            }
            _ => return random_message(message, random, depth + 1),
        },
        Kind::Enum(values) if values.name() == "NullValue" => json!([null]),
        Kind::Enum(_) => json!(["ZERO", "ONE", "MINUS", 1, 7]),
        Kind::Bool => json!([true, false]),
        Kind::String => json!(["", "a,", "é\"\n", "long ".repeat(30)]),
        Kind::Bytes => json!(["", "+/8=", "AA"]),
        Kind::Double | Kind::Float => json!([0, -0.0, 3, -0.1, 1e30]),
        Kind::Uint32 | Kind::Uint64 | Kind::Fixed32 | Kind::Fixed64 => json!([0, 1, "300", u32::MAX]),
        _ => json!([0, 1, -1, "-300", i32::MIN, i32::MAX]),
    };
    random.choice(choices.as_array().unwrap()).unwrap().clone()
}

#[test]
fn the_short_cut_reads_what_the_general_way_reads() {
    for_random_messages(|message, layout, json, _| {
        let (text, config) = (json.to_string(), HttpConfig::default());
        let Some(bytes) = read_directly(Some(layout), text.as_bytes(), [].into_iter(), &config) else {
            return false;
        };
        let expected =
            read(message, text.as_bytes(), &config, HiddenTypes::NONE).unwrap_or_else(|e| panic!("{text}: {e}"));
        let found = DynamicMessage::decode(message.clone(), bytes.as_slice()).unwrap();
        assert_eq!(wire::encode(&found), wire::encode(&expected), "{text}");
        true
    });
}

#[test]
fn the_short_cut_writes_what_the_general_way_writes_even_for_damaged_bytes() {
    for_random_messages(|message, layout, json, random| {
        let config = HttpConfig { use_proto_names: random.bool(), ..HttpConfig::default() };
        let Ok(sent) = read(message, json.to_string().as_bytes(), &config, HiddenTypes::NONE) else { return false };
        let mut bytes = wire::encode(&sent);
        match (random.u8(..6), bytes.len()) {
            (0 | 1, length @ 1..) => bytes[random.usize(..length)] = random.u8(..) >> random.u8(..8),
            (2, _) => bytes.extend(sent.encode_to_vec()),
            _ => {}
        }
        let Some(text) = direct::write(layout, &bytes, config.use_proto_names) else { return false };
        let expected = write(&decode_reply(message, bytes.into()).unwrap(), &config).unwrap();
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
        let text = object(&mut [format!(r#""one_1801":{entries}"#), format!(r#""one_2601":{inner}"#)]);
        encodings.insert(wire::encode(&read(&types.input, text.as_bytes(), &config, HiddenTypes::NONE).unwrap()));
        encodings.insert(read_directly(types.input_layout(), text.as_bytes(), [].into_iter(), &config).unwrap());
    }
    assert_eq!(encodings.len(), 1);
}

#[test]
fn a_message_survives_its_json_and_means_the_same_to_prost_reflect() {
    for_random_messages(|message, _, json, random| {
        let config = HttpConfig { emit_default_values: random.bool(), ..HttpConfig::default() };
        let Ok(sent) = read(message, json.to_string().as_bytes(), &config, HiddenTypes::NONE) else { return false };
        let bytes = wire::encode(&sent);
        let text = write(&decode_reply(message, bytes.clone().into()).unwrap(), &config).unwrap();
        assert_eq!(wire::encode(&read(message, &text, &config, HiddenTypes::NONE).unwrap()), bytes, "{json}");
        // prost-reflect mistakes these, and takes `null` for a list of `Value`s as an item.
        if !["-0", "null", "NaN"].iter().any(|odd| json.to_string().contains(odd))
            && let Ok(theirs) = DynamicMessage::deserialize(message.clone(), json)
        {
            let decode = |bytes: &[u8]| DynamicMessage::decode(message.clone(), bytes).unwrap();
            assert_eq!(decode(&bytes), decode(&theirs.encode_to_vec()), "{json}");
        }
        true
    });
}

/// A number in each place that can hold one, as the type `T` and its wrapper `W`.
const PLACES: &str = "message M { T one = 1; repeated T list = 2; map<string, T> map = 3; oneof choice { T left = 4; }
    google.protobuf.W wrapped = 5; google.protobuf.Any any = 6; M child = 7; }";

fn in_every_place(wrapper: &str, number: &str) -> [String; 8] {
    [
        r#"{"one":N}"#,
        r#"{"list":[N,N]}"#,
        r#"{"map":{"-1":N}}"#,
        r#"{"left":N}"#,
        r#"{"wrapped":N}"#,
        r#"{"any":{"@type":"/M","one":N}}"#,
        r#"{"any":{"@type":"/google.protobuf.W","value":N}}"#,
        r#"{"child":{"one":N}}"#,
    ]
    .map(|place| place.replace('W', wrapper).replace('N', number))
}

#[test]
fn a_number_comes_back_exactly_from_every_place_in_every_spelling_or_is_refused() {
    let mut random = Rng::with_seed(1);
    for (name, wrapper) in
        [("int64", "Int64Value"), ("uint64", "UInt64Value"), ("double", "DoubleValue"), ("float", "FloatValue")]
    {
        let schema = compile("proto3", &PLACES.replace('T', name).replace('W', wrapper));
        // Each has the spellings that are sent, and the one that comes back.
        let mut cases: Vec<(Vec<String>, Option<String>)> = Vec::new();
        let fixed =
            |sent: &[&str], back: Option<&str>| (sent.iter().map(|&one| one.into()).collect(), back.map(Into::into));
        if name.contains("int") {
            for _ in 0..25 {
                let n = if name == "int64" { i128::from(random.i64(..)) } else { random.u64(..).into() };
                let sent = [format!("{n}"), format!("{n}.0"), format!("{n:e}"), format!("\"{n}00e-2\"")];
                cases.push((sent.into(), Some(format!("\"{n}\""))));
                cases
                    .push((vec![format!("{n}.5"), format!("{n}1e-1"), format!("{n}.0000000000000000000000001")], None));
            }
            cases.push(fixed(&["18446744073709551616", "-9223372036854775809", "1.00000000000000001", "1e-999"], None));
        } else {
            for _ in 0..25 {
                let (double, float) = (f64::from_bits(random.u64(..)), f32::from_bits(random.u32(..)));
                let (long, short) = match name {
                    "double" => (format!("{double:.40e}"), serde_json::to_string(&double).unwrap()),
                    _ => (format!("{float:.40e}"), serde_json::to_string(&float).unwrap()),
                };
                if short != "null" {
                    cases.push((vec![format!("\"{long}\""), long, short.clone()], Some(short)));
                }
            }
            cases.push(fixed(&["-0.0", "-0", "\"-0\"", "-0e5"], Some("-0.0")));
            cases.extend([r#""NaN""#, r#""Infinity""#, r#""-Infinity""#].map(|word| fixed(&[word], Some(word))));
            cases.push(fixed(&["1e-999", "1e999", "\"1e999\"", "\"inf\"", "\"-NaN\"", "\"\""], None));
        }
        if name == "float" {
            // By way of a double, this would be a tie, and round down to 1.
            cases.push(fixed(&["1.00000005960464477539062501"], Some("1.0000001")));
            cases.push(fixed(&["1e39", "1e-60"], None));
        }
        for (spellings, back) in cases {
            for spelling in spellings {
                for (place, text) in in_every_place(wrapper, &spelling).iter().enumerate() {
                    let found = encoded(&schema, text).ok().map(|bytes| written(&schema, &bytes).unwrap());
                    assert_eq!(found, back.as_ref().map(|back| in_every_place(wrapper, back)[place].clone()), "{text}");
                }
            }
        }
    }
}

#[test]
fn a_key_of_a_map_is_given_once_in_any_spelling() {
    let schema = compile("proto3", "message M { map<sint64, bool> ids = 1; map<bool, string> flags = 2; }");
    let text = r#"{"ids":{"-9007199254740993":true,"0":false},"flags":{"false":"","true":"a"}}"#;
    assert_eq!(written(&schema, &encoded(&schema, text).unwrap()).unwrap(), text);
    for other in ["1", "01", "+1", "1.0", "1e0"] {
        let error = encoded(&schema, &format!(r#"{{"ids":{{"1":true,"{other}":false}}}}"#)).unwrap_err();
        assert!(error.contains("twice"), "{error}");
    }
}

#[test]
fn proto2_keeps_its_groups_and_extensions_and_its_enums_are_closed() {
    let schema = compile(
        "proto2",
        "enum E { ONE = 1; } extend M { repeated sint32 more = 100 [packed = true]; }
         message M { optional E e = 1; repeated group Part = 2 { optional int32 n = 1 [default = 5]; } extensions 100; }",
    );
    let text = r#"{"e":"ONE","part":[{"n":0},{}],"[more]":[-1]}"#;
    assert_eq!(written(&schema, &encoded(&schema, text).unwrap()).unwrap(), text);
    assert!(encoded(&schema, r#"{"e":1}"#).is_ok());
    assert!(encoded(&schema, r#"{"e":2}"#).unwrap_err().contains("has no value"));
}

#[test]
fn null_is_no_list_even_of_values() {
    let schema = compile("proto3", "message M { repeated google.protobuf.Value list = 1; }");
    assert_eq!(encoded(&schema, r#"{"list":null}"#), Ok(Vec::new()));
    assert_eq!(written(&schema, &encoded(&schema, r#"{"list":[null]}"#).unwrap()).unwrap(), r#"{"list":[null]}"#);
}

#[test]
fn what_is_taken_at_any_depth_can_be_decoded() {
    let schema = compile("proto3", "message M { M a = 1; google.protobuf.Value value = 2; }");
    let nested = |depth| format!("{}{{}}{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
    let (mut requests, mut replies) = (0, 0);
    for depth in 28..38 {
        if let Ok(bytes) = encoded(&schema, &format!(r#"{{"value":{}}}"#, nested(depth))) {
            written(&schema, &bytes).unwrap();
            requests += 1;
        }
        let reply = encoded(&schema, &nested(depth)).unwrap().into();
        if let Ok(Some(value)) = reply_as_value(schema.method("/S/Do").unwrap(), reply, &HttpConfig::default()) {
            let call = DurableCall { response: Some(value), ..DurableCall::default() };
            GetCallResponse::decode(GetCallResponse { call: Some(call) }.encode_to_vec().as_slice()).unwrap();
            replies += 1;
        }
    }
    assert_eq!((requests, replies), (5, 4));
}

#[test]
fn the_short_cut_takes_a_message_of_any_width() {
    let fields: String = (1..300).map(|n| format!("int32 f{n} = {n};")).collect();
    let schema = compile("proto3", &format!("message M {{ {fields} oneof o {{ bool a = 300; bool b = 301; }} }}"));
    let layout = schema.method("/S/Do").unwrap().types.as_ref().unwrap().input_layout().unwrap();
    let direct = |text: &str| direct::read(layout, text.as_bytes(), [].into_iter());
    let bytes = direct(r#"{"b":true,"f299":1,"f1":2}"#).unwrap();
    assert_eq!(direct::write(layout, &bytes, false).unwrap(), br#"{"f1":2,"f299":1,"b":true}"#);
    assert_eq!((direct(r#"{"f200":1,"f200":1}"#), direct(r#"{"a":true,"b":true}"#)), (None, None));
}

#[test]
fn a_field_of_a_reply_whose_wire_type_has_changed_is_skipped() {
    let before =
        compile("proto3", "message M { string a = 1; M inner = 2; int32 kept = 3; map<string, string> m = 4; }");
    let after = compile("proto3", "message M { int32 a = 1; M inner = 2; int32 kept = 3; map<string, bool> m = 4; }");
    let reply = encoded(&before, r#"{"a":"x","inner":{"a":"y","kept":1},"kept":2,"m":{"k":"v"}}"#).unwrap();
    assert_eq!(written(&after, &reply).unwrap(), r#"{"inner":{"kept":1},"kept":2,"m":{"k":false}}"#);
    let output = &after.method("/S/Do").unwrap().types.as_ref().unwrap().output;
    assert!(decode_reply(output, reply[..reply.len() - 1].to_vec().into()).is_err());
}

#[test]
fn a_redacted_field_is_hidden_at_any_depth() {
    let schema = compile(
        "proto2",
        "message M { optional string pin = 1 [debug_redact = true]; repeated M more = 2; map<string, M> by = 3;
                     optional google.protobuf.Any any = 4; extensions 5; }
         extend M { repeated int32 digits = 5 [debug_redact = true]; }",
    );
    let text = |pin: &str, digits: &str| {
        format!(
            r#"{{"more":[{{"pin":{pin}}}],"by":{{"k":{{"pin":{pin}}}}},"any":{{"@type":"x/M","pin":{pin}}},"[digits]":{digits}}}"#
        )
    };
    let (input, bytes) = (schema.method("/S/Do").unwrap().input().unwrap(), encoded(&schema, &text("\"1\"", "[1]")));
    let expected = super::template::as_written(&text("\"[hidden]\"", "\"[hidden]\"")).unwrap();
    assert_eq!(super::redacted::value(input, bytes.unwrap().into(), &[]).map(|it| it.value), Ok(expected));
}

#[test]
fn a_field_is_hidden_by_an_option_whose_value_is_redacted() {
    let schema = compile(
        "proto2",
        "enum Privacy { PUBLIC = 0; SECRET = 1 [debug_redact = true]; }
         message Policy { repeated Privacy levels = 1 [packed = true]; optional Policy inner = 2; optional int32 n = 3; }
         extend google.protobuf.FieldOptions { optional Privacy privacy = 5000; }
         message M {
           extend google.protobuf.FieldOptions { optional Policy policy = 5001; }
           optional string a = 1 [(privacy) = SECRET];
           optional string b = 2 [(privacy) = PUBLIC];
           optional string c = 3 [(M.policy) = { inner { levels: [PUBLIC, SECRET] } }];
           optional string d = 4 [(M.policy) = { levels: [PUBLIC], n: 1 }];
         }",
    );
    let bytes = encoded(&schema, r#"{"a":"1","b":"2","c":"3","d":"4"}"#).unwrap();
    let expected = super::template::as_written(r#"{"a":"[hidden]","b":"2","c":"[hidden]","d":"4"}"#).unwrap();
    assert_eq!(
        super::redacted::value(schema.method("/S/Do").unwrap().input().unwrap(), bytes.into(), &[]).map(|it| it.value),
        Ok(expected)
    );
}
