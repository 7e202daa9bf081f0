//! The retry layer alone. The test is the balancer, and each stream that it hands out leads to a scripted server.

use std::time::Duration;

use gateway_transport::{ClientSettings, Connection, Pings};
use http_body_util::BodyExt;
use tidegate_test_harness::layers::{Below, assert_keeps_readiness, mock, start};
use tokio::task::JoinHandle;
use tonic::Code;
use tower::ServiceExt;
use tower::limit::ConcurrencyLimit;

use super::*;
use crate::upstream::fixture::{backend, call};

#[derive(Clone, Copy)]
enum Server {
    Refuses,
    Answers(Code),
    Hangs,
}

struct Scene {
    call: JoinHandle<Result<Response<Body>, Status>>,
    balancer: Below<LeaseRequest, Lease>,
}

impl Scene {
    /// The stock limit below would panic if a later attempt did not make it ready again.
    fn new(route: &str) -> Self {
        let (next, balancer) = mock();
        let service = layer().layer(ConcurrencyLimit::new(next, 1));
        Self { call: tokio::spawn(service.oneshot(call(&backend("a", ""), route))), balancer }
    }

    /// Leads the next attempt to a new replica, and returns how many the call wanted to avoid.
    async fn lease(&mut self, server: Server) -> usize {
        let (request, reply) = self.balancer.next().await;
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::spawn(serve(far, server));
        let (authority, hour) = (http::uri::Authority::from_static("a.test"), Duration::from_secs(3600));
        let replica = Replica::new("a.test:1".parse().unwrap(), authority.clone(), request.backend.context.clone());
        let pings = Pings { interval: hour, timeout: hour };
        let settings =
            ClientSettings { authority, pings, complaints: Arc::default(), idle_period: hour, room: Arc::default() };
        let connection = Connection::open(Box::pin(near), settings).await.unwrap();
        reply.send_response(Lease::uncounted(connection.slot().unwrap(), Arc::new(replica)));
        request.needs.tried.len()
    }

    async fn code(mut self) -> Code {
        let (head, body) = self.call.await.unwrap().unwrap().into_parts();
        self.balancer.assert_idle();
        status::code(body.collect().await.unwrap().trailers().unwrap_or(&head.headers)).unwrap()
    }
}

async fn serve(stream: tokio::io::DuplexStream, server: Server) {
    let (mut connection, mut open) = (h2::server::handshake(stream).await.unwrap(), Vec::new());
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        match server {
            Server::Refuses => respond.send_reset(h2::Reason::REFUSED_STREAM),
            Server::Answers(code) => drop(respond.send_response(status::response(&Status::new(code, "")), true)),
            Server::Hangs => {}
        }
        open.push((request, respond));
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_policy_only_a_refused_call_goes_to_another_replica() {
    let mut scene = Scene::new("");
    assert_eq!(scene.lease(Server::Refuses).await, 0);
    assert_eq!(scene.lease(Server::Answers(Code::Unavailable)).await, 1);
    assert_eq!(scene.code().await, Code::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_its_backoff() {
    let (mut scene, started) = (Scene::new("retry.initial_backoff = '1s'"), Instant::now());
    scene.lease(Server::Answers(Code::Unavailable)).await;
    scene.lease(Server::Answers(Code::Ok)).await;
    assert_eq!(scene.code().await, Code::Ok);
    assert!((800..=1201).contains(&started.elapsed().as_millis()), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_hedge_avoids_the_replica_that_is_running_and_may_win() {
    let mut scene = Scene::new("hedge = {}");
    scene.lease(Server::Hangs).await;
    assert_eq!(scene.lease(Server::Answers(Code::Ok)).await, 1);
    assert_eq!(scene.code().await, Code::Ok);
}

#[tokio::test(start_paused = true)]
async fn when_the_balancer_has_nothing_more_the_last_answer_stands() {
    let mut scene = Scene::new("retry = {}");
    scene.lease(Server::Answers(Code::Unavailable)).await;
    scene.balancer.next().await.1.send_error(Status::not_found(""));
    assert_eq!(scene.code().await, Code::Unavailable);

    let (next, mut balancer) = mock();
    let mut first = start(layer().layer(next), call(&backend("a", ""), "retry = {}"));
    balancer.fail(Status::not_found(""));
    assert_eq!(first.outcome().err().map(|error| error.code()), Some(Code::NotFound));
}

#[tokio::test(start_paused = true)]
async fn it_keeps_readiness() {
    let backend = backend("a", "");
    assert_keeps_readiness::<_, _, LeaseRequest, Lease>(layer(), || call(&backend, ""));
}
