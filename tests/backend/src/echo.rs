//! The echo service. Every call shape is served as a two-way stream, which is the same on the wire.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use http::{HeaderMap, HeaderName, HeaderValue};
use tonic::metadata::MetadataMap;
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_types::{ErrorDetails, StatusExt};

use crate::record::{Entry, joined};
use crate::{EchoRequest, EchoResponse, Script, State};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    Unary,
    Expand,
    Collect,
    Chat,
}

pub(crate) async fn answer(
    state: Arc<State>,
    entry: Entry,
    shape: Shape,
    request: Request<Streaming<EchoRequest>>,
) -> Result<Response<BoxStream<'static, Result<EchoResponse, Status>>>, Status> {
    let (metadata, _, mut requests) = request.into_parts();
    let first = requests.message().await?.inspect(|first| entry.saw(&first.text));
    let any_request = first.is_some();
    let EchoRequest { mut text, mut payload, script } = first.unwrap_or_default();
    if matches!(shape, Shape::Unary | Shape::Expand) && (!any_request || requests.message().await?.is_some()) {
        return Err(Status::unimplemented("this method takes exactly one request"));
    }
    let mut script = script.unwrap_or_default();
    if script.fail_times > 0 && state.record.count_with_text(&text) > script.fail_times as usize {
        script.code = 0;
    }
    let delay = apply_faults(&state, &mut script);
    pause(delay).await;
    let failing = script.code != 0;
    if failing && script.replies == 0 && script.headers.is_empty() {
        return Err(ending(&script));
    }

    let headers = to_metadata(&script.headers);
    let mut template = EchoResponse { backend: state.options.name.clone(), ..EchoResponse::default() };
    if script.echo_metadata {
        template.metadata = joined(metadata.as_ref());
    }
    let filler = (script.reply_bytes > 0).then(|| {
        let mut filler = vec![0; script.reply_bytes as usize];
        if script.incompressible {
            fastrand::fill(&mut filler);
        }
        bytes::Bytes::from(filler)
    });
    let mut indices = 0..;
    let mut reply = move |text: &str, payload: &bytes::Bytes| EchoResponse {
        text: text.to_owned(),
        payload: filler.as_ref().unwrap_or(payload).clone(),
        index: indices.next().unwrap_or_default(),
        ..template.clone()
    };
    let replies = async_stream::try_stream! {
        if shape == Shape::Chat && any_request {
            yield reply(&text, &payload);
        }
        if matches!(shape, Shape::Chat | Shape::Collect) {
            let mut collected = payload.to_vec();
            while let Some(request) = requests.message().await? {
                entry.saw(&request.text);
                if shape == Shape::Chat {
                    yield reply(&request.text, &request.payload);
                } else {
                    text.push_str(&request.text);
                    collected.extend_from_slice(&request.payload);
                }
            }
            payload = collected.into();
        }
        let single = matches!(shape, Shape::Unary | Shape::Collect) && !failing;
        for _ in 0..script.replies.max(single.into()) {
            pause(Duration::from_millis(script.interval_ms.into())).await;
            yield reply(&text, &payload);
        }
        if script.hang {
            std::future::pending::<()>().await;
        }
        if failing || !script.trailers.is_empty() {
            // The only way to give tonic trailers, for OK too.
            Err(ending(&script))?;
        }
    };
    Ok(Response::from_parts(headers, Box::pin(replies), http::Extensions::new()))
}

/// Adds the faults that were set for the whole server to one call's script, and returns the call's delay.
fn apply_faults(state: &State, script: &mut Script) -> Duration {
    let mut faults = state.faults.lock();
    let delay = faults.delay + Duration::from_millis(script.delay_ms.into());
    if let Some((count @ 1.., code)) = &mut faults.failures {
        *count -= 1;
        *script = Script { code: *code as i32, message: "told to fail".to_owned(), ..Script::default() };
    }
    delay
}

async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}

fn ending(script: &Script) -> Status {
    let (code, trailers) = (Code::from(script.code), to_metadata(&script.trailers));
    if script.reason.is_empty() {
        return Status::with_metadata(code, &script.message, trailers);
    }
    let details = ErrorDetails::with_error_info(&script.reason, "echo.test", HashMap::new());
    Status::with_error_details_and_metadata(code, &script.message, details, trailers)
}

fn to_metadata(pairs: &HashMap<String, String>) -> MetadataMap {
    let header = |(name, value): (&String, &String)| {
        (HeaderName::try_from(name).expect("a header name"), HeaderValue::try_from(value).expect("a header value"))
    };
    MetadataMap::from_headers(pairs.iter().map(header).collect::<HeaderMap>())
}
