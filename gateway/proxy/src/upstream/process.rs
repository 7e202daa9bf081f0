//! Asks one process for a type that an `Any` holds, since another replica may define it otherwise.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gateway_transcode::Describer;
use gateway_transcode::schema::{Method, Schema, TYPE_WAIT};
use gateway_transport::Link;
use tidegate_rpc::Reason;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::backend::Backend;
use super::description::Description;
use super::lease::Lease;
use super::replica::Replica;

const MAX_TRIES: u32 = 5;
const PAUSE: Duration = Duration::from_millis(100);

/// What is at the other end of one connection.
#[derive(Clone)]
pub(super) struct Process {
    pub(super) backend: Arc<Backend>,
    pub(super) replica: Arc<Replica>,
    link: Link,
}

impl Process {
    pub(super) fn behind(lease: &Lease, backend: &Arc<Backend>) -> Self {
        Self { backend: backend.clone(), replica: lease.replica.clone(), link: lease.slot.link() }
    }

    pub(super) fn unsaid(&self, name: &str) -> Status {
        Reason::SchemaPending.error(format!("{} has not said whether it knows {name}; try again", self.replica))
    }

    /// The method at `path` in its schema with the message `name`, if it has one.
    pub(super) async fn learn(&self, path: &str, name: &str) -> Result<Option<Arc<Method>>, Status> {
        let Self { backend, replica, link } = self;
        if !backend.learn_types(&[name.to_owned()].into()).await {
            return Err(self.unsaid(name));
        }
        if !backend.schema().is_some_and(|schema| schema.has_message(name)) {
            return Ok(None);
        }
        match backend.describe_afresh(replica, link).await {
            Some(Description::Known(schema)) => Ok(schema.method(path).filter(|_| schema.has_message(name)).cloned()),
            _ => Err(self.unsaid(name)),
        }
    }

    /// The same for an answer. Its call has run, so a stand-in is asked if its connection is closing or full.
    async fn learn_for_answer(&self, path: &str, name: &str) -> Result<Option<Arc<Method>>, Status> {
        let began = Instant::now();
        let mut tries = 0;
        loop {
            let unsaid = match self.learn(path, name).await {
                Err(unsaid) => unsaid,
                learnt => return learnt,
            };
            if let Some(schema) = self.stand_in(path).await.filter(|schema| schema.has_message(name)) {
                return Ok(schema.method(path).cloned());
            }
            tries += 1;
            if tries == MAX_TRIES || began.elapsed() >= TYPE_WAIT {
                return Err(unsaid);
            }
            // The connection for health checks ages too, and is soon replaced.
            sleep(PAUSE).await;
        }
    }

    /// The schema of the connection for health checks, if that has every file that this one gave. One address can lead
    /// to several releases.
    async fn stand_in(&self, path: &str) -> Option<Arc<Schema>> {
        let Self { backend, replica, link } = self;
        let (Description::Known(own), _) = backend.glance(replica, link) else { return None };
        let Description::Known(other) = backend.describe_afresh(replica, &replica.control_link()?).await? else {
            return None;
        };
        (other.includes(&own) && replica.dispute(Some(path)).is_none()).then_some(other)
    }
}

impl Describer for Process {
    fn describe<'a>(&'a self, path: &'a str, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Method>>, Status>> {
        self.learn_for_answer(path, name).boxed()
    }
}
