//! `GatewayService.Tap`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use gateway_spec::suggest;
use tidegate_proto::gateway::v1::{TapRequest, TapResponse, TappedGateway};
use tidegate_rpc::auth::{Access, Scope};
use tidegate_rpc::call_filter::MethodGlob;
use tidegate_rpc::{Reason, status};
use tonic::{Request, Status};

use crate::observe::tap::{Filter, Reader};
use crate::state::State;

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// Decoded messages are many times larger, so few are decoded ahead of a slow reader.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_CALLS: usize = 128;
const MAX_GLOB_BYTES: usize = 256;

pub(super) type Responses = BoxStream<'static, Result<TapResponse, Status>>;

pub(super) fn open(state: &Arc<State>, request: Request<TapRequest>) -> Result<Responses, Status> {
    let (headers, _, request) = request.into_parts();
    let (headers, tokens) = (headers.into_headers(), state.node.tokens.clone());
    let mut reader = state.observer.taps.open(filter(state, &request)?)?;
    let holder = tokens.as_ref().and_then(|tokens| tokens.holder(headers.get(http::header::AUTHORIZATION)?));
    tracing::info!(token = holder.as_ref().map(|it| it.name()), method = request.method, "a tap was opened");
    let gateway = TappedGateway {
        node_id: state.responder.node_id.clone(),
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        addresses: state.report.lock().listeners.iter().map(|listener| listener.address.to_string()).collect(),
    };
    // A tap may stay open for days, and must not outlast its token.
    let check = move || tokens.as_ref().map_or(Ok(()), |it| it.check(&headers, Access::Scope(Scope::Admin)));
    let state = state.clone();
    let responses = async_stream::try_stream! {
        yield TapResponse { gateway: Some(gateway), ..TapResponse::default() };
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            check()?;
            let mut reports = reader.next_reports().await.into_iter().peekable();
            while reports.peek().is_some() {
                let mut bytes = 0;
                let batch = std::iter::from_fn(|| reports.next_if(|_| bytes < BATCH_BYTES).inspect(|it| bytes += it.weight()));
                let batch = batch.take(BATCH_CALLS).collect();
                for response in Reader::show(batch, state.snapshot.load_full()).await {
                    yield response;
                }
            }
            if let Some(losses) = reader.losses() {
                yield losses;
            }
        }
    };
    Ok(responses.boxed())
}

/// A misspelt name would look like a quiet gateway, so it is refused.
fn filter(state: &State, request: &TapRequest) -> Result<Filter, Status> {
    let mistake = |message: String| Reason::FilterInvalid.error(message);
    let (snapshot, TapRequest { method, backend, codes }) = (state.snapshot.load(), request);
    if method.len().max(backend.len()) > MAX_GLOB_BYTES {
        return Err(mistake(format!("a method's glob or a back end's name may have {MAX_GLOB_BYTES} bytes")));
    }
    if !backend.is_empty() && snapshot.backend(backend).is_none() {
        let advice = suggest(backend, snapshot.backends().map(|(known, _)| known.name()));
        return Err(mistake(format!("this gateway has no back end {backend:?}; {advice}")));
    }
    let glob = MethodGlob::new(method);
    let known =
        || snapshot.backends().flat_map(|(_, known)| &known.schema).flat_map(|it| it.methods()).map(|it| &it.path[1..]);
    let are_described = snapshot.backends().all(|(backend, known)| known.schema.is_some() || backend.config().is_web());
    if !method.is_empty() && are_described && !known().any(|path| glob.matches(path)) {
        let advice = suggest(method, known().chain(known().filter_map(|path| path.rsplit('/').next())));
        return Err(mistake(format!("no back end has a method that fits {method:?}; {advice}")));
    }
    let code = |name: &String| {
        status::code_named(name).ok_or_else(|| mistake(format!("{name:.40} is no code; give one such as INTERNAL")))
    };
    let mut codes = codes.iter().map(code).collect::<Result<Vec<_>, _>>()?;
    codes.sort_by_key(|code| *code as i32);
    codes.dedup();
    Ok(Filter { method: glob, backend: Some(backend.clone()).filter(|it| !it.is_empty()), codes })
}
