//! API keys, allowing and denying, and what a listener keeps closed.

use http::StatusCode;
use serde_json::json;
use tidegate_rpc::tls;
use tidegate_test_harness::{TOKEN, eventually, within_patience};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code::{self, PermissionDenied, Unauthenticated, Unimplemented};

use crate::caller::{Caller, PROTOCOLS, Protocol};
use crate::frames::{END_HEADERS, END_STREAM, HEADERS, RESET, first_frame, frame};
use crate::{ALICE, BOB, ECHO, GET, PARTNERS, PUT, Scene, scoped};

#[tokio::test]
async fn an_api_key_must_be_there_and_be_right() {
    let scene = Scene::new().await;
    let gateway = scene.gateway(&format!("{PARTNERS}[[routes]]\nauth = ['partners']")).await;
    let nobody = Caller::at(&gateway.address);
    let alice = nobody.with("x-api-key", ALICE);
    nobody.assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;
    nobody.bearing(TOKEN).assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;
    for wrong in ["", "alice", &ALICE[1..], &ALICE.to_uppercase()] {
        nobody.with("x-api-key", wrong).assert_refused(ECHO, Unauthenticated, "API_KEY_WRONG").await;
    }
    alice.with("x-api-key", BOB).assert_refused(ECHO, Unauthenticated, "CREDENTIALS_REPEATED").await;
    for annotated in ["/v1/echo/hello", "/v1/echo/hello:expand"] {
        let response = nobody.get(annotated).await;
        assert_eq!(response.status(), StatusCode::UNAUTHORIZED);
        assert_eq!(response.headers()["www-authenticate"], "Bearer");
    }
    assert_eq!(scene.backend.calls(), []);

    scene.assert_known_as(&alice, ECHO, Some("partners:alice")).await;
    assert_eq!(alice.get("/v1/echo/hello").await.status(), StatusCode::OK);
    assert!(scene.seen("x-api-key").iter().all(Option::is_none));
}

#[tokio::test]
async fn an_api_key_is_added_and_withdrawn_while_the_gateway_runs() {
    let scene = Scene::new().await;
    let gateway = scene.gateway(&format!("{PARTNERS}[[routes]]\nauth = ['partners']")).await;
    let old = Caller::at(&gateway.address).with("x-api-key", ALICE);
    let new = Caller::at(&gateway.address).with("x-api-key", &scene.run(&["token", "add", "keys", "alice"]).await);
    new.until(ECHO, Code::Ok).await;
    old.assert_passes(ECHO).await;
    scene.run(&["token", "remove", "keys", "alice", "--keep-newest"]).await;
    old.until(ECHO, Unauthenticated).await;
    scene.assert_known_as(&new, ECHO, Some("partners:alice")).await;
}

#[tokio::test]
async fn a_forged_caller_never_reaches_the_back_end() {
    let scene = Scene::new().await;
    let routes =
        "[[routes]]\nmethod = 'Echo'\nauth = ['partners']\n[[routes]]\nmethod = 'Put'\ndeny = [{ method = 'X' }]";
    let gateway = scene.gateway(&format!("{PARTNERS}{routes}\n[[routes]]\nopen = true")).await;
    let forger = Caller::at(&gateway.address).with("tidegate-caller", "partners:bob").with("tidegate-caller", "x:y");
    let forger = forger.with("tidegate-job", "1").with("tidegate-attempt", "1");
    forger.assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;
    scene.assert_known_as(&forger.with("x-api-key", ALICE), ECHO, Some("partners:alice")).await;
    scene.assert_known_as(&forger, PUT, None).await;
    scene.assert_known_as(&forger, GET, None).await;
    assert!(scene.seen("tidegate-job").iter().chain(&scene.seen("tidegate-attempt")).all(Option::is_none));
}

#[tokio::test]
async fn callers_are_allowed_and_denied_by_name_and_method() {
    let scene = Scene::new().await;
    let route = "[[routes]]\nauth = ['partners', 'token']
        allow = [{ caller = 'partners:alice' }, { caller = 'token:*' }, { method = 'G*' }]
        deny = [{ caller = 'partners:*', method = 'Put' }]";
    let gateway = scene.gateway(&format!("{PARTNERS}{route}")).await;
    let nobody = Caller::at(&gateway.address);
    let [alice, bob] = [ALICE, BOB].map(|key| nobody.with("x-api-key", key));
    alice.assert_refused(PUT, PermissionDenied, "CALLER_DENIED").await;
    bob.assert_refused(ECHO, PermissionDenied, "CALLER_DENIED").await;
    nobody.bearing("guess").assert_refused(PUT, Unauthenticated, "TOKEN_WRONG").await;
    nobody.bearing(&scoped("read")).assert_refused(PUT, PermissionDenied, "SCOPE_MISSING").await;
    assert_eq!(scene.backend.calls(), []);

    scene.assert_known_as(&alice, ECHO, Some("partners:alice")).await;
    scene.assert_known_as(&bob, GET, Some("partners:bob")).await;
    scene.assert_known_as(&nobody.bearing(&scoped("submit-calls")), PUT, Some("token:submit-calls")).await;
    assert!(scene.seen("authorization").iter().all(Option::is_none));
}

