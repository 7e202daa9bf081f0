//! What every part of a running gateway can see.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tidegate_proto::handshake::v1::Role;
use tidegate_rpc::handshake::Responder;
use tidegate_rpc::{Address, Node, Reason};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::edge::Edge;
use crate::flags::Config;
use crate::intake::Intake;
use crate::meter::Meter;
use crate::observe::Observer;
use crate::routing::Table;
use crate::schema::{DISCOVERY_WAIT, Schemas};
use crate::upstream::Environment;

/// How often a call that waits for discovery looks at the back ends.
const DISCOVERY_POLL: Duration = Duration::from_millis(20);

pub(crate) struct State {
    pub(crate) node: Node,
    pub(crate) flags: Config,
    pub(crate) responder: Responder,
    pub(crate) environment: Arc<Environment>,
    pub(crate) table: ArcSwap<Table>,
    pub(crate) table_changed: Notify,
    pub(crate) schemas: Schemas,
    pub(crate) edge: ArcSwap<Edge>,
    /// `None` with no resource manager.
    pub(crate) intake: Option<Intake>,
    pub(crate) observer: Arc<Observer>,
    pub(crate) report: Mutex<Report>,
    /// Cancelled when the gateway stops listening, which is `shutdown.delay` after it is told to stop.
    pub(crate) draining: CancellationToken,
}

/// How the configuration has fared.
#[derive(Default)]
pub(crate) struct Report {
    pub(crate) generation: u64,
    pub(crate) error: Option<String>,
    pub(crate) listeners: Vec<ListenerReport>,
    /// A secret file has failed its check since the configuration was put in force.
    pub(crate) exposed_secret: Option<String>,
}

pub(crate) struct ListenerReport {
    /// Where callers reach it, with the port that was taken.
    pub(crate) address: Address,
    pub(crate) connections: Arc<Meter>,
}

impl State {
    pub(crate) fn new(node: Node, flags: Config, environment: Arc<Environment>, table: Table) -> Self {
        let schemas = Schemas::default();
        Self {
            responder: Responder {
                role: Role::Gateway,
                cluster: node.cluster.clone(),
                node_id: tidegate_rpc::random_id(),
            },
            edge: ArcSwap::from_pointee(Edge::new(
                &table.settings.spec.http,
                schemas.clone(),
                environment.limits.buffered.clone(),
            )),
            table: ArcSwap::from_pointee(table),
            table_changed: Notify::new(),
            intake: Intake::new(&node.peers, &flags.resource_manager),
            observer: Observer::new(node.tracer.clone(), environment.workers),
            report: Mutex::default(),
            draining: CancellationToken::new(),
            node,
            flags,
            environment,
            schemas,
        }
    }

    /// The way to the resource manager, or the error for a durable call to a gateway that has none.
    pub(crate) fn require_intake(&self) -> Result<&Intake, Status> {
        let message = "this gateway cannot make calls durable; start it with --resource-manager, or use `tidegate up`";
        self.intake.as_ref().ok_or_else(|| Reason::ManagerNotSet.error(message))
    }

    /// The table once it has an owner for a call, by the word of `claimed`, or no back end is about to answer. It waits
    /// for [`DISCOVERY_WAIT`] at most.
    pub(crate) async fn discovered(&self, claimed: impl Fn(&Table) -> bool) -> Arc<Table> {
        let asked = Instant::now();
        loop {
            let changed = self.table_changed.notified();
            let table = self.table.load_full();
            let expected = || table.silent().any(|(backend, known)| !known.overdue || !backend.is_hopeless(asked));
            if asked.elapsed() >= DISCOVERY_WAIT || (!table.starting && (claimed(&table) || !expected())) {
                return table;
            }
            table.silent().for_each(|(backend, _)| backend.hurry());
            let _ = timeout(DISCOVERY_POLL, changed).await;
        }
    }
}
