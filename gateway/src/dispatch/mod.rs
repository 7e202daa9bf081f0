//! Takes each request to what answers it: a page, one of Tidegate's own services, the durable side, or a back end.
//! [`Dispatcher::call`] lists the steps in order.

mod audience;
mod backpressure;
mod web;

use std::convert::Infallible;
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;

use gateway_proxy::edits::edit_response;
use gateway_proxy::forward;
use gateway_proxy::limits::Limits;
use gateway_proxy::origin::Origin;
use gateway_proxy::routing::{CallHead, Decision, Snapshot, decide, split_path};
use gateway_spec::Offer;
use gateway_transcode::Converted;
use gateway_transport::body::Body;
use gateway_transport::metadata;
use http::header::ALLOW;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use parking_lot::Mutex;
use tidegate_rpc::deadline::Deadline;
use tidegate_rpc::stage::boxed;
use tidegate_rpc::trace::Context;
use tidegate_rpc::version::{self, VersionRange};
use tidegate_rpc::{Reason, catalog, status};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use self::audience::Callers;
use crate::builtin::{self, Builtin};
use crate::observe::CallSpan;
use crate::state::State;
use crate::{console, durable};

pub(crate) struct Dispatcher {
    state: Arc<State>,
    builtin: Builtin,
    grace_over: CancellationToken,
}

impl Dispatcher {
    pub(crate) fn new(state: Arc<State>, builtin: Builtin) -> Self {
        Self { state, builtin, grace_over: CancellationToken::new() }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.state.environment.limits
    }

    /// Cancelled when the gateway stops waiting for its calls.
    pub(crate) fn grace_over(&self) -> &CancellationToken {
        &self.grace_over
    }

    /// Answers a request in any protocol. What is rare is boxed, so that plain gRPC's future stays small.
    pub(crate) async fn answer(self: &Arc<Self>, origin: Origin, mut request: Request<Body>) -> Response<Body> {
        if !metadata::is_grpc(request.headers()) {
            return match self.web_route(origin, &request).transpose() {
                Some(route) => Box::pin(self.answer_web(origin, route, request)).await,
                None => Box::pin(self.answer_http(origin, request)).await,
            };
        }
        if request.version() != Version::HTTP_2 || request.method() != Method::POST {
            return misdirected(request.version());
        }
        let mut call_span = self.state.observer.begin(&mut request, origin);
        let outcome = self.call(origin, &mut request, &mut call_span).await;
        call_span.answered(outcome)
    }

    /// Fails a request in the terms of its own protocol.
    pub(crate) async fn refuse(&self, request: Request<Body>, refusal: Status) -> Response<Body> {
        if metadata::is_grpc(request.headers()) {
            return status::response(&refusal);
        }
        self.state.transcoder.load().refuse(&request, refusal)
    }

    async fn answer_http(self: &Arc<Self>, origin: Origin, mut request: Request<Body>) -> Response<Body> {
        let path = request.uri().path();
        let is_openapi = path == gateway_transcode::OPENAPI_PATH;
        if !is_openapi && builtin::is_page(path) {
            return self.builtin.page(origin, request).await;
        }
        if let Err(closed) = origin.require(if is_openapi { Offer::Reflection } else { Offer::Http }, path) {
            return builtin::error_page(&closed.into());
        }
        self.state.snapshot.load().silent().for_each(|(backend, _)| backend.hurry());
        if is_openapi {
            let callers = Callers { state: self.state.clone(), serves: origin.serves };
            return Box::pin(self.state.transcoder.load_full().openapi(request, callers)).await;
        }
        if request.headers().contains_key(metadata::DURABLE) {
            durable::until_schemas_are_loaded(&self.state).await;
        }
        // If the request becomes a gRPC call, that call takes this span, and gives it back if it ends well in time.
        let spare = Arc::new(Mutex::new(Some(self.state.observer.begin(&mut request, origin))));
        let (dispatcher, offered) = (self.clone(), spare.clone());
        let as_grpc = tower::service_fn(move |mut request| {
            let (dispatcher, call_span) = (dispatcher.clone(), offered.lock().take());
            let mut call_span = call_span.unwrap_or_else(|| dispatcher.state.observer.begin(&mut request, origin));
            call_span.adapted(&request, Arc::downgrade(&offered));
            async move {
                let (grace_over, buffered) = (dispatcher.grace_over().clone(), dispatcher.limits().buffered.clone());
                let outcome =
                    backpressure::unless_over(&grace_over, pin!(dispatcher.call(origin, &mut request, &mut call_span)))
                        .await;
                Ok::<_, Infallible>(
                    call_span.answered(outcome).map(|reply| backpressure::apply(reply, grace_over, buffered)),
                )
            }
        });
        let mut response = self.state.transcoder.load_full().serve(request, as_grpc).await;
        if let Some(call_span) = spare.lock().take() {
            call_span.concluded(&mut response);
        }
        if origin.serves.has(Offer::Tidegate) && self.state.node.tokens.is_some() {
            console::keep_apart(response.headers_mut());
        }
        response
    }

