//! Path variables and query parameters.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, Value};
use tidegate_rpc::Reason;
use tonic::Status;

use super::{Target, field_mask};
use crate::protocols::json::{self, MAX_DEPTH, numbers};
use crate::schema::layout::Form;
use crate::schema::{BodyRule, field_path};

/// A value for the field at the end of a path of fields.
#[derive(Clone)]
pub(super) struct Parameter {
    name: String,
    fields: Vec<FieldDescriptor>,
    /// For a map, the entry that gets the value.
    key: Option<MapKey>,
    value: Value,
}

/// Each name and value of a query. Values stay bytes, so that bad UTF-8 is never patched over.
pub(in crate::protocols) fn query_pairs(query: &str) -> impl Iterator<Item = (String, Vec<u8>)> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect::<Vec<_>>();
    query.split('&').filter(|pair| !pair.is_empty()).map(move |pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        (String::from_utf8_lossy(&decode(name)).into_owned(), decode(value))
    })
}

/// Whether it is the parameter that Google's clients add to each call. They read an enum's name as well as its number.
pub(in crate::protocols) fn asks_for_google_json(name: &str, value: &[u8]) -> bool {
    name == "$alt" && matches!(value, b"json" | b"json;enum-encoding=int")
}

/// Whether one piece of text can give a field its value, or one of its values.
pub(in crate::protocols) fn is_parameter(field: &FieldDescriptor) -> bool {
    field
        .kind()
        .as_message()
        .is_none_or(|message| !matches!(Form::of(message), Form::Fields | Form::Any | Form::Collection))
}

pub(super) fn read(target: &Target, uri: &http::Uri) -> Result<Vec<Parameter>, Status> {
    let (input, config) = (&target.types()?.input, &*target.config);
    let mut parameters = Vec::new();
    for (name, text) in target.binding().map(|binding| binding.template.capture(uri.path())).unwrap_or_default() {
        let parameter = field_path(input, name).and_then(|fields| Parameter::new(name, fields, None, text));
        parameters.push(parameter.map_err(|cause| invalid("path variable", name, &cause))?);
    }
    let Some(query) = uri.query() else { return Ok(parameters) };

    let mut given = Given::default();
    for parameter in &parameters {
        given.add(parameter);
    }
    for (name, text) in query_pairs(query) {
        if asks_for_google_json(&name, &text) {
            continue;
        }
        let refuse = |cause: &str| invalid("query parameter", &name, cause);
        // `labels[colour]` is an entry of a map, and many libraries write a list as `tags[]`.
        let bracketed = name.strip_suffix(']').and_then(|name| name.split_once('['));
        let fields = match field_path(input, bracketed.map_or(&name, |(path, _)| path)) {
            Ok(fields) => fields,
            Err(_) if config.ignore_unknown_fields => continue,
            Err(_) if name == "$alt" => return Err(refuse("only json is served; for protobuf, use gRPC or Connect")),
            Err(cause) => return Err(refuse(&cause)),
        };
        match target.body_rule() {
            BodyRule::None => {}
            BodyRule::Field(body) if fields.first() != Some(body) => {}
            _ => return Err(refuse("that field belongs in the body")),
        }
        let parameter = Parameter::new(&name, fields, bracketed.map(|(_, key)| key), text);
        let parameter = parameter.map_err(|cause| refuse(&cause))?;
        if !given.add(&parameter) {
            return Err(refuse("the field takes one value, and the path or the query has given it already"));
        }
        parameters.push(parameter);
    }
    Ok(parameters)
}

/// The fields that parameters have given, each as the numbers along its path.
#[derive(Default)]
struct Given {
    whole: HashSet<Vec<u32>>,
    entries: HashSet<(Vec<u32>, MapKey)>,
    /// The messages around those.
    in_part: HashSet<Vec<u32>>,
}

impl Given {
    /// Tells whether the field's value replaces nothing that was given, as `time.seconds` would after `time`.
    fn add(&mut self, Parameter { fields, key, .. }: &Parameter) -> bool {
        let path: Vec<_> = fields.iter().map(FieldDescriptor::number).collect();
        let parents = || (1..path.len()).map(|length| &path[..length]);
        let overlaps = self.in_part.contains(&path) || parents().any(|parent| self.whole.contains(parent));
        self.in_part.extend(parents().map(<[u32]>::to_vec));
        let is_new = match key {
            Some(key) => self.entries.insert((path, key.clone())),
            None => self.whole.insert(path),
        };
        !overlaps && (is_new || fields.last().is_some_and(FieldDescriptor::is_list))
    }
}

