//! The OpenAPI 3.1 document of every method that has JSON.

mod components;
mod paths;

use std::sync::{Arc, Weak};

use bytes::Bytes;
use gateway_transport::body::Body;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, Response};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tonic::Status;

use self::components::Components;
use self::paths::Paths;
use super::dialect::{Content, JSON};
use super::exchange::Exchange;
use super::{HttpConfig, convert, media, refusal};
use crate::schema::SchemaSnapshot;

pub const PATH: &str = "/_tidegate/openapi.json";

/// The last document, and the schemas that it was made from. The lock lets one request build it at a time.
#[derive(Default)]
pub(super) struct Cache(Mutex<(Weak<SchemaSnapshot>, Bytes)>);

impl Cache {
    pub(super) async fn serve(&self, exchange: Exchange) -> Result<Response<Body>, Status> {
        let Exchange { head, config, schemas, .. } = exchange;
        if !matches!(head.method, http::Method::GET | http::Method::HEAD) {
            return Err(refusal::http_method(&head, "GET, HEAD"));
        }
        let snapshot = schemas.discovered().await;
        let mut cached = self.0.lock().await;
        if cached.0.as_ptr() != Arc::as_ptr(&snapshot) {
            let source = Arc::downgrade(&snapshot);
            *cached = (source, convert(usize::MAX, move || document(&snapshot, &config).to_string().into()).await);
        }
        let content = Content::new(JSON, cached.1.clone());
        drop(cached);
        Ok(content.into_response(HeaderMap::new(), media::accepts(&head.headers, ACCEPT_ENCODING, "gzip")).await)
    }
}

fn document(snapshot: &SchemaSnapshot, config: &HttpConfig) -> Value {
    let (mut paths, mut components) = (Paths::default(), Components::new(config));
    let mut tags: Vec<Value> = Vec::new();
    for method in snapshot.methods() {
        let Ok(types) = &method.types else { continue };
        let service = types.method.parent_service();
        if tags.last().is_none_or(|tag| tag["name"] != service.full_name()) {
            let tag = json!({ "name": service.full_name() });
            tags.push(components.describe(tag, &service.parent_file(), service.path()));
        }
        paths.add(method, types, &mut components);
    }
    let error = json!({
        "description": "The call failed. The HTTP status follows from the code.",
        "content": { JSON: { "schema": components.error() } },
    });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Tidegate", "version": env!("CARGO_PKG_VERSION") },
        "tags": tags,
        "paths": paths.finish(),
        "components": {
            "schemas": components.finish(),
            "responses": { "Error": error },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}
