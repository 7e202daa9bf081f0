//! Jobs whose calls read each other's replies, and are undone.

use tidegate_test_backend::Backend;
use tidegate_test_harness::eventually;

use crate::Scene;

const ECHO: &str = "method = '/test.echo.v1.EchoService/Echo'";
const DECLINED: &str = "script = { code = 9, message = 'declined' }";

/// A task with this body, and more lines.
pub(crate) fn step(name: &str, body: &str, more: &str) -> String {
    format!("[[tasks]]\nname = '{name}'\ncall = {{ {ECHO}, body = {{ {body} }} }}\n{more}\n")
}

fn undo(body: &str) -> String {
    format!("undo = {{ {ECHO}, body = {{ {body} }} }}")
}

pub(crate) fn texts(backend: &Backend) -> Vec<String> {
    backend.calls().into_iter().flat_map(|call| call.texts).collect()
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    parts.iter().for_each(|part| assert!(words.contains(part), "{part:?} is not in:\n{text}"));
}

impl Scene {
    pub(crate) fn write_job(&self, tasks: &[String]) {
        std::fs::write(self.site.path("job.toml"), tasks.concat()).expect("a writable directory");
    }

    pub(crate) async fn submit_job(&self, tasks: &[String]) -> String {
        self.write_job(tasks);
        self.command(&["job", "submit", "job.toml"]).await.trim().to_owned()
    }

    pub(crate) async fn status_at_end(&self, job: &str) -> String {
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
