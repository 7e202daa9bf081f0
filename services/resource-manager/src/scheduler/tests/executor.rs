//! An executor that keeps to the protocol and runs nothing.

use std::collections::{BTreeMap, VecDeque};

use tidegate_proto::internal::assignments::v1::assignment::Work;
use tidegate_proto::internal::assignments::v1::*;
use tidegate_proto::internal::calls::v1::DeliveryFacts;
use tidegate_proto::task_executor::v1::{Capacity, ExecutorInfo};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Outcome};

use crate::scheduler::SessionId;
use crate::time::duration;

pub(super) const QUEUE: u32 = 8;

#[derive(Default)]
pub(super) struct Executor {
    pub(super) info: ExecutorInfo,
    pub(super) session: Option<SessionId>,
    /// Orders on their way.
    pub(super) inbox: VecDeque<AttachResponse>,
    pub(super) queued: Vec<Assignment>,
    pub(super) running: Vec<Assignment>,
    /// Everything that it has ever started.
    pub(super) starts: Vec<Assignment>,
    unacknowledged: BTreeMap<u64, AssignmentResult>,
    news: AttachRequest,
    received: u64,
    hellos: u64,
}

pub(super) fn offering(slots: u32) -> Capacity {
    Capacity { slots, calls: 100, cpu_millis: 4000, memory_bytes: 1 << 30, resources: [("gpu".into(), 3)].into() }
}

pub(super) fn slots_of(assignment: &Assignment) -> u32 {
    match &assignment.work {
        Some(Work::Process(process)) => process.slots,
        _ => 0,
    }
}

impl Executor {
    pub(super) fn new(id: &str, capacity: Capacity) -> Self {
        let info = ExecutorInfo {
            executor_id: id.into(),
            address: format!("{id}:1"),
            capacity: Some(capacity),
            labels: [("name".into(), id.into())].into(),
            ..Default::default()
        };
        Self { info, ..Default::default() }
    }

    pub(super) fn restart(&mut self) {
        let info = ExecutorInfo { incarnation: format!("{}+", self.info.incarnation), ..self.info.clone() };
        *self = Self { info, starts: std::mem::take(&mut self.starts), ..Default::default() };
    }

    /// Leaves its session, with whatever was on its way.
    pub(super) fn hello(&mut self) -> Hello {
        (self.session, self.received, self.hellos) = (None, 0, self.hellos + 1);
        self.inbox.clear();
        self.news = AttachRequest { results: self.unacknowledged.values().cloned().collect(), ..Default::default() };
        Hello {
            info: Some(self.info.clone()),
            held: self.held(),
            running: self.running.iter().map(|it| it.assignment_id).collect(),
            queue: QUEUE,
            sequence: self.hellos,
            epoch: 0,
        }
    }

    pub(super) fn report(&mut self) -> AttachRequest {
        let heartbeat = Some(Heartbeat { held: self.held(), received: self.received });
        AttachRequest { heartbeat, ..std::mem::take(&mut self.news) }
    }

    pub(super) fn read_order(&mut self) -> bool {
        let Some(orders) = self.inbox.pop_front() else { return false };
        self.unacknowledged.retain(|id, _| !orders.acknowledged.contains(id));
        self.received += orders.assignments.len() as u64;
        self.queued.extend(orders.assignments);
        self.start_what_fits();
        let recalled = |it: &mut Assignment| orders.revoke.iter().chain(&orders.stop).any(|id| *id == it.assignment_id);
        self.news.returned.extend(self.queued.extract_if(.., recalled).map(|it| it.assignment_id));
        for id in orders.stop {
            if let Some(position) = self.running.iter().position(|it| it.assignment_id == id) {
                self.finish(position, Some(End::Interruption(Interruption::Cancelled.into())), 0);
            }
        }
        true
    }

    /// No `end` means that a call was not sent.
    pub(super) fn finish(&mut self, position: usize, end: Option<End>, run_time: u64) {
        self.finish_with(position, end, run_time, None);
    }

    pub(super) fn finish_with(
        &mut self,
        position: usize,
        end: Option<End>,
        run_time: u64,
        facts: Option<DeliveryFacts>,
    ) {
        let assignment_id = self.running.remove(position).assignment_id;
        if end.is_none() {
            self.starts.retain(|it| it.assignment_id != assignment_id);
        }
        let result = AssignmentResult {
            assignment_id,
            not_sent: end.is_none(),
            outcome: Some(Outcome {
                message: end.as_ref().map_or("refused", |_| "").into(),
                end,
                ..Default::default()
            }),
            run_time: Some(duration(run_time)),
            output: None,
            facts,
        };
        self.unacknowledged.insert(assignment_id, result.clone());
        self.news.results.push(result);
        self.start_what_fits();
    }

    pub(super) fn held(&self) -> Vec<u64> {
        let working = self.queued.iter().chain(&self.running).map(|it| it.assignment_id);
        working.chain(self.unacknowledged.keys().copied()).collect()
    }

    fn start_what_fits(&mut self) {
        let mut free = self.info.capacity.as_ref().unwrap().slots - self.running.iter().map(slots_of).sum::<u32>();
        for assignment in std::mem::take(&mut self.queued) {
            if slots_of(&assignment) > free {
                free = 0;
                self.queued.push(assignment);
                continue;
            }
            free -= slots_of(&assignment);
            self.news.started.push(assignment.assignment_id);
            self.starts.push(assignment.clone());
            self.running.push(assignment);
        }
    }
}
