//! The counts and durations of one kind of call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tonic::Code;

use super::{Histogram, Report};
use crate::status::code_name;

/// The `service` and `method` of every call to a method that is not known, so that callers cannot make up labels.
pub const UNKNOWN: &str = "unknown";

/// The `service` and `method` labels for a path such as `/package.Service/Method`.
pub fn method_labels(path: &str) -> (&str, &str) {
    path.strip_prefix('/').and_then(|path| path.split_once('/')).unwrap_or((UNKNOWN, UNKNOWN))
}

/// The names under which [`CallStats`] are reported, each with its help text.
pub struct CallMetrics {
    /// A counter, by `code`.
    pub calls: (&'static str, &'static str),
    /// A histogram.
    pub duration: (&'static str, &'static str),
}

/// Calls that have ended. Recording one is three atomic additions.
#[derive(Debug, Default)]
pub struct CallStats {
    pub(super) by_code: [AtomicU64; Code::Unauthenticated as usize + 1],
    pub(super) duration: Histogram,
}

impl CallStats {
    /// Counts a call.
    pub fn record(&self, code: Code, duration: Duration) {
        self.by_code[code as usize].fetch_add(1, Relaxed);
        self.duration.observe(duration);
    }

    /// Reports the codes that have occurred, and nothing for a method that was never called.
    pub fn report(&self, report: &mut Report, metrics: &CallMetrics, labels: &[(&'static str, &str)]) {
        let counts = (0..).map(Code::from_i32).zip(self.by_code.iter().map(|count| count.load(Relaxed)));
        let mut called = false;
        for (code, count) in counts.filter(|(_, count)| *count > 0) {
            report.counter(metrics.calls.0, metrics.calls.1, &[labels, &[("code", code_name(code))]].concat(), count);
            called = true;
        }
        if called {
            report.histogram(metrics.duration.0, metrics.duration.1, labels, &self.duration);
        }
    }
}
