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
    pub(crate) at_most_once: bool,
}

impl Needs {
    pub(super) fn of(spec: &TaskSpec) -> Self {
        let mut asked = spec.requirements.clone().unwrap_or_default();
        asked.resources.retain(|_, count| *count > 0);
        Self {
            slots: asked.slots.max(1),
            cpu_millis: asked.cpu_millis,
            memory_bytes: asked.memory_bytes,
            resources: asked.resources,
            labels: asked.labels,
            at_most_once: spec.at_most_once,
        }
    }

    /// Whether it may wait on an executor for a slot. Executors count nothing but slots, and an at-most-once task
    /// would be lost with its executor without ever having run.
    pub(crate) fn can_queue(&self) -> bool {
        self.slots == 1
            && self.cpu_millis == 0
            && self.memory_bytes == 0
            && self.resources.is_empty()
            && !self.at_most_once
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
