//! Order keys, groups, a route's own settings, and notices.

use std::time::{Duration, SystemTime};

use tidegate_proto::internal::calls::v1::deliver_response::Result as Answer;
use tidegate_proto::internal::calls::v1::delivery_service_client::DeliveryServiceClient;
use tidegate_proto::internal::calls::v1::{DeliverRequest, delivery_service_server};
use tidegate_proto::tasks::v1::{Call, TaskState};
use tidegate_test_backend::{EchoRequest, Options, Reflection, Script};
use tidegate_test_harness::{PATIENCE, Relay, TOKEN, eventually};
use tonic::Code;

use crate::{ASYNC, Scene, WAIT, assert_refused, text, with_echo};

fn route(durable: &str) -> String {
    format!("[[routes]]\nmethod = 'Echo'\ndurable = {{ {durable} }}")
}

fn with_script(key: &str, script: Script) -> EchoRequest {
    EchoRequest { script: Some(script), ..text(key) }
}

#[tokio::test]
async fn the_calls_of_a_key_arrive_in_order_through_retries_and_a_restart() {
    for by_field in [false, true] {
        let mut scene = Scene::new(&route(if by_field { "order_by = 'text'" } else { "" })).await;
        let backend = scene.backend().await;
        scene.status_shows("reflection").await;
        scene.command(&["call", "pause", "--backend", "echo"]).await;
        let mut ids = Vec::new();
        for place in 0..30 {
            let key = ["a", "b", "c"][place % 3];
            let script = Script {
                code: Code::Unavailable as _,
                fail_times: 2,
                delay_ms: 30 - place as u32,
                ..Script::default()
            };
            let header = [("tidegate-order-key", key)];
            ids.push(scene.submit(with_script(key, script), if by_field { &[] } else { &header }).await);
        }
        scene.up.restart().await;
        scene.waits_for(&ids[0], "back end echo is paused").await;
        scene.waits_for(&ids[3], &format!("waits for call {}, the head of order key \"a\"", ids[0])).await;
        let keys = scene.command(&["call", "keys", "--oldest"]).await;
        assert_eq!(keys.lines().nth(1).unwrap().split_whitespace().take(3).collect::<Vec<_>>(), ["a", "10", &ids[0]]);

        scene.command(&["call", "resume", "--backend", "echo"]).await;
        for id in &ids {
            assert_eq!(scene.ended(id).await.state(), TaskState::Succeeded);
        }
        for (first, key) in ["a", "b", "c"].into_iter().enumerate() {
            let calls = backend.calls().into_iter().filter(|call| call.texts[0] == key);
            let arrived: Vec<_> = calls.map(|call| call.metadata["tidegate-job"].clone()).collect();
            assert!(
                arrived.iter().eq([&ids[first]; 2].into_iter().chain(ids[first..].iter().step_by(3))),
                "{arrived:?}"
            );
        }
        assert!(backend.calls().iter().all(|call| !call.metadata.contains_key("tidegate-order-key")));
    }
}

#[tokio::test]
async fn a_call_whose_key_cannot_be_read_is_refused_and_the_cause_is_a_problem() {
    let scene = Scene::new(&route("order_by = 'text'")).await;
    assert_refused(scene.echo(text("k"), &[ASYNC]).await, Code::Unavailable, "does not describe the method now");
    let backend = scene.backend().await;
    eventually("the schema", async || scene.echo(text("k"), &[WAIT]).await).await;
    assert_refused(
        scene.echo(text("k"), &[ASYNC, ("tidegate-order-key", "k")]).await,
        Code::InvalidArgument,
        "by their field text",
    );
    assert_refused(scene.echo(text(&"k".repeat(256)), &[ASYNC]).await, Code::InvalidArgument, "allows 255");

    for (wrong, cause) in [("order_by = 'txt'", "has no field \"txt\""), ("group_by = 'script'", "is a message")] {
        scene.reload(&with_echo(&route(wrong))).await;
        assert_refused(scene.echo(text("k"), &[ASYNC]).await, Code::FailedPrecondition, cause);
        scene.status_shows(cause).await;
    }
    assert_eq!(backend.calls().len(), 1);

    let scene = Scene::new(&route("order_by = 'text'")).await;
    let _backend = scene.backend_at(0, Options { reflection: Reflection::None, ..Options::default() }).await;
    eventually("its answer", async || {
        let refusal = scene.echo(text("k"), &[ASYNC]).await.unwrap_err();
        (refusal.code() == Code::FailedPrecondition).then_some(()).ok_or(refusal)
    })
    .await;
}

