//! The limits of the whole process, as calls see them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use gateway_spec::LimitsConfig;
use gateway_transport::body::Body;
use gateway_transport::quota::Quota;
use gateway_transport::stall;
use tidegate_rpc::Reason;
use tonic::Status;

#[derive(Default)]
pub struct Limits {
    max_metadata_size: AtomicUsize,
    max_replay_size_per_call: AtomicUsize,
    body_timeout_millis: AtomicU64,
    /// Bytes that wait for slow readers, and messages that are gathered whole.
    pub buffered: Arc<Quota>,
    /// Bytes of requests that are kept to be sent again.
    pub replay: Arc<Quota>,
}

impl Limits {
    pub fn set(&self, config: LimitsConfig) {
        self.max_metadata_size.store(config.max_metadata_size.get(), Relaxed);
        self.max_replay_size_per_call.store(config.max_replay_size_per_call.get(), Relaxed);
        self.body_timeout_millis.store(config.body_timeout.get().as_millis() as u64, Relaxed);
        self.buffered.set_limit(config.max_buffered_size.get());
        self.replay.set_limit(config.max_replay_size.get());
    }

    pub(crate) fn max_replay_size_per_call(&self) -> usize {
        self.max_replay_size_per_call.load(Relaxed)
    }

    /// For a request that is being gathered: `body`, which now fails if it stalls for `limits.body_timeout`.
    pub fn timed(&self, body: Body) -> Body {
        stall::timed(body, self.body_timeout())
    }

    pub(crate) fn stall_timer(&self) -> stall::StallTimer {
        stall::StallTimer::new(self.body_timeout())
    }

    fn body_timeout(&self) -> Duration {
        Duration::from_millis(self.body_timeout_millis.load(Relaxed))
    }

    /// Refuses metadata of `size` bytes if that is too much. `part` names it, as in "the request's metadata".
    pub fn check_metadata(&self, size: usize, part: &str) -> Result<(), Status> {
        let limit = self.max_metadata_size.load(Relaxed);
        if size <= limit {
            return Ok(());
        }
        let message =
            format!("{part} has {size} bytes, and the limit is {limit}; send less, or raise limits.max_metadata_size");
        Err(Reason::MetadataTooLarge.error(message))
    }
}
