//! The gateway's figures at a scrape.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gateway_proxy::security::Providers;
use gateway_proxy::upstream::{Backend, Health};
use tidegate_rpc::metrics::{CallMetrics, CallStats, Report, method_labels};

use crate::state::State;

const CALLS: CallMetrics = CallMetrics {
    calls: ("tidegate_gateway_calls_total", "Calls for back ends that have ended, by what the caller was told."),
    duration: ("tidegate_gateway_call_duration_seconds", "The time from the start of a call to the end of its answer."),
};

const DELIVERIES: CallMetrics = CallMetrics {
    calls: ("tidegate_gateway_deliveries_total", "Attempts at durable calls, by how they ended."),
    duration: ("tidegate_gateway_delivery_duration_seconds", "The time that such an attempt takes."),
};

/// Adds the gateway's figures to those of its process.
pub(crate) fn report_to_metrics(state: &Arc<State>) {
    // The state holds the metrics.
    let weak = Arc::downgrade(state);
    state.node.metrics.add(move |report| {
        if let Some(state) = weak.upgrade() {
            gateway(report, &state);
        }
    });
}

fn gateway(report: &mut Report, state: &State) {
    let snapshot = state.snapshot.load_full();
    snapshot.backends().for_each(|(one, _)| backend(report, one));
    key_urls(report, &snapshot.settings.providers);
    state.observer.unrouted.iter().for_each(|stats| calls(report, &CALLS, "", "", stats));

    let help = "Lines of the access log that were lost because it was too slow, or could not be written.";
    report.counter("tidegate_gateway_access_log_dropped_total", help, &[], state.observer.lines_dropped.load(Relaxed));
    let limits = &state.environment.limits;
    report.gauge("tidegate_gateway_buffered_bytes", "Bytes that wait for slow readers.", &[], limits.buffered.used());
    let help = "Bytes of requests that are kept to be sent again.";
    report.gauge("tidegate_gateway_replay_bytes", help, &[], limits.replay.used());

    let config = state.report.lock();
    let help = "1 while the configuration file is refused, and an older one is in force.";
    report.gauge("tidegate_gateway_config_refused", help, &[], config.error.is_some());
    for port in &config.listeners {
        let labels = [("listener", &*port.address.to_string())];
        report.gauge("tidegate_gateway_connections", "Callers' open connections.", &labels, port.connections.used());
    }
}

fn key_urls(report: &mut Report, providers: &Providers) {
    let expired = providers.key_urls().filter(|url| url.is_expired()).count();
    let stale = providers.key_urls().filter_map(|url| url.problem()).count().saturating_sub(expired);
    let help = "JWKS URLs whose last fetch gave no keys, by the state of the keys that they last gave.";
    for (state, count) in [("stale", stale), ("expired", expired)] {
        report.gauge("tidegate_gateway_failing_jwks_urls", help, &[("state", state)], count);
    }
}

fn backend(report: &mut Report, backend: &Backend) {
    let (labels, stats, replicas) = ([("backend", backend.name())], &backend.stats, backend.replicas());
    stats.calls.for_each(|path, stats| calls(report, &CALLS, backend.name(), path, stats));
    stats.deliveries.for_each(|path, stats| calls(report, &DELIVERIES, backend.name(), path, stats));
    for (name, help, count) in [
        ("tidegate_gateway_retries_total", "Attempts after a call's first, hedges included.", &stats.retries),
        ("tidegate_gateway_ejections_total", "Times that a replica was ejected for its failures.", &stats.ejections),
    ] {
        report.counter(name, help, &labels, count.load(Relaxed));
    }
    let healthy = replicas.iter().filter(|replica| replica.health().0 == Health::Serving && !replica.is_ejected());
    for (name, help, count) in [
        ("tidegate_gateway_replicas", "The replicas of a back end.", replicas.len()),
        ("tidegate_gateway_unresolved_names", "Its host names that cannot be resolved.", backend.unresolved().len()),
        ("tidegate_gateway_healthy_replicas", "Replicas that are serving and not ejected.", healthy.count()),
        ("tidegate_gateway_backend_calls", "Calls in flight to a back end.", backend.calls()),
        ("tidegate_gateway_backend_queued_calls", "Calls that wait for a place at a back end.", backend.queued()),
    ] {
        report.gauge(name, help, &labels, count);
    }
}

fn calls(report: &mut Report, metrics: &CallMetrics, backend: &str, path: &str, stats: &CallStats) {
    let (service, method) = method_labels(path);
    stats.report(report, metrics, &[("backend", backend), ("service", service), ("method", method)]);
}
