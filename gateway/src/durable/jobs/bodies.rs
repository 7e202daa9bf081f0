//! Checks the bodies of a job's calls against the schemas, and works out which replies they read.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use gateway_proxy::upstream::Backend;
use gateway_spec::RouteConfig;
use gateway_transcode::schema::{Schema, Types};
use gateway_transcode::template::{self, Referred};
use prost_reflect::{DynamicMessage, MessageDescriptor};
use tidegate_proto::internal::calls::v1::{Destination, Reference};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, SubmitJobRequest, undo};
use tidegate_rpc::{Reason, text};
use tonic::Status;

use crate::durable::placement;

/// Which call of a job.
#[derive(Clone, Copy)]
pub(in crate::durable) struct Place {
    pub(super) position: usize,
    pub(super) is_undo: bool,
}

pub(super) struct RoutedCall {
    pub(super) place: Place,
    pub(super) backend: Arc<Backend>,
    pub(super) route: Arc<RouteConfig>,
    pub(super) schema: Option<Arc<Schema>>,
    pub(super) destination: Destination,
}

/// The tasks that references can name.
struct Sources {
    positions: HashMap<String, usize>,
    /// By the position of each call: the type of its reply, if that is known.
    outputs: HashMap<usize, Option<MessageDescriptor>>,
}

impl Place {
    pub(super) fn call(self, job: &mut SubmitJobRequest) -> Option<&mut Call> {
        let task = &mut job.tasks[self.position];
        match (self.is_undo, &mut task.work, task.undo.as_mut().and_then(|undo| undo.work.as_mut())) {
            (false, Some(Work::Call(call)), _) | (true, _, Some(undo::Work::Call(call))) => Some(call),
            _ => None,
        }
    }

    /// Says which call a refusal is about.
    pub(in crate::durable) fn refuse(self, job: &SubmitJobRequest, refusal: &Status) -> Status {
        let task = text::task_in_job(&job.tasks[self.position].name, self.position);
        let message =
            format!("{}{task} is refused: {}", if self.is_undo { "the undo of " } else { "" }, refusal.message());
        let details = refusal.details().to_vec().into();
        Status::with_details_and_metadata(refusal.code(), message, details, refusal.metadata().clone())
    }
}

impl RoutedCall {
    fn types(&self, call: &Call) -> Option<&Types> {
        self.schema.as_ref()?.method(&call.method)?.types.as_ref().ok()
    }
}

/// Encodes each JSON body, with defaults where references will be. Gives the calls' destinations too.
pub(super) fn make(
    mut job: SubmitJobRequest,
    mut calls: Vec<RoutedCall>,
) -> Result<(SubmitJobRequest, Vec<Destination>), Status> {
    let positions = job.tasks.iter().enumerate().rev().map(|(position, task)| (task.name.clone(), position)).collect();
    let mut sources = Sources { positions, outputs: HashMap::new() };
    for routed in calls.iter().filter(|routed| !routed.place.is_undo) {
        let types = routed.place.call(&mut job).and_then(|call| routed.types(call));
        sources.outputs.insert(routed.place.position, types.map(|types| types.output.clone()));
    }

    let mut wanted = HashMap::<_, BTreeSet<_>>::new();
    for routed in &mut calls {
        let place = routed.place;
        let Some(call) = place.call(&mut job) else { continue };
        make_one(routed, call, &sources).map_err(|refusal| place.refuse(&job, &refusal))?;
        let mut needed = BTreeSet::new();
        for Reference { task, path, .. } in &routed.destination.references {
            wanted.entry(*task as usize).or_default().insert(path.clone());
            needed.extend((*task as usize != place.position).then(|| job.tasks[*task as usize].name.clone()));
        }
        let depends_on = &mut job.tasks[place.position].depends_on;
        depends_on.iter().for_each(|name| _ = needed.remove(name));
        depends_on.extend(needed);
    }
    // The undos come last, and by then their tasks have taken what is wanted of them.
    let destination = |RoutedCall { place, destination, .. }| Destination {
        wanted: wanted.remove(&place.position).filter(|_| !place.is_undo).into_iter().flatten().collect(),
        ..destination
    };
    Ok((job, calls.into_iter().map(destination).collect()))
}

fn make_one(routed: &mut RoutedCall, call: &mut Call, sources: &Sources) -> Result<(), Status> {
    let invalid = |message: String| Reason::TaskInvalid.error(message);
    let (input, mut references) = (routed.types(call).map(|types| types.input.clone()), BTreeMap::new());
    match input {
        None => {}
        Some(input) if call.json_body.is_empty() => {
            DynamicMessage::decode(input.clone(), call.body.clone()).map_err(|error| {
                invalid(format!("its body is no encoded {} ({error}); JSON goes in `json_body`", input.full_name()))
            })?;
        }
        Some(_) if !call.body.is_empty() => return Err(invalid("it has both a body and a json_body".to_owned())),
        Some(input) => {
            if let Some(header) = call.metadata.iter().find(|it| it.value.windows(2).any(|pair| pair == b"${")) {
                return Err(invalid(format!(
                    "its metadata {} has a ${{, and only a body can have references",
                    header.name
                )));
            }
            let look_up = |text: &str| {
                let (reference, type_name) = sources.find(text, routed.place)?;
                references.insert(text.to_owned(), reference);
                Ok(Referred { type_name, json: None })
            };
            call.body = template::fill(&input, &call.json_body, look_up).map_err(invalid)?;
        }
    }
    routed.destination.references = references.into_values().collect();
    let method = routed.schema.as_ref().and_then(|schema| schema.method(&call.method)).map(Arc::as_ref);
    Ok(placement::read_keys(&routed.backend, &routed.route, method, call, &mut routed.destination)?)
}

impl Sources {
    /// What `text` names when the call at `place` has it, and its type.
    fn find(&self, text: &str, place: Place) -> Result<(Reference, String), String> {
        // A task's name may have dots too, and the longest that fits is meant.
        let splits =
            [(text, "")].into_iter().chain(text.rmatch_indices('.').map(|(at, _)| (&text[..at], &text[at + 1..])));
        let found = splits.filter_map(|(name, path)| Some((name, *self.positions.get(name)?, path))).next();
        let (name, position, path) = found.ok_or_else(|| {
            let name = text.split('.').next().unwrap_or_default();
            format!("no task of this job is called {name:?}; write $${{ for a plain ${{")
        })?;
        let output = match self.outputs.get(&position) {
            None => Err(format!("task {name:?} is a command, and only a call has a reply")),
            Some(_) if position > place.position => Err(format!("task {name:?} comes later; put it before this one")),
            Some(_) if position == place.position && !place.is_undo => {
                Err("only its undo can refer to a task itself".to_owned())
            }
            Some(output) => {
                output.as_ref().ok_or_else(|| format!("the back end of task {name:?} has no schema for it"))
            }
        }?;
        let type_name = template::type_at(output, path)?;
        Ok((Reference { text: text.to_owned(), task: position as u32, path: path.to_owned() }, type_name))
    }
}
