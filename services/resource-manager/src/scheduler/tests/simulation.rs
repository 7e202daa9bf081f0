//! Random work and faults, with every promise checked after every commit.
//!
//! `SIMULATION_SEEDS=100000` makes a long run. A failure names its seed.

mod order;
mod sagas;
mod store;
mod ticks;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use prost::Message;
use tidegate_proto::internal::assignments::v1::Hello;
use tidegate_proto::internal::calls::v1::{
    BackendLimits, DeliveryFacts, Destination, Notice, RouteLimits, SubmitCallRequest,
};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Entry, QueueSettings};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{
    Attempt, Interruption, Requirements, SubmitJobRequest, TaskArray, TaskSpec, TaskState, UndoState,
};
use tonic::Code;

use self::order::{ATTEMPT_TIMEOUT, GROUP_CONCURRENCY, LIMITED_ROUTE, Order};
use self::sagas::Sagas;
use self::store::{Accepted, Store};
use self::ticks::Ticks;
use super::executor::{QUEUE, slots_of};
use super::rig::{Rig, SETTINGS};
use super::specs::{answer, call, command, gpus, job};
use crate::scheduler::Settings;
use crate::state::graph::Role;
use crate::state::line::QueueKey;
use crate::state::{State, parked};
use crate::submission::Submission;
use crate::time::{SECOND, duration};

const DEFAULT_SEEDS: u64 = 100;
const STEPS: usize = 900;
const EXECUTORS: [&str; 3] = ["a", "b", "c"];
const SLOTS: u32 = 2;
const CONCURRENCY: u32 = 3;

