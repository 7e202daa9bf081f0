//! Waits for conditions.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

/// How long a test waits before it fails. It measures nothing, so it allows for a very busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `check` until it succeeds, and panics with its last error if it never does.
pub async fn eventually<T, E: Debug>(what: &str, mut check: impl AsyncFnMut() -> Result<T, E>) -> T {
    let give_up = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(5);
    loop {
        match within_patience(what, check()).await {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < give_up, "gave up waiting for {what}: {error:?}"),
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Panics if `future` hangs.
pub async fn within_patience<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
