//! A server and a channel, joined over loopback, with a scripted service between them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use tidegate_proto::handshake::v1::Role;
use tidegate_rpc::auth::{Access, Tokens};
use tidegate_rpc::deadline::{GRPC_TIMEOUT, parse_timeout};
use tidegate_rpc::trace::Tracer;
use tidegate_rpc::{
    Address, Body, Channel, Class, Idempotent, Identity, Leadership, Listener, Node, Peers, Request, Response, Server,
    status, version,
};
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tonic::{Code, Status};
use tonic_types::StatusExt;
use tower::{Service, ServiceExt};

const SERVICE: &str = "test.Script";

#[derive(Clone)]
struct Script(Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>);

impl tonic::server::NamedService for Script {
    const NAME: &'static str = SERVICE;
}

impl Service<Request> for Script {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let answer = self.0(request);
        Box::pin(async { Ok(answer.await) })
    }
}

fn script<F: Future<Output = Response> + Send + 'static>(run: impl Fn(Request) -> F + Send + Sync + 'static) -> Script {
    Script(Arc::new(move |request| Box::pin(run(request))))
}

fn ok(data: impl Into<Bytes>) -> Response {
    let frames = [Frame::data(data.into()), Frame::trailers(status::trailers(&Status::ok("")))];
    Response::new(Body::new(StreamBody::new(tokio_stream::iter(frames).map(Ok::<_, Status>))))
}

fn echo() -> Script {
    script(async |request: Request| ok(request.into_body().collect().await.expect("a whole request").to_bytes()))
}

fn endless() -> Body {
    Body::new(StreamBody::new(tokio_stream::pending::<Result<Frame<Bytes>, Status>>()))
}

/// Fails with UNAVAILABLE, and counts its calls.
fn unavailable(calls: &Arc<AtomicUsize>) -> Script {
    let calls = calls.clone();
    script(move |_| {
        calls.fetch_add(1, Ordering::Relaxed);
        async { status::response(&Status::unavailable("busy")) }
    })
}

fn node(cluster: &str) -> Node {
    let tokens = Tokens::new("user".parse().expect("a token"), Some("roles".parse().expect("a token")));
    Node::new(cluster, Address::InProcess("server".into()), Some(tokens))
}

fn server(node: &Node, script: Script) -> Server {
    Server::new(node, Role::Journal, "n1").service(script)
}

async fn serve(server: Server) -> Address {
    let listener = Listener::bind(&"127.0.0.1:0".parse().expect("an address")).await.expect("a free port");
    let address = listener.address().clone();
    tokio::spawn(server.serve(listener));
    address
}

fn member(addresses: &[Address]) -> Channel {
    node("a").peers.channel(SERVICE, addresses)
}

fn outsider(token: Option<&str>, address: &Address) -> Channel {
    let token = token.map(|token| token.parse().expect("a token"));
    Peers::new(Identity { cluster: None, token }).channel(SERVICE, [address.clone()])
}

fn closed_port() -> Address {
    "127.0.0.1:1".parse().expect("an address")
}

fn request(method: &str, headers: &[(&str, &str)]) -> Request {
    let builder = http::Request::post(format!("/{SERVICE}/{method}")).header("content-type", "application/grpc");
    let builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    builder.body(Body::new(Full::new(Bytes::from("hello")))).expect("a request")
}

fn idempotent() -> Request {
    let mut request = request("M", &[]);
    request.extensions_mut().insert(Idempotent);
    request
}

