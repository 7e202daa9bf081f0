//! What the gateway tells about its calls: metrics, spans, request ids, taps, the access log and the slow-call log.
//!
//! A [`CallSpan`] follows one call to the end of its answer. Unless a log, a tap or traces are on, it only counts the call.

mod access_log;
mod call_span;
mod delivery;
mod slow_log;
pub(crate) mod tap;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use arc_swap::ArcSwap;
use gateway_spec::ObservabilityConfig;
use gateway_transport::workers::PerWorker;
use tidegate_rpc::metrics::CallStats;
use tidegate_rpc::trace::Tracer;

use self::access_log::AccessLog;
pub use self::access_log::AccessLogError;
pub(crate) use self::call_span::CallSpan;
use self::slow_log::SlowLog;
use self::tap::Taps;

pub(crate) struct Observer {
    tracer: Tracer,
    logging: ArcSwap<Logging>,
    slow_log: SlowLog,
    pub(crate) taps: Arc<Taps>,
    /// The calls that ended before they had a back end.
    pub(crate) unrouted: PerWorker<Arc<CallStats>>,
    pub(crate) lines_dropped: Arc<AtomicU64>,
}

/// `[observability]`, as it is in force.
#[derive(Default)]
struct Logging {
    access_log: Option<AccessLog>,
    slow_call: Option<Duration>,
    request_ids: bool,
}

impl Observer {
    pub(crate) fn new(tracer: Tracer, workers: usize) -> Arc<Self> {
        Arc::new(Self {
            tracer,
            logging: ArcSwap::default(),
            slow_log: SlowLog::default(),
            taps: Taps::new(),
            unrouted: PerWorker::new(workers),
            lines_dropped: Arc::default(),
        })
    }

    /// Puts `config` in force, or changes nothing.
    pub(crate) async fn configure(&self, config: &ObservabilityConfig) -> Result<(), AccessLogError> {
        let access_log = match config.access_log.clone() {
            Some(path) => Some(AccessLog::open(path, self.lines_dropped.clone()).await?),
            None => None,
        };
        let slow_call = config.slow_call.map(|time| time.get());
        self.logging.store(Arc::new(Logging { access_log, slow_call, request_ids: config.request_ids }));
        Ok(())
    }

    /// Ends the logging, and gives the last lines a moment to be written.
    pub(crate) async fn close(&self) {
        let written = self.logging.swap(Arc::default()).access_log.as_ref().map(AccessLog::written);
        if let Some(written) = written {
            written.await;
        }
    }
}
