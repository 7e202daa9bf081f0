//! Makes the request of a call whose body is JSON, and reads from a reply what later calls want of it.
//!
//! Both go by names, in the schema that the back end has at that moment. So a field that has changed is never misread.

use std::sync::Arc;

use bytes::Bytes;
use gateway_proxy::upstream::{Backend, Vouched};
use gateway_spec::RouteConfig;
use gateway_transcode::convert;
use gateway_transcode::template::{self, Referred};
use prost_reflect::MessageDescriptor;
use tidegate_proto::internal::calls::v1::{Destination, ReplyValue};
use tidegate_proto::tasks::v1::Call;

use super::placement;

/// A call in a job that needs the schema of its method.
pub(super) struct Step {
    pub(super) call: Call,
    pub(super) values: Vec<ReplyValue>,
    /// Only its `wanted`, its order key and its group.
    pub(super) destination: Destination,
}

/// A step that is ready to be sent.
pub(super) struct Made {
    pub(super) body: Bytes,
    /// Only now is it known what its request is.
    pub(super) has_references: bool,
    pub(super) vouched: Vouched,
    output: MessageDescriptor,
    wanted: Vec<String>,
}

pub(super) enum Unmade {
    /// It waits for a schema that is known to be the back end's present one.
    Unsure(String),
    Misfit(String),
    /// Its request has this order key and group, which it must first wait in.
    Misplaced(Box<Destination>),
}

impl Step {
    pub(super) async fn make(self, backend: Arc<Backend>, route: Arc<RouteConfig>) -> Result<Made, Unmade> {
        let size = self.call.json_body.len() + self.values.iter().map(|value| value.json.len()).sum::<usize>();
        convert(size, move || self.make_now(&backend, &route)).await
    }

    fn make_now(mut self, backend: &Backend, route: &RouteConfig) -> Result<Made, Unmade> {
        let (name, (schema, vouched)) = (backend.name(), backend.vouched_schema());
        let misfit = |fault: String| {
            if vouched.covers_any(backend) {
                return Unmade::Misfit(fault);
            }
            backend.hurry();
            Unmade::Unsure(format!("back end {name} has yet to say which schema it has, and by the last one {fault}"))
        };
        let method = schema.as_ref().and_then(|schema| schema.method(&self.call.method));
        let types = method.and_then(|method| method.types.as_ref().ok());
        let types = types.ok_or_else(|| misfit(format!("back end {name} no longer describes {}", self.call.method)))?;
        // Before the call, since its undo may be among those that could not be made afterwards.
        for path in &self.destination.wanted {
            let is_gone = |fault| misfit(format!("another task reads its reply, and now {fault}"));
            template::type_at(&types.output, path).map_err(is_gone)?;
        }

        if !self.call.json_body.is_empty() {
            let look_up = |text: &str| match self.values.iter().find(|value| value.name == text) {
                Some(value) if value.fault.is_empty() => {
                    Ok(Referred { type_name: value.r#type.clone(), json: Some(value.json.clone()) })
                }
                value => Err(value.map_or("it has no value", |value| &value.fault).to_owned()),
            };
            self.call.body = template::fill(&types.input, &self.call.json_body, look_up).map_err(misfit)?;
        }
        let has_references = !self.values.is_empty();
        if has_references && route.durable.fields().next().is_some() {
            let mut placed = self.destination.clone();
            placement::read_keys(backend, route, &self.call, &mut placed)
                .map_err(|it| misfit(it.message().to_owned()))?;
            if placed != self.destination {
                return Err(Unmade::Misplaced(Box::new(Destination { wanted: Vec::new(), ..placed })));
            }
        }
        let (body, output, wanted) = (self.call.body, types.output.clone(), self.destination.wanted);
        Ok(Made { body, has_references, vouched, output, wanted })
    }
}

impl Made {
    pub(super) async fn values_in(self, reply: Bytes) -> Vec<ReplyValue> {
        if self.wanted.is_empty() {
            return Vec::new();
        }
        convert(reply.len(), move || template::values_in(&self.output, reply, &self.wanted)).await
    }
}
