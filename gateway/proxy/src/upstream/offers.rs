//! Finds streams for a request that the gateway has yet to make, each with the schema to make it by.

use std::sync::Arc;

use gateway_transcode::schema::Schema;
use gateway_transport::Link;
use http::{Request, Uri};
use tidegate_rpc::Reason;
use tonic::Status;

use super::backend::Backend;
use super::description;
use super::lease::{Lease, LeaseRequest, Needs, balance};

/// How many connections are looked at for one request, beyond one for each replica.
const SPARE_LOOKS: usize = 8;

/// The replicas that could take a request, in the order that the balancer prefers.
pub struct Offers {
    backend: Arc<Backend>,
    uri: Uri,
    needs: Needs,
    looks_left: usize,
    offered: Vec<Link>,
    failure: Option<Status>,
}

impl Offers {
    pub fn new<B>(backend: &Arc<Backend>, request: &Request<B>) -> Self {
        let (needs, uri) = (Needs::new(request.headers(), &backend.config(), false), request.uri().clone());
        let looks_left = backend.replicas().len() + SPARE_LOOKS;
        Self { backend: backend.clone(), uri, needs, looks_left, offered: Vec::new(), failure: None }
    }

    /// A stream to a replica that has not been offered yet, with the schema of the process at its other end.
    pub async fn next(&mut self) -> Option<(Arc<Schema>, Lease)> {
        while self.looks_left > 0 {
            self.looks_left -= 1;
            let request =
                LeaseRequest { backend: self.backend.clone(), uri: self.uri.clone(), needs: self.needs.clone() };
            let lease = balance(request).await.map_err(|failure| self.failure = Some(failure)).ok()?;
            if self.needs.has_tried(&lease.replica) {
                return None;
            }
            let (link, replica) = (lease.slot.link(), lease.replica.clone());
            let (outcome, lease) = match self.backend.described(&link) {
                Some(outcome) => (outcome, Some(lease)),
                None => {
                    // Reflection needs a stream, and this may be the only one that the replica allows.
                    drop(lease);
                    let outcome = self.backend.describe(&replica, &link).await;
                    (outcome, link.slot().map(|slot| self.backend.lease_of(slot, &replica, &self.needs)))
                }
            };
            match (outcome, lease) {
                (Ok(_), None) => {}
                (Ok(schema), Some(mut lease)) => {
                    lease.schema = Some(schema.clone());
                    self.needs.tried.push(replica);
                    self.offered.push(link);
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

    /// Once they have run out, why some replica was not among them.
    pub fn gap(&self) -> Option<String> {
        self.failure.as_ref().map(|failure| failure.message().to_owned()).or_else(|| {
            let replicas = self.backend.replicas();
            let absent = replicas.iter().find(|replica| !self.needs.has_tried(replica))?;
            Some(format!("{absent} takes no calls now"))
        })
    }

    /// Has the connections that were offered replaced.
    pub fn redial(&self) {
        self.offered.iter().for_each(description::redial);
    }
}
