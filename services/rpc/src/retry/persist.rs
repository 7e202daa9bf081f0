//! Repeats a call through an outage, with tower's own retry layer.

use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};
use tonic::{Code, Status};
use tower::retry::Policy;
use tower::{ServiceBuilder, ServiceExt};

use super::Backoff;

/// Calls `send` until it succeeds, fails with a code outside `codes`, or fails after `limit`.
///
/// It sits above the generated client, so it also covers an answer that is cut short. The call must be safe to repeat,
/// and its channel must be [`without_repeats`](crate::Channel::without_repeats), or the two would multiply.
pub fn persist<A: Send, F: Future<Output = Result<A, Status>> + Send>(
    limit: Duration,
    codes: &'static [Code],
    send: impl Fn() -> F + Clone + Send,
) -> impl Future<Output = Result<A, Status>> + Send {
    let policy = Persistence { until: Instant::now() + limit, codes, backoff: Backoff::between_roles() };
    ServiceBuilder::new().retry(policy).service_fn(move |()| send()).oneshot(())
}

#[derive(Clone)]
struct Persistence {
    until: Instant,
    codes: &'static [Code],
    backoff: Backoff,
}

impl<A> Policy<(), A, Status> for Persistence {
    type Future = Sleep;

    fn retry(&mut self, (): &mut (), outcome: &mut Result<A, Status>) -> Option<Sleep> {
        let may_pass = outcome.as_ref().is_err_and(|failure| self.codes.contains(&failure.code()));
        (may_pass && Instant::now() < self.until).then(|| sleep(self.backoff.next_delay()))
    }

    fn clone_request(&mut self, (): &()) -> Option<()> {
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(20);

    async fn last_of(codes: impl Iterator<Item = Code> + Send) -> Code {
        let codes = Mutex::new(codes);
        let send = || std::future::ready(Err::<(), _>(Status::new(codes.lock().next().unwrap(), "")));
        persist(LIMIT, &[Code::Unavailable], send).await.unwrap_err().code()
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_listed_codes_are_repeated_and_only_until_the_limit() {
        let started = Instant::now();
        assert_eq!(last_of([Code::Unavailable, Code::Unavailable, Code::Aborted].into_iter()).await, Code::Aborted);
        assert!(started.elapsed() < Duration::from_millis(60));
        assert_eq!(last_of(std::iter::repeat(Code::Unavailable)).await, Code::Unavailable);
        assert!((20..22).contains(&started.elapsed().as_secs()));
    }
}
