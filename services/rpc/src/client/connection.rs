//! One HTTP/2 connection: its handshake, and whether a call that failed on it can have run.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::Uri;
use http::uri::{Authority, Scheme};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tidegate_proto::handshake::v1::HandshakeRequest;
use tidegate_proto::handshake::v1::handshake_service_client::HandshakeServiceClient;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::handshake::role_name;
use crate::one_task::OneTask;
use crate::{Address, Body, Reason, Request, Response, Stream, http2, retry, status, version};

/// For a dial, and again for a handshake.
pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(3);

/// How one try of a call ended.
pub(crate) enum Attempt {
    /// The peer answered, well or with an error.
    Answered(Response),
    /// The call provably never ran, for this reason.
    NeverRan(String),
    /// The call never ran, and the peer may have said where the leader is.
    NotLeader(Option<Address>),
    /// The call was not sent, because the peer is not what the caller needs.
    Mismatched(Status),
    /// The call may have run, but its answer is lost.
    Lost(Status),
}

/// How soon a silent peer is noticed.
pub(super) enum Keepalive {
    Off,
    BetweenRoles,
    Outside,
}

/// The refusal, if any, that a handshake ended with.
type Verdict = Arc<OnceCell<Option<Status>>>;

pub(super) struct Connection {
    address: Arc<Address>,
    authority: Authority,
    sender: SendRequest<Body>,
    verdicts: Mutex<HashMap<&'static str, Verdict>>,
}

impl Connection {
    pub(super) async fn start(address: Address, stream: Stream, keepalive: Keepalive) -> io::Result<Self> {
        let (interval, limit) = match keepalive {
            Keepalive::Off => (None, 0),
            Keepalive::BetweenRoles => (Some(2), 3),
            Keepalive::Outside => (Some(15), 15),
        };
        let (task, spawner) = OneTask::new();
        let (sender, driver) = Builder::new(spawner)
            .timer(TokioTimer::new())
            .initial_stream_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_header_list_size(http2::MAX_HEADER_BYTES)
            .keep_alive_interval(interval.map(Duration::from_secs))
            .keep_alive_timeout(Duration::from_secs(limit))
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        tokio::spawn(task.run(driver.map(drop)));
        Ok(Self { authority: address.authority(), address: Arc::new(address), sender, verdicts: Mutex::default() })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    /// Confirms, once per connection, that the peer serves `service` in `cluster` at a version that we speak.
    pub(super) async fn confirm(self: &Arc<Self>, service: &'static str, cluster: &str) -> Result<(), Attempt> {
        let verdict = self.verdicts.lock().entry(service).or_default().clone();
        let verdict = match verdict.get() {
            Some(verdict) => verdict,
            None => {
                let shaking = Box::pin(verdict.get_or_try_init(|| self.shake_hands(service, cluster)));
                let silent = |_| format!("{} did not answer the handshake", self.address);
                timeout(CONNECT_LIMIT, shaking).await.map_err(silent).flatten().map_err(Attempt::NeverRan)?
            }
        };
        verdict.clone().map_or(Ok(()), |refusal| Err(Attempt::Mismatched(refusal)))
    }

    async fn shake_hands(self: &Arc<Self>, service: &str, cluster: &str) -> Result<Option<Status>, String> {
        let connection = self.clone();
        let transport = tower::service_fn(move |request| {
            let connection = connection.clone();
            async move {
                match connection.send(request).await {
                    Attempt::Answered(response) => Ok(response),
                    Attempt::NeverRan(cause) => Err(Status::unavailable(cause)),
                    Attempt::NotLeader(_) => Err(status::not_leader(None)),
                    Attempt::Mismatched(status) | Attempt::Lost(status) => Err(status),
                }
            }
        });
        // Any version will do here, since the connection may also carry calls that are forwarded for older peers.
        let versions = version::served(service);
        let (min_version, max_version) = (versions.min(), versions.max());
        let request = HandshakeRequest { service: service.to_owned(), min_version, max_version };
        let found = match HandshakeServiceClient::new(transport).handshake(request).await {
            Ok(answer) if answer.get_ref().cluster_name == cluster => return Ok(None),
            Ok(answer) => {
                let answer = answer.into_inner();
                let (role, other) = (role_name(answer.role()), answer.cluster_name);
                format!("a {role} of cluster {other:?}; check the address and --cluster")
            }
            Err(status) => match (status.code(), status::reason(&status)) {
                (Code::NotFound | Code::FailedPrecondition, Some(_)) => format!("that {}", status.message()),
                (Code::Unimplemented, None) => "a server that is not a Tidegate role; check the address".to_owned(),
                _ => return Err(format!("the handshake with {} failed: {}", self.address, status.message())),
            },
        };
        let message = format!("expected {service} of cluster {cluster:?} at {}, but found {found}", self.address);
        tracing::warn!("{message}");
        Ok(Some(Reason::HandshakeRefused.error(message)))
    }

    pub(super) async fn send(&self, mut request: Request) -> Attempt {
        let mut parts = request.uri().clone().into_parts();
        let scheme = if self.address.is_tls() { Scheme::HTTPS } else { Scheme::HTTP };
        (parts.scheme, parts.authority) = (Some(scheme), Some(self.authority.clone()));
        let Ok(uri) = Uri::from_parts(parts) else {
            return Attempt::Mismatched(Reason::PathMissing.error("a call needs a path"));
        };
        *request.uri_mut() = uri.clone();
        *request.version_mut() = http::Version::HTTP_2;
        match self.sender.clone().try_send_request(request).await {
            Ok(response) => self.answered(uri, response),
            Err(failure) if failure.message().is_some() || is_refusal(failure.error()) => {
                Attempt::NeverRan(format!("{}: {}", self.address, status::root_cause(failure.error())))
            }
            Err(failure) => Attempt::Lost(lost(&self.address, &uri, failure.error())),
        }
    }

    fn answered(&self, uri: Uri, mut response: http::Response<Incoming>) -> Attempt {
        let reason = Reason::in_headers(response.headers());
        if reason == Some(Reason::NotLeader) {
            return Attempt::NotLeader(status::leader_hint(response.headers()));
        }
        // The peer is closing this connection, and the next one presents our present certificate.
        if reason == Some(Reason::CertificateUntrusted) {
            return Attempt::NeverRan(format!("{} no longer trusts this connection's certificate", self.address));
        }
        // During an upgrade, another replica may speak the version.
        if reason == Some(Reason::VersionMismatch)
            && let Some(mismatch) = status::read(response.headers())
        {
            return Attempt::Mismatched(mismatch);
        }
        status::drop_malformed_details(response.headers_mut());
        let address = self.address.clone();
        Attempt::Answered(response.map(|body| {
            Body::new(body.map_err(move |error| lost(&address, &uri, &error)).map_frame(|mut frame| {
                if let Some(trailers) = frame.trailers_mut() {
                    status::drop_malformed_details(trailers);
                }
                frame
            }))
        }))
    }
}

fn is_refusal(error: &hyper::Error) -> bool {
    status::root_cause(error).downcast_ref().is_some_and(retry::is_refusal)
}

fn lost(address: &Address, uri: &Uri, error: &hyper::Error) -> Status {
    let (method, cause) = (uri.path(), status::root_cause(error));
    let message =
        format!("lost {address} during {method}: {cause}; the call may have run, so check before repeating it");
    Reason::ConnectionLost.error(message)
}
