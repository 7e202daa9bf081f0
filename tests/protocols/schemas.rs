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
async fn a_file_that_cannot_be_understood_costs_only_json_for_its_own_methods() {
    let mut set = FileDescriptorSet::decode(FILE_DESCRIPTOR_SET).unwrap();
    set.file.iter_mut().find(|file| file.package() == "test.echo.v1").unwrap().syntax = Some("proto4".to_owned());
    let backend = Options { descriptors: set.encode_to_vec().into(), ..Options::default() }.start().await;
    let gateway = Gateway::with(backend, "").await;
    gateway.json(&format!("{ECHO}/Echo"), "{}").refused(501, "echo.proto has the unknown syntax").await;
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

#[tokio::test]
async fn a_rule_that_is_left_out_is_reported_once_and_by_check() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let rules = [("A", "/v1/{parent=docs/**}/{kind}"), ("B", "/v1/{nmae}"), ("C", "/v1/{kind=docs/**}")];
    let methods =
        rules.map(|(name, path)| format!("rpc {name}(M) returns (M) {{ option (google.api.http).get = '{path}'; }}"));
    let source =
        "syntax = 'proto3'; import 'google/api/annotations.proto'; message M { string parent = 1; string kind = 2; }";
    std::fs::write(site.path("a.proto"), format!("{source} service S {{ {} }}", methods.concat())).unwrap();
    let config = format!("schema.proto_files = [{:?}]", site.path("a.proto"));
    let gateway = Gateway::with(without_reflection().await, &config).await;
    assert_ne!(gateway.get("/v1/docs/a/b/c").send().await.header("tidegate-error"), "PATH_UNKNOWN");
    let document = gateway.get("/_tidegate/openapi.json").send().await.json().to_string();
    assert!(document.contains("S_ARpc") && !document.contains("S_CRpc"), "only A has a rule beside its own path");

    std::fs::write(site.path("a.toml"), format!("[backends.a]\naddresses = ['127.0.0.1:1']\n{config}")).unwrap();
    let check =
        std::process::Command::new(env!("CARGO_BIN_EXE_tidegate")).args(["check", &site.path("a.toml")]).output();
    for said in [String::from_utf8(check.unwrap().stderr).unwrap(), gateway.process.log()] {
        let counts = ["/S/B is left out, because M has no field", "/S/C is left out, because /S/A has the same"];
        assert_eq!(counts.map(|problem| said.matches(problem).count()), [1, 1], "{said}");
    }
}
