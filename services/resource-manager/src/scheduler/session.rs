//! What is known of an executor only while it is connected.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tidegate_proto::task_executor::v1::ExecutorInfo;

use crate::time::SECOND;

/// A command that ends sooner than this would leave its slot idle for a noticeable share of the time.
const SHORT_COMMAND: u64 = 100;
/// An executor may queue as many commands as it has finished short ones in this time.
const QUEUE_SPAN: u64 = 250;
/// A command queued for this long is stuck behind long ones, and might do better elsewhere.
const QUEUE_PATIENCE: u64 = SECOND;

/// Rises with each hello that a manager hears.
pub(crate) type SessionId = u64;

pub(crate) struct Session {
    pub(crate) id: SessionId,
    pub(crate) info: ExecutorInfo,
    pub(crate) leaving: bool,
    /// What it holds that is no longer its own. Until they are gone, they may be using anything.
    pub(super) strays: BTreeSet<u64>,
    /// Commands not known to have started, and when they were sent.
    pub(super) unstarted: BTreeMap<u64, u64>,
    /// It may be cut off from the gateways, so until then other executors get the calls.
    pub(super) doubted_until: u64,
    /// It has been told that its drain's grace is over.
    pub(super) stopping: bool,
    queue_limit: u32,
    short_commands: VecDeque<u64>,
    /// Assignments that no heartbeat has counted yet.
    in_transit: VecDeque<u64>,
    received: u64,
}

impl Session {
    pub(super) fn new(id: SessionId, info: ExecutorInfo, queue_limit: u32) -> Self {
        Self {
            id,
            info,
            leaving: false,
            strays: BTreeSet::new(),
            unstarted: BTreeMap::new(),
            doubted_until: 0,
            stopping: false,
            queue_limit,
            short_commands: VecDeque::new(),
            in_transit: VecDeque::new(),
            received: 0,
        }
    }

    pub(crate) fn slots(&self) -> u32 {
        self.info.capacity.as_ref().map_or(0, |capacity| capacity.slots)
    }

    /// How many calls it can deliver at once.
    pub(crate) fn max_calls(&self) -> u32 {
        self.info.capacity.as_ref().map_or(0, |capacity| capacity.calls)
    }

    pub(super) fn sent(&mut self, assignment: u64) {
        self.in_transit.push_back(assignment);
    }

    /// Notes how many assignments it has read, and gives those that it has not.
    pub(super) fn confirm(&mut self, received: u64) -> BTreeSet<u64> {
        let news = received.saturating_sub(self.received).min(self.in_transit.len() as u64);
        self.in_transit.drain(..news as usize);
        self.received += news;
        self.in_transit.iter().copied().collect()
    }

    pub(super) fn release(&mut self, assignment: u64) {
        self.strays.remove(&assignment);
        self.unstarted.remove(&assignment);
    }

    pub(super) fn command_ended(&mut self, run_time: u64, at: u64) {
        if run_time < SHORT_COMMAND {
            self.short_commands.push_back(at);
            if self.short_commands.len() > self.queue_limit as usize {
                self.short_commands.pop_front();
            }
        }
    }

    /// How many commands it should have beyond its slots.
    pub(super) fn queue_length(&self, at: u64) -> u32 {
        (self.short_commands.len() - self.short_commands.partition_point(|ended| ended + QUEUE_SPAN < at)) as u32
    }

    pub(super) fn queue_is_stuck(&self, at: u64) -> bool {
        self.unstarted.values().any(|sent| sent + QUEUE_PATIENCE <= at)
    }

    pub(super) fn give_up_queue(&mut self) -> Vec<u64> {
        self.short_commands.clear();
        std::mem::take(&mut self.unstarted).into_keys().collect()
    }
}
