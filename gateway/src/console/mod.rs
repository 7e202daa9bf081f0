//! The console: static files, built into the program. They hold no data; the page gets that from the public API.

use std::sync::LazyLock;

use gateway_transport::body::Body;
use http::header::*;
use http::{Method, Request, Response, StatusCode};

const HOME: &str = "/_tidegate/";
const FILES: &str = "/_tidegate/console/";

/// Nothing comes from elsewhere, nothing inline runs, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! assets {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] = assets![
    "api.js",
    "backends.js",
    "backlogs.js",
    "bulk.js",
    "call.js",
    "calls.js",
    "chart.js",
    "cluster.js",
    "console.css",
    "deliveries.js",
    "dialog.js",
    "dom.js",
    "example.js",
    "filter.js",
    "format.js",
    "icon.svg",
    "index.html",
    "job.js",
    "jobs.js",
    "main.js",
    "methods.js",
    "output.js",
    "overview.js",
    "pauses.js",
    "schedules.js",
    "steps.js",
    "tap.js",
    "traffic.js",
    "widgets.js",
];

/// One tag for all files, so that a browser never mixes those of two releases.
static TAG: LazyLock<HeaderValue> = LazyLock::new(|| {
    let hash = ASSETS.iter().fold(0, |seed, (_, text)| xxhash_rust::xxh64::xxh64(text.as_bytes(), seed));
    HeaderValue::try_from(format!("\"{hash:016x}\"")).expect("digits and quotes")
});

/// The answer to a request for one of the console's files, if it is one.
pub(crate) fn answer<B>(request: &Request<B>) -> Option<Response<Body>> {
    let name = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => return None,
        "/_tidegate" => return Some(respond(StatusCode::PERMANENT_REDIRECT, [(LOCATION, HOME)], Body::empty())),
        HOME => "index.html",
        path => path.strip_prefix(FILES)?,
    };
    let (_, text) = ASSETS.iter().find(|(known, _)| *known == name)?;
    let headers = [
        (CONTENT_TYPE, content_type(name)),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
    ];
    let mut response = match request.headers().get(IF_NONE_MATCH) == Some(&*TAG) {
        true => respond(StatusCode::NOT_MODIFIED, headers, Body::empty()),
        false if request.method() == Method::HEAD => respond(StatusCode::OK, headers, Body::empty()),
        false => respond(StatusCode::OK, headers, Body::full(*text)),
    };
    response.headers_mut().insert(ETAG, TAG.clone());
    Some(response)
}

fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

fn respond<const N: usize>(status: StatusCode, headers: [(HeaderName, &'static str); N], body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// Gives a back end's page an origin of its own, so that its scripts cannot reach the token in the console's.
pub(crate) fn keep_apart(headers: &mut HeaderMap) {
    let policy = "sandbox allow-scripts allow-forms allow-popups allow-downloads";
    headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static(policy));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(path: &str) -> http::request::Builder {
        Request::get(path)
    }

    #[test]
    fn every_file_of_the_folder_is_served() {
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/console/assets")).unwrap() {
            let path = format!("{FILES}{}", file.unwrap().file_name().display());
            let response = answer(&get(&path).body(()).unwrap()).unwrap_or_else(|| panic!("{path} is not listed"));
            assert_eq!(response.headers()[CONTENT_SECURITY_POLICY], POLICY);
        }
        assert!(answer(&get("/_tidegate/console/../mod.rs").body(()).unwrap()).is_none());
    }

    #[test]
    fn a_file_that_the_browser_has_is_not_sent_again() {
        let tag = answer(&get(HOME).body(()).unwrap()).unwrap().headers()[ETAG].clone();
        let status = |tag| answer(&get(HOME).header(IF_NONE_MATCH, tag).body(()).unwrap()).unwrap().status();
        assert_eq!(status(tag), StatusCode::NOT_MODIFIED);
        assert_eq!(status(HeaderValue::from_static("\"older\"")), StatusCode::OK);
    }
}
