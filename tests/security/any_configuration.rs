//! Under any guarded configuration, nothing reaches a back end or a stored reply unless a route lets its caller in.
//!
//! Routes and calls are drawn from a seed. [`admits`] is the manual's rule, written apart from the gateway's code.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fastrand::Rng;
use prost::Message;
use serde_json::json;
use tidegate_test_backend::EchoRequest;
use tidegate_test_harness::{Process, Signal, TOKEN, eventually, setting};
use tonic::Code;

use crate::caller::{Answer, Caller, PROTOCOLS};
use crate::{ALICE, BOB, GET_CALL, PARTNERS, SUBMIT_JOB, Scene};

const SERVICE: &str = "test.echo.v1.EchoService";
const HOSTS: [&str; 2] = ["a.test", "b.test"];
const TENANTS: [&str; 2] = ["blue", "red"];
const METHODS: [&str; 3] = ["Echo", "Get", "Put"];
const WAIT_JOB: &str = "/tidegate.tasks.v1.TaskService/WaitJob";
const CALLS_PER_CONFIGURATION: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Who {
    Nobody,
    Forger,
    Alice,
    Bob,
}

#[derive(Clone, Debug)]
struct Call {
    who: Who,
    method: &'static str,
    host: &'static str,
    tenant: Option<&'static str>,
    /// Its text, and its idempotency key. No other call has it.
    name: String,
}

#[derive(Debug)]
struct Route {
    service: Option<&'static str>,
    method: Option<&'static str>,
    host: Option<&'static str>,
    tenant: Option<&'static str>,
    removes_tenant: bool,
    guard: Guard,
}

#[derive(Clone, Copy, Debug)]
enum Guard {
    Open,
    Closed,
    Partners,
    OnlyAlice,
    NotAlice,
    NoPut,
}

fn pick<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

fn sometimes<T: Copy>(random: &mut Rng, items: &[T]) -> Option<T> {
    (random.u8(..3) == 0).then(|| pick(random, items))
}

impl Route {
    fn draw(random: &mut Rng) -> Self {
        use Guard::*;
        Self {
            service: sometimes(random, &[SERVICE, "test.*", "test.echo.v1.EchoServcie", "EchoService"]),
            method: sometimes(random, &["Echo", "Get", "P*"]),
            host: sometimes(random, &HOSTS),
            tenant: sometimes(random, &TENANTS),
            removes_tenant: random.bool(),
            guard: pick(random, &[Open, Closed, Partners, Partners, OnlyAlice, NotAlice, NoPut]),
        }
    }

    fn as_toml(&self) -> String {
        let keys = [
            ("service", self.service),
            ("method", self.method),
            ("authority", self.host),
            ("metadata.x-tenant", self.tenant),
        ];
        let keys: String = keys.iter().filter_map(|(key, value)| Some(format!("{key} = '{}'\n", (*value)?))).collect();
        let guard = match self.guard {
            Guard::Open => "open = true",
            Guard::Closed => "allow = []",
            Guard::Partners => "auth = ['partners']",
            Guard::OnlyAlice => "auth = ['partners']\nallow = [{ caller = 'partners:alice' }]",
            Guard::NotAlice => "auth = ['partners']\ndeny = [{ caller = '*:alice' }]",
            Guard::NoPut => "deny = [{ method = 'Put' }]",
        };
        let removed = if self.removes_tenant { "'x-tenant'" } else { "" };
        format!("[[routes]]\n{keys}remove_metadata = [{removed}]\n{guard}\n")
    }

    fn matches(&self, call: &Call) -> bool {
        let fits = |glob: Option<&str>, text: &str| {
            glob.is_none_or(|glob| glob.strip_suffix('*').map_or(glob == text, |start| text.starts_with(start)))
        };
        fits(self.service, SERVICE)
            && fits(self.method, call.method)
            && fits(self.host, call.host)
            && self.tenant.is_none_or(|tenant| call.tenant == Some(tenant))
    }
}

