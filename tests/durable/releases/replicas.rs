//! Deliveries to replicas whose schemas differ, or are slow to come.

use std::time::Duration;

use futures_util::TryStreamExt;
use prost_types::field_descriptor_proto::Type;
use tidegate_test_backend::{Backend, Options, Reflection};
use tidegate_test_harness::{Relay, eventually};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{ONE_REPLICA, PAYER, mirror_of, until_json_says, until_status_has};
use crate::Scene;
use crate::steps::{assert_has, step, texts};

#[tokio::test]
async fn each_replica_gets_steps_by_its_own_schema_and_none_that_it_would_misread() {
    // The second release has moved `text` to a number that the test back end does not record, and dropped `payload`.
    let next = Options::default().describing("EchoRequest", |request| {
        request.field.retain(|field| field.name() != "payload");
        request.field[0].number = Some(999);
    });

    let scene = Scene::configured("[backends.echo]\naddresses = ['$0', '$1']\nbalance = 'round_robin'").await;
    let first = scene.backend_at(0, Options { max_streams: Some(1), ..Options::default() }).await;
    scene.status_shows("reflection").await;
    scene.command(&["call", "pause", "--method", "Echo"]).await;
    let steps = |body| Vec::from_iter((0..20).map(|number| step(&format!("s{number}"), body, "")));
    let jobs = [
        scene.submit_job(&steps("text = 'any'")).await,
        scene.submit_job(&steps("text = 'old', payload = 'AP8='")).await,
    ];
    let second = scene.backend_at(1, next).await;
    eventually("the second schema", async || {
        (scene.up.log().matches("learnt a schema").count() > 1).then_some(()).ok_or(())
    })
    .await;

    scene.command(&["call", "resume", "--method", "Echo"]).await;
    for job in jobs {
        assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    }
    let (old, new) = (texts(&first), texts(&second));
    assert!(old.iter().all(|text| !text.is_empty()) && new.iter().all(String::is_empty), "{old:?} {new:?}");
    assert_eq!((old.iter().filter(|text| *text == "old").count(), old.len() + new.len()), (20, 40));
    assert!(!new.is_empty());
}

/// A paused job whose one step needs `cents`, which the back end has by now.
async fn job_of_cents(scene: &Scene) -> String {
    scene.status_shows("reflection").await;
    scene.command(&["call", "pause", "--method", "First"]).await;
    scene.submit_job(&["[[tasks]]\ncall = { method = '/test.S/First', body = { cents = 5 } }".to_owned()]).await
}

#[tokio::test]
async fn a_step_waits_for_the_only_replica_that_it_may_fit() {
    let (id, cents) = (("id", Type::String), ("cents", Type::Int64));
    let scene = Scene::configured("[backends.s]\naddresses = ['$0', '$1']").await;
    let fitting = scene.backend_at(0, mirror_of(&[id, cents])).await;
    let job = job_of_cents(&scene).await;
    fitting.kill().await;
    let other = scene.backend_at(1, mirror_of(&[id])).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    until_status_has(&scene, &job, "fits no replica").await;
    let _fitting = scene.backend_at(0, mirror_of(&[id, cents])).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    assert!(other.calls().is_empty());
}

#[tokio::test]
async fn a_step_finds_the_process_that_it_fits_behind_a_balancer() {
    let (id, cents) = (("id", Type::String), ("cents", Type::Int64));
    let scene = Scene::configured(ONE_REPLICA).await;
    let (fitting, other) = (mirror_of(&[id, cents]).start().await, mirror_of(&[id]).start().await);
    // The first connection is the one for health checks.
    let _relay = Relay::balancing(&scene.addresses[0], [&fitting, &other, &other].map(Backend::address).into()).await;
    let job = job_of_cents(&scene).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    assert_eq!((fitting.calls().len(), other.calls().len()), (1, 0));
}

#[tokio::test]
async fn a_schema_that_takes_longer_than_a_delivery_may_is_learnt_all_the_same() {
    let scene = Scene::configured(ONE_REPLICA).await;
    let backend = mirror_of(&[("cents", Type::Int64)]).start().await;
    let (listener, target) = (TcpListener::bind(&scene.addresses[0]).await.unwrap(), backend.address().to_string());
    tokio::spawn(async move {
        loop {
            let (near, far) = (listener.accept().await.unwrap().0, TcpStream::connect(&target).await.unwrap());
            let ((mut from_near, mut to_near), (from_far, mut to_far)) = (near.into_split(), far.into_split());
            // Every answer that holds the descriptors comes late.
            let late = ReaderStream::new(from_far).and_then(async |chunk| {
                if chunk.windows(10).any(|bytes| bytes == b"test.proto") {
                    tokio::time::sleep(Duration::from_millis(1500)).await;
                }
                Ok(chunk)
            });
            tokio::spawn(async move { tokio::io::copy(&mut from_near, &mut to_far).await });
            tokio::spawn(async move { tokio::io::copy(&mut StreamReader::new(Box::pin(late)), &mut to_near).await });
        }
    });
    scene.status_shows("reflection").await;
    let step = "[[tasks]]\ntimeout = '2s'\ncall = { method = '/test.S/First', body = { cents = 5 } }";
    let job = scene.submit_job(&[step.to_owned()]).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
}

#[tokio::test]
async fn replicas_without_reflection_hide_no_schema() {
    let mut scene = Scene::configured("").await;
    let mut replicas = vec![Backend::start().await];
    for _ in 0..11 {
        replicas.push(Options { reflection: Reflection::None, ..Options::default() }.start().await);
    }
    let addresses = Vec::from_iter(replicas.iter().map(|replica| replica.address().to_string()));
    // Which one is asked first is chance. Each back end has its own draw.
    let config = String::from_iter((0..8).map(|number| format!("[backends.b{number}]\naddresses = {addresses:?}\n")));
    scene.restart_as(&config, &[]).await;
    eventually("every schema", async || {
        (scene.up.log().matches("learnt a schema").count() == 8).then_some(()).ok_or(())
    })
    .await;
}

#[tokio::test]
async fn questions_that_overlap_at_a_restarted_server_with_only_the_older_reflection_stop_no_json() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\nschema.interval = '5s'")).await;
    let options = Options { reflection: Reflection::V1alpha, ..mirror_of(&[PAYER]) };
    let old = scene.backend_at(0, options.clone()).await;
    scene.status_shows("test.S").await;
    old.kill().await;
    let new = scene.backend_at(0, Options { reflects_on: Some(0), ..options }).await;
    let questions = async |least| {
        eventually("questions", async || (new.reflected().len() >= least).then_some(()).ok_or(new.reflected())).await
    };
    // After the regular fetch, a sample and a borrowing call each ask the connection for health checks.
    questions(1).await;
    let resuming = async {
        questions(4).await;
        new.resume_reflection();
    };
    tokio::join!(until_json_says(&scene, r#"{"payer":"ann"}"#), resuming);
    let status = scene.command(&["status"]).await + &scene.up.log();
    assert!(!status.contains("lost its reflection"), "{status}");
}
