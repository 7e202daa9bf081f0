//! Which web pages may call.

use serde_json::json;
use tidegate_test_backend::Backend;

use crate::client::{Call, Gateway};

const APP: &str = "https://app.test";

fn preflight(gateway: &Gateway, origin: &str) -> Call {
    let call = gateway.request("OPTIONS", "/v1/echo").header("origin", origin);
    call.header("access-control-request-method", "POST").header("access-control-request-headers", "content-type,x-user")
}

#[tokio::test]
async fn no_other_site_may_call_until_origins_are_configured() {
    let gateway = Gateway::start().await;
    preflight(&gateway, APP).refused(403, "cors_origins").await;
    for content_type in ["application/x-www-form-urlencoded", "text/plain", "multipart/form-data; boundary=x"] {
        for path in ["/v1/echo", "/v1/raw", "/v1/things/t:touch", "/test.echo.v1.EchoService/Echo"] {
            gateway.post(path, content_type, "").header("origin", APP).refused(415, "application/json").await;
        }
    }
    let bodiless = || gateway.request("POST", "/v1/things/t:touch").header("origin", APP);
    bodiless().refused(415, "application/json").await;
    assert_eq!(gateway.backend.calls(), []);
    bodiless().header("sec-fetch-site", "same-origin").ok().await;

    let generous = json!({ "script": { "headers": { "access-control-allow-origin": "*" } } });
    let reply = gateway.json("/v1/echo", generous).header("origin", APP).send().await;
    assert_eq!((reply.status, reply.header("access-control-allow-origin")), (200, ""));
}

#[tokio::test]
async fn a_listed_origin_may_send_cookies_and_any_other_may_not() {
    let gateway = Gateway::with(Backend::start().await, &format!("[http]\ncors_origins = ['{APP}', '*']")).await;
    for (origin, allowed, credentials) in [(APP, APP, "true"), ("https://app.test.other.test", "*", "")] {
        let asked = preflight(&gateway, origin).send().await;
        assert_eq!((asked.status, asked.header("access-control-allow-headers")), (204, "content-type,x-user"));
        let refused = gateway.json("/v1/echo", "{").header("origin", origin).send().await;
        assert!(refused.header("access-control-expose-headers").contains("tidegate-error"));
        for reply in [asked, refused] {
            assert_eq!(reply.header("access-control-allow-origin"), allowed);
            assert_eq!(reply.header("access-control-allow-credentials"), credentials);
            assert!(reply.headers.get_all("vary").iter().any(|name| name == "origin"));
        }
    }
    let form = gateway.post("/v1/echo", "application/x-www-form-urlencoded", "{}");
    form.header("origin", APP).refused(415, "application/json").await;
}
