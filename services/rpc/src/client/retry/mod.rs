//! The client's retry layer: chooses the address for each attempt of a call, and whether there is another.

mod replay;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tonic::{Code, Status};
use tower::retry::budget::Budget;
use tower::{Layer, ServiceExt};

pub(crate) use self::replay::Replay;
use super::call::{Call, Idempotent};
use super::connection::Attempt;
use super::replicas::Replicas;
use crate::deadline::GRPC_TIMEOUT;
use crate::stage::{Next, stage_over};
use crate::{Address, Backoff, Class, Reason, Request, Response, catalog, status};

/// The most attempts at a call that may have run.
const MAX_ATTEMPTS: u32 = 5;
/// Longer than an election or a takeover.
const LEADER_WAIT: Duration = Duration::from_secs(8);
/// A leader is usually only moments away, so the search for one does not slow down as far as redialling does.
const SEARCH: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(200));

/// One sending of a call, to one address.
pub(super) struct Sending {
    pub(super) request: Request,
    pub(super) replicas: Arc<Replicas>,
    pub(super) address: Address,
    pub(super) class: Class,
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

pub(super) fn layer<S: Next<Sending, Attempt>>() -> impl Layer<S, Service: Next<Call, Response>> {
    stage_over::<Sending, _>(repeat::<S>)
}

async fn repeat<S: Next<Sending, Attempt>>(call: Call, mut sender: S) -> Result<Response, Status> {
    let Call { request, replicas, options, timing } = call;
    let uri = request.uri().clone();
    let idempotent = request.extensions().get::<Idempotent>().is_some()
        || catalog::method(uri.path()).is_some_and(|method| method.idempotent);
    let replay = Replay::new(request);
    replicas.budget.deposit();
    let mut attempts = 0;
    let mut may_repeat = || {
        attempts += 1;
        idempotent && !options.without_repeats && attempts < MAX_ATTEMPTS && replicas.budget.withdraw()
    };

    let (started, mut backoff, mut round) = (Instant::now(), SEARCH, Round::default());
    let mut next = replicas.preferred();
    loop {
        let Some(address) = next else {
            let waiting = round.alive && started.elapsed() < LEADER_WAIT;
            if !waiting && (!options.wait_for_ready || round.only_mismatched() || round.tried.is_empty()) {
                return Err(round.failure(uri.path()));
            }
            backoff.wait().await;
            (round, next) = (Round::default(), replicas.preferred());
            continue;
        };
        sender.ready().await?;
        let mut request = replay.attempt().ok_or_else(|| outgrown(uri.path()))?;
        if let Some((deadline, waiting_for)) = &timing {
            request.headers_mut().insert(GRPC_TIMEOUT, deadline.header());
            waiting_for.lock().address = Some(address.clone());
        }
        let mut trial = replicas.trial(&address);
        let sending = Sending { request, replicas: replicas.clone(), address: address.clone(), class: options.class };
        let attempt = sender.call(sending).await?;
        trial.answered = matches!(&attempt, Attempt::Answered(response) if !is_unavailable(response));
        drop(trial);

        let mut hint = None;
        let failure = match attempt {
            Attempt::Answered(response) if !is_unavailable(&response) || !may_repeat() => return Ok(response),
            Attempt::Answered(response) => {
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
        if let Some((_, waiting_for)) = &timing {
            waiting_for.lock().last_failure = failure;
        }
        round.tried.push(address.clone());
        // Hints are peers' words, so a round follows only as many as a real cluster could give.
        let hint = hint.filter(|_| round.tried.len() < replicas.addresses.len() + 4);
        next = hint.iter().chain(replicas.after(&address)).find(|next| !round.tried.contains(next)).cloned();
    }
}

fn is_unavailable(response: &Response) -> bool {
    status::code(response.headers()) == Some(Code::Unavailable)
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
