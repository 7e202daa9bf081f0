//! Steps, stored calls and stored replies while a back end's schema changes.

mod failing_reflection;
mod held_types;
mod proxies;
mod replicas;
mod stored;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet, MethodDescriptorProto,
    ServiceDescriptorProto,
};
use serde_json::{Value, json};
use tidegate_test_backend::{Backend, Options};
use tidegate_test_harness::{eventually, raw, within_patience};
use tokio::net::TcpStream;

use crate::{Metadata, Scene};

const ONE_REPLICA: &str = "[backends.s]\naddresses = ['$0']";
/// Longer than any test waits.
const SELDOM: &str = "schema.interval = '3m'";
const PAYER: (&str, Type) = ("payer", Type::String);
const PAYEE: (&str, Type) = ("payee", Type::String);
const BINARY: (&str, &str) = ("content-type", "application/proto");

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

async fn until_status_has(scene: &Scene, job: &str, words: &str) {
    eventually(words, async || {
        let status = scene.command(&["job", "status", job]).await;
        if status.contains(words) { Ok(()) } else { Err(status) }
    })
    .await;
}

async fn until_json_says(scene: &Scene, words: &str) {
    eventually(words, async || {
        let answer = scene.post(&json!({"payer": "ann"}), &[]).await.1.to_string();
        answer.contains(words).then_some(()).ok_or(answer)
    })
    .await;
}

impl Scene {
    /// Replaces the back end `old` by one with these fields, and waits until the gateway knows.
    async fn release(&self, old: Option<Backend>, fields: &[(&str, Type)]) -> Backend {
        let learnt = || self.up.log().matches("learnt a schema").count();
        let before = learnt();
        if let Some(old) = old {
            old.kill().await;
        }
        let new = self.backend_at(0, mirror_of(fields)).await;
        eventually("the schema", async || (learnt() > before).then_some(()).ok_or(())).await;
        self.status_shows("test.S").await;
        new
    }

    async fn shown(&self, id: &str) -> Value {
        serde_json::from_str(&self.command(&["call", "show", id, "--json"]).await).expect("JSON")
    }

    /// The job id and the body of the answer to JSON for `First`.
    async fn post(&self, body: &Value, metadata: Metadata<'_>) -> (String, Value) {
        let (id, answer) = self.post_bytes(body.to_string().into(), metadata).await;
        (id, serde_json::from_slice(&answer).expect("JSON"))
    }

    async fn post_bytes(&self, body: Bytes, metadata: Metadata<'_>) -> (String, Bytes) {
        self.post_to("/test.S/First", body, metadata).await
    }

    async fn post_to(&self, path: &str, body: Bytes, metadata: Metadata<'_>) -> (String, Bytes) {
        let request = metadata.iter().fold(http::Request::post(path), |it, (name, value)| it.header(*name, *value));
        let request = request.body(Full::new(body)).expect("a request");
        let stream = TcpStream::connect(&self.up.address).await.expect("a connection");
        let answer = within_patience("an answer", raw::send(stream, false, &self.up.address, request)).await;
        let (head, body) = answer.expect("an answer").into_parts();
        let id = head.headers.get("tidegate-job").and_then(|id| id.to_str().ok()).unwrap_or_default().to_owned();
        (id, body.collect().await.expect("a body").to_bytes())
    }
}
