//! Listeners, their profiles and their limits.

use tokio::net::{TcpStream, UnixStream};

use crate::support::*;

const HEALTH: &str = "/grpc.health.v1.Health/Check";
const STATUS: &str = "/tidegate.gateway.v1.GatewayService/GetStatus";
const REFLECTION: &str = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";

#[tokio::test]
async fn each_listener_serves_what_its_profile_says() {
    let (backend, site) = (Backend::start().await, Gateway::site());
    let (public, socket) = (site.address(), site.path("admin.sock"));
    let listeners = format!(
        "[listener_defaults]\nsend_buffer = '256KiB'\nnodelay = false\ntcp_keepalive = '5s'\n\
         [[listeners]]\naddress = '{public}'\nserves = ['backends']\n\
         [[listeners]]\naddress = 'unix:{socket}'\nserves = ['tidegate']"
    );
    let mut gateway = Gateway::at(site, 1, &(backend_table("echo", &[backend.address()]) + &listeners)).await;
    let (public, admin) =
        (Caller::connect(&public).await, Caller::over(UnixStream::connect(&socket).await.unwrap()).await);
    let bearer = format!("Bearer {}", tidegate_test_harness::TOKEN);
    for (caller, open, closed) in [(&public, ECHO, STATUS), (&admin, STATUS, ECHO)] {
        for path in [open, HEALTH] {
            caller.call(path, &text(""), &[("authorization", &bearer)]).await.assert_code(Code::Ok);
        }
        for path in [closed, REFLECTION] {
            let answer = caller.call(path, &text(""), &[("authorization", &bearer)]).await;
            answer.assert_refused(Code::Unimplemented, "NOT_SERVED_HERE");
        }
    }
    let json = public.call(ECHO, &text(""), &[("content-type", "application/json")]).await;
    assert_eq!(json.http, 501);
    assert!(gateway.process.stop().await.success());
    assert!(!std::fs::exists(socket).unwrap());
}

#[tokio::test]
async fn a_listeners_scheme_follows_its_tls_through_reloads() {
    let site = Gateway::site();
    assert!(site.command(&["certificate", "one"]).output().await.unwrap().status.success());
    let address = site.address();
    let plain = format!("[[listeners]]\naddress = '{address}'\n");
    let secure = format!("{plain}tls = {{ cert = 'tls/one.pem', key = 'tls/one.key' }}");
    let gateway = Gateway::at(site, 1, &plain).await;
    for (config, shown) in [(secure, format!("https://{address}")), (plain, address)] {
        gateway.reload(&config).await;
        assert_eq!(gateway.status().await.listeners[1].address, shown);
        let page = gateway.process.get("/_tidegate/metrics").await.unwrap();
        assert!(page.contains(&format!("tidegate_gateway_connections{{listener=\"{shown}\"}}")), "{page}");
    }
}

#[tokio::test]
async fn an_ipv6_listener_serves_or_says_why_the_machine_cannot() {
    let backend = Backend::start().await;
    let config = backend_table("echo", &[backend.address()]);
    let gateway = Gateway::start(&config).await;
    gateway.write(&(config + "[[listeners]]\naddress = '[::1]:0'"));
    let status =
        gateway.until("the change", |status| status.listeners.len() == 2 || !status.config_error.is_empty()).await;
    if std::net::TcpListener::bind("[::1]:0").is_ok() {
        Caller::connect(&status.listeners[1].address).await.served_by(&[]).await;
    } else {
        assert!(status.config_error.contains("[::1]"), "{status:?}");
    }
}

#[tokio::test]
async fn a_connection_past_the_limit_is_told_so_and_a_stream_past_it_waits() {
    let (backend, site) = (Backend::start().await, Gateway::site());
    let address = site.address();
    let listener = format!("[[listeners]]\naddress = '{address}'\nmax_connections = 1\nmax_streams = 2");
    let gateway = Gateway::at(site, 2, &(backend_table("echo", &[backend.address()]) + &listener)).await;
    let caller = Caller::connect(&address).await;
    let (mut first, second) = (caller.chat().await, caller.chat().await);

    let turned_away = Caller::connect(&address).await.call(ECHO, &text("a"), &[]).await;
    assert!(turned_away.assert_refused(Code::ResourceExhausted, "TOO_MANY_CONNECTIONS").contains("max_connections"));

    let third = caller.start(ECHO, &text("a"), &[]);
    first.assert_alive().await;
    assert_eq!(backend.calls().len(), 2);
    drop(second);
    third.answer().await.reply();

    drop((caller, first));
    gateway.until("the place to be free", |status| status.listeners[1].connections == 0).await;
    Caller::connect(&address).await.served_by(&[]).await;
}

#[tokio::test]
async fn with_reuse_port_a_new_gateway_takes_over_from_the_old() {
    let (old, new, site) = (Backend::named("old").await, Backend::named("new").await, Gateway::site());
    let address = site.address();
    let config = |backend: &Backend| {
        backend_table("echo", &[backend.address()])
            + &format!("[[listeners]]\naddress = '{address}'\nreuse_port = true")
    };
    let mut first = Gateway::at(site, 1, &config(&old)).await;
    let _second = Gateway::start(&config(&new)).await;
    assert!(first.process.stop().await.success());
    assert_eq!(Caller::connect(&address).await.served_by(&[]).await, "new");
}

#[tokio::test]
async fn a_reload_adds_and_removes_listeners_and_their_streams_live_on() {
    let (backend, site) = (Backend::start().await, Gateway::site());
    let (old, new) = (site.address(), site.address());
    let config =
        |address| backend_table("echo", &[backend.address()]) + &format!("[[listeners]]\naddress = '{address}'");
    let gateway = Gateway::at(site, 1, &config(&old)).await;
    let caller = Caller::connect(&old).await;
    let mut chat = caller.chat().await;
    gateway.reload(&config(&new)).await;
    Caller::connect(&new).await.served_by(&[]).await;
    caller.told_to_go_away().await;
    eventually("the port to close", async || TcpStream::connect(&old).await.err().ok_or("it is open")).await;
    chat.assert_alive().await;

    let taken = backend.address().to_string();
    gateway.write(&config(&taken));
    gateway.until("the refusal", |status| status.config_error.contains(&taken)).await;
    Caller::connect(&new).await.served_by(&[]).await;
}