#[tokio::test]
async fn the_access_log_names_a_caller_who_is_denied() {
    let scene = Scene::new().await;
    let settings = "[observability]\naccess_log = 'access.log'\n[[routes]]\nauth = ['partners']\nallow = []";
    let gateway = scene.gateway(&format!("{PARTNERS}{settings}")).await;
    Caller::at(&gateway.address).with("x-api-key", BOB).assert_refused(ECHO, PermissionDenied, "CALLER_DENIED").await;
    eventually("a line for each protocol", async || {
        let text = std::fs::read_to_string(scene.site.path("access.log")).unwrap_or_default();
        let lines = text.matches(r#""caller":"partners:bob","error":"CALLER_DENIED""#).count();
        if lines == PROTOCOLS.len() { Ok(()) } else { Err(text) }
    })
    .await;
}

#[tokio::test]
async fn no_spelling_of_a_denied_method_gets_through() {
    for route in ["deny = [{ method = 'Echo' }]", "method = 'Echo'\nallow = []"] {
        let scene = Scene::new().await;
        let routes = format!("[[routes]]\nservice = 'test.echo.v1.EchoService'\n{route}\n[[routes]]\nopen = true");
        let gateway = scene.gateway(&routes).await;
        let caller = Caller::at(&gateway.address);
        caller.assert_refused(ECHO, PermissionDenied, "CALLER_DENIED").await;
        assert_slashless_path_is_refused(&caller).await;
        for path in [
            "//test.echo.v1.EchoService/Echo",
            "/test.echo.v1.EchoService//Echo",
            "/test.echo.v1.EchoService/Echo/",
            "/test.echo.v1.EchoService/%45cho",
            "/test%2Eecho.v1.EchoService/Echo",
            "/test.echo.v1.EchoService%2FEcho",
            "/test.echo.v1.EchoService/Echo?x",
            "/test.echo.v1.EchoService/Get/../Echo",
            "/.test.echo.v1.EchoService/Echo",
        ] {
            for protocol in PROTOCOLS {
                let answer = caller.call(protocol, path, &json!({})).await;
                assert!(answer.code != Code::Ok && !answer.header("tidegate-error").is_empty(), "{path}: {answer:?}");
            }
        }
        caller.call(Protocol::Rest, "/v1/echo", &json!({})).await.assert_refused(PermissionDenied, "CALLER_DENIED");
        assert_ne!(caller.call(Protocol::Rest, "/v1/%65cho", &json!({})).await.header("tidegate-error"), "");
        // Some servers find a method in any case.
        for path in ["/test.echo.v1.EchoService/echo", "/TEST.echo.v1.echoservice/ECHO"] {
            caller.call(Protocol::Grpc, path, &json!({})).await.assert_refused(PermissionDenied, "CALLER_DENIED");
        }
        assert_eq!(scene.backend.calls(), []);
        caller.assert_passes(GET).await;
    }
}

/// HTTP libraries will not send such a path, so this writes the bytes.
async fn assert_slashless_path_is_refused(caller: &Caller) {
    let path = &ECHO[1..];
    let mut stream = caller.connect(tls::Protocol::Http1).await.expect("a connection");
    let head =
        format!("POST {path} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{{}}");
    stream.write_all(head.as_bytes()).await.expect("a connection");
    let mut start = [0; 12];
    within_patience("an answer", stream.read_exact(&mut start)).await.expect("an answer");
    assert_eq!(&start, b"HTTP/1.1 400");

    let fields = [(":method", "POST"), (":scheme", "http"), (":path", path), ("content-type", "application/grpc")];
    let literal = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let block = fields.map(|(name, value)| [vec![0], literal(name), literal(value)].concat()).concat();
    let request = frame(HEADERS, END_STREAM | END_HEADERS, 1, &block);
    assert_eq!(first_frame(caller, &request, |header| header[8] == 1).await.0, RESET);
}

#[tokio::test]
async fn one_listener_closes_reflection_and_openapi_while_another_serves_them() {
    let scene = Scene::new().await;
    let public = scene.site.address();
    let gateway = scene.gateway(&format!("[[listeners]]\naddress = '{public}'\nserves = ['backends', 'http']")).await;
    let (inside, outside) = (Caller::at(&gateway.address), Caller::at(&public).bearing(TOKEN));
    outside.until(ECHO, Code::Ok).await;
    for version in ["v1", "v1alpha"] {
        let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        for protocol in [Protocol::Grpc, Protocol::GrpcWeb] {
            outside.call(protocol, &path, &json!({})).await.assert_refused(Unimplemented, "NOT_SERVED_HERE");
        }
        assert_eq!(inside.call(Protocol::Grpc, &path, &json!({})).await.header("tidegate-error"), "");
    }
    outside.assert_refused("/tidegate.gateway.v1.GatewayService/GetStatus", Unimplemented, "NOT_SERVED_HERE").await;
    for page in ["/_tidegate/openapi.json", "/_tidegate/metrics"] {
        assert_eq!(inside.bearing(TOKEN).get(page).await.status(), StatusCode::OK, "{page}");
        assert_eq!(outside.get(page).await.status(), StatusCode::NOT_IMPLEMENTED, "{page}");
    }
}

#[tokio::test]
async fn a_back_end_gets_its_own_credential_and_never_a_token_of_tidegate() {
    let scene = Scene::new().await;
    let gateway = scene.gateway("").await;
    let nobody = Caller::at(&gateway.address);
    for (sent, seen) in [(TOKEN, None), (scoped("read").as_str(), None), ("theirs", Some("Bearer theirs".to_owned()))] {
        nobody.bearing(sent).assert_passes(ECHO).await;
        assert!(scene.seen("authorization").ends_with(&vec![seen; PROTOCOLS.len()]), "{sent}");
    }
    for secret in ["first", "second"] {
        scene.write("credential", format!("{secret}\r\n"));
        scene.configure("credential = { file = 'credential' }");
        eventually("the credential", async || {
            nobody.bearing("theirs").assert_passes(ECHO).await;
            let seen = scene.seen("authorization").pop().flatten();
            if seen == Some(format!("Bearer {secret}")) { Ok(()) } else { Err(seen) }
        })
        .await;
    }
}
