//! Gets a call to the leader without the caller's help.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::routes::Target;
use crate::client::{Attempt, FOLLOWS_LEADER, Replay};
use crate::deadline::{Deadline, GRPC_TIMEOUT};
use crate::stage::Next;
use crate::{Address, Backoff, Peers, Reason, Request, Response, status};

/// Long enough for an election or a takeover.
const LEADER_WAIT: Duration = Duration::from_secs(5);

/// Who answers the calls that only a leader may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Leadership {
    /// This process.
    Here,
    /// The process at this address.
    At(Address),
    /// Nobody, as far as this process knows.
    Unknown,
    /// Nobody can until an operator acts, and callers are told this.
    Blocked(String),
}

pub(super) struct ToLeader {
    pub(super) leadership: watch::Receiver<Leadership>,
    pub(super) peers: Peers,
}

impl ToLeader {
    pub(super) async fn route(self: Arc<Self>, request: Request, mut next: impl Next) -> Result<Response, Status> {
        if !Target::of(&request).leader_only {
            return next.call(request).await;
        }
        let leadership = self.leadership.borrow().clone();
        match leadership {
            Leadership::Here => next.call(request).await,
            Leadership::Blocked(why) => Err(Reason::RepairNeeded.error(why)),
            // A forwarded call says that it follows hints too, so no call goes round in a circle.
            Leadership::At(leader) if request.headers().contains_key(FOLLOWS_LEADER) => {
                Err(status::not_leader(Some(&leader)))
            }
            Leadership::Unknown if request.headers().contains_key(FOLLOWS_LEADER) => Err(status::not_leader(None)),
            _ => Box::pin(self.forward(request, next)).await,
        }
    }

    async fn forward(&self, request: Request, mut next: impl Next) -> Result<Response, Status> {
        let Target { service, class, .. } = *Target::of(&request);
        let deadline = request.extensions().get::<Deadline>().copied();
        let replay = Replay::new(request);
        let give_up = Instant::now() + LEADER_WAIT;
        let mut leadership = self.leadership.clone();
        let mut backoff = Backoff::between_roles();
        while Instant::now() < give_up
            && let Some(mut request) = replay.attempt()
        {
            let leader = leadership.borrow_and_update().clone();
            match leader {
                Leadership::Here => return next.call(request).await,
                Leadership::At(leader) => {
                    if let Some(deadline) = deadline {
                        request.headers_mut().insert(GRPC_TIMEOUT, deadline.header());
                    }
                    match self.peers.attempt(&leader, class, service.unwrap_or_default(), request).await {
                        Attempt::Answered(response) => return Ok(response),
                        Attempt::Lost(status) | Attempt::Mismatched(status) => return Err(status),
                        Attempt::NeverRan(_) | Attempt::NotLeader(_) => {}
                    }
                }
                Leadership::Unknown | Leadership::Blocked(_) => {}
            }
            let pause = give_up.min(Instant::now() + backoff.next_delay());
            if let Ok(Err(_stopped)) = timeout_at(pause, leadership.changed()).await {
                break;
            }
        }
        Err(status::not_leader(None))
    }
}
