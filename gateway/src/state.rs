//! What every part of a running gateway can see.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use gateway_proxy::routing::Snapshot;
use gateway_proxy::upstream::Environment;
use gateway_spec::{Offer, Offers};
use gateway_transcode::Transcoder;
use gateway_transcode::schema::{DISCOVERY_WAIT, Schemas};
use gateway_transport::quota::Quota;
use parking_lot::Mutex;
use tidegate_proto::handshake::v1::Role;
use tidegate_rpc::handshake::Responder;
use tidegate_rpc::{Address, Node, Reason};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::flags::Config;
use crate::history::History;
use crate::intake::Intake;
use crate::observe::Observer;

/// How often a call that waits for discovery looks at the back ends.
const DISCOVERY_POLL: Duration = Duration::from_millis(20);

pub(crate) struct State {
    pub(crate) node: Node,
    pub(crate) flags: Config,
    pub(crate) responder: Responder,
    pub(crate) environment: Arc<Environment>,
    pub(crate) snapshot: ArcSwap<Snapshot>,
    pub(crate) snapshot_changed: Notify,
    pub(crate) schemas: Schemas,
    pub(crate) transcoder: ArcSwap<Transcoder>,
    /// `None` with no resource manager.
    pub(crate) intake: Option<Intake>,
    pub(crate) observer: Arc<Observer>,
    pub(crate) report: Mutex<Report>,
    pub(crate) history: Mutex<History>,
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
    pub(crate) connections: Arc<Quota>,
    pub(crate) serves: Offers,
}

impl State {
    pub(crate) fn new(node: Node, flags: Config, environment: Arc<Environment>, snapshot: Snapshot) -> Self {
        let schemas = Schemas::default();
        Self {
            responder: Responder {
                role: Role::Gateway,
                cluster: node.cluster.clone(),
                node_id: tidegate_rpc::random_id(),
            },
            transcoder: ArcSwap::from_pointee(Transcoder::new(
                &snapshot.settings.spec.http,
                schemas.clone(),
                environment.limits.buffered.clone(),
            )),
            snapshot: ArcSwap::from_pointee(snapshot),
            snapshot_changed: Notify::new(),
            intake: Intake::new(&node.peers, &flags.resource_manager),
            observer: Observer::new(node.tracer.clone(), environment.workers),
            report: Mutex::default(),
            history: Mutex::new(History::new()),
            draining: CancellationToken::new(),
            node,
            flags,
            environment,
            schemas,
        }
    }

    /// Whether a listener that `serves` so much has the console. A page of the same origin could read its token.
    pub(crate) fn has_console(&self, serves: Offers) -> bool {
        serves.has(Offer::Tidegate)
            && (self.node.tokens.is_none() || !self.snapshot.load().settings.spec.has_pages(serves))
    }

    /// Where the console is, or how to get one, if pages have taken its place on some of `listeners`.
    pub(crate) fn console_note(&self, listeners: &[ListenerReport]) -> Option<String> {
        listeners.iter().find(|it| it.serves.has(Offer::Tidegate) && !self.has_console(it.serves))?;
        let is_usable = |it: &&ListenerReport| {
            self.has_console(it.serves) && it.serves.has(Offer::Http) && matches!(it.address, Address::Tcp { .. })
        };
        Some(match listeners.iter().find(is_usable) {
            Some(ListenerReport { address, .. }) => {
                let scheme = if address.is_tls() { "https" } else { "http" };
                format!(
                    "The console is at {scheme}://{}/_tidegate/, apart from web back ends' pages",
                    address.authority()
                )
            }
            None => "No listener has the console, since it must not share an origin with web back ends' pages; add \
                     [[listeners]] on another port, with serves = [\"tidegate\", \"http\", \"reflection\"]"
                .to_owned(),
        })
    }

    /// The way to the resource manager, or the error for a durable call to a gateway that has none.
    pub(crate) fn require_intake(&self) -> Result<&Intake, Status> {
        let message = "this gateway cannot make calls durable; start it with --resource-manager, or use `tidegate up`";
        self.intake.as_ref().ok_or_else(|| Reason::ManagerNotSet.error(message))
    }

    /// The snapshot once it has an owner for a call, by the word of `claimed`, or no back end is about to answer. It waits
    /// for [`DISCOVERY_WAIT`] at most.
    pub(crate) async fn until_discovered(&self, claimed: impl Fn(&Snapshot) -> bool) -> Arc<Snapshot> {
        let asked = Instant::now();
        loop {
            let changed = self.snapshot_changed.notified();
            let snapshot = self.snapshot.load_full();
            let expected = || snapshot.silent().any(|(backend, known)| !known.overdue || !backend.is_hopeless(asked));
            if asked.elapsed() >= DISCOVERY_WAIT || (!snapshot.starting && (claimed(&snapshot) || !expected())) {
                return snapshot;
            }
            snapshot.silent().for_each(|(backend, _)| backend.hurry());
            let _ = timeout(DISCOVERY_POLL, changed).await;
        }
    }
}
