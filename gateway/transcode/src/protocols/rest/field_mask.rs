//! Field masks: one that a query spells, and that of a PATCH.

use std::collections::HashMap;

use prost_reflect::{DynamicMessage, FieldDescriptor, MessageDescriptor, Value};
use serde_json::{Map, Value as Json};

use crate::protocols::json::snake_case;
use crate::schema::field_named;
use crate::schema::layout::Form;

const PATHS: u32 = 1;

/// A `mask` from a query, whose names may have either spelling.
pub(super) fn read(mask: &MessageDescriptor, text: &str) -> Value {
    let name = |name: &str| if name.contains('_') { name.to_owned() } else { snake_case(name) };
    let path = |path| Value::String(Vec::from_iter(split(path, '.').map(name)).join("."));
    let mut mask = DynamicMessage::new(mask.clone());
    mask.set_field_by_number(PATHS, Value::List(split(text, ',').filter(|it| !it.is_empty()).map(path).collect()));
    Value::Message(mask)
}

/// At each `separator` that is not between backticks.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    text.split(move |letter| {
        is_quoted ^= letter == '`';
        letter == separator && !is_quoted
    })
}

/// Makes the field `mask` of a PATCH name what its caller means: with none given, the fields that `body` names.
/// `body` has been read as a `resource` already.
pub(super) fn complete(
    request: &mut DynamicMessage,
    mask: &FieldDescriptor,
    resource: &MessageDescriptor,
    body: &[u8],
) {
    let (members, mut paths) = (serde_json::from_slice(body).unwrap_or_default(), Vec::new());
    if request.has_field(mask) {
        let given = request.get_field(mask);
        let given = given.as_message().and_then(|it| it.get_field_by_number(PATHS));
        let given = given.iter().filter_map(|it| it.as_list()).flatten().filter_map(Value::as_str);
        let mut respelling = Respelling::default();
        paths.extend(given.map(|path| respelling.of(path, resource, &members)));
    } else {
        add_paths(Some(resource), &members, "", &mut paths);
        paths.sort_unstable();
    }
    if !paths.is_empty()
        && let Value::Message(mask) = request.get_field_mut(mask)
    {
        mask.set_field_by_number(PATHS, Value::List(paths.into_iter().map(Value::String).collect()));
    }
}

/// Undoes the conversion to snake case where that has made a name of nothing, as of `addressLine1` for the field
/// `address_line_1`, or of a map's key `myKey`.
#[derive(Default)]
struct Respelling<'a> {
    /// For each object of the body that a path has led to, by its address, its keys by their snake case.
    keys: HashMap<usize, HashMap<String, &'a str>>,
}

impl<'a> Respelling<'a> {
    fn of(&mut self, path: &str, resource: &MessageDescriptor, body: &'a Map<String, Json>) -> String {
        let (mut message, mut members, mut names) = (Some(resource.clone()), Some(body), Vec::new());
        for name in split(path, '.') {
            let (field, (meant, json)) = match message {
                Some(entry) if entry.is_map_entry() => (Some(entry.map_entry_value_field()), self.key(name, members)),
                Some(message) if Form::of(&message) == Form::Fields => {
                    let is_meant = |field: &FieldDescriptor| snake_case(field.json_name()) == name;
                    let field = message.get_field_by_name(name).or_else(|| message.fields().find(is_meant));
                    let json = field.as_ref().zip(members).and_then(|(field, members)| {
                        members.get(field.json_name()).or_else(|| members.get(field.name()))
                    });
                    (field.clone(), (field.as_ref().map_or(name, FieldDescriptor::name).to_owned(), json))
                }
                _ => (None, self.key(name, members)),
            };
            message = field.and_then(|field| field.kind().as_message().cloned());
            members = json.and_then(Json::as_object);
            names.push(meant);
        }
        names.join(".")
    }

    /// A key of a map or a `Struct` as the body has it, with its value.
    fn key(&mut self, name: &str, members: Option<&'a Map<String, Json>>) -> (String, Option<&'a Json>) {
        let Some(members) = members else { return (name.to_owned(), None) };
        let by_snake_case = || members.keys().map(|key| (snake_case(key), key.as_str())).collect();
        let keys = self.keys.entry(std::ptr::from_ref(members).addr()).or_insert_with(by_snake_case);
        let bare = name.trim_matches('`');
        let key = keys.get(bare).copied().filter(|_| !members.contains_key(bare)).unwrap_or(bare);
        (name.replacen(bare, key, 1), members.get(key))
    }
}

