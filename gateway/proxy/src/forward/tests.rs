//! Each layer alone. The retry layer's tests are beside it, and the shared layers' are in `tidegate-rpc`.

use std::time::Duration;

use http_body_util::BodyExt;
use tidegate_rpc::Reason;
use tidegate_rpc::retry::never_ran;
use tidegate_test_harness::layers::{assert_keeps_readiness, mock, start};
use tokio::time::advance;
use tower::Layer;

use super::*;
use crate::upstream::fixture::{backend, call};

type Answer = Response<Body>;

#[tokio::test(start_paused = true)]
async fn a_stock_concurrency_limit_can_sit_above_or_below_any_layer() {
    let backend = backend("a", "");
    let call = || call(&backend, "timeout = '1s'");
    assert_keeps_readiness::<_, _, Box<Call>, Answer>(stage(apply_route), call);
    assert_keeps_readiness::<_, _, Box<Call>, Answer>(stage(mirror::send_a_copy), call);
    assert_keeps_readiness::<_, _, Box<Call>, Answer>(stage(upstream::hold_a_place), call);
}

#[tokio::test(start_paused = true)]
async fn a_route_edits_metadata_each_way_and_only_shortens_a_deadline() {
    let route =
        "timeout = '5s'\nremove_metadata = ['x-old']\nset_metadata.x-new = '2'\nset_response_metadata.x-back = '3'";
    for (own, expected) in [(None, 5), (Some(9), 5), (Some(2), 2)] {
        let ((next, mut below), mut call) = (mock(), call(&backend("a", ""), route));
        call.deadline = own.map(|seconds| Deadline::after(Duration::from_secs(seconds)));
        let mut running = start(stage(apply_route).layer(next), call);
        let sent = below.answer(Answer::default());
        assert_eq!(sent.deadline.unwrap().remaining(), Duration::from_secs(expected));
        assert_eq!(Vec::from_iter(sent.request.headers().keys()), ["x-new"]);
        assert_eq!(running.outcome().unwrap().headers()["x-back"], "3");
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_gets_the_same_bytes_and_its_call_never_waits_for_it() {
    let ((next, mut below), mut call) = (mock(), call(&backend("a", ""), ""));
    call.mirror = Some(backend("shadow", ""));
    let mut running = start(stage(mirror::send_a_copy).layer(next), call);
    let sent = below.answer(Answer::default());
    assert!(running.outcome().is_ok());
    assert_eq!(sent.request.into_body().collect().await.unwrap().to_bytes(), "hello");

    let (copy, _unanswered) = below.next().await;
    assert!(copy.backend.name() == "shadow" && copy.deadline.is_some());
    assert_eq!(copy.request.headers()["tidegate-mirror"], "true");
    assert_eq!(copy.request.into_body().collect().await.unwrap().to_bytes(), "hello");
}

#[tokio::test(start_paused = true)]
async fn a_call_queues_for_a_place_and_one_beyond_the_queue_is_refused() {
    let ((next, mut below), backend) = (mock::<_, Answer>(), backend("a", "max_calls = 1\nmax_queued = 1"));
    let begin = || start(stage(upstream::hold_a_place).layer(next.clone()), call(&backend, ""));
    let (_first, mut second, mut third) = (begin(), begin(), begin());
    let placed = below.take();
    below.assert_idle();
    assert_eq!(third.outcome().err().as_ref().and_then(Reason::of), Some(Reason::BackendBusy));
    drop(placed);
    second.assert_pending();
    below.take();
}

#[tokio::test(start_paused = true)]
async fn a_call_that_expires_unsent_says_what_it_waited_for_and_that_it_never_ran() {
    let backend = backend("a", "max_calls = 1\nqueue_timeout = '1h'");
    let begin = || start(tower::service_fn(send), call(&backend, "timeout = '1s'\nwait_for_ready = true"));
    let calls = [(begin(), "a connection to back end a"), (begin(), "a place in the queue of back end a")];
    advance(Duration::from_secs(2)).await;
    for (mut running, awaited) in calls {
        let expired = running.outcome().err().unwrap();
        assert!(expired.message().contains(awaited) && never_ran(&expired), "{expired:?}");
    }
}