fn invalid(place: &str, name: &str, cause: &str) -> Status {
    Reason::ParameterInvalid.error(format!("the {place} {name:?} is invalid: {cause}"))
}

impl Parameter {
    fn new(name: &str, fields: Vec<FieldDescriptor>, in_brackets: Option<&str>, text: Vec<u8>) -> Result<Self, String> {
        let (last, parents) = fields.split_last().ok_or("it has no name")?;
        if fields.len() > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        let (key, field) = match (last.kind(), in_brackets) {
            (Kind::Message(entry), Some(key)) if last.is_map() => {
                let key = parse(&entry.map_entry_key_field().kind(), key.to_owned())?;
                (key.into_map_key(), entry.map_entry_value_field())
            }
            _ if last.is_map() => return Err(format!("it is a map; give each entry as {name}[KEY]=VALUE")),
            (_, None) => (None, last.clone()),
            (_, Some("")) if last.is_list() => (None, last.clone()),
            (_, Some(_)) => return Err(format!("{} is not a map", last.name())),
        };
        let is_many = |field: &FieldDescriptor| field.is_list() || field.is_map();
        if parents.iter().any(is_many) || (is_many(last) && !is_parameter(&field)) {
            return Err("maps and lists of messages go only in a body".to_owned());
        }
        if !is_parameter(&field) {
            return Err(format!("it is a message; name one of its fields, as in {name}.FIELD"));
        }
        let text = String::from_utf8(text).map_err(|_| "it is not UTF-8")?;
        Ok(Self { name: name.to_owned(), key, value: parse(&field.kind(), text)?, fields })
    }

    pub(super) fn top_field_number(&self) -> u32 {
        self.fields[0].number()
    }

    pub(super) fn apply(&self, message: &mut DynamicMessage) -> Result<(), Status> {
        let value = match self.key.clone() {
            Some(key) => Value::Map([(key, self.value.clone())].into()),
            None => self.value.clone(),
        };
        set(message, &self.fields, value).map_err(|cause| invalid("parameter", &self.name, &cause))
    }
}

fn parse(kind: &Kind, text: String) -> Result<Value, String> {
    // An unescaped + in a query has become a space.
    if let Some(number) = numbers::parse(kind, &text.replace(' ', "+")) {
        return number;
    }
    match kind {
        Kind::Bool => match text.as_str() {
            "true" | "True" | "TRUE" | "1" => Ok(Value::Bool(true)),
            "false" | "False" | "FALSE" | "0" => Ok(Value::Bool(false)),
            _ => Err(format!("{text:?} is neither true nor false")),
        },
        Kind::Bytes => json::base64(text.replace(' ', "+").as_bytes()).map(|bytes| Value::Bytes(bytes.into())),
        Kind::Enum(values) => match values.get_value_by_name(&text) {
            Some(value) => Ok(Value::EnumNumber(value.number())),
            None => numbers::enum_number(values, &text).map(Value::EnumNumber),
        },
        Kind::Message(message) if Form::of(message) == Form::FieldMask => Ok(field_mask::read(message, &text)),
        Kind::Message(message) => match message.get_field(1).filter(|_| numbers::is_wrapper(message)) {
            Some(field) => {
                let mut wrapper = DynamicMessage::new(message.clone());
                set(&mut wrapper, std::slice::from_ref(&field), parse(&field.kind(), text)?)?;
                Ok(Value::Message(wrapper))
            }
            None => {
                let text = match Form::of(message) {
                    Form::Timestamp => match text.split_at_checked("0000-00-00T".len()) {
                        Some((date, time)) => date.replace(' ', "T") + &time.replace(' ', "+"),
                        None => text,
                    },
                    _ => text,
                };
                json::read_string(message, &text).map(Value::Message)
            }
        },
        _ => Ok(Value::String(text)),
    }
}

fn set(message: &mut DynamicMessage, fields: &[FieldDescriptor], value: Value) -> Result<(), String> {
    let Some((field, deeper)) = fields.split_first() else { return Ok(()) };
    if let Some(oneof) = field.containing_oneof()
        && let Some(rival) = oneof.fields().find(|other| other != field && message.has_field(other))
    {
        return Err(format!("{} is set too, and {} takes only one", rival.json_name(), oneof.name()));
    }
    match (message.get_field_mut(field), value) {
        (Value::Message(child), value) if !deeper.is_empty() => return set(child, deeper, value),
        (Value::List(items), value) => items.push(value),
        (Value::Map(entries), Value::Map(entry)) => entries.extend(entry),
        (place, value) => *place = value,
    }
    Ok(())
}