async fn call(channel: &Channel, request: Request) -> Result<(HeaderMap, Bytes), Status> {
    let (head, body) = channel.clone().oneshot(request).await?.into_parts();
    let body = body.collect().await?;
    match status::read(body.trailers().unwrap_or(&head.headers)).expect("a status") {
        status if status.code() == Code::Ok => Ok((head.headers, body.to_bytes())),
        status => Err(status),
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, parts: &[&str]) {
    let status = outcome.expect_err("a failure");
    assert_eq!(status.code(), code, "{status:?}");
    assert!(parts.iter().all(|part| status.message().contains(part)), "{status:?} lacks one of {parts:?}");
    assert_eq!(status::reason(&status), status.get_details_error_info().map(|info| info.reason).as_deref());
    assert!(status::reason(&status).is_some(), "{status:?} is not marked");
}

#[tokio::test]
async fn only_the_right_token_is_let_in() {
    let public = serve(server(&node("a"), echo())).await;
    let internal = serve(Server::new(&node("a"), Role::Journal, "n1").service_for(Access::Cluster, echo())).await;
    let try_with = async |token, address| call(&outsider(token, address), request("M", &[])).await;
    assert_fails(try_with(None, &public).await, Code::Unauthenticated, &["Bearer"]);
    assert_fails(try_with(Some("use"), &public).await, Code::Unauthenticated, &["not this cluster's"]);
    assert_fails(try_with(Some("user"), &internal).await, Code::PermissionDenied, &["TIDEGATE_CLUSTER_TOKEN"]);
    assert_eq!(try_with(Some("user"), &public).await.unwrap().1, "hello");
    assert_eq!(try_with(Some("roles"), &internal).await.unwrap().1, "hello");
}

#[tokio::test]
async fn a_peer_of_another_kind_or_cluster_never_gets_the_call() {
    let calls = Arc::default();
    let executor = serve(Server::new(&node("a"), Role::TaskExecutor, "e1")).await;
    let foreign = serve(server(&node("b"), unavailable(&calls))).await;
    let outcome = call(&member(std::slice::from_ref(&executor)).wait_for_ready(), request("M", &[])).await;
    assert_fails(outcome, Code::FailedPrecondition, &["expected test.Script", "task executor", &executor.to_string()]);
    let outcome = call(&member(std::slice::from_ref(&foreign)), request("M", &[])).await;
    assert_fails(outcome, Code::FailedPrecondition, &["cluster \"a\"", "cluster \"b\""]);

    let right = serve(server(&node("a"), echo())).await;
    assert_eq!(call(&member(&[foreign, closed_port(), right]), request("M", &[])).await.unwrap().1, "hello");
    assert_eq!(calls.load(Ordering::Relaxed), 0);
}

#[tokio::test]
async fn a_call_passes_over_a_peer_that_is_too_old_for_it() {
    let refusal = |_| async { status::response(&version::mismatch(SERVICE, version::FIRST, "none").into()) };
    let (old, new) = (serve(server(&node("a"), script(refusal))).await, serve(server(&node("a"), echo())).await);
    assert_eq!(call(&member(&[old.clone(), new]), request("Call", &[])).await.unwrap().1, "hello");
    assert_fails(call(&member(&[old]), request("Call", &[])).await, Code::FailedPrecondition, &["upgrade the older"]);
}

#[tokio::test]
async fn an_unreachable_peer_is_named_with_the_method() {
    let channel = member(&[closed_port()]);
    assert_fails(
        call(&channel, request("M", &[])).await,
        Code::Unavailable,
        &["127.0.0.1:1", "/test.Script/M", "refused"],
    );
    let waiting = channel.wait_for_ready().timeout(Duration::from_millis(500));
    assert_fails(call(&waiting, request("M", &[])).await, Code::DeadlineExceeded, &["127.0.0.1:1", "/test.Script/M"]);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_goes_through_once_its_peer_appears() {
    let node = node("a");
    let channel = node.peers.channel(SERVICE, [node.advertise.clone()]).wait_for_ready();
    let waiting = tokio::spawn(async move { call(&channel, request("M", &[])).await });
    tokio::time::sleep(Duration::from_secs(600)).await;
    let appeared = tokio::time::Instant::now();
    tokio::spawn(server(&node, echo()).serve(node.peers.listen("server")));
    assert_eq!(waiting.await.unwrap().unwrap().1, "hello");
    assert!(appeared.elapsed() <= Duration::from_millis(1200), "the redial backoff is capped");
}

#[tokio::test]
async fn a_deadline_covers_the_whole_stream_on_both_sides() {
    let address = serve(server(&node("a"), script(async |_| Response::new(endless())))).await;
    let outcome = call(&member(&[address]).timeout(Duration::from_millis(200)), request("M", &[])).await;
    assert_fails(outcome, Code::DeadlineExceeded, &["/test.Script/M"]);

    let stack = server(&node("a"), script(async |_| Response::new(endless()))).into_service();
    let response = stack.oneshot(request("M", &[("authorization", "Bearer user"), ("grpc-timeout", "50m")])).await;
    let body = response.unwrap().into_body().collect().await.unwrap();
    assert_eq!(status::code(body.trailers().unwrap()), Some(Code::DeadlineExceeded));
}

#[tokio::test]
async fn the_next_hop_gets_what_is_left_of_the_deadline() {
    let last = script(async |request: Request| ok(request.headers()[GRPC_TIMEOUT].as_bytes().to_vec()));
    let onward = member(&[serve(server(&node("a"), last)).await]);
    let middle = script(move |_| {
        let onward = onward.clone();
        async move {
            tokio::time::sleep(Duration::from_millis(100)).await;
            ok(call(&onward, request("M", &[])).await.unwrap().1)
        }
    });
    let channel = member(&[serve(server(&node("a"), middle)).await]);
    let left = parse_timeout(&call(&channel, request("M", &[("grpc-timeout", "60S")])).await.unwrap().1).unwrap();
    assert!(left <= Duration::from_millis(59_900), "{left:?}");
}

#[tokio::test]
async fn only_idempotent_calls_are_repeated_and_only_within_the_budget() {
    let calls = Arc::<AtomicUsize>::default();
    let node = node("a");
    tokio::spawn(server(&node, unavailable(&calls)).serve(node.peers.listen("server")));
    let channel = node.peers.channel(SERVICE, [node.advertise.clone()]);
    tokio::time::pause();
    assert_fails(call(&channel, request("M", &[])).await, Code::Unavailable, &["busy"]);
    assert_eq!(calls.swap(0, Ordering::Relaxed), 1);
    assert_fails(call(&channel, idempotent()).await, Code::Unavailable, &["busy"]);
    assert_eq!(calls.swap(0, Ordering::Relaxed), 5);
    join_all((0..2000).map(|_| call(&channel, idempotent()))).await;
    assert!((2001..=4400).contains(&calls.load(Ordering::Relaxed)), "{calls:?}");
}

#[tokio::test]
async fn any_caller_reaches_the_leader_through_a_follower() {
    let leader = serve(server(&node("a"), echo())).await;
    let (elect, leadership) = watch::channel(Leadership::Unknown);
    let calls = Arc::default();
    let node = node("a");
    let follower = serve(server(&node, unavailable(&calls)).leader_only(leadership, [SERVICE])).await;

    let (outside, inside) = (outsider(Some("user"), &follower), member(&[follower]));
    let election = async {
        // One call waits at the follower, and the other has been told that there is no leader.
        let signs = [r#"tidegate_server_queue_calls{role="journal",class="ordinary"} 1"#, r#"code="UNAVAILABLE""#];
        while !signs.iter().all(|sign| node.metrics.text().contains(sign)) {
            tokio::task::yield_now().await;
        }
        elect.send_replace(Leadership::At(leader));
    };
    let (forwarded, hinted, ()) =
        tokio::join!(call(&outside, request("M", &[])), call(&inside, request("M", &[])), election);
    assert_eq!((forwarded.unwrap().1, hinted.unwrap().1), ("hello".into(), "hello".into()));
    assert_eq!(calls.load(Ordering::Relaxed), 0);
}

#[tokio::test(start_paused = true)]
async fn with_no_leader_a_call_ends_with_a_retryable_error() {
    let node = node("a");
    let (_elect, leadership) = watch::channel(Leadership::Unknown);
    tokio::spawn(server(&node, echo()).leader_only(leadership, [SERVICE]).serve(node.peers.listen("server")));
    let channel = node.peers.channel(SERVICE, [node.advertise.clone()]);
    assert_fails(call(&channel, request("M", &[])).await, Code::Unavailable, &["no leader"]);
}

#[tokio::test]
async fn a_flood_is_refused_at_once_while_control_calls_pass() {
    let holding = script(async |request: Request| match request.uri().path() {
        "/test.Script/Beat" => ok("alive"),
        _ => Response::new(endless()),
    });
    let address = serve(server(&node("a"), holding).class("/test.Script/Beat", Class::Control)).await;
    let channel = member(&[address]);
    let flood = join_all((0..7000).map(|_| channel.clone().oneshot(request("Hold", &[])))).await;
    let refused = |response: &Response| status::code(response.headers()) == Some(Code::ResourceExhausted);
    assert_eq!(flood.iter().filter(|response| refused(response.as_ref().unwrap())).count(), 7000 - 4096);
    assert_eq!(call(&channel.clone().class(Class::Control), request("Beat", &[])).await.unwrap().1, "alive");

    drop(flood);
    while refused(&channel.clone().oneshot(request("Hold", &[])).await.unwrap()) {}
}

#[tokio::test]
async fn a_cancelled_upload_does_not_look_complete() {
    let (report, mut reports) = mpsc::unbounded_channel();
    let reader = script(move |request: Request| {
        let report = report.clone();
        tokio::spawn(async move { report.send(request.into_body().collect().await.map(drop)) });
        async { Response::new(endless()) }
    });
    let channel = member(&[serve(server(&node("a"), reader)).await]);
    let (abort, frames) = mpsc::channel::<Result<Frame<Bytes>, Status>>(1);
    let upload = Body::new(StreamBody::new(tokio_stream::wrappers::ReceiverStream::new(frames)));
    let _response = channel.oneshot(request("M", &[]).map(|_| upload)).await.unwrap();
    abort.send(Err(Status::cancelled(""))).await.unwrap();
    assert_eq!(reports.recv().await.unwrap().unwrap_err().code(), Code::Aborted);
}

#[tokio::test]
async fn stopping_ends_an_endless_call_with_its_reason() {
    let node = node("a");
    let address = serve(server(&node, script(async |_| Response::new(endless())))).await;
    let response = member(&[address]).oneshot(request("M", &[])).await.unwrap();
    node.shutdown.cancel();
    let status = status::read(response.into_body().collect().await.unwrap().trailers().unwrap()).unwrap();
    assert_fails(Err::<(), _>(status), Code::Unavailable, &["stopping"]);
}

#[tokio::test]
async fn calls_are_counted_at_the_end_of_their_stream_and_unknown_methods_share_a_label() {
    let node = node("a");
    let waits = script(async |request: Request| match request.uri().path().ends_with("Wait") {
        true => Response::new(endless()),
        false => ok(""),
    });
    let channel = member(&[serve(server(&node, waits)).await]);
    for method in ["One", "Two"] {
        call(&channel, request(method, &[])).await.unwrap();
    }
    let waiting = channel.clone().oneshot(request("Wait", &[])).await.unwrap();
    let counted = |code| {
        format!(r#"tidegate_server_calls_total{{role="journal",service="unknown",method="unknown",code="{code}"}} "#)
    };
    let text = node.metrics.text();
    assert!(text.contains(&(counted("OK") + "2\n")) && !text.contains("CANCELLED"), "{text}");
    assert!(text.contains(r#"method="Handshake",code="OK"} 1"#), "{text}");
    assert!(text.contains(r#"tidegate_server_queue_calls{role="journal",class="ordinary"} 1"#), "{text}");
    drop(waiting);
    while !node.metrics.text().contains(&(counted("CANCELLED") + "1\n")) {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn a_handlers_calls_carry_its_trace_and_request_id() {
    let tell = script(async |request: Request| {
        let header = |name| request.headers()[name].to_str().unwrap();
        ok(["traceparent", "tracestate", "x-request-id"].map(header).join(" "))
    });
    let inner = member(&[serve(server(&node("a"), tell)).await]);
    let relay = script(move |_| {
        let inner = inner.clone();
        async move { ok(call(&inner, request("Inner", &[])).await.unwrap().1) }
    });
    let (tracer, mut spans) = Tracer::new(1.0, &node("a").metrics);
    let outer = member(&[serve(server(&Node { tracer, ..node("a") }, relay)).await]);

    let parent = format!("00-{:032x}-{:016x}-01", 7, 8);
    let headers = [("traceparent", &*parent), ("tracestate", "a=b"), ("x-request-id", "r1")];
    let (_, seen) = call(&outer, request("Outer", &headers)).await.unwrap();
    let span = spans.recv().await.unwrap();
    assert_eq!((&*span.name, span.id.trace_id, span.parent_id), ("test.Script/Outer", 7, Some(8)));
    assert_eq!(seen, format!("{} a=b r1", span.id));
}
