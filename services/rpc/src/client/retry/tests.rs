use tidegate_test_harness::layers::{Below, Running, assert_keeps_readiness, mock, start};
use tokio::time::advance;

use super::*;
use crate::client::call::Options;
use crate::{Identity, Peers};

fn address(name: &str) -> Address {
    format!("{name}.test:1").parse().unwrap()
}

fn call(options: Options, idempotent: bool) -> Call {
    let replicas = Replicas::new(Peers::new(Identity::default()), "a.B", vec![address("a"), address("b")]);
    let mut request = Request::default();
    if idempotent {
        request.extensions_mut().insert(Idempotent);
    }
    Call { request, replicas: Arc::new(replicas), options, timing: None }
}

struct Scene(Running<Result<Response, Status>>, Below<Sending, Attempt>);

impl Scene {
    fn new(options: Options, idempotent: bool) -> Self {
        let (sender, below) = mock();
        Self(start(layer().layer(sender), call(options, idempotent)), below)
    }

    #[track_caller]
    fn at(&mut self, name: &str, attempt: Attempt) {
        self.0.assert_pending();
        assert_eq!(self.1.answer(attempt).address, address(name));
    }

    fn failure(mut self) -> Option<Reason> {
        let failure = self.0.outcome().err();
        self.1.assert_idle();
        failure.map(|failure| Reason::of(&failure).unwrap())
    }
}

fn lost() -> Attempt {
    Attempt::Lost(Reason::ConnectionLost.error(""))
}

fn answered() -> Attempt {
    Attempt::Answered(Response::default())
}

#[tokio::test(start_paused = true)]
async fn a_call_that_never_ran_tries_each_address_once() {
    let mut scene = Scene::new(Options::default(), false);
    scene.at("a", Attempt::NeverRan("refused".into()));
    scene.at("b", Attempt::NeverRan("refused".into()));
    assert_eq!(scene.failure(), Some(Reason::Unreachable));
}

#[tokio::test(start_paused = true)]
async fn a_hint_is_followed_even_by_a_channel_without_repeats() {
    let mut scene = Scene::new(Options { without_repeats: true, ..Options::default() }, false);
    scene.at("a", Attempt::NotLeader(Some(address("c"))));
    scene.at("c", answered());
    assert_eq!(scene.failure(), None);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_may_have_run_is_repeated_only_if_that_is_safe_and_nobody_else_repeats_it() {
    for (idempotent, without_repeats) in [(false, false), (true, true)] {
        let mut scene = Scene::new(Options { without_repeats, ..Options::default() }, idempotent);
        scene.at("a", lost());
        assert_eq!(scene.failure(), Some(Reason::ConnectionLost));
    }
    let mut scene = Scene::new(Options::default(), true);
    scene.at("a", lost());
    scene.at("b", answered());
    assert_eq!(scene.failure(), None);
}

#[tokio::test(start_paused = true)]
async fn rounds_are_apart_and_attempts_stop_at_five() {
    let mut scene = Scene::new(Options::default(), true);
    for _ in 0..2 {
        scene.at("a", lost());
        scene.at("b", lost());
        scene.0.assert_pending();
        scene.1.assert_idle();
        advance(Duration::from_millis(20)).await;
    }
    scene.at("a", lost());
    assert_eq!(scene.failure(), Some(Reason::ConnectionLost));
}

#[tokio::test(start_paused = true)]
async fn it_keeps_readiness() {
    assert_keeps_readiness::<_, _, Sending, Attempt>(layer(), || call(Options::default(), true));
}
