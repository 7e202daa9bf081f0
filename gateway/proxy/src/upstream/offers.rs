//! Finds streams for a request that the gateway has yet to make, each with the schema to make it by.

use std::sync::Arc;

use gateway_transcode::schema::{DISCOVERY_WAIT, Schema};
use gateway_transport::Link;
use http::{Request, Uri};
use tidegate_rpc::Reason;
use tonic::Status;

use super::backend::Backend;
use super::description::{self, Description};
use super::lease::{Lease, LeaseRequest, Needs, balance};

/// The replicas that could take a request, in the order that the balancer prefers.
pub struct Offers {
    backend: Arc<Backend>,
    uri: Uri,
    needs: Needs,
    offered: Vec<Link>,
    failure: Option<Status>,
}

impl Offers {
    pub fn new<B>(backend: &Arc<Backend>, request: &Request<B>) -> Self {
        let (mut needs, uri) = (Needs::new(request.headers(), &backend.config(), false), request.uri().clone());
        needs.patience_for_schema = Some(DISCOVERY_WAIT);
        Self { backend: backend.clone(), uri, needs, offered: Vec::new(), failure: None }
    }

    /// A stream to a replica that has not been offered yet, with the schema of the process at its other end.
    pub async fn next(&mut self) -> Option<(Arc<Schema>, Lease)> {
        loop {
            let request =
                LeaseRequest { backend: self.backend.clone(), uri: self.uri.clone(), needs: self.needs.clone() };
            let lease = balance(request).await.map_err(|failure| self.failure = Some(failure)).ok()?;
            if self.needs.has_tried(&lease.replica) {
                return None;
            }
            self.needs.tried.push(lease.replica.clone());
            if let Some(dispute) = lease.replica.dispute(Some(self.uri.path())) {
                self.failure = Some(Reason::SchemaDiffers.error(dispute));
                continue;
            }
            let cause = match &lease.description {
                Description::Known(schema) => {
                    self.offered.push(lease.slot.link());
                    return Some((schema.clone(), lease));
                }
                Description::None => "it was not asked",
                Description::Pending(cause) | Description::Withheld(cause) => cause,
            };
            let message = format!("{} has not said which schema it has: {cause}", lease.replica);
            self.failure = Some(Reason::NoReplica.error(message));
        }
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
