//! A call's side of the taps.

use std::collections::BTreeMap;
use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use bytes::Bytes;
use gateway_proxy::upstream::{Backend, Call};
use gateway_transcode::compression::Encoding;
use gateway_transcode::redacted::HIDDEN;
use gateway_transcode::schema::Method;
use gateway_transcode::{AnsweredBy, Converted};
use gateway_transport::body::{Body, Relay};
use gateway_transport::metadata;
use gateway_transport::quota::Quota;
use http::{HeaderMap, Request, Response};
use http_body::{Body as _, Frame};
use parking_lot::Mutex;
use tidegate_proto::gateway::v1::TappedCall;
use tidegate_rpc::{Reason, credentials, status};
use tokio::time::Instant;
use tonic::Status;

use super::{Recording, Side, Tap, Taps};
use crate::observe::access_log::logged_path;

const MAX_ERROR_CHARACTERS: usize = 1000;

/// The recordings of one call.
#[derive(Clone)]
pub(crate) struct Watch(Vec<(Arc<Tap>, Arc<Mutex<Recording>>)>);

impl Taps {
    /// `None` if no tap wants the call, or has room for it.
    pub(crate) fn watch<B>(&self, request: &Request<B>, protocol: &str, started: Instant) -> Option<Box<Watch>> {
        let (open, path, mut call) = (self.open.load(), request.uri().path(), None);
        let recordings = open.iter().filter(|tap| tap.filter.method.matches(path)).filter_map(|tap| {
            let shares = tap.room.take(1).and_then(|it| Some([it, tap.bytes.take(metadata::size(request.headers()))?]));
            let Some(shares) = shares else {
                tap.dropped.fetch_add(1, Relaxed);
                return None;
            };
            let call = call.get_or_insert_with(|| TappedCall {
                method: logged_path(path),
                protocol: protocol.to_owned(),
                start_time: Some((SystemTime::now() - started.elapsed()).into()),
                metadata: self.shown(request.headers()),
                ..TappedCall::default()
            });
            let recording = Arc::new(Mutex::new(Recording::new(call.clone(), started, tap.bytes.clone(), shares)));
            if tap.filter.codes.is_empty() && tap.filter.backend.is_none() {
                tap.waiting.lock().push(recording.clone());
            }
            Some((tap.clone(), recording))
        });
        Some(recordings.collect::<Vec<_>>()).filter(|all| !all.is_empty()).map(|all| Box::new(Watch(all)))
    }

    fn shown(&self, headers: &HeaderMap) -> BTreeMap<String, String> {
        let secrets = self.secrets.load();
        let entry = |name: &http::HeaderName| {
            let values = headers.get_all(name).iter();
            let is_secret = secrets.contains(name) || credentials::may_be_one(name.as_str());
            let texts = values.map(|it| if is_secret { HIDDEN.into() } else { String::from_utf8_lossy(it.as_bytes()) });
            (name.to_string(), texts.collect::<Vec<_>>().join(", "))
        };
        headers.keys().map(entry).collect()
    }
}

impl Watch {
    pub(crate) fn note(&self, change: impl Fn(&mut TappedCall)) {
        self.0.iter().for_each(|(_, recording)| change(&mut recording.lock().call));
    }

    pub(crate) fn routed(&mut self, backend: &Arc<Backend>) {
        self.0.retain(|(tap, _)| tap.filter.backend.as_ref().is_none_or(|name| name == backend.name()));
        for (tap, recording) in &self.0 {
            recording.lock().backend = Some(backend.clone());
            if tap.filter.codes.is_empty() && tap.filter.backend.is_some() {
                tap.waiting.lock().push(recording.clone());
            }
        }
    }

    pub(crate) fn follow(&self, call: &mut Call) {
        self.0.iter().for_each(|(_, recording)| recording.lock().progress = call.follow());
    }

    /// Makes the body of `request` leave copies of its messages.
    pub(crate) fn copy_request(&self, request: &mut Request<Body>) {
        let (body, method) = (take(request.body_mut()), request.extensions().get().map(|Converted { by, .. }| by));
        *request.body_mut() = self.copy(Side::Request, request.headers(), method, body);
    }

    pub(crate) fn copy_reply(&self, response: &mut Response<Body>) {
        let body = take(response.body_mut());
        let method = response.extensions().get().map(|AnsweredBy { method, .. }| method);
        *response.body_mut() = self.copy(Side::Reply, response.headers(), method, body);
    }

    fn copy(&self, side: Side, headers: &HeaderMap, method: Option<&Arc<Method>>, body: Body) -> Body {
        if body.is_end_stream() || self.0.is_empty() {
            return body;
        }
        self.0.iter().for_each(|(_, recording)| recording.lock().methods[side as usize] = method.cloned());
        Body::relayed(Copying { body, side, encoding: Encoding::of(headers), watch: self.clone() })
    }

    pub(crate) fn end(self, ending: &Status) {
        // These quote the request, and so perhaps a field that is to be hidden.
        let error = match Reason::of(ending) {
            Some(reason @ (Reason::JsonInvalid | Reason::ParameterInvalid)) => reason.name().to_owned(),
            _ => ending.message().chars().take(MAX_ERROR_CHARACTERS).collect(),
        };
        for (tap, shared) in self.0 {
            let mut recording = shared.lock();
            (recording.call.code, recording.call.error) = (status::code_name(ending.code()).to_owned(), error.clone());
            recording.call.duration = recording.started.elapsed().try_into().ok();
            let fits_backend = tap.filter.backend.is_none() || recording.backend.is_some();
            drop(recording);
            if fits_backend && tap.filter.codes.contains(&ending.code()) {
                tap.waiting.lock().push(shared);
            }
        }
    }
}

struct Copying {
    body: Body,
    side: Side,
    encoding: Encoding,
    watch: Watch,
}

impl Relay for Copying {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(chunk) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            self.watch.0.iter().for_each(|(_, recording)| recording.lock().take_in(self.side, self.encoding, chunk));
        }
        Poll::Ready(frame)
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        self.body.poll_stalled(cx, buffered)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
