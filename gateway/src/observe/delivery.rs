//! Follows one delivery of a durable call.

use std::sync::Arc;
use std::time::SystemTime;

use gateway_proxy::upstream::{Backend, Call};
use gateway_transport::body::Body;
use gateway_transport::metadata::{ATTEMPT, CALLER, JOB};
use http::{HeaderName, Request, Response};
use tidegate_rpc::status;
use tidegate_rpc::trace::Context;
use tokio::time::Instant;
use tonic::{Code, Status};

use super::Observer;
use super::access_log::{Entry, logged_path};
use super::tap::Watch;

/// Records its delivery when it is dropped, so one that was cancelled counts too.
pub(crate) struct DeliverySpan<'a> {
    observer: &'a Observer,
    backend: &'a Arc<Backend>,
    path: &'a str,
    is_described: bool,
    started: Instant,
    code: Code,
    /// Only while a log is on.
    entry: Option<Box<Entry>>,
    /// Only while a tap wants it.
    watch: Option<Box<Watch>>,
}

impl Observer {
    /// `is_described` says that a schema has had the method at `path`.
    pub(crate) fn begin_delivery<'a, B>(
        &'a self,
        backend: &'a Arc<Backend>,
        (path, is_described): (&'a str, bool),
        request: &Request<B>,
    ) -> DeliverySpan<'a> {
        let logging = self.logging.load();
        let text = |name: HeaderName| Some(String::from_utf8_lossy(request.headers().get(name)?.as_bytes()).into());
        let entry = (logging.access_log.is_some() || logging.slow_call.is_some()).then(|| {
            let context = Context::from_headers(request.headers());
            Box::new(Entry {
                time: SystemTime::now(),
                method: logged_path(path),
                code: "",
                duration_ms: 0.0,
                protocol: "delivery",
                backend: Some(backend.name().to_owned()),
                peer: None,
                client: None,
                web: None,
                caller: text(CALLER),
                job: text(JOB),
                attempt: text(ATTEMPT).and_then(|number: String| number.parse().ok()),
                error: None,
                request_id: context.request_id().map(str::to_owned),
                trace_id: context.parent().map(|parent| format!("{:032x}", parent.trace_id)),
            })
        });
        let started = Instant::now();
        let mut watch = self.taps.any().then(|| self.taps.watch(request, "delivery", started)).flatten();
        if let Some(watch) = &mut watch {
            watch.note(|call| {
                (call.caller, call.job_id) = (text(CALLER).unwrap_or_default(), text(JOB).unwrap_or_default())
            });
            watch.routed(backend);
        }
        DeliverySpan { observer: self, backend, path, is_described, started, code: Code::Cancelled, entry, watch }
    }
}

impl DeliverySpan<'_> {
    /// Lets a tap see where `call` goes, and its request.
    pub(crate) fn follow(&self, call: &mut Call) {
        if let Some(watch) = &self.watch {
            watch.follow(call);
            watch.copy_request(&mut call.request);
        }
    }

    /// Lets a tap see the reply.
    pub(crate) fn answered(&self, response: &mut Response<Body>) {
        self.watch.iter().for_each(|watch| watch.copy_reply(response));
    }

    /// With the back end's answer, or Tidegate's own error.
    pub(crate) fn ends_with(&mut self, ending: &Status) {
        self.code = ending.code();
        if let Some(watch) = self.watch.take() {
            watch.end(ending);
        }
        if let Some(entry) = &mut self.entry {
            entry.error = status::reason(ending).map(str::to_owned);
        }
    }
}

impl Drop for DeliverySpan<'_> {
    fn drop(&mut self) {
        let duration = self.started.elapsed();
        self.backend.stats.deliveries.record(self.path, self.is_described, self.code, duration);
        if let Some(watch) = self.watch.take() {
            watch.end(&Status::cancelled(""));
        }
        let Some(mut entry) = self.entry.take() else { return };
        (entry.code, entry.duration_ms) = (status::code_name(self.code), duration.as_micros() as f64 / 1e3);
        let logging = self.observer.logging.load();
        if logging.slow_call.is_some_and(|limit| duration >= limit) {
            self.observer.slow_log.write(&entry);
        }
        if let Some(log) = &logging.access_log {
            log.write(*entry);
        }
    }
}
