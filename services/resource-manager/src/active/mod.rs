//! Drives the scheduler while this process is the active manager.
//!
//! One task owns the scheduler, and one batch at a time is on its way to the journal. What arrives meanwhile shares
//! the next batch, and so the next sync. No answer or assignment leaves before the batch that it follows from is safe.

mod handle;
mod jobs;
mod mailbox;
mod outbox;
mod paging;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tidegate_client::journal::is_fenced;
use tidegate_proto::handshake::v1::Role::ResourceManager;
use tidegate_proto::internal::scheduler::v1::Manager;
use tidegate_rpc::Leadership;
use tidegate_rpc::trace::Kind;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};
use tonic::Status;

pub(crate) use self::handle::Handle;
use self::mailbox::Mailbox;
use self::outbox::{Effects, Outbox};
use crate::Role;
use crate::archive::Archive;
use crate::journal::Writer;
use crate::scheduler::{Batch, Scheduler};
use crate::standby::Takeover;
use crate::time::{Clock, MINUTE, Now, SECOND, whole_millis};
use crate::views::View;

/// How often timers are looked at.
const TICK: Duration = Duration::from_millis(100);
const RENEWALS_PER_LEASE: u64 = 6;
/// How long a stop waits for ended jobs to leave the journal, where no standby waits for it.
const WIND_DOWN_LIMIT: Duration = Duration::from_secs(1);
const RESIGN_LIMIT: Duration = Duration::from_secs(1);

pub(crate) enum Ending {
    Stopped,
    Fenced,
    CutOff(Status),
}

type Commit = BoxFuture<'static, Result<(Writer, Effects), Status>>;

pub(crate) struct Active<'a> {
    role: &'a Role,
    outbox: Outbox,
    clock: Clock,
    /// When the last entry was sealed.
    written: Now,
    /// Those that the log has been told of, and when each was last seen.
    problems: BTreeMap<String, u64>,
}

impl<'a> Active<'a> {
    pub(crate) async fn run(role: &'a Role, Takeover { state, journal_bytes, clock, writer }: Takeover) -> Ending {
        let now = clock.now();
        let scheduler = Scheduler::new(state, journal_bytes, role.settings, writer.epoch, now, fastrand::u64(..));
        let mut active =
            Self { role, written: scheduler.now, outbox: Outbox::new(scheduler), clock, problems: BTreeMap::new() };
        match active.serve(writer).await {
            Ok(()) => Ending::Stopped,
            Err(status) if is_fenced(&status) => Ending::Fenced,
            Err(status) => Ending::CutOff(status),
        }
    }

