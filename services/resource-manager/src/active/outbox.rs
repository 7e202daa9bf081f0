//! Holds answers and orders back until the journal has what they follow from.

use std::collections::{BTreeMap, HashMap};

use tidegate_proto::internal::assignments::v1::AttachResponse;
use tidegate_proto::internal::scheduler::v1::Manager;
use tidegate_rpc::trace::Context;
use tokio::sync::mpsc;

use crate::scheduler::{Batch, Scheduler, SessionId};

/// Sends an answer.
pub(super) type Answer = Box<dyn FnOnce() + Send>;
/// Looks at the scheduler, and gives an answer once it has one.
pub(super) type Waiter = Box<dyn FnMut(&Scheduler) -> Option<Answer> + Send>;

pub(super) struct Outbox {
    pub(super) scheduler: Scheduler,
    pub(super) answers: Vec<Answer>,
    pub(super) sessions: HashMap<SessionId, mpsc::Sender<AttachResponse>>,
    /// The contexts of the traced calls that the next batch serves.
    pub(super) traces: Vec<Context>,
    /// By the number of the job that they wait for.
    waiters: HashMap<u64, Vec<Waiter>>,
}

/// What may leave once a batch is safe.
pub(super) struct Effects {
    answers: Vec<Answer>,
    orders: BTreeMap<SessionId, AttachResponse>,
    closed: Vec<SessionId>,
}

impl Outbox {
    pub(super) fn new(scheduler: Scheduler) -> Self {
        Self { scheduler, answers: Vec::new(), sessions: HashMap::new(), traces: Vec::new(), waiters: HashMap::new() }
    }

    pub(super) fn is_urgent(&self) -> bool {
        !self.answers.is_empty() || self.scheduler.is_urgent()
    }

    pub(super) fn wait(&mut self, job: u64, mut waiter: Waiter) {
        match waiter(&self.scheduler) {
            Some(answer) => self.answers.push(answer),
            None => self.waiters.entry(job).or_default().push(waiter),
        }
    }

    /// For the waiters whose time is up, whose callers have left, or whose jobs wait for a new reason.
    pub(super) fn recheck_waiters(&mut self) {
        self.waiters.retain(|_, waiters| still_waiting(waiters, &self.scheduler, &mut self.answers));
    }

    pub(super) fn seal(&mut self, manager: Option<Manager>) -> (Batch, Effects) {
        let mut batch = self.scheduler.seal(manager);
        for job in &batch.touched {
            if self.waiters.get_mut(job).is_some_and(|it| !still_waiting(it, &self.scheduler, &mut self.answers)) {
                self.waiters.remove(job);
            }
        }
        let (orders, closed) = (std::mem::take(&mut batch.orders), std::mem::take(&mut batch.closed));
        (batch, Effects { answers: std::mem::take(&mut self.answers), orders, closed })
    }

    pub(super) fn release(&mut self, Effects { answers, orders, closed }: Effects) {
        for (session, orders) in orders {
            // An executor that reads nothing loses its session, and its next hello sets things right.
            if self.sessions.get(&session).is_some_and(|sender| sender.try_send(orders).is_err()) {
                self.sessions.remove(&session);
            }
        }
        closed.iter().for_each(|session| _ = self.sessions.remove(session));
        for answer in answers {
            answer();
        }
    }
}

fn still_waiting(waiters: &mut Vec<Waiter>, scheduler: &Scheduler, answers: &mut Vec<Answer>) -> bool {
    waiters.retain_mut(|waiter| waiter(scheduler).map(|answer| answers.push(answer)).is_none());
    !waiters.is_empty()
}
