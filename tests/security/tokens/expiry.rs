//! What lets callers in expires once its file is gone. What the cluster needs in order to run does not.

use std::fs;

use serde_json::json;
use tidegate_rpc::tls::{ClientFiles, KeyPairFiles};
use tidegate_test_harness::{Process, eventually};
use tonic::Code::{self, Unauthenticated};

use crate::caller::{Caller, Protocol};
use crate::issuer::{SigningKey, USERS};
use crate::{ALICE, ECHO, GET, LIST_JOBS, PARTNERS, Scene, scoped};

async fn until_unusable(server: &Process, stale: usize, expired: usize) {
    let samples = [("stale", stale), ("expired", expired)]
        .map(|(state, count)| format!("tidegate_unusable_files{{state=\"{state}\"}} {count}\n"));
    eventually(&samples.concat(), async || {
        let page = server.get("/_tidegate/metrics").await.expect("metrics");
        samples.iter().all(|sample| page.contains(sample)).then_some(()).ok_or(page)
    })
    .await;
}

fn remove(scene: &Scene, names: &[&str]) {
    for name in names {
        fs::remove_file(scene.site.path(name)).expect("a file");
    }
}

#[tokio::test]
async fn api_keys_and_jwt_keys_outlast_a_swap_but_not_a_deletion() {
    let (scene, key) = (Scene::new().await, SigningKey::new(1));
    scene.write("jwks.json", key.jwks());
    let settings = format!("{PARTNERS}{USERS}key_file = 'jwks.json'\n[[routes]]\nauth = ['partners', 'users']");
    let gateway = scene.gateway(&settings).await;
    let nobody = Caller::at(&gateway.address);
    let callers = [nobody.with("x-api-key", ALICE), nobody.bearing(&key.good_token())];
    callers[0].until(ECHO, Code::Ok).await;

    remove(&scene, &["keys"]);
    scene.write("jwks.json", "");
    gateway.logged("keys: No such file").await;
    for caller in &callers {
        caller.assert_passes(ECHO).await;
    }
    // The time runs whether or not anyone calls.
    until_unusable(&gateway, 0, 2).await;
    gateway.logged("has expired, and lets nobody in").await;
    for caller in &callers {
        caller.assert_refused(ECHO, Unauthenticated, "KEYS_EXPIRED").await;
    }

    scene.write("keys", format!("alice {ALICE}"));
    scene.write("jwks.json", key.jwks());
    for caller in &callers {
        caller.until(ECHO, Code::Ok).await;
    }
    until_unusable(&gateway, 0, 0).await;
}

#[tokio::test]
async fn the_tokens_of_users_expire_with_their_files_and_the_one_between_roles_does_not() {
    let scene = Scene::new().await;
    scene.configure("");
    let start = async |directory, files: &[(&str, &str)]| {
        let arguments = ["up", "--data-dir", directory, "--config", "gateway.toml"];
        scene.start(&arguments, |command| command.env_remove("TIDEGATE_TOKEN").envs(files.iter().copied())).await
    };
    scene.write("token", "of-users");
    scene.write("cluster", "of-roles");
    let files = [("TIDEGATE_TOKEN_FILE", "token"), ("TIDEGATE_CLUSTER_TOKEN_FILE", "cluster")];
    let (apart, shared) = (start("apart", &files).await, start("shared", &files[..1]).await);
    for up in [&apart, &shared] {
        Caller::at(&up.address).bearing("of-users").until(LIST_JOBS, Code::Ok).await;
    }

    remove(&scene, &["token", "cluster", "scoped"]);
    for secret in ["of-users", &scoped("read")] {
        let caller = Caller::at(&apart.address).bearing(secret);
        caller.until(LIST_JOBS, Unauthenticated).await;
        caller.assert_passes(ECHO).await;
    }
    assert!(scene.seen("authorization").iter().all(Option::is_none), "a back end saw an expired token");
    until_unusable(&apart, 1, 2).await;
    until_unusable(&shared, 1, 1).await;
    for up in [&apart, &shared] {
        Caller::at(&up.address).with("tidegate-durable", "wait").assert_passes(ECHO).await;
    }
}

#[tokio::test]
async fn the_authorities_of_clients_expire_with_their_file_and_the_server_s_certificate_does_not() {
    let scene = Scene::new().await;
    scene.run(&["certificate", "node", "--host", "localhost"]).await;
    scene.run(&["certificate", "dave", "--client"]).await;
    let file = |name| scene.site.directory().join(name);
    fs::copy(file("tls/ca.pem"), file("clients.pem")).expect("a file");
    let (tls, optional) =
        ("cert = 'tls/node.pem', key = 'tls/node.key', client_ca = 'clients.pem'", scene.site.address());
    let gateway = scene
        .gateway(&format!(
            "[listener_defaults]\ntls = {{ {tls} }}
            [[listeners]]\naddress = '{optional}'\ntls = {{ {tls}, client_optional = true }}
            [[routes]]\nmethod = 'Echo'\nauth = ['certificate']
            [[routes]]\nallow = [{{ method = '*' }}]"
        ))
        .await;
    let key_pair = Some(KeyPairFiles { certificate: file("tls/dave.pem"), key: file("tls/dave.key") });
    let files = ClientFiles { ca: Some(file("tls/ca.pem")), key_pair };
    let [required, optional] = [&gateway.address, &optional].map(|address| Caller::at(address).by_tls(&files));
    for dave in [&required, &optional] {
        dave.until(ECHO, Code::Ok).await;
    }

    remove(&scene, &["clients.pem", "tls/node.pem", "tls/node.key"]);
    optional.until(ECHO, Unauthenticated).await;
    optional.assert_passes(GET).await;
    eventually("a refused handshake", async || {
        required.try_call(Protocol::Grpc, GET, &json!({})).await.err().ok_or("it was let in")
    })
    .await;

    fs::copy(file("tls/ca.pem"), file("clients.pem")).expect("a file");
    required.until(ECHO, Code::Ok).await;
}
