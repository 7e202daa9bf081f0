//! Ends a call, stream and all, at its deadline or when the role stops.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::routes::Target;
use crate::body::interruptible;
use crate::deadline::{Deadline, INHERITED};
use crate::stage::{Next, Stage};
use crate::{Address, Reason, Request, Response};

/// How long a running call may take once the role is stopping.
pub(super) const GRACE: Duration = Duration::from_secs(2);
const RESUMABLE_GRACE: Duration = Duration::from_millis(100);

/// Holds the address that expiry errors name.
#[derive(Clone)]
pub(super) struct Deadlines(pub(super) Arc<Address>);

impl Stage for Deadlines {
    async fn call(self, mut request: Request, mut next: impl Next) -> Result<Response, Status> {
        let Some(deadline) = Deadline::from_headers(request.headers())? else { return next.call(request).await };
        request.extensions_mut().insert(deadline);
        let uri = request.uri().clone();
        let expiry = async move {
            sleep_until(deadline.at()).await;
            deadline.expired(uri.path(), &self.0)
        };
        interruptible(pin!(INHERITED.scope(deadline, next.call(request))), expiry).await
    }
}

#[derive(Clone)]
pub(super) struct Drain(pub(super) CancellationToken);

impl Stage for Drain {
    async fn call(self, request: Request, mut next: impl Next) -> Result<Response, Status> {
        let grace = if Target::of(&request).resumable { RESUMABLE_GRACE } else { GRACE };
        let stopped = async move {
            self.0.cancelled().await;
            sleep(grace).await;
            Reason::ShuttingDown.error("this process is stopping; call again")
        };
        interruptible(pin!(next.call(request)), stopped).await
    }
}