/// With no `message`, the members are the keys of a `Struct`.
fn add_paths(message: Option<&MessageDescriptor>, members: &Map<String, Json>, prefix: &str, paths: &mut Vec<String>) {
    for (name, json) in members {
        // An unknown field has been ignored, so it changes nothing.
        let Ok(field) = message.map(|message| field_named(message, name)).transpose() else { continue };
        let path = format!("{prefix}{}", field.as_ref().map_or_else(|| quoted(name), |field| field.name().to_owned()));
        let Some(inner) = json.as_object().filter(|inner| !inner.is_empty()) else {
            paths.push(path);
            continue;
        };
        let kind = field.as_ref().map(FieldDescriptor::kind);
        match kind.as_ref().and_then(|kind| kind.as_message()) {
            Some(message) if message.is_map_entry() || Form::of(message) == Form::Any => paths.push(path),
            message => add_paths(message.filter(|it| Form::of(it) == Form::Fields), inner, &format!("{path}."), paths),
        }
    }
}

/// A key as AIP-161 has it in a mask, so that a dot or a star in it names nothing else.
fn quoted(key: &str) -> String {
    let is_plain = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_plain { key.to_owned() } else { format!("`{}`", key.replace('`', "``")) }
}

#[test]
fn a_key_that_is_no_plain_name_is_quoted() {
    let mut paths = Vec::new();
    add_paths(None, &serde_json::from_str(r#"{"*": 1, "a": {"b": 1}, "a.b": 1}"#).unwrap(), "st.", &mut paths);
    assert_eq!(paths, ["st.`*`", "st.a.b", "st.`a.b`"]);
}

#[test]
fn a_given_mask_names_the_fields_and_keys_that_its_caller_means() {
    let schema = crate::schema::tests::compile(&[(
        "api.proto",
        "syntax = 'proto3'; import 'google/protobuf/field_mask.proto'; import 'google/protobuf/struct.proto';
         service S { rpc Do(Update) returns (R); }
         message Update { R r = 1; google.protobuf.FieldMask mask = 2; }
         message R {
           string address_line_1 = 1; string displayName = 2; string page_size = 3;
           string old = 4 [json_name = 'newName'];
           map<string, R> by_key = 5; google.protobuf.Struct extra = 6;
         }",
    )]);
    let input = schema.unwrap().method("/S/Do").unwrap().input().unwrap().clone();
    let [resource, mask_type] = [1, 2].map(|it| input.get_field(it).unwrap().kind().as_message().unwrap().clone());
    let body = br#"{"byKey": {"myKey": {}, "aB": {}, "a_b": {}}, "extra": {"Outer": {"innerKey": 1}}}"#;
    for (given, meant) in [
        ("addressLine1,address_line_1", "address_line_1,address_line_1"),
        ("displayName,pageSize,page_size,newName", "displayName,page_size,page_size,old"),
        ("byKey.myKey.addressLine1,byKey.aB,byKey.notSent", "by_key.myKey.address_line_1,by_key.a_b,by_key.not_sent"),
        ("extra.Outer.innerKey,byKey.`a,b.c`", "extra.Outer.innerKey,by_key.`a,b.c`"),
        ("byKey.`myKey`,byKey.`notSent`", "by_key.`myKey`,by_key.`not_sent`"),
        ("*,r.pageSize,", "*,r.page_size"),
        ("", ""),
    ] {
        let (mut request, mask) = (DynamicMessage::new(input.clone()), input.get_field(2).unwrap());
        request.set_field(&mask, read(&mask_type, given));
        complete(&mut request, &mask, &resource, body);
        let mask: prost_types::FieldMask = request.get_field(&mask).as_message().unwrap().transcode_to().unwrap();
        assert_eq!(mask.paths, Vec::from_iter(split(meant, ',').filter(|it| !it.is_empty())), "{given}");
    }
}