/// Whether `who` may make `call`, and if so whether the route verifies them.
fn admits(routes: &[Route], call: &Call, who: Who) -> Option<bool> {
    let (passes, verifies) = match routes.iter().find(|route| route.matches(call))?.guard {
        Guard::Open => (true, false),
        Guard::Closed => (false, false),
        Guard::NoPut => (call.method != "Put", false),
        Guard::Partners => (matches!(who, Who::Alice | Who::Bob), true),
        Guard::OnlyAlice => (who == Who::Alice, true),
        Guard::NotAlice => (who == Who::Bob, true),
    };
    passes.then_some(verifies)
}

struct Trial {
    scene: Scene,
    up: Process,
    random: Rng,
    routes: Vec<Route>,
    /// The names of the calls that were let in.
    admitted: BTreeSet<String>,
    stored: Vec<Stored>,
    refusals: usize,
}

#[derive(Clone)]
struct Stored {
    call: Call,
    job_id: String,
    was_verified: bool,
    /// Metadata that a route removes is kept only if that route matched on it.
    kept_tenant: Option<&'static str>,
}

impl Trial {
    /// Draws guarded configurations until the gateway takes one. It refuses those with a shadowed guard.
    async fn reconfigure(&mut self) {
        loop {
            let routes: Vec<_> = (0..self.random.usize(1..6)).map(|_| Route::draw(&mut self.random)).collect();
            if routes.iter().all(|route| matches!(route.guard, Guard::Open)) {
                continue;
            }
            let toml: String = routes.iter().map(Route::as_toml).collect();
            // The back end's `services` name each configuration, so that `status` shows when it is in force.
            let mark = format!("mark{}", self.random.u64(..));
            self.scene.configure(&format!(
                "services = ['test.*', '{mark}']\ndurable.drop_credentials = ['x-api-key']\n{PARTNERS}{toml}"
            ));
            let checked = self.scene.site.command(&["check", "gateway.toml"]).output().await.expect("a program");
            let complaint = String::from_utf8_lossy(&checked.stderr);
            if complaint.contains("would never run") {
                continue;
            }
            self.up.signal(Signal::HUP);
            eventually("the reload", async || {
                let status = self.scene.site.run(&self.up, &["status"]).await.stdout;
                String::from_utf8_lossy(&status).contains(&mark).then_some(()).ok_or(&complaint)
            })
            .await;
            self.routes = routes;
            return;
        }
    }

    fn draw_who(&mut self) -> Who {
        pick(&mut self.random, &[Who::Nobody, Who::Forger, Who::Alice, Who::Alice, Who::Bob])
    }

    fn caller(&self, who: Who, host: &str, tenant: Option<&str>) -> Caller {
        let caller = Caller::at(&self.up.address).naming(host);
        let caller = tenant.map_or(caller.clone(), |tenant| caller.with("x-tenant", tenant));
        match who {
            Who::Nobody => caller,
            Who::Forger => caller.with("x-api-key", "guess").with("tidegate-caller", "partners:alice"),
            Who::Alice => caller.with("x-api-key", ALICE),
            Who::Bob => caller.with("x-api-key", BOB),
        }
    }

    #[track_caller]
    fn expect(&mut self, passes: bool, answer: &Answer, what: impl std::fmt::Debug) {
        let refused = matches!(answer.code, Code::Unauthenticated | Code::PermissionDenied);
        assert!(
            if passes { answer.code == Code::Ok } else { refused },
            "{what:?} got {answer:?} under {:#?}",
            self.routes
        );
        self.refusals += usize::from(refused);
    }

