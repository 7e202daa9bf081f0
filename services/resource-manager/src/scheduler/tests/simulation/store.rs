//! The simulation's archive, whose writes and reads each take several steps, with anything in between.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::archive::v1::Removal;
use tidegate_proto::internal::scheduler::v1::JobImage;

use super::Simulation;
use crate::archive::stored::{Stored, by_submission};
use crate::scheduler::Located;
use crate::scheduler::paging::Departures;
use crate::state::State;
use crate::submission::Submission;

#[derive(Default)]
pub(super) struct Store {
    write: Write,
    /// Submissions and loads that have read the archive, and have yet to reach the scheduler.
    lookups: Vec<(Submission, Vec<Stored>)>,
    load: Option<(Vec<u64>, Vec<Stored<JobImage>>)>,
    /// The job that each key was last acknowledged with.
    pub(super) keys: BTreeMap<String, String>,
    /// The end of each ended job's retention.
    expiries: BTreeMap<String, u64>,
    deleting: Vec<String>,
    pub(super) deleted: BTreeSet<String>,
    pub(super) seen: BTreeSet<&'static str>,
}

#[derive(Default)]
enum Write {
    #[default]
    None,
    /// It waits for a commit.
    Chosen(Departures),
    Committed(Departures),
    /// It waits for the reads that are under way.
    Written(Vec<Removal>),
}

/// A submission that has yet to be committed.
pub(super) struct Accepted {
    pub(super) job_id: String,
    pub(super) key: Option<String>,
    pub(super) at_most_once: Vec<u32>,
}

impl Store {
    pub(super) fn is_looking_up(&self) -> bool {
        !self.lookups.is_empty()
    }

    pub(super) fn commit(&mut self, state: &State) {
        self.write = match std::mem::take(&mut self.write) {
            Write::Chosen(departures) => Write::Committed(departures),
            other => other,
        };
        self.deleted.extend(self.deleting.drain(..));
        for job in state.jobs.values() {
            match job.expires_at() {
                Some(at) => self.expiries.insert(job.header.job_id.clone(), at),
                None => self.expiries.remove(&job.header.job_id),
            };
        }
        self.seen.extend((state.index.parked.len() > 0).then_some("a parked call"));
        let mut parked = state.index.parked.starting_at(0);
        self.seen.extend(parked.any(|(_, it)| it.order_key != 0 && !it.awaits_turn).then_some("a parked head"));
    }

    pub(super) fn crash(&mut self) {
        self.seen.extend(matches!(self.write, Write::Written(_)).then_some("a crash after a write"));
        (self.write, self.lookups, self.load, self.deleting) = Default::default();
    }

    fn may_be_gone(&self, job_id: &String, now: u64) -> bool {
        self.deleted.contains(job_id)
            || self.deleting.contains(job_id)
            || self.expiries.get(job_id).is_some_and(|at| *at <= now)
    }
}

impl Simulation {
    pub(super) fn store_step(&mut self) {
        self.store.write = match std::mem::take(&mut self.store.write) {
            Write::None => Write::Chosen(self.rig.scheduler.departures()),
            Write::Committed(Departures { jobs, removals, .. }) => {
                self.rig.archive.store(jobs, &removals);
                Write::Written(removals)
            }
            Write::Written(removals) if !self.store.is_looking_up() && self.store.load.is_none() => {
                self.rig.report_usage();
                self.rig.scheduler.departed(&removals);
                Write::None
            }
            waiting => waiting,
        };
    }

    pub(super) fn load_step(&mut self) {
        if let Some((wanted, stored)) = self.store.load.take() {
            let arrived = self.rig.scheduler.unpark(wanted, stored);
            self.store.seen.extend((!arrived.is_empty()).then_some("a call that came back"));
        } else if let wanted @ [_, ..] = &self.rig.scheduler.arrivals()[..] {
            self.store.load = Some((wanted.to_vec(), self.rig.archive.load(wanted.iter().copied())));
        }
    }

    pub(super) fn begin_lookup(&mut self, submission: Submission) {
        let stored = self.rig.stored(&by_submission(&submission));
        self.store.lookups.push((submission, stored));
        if self.random.bool() {
            self.finish_lookup();
        }
    }

    pub(super) fn finish_lookup(&mut self) {
        let Some((submission, stored)) = self.store.lookups.pop() else { return };
        let key = Some(submission.header.key.clone()).filter(|key| !key.is_empty());
        let located = self.rig.scheduler.submit(submission, &stored).unwrap();
        let (job, now) = (self.rig.scheduler.job(&located), self.rig.scheduler.now.at);
        let job_id = job.header.job_id.clone();
        if let Some(earlier) =
            key.as_ref().and_then(|key| self.store.keys.get(key)).filter(|earlier| **earlier != job_id)
        {
            assert!(self.store.may_be_gone(earlier, now), "key {key:?} of job {earlier} ran again as {job_id}");
            self.store.seen.insert("a key that was free again");
        }
        assert!(!self.store.deleted.contains(&job_id), "the deleted job {job_id} was joined");
        self.store.seen.extend(matches!(located, Located::InArchive(_)).then_some("a key in the archive"));
        let at_most_once = job.indices().filter(|index| job.group(*index).spec.at_most_once).collect();
        self.submitted.push(Accepted { job_id, key, at_most_once });
    }

    pub(super) fn delete(&mut self, job_id: String) {
        if self.rig.delete(&job_id).is_ok() {
            self.store.deleting.push(job_id);
            self.store.seen.insert("a deletion");
        }
    }

    pub(super) fn check_nothing_is_forgotten_early(&mut self) {
        for job_id in &self.acknowledged {
            let tasks = self.rig.look(job_id, |_, job| {
                let results = job.indices().map(|index| (job.task(index).state, job.task(index).history().attempts));
                job.has_ended().then(|| results.collect::<Vec<_>>())
            });
            let Ok(tasks) = tasks else {
                assert!(self.store.may_be_gone(job_id, self.rig.scheduler.now.at), "job {job_id} was forgotten early");
                self.store.seen.extend((!self.store.deleted.contains(job_id)).then_some("an expiry"));
                continue;
            };
            assert!(!self.store.deleted.contains(job_id), "job {job_id} outlived its deletion");
            for (index, (state, attempts)) in (0..).zip(tasks.into_iter().flatten()) {
                let recorded = &self.ended[&(job_id.clone(), index)];
                assert_eq!((state, &attempts), (recorded.0, &recorded.1), "job {job_id} changed in the archive");
            }
        }
    }
}
