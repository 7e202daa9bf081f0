//! Sends this process's spans to an OpenTelemetry collector, by OTLP over gRPC.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use http::uri::PathAndQuery;
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{
    ResourceSpans, ScopeSpans, Span, Status, span::SpanKind, status::StatusCode,
};
use tidegate_rpc::handshake::role_label;
use tidegate_rpc::trace::{Kind, SpanRecord, Tracer, Value};
use tidegate_rpc::{Address, Channel, Idempotent, Node};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::metadata::MetadataMap;
use tonic_prost::ProstCodec;

use crate::collector::Collector;
use crate::tls::RoleTls;

const SERVICE: &str = "opentelemetry.proto.collector.trace.v1.TraceService";
const EXPORT: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const BATCH: usize = 1024;
/// How long a batch that is not full waits for more.
const LINGER: Duration = Duration::from_millis(250);
const EXPORT_LIMIT: Duration = Duration::from_secs(10);
const FINISH_LIMIT: Duration = Duration::from_secs(1);

/// Like the log, the exporter belongs to the process and outlives its roles.
static EXPORTER: Mutex<Option<(CancellationToken, JoinHandle<()>)>> = Mutex::new(None);

#[derive(clap::Args)]
pub(crate) struct Traces {
    /// Send traces to this OpenTelemetry collector, by OTLP over gRPC (usually port 4317) [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, env = "TIDEGATE_OTLP_ENDPOINT", value_name = "ADDRESS")]
    otlp_endpoint: Option<Address>,
    /// Metadata for the collector, such as its key
    #[arg(
        long,
        env = "TIDEGATE_OTLP_HEADER",
        hide_env_values = true,
        value_name = "NAME=VALUE",
        value_delimiter = ','
    )]
    otlp_header: Vec<String>,
    /// The share of calls for which a gateway starts a trace, when the caller has not
    #[arg(long, env = "TIDEGATE_TRACE_SAMPLE", value_name = "0..1", default_value = "1", value_parser = share)]
    trace_sample: f64,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("give a number from 0 to 1, such as 0.01")
}

impl Traces {
    /// Gives `node` a tracer, if there is a collector to send to.
    pub(crate) fn start(&self, node: Node, tls: &RoleTls) -> anyhow::Result<Node> {
        let found = Collector::find(self.otlp_endpoint.as_ref(), &self.otlp_header, tls.authorities())?;
        let Some(Collector { address, metadata, peers }) = found else { return Ok(node) };
        tracing::info!(collector = %address, "sending traces");
        let exporter = Exporter {
            channel: peers.channel(SERVICE, [address]).timeout(EXPORT_LIMIT),
            metadata: MetadataMap::from_headers(metadata),
            cluster: node.cluster.clone(),
            instance: tidegate_rpc::random_id(),
        };
        let (tracer, spans) = Tracer::new(self.trace_sample, &node.metrics);
        let stop = CancellationToken::new();
        let task = tokio::spawn(exporter.run(spans, stop.clone()));
        if let Ok(mut exporter) = EXPORTER.lock() {
            *exporter = Some((stop, task));
        }
        Ok(Node { tracer, ..node })
    }
}

/// Sends the spans that are still waiting, unless the collector is slow.
pub(crate) async fn finish() {
    let Some((stop, task)) = EXPORTER.lock().ok().and_then(|mut exporter| exporter.take()) else { return };
    stop.cancel();
    if timeout(FINISH_LIMIT, task).await.is_err() {
        tracing::warn!("stopping before the collector has taken the last spans");
    }
}

struct Exporter {
    channel: Channel,
    metadata: MetadataMap,
    cluster: String,
    instance: String,
}

impl Exporter {
    async fn run(self, mut spans: mpsc::Receiver<SpanRecord>, stop: CancellationToken) {
        let mut failing = false;
        loop {
            if spans.len() < BATCH && stop.run_until_cancelled(sleep(LINGER)).await.is_none() {
                spans.close();
            }
            let mut batch = Vec::new();
            tokio::select! {
                biased;
                count = spans.recv_many(&mut batch, BATCH) => if count == 0 { return },
                () = stop.cancelled() => return,
            }
            let outcome = self.export(batch).await;
            match (&outcome, failing) {
                (Err(status), false) => tracing::warn!(cause = status.message(), "cannot export spans; dropping them"),
                (Ok(()), true) => tracing::info!("exporting spans again"),
                _ => {}
            }
            failing = outcome.is_err();
        }
    }

    async fn export(&self, batch: Vec<SpanRecord>) -> Result<(), tonic::Status> {
        let mut by_role = BTreeMap::<_, Vec<_>>::new();
        for record in batch {
            by_role.entry(role_label(record.role)).or_default().push(encode(record));
        }
        let resource_spans = by_role.into_iter().map(|(role, spans)| self.resource(role, spans)).collect();
        let mut request = tonic::Request::new(ExportTraceServiceRequest { resource_spans });
        *request.metadata_mut() = self.metadata.clone();
        request.extensions_mut().insert(Idempotent);
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        let codec = ProstCodec::<_, ExportTraceServiceResponse>::default();
        let response = client.unary(request, PathAndQuery::from_static(EXPORT), codec).await?.into_inner();
        let rejected = response.partial_success.filter(|partial| partial.rejected_spans > 0);
        rejected.map_or(Ok(()), |partial| Err(tonic::Status::invalid_argument(partial.error_message)))
    }

    /// Each role is a service of its own, also when they share a process.
    fn resource(&self, role: &str, spans: Vec<Span>) -> ResourceSpans {
        let attributes = [
            ("service.name", format!("tidegate-{role}")),
            ("service.namespace", self.cluster.clone()),
            ("service.instance.id", self.instance.clone()),
            ("service.version", env!("CARGO_PKG_VERSION").to_owned()),
        ];
        let attributes = attributes.into_iter().map(|(name, text)| attribute((name, Value::Text(text)))).collect();
        let scope = Some(InstrumentationScope { name: "tidegate".to_owned(), ..Default::default() });
        ResourceSpans {
            resource: Some(Resource { attributes, ..Default::default() }),
            scope_spans: vec![ScopeSpans { scope, spans, ..Default::default() }],
            ..Default::default()
        }
    }
}

fn encode(record: SpanRecord) -> Span {
    let start = record.start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    let kind = match record.kind {
        Kind::Server => SpanKind::Server,
        Kind::Consumer => SpanKind::Consumer,
        Kind::Internal => SpanKind::Internal,
    };
    Span {
        trace_id: record.id.trace_id.to_be_bytes().into(),
        span_id: record.id.span_id.to_be_bytes().into(),
        parent_span_id: record.parent_id.map(|id| id.to_be_bytes().into()).unwrap_or_default(),
        flags: record.id.sampled.into(),
        name: record.name,
        kind: kind.into(),
        start_time_unix_nano: nanos(start),
        end_time_unix_nano: nanos(start + record.duration),
        attributes: record.attributes.into_iter().map(attribute).collect(),
        status: record.error.map(|cause| Status { message: cause.to_owned(), code: StatusCode::Error.into() }),
        ..Default::default()
    }
}

fn attribute((name, value): (&str, Value)) -> KeyValue {
    let value = match value {
        Value::Text(text) => any_value::Value::StringValue(text),
        Value::Number(number) => any_value::Value::IntValue(number),
    };
    KeyValue { key: name.to_owned(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}
