//! Makes the request of a call whose body is JSON, and reads from a reply what later calls want of it.
//!
//! Both go by names, in the schema of the process that is to get the call. So a field that has changed is never misread.

use std::sync::Arc;

use bytes::Bytes;
use gateway_proxy::upstream::{Backend, Lease, Offers};
use gateway_spec::RouteConfig;
use gateway_transcode::convert;
use gateway_transcode::schema::{Method, Schema};
use gateway_transcode::template::{self, Referred};
use tidegate_proto::internal::calls::v1::{Destination, ReplyValue};
use tidegate_proto::tasks::v1::Call;

use super::{held_types, placement};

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
    /// The stream that it was made for. There is none if the schema is the operator's word.
    pub(super) lease: Option<Box<Lease>>,
    pub(super) method: Arc<Method>,
    pub(super) wanted: Vec<String>,
}

pub(super) enum Unmade {
    /// It waits for a replica whose schema it fits.
    Unsure(String),
    Misfit(String),
    /// Its request has this order key and group, which it must first wait in.
    Misplaced(Box<Destination>),
}

impl Step {
    /// Makes it for the first replica whose schema it fits. `offers` are those of `backend`.
    pub(super) async fn make(
        self,
        backend: &Arc<Backend>,
        route: &Arc<RouteConfig>,
        mut offers: Offers,
    ) -> Result<Made, Unmade> {
        let step = Arc::new(self);
        if !backend.config().schema.is_by_reflection() {
            return step.make_by(backend.schema(), backend, route).await;
        }
        let texts = Vec::from_iter([&*step.call.json_body].into_iter().chain(step.values.iter().map(|it| &*it.json)));
        held_types::learn(backend, texts).await.map_err(Unmade::Unsure)?;
        let mut misfit = None;
        while let Some((schema, lease)) = offers.next().await {
            match step.make_by(Some(schema), backend, route).await {
                Ok(made) => return Ok(Made { lease: Some(Box::new(lease)), ..made }),
                Err(Unmade::Misfit(fault)) => misfit = Some(fault),
                Err(unmade) => return Err(unmade),
            }
        }
        let (gap, misfit) = match (offers.gap(), misfit) {
            (gap, Some(misfit)) => (gap, misfit),
            (gap, None) => return Err(Unmade::Unsure(gap.unwrap_or_else(|| "its replicas have just changed".into()))),
        };
        // It may fit a replica that is away, or the newest release behind an address that it shares.
        let why = match (gap, step.make_by(backend.schema(), backend, route).await) {
            (Some(gap), _) => gap,
            (None, Err(misfit @ Unmade::Misfit(_))) => return Err(misfit),
            (None, _) => "it fits the schema that the back end gave last".to_owned(),
        };
        offers.redial();
        Err(Unmade::Unsure(format!("it fits no replica that was reached ({misfit}), but {why}")))
    }

    async fn make_by(
        self: &Arc<Self>,
        schema: Option<Arc<Schema>>,
        backend: &Arc<Backend>,
        route: &Arc<RouteConfig>,
    ) -> Result<Made, Unmade> {
        let size = self.call.json_body.len() + self.values.iter().map(|value| value.json.len()).sum::<usize>();
        let (step, backend, route) = (self.clone(), backend.clone(), route.clone());
        convert(size, move || step.make_now(schema.as_deref(), &backend, &route)).await
    }

    fn make_now(&self, schema: Option<&Schema>, backend: &Backend, route: &RouteConfig) -> Result<Made, Unmade> {
        let (name, misfit, mut call) = (backend.name(), Unmade::Misfit, self.call.clone());
        let method = schema.and_then(|schema| schema.method(&call.method));
        let described = method.and_then(|method| Some((method, method.types.as_ref().ok()?)));
        let (method, types) =
            described.ok_or_else(|| misfit(format!("back end {name} no longer describes {}", self.call.method)))?;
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
            call.body = template::fill(&types.input, &self.call.json_body, look_up).map_err(misfit)?;
        }
        let has_references = !self.values.is_empty();
        if has_references && route.durable.fields().next().is_some() {
            let mut placed = self.destination.clone();
            (placement::read_keys(backend, route, Some(method), &call, &mut placed))
                .map_err(|it| misfit(it.message().to_owned()))?;
            if placed != self.destination {
                return Err(Unmade::Misplaced(Box::new(Destination { wanted: Vec::new(), ..placed })));
            }
        }
        let (body, wanted) = (call.body, self.destination.wanted.clone());
        Ok(Made { body, has_references, lease: None, method: method.clone(), wanted })
    }
}

/// What is at the `wanted` paths in a `reply` of `method`.
pub(super) async fn values_in(method: Arc<Method>, reply: &Bytes, wanted: &[String]) -> Vec<ReplyValue> {
    let Some(types) = method.types.as_ref().ok().filter(|_| !wanted.is_empty()) else { return Vec::new() };
    let (output, reply, wanted) = (types.output.clone(), reply.clone(), wanted.to_vec());
    convert(reply.len(), move || template::values_in(&output, reply, &wanted)).await
}