    /// A gRPC call, whatever protocol it came in. It takes `request` only to pass it on, which keeps its future small.
    async fn call(
        &self,
        origin: Origin,
        request: &mut Request<Body>,
        call_span: &mut CallSpan,
    ) -> Result<Response<Body>, Status> {
        self.limits().check_metadata(metadata::size(request.headers()), "the request's metadata")?;
        if catalog::is_reserved(catalog::service_of(request.uri().path())) {
            split_path(request.uri())?;
            call_span.builtin();
            return boxed(|| self.builtin.call(origin, take(request))).await;
        }
        call_span.for_backend(request, &self.state.observer.taps);
        let (service, method) = split_path(request.uri())?;
        let path = request.uri().path();
        origin.require(Offer::Backends, path)?;
        let deadline = Deadline::from_headers(request.headers())?;
        let addressed = metadata::addresses_tidegate(request.headers());
        let mut offered = None;
        if addressed {
            metadata::refuse_unknown(request.headers())?;
            offered = VersionRange::from_headers(request.headers())?;
        }

        let mut snapshot = self.state.snapshot.load_full();
        let mut plan = snapshot.plan(path, service, method);
        let needs_saved_schemas = durable::is_loading_schemas(&self.state)
            && (request.headers().contains_key(metadata::DURABLE) || plan.rule_for(request).route.is_durable());
        if snapshot.starting || needs_saved_schemas || (snapshot.has_silent() && !plan.is_certain_of(request, offered))
        {
            snapshot =
                Box::pin(self.until_routable(metadata::head_of(request), offered, needs_saved_schemas, deadline))
                    .await?;
            plan = snapshot.plan(path, service, method);
        }

        let head = CallHead { offered, addressed, origin: Some(origin), tokens: self.state.node.tokens.as_ref() };
        let decision = decide(&snapshot, &plan, request, head, call_span).await?;
        if request.body().is_deferred() {
            let whole = request.body_mut().resolve().await?;
            if let Some(converted) = request.extensions_mut().get_mut::<Converted>() {
                converted.whole = whole;
                converted.catch_up();
            }
        }
        call_span.admitted(request);
        match decision {
            Decision::Forward(mut decided) => {
                let edits = take(&mut decided.response_edits);
                let mut call = forward::call_of(decided, &snapshot, take(request), deadline);
                call_span.follow(&mut call);
                // A long call must not keep an old snapshot alive.
                drop(snapshot);
                let mut response = forward::send(call).await?;
                edits.apply(response.headers_mut());
                Ok(response)
            }
            Decision::Durable(durable) => {
                drop(snapshot);
                let (mut routed, options) = *durable;
                let edits = take(&mut routed.forward.response_edits);
                let (route, version) = (routed.forward.route, routed.forward.version);
                let context = Context::from_headers(request.headers());
                let journaled = boxed(|| durable::call(&self.state, routed, options, take(request), deadline));
                let mut response = context.scope(journaled).await?;
                edit_response(response.headers_mut(), route);
                edits.apply(response.headers_mut());
                version::announce(response.headers_mut(), version);
                Ok(response)
            }
        }
    }

    /// The snapshot once the back ends that may serve the call with this `head` have said whether they do.
    async fn until_routable(
        &self,
        head: Request<()>,
        offered: Option<VersionRange>,
        needs_saved_schemas: bool,
        deadline: Option<Deadline>,
    ) -> Result<Arc<Snapshot>, Status> {
        let (path, (service, method)) = (head.uri().path(), split_path(head.uri())?);
        let discovery = async {
            if needs_saved_schemas {
                durable::until_schemas_are_loaded(&self.state).await;
            }
            self.state
                .until_discovered(|snapshot| snapshot.plan(path, service, method).is_certain_of(&head, offered))
                .await
        };
        let Some(deadline) = deadline else { return Ok(discovery.await) };
        let discovered = tokio::time::timeout_at(deadline.at(), discovery).await;
        discovered.map_err(|_| deadline.expired(path, "the back ends to say what they serve"))
    }
}

/// The answer to gRPC that is not an HTTP/2 POST.
fn misdirected(version: Version) -> Response<Body> {
    let message = "gRPC is a POST over HTTP/2; over HTTP/1.1, use gRPC-Web, Connect or JSON";
    let mut response: Response<Body> = status::response(&Reason::NotGrpc.error(message));
    *response.status_mut() = if version == Version::HTTP_2 {
        StatusCode::METHOD_NOT_ALLOWED
    } else {
        StatusCode::HTTP_VERSION_NOT_SUPPORTED
    };
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
    response
}
