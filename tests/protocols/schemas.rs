//! What each protocol can do with the schema that there is.

use prost::Message;
use prost_types::FileDescriptorSet;
use serde_json::json;
use tidegate_test_backend::{Backend, FILE_DESCRIPTOR_SET, Options, Reflection};
use tidegate_test_harness::{Site, eventually};

use crate::client::{Call, ECHO, Gateway, MIRROR, envelope};

async fn without_reflection() -> Backend {
    Options { reflection: Reflection::None, ..Options::default() }.start().await
}

async fn assert_binary_works(gateway: &Gateway) {
    let (path, message) = (format!("{ECHO}/Echo"), &b"\x0a\x01a"[..]);
    assert_eq!(gateway.post(&path, "application/proto", message).send().await.body, message);
    for content_type in ["application/grpc-web", "application/connect+proto"] {
        assert!(
            gateway
                .post(&path, content_type, envelope(0, message))
                .send()
                .await
                .body
                .starts_with(&envelope(0, message))
        );
    }
}

#[tokio::test]
async fn without_a_schema_only_json_is_missing() {
    let gateway = Gateway::with(without_reflection().await, "").await;
    assert_binary_works(&gateway).await;
    gateway.json(&format!("{ECHO}/Echo"), "{}").refused(404, "descriptor_set").await;
}

#[tokio::test]
async fn a_descriptor_set_or_proto_files_stand_in_for_reflection() {
    let set = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&set, FILE_DESCRIPTOR_SET).unwrap();
    let protos = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/backend/proto");
    for source in [format!("descriptor_set = {:?}", set.path()), format!("proto_files = [{protos:?}]")] {
        let gateway = Gateway::with(without_reflection().await, &format!("[backends.main.schema]\n{source}")).await;
        assert_eq!(gateway.get("/v1/echo/a").ok().await, json!({ "text": "a" }));
    }
}

#[tokio::test]
async fn editions_cost_only_json_for_their_own_methods() {
    let mut set = FileDescriptorSet::decode(FILE_DESCRIPTOR_SET).unwrap();
    set.file.iter_mut().find(|file| file.package() == "test.echo.v1").unwrap().syntax = Some("editions".to_owned());
    let backend = Options { descriptors: set.encode_to_vec().into(), ..Options::default() }.start().await;
    let gateway = Gateway::with(backend, "").await;
    gateway.json(&format!("{ECHO}/Echo"), "{}").refused(501, "echo.proto uses protobuf editions").await;
    assert_binary_works(&gateway).await;
    assert_eq!(gateway.json(&format!("{MIRROR}/Plain"), r#"{"id":"a"}"#).ok().await, json!({ "id": "a" }));
}

#[tokio::test]
async fn a_back_end_that_starts_late_is_unavailable_and_then_documented() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let address = site.address();
    let gateway = site.serve("gateway", &site.address(), &["--backend", &address]).await;
    let get = |path| Call::new(&gateway.address, "GET", path);
    let documented = || async { get("/_tidegate/openapi.json").ok().await["paths"].get("/v1/echo/{text}").is_some() };
    get("/v1/echo/a").refused(503, "has not answered").await;
    assert!(!documented().await);

    let _backend = Options { listen: address.parse().unwrap(), ..Options::default() }.start().await;
    eventually("the method to appear", async || get("/v1/echo/a").send().await.having(200)).await;
    assert!(documented().await);
}
