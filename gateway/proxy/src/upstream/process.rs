//! Asks one process for a type that an `Any` holds, since another replica may define it otherwise.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gateway_transcode::Describer;
use gateway_transcode::schema::Method;
use gateway_transport::Link;
use tidegate_rpc::Reason;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::backend::Backend;
use super::description::Description;
use super::lease::Lease;
use super::replica::Replica;

/// For the connection for health checks, which ages like any other and is soon replaced.
const REDIAL_WAIT: Duration = Duration::from_millis(400);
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
    ///
    /// No other connection stands in for one that is closing, since its address may lead to a new release by now.
    pub(super) async fn learn(&self, path: &str, name: &str) -> Result<Option<Arc<Method>>, Status> {
        let Self { backend, replica, link } = self;
        let (names, began) = ([name.to_owned()].into(), Instant::now());
        while !backend.learn_types(&names).await {
            if began.elapsed() >= REDIAL_WAIT {
                return Err(self.unsaid(name));
            }
            sleep(PAUSE).await;
        }
        if !backend.schema().is_some_and(|schema| schema.has_message(name)) {
            return Ok(None);
        }
        match backend.describe_afresh(replica, link).await {
            Some(Description::Known(schema)) => Ok(schema.method(path).filter(|_| schema.has_message(name)).cloned()),
            _ => Err(self.unsaid(name)),
        }
    }
}

impl Describer for Process {
    fn describe<'a>(&'a self, path: &'a str, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Method>>, Status>> {
        self.learn(path, name).boxed()
    }
}
