//! Tasks that are alike to the scheduler wait in one line, so that placing them costs nothing per waiting task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidegate_proto::task_executor::v1::ExecutorInfo;
use tidegate_proto::tasks::v1::TaskSpec;

use super::lane::{Lane, LaneKey};
use super::pending::Pending;
use super::ready::Ready;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum QueueKey {
    Commands { queue: String, needs: Needs },
    Calls { backend: String },
}

impl QueueKey {
    pub(crate) fn of_calls(backend: &str) -> Self {
        Self::Calls { backend: backend.to_owned() }
    }
}

/// What a command asks of an executor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Needs {
    pub(crate) slots: u32,
    pub(crate) cpu_millis: u32,
    pub(crate) memory_bytes: u64,
    pub(crate) resources: BTreeMap<String, u32>,
    pub(crate) labels: BTreeMap<String, String>,
    /// It must start as soon as it is assigned. An at-most-once task would otherwise be lost with its executor without
    /// ever having run, and that of a job that halts could start after a failure.
    pub(crate) starts_at_once: bool,
    pub(crate) limit: Option<Box<ArrayLimit>>,
}

/// An array with a `concurrency` has a line of its own, which counts its running tasks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ArrayLimit {
    job_id: String,
    position: usize,
    pub(crate) concurrency: u32,
}

impl Needs {
    pub(super) fn of(spec: &TaskSpec, halts: bool, (job_id, position): (&str, usize)) -> Self {
        let concurrency = spec.array.as_ref().map_or(0, |array| array.concurrency);
        let mut asked = spec.requirements.clone().unwrap_or_default();
        asked.resources.retain(|_, count| *count > 0);
        Self {
            slots: asked.slots.max(1),
            cpu_millis: asked.cpu_millis,
            memory_bytes: asked.memory_bytes,
            resources: asked.resources,
            labels: asked.labels,
            starts_at_once: spec.at_most_once || halts,
            limit: (concurrency > 0).then(|| Box::new(ArrayLimit { job_id: job_id.to_owned(), position, concurrency })),
        }
    }

    /// Whether it may wait on an executor for a slot. Executors count nothing but slots.
    pub(crate) fn can_queue(&self) -> bool {
        self.slots == 1
            && self.cpu_millis == 0
            && self.memory_bytes == 0
            && self.resources.is_empty()
            && !self.starts_at_once
    }

    /// The array's concurrency, if `line` has reached it.
    pub(crate) fn limit_reached(&self, line: &Line) -> Option<u32> {
        Some(self.limit.as_ref()?.concurrency).filter(|limit| line.assigned >= *limit)
    }

    pub(crate) fn selects(&self, executor: &ExecutorInfo) -> bool {
        self.labels.iter().all(|(name, value)| executor.labels.get(name) == Some(value))
    }
}

/// The unfinished tasks of one line.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Line {
    /// Commands.
    pub(crate) ready: Ready,
    /// Calls.
    pub(crate) lanes: BTreeMap<Arc<LaneKey>, Box<Lane>>,
    /// The durable calls in memory that no executor has, and their size.
    pub(crate) parkable: BTreeSet<u64>,
    pub(crate) parkable_bytes: u64,
    /// The size of the parked calls, which count in `unfinished` and `pending` too.
    pub(crate) parked_bytes: u64,
    pub(crate) pending: Pending,
    pub(crate) unfinished: u32,
    pub(crate) assigned: u32,
    /// The size of the calls that are assigned.
    pub(crate) assigned_bytes: u64,
}
