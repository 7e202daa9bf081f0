//! Answers the requests that routes with `path` take.

use gateway_proxy::origin::Origin;
use gateway_proxy::routing::{CallHead, Forward, WebRoute, decide_web};
use gateway_proxy::upstream::web;
use gateway_spec::Offer;
use gateway_transport::body::Body;
use gateway_transport::metadata;
use http::header::RETRY_AFTER;
use http::{Method, Request, Response, StatusCode};
use tidegate_rpc::{Reason, Refusal};
use tonic::Status;

use super::Dispatcher;
use crate::builtin::error_page;
use crate::observe::CallSpan;

impl Dispatcher {
    /// The route of a request that is not gRPC, if it is for a web back end.
    pub(super) fn web_route(&self, origin: Origin, request: &Request<Body>) -> Result<Option<WebRoute>, Refusal> {
        let snapshot = self.state.snapshot.load();
        if !snapshot.has_web_routes() || !origin.serves.has(Offer::Backends) || request.method() == Method::CONNECT {
            return Ok(None);
        }
        snapshot.web_route(request, || origin.serves.has(Offer::Http) && self.state.transcoder.load().claims(request))
    }

    pub(super) async fn answer_web(
        &self,
        origin: Origin,
        route: Result<WebRoute, Refusal>,
        mut request: Request<Body>,
    ) -> Response<Body> {
        let mut call_span = self.state.observer.begin(&mut request, origin);
        call_span.for_web(&request);
        let (Ok(response) | Err(response)) = self.forward_web(origin, route, request, &mut call_span).await;
        call_span.answered_by_web(response)
    }

    async fn forward_web(
        &self,
        origin: Origin,
        route: Result<WebRoute, Refusal>,
        mut request: Request<Body>,
        call_span: &mut CallSpan,
    ) -> Result<Response<Body>, Response<Body>> {
        let route = route.map_err(refusal_page)?;
        call_span.takes(route.config(), &mut request);
        self.limits()
            .check_metadata(metadata::size(request.headers()), "the request's headers")
            .map_err(failure_page)?;
        let addressed = metadata::addresses_tidegate(request.headers());
        if addressed {
            metadata::refuse_unknown(request.headers()).map_err(failure_page)?;
        }
        let head = CallHead { offered: None, addressed, origin: Some(origin), tokens: self.state.node.tokens.as_ref() };
        let snapshot = self.state.snapshot.load_full();
        let Forward { route, choice, caller, response_edits, .. } =
            decide_web(&snapshot, &route, &mut request, head, call_span).await.map_err(refusal_page)?;
        // A long request must not keep an old snapshot alive.
        drop(snapshot);
        let mut response = web::send(request, route, &choice.backend, caller.map(Into::into), origin.is_tls)
            .await
            .map_err(failure_page)?;
        response_edits.apply(response.headers_mut());
        Ok(response)
    }
}

/// An authorization server's own page, if it gave one.
fn refusal_page(refusal: Refusal) -> Response<Body> {
    let Some(page) = refusal.page() else { return failure_page(refusal.into()) };
    let mut response = page.clone().map(Body::full);
    response.extensions_mut().insert(refusal.code());
    response
}

fn failure_page(error: Status) -> Response<Body> {
    let mut response = error_page(&error);
    *response.status_mut() = match Reason::of(&error) {
        Some(Reason::ConnectionLost) => StatusCode::BAD_GATEWAY,
        Some(Reason::CallerLeft) => StatusCode::BAD_REQUEST,
        Some(Reason::BodyTimeout) => StatusCode::REQUEST_TIMEOUT,
        Some(Reason::BackendBusy) => StatusCode::SERVICE_UNAVAILABLE,
        Some(Reason::MetadataTooLarge) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        _ => response.status(),
    };
    let wait = response.headers_mut().remove(metadata::PUSHBACK).and_then(|ms| ms.to_str().ok()?.parse::<u64>().ok());
    response.headers_mut().extend(wait.map(|ms| (RETRY_AFTER, ms.div_ceil(1000).into())));
    response.extensions_mut().insert(error.code());
    response
}