#[tokio::test]
async fn a_back_end_that_hangs_up_holds_up_no_key_and_one_that_falls_silent_does() {
    // With slow reflection the first delivery borrows a connection, so an idle one falls silent beside it.
    for (falls_silent, reflects_on) in [(false, None), (true, None), (true, Some(1))] {
        let scene = Scene::new("keepalive_interval = '500ms'\nkeepalive_timeout = '2s'").await;
        let backend = scene.backend_at(1, Options { reflects_on, ..Options::default() }).await;
        let relay = Relay::start(&scene.addresses[0], backend.address()).await;
        backend.set_delay(PATIENCE);
        let key = [("tidegate-order-key", "k")];
        let (first, second) = (scene.submit(text("first"), &key).await, scene.submit(text("second"), &key).await);
        backend.wait_for_calls(|calls| calls.len() == 1).await;
        backend.set_delay(Duration::ZERO);
        backend.resume_reflection();
        scene.status_shows("reflection").await;
        relay.break_connections(falls_silent);
        assert_eq!(scene.ended(&first).await.attempt_count, 2);
        if falls_silent {
            scene.waits_for(&second, "a lost delivery of the call before it").await;
        } else {
            scene.ended(&second).await;
        }
    }
}

#[tokio::test]
async fn a_clean_stop_lets_a_slow_delivery_finish_and_holds_up_no_key() {
    let mut scene = Scene::new("").await;
    let backend = scene.backend().await;
    let (key, slow) = ([("tidegate-order-key", "k")], Script { delay_ms: 4000, ..Script::default() });
    let (first, second) = (scene.submit(with_script("a", slow), &key).await, scene.submit(text("b"), &key).await);
    backend.wait_for_calls(|calls| calls.len() == 1).await;
    assert!(scene.up.stop().await.success());
    scene.up.restart().await;
    assert_eq!(scene.ended(&first).await.attempt_count, 1);
    assert_eq!(scene.ended(&second).await.state(), TaskState::Succeeded);
}

#[tokio::test]
async fn a_gateway_refuses_a_delivery_past_its_deadline() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    scene.echo(text("first"), &[WAIT]).await.unwrap();
    let client = tidegate_client::Client::new([scene.up.address.parse().unwrap()], TOKEN.parse().ok());
    let mut gateway = DeliveryServiceClient::new(client.channel(delivery_service_server::SERVICE_NAME));
    let call = Some(Call { method: "/test.echo.v1.EchoService/Echo".into(), ..Call::default() });
    let deadline = Some((SystemTime::now() - Duration::from_millis(1)).into());
    let late = DeliverRequest { backend: "echo".into(), job_id: "j".into(), call, deadline, ..Default::default() };
    let answer = gateway.deliver(late).await.unwrap().into_inner().result;
    assert!(matches!(&answer, Some(Answer::NotSent(why)) if why.contains("after its deadline")), "{answer:?}");
    assert_eq!(backend.calls().len(), 1);
}

