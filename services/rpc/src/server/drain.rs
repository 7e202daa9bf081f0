//! Ends a call, stream and all, when the role stops.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::routes::Target;
use crate::body::interruptible;
use crate::stage::Next;
use crate::{Reason, Request, Response};

/// How long a running call may take once the role is stopping.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// A call that its caller can take up again elsewhere need not hold up a shutdown.
pub(super) const RESUMABLE_GRACE: Duration = Duration::from_millis(100);

pub(super) async fn until_stopped(
    shutdown: Arc<CancellationToken>,
    request: Request,
    mut next: impl Next,
) -> Result<Response, Status> {
    let Some(grace) = Target::of(&request).grace else { return next.call(request).await };
    let stopped = async move {
        shutdown.cancelled().await;
        sleep(grace).await;
        Reason::ShuttingDown.error("this process is stopping; call again")
    };
    interruptible(pin!(next.call(request)), stopped).await
}
