//! What every role is given when it starts, and what it gives back.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::auth::Tokens;
use crate::metrics::Metrics;
use crate::tls::{Acceptor, Connector};
use crate::trace::Tracer;
use crate::{Address, BoxError, Peers, watched};

/// A role's place in its cluster.
#[derive(Clone)]
pub struct Node {
    /// The `--cluster` name.
    pub cluster: String,
    /// Where other roles reach this one.
    pub advertise: Address,
    /// The tokens accepted. Only a gateway with nothing but back ends has none.
    pub tokens: Option<Tokens>,
    /// Set if its port speaks TLS.
    pub acceptor: Option<Acceptor>,
    /// The connections to other roles.
    pub peers: Peers,
    /// The figures of this process.
    pub metrics: Metrics,
    /// Records spans, if the process exports them.
    pub tracer: Tracer,
    /// Cancelled when the role must stop.
    pub shutdown: CancellationToken,
}

impl Node {
    /// A node with connections of its own.
    pub fn new(cluster: &str, advertise: Address, tokens: Option<Tokens>) -> Self {
        let peers = Peers::of_role(cluster, tokens.clone(), None);
        let metrics = Metrics::default();
        metrics.add(watched::report);
        Self {
            cluster: cluster.to_owned(),
            advertise,
            tokens,
            acceptor: None,
            peers,
            metrics,
            tracer: Tracer::default(),
            shutdown: CancellationToken::new(),
        }
    }

    /// Answers by TLS with `acceptor`, and calls every other role by TLS with `connector`. This replaces `peers`.
    pub fn with_tls(self, acceptor: Option<Acceptor>, connector: Option<Connector>) -> Self {
        Self { acceptor, peers: Peers::of_role(&self.cluster, self.tokens.clone(), connector), ..self }
    }

    /// Another role in this process. It shares the connections, metrics and tracer, and stops on its own.
    pub fn sibling(&self, advertise: Address) -> Self {
        Self { advertise, shutdown: CancellationToken::new(), ..self.clone() }
    }
}

/// A started role. It ends well after [`Node::shutdown`], or with the fault that stopped it.
#[must_use = "a role's failure is reported only here"]
pub struct Running(JoinHandle<Result<(), BoxError>>);

impl Running {
    /// Runs `role` as a task.
    pub fn spawn(role: impl Future<Output = Result<(), BoxError>> + Send + 'static) -> Self {
        Self(tokio::spawn(role))
    }
}

impl Future for Running {
    type Output = Result<(), BoxError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|ended| ended?)
    }
}

/// 128 bits that cannot be guessed, as 32 hexadecimal digits.
pub fn random_id() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    hex::encode(bytes)
}
