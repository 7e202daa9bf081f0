//! Short ways to write jobs and outcomes.

use tidegate_proto::internal::calls::v1::{BackendLimits, Destination, SubmitCallRequest};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{
    Call, Command, Reply, Requirements, SubmitJobRequest, TaskArray, TaskSpec, Undo, When, undo,
};
use tonic::Code;

use crate::time::{MINUTE, duration};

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
    TaskSpec { array: Some(TaskArray { count, ..Default::default() }), ..command() }
}

pub(crate) fn named(name: &str, depends_on: &[&str]) -> TaskSpec {
    TaskSpec { name: name.into(), depends_on: depends_on.iter().map(ToString::to_string).collect(), ..command() }
}

/// A call in a job.
pub(crate) fn step(name: &str, depends_on: &[&str]) -> TaskSpec {
    TaskSpec { work: call(UNLIMITED).call.map(Work::Call), ..named(name, depends_on) }
}

/// With an undo that is of its own kind.
pub(crate) fn undoable(spec: TaskSpec) -> TaskSpec {
    let work = spec.work.clone().map(|work| match work {
        Work::Command(command) => undo::Work::Command(command),
        Work::Call(call) => undo::Work::Call(call),
    });
    TaskSpec { undo: Some(Box::new(Undo { work, ..Default::default() })), ..spec }
}

pub(crate) fn on(when: When, spec: TaskSpec) -> TaskSpec {
    TaskSpec { when: when.into(), ..spec }
}

/// Sends all of a job's calls to one back end, which has a minute for each.
pub(crate) fn destinations_of(job: &SubmitJobRequest) -> Vec<Destination> {
    let steps = job.tasks.iter().filter(|task| matches!(task.work, Some(Work::Call(_))));
    let undos = job
        .tasks
        .iter()
        .filter(|task| matches!(task.undo.as_deref(), Some(Undo { work: Some(undo::Work::Call(_)), .. })));
    let bank = Destination {
        backend: "bank".into(),
        limits: Some(UNLIMITED),
        expiry: Some(duration(MINUTE)),
        ..Default::default()
    };
    vec![bank; steps.chain(undos).count()]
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
        call: Some(Call { method: "/shop.Orders/Create".into(), body: "order".into(), ..Default::default() }),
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
