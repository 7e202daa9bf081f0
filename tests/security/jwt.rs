//! JWTs, with keys from files and from a URL.

use aws_lc_rs::hmac;
use serde_json::{Value, json};
use tidegate_test_harness::eventually;
use tonic::Code::{self, Unauthenticated, Unavailable};

use crate::caller::Caller;
use crate::issuer::{Publisher, SigningKey, USERS, claims, now, token};
use crate::{ECHO, Scene};

const ROUTE: &str = "[[routes]]\nauth = ['users']";

fn shared(algorithm: hmac::Algorithm, name: &str, secret: &str) -> String {
    let key = hmac::Key::new(algorithm, secret.as_bytes());
    token(&json!({ "alg": name }), &claims("sub", json!("carol")), |bytes| hmac::sign(&key, bytes).as_ref().into())
}

#[tokio::test]
async fn every_part_of_a_token_is_checked() {
    let (scene, key) = (Scene::new().await, SigningKey::new(1));
    scene.write("jwks.json", key.jwks());
    let gateway = scene.gateway(&format!("{USERS}key_file = 'jwks.json'\n{ROUTE}")).await;
    let (nobody, good) = (Caller::at(&gateway.address), key.good_token());
    let changed = |name, value: Value| key.sign(&claims(name, value));
    let unsigned = |header| token(&header, &claims("sub", json!("carol")), |_| Vec::new());
    let signature = good.rsplit('.').next().expect("three parts");

    nobody.assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;
    for (token, reason) in [
        ("not-a-token".to_owned(), "JWT_MALFORMED"),
        (changed("exp", json!(now() - 60)), "JWT_EXPIRED"),
        (changed("exp", Value::Null), "JWT_CLAIM_MISSING"),
        (changed("nbf", json!(now() + 1800)), "JWT_NOT_YET_VALID"),
        (changed("aud", json!("billing")), "JWT_AUDIENCE_WRONG"),
        (changed("iss", json!("https://other.test")), "JWT_ISSUER_WRONG"),
        (changed("sub", json!("")), "CALLER_INVALID"),
        (unsigned(json!({ "alg": "none" })), "JWT_ALGORITHM_WRONG"),
        (shared(hmac::HMAC_SHA256, "HS256", &key.jwks()), "JWT_ALGORITHM_WRONG"),
        (unsigned(json!({ "alg": "EdDSA" })), "JWT_SIGNATURE_WRONG"),
        (unsigned(json!({ "alg": "EdDSA" })) + signature, "JWT_SIGNATURE_WRONG"),
        (SigningKey::new(2).good_token(), "JWT_SIGNATURE_WRONG"),
    ] {
        nobody.bearing(&token).assert_refused(ECHO, Unauthenticated, reason).await;
    }
    assert_eq!(scene.backend.calls(), []);

    scene.assert_known_as(&nobody.bearing(&good), ECHO, Some("users:carol")).await;
    assert_eq!(scene.seen("authorization")[0], Some(format!("Bearer {good}")));
    let unusual = nobody.bearing(&changed("sub", json!("é\r\nx: y")));
    scene.assert_known_as(&unusual, ECHO, Some("users:%C3%A9%0D%0Ax:%20y")).await;
}

#[tokio::test]
async fn only_the_listed_algorithm_passes() {
    const SECRET: &str = "a secret of more than thirty-two bytes";
    let scene = Scene::new().await;
    scene.write("secrets", format!("\u{feff}{SECRET}\r\n"));
    let gateway = scene.gateway(&format!("{USERS}secret_file = 'secrets'\nalgorithms = ['HS512']\n{ROUTE}")).await;
    let bearing = |algorithm, name| Caller::at(&gateway.address).bearing(&shared(algorithm, name, SECRET));
    bearing(hmac::HMAC_SHA256, "HS256").assert_refused(ECHO, Unauthenticated, "JWT_ALGORITHM_WRONG").await;
    scene.assert_known_as(&bearing(hmac::HMAC_SHA512, "HS512"), ECHO, Some("users:carol")).await;
}

