//! The simulation's sagas, with a back end that knows which calls took effect, whatever became of its answers.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::assignments::v1::Assignment;
use tidegate_proto::internal::assignments::v1::assignment::Work;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, JobState, TaskSpec, TaskState, UndoState, When};
use tonic::Code;

use super::Simulation;
use crate::scheduler::tests::specs::{answer, job, named, on, step, undoable};
use crate::state::State;
use crate::state::graph::Role;
use crate::state::job::Job;

/// A job, a task and its restarts, of which a call's idempotency key is made.
type Key = (String, u32, u32);

#[derive(Default)]
pub(super) struct Sagas {
    /// With the last standing that was committed.
    jobs: BTreeMap<String, UndoState>,
    effects: BTreeSet<Key>,
    pub(super) seen: BTreeSet<&'static str>,
}

fn key_of(assignment: &Assignment) -> Option<Key> {
    let Some(Work::Delivery(delivery)) = &assignment.work else { return None };
    Some((assignment.job_id.clone(), assignment.index, delivery.restarts))
}

impl Sagas {
    pub(super) fn has(&self, assignment: &Assignment) -> bool {
        self.jobs.contains_key(&assignment.job_id) && key_of(assignment).is_some()
    }

    pub(super) fn check(&mut self, state: &State) {
        for job in state.jobs.values().filter(|job| job.saga.is_some()) {
            self.jobs.insert(job.header.job_id.clone(), job.undo_state());
            job.indices().filter(|index| job.task(*index).assigned).for_each(|index| self.check_turn(job, index));
            let is_asked_again = job.tasks.iter().any(|task| task.in_doubt && task.assigned);
            self.seen.extend((job.header.halted && is_asked_again).then_some("a step in doubt after a halt"));
            if job.has_ended() {
                self.check_effects(job);
            }
        }
    }

    fn check_turn(&mut self, job: &Job, index: u32) {
        let (group, has_role) = (job.group(index), |index: &u32, role| job.group(*index).node.role == role);
        let have_ended = |role| job.indices().filter(|it| has_role(it, role)).all(|it| job.task(it).has_ended());
        match (group.node.role, group.node.partner) {
            (Role::Undo, Some(step)) => {
                assert!(have_ended(Role::Step), "an undo began before the steps had ended");
                for dependent in job.downstream(vec![step]).into_iter().map(|it| job.groups[it].tasks.start) {
                    assert!(self.balance(job, dependent).is_none_or(|it| it == 0), "an undo overtook a dependent's");
                }
            }
            (Role::Handler, _) => {
                assert!(have_ended(Role::Step) && have_ended(Role::Undo), "a handler began before the undoing ended");
                self.seen.insert("a handler");
            }
            _ => {}
        }
    }

    /// How often a call with an undo has taken effect, less how often that undo has.
    fn balance(&self, job: &Job, index: u32) -> Option<isize> {
        let id = &job.header.job_id;
        let count = |index| self.effects.range((id.clone(), index, 0)..(id.clone(), index + 1, 0)).count() as isize;
        let is_step = job.group(index).node.role == Role::Step && job.group(index).call().is_some();
        job.partner_of(index).filter(|_| is_step).map(|undo| count(index) - count(undo))
    }

    fn check_effects(&mut self, job: &Job) {
        let (case, wanted) = match job.undo_state() {
            UndoState::NeedsAttention if job.tasks.iter().any(|task| task.in_doubt) => ("an unknown outcome", 0..=1),
            UndoState::NeedsAttention => ("a failed undo", 0..=1),
            UndoState::Undone => ("a saga that was undone", 0..=0),
            _ => ("a saga that was done", 1..=1),
        };
        for balance in job.indices().filter_map(|index| self.balance(job, index)) {
            assert!(
                wanted.contains(&balance),
                "job {} is {case}, and a step stands {balance} times",
                job.header.job_id
            );
        }
        let is_clean = job.tasks.iter().all(|task| matches!(task.state, TaskState::Succeeded | TaskState::Skipped));
        assert!(job.state() != JobState::Succeeded || is_clean);
        self.seen.insert(case);
        self.seen.extend(job.groups.iter().any(|group| group.restarts > 0).then_some("a saga that began anew"));
    }
}

impl Simulation {
    pub(super) fn submit_saga(&mut self) {
        let (random, names) = (&mut self.random, ["0", "1", "2", "3"]);
        let count = random.usize(1..=names.len());
        let spec = |position: usize| {
            let needs: Vec<_> = names[..position].iter().copied().filter(|_| random.bool()).collect();
            let spec = if random.u8(..5) == 0 { named(names[position], &needs) } else { step(names[position], &needs) };
            let spec = TaskSpec { attempts: if random.u8(..4) == 0 { random.u32(1..3) } else { 0 }, ..spec };
            if position == 0 || random.u8(..4) > 0 { undoable(spec) } else { spec }
        };
        let mut tasks: Vec<_> = (0..count).map(spec).collect();
        let when = self.random.choice([None, None, Some(When::Failure), Some(When::Always)]).unwrap();
        tasks.extend(when.map(|when| on(when, named("handler", &[names[self.random.usize(..count)]]))));
        let submission = self.rig.submission(job(tasks)).unwrap();
        self.begin_lookup(submission);
    }

    /// A delivery takes effect, though its executor may not live to tell of it.
    pub(super) fn take_effect(&mut self, id: &str) {
        let running = self.random.choice(&self.rig.executors[id].running).filter(|it| self.sagas.has(it));
        // One that the manager has given up on could be anywhere, and only the back end's own record stops it.
        let is_open = |it: &&Assignment| {
            self.rig.scheduler.state.open.values().any(|open| open.assignment_id == it.assignment_id)
        };
        self.sagas.effects.extend(running.filter(is_open).and_then(key_of));
    }

    pub(super) fn answer_step(&mut self, id: &str, position: usize) {
        let assignment = &self.rig.executors[id].running[position];
        let is_open = self.rig.scheduler.state.open.values().any(|it| it.assignment_id == assignment.assignment_id);
        let key = key_of(assignment).unwrap();
        let has_effect = self.sagas.effects.contains(&key);
        let (end, takes_effect) = match self.random.u8(..16) {
            0 => (Some(End::Interruption(Interruption::TimedOut.into())), self.random.bool()),
            1 => (Some(End::Interruption(Interruption::Lost.into())), self.random.bool()),
            2 => (Some(answer(Code::Unavailable)), self.random.bool()),
            3 if !has_effect => (Some(answer(Code::ResourceExhausted)), false),
            4 if !has_effect => (None, false),
            5..8 if !has_effect => (Some(answer(Code::FailedPrecondition)), false),
            _ => (Some(answer(Code::Ok)), true),
        };
        self.sagas.effects.extend((takes_effect && is_open).then_some(key));
        self.rig.executor(id).finish(position, end, self.random.u64(..150));
    }

    /// Retries the sagas that need attention, and says whether there were any.
    pub(super) fn attend_to_sagas(&mut self) -> bool {
        self.sagas.jobs.retain(|id, _| !self.store.deleted.contains(id));
        let stuck = self.sagas.jobs.iter().filter(|(_, state)| **state == UndoState::NeedsAttention);
        let stuck: Vec<_> = stuck.map(|(id, _)| id.clone()).collect();
        stuck.iter().for_each(|id| self.retry(id.clone(), None));
        !stuck.is_empty()
    }
}