#[test]
fn promises_hold_under_any_faults() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(DEFAULT_SEEDS, |seeds| seeds.parse().unwrap());
    let (mut endings, mut purges, mut seen) = (BTreeSet::new(), 0, BTreeSet::new());
    for seed in 0..seeds {
        let simulation = std::panic::catch_unwind(|| Simulation::run(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
        endings.extend(simulation.ended.values().map(|(state, ..)| *state));
        seen.extend(
            [simulation.store.seen, simulation.order.seen, simulation.sagas.seen, simulation.ticks.seen]
                .into_iter()
                .flatten(),
        );
        purges += u64::from(simulation.rig.purged > 0);
    }
    assert_eq!(endings.len(), 8, "the runs should reach every way to end, not only {endings:?}");
    assert_eq!(seen.len(), 23, "the runs should meet every case that the models know, not only {seen:?}");
    assert!(purges > seeds / 2, "only {purges} runs had a snapshot");
}

#[test]
fn a_seed_always_gives_the_same_journal() {
    assert!(Simulation::run(7).rig.journal == Simulation::run(7).rig.journal);
}

struct Simulation {
    rig: Rig,
    random: Rng,
    /// Follows the whole journal, as a standby does.
    standby: State,
    /// Jobs that are not yet committed, and those that are.
    submitted: Vec<Accepted>,
    acknowledged: Vec<String>,
    /// How each task ended.
    ended: BTreeMap<(String, u32), (TaskState, Vec<Attempt>)>,
    /// The tasks that a retry which is not yet committed may run again.
    reopened: Vec<(String, u32)>,
    at_most_once: BTreeSet<(String, u32)>,
    retried: BTreeSet<String>,
    late_hello: Option<Hello>,
    store: Store,
    order: Order,
    sagas: Sagas,
    ticks: Ticks,
}

impl Simulation {
    fn run(seed: u64) -> Self {
        let mut simulation = Self {
            rig: Rig::new(Settings { snapshot_after: 2000, job_memory: 1 << 18, ..SETTINGS }),
            random: Rng::with_seed(seed),
            standby: State::default(),
            submitted: Vec::new(),
            acknowledged: Vec::new(),
            ended: BTreeMap::new(),
            at_most_once: BTreeSet::new(),
            retried: BTreeSet::new(),
            late_hello: None,
            store: Store::default(),
            order: Order::default(),
            sagas: Sagas::default(),
            ticks: Ticks::default(),
            reopened: Vec::new(),
        };
        EXECUTORS.iter().for_each(|id| simulation.rig.add(id, SLOTS));
        simulation.rig.scheduler.set_queue(QueueSettings { name: "narrow".into(), weight: 3, concurrency: 2 }).unwrap();
        simulation.set_schedules();
        simulation.rig.commit();
        simulation.standby = simulation.rig.replay(0);
        (0..STEPS).for_each(|_| simulation.step());
        simulation.heal();
        simulation
    }

    fn step(&mut self) {
        let id = self.random.choice(EXECUTORS).unwrap();
        let job_id = self.random.choice(&self.acknowledged).cloned().unwrap_or_default();
        let index = self.random.u32(..4);
        match self.random.u32(..315) {
            0..8 => self.submit_job(),
            8..16 => self.submit_call(),
            16..52 => self.commit(),
            52..88 => _ = self.rig.executor(id).read_order(),
            88..124 => self.rig.report(id),
            124..160 => self.finish(id),
            160..176 => self.rig.advance(self.random.u64(..SECOND)),
            176..184 if self.rig.executor(id).session.is_none() => self.rig.connect(id),
            184 => self.rig.connect(id),
            185 => self.rig.executor(id).restart(),
            186 => self.late_hello = Some(self.rig.executor(id).hello()),
            187 => {
                let session = self.rig.next_id();
                self.late_hello.take().map(|hello| self.rig.scheduler.attach(session, hello));
            }
            188 => {
                self.rig.crash();
                self.submitted.clear();
                self.reopened.clear();
                self.store.crash();
                self.ticks.crash();
            }
            189 => _ = self.rig.cancel(&job_id),
            190 => self.retry(job_id, None),
            191 => self.rig.scheduler.drain(id, self.random.bool().then_some(500)).unwrap(),
            192 => self.rig.scheduler.block(id).unwrap(),
            193..197 => self.rig.scheduler.resume(id).unwrap(),
            197 => self.rig.scheduler.journaled(1 << 20),
            198..200 => self.delete(job_id),
            200..230 => self.store_step(),
            230..245 => self.load_step(),
            245..257 => self.submit_call(),
            257 => _ = self.rig.scheduler.pause("shop".into(), String::new()).unwrap(),
            258..260 => _ = self.rig.scheduler.unpause("shop", ""),
            260..270 => self.finish_lookup(),
            270..275 => self.submit_saga(),
            275..290 => self.take_effect(id),
            290..292 => _ = self.rig.locate(&job_id).and_then(|it| self.rig.scheduler.cancel_task(it, index)),
            292..294 => self.retry(job_id, Some(index)),
            294 => self.retry(job_id, None),
            295..300 => self.rig.look_up_awaited(),
            _ => self.tick_step(),
        }
    }

    /// Retries a job, or one of its tasks.
    fn retry(&mut self, job_id: String, index: Option<u32>) {
        self.rig.advance(1);
        let Ok(located) = self.rig.locate(&job_id) else { return };
        let job = self.rig.scheduler.job(&located);
        let stands = |index: &u32| {
            job.task(*index).state == TaskState::Succeeded
                && job.group(*index).node.role != Role::Handler
                && job.undo_state() != UndoState::Undone
        };
        let reopened: Vec<_> = job.indices().filter(|it| !stands(it)).map(|index| (job_id.clone(), index)).collect();
        let outcome = match index {
            Some(index) => self.rig.scheduler.retry_task(located, index),
            None => self.rig.scheduler.retry(located),
        };
        if outcome.is_ok() {
            self.reopened.extend(reopened);
            self.retried.insert(job_id);
        }
    }

    fn submit_job(&mut self) {
        let random = &mut self.random;
        let spec = |position: u32| {
            let at_most_once = random.u8(..4) == 0;
            TaskSpec {
                name: position.to_string(),
                depends_on: (0..position).filter(|_| random.bool()).map(|earlier| earlier.to_string()).collect(),
                array: random.bool().then(|| TaskArray {
                    count: random.u32(1..6),
                    concurrency: random.u32(..3),
                    ..Default::default()
                }),
                attempts: if at_most_once { 0 } else { random.u32(..3) },
                delay: (random.u8(..5) == 0).then(|| duration(random.u64(..3 * SECOND))),
                requirements: match random.u8(..8) {
                    0 => Some(gpus(random.u32(1..4))),
                    1 => Some(Requirements { slots: 2, ..Default::default() }),
                    2 => Some(Requirements { cpu_millis: 3000, ..Default::default() }),
                    3 => Some(Requirements { labels: [("name".into(), "b".into())].into(), ..Default::default() }),
                    _ => None,
                },
                at_most_once,
                ..command()
            }
        };
        let tasks: Vec<_> =
            (0..1 + self.submitted.len() as u32 % 2 + self.acknowledged.len() as u32 % 3).map(spec).collect();
        let request = SubmitJobRequest {
            queue: self.random.choice(["", "narrow"]).unwrap().into(),
            priority: self.random.i32(-1..2),
            retention: self.random.bool().then(|| duration(5 * SECOND)),
            halt: self.random.i32(0..6) % 4 % 3,
            after: self
                .random
                .choice(&self.acknowledged)
                .filter(|_| self.random.u8(..4) == 0)
                .cloned()
                .into_iter()
                .collect(),
            ..job(tasks)
        };
        let submission = self.rig.submission(request).unwrap();
        self.begin_lookup(submission);
    }

    fn submit_call(&mut self) {
        let mut request = SubmitCallRequest {
            job_id: self.rig.next_id().to_string(),
            retention: self.random.bool().then(|| duration(3 * SECOND)),
            attempts: self.random.u32(..3),
            idempotency_key: if self.random.bool() { self.random.u8(..8).to_string() } else { String::new() },
            ..call(BackendLimits { concurrency: CONCURRENCY, rate: 20.0, ..Default::default() })
        };
        request.delay = (self.random.u8(..6) == 0).then(|| duration(self.random.u64(..3 * SECOND)));
        let to = request.destination.as_mut().unwrap();
        let of_notices = Some(Box::new(to.clone()));
        to.notice =
            self.random.bool().then(|| Box::new(Notice { method: "/shop.Events/End".into(), destination: of_notices }));
        to.expiry = Some(duration(self.random.u64(1..20 * SECOND)));
        to.attempt_timeout = Some(duration(ATTEMPT_TIMEOUT));
        to.order_key = self.random.choice(["", "", "a", "b"]).unwrap().into();
        to.group = self.random.choice(["", "x", "y"]).unwrap().into();
        if self.random.bool() {
            let limits = RouteLimits { priority: 1, group_concurrency: GROUP_CONCURRENCY, ..Default::default() };
            (to.route, to.route_limits) = (LIMITED_ROUTE, Some(limits));
        }
        self.begin_lookup(Submission::of_call(request).unwrap());
    }

    fn finish(&mut self, id: &str) {
        let executor = self.rig.executor(id);
        let Some(position) = self.random.choice(0..executor.running.len()) else { return };
        if self.sagas.has(&executor.running[position]) {
            return self.answer_step(id, position);
        }
        let end = match (slots_of(&executor.running[position]) == 0, self.random.u8(..16)) {
            (_, 0) => Some(End::Interruption(Interruption::TimedOut.into())),
            (_, 1) => Some(End::Interruption(Interruption::Lost.into())),
            (true, 2..5) => None,
            (true, 5..7) => Some(answer(Code::Unavailable)),
            (true, 7) => Some(answer(Code::ResourceExhausted)),
            (true, 8) => Some(answer(Code::NotFound)),
            (true, _) => Some(answer(Code::Ok)),
            (false, code) => Some(End::ExitCode((code < 4).into())),
        };
        let limits = Some(BackendLimits { concurrency: CONCURRENCY, ..Default::default() });
        let reroute = Destination {
            backend: self.random.choice(["shop", "store"]).unwrap().into(),
            limits,
            attempt_timeout: Some(duration(ATTEMPT_TIMEOUT)),
            ..Default::default()
        };
        let held = end.is_none() && self.random.bool();
        let facts = DeliveryFacts { held, reroute: held.then_some(reroute), ..Default::default() };
        executor.finish_with(position, end, self.random.u64(..150), Some(facts));
    }

    fn commit(&mut self) {
        self.rig.commit();
        let entry = Entry::decode(&self.rig.journal.last().unwrap()[..]).unwrap();
        self.order.read(entry.clone());
        self.standby.replay(entry).unwrap();
        assert!(self.standby == self.rig.scheduler.state, "a standby differs from the active manager");
        for Accepted { job_id, key, at_most_once } in std::mem::take(&mut self.submitted) {
            self.at_most_once.extend(at_most_once.into_iter().map(|index| (job_id.clone(), index)));
            self.store.keys.extend(key.map(|key| (key, job_id.clone())));
            self.acknowledged.push(job_id);
        }
        self.store.commit(&self.standby);
        self.reopened.drain(..).for_each(|task| _ = self.ended.remove(&task));
        self.sagas.check(&self.standby);
        self.ticks.check(&self.standby);
        self.check_results_are_final();
        self.check_open_attempts();
        self.check_limits();
        if self.random.u8(..32) == 0 {
            self.check_snapshots();
            self.check_nothing_is_forgotten_early();
        }
    }

    /// With no more faults, everything ends and every executor is left empty.
    fn heal(&mut self) {
        self.rig.scheduler.unpause("shop", "");
        for id in EXECUTORS {
            self.rig.scheduler.resume(id).unwrap();
            self.rig.connect(id);
        }
        let is_busy = |rig: &Rig| {
            !rig.scheduler.state.index.lines.is_empty() || rig.executors.values().any(|it| !it.held().is_empty())
        };
        for round in 0.. {
            assert!(round < 2000, "the work never ended: {:?}", self.standby.index.lines);
            for id in EXECUTORS {
                while self.rig.executor(id).read_order() {}
                (0..3).for_each(|_| self.finish(id));
                self.rig.report(id);
            }
            self.rig.advance(500);
            while self.store.is_looking_up() {
                self.finish_lookup();
            }
            self.store_step();
            self.load_step();
            self.rig.look_up_awaited();
            self.commit();
            if !is_busy(&self.rig) && !self.attend_to_sagas() {
                break;
            }
        }
        self.check_snapshots();
        self.check_nothing_is_forgotten_early();
        for job_id in &self.acknowledged {
            let has_ended = self.ended.contains_key(&(job_id.clone(), 0)) || self.store.deleted.contains(job_id);
            assert!(has_ended, "job {job_id} vanished");
        }
        let mut started = BTreeSet::new();
        for start in self.rig.executors.values().flat_map(|executor| &executor.starts) {
            let task = (start.job_id.clone(), start.index);
            assert!(started.insert((task.clone(), start.attempt)), "{task:?} had two attempts of one number");
            let may_repeat = !self.at_most_once.contains(&task) || self.retried.contains(&task.0);
            assert!(may_repeat || start.attempt == 1, "{task:?} may have run twice");
        }
    }

    fn check_results_are_final(&mut self) {
        for job in self.standby.jobs.values() {
            assert_eq!(job.has_ended(), job.header.ended.is_some());
            for (index, task) in job.indices().zip(&job.tasks) {
                let (key, now) = ((job.header.job_id.clone(), index), (task.state, task.history().attempts));
                assert_eq!(self.ended.get(&key).unwrap_or(&now), &now, "the result of {key:?} changed");
                let is_stopped =
                    (job.header.cancelled || job.header.halted) && job.group(index).node.role == Role::Step;
                assert!(!is_stopped || task.has_ended() || task.assigned || task.in_doubt, "{key:?} outlived a halt");
                if task.has_ended() {
                    self.ended.insert(key, now);
                }
            }
        }
    }

    fn check_open_attempts(&self) {
        let mut units = BTreeSet::new();
        for (&(number, index), attempt) in &self.standby.open {
            let job = &self.standby.jobs[&number];
            let group = job.group(index);
            assert!(job.starts_at(group) <= self.rig.scheduler.now.at, "a task began during its delay");
            for needed in job.groups.iter().filter(|other| group.spec.depends_on.contains(&other.spec.name)) {
                let mut needed = needed.tasks.clone().map(|index| job.task(index));
                assert!(needed.all(|it| it.state == TaskState::Succeeded || (group.has_condition() && it.has_ended())));
            }
            let at_once = group.tasks.clone().filter(|index| job.task(*index).assigned).count() as u32;
            assert!(group.spec.array.as_ref().is_none_or(|it| it.concurrency == 0 || at_once <= it.concurrency));
            assert!(job.header.after.is_empty(), "a task began before a job that it follows had succeeded");
            assert!(
                group.spec.requirements.iter().flat_map(|it| it.labels.values()).all(|id| *id == attempt.executor_id)
            );
            for unit in attempt.grants.iter().flat_map(|grant| &grant.indices) {
                assert!(*unit < 3 && units.insert((&attempt.executor_id, unit)), "a GPU was given twice");
            }
        }
    }

    fn check_limits(&self) {
        for load in self.standby.index.loads.values() {
            assert!(load.slots <= SLOTS + QUEUE && load.cpu_millis <= 4000, "{load:?}");
        }
        assert!(self.rig.view().queue("narrow").assigned <= 2);
        let calls = self.standby.index.lines.get(&QueueKey::Calls { backend: "shop".into() });
        assert!(calls.is_none_or(|line| line.assigned <= CONCURRENCY));
    }

    /// A purge keeps whole segments, so a reader can start anywhere before the last snapshot.
    fn check_snapshots(&mut self) {
        for from in [self.rig.purged, self.random.usize(..=self.rig.purged)] {
            assert!(self.rig.replay(from) == self.standby, "replaying from entry {from} gives another state");
        }
        let mut copy = State::default();
        copy.advance(self.standby.index.at);
        let images = self.standby.jobs.values().map(|job| self.standby.image(job));
        let parked = parked::records(self.standby.index.parked.starting_at(0)).into_iter().map(Kind::Parked);
        self.standby.settings().chain(images).chain(parked).for_each(|change| copy.apply(change).unwrap());
        assert!(copy == self.standby, "the indexes differ from those built afresh");
    }
}