#[tokio::test]
async fn a_group_at_its_limit_delays_no_other_and_a_reload_limits_a_backlog() {
    let scene = Scene::new(&route("group_by = 'text', group_concurrency = 2")).await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    let mut ids = Vec::new();
    for _ in 0..5 {
        ids.push(scene.submit(with_script("noisy", Script { hang: true, ..Script::default() }), &[]).await);
    }
    scene.waits_for(&ids[4], "its group is at the group_concurrency of 2").await;
    scene.echo(text("quiet"), &[WAIT]).await.unwrap();
    assert!(scene.command(&["call", "groups"]).await.lines().nth(1).unwrap().starts_with("noisy  5"));

    // The calls were accepted under another route than this.
    scene.reload(&with_echo("[[routes]]\nservice = 'test.*'\ndurable = { concurrency = 1 }")).await;
    eventually("two calls to wait", async || {
        let list = scene.command(&["call", "list"]).await;
        (list.matches("route test.*/* is at its concurrency of 1").count() == 2).then_some(()).ok_or(list)
    })
    .await;
    assert_eq!(backend.wait_for_calls(|calls| calls.len() >= 4).await.len(), 4);
}

#[tokio::test]
async fn a_route_s_own_keys_replace_its_back_end_s() {
    let own = route("mode = 'wait', retry_on = ['ABORTED'], attempts = 3, drop_credentials = ['x-secret']");
    let scene = Scene::new(&format!("durable.store_credentials = ['x-secret']\n{own}")).await;
    let backend = scene.backend().await;
    let aborted = with_script("k", Script { code: Code::Aborted as _, ..Script::default() });
    assert_eq!(scene.echo(aborted, &[("x-secret", "hush-hush")]).await.unwrap_err().code(), Code::Aborted);
    assert_eq!(backend.calls().len(), 3);
    assert!(!backend.calls()[0].metadata.contains_key("x-secret") && !scene.on_disk().contains("hush-hush"));
}

#[tokio::test]
async fn a_call_waits_for_the_time_that_it_names() {
    let scene = Scene::new("").await;
    let _backend = scene.backend().await;
    let time = SystemTime::now() + Duration::from_secs(1);
    scene
        .echo(text(""), &[WAIT, ("tidegate-delay", &humantime::format_rfc3339_millis(time).to_string())])
        .await
        .unwrap();
    assert!(SystemTime::now() + Duration::from_millis(1) >= time);
    scene.echo(text(""), &[WAIT, ("tidegate-delay", "2001-01-01T00:00:00+09:00")]).await.unwrap();
}

#[tokio::test]
async fn a_notice_passes_a_closed_route_and_outlasts_a_crash_but_is_not_sent_as_another_type() {
    const NOTICES: &str = "/test.mirror.v1.MirrorService/Plain";
    let routes = format!("{}\nopen = true\n[[routes]]\nallow = []", route(&format!("notify = '{NOTICES}'")));
    let mut scene = Scene::new(&routes).await;
    let _backend = scene.backend().await;
    scene.status_shows("must be unary and take a tidegate.calls.v1.DurableCall").await;
    scene.command(&["call", "pause", "--method", "Plain"]).await;
    let id = scene.submit(text("paid"), &[("idempotency-key", "k")]).await;
    scene.ended(&id).await;
    scene.up.restart().await;
    scene.command(&["call", "resume", "--method", "Plain"]).await;

    eventually("the notice to be held", async || {
        let list = scene.command(&["call", "list", "--group", "tidegate:notify/"]).await;
        list.contains("it takes a test.mirror.v1.Thing").then_some(()).ok_or(list)
    })
    .await;

    // With no schema, the method is taken on trust.
    scene.reload(&with_echo(&format!("schema.reflection = false\n{routes}"))).await;
    let list = ["call", "list", "--caller", "tidegate:notify", "--state", "succeeded", "--ids"];
    let notice =
        eventually("the notice", async || Some(scene.command(&list).await).filter(|ids| !ids.is_empty()).ok_or(()))
            .await;
    assert_eq!(scene.command(&["call", "list", "--ids"]).await, format!("{notice}{id}\n"));
    assert!(scene.command(&["call", "show", notice.trim()]).await.contains(NOTICES));
    assert_eq!(scene.get(notice.trim(), 0).await.unwrap_err().code(), Code::PermissionDenied);
}
