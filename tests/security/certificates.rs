//! TLS on listeners, to back ends and between roles.

use std::cell::Cell;

use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tidegate_rpc::status;
use tidegate_rpc::tls::{self, ClientFiles, KeyPairFiles};
use tidegate_test_backend::{EchoRequest, EchoServiceClient};
use tidegate_test_harness::{TOKEN, eventually, within_patience};
use tonic::Code::{self, FailedPrecondition, Unauthenticated, Unavailable};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::caller::{Caller, PROTOCOLS, Protocol};
use crate::{ECHO, GET, LIST_JOBS, Scene};

const SERVED: &str = "cert = 'tls/node.pem', key = 'tls/node.key'";
const FLAGS: [&str; 6] = ["--tls-cert", "tls/node.pem", "--tls-key", "tls/node.key", "--tls-ca", "tls/ca.pem"];
const PLAIN_BY_DEFAULT: &str = "[listener_defaults]\nplaintext = true\n";
const MUTUAL: [&str; 2] = ["--tls-client-ca", "tls/ca.pem"];

impl Scene {
    /// With a server, a client and an expired client from the authority in `tls`, and a namesake of each from `other`.
    async fn with_certificates() -> Self {
        let scene = Self::new().await;
        let hosts = format!("localhost,{}", scene.site.address().split(':').next().expect("a host"));
        for directory in ["tls", "other"] {
            scene.run(&["certificate", "node", "--host", &hosts, "--dir", directory]).await;
            scene.run(&["certificate", "dave", "--client", "--dir", directory]).await;
        }
        scene.run(&["certificate", "expired", "--client", "--valid-for", "0s"]).await;
        scene
    }

    fn trusting(&self, ca: &str, presenting: Option<&str>) -> ClientFiles {
        let file = |name: &str, extension| self.site.directory().join(format!("{name}.{extension}"));
        let key_pair = presenting.map(|name| KeyPairFiles { certificate: file(name, "pem"), key: file(name, "key") });
        ClientFiles { ca: Some(file(ca, "pem")), key_pair }
    }
}

async fn assert_no_connection(caller: &Caller) {
    for protocol in PROTOCOLS {
        let outcome = caller.try_call(protocol, GET, &json!({})).await;
        assert!(outcome.is_err(), "{outcome:?}");
    }
}

#[tokio::test]
async fn mutual_tls_lets_in_only_trusted_certificates() {
    let scene = Scene::with_certificates().await;
    let listener = format!("[listener_defaults]\ntls = {{ {SERVED}, client_ca = 'tls/ca.pem' }}");
    let gateway = scene.gateway(&format!("{listener}\n[[routes]]\nmethod = 'Echo'\nauth = ['certificate']")).await;
    let plain = Caller::at(&gateway.address);
    let presenting = |name| plain.by_tls(&scene.trusting("tls/ca", name));
    assert_no_connection(&presenting(None)).await;
    assert_no_connection(&presenting(Some("other/dave"))).await;
    // Its last valid second is the one in which it was made.
    let made = crate::issuer::now();
    eventually("the next second", async || (crate::issuer::now() > made).then_some(()).ok_or(())).await;
    assert_no_connection(&presenting(Some("tls/expired"))).await;
    assert_no_connection(&plain.by_tls(&scene.trusting("other/ca", Some("tls/dave")))).await;
    for protocol in PROTOCOLS {
        assert_eq!(plain.call(protocol, GET, &json!({})).await.header("tidegate-error"), "TLS_REQUIRED");
    }
    assert_eq!(scene.backend.calls(), []);
    scene.assert_known_as(&presenting(Some("tls/dave")), ECHO, Some("certificate:dave")).await;
}

