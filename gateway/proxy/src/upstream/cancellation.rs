//! Tells a server that is stopping from a handler that answers CANCELLED.
//!
//! As it stops, a server built on gRPC's C core (Python, C++, Ruby) answers CANCELLED to the calls that no handler has
//! taken up yet. Only the GOAWAY that comes with those answers sets them apart.

use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// How long after the answer the GOAWAY may come.
const GOAWAY_LAG: Duration = Duration::from_millis(500);

/// An extension of a response that is CANCELLED and nothing else. It holds the retirement of its connection.
#[derive(Clone)]
pub struct Cancellation(pub(super) CancellationToken);

impl Cancellation {
    pub async fn came_from_shutdown(self) -> bool {
        timeout(GOAWAY_LAG, self.0.cancelled()).await.is_ok()
    }
}
