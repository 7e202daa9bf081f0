//! Short ways to write jobs and outcomes.

use tidegate_proto::internal::calls::v1::{BackendLimits, Destination, SubmitCallRequest};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, Command, Reply, Requirements, SubmitJobRequest, TaskArray, TaskSpec};
use tonic::Code;

pub(crate) const UNLIMITED: BackendLimits = BackendLimits {
    concurrency: 0,
    rate: 0.0,
    max_pending: 0,
    max_pending_bytes: 0,
    attempts: 0,
    expiry: None,
    max_stored_bytes: 0,
};

pub(crate) fn command() -> TaskSpec {
    let command = Command { argv: vec!["true".into()], ..Default::default() };
    TaskSpec { work: Some(Work::Command(command)), ..Default::default() }
}

pub(crate) fn array(count: u32) -> TaskSpec {
    TaskSpec { array: Some(TaskArray { count, inputs: Vec::new() }), ..command() }
}

pub(crate) fn named(name: &str, depends_on: &[&str]) -> TaskSpec {
    TaskSpec { name: name.into(), depends_on: depends_on.iter().map(ToString::to_string).collect(), ..command() }
}

pub(crate) fn needing(requirements: Requirements) -> TaskSpec {
    TaskSpec { requirements: Some(requirements), ..command() }
}

pub(crate) fn gpus(count: u32) -> Requirements {
    Requirements { resources: [("gpu".into(), count)].into(), ..Default::default() }
}

pub(crate) fn job(tasks: impl Into<Vec<TaskSpec>>) -> SubmitJobRequest {
    SubmitJobRequest { tasks: tasks.into(), ..Default::default() }
}

pub(crate) fn call(limits: BackendLimits) -> SubmitCallRequest {
    SubmitCallRequest {
        call: Some(Call { method: "/shop.Orders/Create".into(), body: "order".into(), metadata: Vec::new() }),
        destination: Some(Destination { backend: "shop".into(), limits: Some(limits), ..Default::default() }),
        ..Default::default()
    }
}

pub(crate) fn answer(code: Code) -> End {
    End::Reply(Reply { code: code.into(), body: "receipt".into(), ..Default::default() })
}

pub(crate) fn call_to(backend: &str, limits: BackendLimits) -> SubmitCallRequest {
    let mut request = call(limits);
    backend.clone_into(&mut request.destination.as_mut().unwrap().backend);
    request
}

/// With a request that does not compress.
pub(crate) fn of_size(bytes: usize, mut request: SubmitCallRequest) -> SubmitCallRequest {
    let mut body = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut body);
    request.call.as_mut().unwrap().body = body.into();
    request
}

/// A call whose destination has been changed by `change`.
pub(crate) fn call_with(limits: BackendLimits, change: impl FnOnce(&mut Destination)) -> SubmitCallRequest {
    let mut request = call(limits);
    change(request.destination.as_mut().unwrap());
    request
}

pub(crate) fn to_method(method: &str, mut request: SubmitCallRequest) -> SubmitCallRequest {
    method.clone_into(&mut request.call.as_mut().unwrap().method);
    request
}
