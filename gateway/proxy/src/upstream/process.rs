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

    pub(super) async fn learn(&self, path: &str, name: &str) -> Result<Option<Arc<Method>>, Status> {
        let Self { backend, replica, link } = self;
        let unsaid =
            || Reason::SchemaPending.error(format!("{replica} has not said whether it knows {name}; try again"));
        if !backend.learn_types(&[name.to_owned()].into()).await {
            return Err(unsaid());
        }
        if !backend.schema().is_some_and(|schema| schema.has_message(name)) {
            return Ok(None);
        }
        // No other connection may answer for this one, since one address can lead to several releases.
        match backend.describe_afresh(replica, link).await {
            Some(Description::Known(schema)) => Ok(schema.method(path).filter(|_| schema.has_message(name)).cloned()),
            _ => Err(unsaid()),
        }
    }
}

impl Describer for Process {
    fn describe<'a>(&'a self, path: &'a str, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Method>>, Status>> {
        self.learn(path, name).boxed()
    }
}
