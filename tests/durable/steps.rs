//! Jobs whose calls read each other's replies, and are undone.

use std::time::Duration;

use futures_util::TryStreamExt;
use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet, MethodDescriptorProto,
    ServiceDescriptorProto,
};
use tidegate_test_backend::{Backend, Options, Reflection};
use tidegate_test_harness::eventually;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::Scene;

const ECHO: &str = "method = '/test.echo.v1.EchoService/Echo'";
const DECLINED: &str = "script = { code = 9, message = 'declined' }";

/// A task with this body, and more lines.
fn step(name: &str, body: &str, more: &str) -> String {
    format!("[[tasks]]\nname = '{name}'\ncall = {{ {ECHO}, body = {{ {body} }} }}\n{more}\n")
}

fn undo(body: &str) -> String {
    format!("undo = {{ {ECHO}, body = {{ {body} }} }}")
}

fn texts(backend: &Backend) -> Vec<String> {
    backend.calls().into_iter().flat_map(|call| call.texts).collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    parts.iter().for_each(|part| assert!(words.contains(part), "{part:?} is not in:\n{text}"));
}

impl Scene {
    fn write_job(&self, tasks: &[String]) {
        std::fs::write(self.site.path("job.toml"), tasks.concat()).expect("a writable directory");
    }

    async fn submit_job(&self, tasks: &[String]) -> String {
        self.write_job(tasks);
        self.command(&["job", "submit", "job.toml"]).await.trim().to_owned()
    }

    async fn status_at_end(&self, job: &str) -> String {
        self.site.run(&self.up, &["job", "wait", job]).await;
        self.command(&["job", "status", job]).await
    }
}

async fn started(settings: &str) -> (Scene, Backend) {
    let scene = Scene::new(settings).await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    (scene, backend)
}