#[tokio::test]
async fn an_optional_certificate_is_needed_only_by_the_routes_that_ask() {
    let scene = Scene::with_certificates().await;
    let open = scene.site.address();
    let gateway = scene
        .gateway(&format!(
            "[listener_defaults]\ntls = {{ {SERVED}, client_ca = 'tls/ca.pem', client_optional = true }}
            [[listeners]]\naddress = '{open}'\nplaintext = true
            [[routes]]\nmethod = 'Echo'\nauth = ['certificate']\n[[routes]]\nopen = true"
        ))
        .await;
    let presenting = |name| Caller::at(&gateway.address).by_tls(&scene.trusting("tls/ca", name));
    for nameless in [presenting(None), Caller::at(&open)] {
        scene.assert_known_as(&nameless, GET, None).await;
        nameless.assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;
    }
    assert_no_connection(&presenting(Some("other/dave"))).await;
    scene.assert_known_as(&presenting(Some("tls/dave")), ECHO, Some("certificate:dave")).await;
}

#[tokio::test]
async fn a_listeners_own_tls_drops_no_client_ca_unless_it_says_so() {
    let scene = Scene::with_certificates().await;
    let (address, mutual) = (scene.site.address(), format!("tls = {{ {SERVED}, client_ca = 'tls/ca.pem' }}"));
    let listener = |more: &str| format!("[[listeners]]\naddress = '{address}'\ntls = {{ {SERVED}{more} }}");
    let defaults = format!("[listener_defaults]\n{mutual}\n");
    for (settings, flags, words) in [
        (format!("{defaults}{}", listener("")), &[][..], "listeners[0].tls: this replaces listener_defaults.tls"),
        (listener(""), &MUTUAL, "listeners[0].tls: this replaces --tls-client-ca"),
        (format!("{PLAIN_BY_DEFAULT}{}", listener("")), &MUTUAL, "listeners[0].tls: this replaces --tls-client-ca"),
        (format!("[listener_defaults]\ntls = {{ {SERVED} }}"), &MUTUAL, "listener_defaults.tls: this replaces --tls"),
        (listener(", any_client = true, client_ca = 'tls/ca.pem'"), &[], "give this or client_ca, not both"),
    ] {
        scene.configure(&settings);
        for command in
            [&["check", "gateway.toml"][..], &[&["serve", "gateway", "--config", "gateway.toml"], &FLAGS[..]].concat()]
        {
            let said = scene.complaint(scene.site.command(&[command, flags].concat())).await;
            assert!(said.contains(words), "{said}");
        }
    }

    let gateway = scene.gateway(&format!("{defaults}{}", listener(", any_client = true"))).await;
    let nameless = |address| Caller::at(address).by_tls(&scene.trusting("tls/ca", None));
    scene.assert_known_as(&nameless(&address), GET, None).await;
    assert_no_connection(&nameless(&gateway.address)).await;
}

#[tokio::test]
async fn a_listener_that_is_not_to_be_plaintext_has_the_flags_tls() {
    let scene = Scene::with_certificates().await;
    let address = scene.site.address();
    scene.configure(&format!("{PLAIN_BY_DEFAULT}[[listeners]]\naddress = '{address}'\nplaintext = false"));
    let arguments = [&["serve", "gateway", "--config", "gateway.toml"], &FLAGS[..]].concat();
    let _gateway = scene.start(&arguments, |command| command).await;
    let refusal = Caller::at(&address).call(Protocol::Rest, GET, &json!({})).await;
    assert_eq!(refusal.header("tidegate-error"), "TLS_REQUIRED");
}

