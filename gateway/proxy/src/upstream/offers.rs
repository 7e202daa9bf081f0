//! Tells the gateway which schema to make a request by.
//!
//! During a release the replicas differ, and one address may even lead to several processes. So each connection is
//! asked for its own schema, and the request goes over that connection and no other.

use std::sync::Arc;
use std::time::Duration;

use gateway_transcode::schema::Schema;
use gateway_transport::Link;
use http::{Request, Uri};
use tidegate_rpc::Reason;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tonic::Status;

use super::backend::Backend;
use super::discovery::fetch_within_limit;
use super::lease::{Lease, LeaseRequest, Needs, balance};
use super::replica::Replica;

/// How many connections are looked at for one request.
const MAX_CONNECTIONS: usize = 32;
/// The requests that have waited for an answer share its failure, and do not each ask again.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(1);

/// The replicas that could take a request, in the order that the balancer prefers.
pub struct Offers {
    backend: Arc<Backend>,
    uri: Uri,
    needs: Needs,
    connections_left: usize,
    /// Why some replica was passed over.
    pub failure: Option<Status>,
}

/// What the other end of a connection has said.
struct Description {
    outcome: Result<Arc<Schema>, String>,
    at: Instant,
    /// The back end's schema at the time. A proxy can change its servers and keep its connections, which shows there.
    published: Option<Arc<Schema>>,
}

impl Offers {
    pub fn new<B>(backend: &Arc<Backend>, request: &Request<B>) -> Self {
        let (needs, uri) = (Needs::new(request.headers(), &backend.config(), false), request.uri().clone());
        Self { backend: backend.clone(), uri, needs, connections_left: MAX_CONNECTIONS, failure: None }
    }

    /// A stream to a replica that has not been offered yet, with the schema of the process at its other end.
    pub async fn next(&mut self) -> Option<(Arc<Schema>, Lease)> {
        while self.connections_left > 0 {
            self.connections_left -= 1;
            let request =
                LeaseRequest { backend: self.backend.clone(), uri: self.uri.clone(), needs: self.needs.clone() };
            let lease = balance(request).await.map_err(|failure| self.failure = Some(failure)).ok()?;
            if self.needs.has_tried(&lease.replica) {
                return None;
            }
            let (link, replica) = (lease.slot.link(), lease.replica.clone());
            let (memo, published) = (link.memo::<Mutex<Option<Description>>>(), self.backend.discovered().schema);
            let known = memo.try_lock().ok().and_then(|known| known.as_ref()?.outcome_beside(&published));
            let (outcome, lease) = match known {
                Some(outcome) => (outcome, Some(lease)),
                None => {
                    // Reflection needs a stream, and this may be the only one that the replica allows.
                    drop(lease);
                    let outcome = self.describe(&mut *memo.lock().await, &replica, &link, published).await;
                    (outcome, link.slot().map(|slot| self.backend.lease_of(slot, &replica, &self.needs)))
                }
            };
            match (outcome, lease) {
                (Ok(_), None) => {}
                (Ok(schema), Some(lease)) => {
                    self.needs.tried.push(replica);
                    return Some((schema, lease));
                }
                (Err(cause), _) => {
                    let message = format!("{replica} has not said which schema it has: {cause}");
                    self.failure = Some(Reason::NoReplica.error(message));
                    self.needs.tried.push(replica);
                }
            }
        }
        None
    }

    async fn describe(
        &self,
        known: &mut Option<Description>,
        replica: &Arc<Replica>,
        link: &Link,
        published: Option<Arc<Schema>>,
    ) -> Result<Arc<Schema>, String> {
        if let Some(outcome) = known.as_ref().and_then(|known| known.outcome_beside(&published)) {
            return outcome;
        }
        let (replica, link) = (replica.clone(), link.clone());
        let reflection = tower::service_fn(move |request| {
            let (replica, slot) = (replica.clone(), link.slot());
            async move { replica.ask_over(slot, request).await }
        });
        let fetched = fetch_within_limit(reflection, &self.backend.late_types.wanted()).await;
        let outcome = fetched.map(|schema| self.share(schema, &published)).map_err(|error| error.to_string());
        known.insert(Description { outcome, at: Instant::now(), published }).outcome.clone()
    }

    /// Connections that say the same keep one copy.
    fn share(&self, schema: Schema, published: &Option<Arc<Schema>>) -> Arc<Schema> {
        let mut others = self.backend.other_schemas.lock();
        others.retain(|other| other.strong_count() > 0);
        let same =
            published.iter().cloned().chain(others.iter().filter_map(|it| it.upgrade())).find(|it| **it == schema);
        same.unwrap_or_else(|| {
            let schema = Arc::new(schema);
            others.push(Arc::downgrade(&schema));
            schema
        })
    }
}

impl Description {
    /// `None` if it is out of date.
    fn outcome_beside(&self, published: &Option<Arc<Schema>>) -> Option<Result<Arc<Schema>, String>> {
        let is_current = self.published.as_ref().map(Arc::as_ptr) == published.as_ref().map(Arc::as_ptr);
        (is_current && (self.outcome.is_ok() || self.at.elapsed() < FAILURE_KEPT_FOR)).then(|| self.outcome.clone())
    }
}
