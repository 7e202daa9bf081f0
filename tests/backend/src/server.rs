//! Accepts connections and hands each call to its service.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tonic::Status;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::HealthService;
use tonic_prost::ProstCodec;
use tower::util::BoxCloneSyncService;
use tower::{ServiceExt, service_fn};

use crate::echo::{self, Shape};
use crate::pb::{ListCallsRequest, ListCallsResponse};
use crate::record::{Entry, Running, Watched, joined};
use crate::{Call, ECHO_SERVICE, Reflection, State, bank};

struct Router {
    state: Arc<State>,
    standard: HashMap<&'static str, BoxCloneSyncService<Request<Incoming>, Response<Body>, Infallible>>,
    described: HashSet<String>,
}

pub(crate) async fn serve(listener: TcpListener, state: Arc<State>) {
    let router = Arc::new(Router::new(state.clone()));
    let mut connections = JoinSet::new();
    while let Some(accepted) = state.draining.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        if let Ok((stream, _)) = accepted {
            connections.spawn(serve_connection(stream, router.clone()));
        }
    }
    drop(listener);
    connections.join_all().await;
}

async fn serve_connection(stream: TcpStream, router: Arc<Router>) {
    let _ = stream.set_nodelay(true);
    let state = router.state.clone();
    let number = state.connections.fetch_add(1, Ordering::Relaxed);
    let service = hyper::service::service_fn(move |request| router.clone().route(request, number));
    let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    builder.max_concurrent_streams(state.options.max_streams).max_header_list_size(1 << 20).auto_date_header(false);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = state.draining.cancelled() => {}
        () = tokio::time::sleep(state.options.max_age.unwrap_or(Duration::MAX)) => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}

impl Router {
    fn new(state: Arc<State>) -> Self {
        let options = &state.options;
        let mut standard = HashMap::new();
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure();
            builder.register_encoded_file_descriptor_set(&options.descriptors)
        };
        if matches!(options.reflection, Reflection::Both | Reflection::V1) {
            let service = reflection().build_v1().expect("valid descriptors");
            standard.insert("grpc.reflection.v1.ServerReflection", BoxCloneSyncService::new(service));
        }
        if matches!(options.reflection, Reflection::Both | Reflection::V1alpha) {
            let service = reflection().build_v1alpha().expect("valid descriptors");
            standard.insert("grpc.reflection.v1alpha.ServerReflection", BoxCloneSyncService::new(service));
        }
        if options.health {
            let service = HealthServer::new(HealthService::from_health_reporter(state.health.clone()));
            standard.insert("grpc.health.v1.Health", BoxCloneSyncService::new(service));
        }
        let set = prost_types::FileDescriptorSet::decode(&*options.descriptors).expect("valid descriptors");
        let described = (set.file.iter())
            .flat_map(|file| file.service.iter().map(|service| format!("{}.{}", file.package(), service.name())))
            .collect();
        Self { state, standard, described }
    }

    async fn route(self: Arc<Self>, request: Request<Incoming>, connection: u32) -> Result<Response<Body>, Infallible> {
        let (uri, state) = (request.uri().clone(), &self.state);
        let (service, method) = uri.path().get(1..).and_then(|path| path.split_once('/')).unwrap_or_default();
        if let Some(standard) = self.standard.get(service) {
            if service.starts_with("grpc.reflection.") {
                if state.options.record {
                    state.reflected.lock().extend(uri.authority().map(ToString::to_string));
                }
                if state.options.reflects_on.is_some_and(|most| connection >= most) {
                    state.reflection_resumed.cancelled().await;
                }
                if let Some(code) = state.options.reflection_error {
                    return Ok(Status::new(code, "not now").into_http());
                }
                let reflected_at = &mut state.faults.lock().reflected_at;
                if reflected_at.is_some_and(|at| at.elapsed() < state.options.reflection_rest) {
                    return Ok(Status::resource_exhausted("too often").into_http());
                }
                *reflected_at = Some(Instant::now());
            }
            let draining = state.draining.clone().cancelled_owned();
            let response = standard.clone().oneshot(request).await?;
            // A health watch would hold a draining server for ever.
            return Ok(response.map(|body| match method {
                "Watch" => Body::new(StreamBody::new(BodyStream::new(body).take_until(draining))),
                _ => body,
            }));
        }
        let shape = match (service, method) {
            _ if !self.described.contains(service) => return Ok(Status::unimplemented("no such service").into_http()),
            (bank::SERVICE, _) => {
                let handler = service_fn(|request| state.bank.answer(method, request));
                return Ok(Grpc::new(ProstCodec::default()).unary(handler, request).await);
            }
            (ECHO_SERVICE, "ListCalls") => return Ok(self.list_calls(request).await),
            (ECHO_SERVICE, "Echo" | "Put" | "Get") => Some(Shape::Unary),
            (ECHO_SERVICE, "Expand") => Some(Shape::Expand),
            (ECHO_SERVICE, "Collect") => Some(Shape::Collect),
            (ECHO_SERVICE, "Chat") => Some(Shape::Chat),
            (ECHO_SERVICE, _) => return Ok(Status::unimplemented("no such method").into_http()),
            _ => None,
        };

        let mut entry = Entry::default();
        if state.options.record {
            let (path, metadata) = (uri.path().to_owned(), joined(request.headers()));
            let authority = uri.authority().map(ToString::to_string).unwrap_or_default();
            entry = state.record.add(Call { path, metadata, connection, authority, ..Call::default() });
        }
        let running = Running(entry.clone());
        let request = request.map(|body| Watched(body, entry.clone()));
        let response = match shape {
            Some(shape) => {
                let handler = service_fn(|request| echo::answer(state.clone(), entry.clone(), shape, request));
                Grpc::new(ProstCodec::default()).max_decoding_message_size(usize::MAX).streaming(handler, request).await
            }
            None => mirror(request, entry),
        };
        if response.headers().contains_key(Status::GRPC_STATUS) {
            running.finish();
            return Ok(response);
        }
        Ok(response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                if frame.is_trailers() {
                    running.finish();
                }
                frame
            }))
        }))
    }

    async fn list_calls(&self, request: Request<Incoming>) -> Response<Body> {
        let handler = service_fn(|_: tonic::Request<ListCallsRequest>| {
            std::future::ready(Ok(tonic::Response::new(ListCallsResponse { calls: self.state.record.calls() })))
        });
        Grpc::new(ProstCodec::default()).unary(handler, request).await
    }
}

/// Sends the request's bytes back as they come, compressed or not. Short chunks are recorded as its texts.
fn mirror(request: Request<Watched>, entry: Entry) -> Response<Body> {
    let (request, body) = request.into_parts();
    let body = body.map_frame(move |frame| {
        if let Some(chunk) = frame.data_ref().filter(|chunk| (1..100).contains(&chunk.len())) {
            entry.saw(&String::from_utf8_lossy(chunk));
        }
        frame
    });
    let ok = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from(0))]);
    let frames = BodyStream::new(body).chain(futures_util::stream::iter([Ok(Frame::trailers(ok))]));
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    for name in ["content-type", "grpc-encoding"] {
        if let Some(value) = request.headers.get(name) {
            response.headers_mut().insert(name, value.clone());
        }
    }
    response
}