#[tokio::test]
async fn a_certificate_is_replaced_under_load_with_no_failed_call() {
    let scene = Scene::with_certificates().await;
    let read = |name: &str| std::fs::read(scene.site.path(name)).expect("a file");
    scene.write("both.pem", [read("tls/ca.pem"), read("other/ca.pem")].concat());
    let gateway = scene.gateway(&format!("[listener_defaults]\ntls = {{ {SERVED} }}")).await;
    let [before, after, always] =
        ["tls/ca", "other/ca", "both"].map(|ca| Caller::at(&gateway.address).by_tls(&scene.trusting(ca, None)));
    let (done, calls) = (Cell::new(false), Cell::new(0));

    let stream = TokioIo::new(before.connect(tls::Protocol::Http2).await.expect("a connection"));
    let (sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.expect("h2");
    tokio::spawn(connection);
    let on_one_connection = async || {
        let service = tower::service_fn(|request| sender.clone().send_request(request));
        let mut client = EchoServiceClient::with_origin(service, "https://localhost".parse().expect("an origin"));
        while !done.get() {
            client.echo(EchoRequest::default()).await.expect("no call fails");
            calls.set(calls.get() + 1);
        }
    };
    let on_new_connections = async || {
        while !done.get() {
            always.assert_passes(ECHO).await;
        }
    };
    let more_calls = async || {
        let enough = calls.get() + 100;
        eventually("more calls", async || (calls.get() >= enough).then_some(()).ok_or(())).await;
    };
    let replace = async {
        more_calls().await;
        // The gateway sees the moment at which the two files do not belong together.
        scene.write("tls/node.key", read("other/node.key"));
        gateway.logged("it is not the key of the certificate").await;
        scene.write("tls/node.pem", read("other/node.pem"));
        after.until(ECHO, Code::Ok).await;
        more_calls().await;
        done.set(true);
    };
    tokio::join!(replace, on_one_connection(), on_one_connection(), on_new_connections(), on_new_connections());
    assert_no_connection(&before).await;
}

#[tokio::test]
async fn an_open_connection_starts_no_call_once_its_certificate_is_not_enough() {
    let mutual = |ca: &str| format!("[listener_defaults]\ntls = {{ {SERVED}, client_ca = '{ca}' }}");
    for change in ["replaced", "deleted", "reloaded", "first asked for", "replaced for a role"] {
        let scene = Scene::with_certificates().await;
        let read = |name: &str| std::fs::read(scene.site.path(name)).expect("a file");
        scene.write("clients.pem", read("tls/ca.pem"));
        let server = match change {
            "first asked for" => scene.gateway(&format!("[listener_defaults]\ntls = {{ {SERVED} }}")).await,
            "replaced for a role" => {
                let flags = [&FLAGS[..], &["--tls-client-ca", "clients.pem", "--data-dir", "journal"]].concat();
                scene.site.serve("journal", &scene.site.address(), &flags).await
            }
            _ => scene.gateway(&mutual("clients.pem")).await,
        };
        let dave = Caller::at(&server.address).by_tls(&scene.trusting("tls/ca", Some("tls/dave")));
        let stream = TokioIo::new(dave.connect(tls::Protocol::Http2).await.expect("a connection"));
        let (sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
        let connection = tokio::spawn(connection);
        let check = async || {
            let service = tower::service_fn(|request| sender.clone().send_request(request));
            let mut client = HealthClient::with_origin(service, "https://localhost".parse().expect("an origin"));
            client.check(HealthCheckRequest::default()).await
        };
        check().await.expect("a call passes");

        match change {
            "deleted" => std::fs::remove_file(scene.site.path("clients.pem")).unwrap(),
            "reloaded" | "first asked for" => scene.configure(&mutual("other/ca.pem")),
            _ => scene.write("clients.pem", read("other/ca.pem")),
        }
        let refusal = eventually(change, async || check().await.err().ok_or(())).await;
        assert_eq!((refusal.code(), status::reason(&refusal)), (Unavailable, Some("CERTIFICATE_UNTRUSTED")));
        within_patience("the connection's end", connection).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn tls_to_a_back_end_works_or_says_what_is_wrong() {
    let scene = Scene::with_certificates().await;
    let plain = scene.backend.address().to_string();
    let inner = scene.start(&[&["serve", "gateway", "--backend", &plain][..], &FLAGS, &MUTUAL].concat(), |c| c).await;
    let secure = &inner.address;
    let gateway = scene.gateway("").await;
    let caller = Caller::at(&gateway.address);
    let configure = |address: &str, tls: &str| {
        scene.write("gateway.toml", format!("[backends.echo]\naddresses = ['{address}']\ndefault = true\n{tls}"));
    };
    let client = |directory| {
        format!("tls = {{ ca = 'tls/ca.pem', cert = '{directory}/dave.pem', key = '{directory}/dave.key' }}")
    };

    configure(secure, &client("tls"));
    eventually("a call by TLS", async || {
        let answer = caller
            .bearing(TOKEN)
            .call(Protocol::Rest, "/tidegate.gateway.v1.GatewayService/GetStatus", &json!({}))
            .await;
        answer.reply.to_string().contains(secure).then_some(()).ok_or(answer)
    })
    .await;
    caller.until(ECHO, Code::Ok).await;
    caller.assert_passes(ECHO).await;
    for (address, tls, words) in [
        (secure.clone(), client("other"), "does not trust our TLS client certificate"),
        (secure.clone(), "tls = { ca = 'tls/ca.pem' }".to_owned(), "requires a TLS client certificate"),
        (format!("https://{secure}"), String::new(), "not from a trusted authority"),
        (secure.clone(), "tls = { ca = 'tls/ca.pem', server_name = 'else' }".to_owned(), "not valid for name \"else\""),
        (format!("https://{plain}"), String::new(), "plaintext"),
    ] {
        configure(&address, &tls);
        eventually(words, async || {
            let answer = caller.until(ECHO, Unavailable).await;
            answer.message.contains(words).then_some(()).ok_or(answer)
        })
        .await;
    }
    configure(secure, "");
    assert!(caller.until(ECHO, FailedPrecondition).await.message.contains("this port speaks TLS"));
}

#[tokio::test]
async fn a_cluster_runs_on_mutual_tls() {
    let scene = Scene::with_certificates().await;
    scene.configure("");
    let [journals, [manager, executor, gateway]] = [(); 2].map(|()| [(); 3].map(|()| scene.site.address()));
    let peers = journals.join(",");
    let serve = async |role, address: &str, flags: &[&str]| {
        scene.site.serve(role, address, &[flags, &FLAGS, &MUTUAL].concat()).await
    };
    let mut roles = Vec::new();
    for address in &journals {
        roles.push(serve("journal", address, &["--data-dir", address, "--peers", &peers]).await);
    }
    roles.push(serve("resource-manager", &manager, &["--journal", &peers]).await);
    let flags = ["--data-dir", "executor", "--resource-manager", &manager, "--gateway", &gateway];
    roles.push(serve("task-executor", &executor, &flags).await);
    let flags = ["--journal", &peers, "--resource-manager", &manager, "--config", "gateway.toml"];
    let gateway = serve("gateway", &gateway, &flags).await;

    let dave = Caller::at(&gateway.address).by_tls(&scene.trusting("tls/ca", Some("tls/dave")));
    dave.bearing(TOKEN).until(LIST_JOBS, Code::Ok).await;
    dave.with("tidegate-durable", "wait").assert_passes(ECHO).await;
    assert_eq!(scene.site.stdout(&gateway, &[&["run"][..], &FLAGS, &["--", "echo", "hi"]].concat()).await, "hi\n");
    for role in &roles {
        let plain = Caller::at(&role.address).bearing(TOKEN);
        plain.call(Protocol::Grpc, LIST_JOBS, &json!({})).await.assert_refused(FailedPrecondition, "TLS_REQUIRED");
        assert_no_connection(&plain.by_tls(&scene.trusting("tls/ca", Some("other/node")))).await;
    }
}

#[tokio::test]
async fn the_command_line_explains_a_mismatch() {
    let scene = Scene::with_certificates().await;
    let secure = scene.start(&[&["up", "--data-dir", "up"][..], &FLAGS, &MUTUAL].concat(), |command| command).await;
    let plain = scene.gateway("").await;
    secure.logged(&format!("--endpoint https://{}", secure.address)).await;
    let explains = async |server, flags: &[&str], words| {
        let said = scene.complaint(scene.site.client(server, &[&["status"], flags].concat())).await;
        assert!(said.contains(words), "{said}");
    };
    tokio::join!(
        explains(&secure, &[], "this port speaks TLS"),
        explains(&secure, &["--tls-ca", "other/ca.pem"], "not from a trusted authority"),
        explains(&secure, &["--tls-ca", "tls/ca.pem"], "requires a TLS client certificate"),
        explains(&plain, &["--tls-ca", "tls/ca.pem"], "plaintext"),
    );
}
