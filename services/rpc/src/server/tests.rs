//! Each of the server's own layers, alone. `tests/stack.rs` has them together.

use http::header::CONTENT_TYPE;
use tidegate_test_harness::layers::{assert_keeps_readiness, mock, start};
use tokio::time::advance;
use tonic::Code;
use tower::Layer;

use super::*;
use crate::{Reason, status};

fn node() -> Node {
    Node::new("a", Address::InProcess("server".into()), None)
}

fn route(access: Access) -> Route {
    Route { access, handler: BoxCloneSyncService::new(mock().0) }
}

/// A call as the routes pass it on.
fn call_for(access: Access) -> Request {
    let target = Target {
        route: route(access),
        service: Some("a.B"),
        class: Class::Control,
        leader_only: true,
        grace: Some(super::drain::GRACE),
        client_streaming: false,
    };
    let request = http::Request::post("/a.B/C").header(CONTENT_TYPE, "application/grpc").extension(target);
    request.body(crate::Body::empty()).unwrap()
}

fn call() -> Request {
    call_for(Access::Open)
}

#[tokio::test]
async fn a_stock_concurrency_limit_can_sit_above_or_below_any_layer() {
    let node = node();
    let observer = observe::Observer::new(&node, Role::Journal, |_| true);
    let Server { responder, pages, classes, accesses, led, leadership, .. } = Server::new(&node, Role::Journal, "n1");
    let services = HashMap::from([("a.B", route(Access::Open))]);
    let routes = Arc::new(Routes { responder, services, pages, classes, accesses, led, undrained: Default::default() });
    let (admission, to_leader) =
        (admission::Admission::new(), Arc::new(leader::ToLeader { leadership, peers: node.peers }));
    let shutdown = node.shutdown;
    macro_rules! check {
        ($($run:expr),* $(,)?) => { $(assert_keeps_readiness::<_, _, Request, Response>(stage($run), call);)* };
    }
    check!(
        move |request, next| observer.clone().observe(request, next),
        outcome::settle,
        move |request, next| routes.clone().find(request, next),
        |request, next| access::check(None, request, next),
        move |request, next| drain::until_stopped(shutdown.clone().into(), request, next),
        move |request, next| admission.clone().admit(request, next),
        move |request, next| to_leader.clone().route(request, next),
    );
}

#[test]
fn an_error_below_becomes_a_marked_answer() {
    let (next, mut below) = mock();
    let mut running = start(stage(outcome::settle).layer(next), call());
    below.fail(Status::aborted("no"));
    let ending = status::read(running.outcome().unwrap().headers()).unwrap();
    assert_eq!((ending.code(), status::reason(&ending)), (Code::Aborted, Some("ABORTED")));
}

#[test]
fn with_no_token_a_closed_service_is_not_reached() {
    let (next, mut below) = mock();
    let service = stage(|request, next| access::check(None, request, next)).layer(next);
    assert_eq!(Reason::of(&start(service, call_for(Access::User)).outcome().unwrap_err()), Some(Reason::TokenNotSet));
    below.assert_idle();
}

#[tokio::test(start_paused = true)]
async fn a_stop_gives_a_running_call_its_grace() {
    let ((next, _below), shutdown) = (mock(), node().shutdown);
    let token = shutdown.clone();
    let mut running = start(
        stage(move |request, next| drain::until_stopped(token.clone().into(), request, next)).layer(next),
        call(),
    );
    shutdown.cancel();
    running.assert_pending();
    advance(drain::GRACE / 2).await;
    running.assert_pending();
    advance(drain::GRACE).await;
    assert_eq!(Reason::of(&running.outcome().unwrap_err()), Some(Reason::ShuttingDown));
}

#[test]
fn a_place_in_a_queue_is_held_until_the_answer_is_dropped() {
    let ((next, mut below), admission) = (mock(), admission::Admission::new());
    let service = stage(move |request, next| admission.clone().admit(request, next)).layer(next);
    let mut answer = || {
        let mut running = start(service.clone(), call());
        below.answer(Response::new(crate::Body::new(String::from("a"))));
        running.outcome().unwrap()
    };
    let mut answers: Vec<_> = (0..1024).map(|_| answer()).collect();
    assert_eq!(Reason::of(&start(service.clone(), call()).outcome().unwrap_err()), Some(Reason::Overloaded));
    answers.pop();
    answer();
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_an_election_and_runs_here_if_this_node_wins() {
    let ((next, mut below), (elect, leadership)) = (mock(), watch::channel(Leadership::Unknown));
    let to_leader = Arc::new(leader::ToLeader { leadership, peers: node().peers });
    let mut running = start(stage(move |request, next| to_leader.clone().route(request, next)).layer(next), call());
    below.assert_idle();
    elect.send_replace(Leadership::Here);
    running.assert_pending();
    below.answer(Response::default());
    running.outcome().unwrap();
}
