//! A process's Prometheus metrics.
//!
//! Code that is measured keeps plain atomics, or only the state that it has anyway. Names and labels are put on them
//! at a scrape, by the sources that were added here, so a call never pays for a label.

mod calls;
mod histogram;
mod report;
mod totals;

use std::sync::Arc;
use std::time::SystemTime;

use http::HeaderValue;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use parking_lot::Mutex;

pub use self::calls::{CallMetrics, CallStats, UNKNOWN, method_labels};
pub use self::histogram::Histogram;
pub use self::report::Report;
pub use self::totals::CallTotals;

/// Where every role serves [`Metrics::page`].
pub const PAGE: &str = "/_tidegate/metrics";

type Source = Arc<dyn Fn(&mut Report) + Send + Sync>;

/// The figures of every role in a process. Clones share them.
#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Vec<Source>>>);

impl Default for Metrics {
    fn default() -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let metrics = Self(Arc::default());
        metrics.add(move |report| {
            let version = [("version", env!("CARGO_PKG_VERSION"))];
            report.gauge("tidegate_build_info", "Always 1, labelled with the program's version.", &version, 1);
            report.gauge("process_start_time_seconds", "When this process started, in Unix time.", &[], started);
        });
        metrics
    }
}

impl Metrics {
    /// Calls `source` at every scrape, for the life of the process. It must not wait.
    pub fn add(&self, source: impl Fn(&mut Report) + Send + Sync + 'static) {
        self.0.lock().push(Arc::new(source));
    }

    /// Every figure as it stands, in Prometheus's text format.
    pub fn text(&self) -> String {
        let sources = self.0.lock().clone();
        let mut report = Report::default();
        for source in sources {
            source(&mut report);
        }
        report.into_text()
    }

    /// The answer to a scrape.
    pub fn page(&self) -> http::Response<String> {
        let mut response = http::Response::new(self.text());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn samples(metrics: &Metrics, name: &str) -> Vec<String> {
        metrics.text().lines().filter(|line| line.starts_with(name)).map(str::to_owned).collect()
    }

    #[test]
    fn sources_share_a_family_and_equal_labels_add_up() {
        let metrics = Metrics::default();
        for (role, count) in [("a", 1), ("b", 2), ("a", 4)] {
            metrics.add(move |report| report.counter("x_total", "Things.", &[("role", role)], count));
        }
        assert_eq!(samples(&metrics, "x_"), [r#"x_total{role="a"} 5"#, r#"x_total{role="b"} 2"#]);
        assert_eq!(samples(&metrics, "# TYPE x_"), ["# TYPE x_total counter"]);
    }

    #[test]
    fn a_label_cannot_add_a_line() {
        let metrics = Metrics::default();
        metrics.add(|report| report.gauge("x", "Things.", &[("queue", "a\"} 1\nx{b=\"\\")], 3));
        assert_eq!(samples(&metrics, "x"), [r#"x{queue="a\"} 1\nx{b=\"\\"} 3"#]);
    }

    #[test]
    fn a_bucket_includes_its_bound() {
        let histogram = Histogram::default();
        for micros in [1000, 1001, 100_000_000] {
            histogram.observe(Duration::from_micros(micros));
        }
        let metrics = Metrics::default();
        metrics.add(move |report| report.histogram("x_seconds", "Time.", &[], &histogram));
        let samples = samples(&metrics, "x_");
        for expected in [
            r#"x_seconds_bucket{le="0.0005"} 0"#,
            r#"x_seconds_bucket{le="0.001"} 1"#,
            r#"x_seconds_bucket{le="0.0025"} 2"#,
            r#"x_seconds_bucket{le="+Inf"} 3"#,
            "x_seconds_sum 100.002001",
            "x_seconds_count 3",
        ] {
            assert!(samples.iter().any(|sample| sample == expected), "no {expected} in {samples:#?}");
        }
    }
}
