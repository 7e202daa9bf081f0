//! Chooses the address for each attempt of a call, and whether there is another.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Code, Status};
use tower::retry::budget::{Budget, TpsBudget};

use super::{Attempt, Channel, Idempotent, Replay};
use crate::deadline::{Deadline, GRPC_TIMEOUT};
use crate::{Address, Backoff, Peers, Reason, Request, Response, catalog, status};

/// The most attempts at a call that may have run.
const MAX_ATTEMPTS: u32 = 5;
/// Longer than an election or a takeover.
const LEADER_WAIT: Duration = Duration::from_secs(8);
/// A leader is usually only moments away, so the search for one does not slow down as far as redialling does.
const SEARCH: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(200));

/// The processes that serve one service, and what the calls to them have learnt.
pub(super) struct Replicas {
    pub(super) peers: Peers,
    pub(super) service: &'static str,
    addresses: Vec<Address>,
    /// The last to answer, or the hinted leader, which need not be among `addresses`.
    preferred: Mutex<Option<Address>>,
    budget: TpsBudget,
}

impl Replicas {
    pub(super) fn new(peers: Peers, service: &'static str, addresses: Vec<Address>) -> Self {
        // A fifth of the calls, above a floor that covers every call in flight when a leader dies.
        let budget = TpsBudget::new(Duration::from_secs(10), 200, 0.2);
        Self { peers, service, preferred: Mutex::new(addresses.first().cloned()), addresses, budget }
    }

    /// The addresses from the one after `address`, all the way round.
    fn after(&self, address: &Address) -> impl Iterator<Item = &Address> {
        let next = self.addresses.iter().position(|known| known == address).map_or(0, |index| index + 1);
        self.addresses[next..].iter().chain(&self.addresses[..next])
    }
}

/// Moves the preference on unless the address answered, so that a frozen peer does not use up every call's deadline.
struct Trial<'a> {
    replicas: &'a Replicas,
    address: &'a Address,
    answered: bool,
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        let mut preferred = self.replicas.preferred.lock();
        match (self.answered, preferred.as_ref() == Some(self.address)) {
            (true, false) => *preferred = Some(self.address.clone()),
            (false, true) => *preferred = self.replicas.after(self.address).next().cloned(),
            _ => {}
        }
    }
}

/// What a call is held up by, for the error at its deadline.
#[derive(Default)]
pub(super) struct WaitingFor {
    address: Option<Address>,
    last_failure: Option<String>,
}

impl fmt::Display for WaitingFor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            Some(address) => write!(f, "{address}")?,
            None => f.write_str("a connection")?,
        }
        self.last_failure.as_ref().map_or(Ok(()), |failure| write!(f, " ({failure})"))
    }
}

pub(super) struct Call {
    pub(super) channel: Channel,
    pub(super) deadline: Option<Deadline>,
    pub(super) waiting_for: Arc<Mutex<WaitingFor>>,
}

/// One pass over the addresses, with no pause.
#[derive(Default)]
struct Round {
    tried: Vec<Address>,
    unreachable: Vec<String>,
    mismatch: Option<Status>,
    /// Some process answered, so a leader or another try is worth a wait.
    alive: bool,
}

impl Call {
    pub(super) async fn run(self, request: Request) -> Result<Response, Status> {
        let replicas = &*self.channel.replicas;
        let uri = request.uri().clone();
        let idempotent = request.extensions().get::<Idempotent>().is_some()
            || catalog::method(uri.path()).is_some_and(|method| method.idempotent);
        let replay = Replay::new(request);
        replicas.budget.deposit();
        let mut attempts = 0;
        let mut may_repeat = || {
            attempts += 1;
            idempotent && attempts < MAX_ATTEMPTS && replicas.budget.withdraw()
        };

        let (started, mut backoff, mut round) = (Instant::now(), SEARCH, Round::default());
        let mut next = replicas.preferred.lock().clone();
        loop {
            let Some(address) = next else {
                let waiting = round.alive && started.elapsed() < LEADER_WAIT;
                if !waiting && (!self.channel.wait_for_ready || round.only_mismatched() || round.tried.is_empty()) {
                    return Err(round.failure(uri.path()));
                }
                backoff.wait().await;
                (round, next) = (Round::default(), replicas.preferred.lock().clone());
                continue;
            };
            let request = replay.attempt().ok_or_else(|| outgrown(uri.path()))?;
            let mut hint = None;
            let failure = match self.attempt(&address, request).await {
                Attempt::Answered(response) => {
                    if status::code(response.headers()) != Some(Code::Unavailable) || !may_repeat() {
                        return Ok(response);
                    }
                    round.alive = true;
                    status::read(response.headers()).map(|status| status.message().to_owned())
                }
                Attempt::Lost(status) if !may_repeat() => return Err(status),
                Attempt::Lost(status) => {
                    round.alive = true;
                    Some(status.message().to_owned())
                }
                Attempt::NeverRan(cause) => {
                    round.unreachable.push(cause.clone());
                    Some(cause)
                }
                Attempt::NotLeader(leader) => {
                    (round.alive, hint) = (true, leader);
                    Some(format!("{address} is not the leader"))
                }
                Attempt::Mismatched(status) => Some(round.mismatch.insert(status).message().to_owned()),
            };
            self.waiting_for.lock().last_failure = failure;
            round.tried.push(address.clone());
            // Hints are peers' words, so a round follows only as many as a real cluster could give.
            let hint = hint.filter(|_| round.tried.len() < replicas.addresses.len() + 4);
            next = hint.iter().chain(replicas.after(&address)).find(|next| !round.tried.contains(next)).cloned();
        }
    }

    async fn attempt(&self, address: &Address, mut request: Request) -> Attempt {
        let replicas = &*self.channel.replicas;
        if let Some(deadline) = self.deadline {
            request.headers_mut().insert(GRPC_TIMEOUT, deadline.header());
            self.waiting_for.lock().address = Some(address.clone());
        }
        let mut trial = Trial { replicas, address, answered: false };
        let attempt = replicas.peers.attempt(address, self.channel.class, replicas.service, request).await;
        trial.answered = matches!(&attempt, Attempt::Answered(response)
            if status::code(response.headers()) != Some(Code::Unavailable));
        attempt
    }
}

impl Round {
    fn only_mismatched(&self) -> bool {
        self.mismatch.is_some() && self.unreachable.is_empty() && !self.alive
    }

    fn failure(self, method: &str) -> Status {
        let causes = self.unreachable.join("; ");
        if self.alive {
            let (tried, gap) = (Address::join(&self.tried), if causes.is_empty() { "" } else { "; " });
            let message =
                format!("found no leader for {method} at {tried}{gap}{causes}; try again, and check the nodes");
            return Reason::NoLeader.error(message);
        }
        self.mismatch.unwrap_or_else(|| {
            let message = format!("cannot send {method} to {causes}; check the address, and that Tidegate runs there");
            Reason::Unreachable.error(message)
        })
    }
}

fn outgrown(method: &str) -> Status {
    let message = format!("{method} failed, and its request is too long to send again; repeat the call");
    Reason::ReplayImpossible.error(message)
}
