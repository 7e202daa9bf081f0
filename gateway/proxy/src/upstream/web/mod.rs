//! Takes a request to a web back end. Replicas are chosen, counted and ejected as those for gRPC are.

mod download;
mod head;
pub(super) mod monitor;
pub(super) mod pool;
mod replay;
mod upload;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};
use std::time::Duration;

use gateway_spec::{Protocol, RouteConfig};
use gateway_transport::body::Body;
use gateway_transport::{NoResponse, Tunnel, WantsWebSocket, WebBody, WebConnection, metadata};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use tidegate_rpc::Reason;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tonic::{Code, Status};

use self::download::{Download, Held};
use self::replay::Replay;
use self::upload::Upload;
use super::backend::Backend;
use super::condition::MAX_REDIAL_PAUSE;
use super::lease::Needs;
use super::load::Load;
use super::settings::BackendSettings;

const MAX_ATTEMPTS: u32 = 3;

/// Sends what `decide_web` has let through. `is_tls` says how it came. Errors name no address, since anyone may see them.
pub async fn send(
    mut request: Request<Body>,
    route: &RouteConfig,
    backend: &Arc<Backend>,
    caller: Option<HeaderValue>,
    is_tls: bool,
) -> Result<Response<Body>, Status> {
    head::prepare(&mut request, route, caller, is_tls)?;
    let config = backend.config();
    let mut exchange = Exchange {
        needs: Needs::new(request.headers(), &config, route.wait_for_ready),
        uri: request.uri().clone(),
        end: route.timeout.map(|timeout| Instant::now() + timeout.get()),
        is_websocket: request.extensions().get::<WantsWebSocket>().is_some(),
        is_safe: request.method().is_safe() && route.idempotent != Some(false),
        route,
        backend,
        config,
    };
    let Some(end) = exchange.end else { return exchange.run(request).await };
    timeout_at(end, Box::pin(exchange.run(request))).await.unwrap_or_else(|_| {
        let name = backend.name();
        Err(Reason::BackendTimeout.error(format!("back end {name} did not answer within its route's timeout")))
    })
}

/// The code under which a response is counted.
pub fn code_of(status: StatusCode) -> Code {
    match status.as_u16() {
        ..400 => Code::Ok,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 | 410 => Code::NotFound,
        409 => Code::Aborted,
        429 => Code::ResourceExhausted,
        400..=499 => Code::InvalidArgument,
        501 => Code::Unimplemented,
        502 | 503 => Code::Unavailable,
        504 => Code::DeadlineExceeded,
        _ => Code::Internal,
    }
}

struct Exchange<'a> {
    route: &'a RouteConfig,
    backend: &'a Arc<Backend>,
    config: Arc<BackendSettings>,
    needs: Needs,
    uri: Uri,
    end: Option<Instant>,
    is_websocket: bool,
    /// Its HTTP method changes nothing, so it may run twice.
    is_safe: bool,
}