#[tokio::test]
async fn a_step_reads_earlier_replies_and_a_dry_run_sends_nothing() {
    let (scene, backend) = started("").await;
    let tasks = [
        step("charge", "text = '$${x}', payload = 'AP8='", &undo("text = 'refund ${charge.text}'")),
        step("reserve", "text = '${charge.text} at ${charge.backend}', payload = '${charge.payload}'", ""),
    ];
    scene.write_job(&tasks);
    assert_has(
        &scene.command(&["job", "submit", "job.toml", "--dry-run"]).await,
        &["(reserve) [after charge]", "undo"],
    );
    assert_eq!(scene.command(&["job", "list", "--ids"]).await, "");

    let job = scene.submit_job(&tasks).await;
    let request = r#"request {"payload":"AP8=","text":"${x} at at 0"}"#;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded", request, "undo task 2: skipped"]);
    assert_eq!(texts(&backend), ["${x}", "${x} at at 0"]);
    assert_has(&scene.command(&["job", "logs", &job, "--task", "1"]).await, &[r#""text":"${x} at at 0""#]);
}

#[tokio::test]
async fn a_mistake_refuses_the_whole_job_and_names_the_task_and_the_place() {
    let (scene, backend) = started("").await;
    let first = step("first", "", "") + "[[tasks]]\nname = 'script'\ncommand = ['true']\n";
    let misspelt =
        "[[tasks]]\nname = 'bad'\ncall = { method = '/test.echo.v1.EchoService/Ecko', body = {} }".to_owned();
    for (task, parts) in [
        (misspelt, &["Ecko"][..]),
        (step("bad", "script = { kode = 1 }", ""), &["script", "kode"]),
        (step("bad", "script = { code = 'one' }", ""), &["script.code"]),
        (step("bad", "text = '${first.txet}'", ""), &["${first.txet}", "it has text"]),
        (step("bad", "text = '${first.index}'", ""), &["text", "of type uint32", "of type string"]),
        (step("bad", "text = '${frist.text}'", ""), &["no task of this job is called \"frist\""]),
        (step("bad", "text = '${script.text}'", ""), &["is a command"]),
        (step("bad", "text = '${bad.text}'", ""), &["only its undo"]),
        (step("bad", "text = '${last.text}'", "") + &step("last", "", ""), &["comes later"]),
        (step("bad", "", &undo("txet = ''")), &["the undo of", "txet"]),
        (step("bad", "", "depends_on = ['last']") + &step("last", "text = '${bad.text}'", ""), &["cycle", "last"]),
        (step("bad", "", &format!("when = 'always'\n{}", undo(""))), &["can have no undo"]),
    ] {
        scene.write_job(&[first.clone(), task]);
        for flags in [&["--dry-run"][..], &[]] {
            let complaint = scene.failure(&[&["job", "submit", "job.toml"], flags].concat()).await;
            assert_has(&complaint, &[parts, &["bad"]].concat());
        }
    }
    assert_eq!((scene.command(&["job", "list", "--ids"]).await.as_str(), backend.calls().len()), ("", 0));
}

#[tokio::test]
async fn a_job_whose_undo_fails_needs_attention_until_it_is_retried_and_then_starts_anew() {
    let (mut scene, backend) = started("").await;
    let once = "script = { code = 9, message = 'refunds are closed', fail_times = 1 }";
    let tasks = [
        step("charge", "text = 'charge'", &undo("text = 'refund ${charge.text}'")),
        step("reserve", "text = 'reserve ${charge.text}'", &undo(&format!("text = 'release', {once}"))),
        step("mail", "text = 'mail', script = { code = 3, fail_times = 1 }", "depends_on = ['reserve']"),
        step("sorry", "text = 'sorry'", "when = 'failure'\ndepends_on = ['mail']"),
    ];
    let job = scene.submit_job(&tasks).await;
    let why = ["needs attention", "task 5 (undo reserve) did not succeed", "refunds are closed", "tidegate job retry"];
    assert_has(&scene.status_at_end(&job).await, &why);
    assert_eq!(texts(&backend), ["charge", "reserve charge", "mail", "release", "sorry"]);

    scene.up.restart().await;
    scene.status_shows("needs attention").await;
    assert_eq!(scene.command(&["job", "list", "--attention", "--ids"]).await.trim(), job);
    let attention = async |count: u8| {
        let metrics = scene.up.get("/_tidegate/metrics").await.unwrap();
        metrics.contains(&format!("tidegate_manager_jobs_needing_attention {count}")).then_some(()).ok_or(metrics)
    };
    eventually("the metric", async || attention(1).await).await;

    assert_has(&scene.failure(&["job", "retry", &job, "--wait"]).await, &["undone"]);
    assert_eq!(texts(&backend)[5..], ["release", "refund charge"]);
    eventually("the metric", async || attention(0).await).await;
    scene.command(&["job", "retry", &job, "--wait"]).await;
    assert_eq!(texts(&backend)[7..], ["charge", "reserve charge", "mail"]);

    let keys: Vec<_> = backend.calls().into_iter().map(|call| call.metadata["idempotency-key"].clone()).collect();
    assert_eq!(keys[3], keys[5], "an undo is asked for again under its key");
    assert_eq!(std::collections::BTreeSet::from_iter(&keys).len(), keys.len() - 1, "{keys:?}");
}

#[tokio::test]
async fn a_step_with_no_answer_undoes_nothing_until_it_has_one() {
    let (scene, backend) = started("durable = { attempts = 2 }").await;
    let tasks = [
        step("charge", "text = 'charge'", &undo("text = 'refund'")),
        step(
            "reserve",
            "text = 'reserve ${charge.text}', script = { code = 14, fail_times = 2 }",
            &undo("text = 'release'"),
        ),
        step("mail", &format!("text = '${{reserve.text}}', {DECLINED}"), ""),
    ];
    let job = scene.submit_job(&tasks).await;
    assert_has(&scene.status_at_end(&job).await, &["nobody knows whether task 1 (reserve) took effect"]);
    assert_has(&scene.failure(&["job", "retry", &job, "--wait"]).await, &["undone"]);
    assert_eq!(texts(&backend), ["charge", "reserve charge", "reserve charge", "reserve charge", "release", "refund"]);
}

#[tokio::test]
async fn an_order_key_that_comes_from_a_reference_waits_its_turn() {
    let (scene, backend) = started("[[routes]]\nmethod = 'Echo'\ndurable.order_by = 'text'").await;
    let hung = tidegate_test_backend::Script { hang: true, ..Default::default() };
    let head = scene.submit(crate::scripted(hung), &[]).await;
    let first =
        "[[tasks]]\nname = 'a'\ncall = { method = '/test.echo.v1.EchoService/Put', body = { text = 'scripted' } }\n";
    let job = scene.submit_job(&[first.to_owned(), step("b", "text = '${a.text}'", "")]).await;
    eventually("the step to wait for its turn", async || {
        let status = scene.command(&["job", "status", &job]).await;
        if status.contains(&head) { Ok(()) } else { Err(status) }
    })
    .await;
    assert_eq!(backend.wait_for_calls(|calls| calls.len() >= 2).await.len(), 2);
    scene.command(&["call", "cancel", &head]).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
}

/// A back end whose methods `First`, `Second` and `Undo` say back a message with these fields, numbered from 1.
fn mirror_of(fields: &[(&str, Type)]) -> Options {
    let field = |((name, kind), number): (&(&str, Type), i32)| FieldDescriptorProto {
        name: Some((*name).to_owned()),
        number: Some(number),
        r#type: Some((*kind).into()),
        label: Some(1),
        ..Default::default()
    };
    let method = |name: &str| MethodDescriptorProto {
        name: Some(name.to_owned()),
        input_type: Some(".test.M".into()),
        output_type: Some(".test.M".into()),
        ..Default::default()
    };
    let (field, method) = (fields.iter().zip(1..).map(field).collect(), ["First", "Second", "Undo"].map(method).into());
    let file = FileDescriptorProto {
        name: Some("test.proto".into()),
        package: Some("test".into()),
        syntax: Some("proto3".into()),
        message_type: vec![DescriptorProto { name: Some("M".into()), field, ..Default::default() }],
        service: vec![ServiceDescriptorProto { name: Some("S".into()), method, options: None }],
        ..Default::default()
    };
    Options { descriptors: FileDescriptorSet { file: vec![file] }.encode_to_vec().into(), ..Options::default() }
}

#[tokio::test]
async fn each_replica_gets_steps_by_its_own_schema_and_none_that_it_would_misread() {
    // The second release has moved `text` to a number that the test back end does not record, and dropped `payload`.
    let mut next = FileDescriptorSet::decode(Options::default().descriptors).unwrap();
    let messages = next.file.iter_mut().flat_map(|file| &mut file.message_type);
    let request = messages.into_iter().find(|message| message.name() == "EchoRequest").unwrap();
    request.field.retain(|field| field.name() != "payload");
    request.field.iter_mut().find(|field| field.name() == "text").unwrap().number = Some(999);

    let scene = Scene::configured("[backends.echo]\naddresses = ['$0', '$1']\nbalance = 'round_robin'").await;
    let first = scene.backend_at(0, Options { max_streams: Some(1), ..Options::default() }).await;
    scene.status_shows("reflection").await;
    scene.command(&["call", "pause", "--method", "Echo"]).await;
    let steps = |body| Vec::from_iter((0..20).map(|number| step(&format!("s{number}"), body, "")));
    let jobs = [
        scene.submit_job(&steps("text = 'any'")).await,
        scene.submit_job(&steps("text = 'old', payload = 'AP8='")).await,
    ];
    let second = scene.backend_at(1, Options { descriptors: next.encode_to_vec().into(), ..Options::default() }).await;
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

async fn until_status_has(scene: &Scene, job: &str, words: &str) {
    eventually(words, async || {
        let status = scene.command(&["job", "status", job]).await;
        if status.contains(words) { Ok(()) } else { Err(status) }
    })
    .await;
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
    let scene = Scene::configured("[backends.s]\naddresses = ['$0']").await;
    let (fitting, other) = (mirror_of(&[id, cents]).start().await, mirror_of(&[id]).start().await);
    // The first connection is the one for health checks.
    let turns = [&fitting, &other, &other].map(|backend| backend.address().to_string());
    let listener = TcpListener::bind(&scene.addresses[0]).await.unwrap();
    tokio::spawn(async move {
        for target in turns.into_iter().cycle() {
            let (mut near, mut far) = (listener.accept().await.unwrap().0, TcpStream::connect(target).await.unwrap());
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    let job = job_of_cents(&scene).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    assert_eq!((fitting.calls().len(), other.calls().len()), (1, 0));
}

#[tokio::test]
async fn a_schema_that_takes_longer_than_a_delivery_may_is_learnt_all_the_same() {
    let scene = Scene::configured("[backends.s]\naddresses = ['$0']").await;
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
    let mute = || Options { reflection: Reflection::None, ..Options::default() };
    let _replicas = (
        scene.backend_at(0, mute()).await,
        scene.backend_at(1, Options::default()).await,
        scene.backend_at(2, mute()).await,
    );
    // Which one is asked first is chance. Each back end has its own draw.
    let config =
        String::from_iter((0..8).map(|number| format!("[backends.b{number}]\naddresses = ['$0', '$1', '$2']\n")));
    scene.restart_as(&config, &[]).await;
    eventually("every schema", async || {
        (scene.up.log().matches("learnt a schema").count() == 8).then_some(()).ok_or(())
    })
    .await;
}

#[tokio::test]
async fn a_schema_that_changes_between_steps_is_followed_by_name_or_fails_the_step_unsent() {
    let (id, cents, fee) = (("id", Type::String), ("cents", Type::Int64), ("fee", Type::Int64));
    let job = "[[tasks]]\nname = 'a'\ncall = { method = '/test.S/First', body = { id = 'p-1', cents = 5 } }
        undo = { method = '/test.S/Undo', body = { id = '${a.id}' } }
        [[tasks]]\nname = 'b'\ncall = { method = '/test.S/Second', body = { cents = '${a.cents}' } }";
    let scene = Scene::new("").await;
    for (changed, shown, sent) in [
        (&[id, fee, cents][..], &["state succeeded", r#"reply {"cents":"5"}"#][..], "/test.S/Second"),
        (&[id, fee], &["undone", "was not sent", "cents"], "/test.S/Undo"),
        (&[id, ("cents", Type::String)], &["undone", "of type int64, and the field is of type string"], "/test.S/Undo"),
    ] {
        let backend = scene.backend_at(0, mirror_of(&[id, cents])).await;
        scene.write_job(&[job.to_owned()]);
        eventually("the first schema", async || {
            let checked = scene.site.run(&scene.up, &["job", "submit", "job.toml", "--dry-run"]).await;
            if checked.status.success() { Ok(()) } else { Err(checked) }
        })
        .await;
        scene.command(&["call", "pause", "--method", "Second"]).await;
        let job = scene.submit_job(&[job.to_owned()]).await;
        scene.command(&["job", "logs", &job, "--task", "0", "--follow"]).await;
        backend.kill().await;
        let backend = scene.backend_at(0, mirror_of(changed)).await;
        scene.command(&["call", "resume", "--method", "Second"]).await;
        assert_has(&scene.status_at_end(&job).await, shown);
        assert_eq!(Vec::from_iter(backend.calls().into_iter().map(|call| call.path)), [sent]);
        backend.kill().await;
    }
}
