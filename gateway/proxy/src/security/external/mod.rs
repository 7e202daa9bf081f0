//! Asks an authorization server about each call, by Envoy's API.

mod answer;
mod messages;

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use gateway_spec::ExternalConfig;
use gateway_transport::metadata;
use http::header::{CONTENT_LENGTH, COOKIE};
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use tidegate_rpc::tls::Connector;
use tidegate_rpc::{Channel, Idempotent, Identity, Peers, Reason, Refusal};
use tonic_prost::ProstCodec;

use self::messages::{
    Address, AttributeContext, CheckRequest, CheckResponse, HttpRequest, Peer, SocketAddress, TimedRequest,
};
use super::Evidence;
use super::provider::Verified;
use crate::edits::remove_tokens;

const SERVICE: &str = "envoy.service.auth.v3.Authorization";
const CHECK: &str = "/envoy.service.auth.v3.Authorization/Check";
/// Room for a page that explains a denial.
const MAX_ANSWER_BYTES: usize = 256 << 10;

pub struct External {
    config: ExternalConfig,
    channel: Channel,
    /// Why the last question got no answer, if it got none.
    failure: Mutex<Option<String>>,
}

impl External {
    /// It connects only once it is asked.
    pub fn new(config: ExternalConfig, connector: Option<Connector>) -> Self {
        let identity = Identity::default();
        let peers = connector.map_or_else(|| Peers::new(identity.clone()), |it| Peers::with_tls(identity.clone(), it));
        let channel = peers.channel(SERVICE, [config.address.0.clone()]).timeout(config.timeout());
        Self { config, channel, failure: Mutex::default() }
    }

    pub(super) fn problem(&self) -> Option<String> {
        let address = &self.config.address.0;
        self.failure.lock().as_ref().map(|cause| format!("the authorization server at {address} fails: {cause}"))
    }

    /// `provider` is its name in the configuration.
    pub(super) async fn check(&self, provider: &str, evidence: Evidence<'_>) -> Result<Verified, Refusal> {
        let mut request = tonic::Request::new(self.question(evidence));
        request.extensions_mut().insert(Idempotent);
        let mut client = tonic::client::Grpc::new(self.channel.clone()).max_decoding_message_size(MAX_ANSWER_BYTES);
        let asked = client.unary(request, PathAndQuery::from_static(CHECK), ProstCodec::<_, CheckResponse>::default());
        let answered = asked.await.map_err(|status| format!("{}: {}", status.code(), status.message()));
        let decision = answered.and_then(|response| answer::read(response.into_inner()));
        let decision = decision.and_then(|decision| match (decision, &self.config.caller_header) {
            (Ok(granted), Some(header)) => answer::name_caller(granted, provider, header.header()).map(Ok),
            (decision, _) => Ok(decision),
        });

        let before = std::mem::replace(&mut *self.failure.lock(), decision.as_ref().err().cloned());
        if let (None, Some(problem)) = (before, self.problem()) {
            tracing::warn!("{problem}; its calls are refused");
        }
        let message = "the authorization server gave no answer, so the call did not run; try again";
        decision.map_err(|_| Reason::AuthorizationUnavailable.refusal(message))?
    }

    fn question(&self, evidence: Evidence<'_>) -> CheckRequest {
        let Evidence { method, uri, origin, certificate, .. } = evidence;
        let mut shown = evidence.headers.clone();
        remove_tokens(evidence.tokens, &mut shown);
        shown.remove(metadata::CALLER);
        let text = |name| {
            let values = shown.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
            values.collect::<Vec<_>>().join(if name == COOKIE { "; " } else { "," })
        };
        let mut headers: BTreeMap<_, _> = shown.keys().map(|name| (name.to_string(), text(name))).collect();
        let own_scheme = if origin.is_some_and(|origin| origin.is_tls) { "https" } else { "http" };
        let mut http = HttpRequest {
            id: fastrand::u64(..).to_string(),
            method: method.to_string(),
            path: uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            host: uri.authority().map(ToString::to_string).unwrap_or_default(),
            scheme: headers.entry("x-forwarded-proto".to_owned()).or_insert_with(|| own_scheme.to_owned()).clone(),
            size: headers.get(CONTENT_LENGTH.as_str()).and_then(|length| length.parse().ok()).unwrap_or(-1),
            headers,
        };
        let pseudo =
            [(":method", &http.method), (":path", &http.path), (":authority", &http.host), (":scheme", &http.scheme)];
        http.headers.extend(pseudo.map(|(name, value)| (name.to_owned(), value.clone())));

        let address = origin.and_then(|origin| {
            let client = origin.client?;
            let port = origin.peer.filter(|peer| peer.ip().to_canonical() == client).map_or(0, |peer| peer.port());
            Some(Address {
                socket_address: Some(SocketAddress { address: client.to_string(), port_value: Some(port.into()) }),
            })
        });
        let attributes = AttributeContext {
            source: Some(Peer { address, principal: certificate.map_or("", |name| name.as_str()).to_owned() }),
            request: Some(TimedRequest { time: Some(SystemTime::now().into()), http: Some(http) }),
            context_extensions: self.config.context_extensions.clone(),
        };
        CheckRequest { attributes: Some(attributes) }
    }
}

impl fmt::Debug for External {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "External({})", self.config.address.0)
    }
}