impl Exchange<'_> {
    async fn run(&mut self, mut request: Request<Body>) -> Result<Response<Body>, Status> {
        let backend = self.backend;
        let upload = Upload::start(request.body_mut(), backend.limits());
        let replay = (upload.is_some() && self.config.protocol == Protocol::Http2)
            .then(|| Replay::new(std::mem::take(request.body_mut()), backend.limits()));
        if let Some(body) = replay.as_ref().and_then(Replay::body) {
            *request.body_mut() = body;
        }
        let permit = match backend.try_admit() {
            Some(permit) => permit,
            None => Box::pin(backend.clone().admit()).await?,
        };
        let (mut attempt, expects_body) = (1, head::expects_body(request.method()));
        loop {
            let may_repeat = self.is_safe && upload.is_none() && attempt < MAX_ATTEMPTS;
            let (mut load, mut connection, is_reused) = self.connect(may_repeat).await?;
            head::address(&mut request, &self.uri, &load.replica, &self.config, connection.is_http2());
            let spare = (may_repeat || connection.is_http2()).then(|| copy_of(&request));
            load.sent(self.uri.path());
            let failure = match self.await_response(connection.send(request), &mut load, upload.as_ref()).await? {
                Ok(response) => {
                    let is_clean = upload.is_none() || (expects_body && response.status().is_success());
                    return self.relay(response, Held { connection, is_clean, load, upload, _permit: permit }).await;
                }
                Err(failure) => failure,
            };
            let of_caller = upload.as_ref().and_then(Upload::fault);
            // Healthy servers close connections that have been idle, and those of uploads that they do not want.
            if failure.never_ran || is_reused || upload.is_some() {
                load.excuse()
            } else {
                load.ended(Code::Unavailable)
            }
            of_caller.map_or(Ok(()), Err)?;
            let is_free = failure.never_ran && attempt < MAX_ATTEMPTS;
            let has_budget = || backend.budget.spend(self.config.retry_budget, backend.calls(), Instant::now());
            let anew = || match &upload {
                Some(_) => spare.zip(replay.as_ref()?.body()).map(|(head, body)| head.map(|_| body)),
                None => spare,
            };
            request = match failure.unsent.or_else(anew) {
                Some(again) if is_free || (may_repeat && has_budget()) => again,
                _ => {
                    let outcome = if failure.never_ran { "did not run" } else { "may have run" };
                    let message = format!(
                        "back end {} gave no response ({}); the request {outcome}",
                        backend.name(),
                        failure.cause
                    );
                    return Err(Reason::ConnectionLost.error(message));
                }
            };
            if is_reused {
                // The others are as old, and the server may have restarted.
                load.replica.web_pools.here().clear();
            }
            self.needs.tried.push(load.replica.clone());
            backend.stats.retries.fetch_add(1, Relaxed);
            attempt += 1;
        }
    }

    /// A replica, a connection to it, and whether that has been used before. Nothing has been sent, so any may be tried.
    async fn connect(&self, may_repeat: bool) -> Result<(Load, WebConnection, bool), Status> {
        let (started, mut failed) = (Instant::now(), Vec::new());
        loop {
            let was_resolving = self.backend.replicas().is_empty() && self.backend.is_resolving();
            let Some(load) = self.backend.choose(&self.config, &self.needs, &failed) else {
                if !self.route.wait_for_ready
                    && (!was_resolving || started.elapsed() > self.config.connect_timeout.get())
                {
                    let message = format!(
                        "no replica of back end {} can take this; `tidegate status` says why",
                        self.backend.name()
                    );
                    return Err(Reason::NoReplica.error(message));
                }
                Box::pin(sleep(MAX_REDIAL_PAUSE)).await;
                failed.clear();
                continue;
            };
            let pool = load.replica.web_pools.here();
            if let Some(connection) = (!self.is_websocket).then(|| pool.take(may_repeat, started)).flatten() {
                return Ok((load, connection, true));
            }
            let was_down = load.replica.is_down();
            let dialled = Box::pin(load.replica.dial_web(self.is_websocket)).await;
            if was_down != dialled.is_none() {
                load.replica.recheck.notify_one();
            }
            let Some(connection) = dialled else {
                failed.push(load.replica.clone());
                continue;
            };
            if let Some(shared) = connection.share() {
                load.replica.web_pools.here().keep(shared);
            }
            return Ok((load, connection, false));
        }
    }

    /// Gives up once `response_timeout` has passed since the request last moved.
    async fn await_response(
        &self,
        sent: impl Future<Output = Result<Response<WebBody>, NoResponse>>,
        load: &mut Load,
        upload: Option<&Upload>,
    ) -> Result<Result<Response<WebBody>, NoResponse>, Status> {
        let limit: Duration = self.config.response_timeout.get();
        let (mut sent, mut timer) = (pin!(sent), pin!(sleep_until(Instant::now() + limit)));
        let answered = poll_fn(|cx| {
            if let Poll::Ready(outcome) = sent.as_mut().poll(cx) {
                return Poll::Ready(Some(outcome));
            }
            load.poll_reminder(cx);
            loop {
                ready!(timer.as_mut().poll(cx));
                match upload.and_then(Upload::last_moved).map(|moved| moved + limit) {
                    Some(later) if later > Instant::now() => timer.as_mut().reset(later),
                    _ => return Poll::Ready(None),
                }
            }
        });
        answered.await.ok_or_else(|| {
            let (name, limit) = (self.backend.name(), humantime::format_duration(limit));
            Reason::BackendTimeout
                .error(format!("back end {name} did not answer within its response_timeout of {limit}"))
        })
    }

    async fn relay(&self, mut response: Response<WebBody>, mut held: Held) -> Result<Response<Body>, Status> {
        held.load.got_headers();
        held.load.ended(code_of(response.status()));
        let mut tunnel = None;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if self.is_websocket {
                tunnel = Box::pin(WebBody::tunnel(&mut response, self.config.idle_timeout.get(), self.end)).await;
            }
            if tunnel.is_none() {
                let message = format!("back end {} has switched protocols unasked", self.backend.name());
                return Err(Reason::ConnectionLost.error(message));
            }
        }
        let (mut head, body) = response.into_parts();
        let fits =
            self.backend.limits().check_metadata(metadata::size(&head.headers), "the back end's response's head");
        fits.map_err(|error| Reason::ConnectionLost.error(error.message()))?;
        head::prepare_response(&mut head, self.route).map_err(|fault| {
            Reason::ConnectionLost.error(format!("back end {} has answered with {fault}", self.backend.name()))
        })?;
        let mut response = Response::from_parts(head, Body::empty());
        if let Some(tunnel) = tunnel {
            tunnel.attach(&mut response);
            Tunnel::hold(&response, (held.load, held._permit));
        } else if body.is_end_stream() {
            held.release();
        } else {
            *response.body_mut() = Body::relayed(Download::new(body, held, self.end));
        }
        Ok(response)
    }
}

fn copy_of(request: &Request<Body>) -> Request<Body> {
    let mut copy = metadata::head_of(request).map(|()| Body::empty());
    *copy.method_mut() = Method::clone(request.method());
    copy
}
