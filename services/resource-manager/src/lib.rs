//! Internal to Tidegate: the resource manager. It offers no stable Rust API.
//!
//! ```text
//! api ──► active ──► scheduler ──► state ◄── standby
//!            │        decides      applies      ▲
//!            └─────────────► journal ───────────┘
//! ```
//!
//! `state` and `scheduler` are pure. A process is a `standby`, which replays the journal, until the lease runs out. It
//! then takes a new epoch and is `active` until the journal refuses it. The state has only what is about to run, and the
//! rest is in the `archive`.

mod active;
mod api;
mod archive;
mod census;
mod command;
mod dependencies;
mod errors;
mod journal;
mod metrics;
mod name;
mod outcome;
mod scheduler;
mod search;
mod standby;
mod state;
mod submission;
mod time;
mod timetable;
mod views;

use std::time::Duration;

use tidegate_proto::internal::scheduler::v1::Manager;
use tidegate_proto::resource_manager::v1::GetClusterResponse;
use tidegate_rpc::{Address, BoxError, Leadership, Listener, Node, Running, random_id};
use tokio::sync::watch;

use crate::active::{Active, Ending, Handle};
pub use crate::census::Census;
use crate::journal::Journal;
use crate::scheduler::Settings;
use crate::standby::{Claim, Standby};
use crate::time::whole_millis;

/// How a resource manager behaves. Give an active and its standbys the same.
#[derive(Clone, Debug)]
pub struct Config {
    /// The journal's nodes.
    pub journal: Vec<Address>,
    /// How long the active manager may be silent before a standby takes over.
    pub lease: Duration,
    /// How long an executor may be silent before its tasks are lost.
    pub executor_timeout: Duration,
    /// How long an ended job is kept, unless it says otherwise.
    pub retention: Duration,
    /// The same for one that has failed.
    pub failed_retention: Duration,
    /// The most memory that unfinished jobs may take. Pending calls and deliveries each get half as much.
    pub job_memory: u64,
    /// How many bytes the journal may have beyond twice the jobs' before a snapshot replaces them.
    pub snapshot_after: u64,
}

/// A [`Config`] that cannot work.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// There is nowhere to keep the state.
    #[error("a resource manager keeps its state in a journal; give --journal")]
    NoJournal,
    /// A time that a busy machine would miss again and again.
    #[error("{0} must be at least 1s")]
    TooShort(&'static str),
}

/// Starts as a standby, which answers at once and becomes active when no other manager is.
/// Also gives whether it is ready.
pub async fn start(
    config: Config,
    node: Node,
    listener: Listener,
) -> Result<(watch::Receiver<bool>, Running), StartError> {
    if config.journal.is_empty() {
        return Err(StartError::NoJournal);
    }
    let times = [
        ("--lease", config.lease),
        ("--executor-timeout", config.executor_timeout),
        ("--retention", config.retention),
        ("--failed-retention", config.failed_retention),
    ];
    if let Some((flag, _)) = times.into_iter().find(|(_, time)| *time < Duration::from_secs(1)) {
        return Err(StartError::TooShort(flag));
    }
    let role = Role {
        archive: archive::client(&node.peers, config.journal.clone()),
        journal: Journal::new(&node.peers, config.journal),
        me: Manager { address: node.advertise.to_string(), node_id: random_id() },
        lease: Duration::from_millis(whole_millis(config.lease)),
        settings: Settings {
            executor_timeout: whole_millis(config.executor_timeout),
            retention: whole_millis(config.retention),
            failed_retention: whole_millis(config.failed_retention),
            job_memory: config.job_memory,
            snapshot_after: config.snapshot_after,
        },
        active: watch::Sender::new(None),
        leadership: watch::Sender::new(Leadership::Unknown),
        ready: watch::Sender::new(false),
        overview: watch::Sender::default(),
        node,
    };
    metrics::add(&role);
    let server = api::server(&role);
    let ready = role.ready.subscribe();
    let running = Running::spawn(async move {
        let lead = async {
            let _stops_the_server = role.node.shutdown.clone().drop_guard();
            role.run().await
        };
        tokio::join!(lead, server.serve(listener)).0
    });
    Ok((ready, running))
}

/// What lasts while this process goes between standby and active.
struct Role {
    node: Node,
    journal: Journal,
    archive: archive::Client,
    me: Manager,
    lease: Duration,
    settings: Settings,
    active: watch::Sender<Option<Handle>>,
    leadership: watch::Sender<Leadership>,
    ready: watch::Sender<bool>,
    /// For the metrics, as of the active manager's last tick.
    overview: watch::Sender<GetClusterResponse>,
}

impl Role {
    fn can_have_standby(&self) -> bool {
        !matches!(self.node.advertise, Address::InProcess(_))
    }

    async fn run(&self) -> Result<(), BoxError> {
        let (mut claim, mut clock) = (Claim::SameAddress, None);
        // The state of a manager that was deposed has decisions that the journal lacks, so each round starts afresh.
        while let Some(takeover) = self.node.shutdown.run_until_cancelled(Standby::run(self, claim, clock)).await {
            let takeover = takeover?;
            clock = Some(takeover.clock);
            let ending = Active::run(self, takeover).await;
            self.leadership.send_replace(Leadership::Unknown);
            self.active.send_replace(None);
            self.ready.send_replace(false);
            claim = match ending {
                Ending::Stopped => break,
                Ending::Fenced => {
                    tracing::warn!("another resource manager has taken over; standing by");
                    Claim::None
                }
                Ending::CutOff(status) => {
                    tracing::warn!(cause = status.message(), "cannot write to the journal; standing by");
                    Claim::SameProcess
                }
            };
        }
        Ok(())
    }
}