#[tokio::test]
async fn published_keys_are_cached_across_an_outage_and_a_reload_and_follow_a_rotation() {
    let (scene, publisher) = (Scene::new().await, Publisher::start().await);
    let settings = format!("{USERS}jwks_url = '{}'\njwks_refresh = '1h'\n{ROUTE}", publisher.url);
    let gateway = scene.gateway(&settings).await;
    let keys = [1, 2].map(SigningKey::new);
    let [old, new] = keys.each_ref().map(|key| Caller::at(&gateway.address).bearing(&key.good_token()));
    old.assert_refused(ECHO, Unavailable, "JWKS_UNAVAILABLE").await;

    publisher.document.send_replace(Some(keys[0].jwks()));
    old.until(ECHO, Code::Ok).await;
    let fetches = publisher.fetches();
    publisher.document.send_replace(None);
    scene.configure(&format!("{settings}\ntimeout = '1h'"));
    gateway.logged("reloaded the configuration").await;
    old.assert_passes(ECHO).await;
    assert_eq!(publisher.fetches(), fetches);

    publisher.document.send_replace(Some(keys[1].jwks()));
    new.until(ECHO, Code::Ok).await;
    old.assert_refused(ECHO, Unauthenticated, "JWT_SIGNATURE_WRONG").await;
}

#[tokio::test]
async fn stale_keys_outlast_an_outage_but_not_a_withdrawal() {
    let (scene, publisher, key) = (Scene::new().await, Publisher::start().await, SigningKey::new(1));
    publisher.document.send_replace(Some(key.jwks()));
    let gateway =
        scene.gateway(&format!("{USERS}jwks_url = '{}'\njwks_refresh = '20ms'\n{ROUTE}", publisher.url)).await;
    let carol = Caller::at(&gateway.address).bearing(&key.good_token());
    carol.until(ECHO, Code::Ok).await;

    publisher.document.send_replace(None);
    let enough = publisher.fetches() + 3;
    eventually("failed fetches", async || {
        carol.assert_passes(ECHO).await;
        (publisher.fetches() >= enough).then_some(()).ok_or(())
    })
    .await;
    publisher.document.send_replace(Some(r#"{"keys":[]}"#.to_owned()));
    carol.until(ECHO, Unauthenticated).await;
    gateway.logged("lists no signing key").await;
}

#[tokio::test]
async fn published_keys_expire_when_their_url_fails_for_too_long() {
    let (scene, publisher, key) = (Scene::new().await, Publisher::start().await, SigningKey::new(1));
    publisher.document.send_replace(Some(key.jwks()));
    let settings = |max_age| {
        format!(
            "{USERS}jwks_url = '{}?key=hush'\njwks_refresh = '20ms'\njwks_max_age = '{max_age}'\n{ROUTE}",
            publisher.url
        )
    };
    let gateway = scene.gateway(&settings("1h")).await;
    let carol = Caller::at(&gateway.address).bearing(&key.good_token());
    let until_failing = async |state: &str, count: usize, code| {
        let sample = format!("tidegate_gateway_failing_jwks_urls{{state=\"{state}\"}} {count}\n");
        eventually(&sample, async || {
            carol.until(ECHO, code).await;
            let page = gateway.get("/_tidegate/metrics").await.expect("metrics");
            page.contains(&sample).then_some(()).ok_or(page)
        })
        .await;
    };
    carol.until(ECHO, Code::Ok).await;
    publisher.document.send_replace(None);
    until_failing("stale", 1, Code::Ok).await;
    gateway.logged("the last ones stay in use for 59m").await;

    // A reload makes the keys no younger.
    scene.configure(&settings("1s"));
    until_failing("expired", 1, Unavailable).await;
    carol.assert_refused(ECHO, Unavailable, "JWKS_UNAVAILABLE").await;
    gateway.logged("the last ones have expired").await;

    publisher.document.send_replace(Some(key.jwks()));
    until_failing("expired", 0, Code::Ok).await;
    assert!(!gateway.log().contains("hush"));
}
