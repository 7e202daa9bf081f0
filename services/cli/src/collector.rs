//! Which collector gets the traces: the one in the flags, or else the one in OpenTelemetry's own variables.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use tidegate_rpc::tls::{ClientFiles, Connector, KeyPairFiles};
use tidegate_rpc::{Address, Identity, Peers};

pub(crate) struct Collector {
    pub(crate) address: Address,
    pub(crate) metadata: HeaderMap,
    /// Connections of its own, so that it never sees the cluster's token.
    pub(crate) peers: Peers,
}

impl Collector {
    /// `authorities` are trusted beside the system's.
    pub(crate) fn find(
        address: Option<&Address>,
        headers: &[String],
        authorities: Option<PathBuf>,
    ) -> anyhow::Result<Option<Self>> {
        let flagged = metadata(headers.iter().map(String::as_str), |value| value.as_bytes().to_vec());
        let flagged = flagged.context("--otlp-header is malformed; write it as NAME=VALUE")?;
        if let Some(address) = address {
            return Self::new(address.clone(), flagged, ClientFiles { ca: authorities, key_pair: None }).map(Some);
        }
        // These are often set for every program on a machine, so none of them keeps Tidegate from starting.
        Ok(Self::from_variables(flagged, authorities)
            .inspect_err(|error| tracing::warn!("sending no traces: {error:#}"))
            .unwrap_or_default())
    }

    fn from_variables(flagged: HeaderMap, authorities: Option<PathBuf>) -> anyhow::Result<Option<Self>> {
        let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
            || variable("OTEL_TRACES_SAMPLER").is_some_and(|sampler| sampler == "always_off")
            || variable("OTEL_TRACES_EXPORTER").is_some_and(|all| !all.split(',').any(|it| it.trim() == "otlp"));
        let Some(endpoint) = setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };
        let protocol = setting("PROTOCOL").unwrap_or_else(|| "grpc".to_owned());
        ensure!(protocol == "grpc", "OTEL_EXPORTER_OTLP_PROTOCOL is {protocol:?}, and Tidegate sends only by grpc");
        let address: Address = endpoint.parse().context("OTEL_EXPORTER_OTLP_ENDPOINT, or its _TRACES_ form")?;
        // OpenTelemetry's rule for an endpoint with no scheme.
        let is_secure =
            !endpoint.contains("://") && !setting("INSECURE").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let address = address.with_tls(address.is_tls() || is_secure);
        let headers = setting("HEADERS").unwrap_or_default();
        let entries = headers.split(',').filter(|entry| !entry.trim().is_empty());
        let mut metadata = metadata(entries, |value| percent_decode_str(value).collect())
            .context("OTEL_EXPORTER_OTLP_HEADERS is malformed; write it as NAME=VALUE,NAME=VALUE")?;
        metadata.extend(flagged);
        let path = |name| setting(name).map(PathBuf::from);
        let key_pair = path("CLIENT_CERTIFICATE").zip(path("CLIENT_KEY"));
        let key_pair = key_pair.map(|(certificate, key)| KeyPairFiles { certificate, key });
        Self::new(address, metadata, ClientFiles { ca: path("CERTIFICATE").or(authorities), key_pair }).map(Some)
    }

    fn new(address: Address, metadata: HeaderMap, files: ClientFiles) -> anyhow::Result<Self> {
        let peers = match address.is_tls() {
            true => Peers::with_tls(Identity::default(), Connector::with_system_authorities(&files)?),
            false => Peers::new(Identity::default()),
        };
        Ok(Self { address, metadata, peers })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The variable for traces, or else the one for all signals.
fn setting(name: &str) -> Option<String> {
    ["TRACES_", ""].iter().find_map(|signal| variable(&format!("OTEL_EXPORTER_OTLP_{signal}{name}")))
}

/// Gives no error of its own, which might repeat a secret.
fn metadata<'a>(entries: impl Iterator<Item = &'a str>, decode: fn(&str) -> Vec<u8>) -> Option<HeaderMap> {
    let entry = |entry: &str| {
        let (name, value) = entry.split_once('=')?;
        Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::try_from(decode(value.trim())).ok()?))
    };
    entries.map(entry).collect()
}
