//! Acts on what [`Holdings`] decides.
//!
//! Each running command has a thread, which blocks on its keeper and on the disk, and then takes the next command
//! itself. So a slow disk never delays a heartbeat, and a free slot waits for no other thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tidegate_proto::internal::assignments::v1::{AssignmentResult, AttachResponse};
use tidegate_proto::tasks::v1::Interruption;
use tidegate_rpc::stage::boxed;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

use crate::command::{Commands, interrupted};
use crate::counts::AttemptCounts;
use crate::delivery::Gateways;
use crate::holdings::{Delivery, Holdings};
use crate::keeper::Stopper;
use crate::output::{self, Store};

pub(crate) struct Executor {
    state: Mutex<State>,
    /// Wakes a thread that has no command.
    startable: Condvar,
    /// Wakes the session when a report has become due sooner.
    pub(crate) changed: Notify,
    pub(crate) counts: AttemptCounts,
    slots: u32,
    commands: Commands,
    store: Store,
    gateways: Gateways,
}

#[derive(Default)]
struct State {
    holdings: Holdings,
    /// They are used under the lock, so that a late stop cannot hit a keeper's next command.
    command_stoppers: HashMap<u64, Stopper>,
    /// Dropping one stops its call.
    call_stoppers: HashMap<u64, oneshot::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
    idle_threads: usize,
    closed: bool,
}

impl Executor {
    pub(crate) fn new(slots: u32, commands: Commands, store: Store, gateways: Gateways) -> Self {
        let state = Mutex::new(State { holdings: Holdings::new(slots), ..State::default() });
        Self {
            state,
            startable: Condvar::new(),
            changed: Notify::new(),
            counts: AttemptCounts::default(),
            slots,
            commands,
            store,
            gateways,
        }
    }

    pub(crate) fn holdings<T>(&self, action: impl FnOnce(&mut Holdings) -> T) -> T {
        action(&mut self.state.lock().holdings)
    }

    /// Does what a manager says.
    pub(crate) fn obey(self: &Arc<Self>, orders: AttachResponse) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.holdings.acknowledge(&orders.acknowledged);
        for assignment in orders.assignments {
            if let Some(delivery) = state.holdings.accept(assignment, now) {
                let (stopper, stopped) = oneshot::channel();
                state.call_stoppers.insert(delivery.id, stopper);
                tokio::spawn(boxed(|| self.clone().deliver(delivery, stopped)));
            }
        }
        state.holdings.revoke(&orders.revoke, now);
        state.holdings.stop(&orders.stop, now);
        for id in &orders.stop {
            state.call_stoppers.remove(id);
            if let Some(stopper) = state.command_stoppers.remove(id) {
                stopper.stop();
            }
        }
        self.find_thread(&mut state);
        if !orders.deleted_jobs.is_empty() {
            let store = self.store.clone();
            tokio::task::spawn_blocking(move || store.delete_jobs(&orders.deleted_jobs));
        }
    }

    /// Takes no more work, and stops what runs.
    pub(crate) fn leave(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.holdings.leave(Instant::now());
        state.command_stoppers.drain().for_each(|(_, stopper)| stopper.stop());
        let call_stoppers = std::mem::take(&mut state.call_stoppers);
        let grace = self.commands.stop_grace;
        tokio::spawn(async move {
            sleep(grace).await;
            drop(call_stoppers);
        });
        self.changed.notify_waiters();
    }

    /// Ends the threads and their keepers, after [`Self::leave`].
    pub(crate) async fn close(&self) {
        let threads = {
            let mut state = self.state.lock();
            state.closed = true;
            std::mem::take(&mut state.threads)
        };
        self.startable.notify_all();
        let _ = tokio::task::spawn_blocking(|| threads.into_iter().for_each(|thread| _ = thread.join())).await;
    }

    async fn deliver(self: Arc<Self>, delivery: Delivery, stopped: oneshot::Receiver<()>) {
        let result = self.gateways.clone().deliver(delivery, stopped).await;
        self.finish(&mut self.state.lock(), result);
    }

    /// Gets a thread for the next command, if that can start. The thread then does the same for the one after.
    fn find_thread(self: &Arc<Self>, state: &mut State) {
        if !state.holdings.can_start() {
            return;
        }
        if state.idle_threads > 0 {
            self.startable.notify_one();
        } else if state.threads.len() < self.slots as usize {
            let executor = self.clone();
            match thread::Builder::new().name("slot".to_owned()).spawn(move || executor.run_commands()) {
                Ok(thread) => state.threads.push(thread),
                // The manager's next message brings another try.
                Err(error) => tracing::error!(%error, "cannot start a thread for a slot"),
            }
        }
    }

    fn run_commands(self: Arc<Self>) {
        let mut keeper = None;
        let mut state = self.state.lock();
        while !state.closed {
            let Some(command) = self.changing(&mut state, |holdings| holdings.start_next(Instant::now())) else {
                state.idle_threads += 1;
                self.startable.wait(&mut state);
                state.idle_threads -= 1;
                continue;
            };
            self.find_thread(&mut state);
            let (id, attempt) = (command.id, &command.attempt);
            // Before anyone hears of the start, so that a follower always finds it.
            let writer = self.store.writer(&output::name(&attempt.job_id, attempt.index, attempt.attempt));
            let result = MutexGuard::unlocked(&mut state, || {
                self.commands.run(&mut keeper, command, writer, |stopper| self.note_stopper(id, stopper))
            });
            self.finish(&mut state, result);
        }
        drop(state);
    }

    fn note_stopper(&self, id: u64, stopper: Stopper) {
        let mut state = self.state.lock();
        match state.holdings.stop_reason(id) {
            Some(_) => stopper.stop(),
            None => _ = state.command_stoppers.insert(id, stopper),
        }
    }

    fn finish(&self, state: &mut State, mut result: AssignmentResult) {
        let id = result.assignment_id;
        state.command_stoppers.remove(&id);
        state.call_stoppers.remove(&id);
        let abandoned = state.holdings.stop_reason(id) == Some(Interruption::Lost);
        if let Some(outcome) = &mut result.outcome
            && abandoned
            && outcome.end == Some(interrupted(Interruption::Cancelled))
        {
            (outcome.end, outcome.message) = (Some(interrupted(Interruption::Lost)), "its executor was stopped".into());
        }
        result.outcome.iter().filter(|_| state.holdings.is_running(id)).for_each(|outcome| self.counts.count(outcome));
        self.changing(state, |holdings| holdings.finish(result, Instant::now()));
    }

    fn changing<T>(&self, state: &mut State, change: impl FnOnce(&mut Holdings) -> T) -> T {
        let due = state.holdings.report_due();
        let outcome = change(&mut state.holdings);
        if state.holdings.report_due() != due {
            self.changed.notify_waiters();
        }
        outcome
    }
}
