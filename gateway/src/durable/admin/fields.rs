//! A filter's conditions on the fields of requests.

use std::collections::HashMap;
use std::sync::Arc;

use gateway_proxy::routing::Snapshot;
use gateway_transcode::schema::{Method, ScalarPath};
use prost_reflect::{DynamicMessage, MessageDescriptor, Value};
use tidegate_proto::calls::v1::CallFilter;
use tidegate_proto::internal::calls::v1::FoundCall;
use tidegate_rpc::Refusal;
use tidegate_rpc::call_filter::MethodGlob;

use super::names::{check_length, mistake};

const MAX_CONDITIONS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Wanted,
    Unwanted,
    Unreadable,
}

pub(super) struct Fields {
    snapshot: Arc<Snapshot>,
    /// Each path, and the value as it was typed.
    conditions: Vec<(String, String)>,
}

/// The conditions for one type of request, with each value as [`ScalarPath`] gives it.
struct Typed {
    input: MessageDescriptor,
    conditions: Vec<(ScalarPath, String)>,
}

impl Fields {
    /// `None` if it has no such condition. Those that no method that it is about could meet are a mistake.
    pub(super) fn of(filter: &CallFilter, snapshot: Arc<Snapshot>) -> Result<Option<Self>, Refusal> {
        if filter.fields.len() > MAX_CONDITIONS {
            return Err(mistake(format!("a filter may name {MAX_CONDITIONS} fields, not {}", filter.fields.len())));
        }
        let split = |condition: &String| {
            check_length("a field's condition", condition)?;
            let (path, value) =
                condition.split_once('=').filter(|(path, _)| !path.trim().is_empty()).ok_or_else(|| {
                    mistake(format!("{condition:?} is no condition on a field; write one such as customer.id=c-7"))
                })?;
            Ok((path.trim().to_owned(), value.to_owned()))
        };
        let fields = Self { conditions: filter.fields.iter().map(split).collect::<Result<_, Refusal>>()?, snapshot };
        if fields.conditions.is_empty() {
            return Ok(None);
        }
        let glob = MethodGlob::new(&filter.method);
        let backends =
            fields.snapshot.backends().filter(|(it, _)| filter.backend.is_empty() || it.name() == filter.backend);
        let methods = backends.filter_map(|(_, it)| it.schema.as_ref()).flat_map(|schema| schema.methods());
        let inputs = methods.filter(|method| glob.matches(&method.path)).filter_map(Method::input);
        // The request with the likeliest field has the fault that says most.
        let best = inputs.map(|input| {
            let is_notice = input.full_name().starts_with("tidegate.");
            (fields.typed(input.clone()).err(), (is_notice, distance(input, &fields.conditions)))
        });
        match best.min_by_key(|(fault, distance)| (fault.is_some(), *distance)) {
            Some((None, _)) => Ok(Some(fields)),
            Some((Some(fault), _)) => Err(mistake(format!("no method's request can meet the filter: {fault}"))),
            None => {
                Err(mistake("a filter on fields needs a schema, and none has a method that it is about".to_owned()))
            }
        }
    }

    /// `methods` has, for each call, that of its revision.
    pub(super) fn judge(&self, calls: &[FoundCall], methods: &[Option<Arc<Method>>]) -> Vec<Verdict> {
        let mut types = HashMap::new();
        let judge = |(call, method): (&FoundCall, &Option<Arc<Method>>)| {
            let info = call.info.as_ref().filter(|_| !call.is_damaged)?;
            let input = || match call.revision {
                0 => self.input(&info.backend, &info.method),
                _ => method.as_ref()?.input().cloned(),
            };
            let key = (info.backend.clone(), info.method.clone(), call.revision);
            let typed = types.entry(key).or_insert_with(|| input().map(|input| self.typed(input).ok())).as_ref()?;
            let Some(Typed { input, conditions }) = typed else { return Some(false) };
            let request = DynamicMessage::decode(input.clone(), call.body.clone()).ok()?;
            Some(conditions.iter().all(|(path, value)| path.text_or_default(&request) == *value))
        };
        let verdict = |is_wanted| match is_wanted {
            Some(true) => Verdict::Wanted,
            Some(false) => Verdict::Unwanted,
            None => Verdict::Unreadable,
        };
        calls.iter().zip(methods).map(judge).map(verdict).collect()
    }

    /// By the schema of the call's own back end, or else of any.
    fn input(&self, backend: &str, path: &str) -> Option<MessageDescriptor> {
        let others = self.snapshot.backends().map(|(_, discovered)| discovered);
        let mut schemas = self.snapshot.discovered(backend).into_iter().chain(others);
        schemas.find_map(|discovered| discovered.schema.as_ref()?.method(path)?.input()).cloned()
    }

    fn typed(&self, input: MessageDescriptor) -> Result<Typed, String> {
        let condition = |(path, typed): &(String, String)| {
            let path = ScalarPath::new(&input, path)?;
            path.normalize(typed).map(|value| (path, value))
        };
        Ok(Typed { conditions: self.conditions.iter().map(condition).collect::<Result<_, String>>()?, input })
    }
}

/// Whether `message` has fields that its schema lacks, and that its JSON therefore leaves out.
pub(super) fn has_unknown_fields(message: &DynamicMessage) -> bool {
    fn within(value: &Value) -> bool {
        match value {
            Value::Message(inner) => has_unknown_fields(inner),
            Value::List(items) => items.iter().any(within),
            Value::Map(entries) => entries.values().any(within),
            _ => false,
        }
    }
    message.unknown_fields().next().is_some() || message.fields().any(|(_, value)| within(value))
}

/// How far the first names of the paths are from those of fields of `input`.
fn distance(input: &MessageDescriptor, conditions: &[(String, String)]) -> usize {
    let nearest = |(path, _): &(String, String)| {
        let first = path.split('.').next().unwrap_or_default();
        let of_fields = input.fields().map(|field| strsim::levenshtein(first, field.name()));
        of_fields.min().unwrap_or(usize::from(u16::MAX))
    };
    conditions.iter().map(nearest).sum()
}
