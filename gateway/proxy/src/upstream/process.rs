//! Asks one process for a type that an `Any` holds, since another replica may define it otherwise.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gateway_transcode::Describer;
use gateway_transcode::schema::Method;
use gateway_transport::Link;
use tidegate_rpc::Reason;
use tonic::Status;

use super::backend::Backend;
use super::description::Description;
use super::lease::Lease;
use super::replica::Replica;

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

    /// The same for an answer. Its call has run, and cannot be repeated on a connection that is not closing or full.
    ///
    /// So the one for health checks may stand in, if it has every file that this one gave. One address can lead to
    /// several releases.
    async fn learn_for_answer(&self, path: &str, name: &str) -> Result<Option<Arc<Method>>, Status> {
        let unsaid = match self.learn(path, name).await {
            Err(unsaid) => unsaid,
            learnt => return learnt,
        };
        let Self { backend, replica, link } = self;
        if let (Description::Known(own), _) = backend.glance(replica, link)
            && let Some(control) = replica.control_link()
            && let Some(Description::Known(other)) = backend.describe_afresh(replica, &control).await
            && other.includes(&own)
            && other.has_message(name)
            && replica.dispute(Some(path)).is_none()
        {
            return Ok(other.method(path).cloned());
        }
        Err(unsaid)
    }
}

impl Describer for Process {
    fn describe<'a>(&'a self, path: &'a str, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Method>>, Status>> {
        self.learn_for_answer(path, name).boxed()
    }
}
