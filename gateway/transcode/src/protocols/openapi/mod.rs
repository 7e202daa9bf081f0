//! The OpenAPI 3.1 document of the methods that have JSON.

mod components;
mod names;
mod operation;
mod paths;
mod terms;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use gateway_spec::{Glob, Offers, suggest};
use gateway_transport::body::Body;
use http::header::ACCEPT_ENCODING;
use http::request::Parts;
use http::{HeaderMap, Response};
use serde_json::{Value, json};
use tidegate_rpc::{Reason, catalog};
use tokio::sync::Mutex;
use tonic::Status;

use self::components::Components;
use self::names::ShortNames;
use self::operation::Listed;
use self::paths::Paths;
pub use self::terms::{Audience, Scheme, Terms};
use super::dialect::{Content, JSON};
use super::{HttpConfig, Transcoder, convert, media, refusal, rest};
use crate::schema::SchemaSnapshot;

pub const PATH: &str = "/_tidegate/openapi.json";
const MAX_CACHED: usize = 8;
const MAX_FILTERS: usize = 32;
const MAX_FILTER_BYTES: usize = 256;

/// The latest documents. The lock lets one request build at a time.
#[derive(Default)]
pub(super) struct Cache(Mutex<VecDeque<Cached>>);

struct Cached {
    source: Weak<SchemaSnapshot>,
    key: (Offers, Vec<Glob>),
    text: Bytes,
}

impl Cache {
    pub(super) async fn serve(
        &self,
        head: &Parts,
        transcoder: &Transcoder,
        audience: impl Audience,
    ) -> Result<Response<Body>, Status> {
        if !matches!(head.method, http::Method::GET | http::Method::HEAD) {
            return Err(refusal::http_method(head, "GET, HEAD"));
        }
        let key = (audience.offers(), filters(head.uri.query().unwrap_or_default())?);
        let (snapshot, config) = (transcoder.schemas.discovered().await, transcoder.config.clone());
        let mut cache = self.0.lock().await;
        cache.retain(|cached| cached.source.as_ptr() == Arc::as_ptr(&snapshot));
        let text = match cache.iter().find(|cached| cached.key == key) {
            Some(cached) => cached.text.clone(),
            None => {
                let (source, filters) = (Arc::downgrade(&snapshot), key.1.clone());
                let build = move || Ok::<_, Status>(document(&list(&snapshot, &config, &audience, &filters)?, &config));
                let text = convert(usize::MAX, move || build().map(|it| Bytes::from(it.to_string()))).await?;
                cache.truncate(MAX_CACHED - 1);
                cache.push_front(Cached { source, key, text: text.clone() });
                text
            }
        };
        drop(cache);
        let accepts_gzip = media::accepts(&head.headers, ACCEPT_ENCODING, "gzip");
        Ok(Content::new(JSON, text).into_response(HeaderMap::new(), accepts_gzip).await)
    }
}

/// The globs in `?service=A&service=B,C`.
fn filters(query: &str) -> Result<Vec<Glob>, Status> {
    let mut filters = Vec::new();
    for (name, value) in rest::query_pairs(query) {
        if name == "services" {
            return Err(Reason::ParameterInvalid.error("the query parameter is `service`, which may be repeated"));
        }
        let value = String::from_utf8_lossy(&value);
        for text in value.split(',').filter(|_| name == "service") {
            if filters.len() == MAX_FILTERS || text.len() > MAX_FILTER_BYTES {
                let message = format!("give up to {MAX_FILTERS} services, of up to {MAX_FILTER_BYTES} bytes each");
                return Err(Reason::ParameterInvalid.error(message));
            }
            filters.extend(text.trim().parse());
        }
    }
    Ok(filters)
}

fn list<'s>(
    snapshot: &'s SchemaSnapshot,
    config: &HttpConfig,
    audience: &impl Audience,
    filters: &[Glob],
) -> Result<Vec<Listed<'s>>, Status> {
    let is_chosen =
        |service| config.openapi.services.as_ref().is_none_or(|all| all.iter().any(|it| it.matches(service)));
    let chosen = snapshot.methods().filter(|method| is_chosen(catalog::service_of(&method.path)));
    let mut listed: Vec<_> = chosen
        .filter_map(|method| {
            Some(Listed {
                method,
                bindings: snapshot.bindings_of(method),
                types: method.types.as_ref().ok()?,
                terms: audience.terms(method)?,
            })
        })
        .collect();
    if let Some(filter) = filters.iter().find(|filter| !listed.iter().any(|it| filter.matches(it.service()))) {
        let mut services: Vec<_> = listed.iter().map(Listed::service).collect();
        services.dedup();
        let (text, advice) = (filter.as_str(), suggest(filter.as_str(), services));
        return Err(Reason::ParameterInvalid.error(format!("the document has no service {text:?}; {advice}")));
    }
    listed.retain(|it| filters.is_empty() || filters.iter().any(|filter| filter.matches(it.service())));
    Ok(listed)
}

fn document(listed: &[Listed<'_>], config: &HttpConfig) -> Value {
    let services = listed.iter().map(|it| it.types.method.parent_service());
    let service_names = ShortNames::new(services.map(|it| (it.full_name().to_owned(), it.package_name().len())));
    let (mut paths, mut components) = (Paths::default(), Components::new(config, listed));
    let mut tags: Vec<Value> = Vec::new();
    for one in listed {
        let (service, name) = (one.types.method.parent_service(), service_names.of(one.service()));
        if tags.last().is_none_or(|tag| tag["name"] != name) {
            tags.push(components.describe(json!({ "name": name }), &service.parent_file(), service.path()));
        }
        paths.add(one, name, &mut components);
    }
    let error = json!({
        "description": "The call failed. The HTTP status follows from the code.",
        "content": { JSON: { "schema": components.error() } },
    });
    let own = &config.openapi;
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {
            "title": own.title.as_deref().unwrap_or("Tidegate"),
            "version": own.version.as_deref().unwrap_or(env!("CARGO_PKG_VERSION")),
        },
        "tags": tags,
        "paths": paths.finish(config.prefix()),
        "components": { "schemas": components.finish(), "responses": { "Error": error } },
    });
    terms::define(listed.iter().map(|it| &it.terms), &mut document["components"]);
    if let Some(description) = &own.description {
        document["info"]["description"] = description.as_str().into();
    }
    if config.path_prefix.is_some() {
        document["x-tidegate-path-prefix"] = config.prefix().into();
    }
    if !own.servers.is_empty() {
        document["servers"] = own.servers.iter().map(|url| json!({ "url": url })).collect();
    }
    document
}
