//! Calls stay alive while back ends, the configuration and the gateway itself change.

use futures_util::future::join_all;

use crate::support::*;

async fn three_replicas() -> (Vec<Backend>, Gateway) {
    let site = Gateway::site();
    let addresses = [(); 3].map(|()| site.address().parse().expect("an address"));
    let replicas = join_all(addresses.map(|listen| Options { listen, ..Options::default() }.start())).await;
    (replicas, Gateway::at(site, 2, &backend_table("echo", &addresses)).await)
}

#[tokio::test]
async fn a_rolling_restart_fails_no_call() {
    let (mut replicas, gateway) = three_replicas().await;
    let mut load = Load::start(&gateway, ECHO).await;
    for _ in 0..6 {
        let old = replicas.remove(0);
        let listen = old.address();
        old.drain().await;
        load.advance(100).await;
        let new = Options { listen, ..Options::default() }.start().await;
        new.wait_for_calls(|calls| calls.len() > 10).await;
        replicas.push(new);
    }
    load.finish().await;
}

#[tokio::test]
async fn crashes_fail_no_idempotent_call() {
    let (mut replicas, gateway) = three_replicas().await;
    let mut load = Load::start(&gateway, PUT).await;
    for _ in 0..2 {
        load.advance(200).await;
        replicas.remove(0).kill().await;
    }
    load.finish().await;
}

#[tokio::test]
async fn a_hundred_reloads_fail_no_call_and_end_no_stream() {
    let (replicas, gateway) = three_replicas().await;
    let caller = gateway.caller().await;
    let (mut chat, mut load) = (caller.chat().await, Load::start(&gateway, ECHO).await);
    for round in 0..100 {
        // The replicas change each time, the back end's name every fourth time, and the routes come and go.
        let (name, addresses) =
            (format!("echo-{}", round / 4), [round % 3, (round + 1) % 3].map(|at| replicas[at].address()));
        let route = format!("[[routes]]\nbackend = '{name}'\nset_metadata.x-round = '{round}'");
        gateway.reload(&(backend_table(&name, &addresses) + if round % 3 == 0 { &route } else { "" })).await;
        load.advance(10).await;
    }
    let made = load.finish().await;
    chat.assert_alive().await;
    let calls: Vec<_> = replicas.iter().flat_map(Backend::calls).filter(|call| call.path == ECHO).collect();
    Load::assert_each_ran_once(made, &calls);
    assert!(calls.iter().any(|call| call.metadata.get("x-round").is_some_and(|round| round == "99")));
}

#[tokio::test]
async fn a_changed_file_is_noticed_and_a_bad_one_leaves_the_old_in_force() {
    let (old, new) = (Backend::named("old").await, Backend::named("new").await);
    let gateway = Gateway::before(&[old.address()], "").await;
    let (caller, moved) = (gateway.caller().await, backend_table("echo", &[new.address()]));

    gateway.write(&format!("{moved}balanse = 'round_robin'"));
    let expected = "gateway.toml:3: backends.echo.balanse: unknown key `balanse`; did you mean `balance`?";
    assert_eq!(gateway.until("the refusal", |status| !status.config_error.is_empty()).await.config_error, expected);
    gateway.process.logged(expected).await;
    assert_eq!(caller.served_by(&[]).await, "old");

    std::fs::remove_file(gateway.site.path("gateway.toml")).unwrap();
    gateway.until("the refusal", |status| status.config_error.contains("cannot be read")).await;
    assert_eq!(caller.served_by(&[]).await, "old");

    gateway.write(&format!("\u{feff}{}", moved.replace('\n', "\r\n")));
    assert_eq!(gateway.until("the reload", |status| status.config_generation == 2).await.config_error, "");
    assert_eq!(caller.served_by(&[]).await, "new");
}

#[tokio::test]
async fn sigterm_lets_calls_finish_and_ends_an_endless_stream_after_the_grace_time() {
    let mut puppet = Puppet::start().await;
    let mut gateway = Gateway::before(&[puppet.address], "[shutdown]\ngrace = '5s'").await;
    let caller = gateway.caller().await;
    let mut stream = caller.open(CHAT, &[]);
    let mut endless = puppet.next().await;
    endless.begin(&[]);
    stream.headers().await;
    let mut running = Vec::new();
    for _ in 0..50 {
        running.push((caller.start(ECHO, &text("a"), &[]), puppet.next().await));
    }

    gateway.process.signal(Signal::TERM);
    caller.told_to_go_away().await;
    endless.write(framed(b""));
    stream.reply().await;
    join_all(running.into_iter().map(async |(call, exchange)| {
        exchange.succeed();
        call.answer().await.reply();
    }))
    .await;
    stream.answer().await.assert_refused(Code::Unavailable, "SHUTTING_DOWN");
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn readiness_fails_first_while_calls_go_on() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "[shutdown]\ndelay = '1h'").await;
    gateway.process.ready().await;
    gateway.process.signal(Signal::TERM);
    eventually("readiness to fail", async || {
        let page = gateway.process.get("/_tidegate/ready").await.unwrap();
        if page.starts_with("HTTP/1.1 503") { Ok(()) } else { Err(page) }
    })
    .await;
    gateway.caller().await.served_by(&[]).await;
}
