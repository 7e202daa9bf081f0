//! Replicas that hang are ejected, and nothing that a caller sends ejects a healthy one.

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::support::*;

const BALANCES: [&str; 3] =
    ["balance = 'round_robin'", "balance = 'least_loaded'", "balance = 'hash'\nhash_key = 'x-user'"];
const FOR_EVER: Duration = Duration::from_secs(3600);

struct Scene {
    replicas: [Backend; 2],
    gateway: Gateway,
    caller: Caller,
}

impl Scene {
    async fn new(balance: &str) -> Self {
        let replicas = [Backend::named("a").await, Backend::named("b").await];
        let addresses = replicas.each_ref().map(Backend::address);
        let gateway = Gateway::before(&addresses, &format!("{balance}\nejection.time = '1h'")).await;
        Self { caller: gateway.caller().await, replicas, gateway }
    }

    /// Hangs the first replica, and makes a `call` for one user after another until it is ejected.
    async fn assert_hung_replica_is_ejected(&self, mut call: impl AsyncFnMut(&str)) {
        self.replicas[0].set_delay(FOR_EVER);
        let mut user = 0;
        eventually("the ejection", async || {
            for _ in 0..4 {
                user += 1;
                call(&user.to_string()).await;
            }
            if self.ejected().await.is_empty() { Err(user) } else { Ok(()) }
        })
        .await;
        assert_eq!(self.ejected().await, [self.replicas[0].address().to_string()]);
        for user in 0..10 {
            assert_eq!(self.caller.served_by(&[("x-user", &user.to_string())]).await, "b");
        }
    }

    async fn ejected(&self) -> Vec<String> {
        let replicas = self.gateway.status().await.backends.remove(0).replicas.into_iter();
        replicas.filter(|replica| replica.state() == ReplicaState::Ejected).map(|replica| replica.address).collect()
    }
}

#[tokio::test]
async fn a_replica_that_misses_every_deadline_is_ejected_under_every_balance() {
    join_all(BALANCES.map(async |balance| {
        let scene = Scene::new(balance).await;
        let call = async |user: &str| {
            scene.caller.call(ECHO, &text("a"), &[("x-user", user), ("grpc-timeout", "150m")]).await;
        };
        scene.assert_hung_replica_is_ejected(call).await;
    }))
    .await;
}

#[tokio::test]
async fn a_replica_whose_callers_give_up_by_themselves_is_ejected() {
    let scene = Scene::new(BALANCES[0]).await;
    let call = async |_: &str| {
        let _ = timeout(Duration::from_millis(150), scene.caller.call(ECHO, &text("a"), &[])).await;
    };
    scene.assert_hung_replica_is_ejected(call).await;
}

#[tokio::test]
async fn a_replica_that_holds_calls_with_no_deadline_is_ejected() {
    let (scene, mut waiting) = (Scene::new(BALANCES[0]).await, Vec::new());
    let call = async |_: &str| {
        let mut call = scene.caller.start(ECHO, &text("a"), &[]);
        let _ = timeout(Duration::from_millis(50), call.headers()).await;
        waiting.push(call);
    };
    scene.assert_hung_replica_is_ejected(call).await;
}

#[tokio::test]
async fn a_replica_whose_handler_throws_is_ejected() {
    let scene = Scene::new(BALANCES[0]).await;
    scene.replicas[0].fail_next(usize::MAX, Code::Unknown);
    eventually("the ejection", async || {
        scene.caller.call(ECHO, &text("a"), &[]).await;
        if scene.ejected().await.is_empty() { Err(()) } else { Ok(()) }
    })
    .await;
    assert_eq!(scene.ejected().await, [scene.replicas[0].address().to_string()]);
}

#[tokio::test]
async fn bad_requests_eject_nobody_alone_or_in_turn_with_good_ones() {
    for balance in BALANCES {
        let scene = Scene::new(balance).await;
        for good_calls in [0, 1, 3] {
            for _ in 0..30 {
                let mut bad = scene.caller.open(ECHO, &[("x-user", "careless")]);
                bad.write(framed(b"\xff not protobuf"), true);
                bad.answer().await.assert_code(Code::Internal);
                for user in 0..good_calls {
                    scene.caller.served_by(&[("x-user", &user.to_string())]).await;
                }
            }
        }
        assert_eq!(scene.ejected().await, [""; 0], "{balance}");
    }
}

#[tokio::test]
async fn streams_that_are_reset_everywhere_eject_nobody() {
    let (mut a, mut b) = (Puppet::start().await, Puppet::start().await);
    let gateway = Gateway::before(&[a.address, b.address], "balance = 'round_robin'\nejection.time = '1h'").await;
    let caller = gateway.caller().await;
    for _ in 0..30 {
        let call = caller.start(ECHO, &text("a"), &[("x-ab!test", "1")]);
        tokio::select!(exchange = a.next() => exchange, exchange = b.next() => exchange)
            .reset(h2::Reason::PROTOCOL_ERROR);
        call.answer().await.assert_refused(Code::Internal, "STREAM_RESET");
    }
    let replicas = gateway.status().await.backends.remove(0).replicas;
    assert!(replicas.iter().all(|replica| replica.state() == ReplicaState::Serving), "{replicas:?}");
}

#[tokio::test]
async fn tiny_deadlines_and_heavy_requests_eject_nobody() {
    join_all(BALANCES.map(async |balance| {
        let scene = Scene::new(balance).await;
        for limit in ["1u", "1m", "30m"] {
            for _ in 0..20 {
                scene.caller.call(ECHO, &stalling(), &[("x-user", "hasty"), ("grpc-timeout", limit)]).await;
                scene.caller.served_by(&[("x-user", "patient")]).await;
            }
        }
        assert_eq!(scene.ejected().await, [""; 0], "{balance}");
    }))
    .await;
}
