//! Counts an attempt in its replica's load, and reports how it fared.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};
use tonic::Code;
use xxhash_rust::xxh64::xxh64;

use super::backend::Backend;
use super::balance::Candidate;
use super::outliers::{Fate, Observation};
use super::replica::Replica;

/// An attempt is reported as unanswered after this long, and each time that its wait has doubled, since its deadline
/// may be far off or absent.
const FIRST_REMINDER: Duration = Duration::from_secs(2);

/// An attempt's part in a replica's load, from when the replica is chosen.
pub(super) struct Load {
    backend: Arc<Backend>,
    pub(super) replica: Arc<Replica>,
    /// A lone replica is not timed, since there is none to compare it with.
    started: Option<Instant>,
    has_headers: bool,
    /// From when a timed attempt is sent until its fate is reported.
    progress: Option<Progress>,
}

struct Progress {
    method: u64,
    attempt: u64,
    started: Instant,
    /// How long it took. Headers do not count, since some servers send them before the handler runs.
    first_message: Option<Duration>,
    reminder: Option<Pin<Box<Sleep>>>,
}

impl Load {
    pub(super) fn new(backend: Arc<Backend>, replica: Arc<Replica>, timed: bool) -> Self {
        replica.calls.fetch_add(1, Relaxed);
        Self { backend, replica, started: timed.then(Instant::now), has_headers: false, progress: None }
    }

    pub(super) fn sent(&mut self, path: &str) {
        let Some(started) = self.started else { return };
        // A replica that has just answered is not hung, so the calls of a busy one need no timer.
        let is_in_doubt = self.replica.is_quiet(started) || self.backend.ejector.has_suspects();
        self.progress = Some(Progress {
            method: xxh64(path.as_bytes(), 0),
            attempt: fastrand::u64(..),
            started,
            first_message: None,
            reminder: is_in_doubt.then(|| Box::pin(sleep(FIRST_REMINDER))),
        });
    }

    /// To be called whenever the attempt is found to be waiting.
    pub(super) fn poll_reminder(&mut self, cx: &mut Context<'_>) {
        while let Some(progress) = &mut self.progress
            && let Some(reminder) = &mut progress.reminder
            && reminder.as_mut().poll(cx).is_ready()
        {
            let wait = progress.started.elapsed();
            reminder.as_mut().reset(Instant::now() + wait);
            self.backend.observe(progress.observation(&self.replica, Fate::Unanswered(wait)));
        }
    }

    pub(super) fn got_headers(&mut self) {
        self.has_headers = true;
        if let Some(started) = self.started {
            self.replica.record_latency(started.elapsed(), true);
        }
    }

    pub(super) fn got_data(&mut self) {
        if let Some(progress) = &mut self.progress
            && progress.first_message.is_none()
        {
            let now = Instant::now();
            self.replica.note_message(now);
            (progress.first_message, progress.reminder) = (Some(now - progress.started), None);
        }
    }

    pub(super) fn ended(&mut self, code: Code) {
        match code {
            Code::Ok => {
                self.got_data();
                self.report_wait();
                self.backend.record(&self.replica, code);
            }
            // These are also how a replica says that the call's time is up.
            Code::DeadlineExceeded | Code::Cancelled => self.report_wait(),
            // A handler that throws gives one of these, whether the fault is the replica's or the request's.
            Code::Internal | Code::Unknown => {
                let counts = self.backend.context.config.load().ejection.codes.contains(code);
                if let Some(progress) = self.progress.take().filter(|_| counts) {
                    self.backend.observe(progress.observation(&self.replica, Fate::Internal));
                }
            }
            _ => {
                self.excuse();
                self.backend.record(&self.replica, code);
            }
        }
    }

    /// Its end says nothing about the replica.
    pub(super) fn excuse(&mut self) {
        self.progress = None;
    }

    fn report_wait(&mut self) {
        let Some(progress) = self.progress.take() else { return };
        let fate = progress.first_message.map_or_else(|| Fate::Unanswered(progress.started.elapsed()), Fate::Answered);
        self.backend.observe(progress.observation(&self.replica, fate));
    }
}

impl Progress {
    fn observation(&self, replica: &Arc<Replica>, fate: Fate) -> Observation {
        Observation { replica: replica.identity(), method: self.method, attempt: self.attempt, fate }
    }
}

impl Drop for Load {
    /// A caller that leaves at its own deadline, just before the gateway's, is noticed here.
    fn drop(&mut self) {
        if let Some(started) = self.started.filter(|_| !self.has_headers) {
            self.replica.record_latency(started.elapsed(), false);
        }
        self.report_wait();
        self.replica.calls.fetch_sub(1, Relaxed);
    }
}
