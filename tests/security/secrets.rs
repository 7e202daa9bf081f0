//! Where no secret may turn up.

use serde_json::json;
use tidegate_test_harness::TOKEN;
use tonic::Code;

use crate::caller::{Caller, PROTOCOLS, Protocol};
use crate::issuer::{SigningKey, USERS, claims};
use crate::{ALICE, ECHO, GET, LIST_JOBS, PARTNERS, SUBMIT_JOB, Scene, scoped};

#[tokio::test]
async fn no_secret_is_in_a_log_an_error_a_metric_a_task_or_the_journal() {
    let (scene, key) = (Scene::new().await, SigningKey::new(1));
    let (jwt, expired, admin) = (key.good_token(), key.sign(&claims("exp", json!(1))), scoped("admin"));
    let [cluster, credential, fixed, cookie, proxy, wrong] =
        ["between-roles", "of-the-back-end", "set-for-it", "crumbs", "for-a-proxy", "mistyped-secret"];
    scene.write("jwks.json", key.jwks());
    scene.write("credential", credential);
    scene.configure(&format!(
        "credential = {{ file = 'credential', header = 'x-service' }}\nset_metadata = {{ x-fixed = '{fixed}' }}
        {PARTNERS}{USERS}key_file = 'jwks.json'\n[[routes]]\nmethod = 'Echo'\nauth = ['partners', 'users']
        [[routes]]\nopen = true\n[observability]\naccess_log = 'access.log'"
    ));
    let arguments = ["up", "--data-dir", "up", "--config", "gateway.toml"];
    let mut up = scene
        .start(&arguments, |command| command.env("TIDEGATE_CLUSTER_TOKEN", cluster).env("TIDEGATE_LOG", "trace"))
        .await;
    let nobody = Caller::at(&up.address).with("cookie", cookie).with("proxy-authorization", proxy);
    let operator = nobody.bearing(&admin).with("x-api-key", ALICE);
    operator.until(LIST_JOBS, Code::Ok).await;

    let mut said = String::new();
    let durable = nobody.with("tidegate-durable", "wait").with("x-note", "journaled-note");
    let keyed = [ALICE, wrong].map(|key| durable.with("x-api-key", key));
    let bearers = [jwt.as_str(), &expired, TOKEN, wrong].map(|secret| durable.bearing(secret));
    for (caller, protocol) in keyed.iter().chain(&bearers).zip(PROTOCOLS.into_iter().cycle()) {
        for path in [ECHO, GET, LIST_JOBS] {
            said += &format!("{:?}", caller.call(protocol, path, &json!({})).await);
        }
    }
    // Ended calls are compressed, which could hide a secret. These two stay as they were written.
    let delayed =
        nobody.with("tidegate-durable", "async").with("tidegate-delay", "1h").with("x-note", "journaled-note");
    for delayed in [delayed.with("x-api-key", ALICE), delayed.bearing(&jwt)] {
        assert_eq!(delayed.call(Protocol::Grpc, ECHO, &json!({})).await.code, Code::Ok);
    }
    operator.call(Protocol::Rest, SUBMIT_JOB, &json!({ "tasks": [{ "call": { "method": ECHO } }] })).await.ok();
    assert_eq!(scene.seen("x-service")[0].as_deref(), Some(credential));

    let environments = scene.site.stdout(&up, &["run", "--", "sh", "-c", "env; cat /proc/$PPID/environ; true"]).await;
    assert!(environments.contains("PATH="));
    let mut pages = String::new();
    for page in ["/_tidegate/metrics", "/tidegate/v1/gateway", "/tidegate/v1/jobs", "/_tidegate/openapi.json"] {
        let response = operator.get(page).await;
        assert!(response.status().is_success(), "{response:?}");
        pages += &String::from_utf8_lossy(response.body());
    }
    for page in ["/_tidegate/metrics", "/_tidegate/ready", "/_tidegate/", "/_tidegate/openapi.json"] {
        let text = String::from_utf8_lossy(nobody.get(page).await.body()).into_owned();
        for private in ["partners:alice", "users:carol", "journaled-note", "x-note", "/environ"] {
            assert!(!text.is_empty() && !text.contains(private), "{private} is in {page}");
        }
    }
    scene.write("keys", format!("{ALICE}\n"));
    tidegate_test_harness::eventually("a complaint about the keys", async || {
        keyed[0].call(Protocol::Grpc, ECHO, &json!({})).await.ok();
        up.log().contains("stays in use").then_some(()).ok_or(())
    })
    .await;
    up.stop().await;
    let files = walkdir::WalkDir::new(scene.site.path("up")).into_iter().flatten();
    let stored: Vec<u8> = files.filter_map(|file| std::fs::read(file.path()).ok()).flatten().collect();
    let stored = String::from_utf8_lossy(&stored).replace('\0', "");
    assert!(stored.contains("journaled-note"));

    let accesses = std::fs::read_to_string(scene.site.path("access.log")).expect("an access log");
    assert!(accesses.contains(r#""caller":"users:carol""#), "{accesses}");

    let places =
        [("logs", up.log() + &accesses), ("answers", said), ("task", environments), ("pages", pages), ("data", stored)];
    for (place, text) in places {
        for secret in [TOKEN, ALICE, &admin, &jwt, &expired, cluster, credential, fixed, cookie, proxy, wrong] {
            assert!(!text.contains(secret), "{secret} is in the {place}");
        }
    }
}