    async fn serve(&mut self, writer: Writer) -> Result<(), Status> {
        let role = self.role;
        let first = self.commit(writer, Some(role.me.clone()));
        let Some(first) = role.node.shutdown.run_until_cancelled(first).await else { return Ok(()) };
        let (writer, _) = first?;
        let (mut mailbox, mut tasks) = (Mailbox::new(), JoinSet::new());
        let handle = Handle::new(&mailbox, Archive::start(role.archive.clone(), writer.epoch, self.clock, &mut tasks));
        tasks.spawn(handle.clone().store_jobs().map(drop));
        tasks.spawn(handle.clone().load_calls().map(drop));
        tasks.spawn(handle.clone().look_up_awaited().map(drop));
        role.active.send_replace(Some(handle));
        self.publish_overview();
        self.set_leadership(Leadership::Here);
        tracing::info!(epoch = writer.epoch, jobs = self.outbox.scheduler.state.jobs.len(), "now the active manager");

        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut idle, mut commit, mut ticked) = (Some(writer), never(), false);
        let mut stop_by = None;
        loop {
            tokio::select! {
                biased;
                () = role.node.shutdown.cancelled(), if stop_by.is_none() => {
                    stop_by = Some(Instant::now() + if self.role.can_have_standby() { Duration::ZERO } else { WIND_DOWN_LIMIT });
                }
                Some(Err(panic)) = tasks.join_next() => return Err(Status::internal(panic.to_string())),
                committed = &mut commit => {
                    let (writer, effects) = committed?;
                    (idle, commit) = (Some(writer), never());
                    self.outbox.release(effects);
                    self.set_leadership(Leadership::Here);
                }
                _ = ticks.tick() => ticked = true,
                () = mailbox.arrival() => {}
            }
            if stop_by.is_some_and(|by| by <= Instant::now() || self.outbox.scheduler.wind_down()) {
                break;
            }
            self.outbox.scheduler.advance(self.clock.now());
            // A report that has arrived must count before anybody is judged silent.
            mailbox.serve(|request| request(&mut self.outbox));
            self.publish_readiness(idle.is_some());
            let Some(writer) = idle.take() else {
                self.step_aside_if_overdue();
                continue;
            };

            self.outbox.scheduler.decide();
            if std::mem::take(&mut ticked) {
                self.outbox.recheck_waiters();
                self.publish_overview();
            } else if !self.outbox.is_urgent() && !mailbox.is_spent() {
                idle = Some(writer);
                continue;
            }
            commit = self.commit(writer, Some(role.me.clone()));
            if mailbox.is_spent() {
                // Reads need no commit, so a flood of them would keep this thread from its other tasks.
                tokio::task::yield_now().await;
            }
            mailbox.begin_batch();
        }
        drop(mailbox);
        // Giving up the lease lets a standby take over at once. If that fails, the lease runs out.
        _ = timeout(RESIGN_LIMIT, self.resign(idle, commit)).await;
        Ok(())
    }

    /// While a commit outlasts the lease, a standby may have taken over. Executors that stayed here would be lost there.
    fn step_aside_if_overdue(&mut self) {
        if self.role.can_have_standby()
            && self.outbox.scheduler.now.at - self.written.at > whole_millis(self.role.lease)
        {
            if self.set_leadership(Leadership::Unknown) {
                tracing::warn!("the lease has run out during a write to the journal; taking no calls until it ends");
            }
            self.outbox.sessions.clear();
            self.outbox.scheduler.excuse_silence();
        }
    }

    fn publish_overview(&mut self) {
        let (view, at) = (View(&self.outbox.scheduler), self.outbox.scheduler.now.at);
        self.role.overview.send_replace(view.cluster());
        for (name, problem) in view.problems(&view.0.quotas()) {
            if self.problems.insert(name, at).is_none() {
                tracing::warn!("{problem}");
            }
        }
        // One that comes and goes is not logged each time.
        self.problems.retain(|_, seen_at| at < *seen_at + MINUTE);
    }

    /// Ready means that work is being taken, or refused for a stated reason, and not left hanging.
    fn publish_readiness(&self, is_idle: bool) {
        let scheduler = &self.outbox.scheduler;
        let is_stuck = !is_idle && scheduler.now.at - self.written.at > whole_millis(self.role.lease);
        let archive_answers = scheduler.disk.is_known() && scheduler.disk.trouble.is_none();
        let is_ready = *self.role.leadership.borrow() == Leadership::Here && !is_stuck && archive_answers;
        self.role.ready.send_if_modified(|ready| std::mem::replace(ready, is_ready) != is_ready);
    }

    /// Says whether that is news.
    fn set_leadership(&self, leadership: Leadership) -> bool {
        let is_news = *self.role.leadership.borrow() != leadership;
        if is_news {
            self.role.leadership.send_replace(leadership);
            self.publish_readiness(true);
        }
        is_news
    }

    async fn resign(&mut self, idle: Option<Writer>, commit: Commit) -> Result<(), Status> {
        let writer = match idle {
            Some(writer) => writer,
            None => {
                let (writer, effects) = commit.await?;
                self.outbox.release(effects);
                writer
            }
        };
        let (_, effects) = self.commit(writer, None).await?;
        self.outbox.release(effects);
        Ok(())
    }

    /// Seals the batch and starts it on its way. One with nothing new is safe already.
    fn commit(&mut self, mut writer: Writer, manager: Option<Manager>) -> Commit {
        let now = self.outbox.scheduler.now;
        let is_due = manager.is_none() || self.role.active.borrow().is_none() || self.entry_is_due(now);
        let (batch, effects) = self.outbox.seal(manager);
        let Batch { entry, has_changes, begins_snapshot, ends_snapshot, .. } = batch;
        let mut traces = std::mem::take(&mut self.outbox.traces);
        if !has_changes && !is_due {
            return std::future::ready(Ok((writer, effects))).boxed();
        }
        self.written = now;
        self.outbox.scheduler.journaled(entry.len());
        let span = |trace| self.role.node.tracer.span(ResourceManager, Kind::Internal, "commit", trace);
        let spans: Vec<_> = traces.iter_mut().filter_map(span).collect();
        // The calls of a batch share one append, whose span can be in the trace of only one.
        Box::pin(traces.pop().unwrap_or_default().scope(async move {
            let _spans = spans;
            if begins_snapshot {
                writer.begin_snapshot().await?;
            }
            writer.append(&entry).await?;
            if ends_snapshot {
                writer.end_snapshot().await?;
            }
            Ok((writer, effects))
        }))
    }

    /// An entry renews the lease, which also keeps a deposed manager from answering from a stale state. It notes a
    /// step of the wall clock too, which a restart would otherwise take for time that has passed.
    fn entry_is_due(&self, now: Now) -> bool {
        let renewal_is_due = (now.at - self.written.at) * RENEWALS_PER_LEASE >= whole_millis(self.role.lease);
        (self.role.can_have_standby() && renewal_is_due) || now.wall_step(self.written) > SECOND
    }
}

fn never() -> Commit {
    std::future::pending().boxed()
}