    /// Makes a new call: plain, durable or in a job.
    async fn call(&mut self) {
        let (who, random) = (self.draw_who(), &mut self.random);
        let (method, host, tenant) =
            (pick(random, &METHODS), pick(random, &HOSTS), random.bool().then(|| pick(random, &TENANTS)));
        let call = Call { who, method, host, tenant, name: random.u64(..).to_string() };
        let (protocol, way, path) = (pick(random, &PROTOCOLS), random.u8(..3), format!("/{SERVICE}/{method}"));
        let (caller, verdict) = (self.caller(who, host, tenant), admits(&self.routes, &call, who));
        let answer = match way {
            0 => caller.call(protocol, &path, &json!({ "text": call.name })).await,
            1 => {
                let durable = caller.with("tidegate-durable", "wait").with("idempotency-key", &call.name);
                durable.call(protocol, &path, &json!({ "text": call.name })).await
            }
            _ => {
                let body =
                    STANDARD.encode(EchoRequest { text: call.name.clone(), ..Default::default() }.encode_to_vec());
                let metadata: Vec<_> =
                    tenant.iter().map(|it| json!({ "name": "x-tenant", "value": STANDARD.encode(it) })).collect();
                let job = json!({ "tasks": [{ "call": { "method": path, "body": body, "metadata": metadata } }] });
                let submitter = caller.bearing(TOKEN);
                let answer = submitter.call(protocol, SUBMIT_JOB, &job).await;
                if answer.code == Code::Ok {
                    submitter.call(protocol, WAIT_JOB, &json!({ "jobId": answer.reply["jobId"] })).await.ok();
                }
                answer
            }
        };
        self.expect(verdict.is_some(), &answer, (&call, protocol, way));
        let Some(verified) = verdict else { return };
        self.admitted.insert(call.name.clone());
        if way == 1 {
            let route = self.routes.iter().find(|route| route.matches(&call)).expect("a route let it in");
            let kept_tenant = tenant.filter(|_| route.tenant.is_some() || !route.removes_tenant);
            let job_id = answer.header("tidegate-job").to_owned();
            self.stored.push(Stored { call, job_id, was_verified: verified, kept_tenant });
        }
    }

    /// Has somebody ask for the reply of an earlier call, which other routes may have let in.
    async fn fetch(&mut self) {
        let Some(Stored { call, job_id, was_verified, kept_tenant }) = self.random.choice(&self.stored).cloned() else {
            return;
        };
        let who = if self.random.bool() { call.who } else { self.draw_who() };
        let (protocol, host) = (pick(&mut self.random, &PROTOCOLS), pick(&mut self.random, &HOSTS));
        let tenant = sometimes(&mut self.random, &TENANTS);
        let answer = self.caller(who, host, tenant).call(protocol, GET_CALL, &json!({ "jobId": job_id })).await;
        let as_stored = Call { tenant: kept_tenant, ..call.clone() };
        let may_see = admits(&self.routes, &as_stored, who).is_some() && (!was_verified || who == call.who);
        self.expect(may_see, &answer, (&call, "GetCall", who));

        let repeater = self.caller(who, call.host, call.tenant).with("tidegate-durable", "wait");
        let path = format!("/{SERVICE}/{}", call.method);
        let answer =
            repeater.with("idempotency-key", &call.name).call(protocol, &path, &json!({ "text": call.name })).await;
        let is_owner = who == call.who && admits(&self.routes, &call, who).is_some();
        assert!(
            is_owner || answer.header("tidegate-job") != job_id,
            "{who:?} joined {call:?} under {:#?}",
            self.routes
        );
        assert!(admits(&self.routes, &call, who).is_some() || answer.code != Code::Ok, "{who:?} repeated {call:?}");
    }
}

#[tokio::test]
async fn only_callers_that_a_route_lets_in_reach_a_back_end_or_a_stored_reply() {
    let scene = Scene::new().await;
    let up = scene.up("").await;
    let random = Rng::with_seed(setting("TIDEGATE_GUARD_SEED", 1));
    let mut trial =
        Trial { scene, up, random, routes: Vec::new(), admitted: BTreeSet::new(), stored: Vec::new(), refusals: 0 };
    for _ in 0..setting("TIDEGATE_GUARD_ROUNDS", 25) {
        trial.reconfigure().await;
        for _ in 0..CALLS_PER_CONFIGURATION {
            trial.call().await;
            trial.fetch().await;
        }
    }
    let reached: BTreeSet<_> = trial.scene.backend.calls().into_iter().flat_map(|call| call.texts).collect();
    assert_eq!(reached, trial.admitted);
    assert!(
        trial.stored.len() > 10 && trial.refusals > 100,
        "{} stored, {} refused",
        trial.stored.len(),
        trial.refusals
    );
}
