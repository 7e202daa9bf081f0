//! What a look into the archive found.

use std::sync::Arc;

use tidegate_proto::internal::archive::v1::query::By;
use tidegate_proto::internal::archive::v1::{Envelope, Query};
use tidegate_proto::internal::scheduler::v1::JobImage;
use tidegate_proto::tasks::v1::JobKind;
use tidegate_rpc::{Reason, Refusal};

use super::codec;
use crate::state::job::Job;
use crate::state::key::Key;
use crate::submission::Submission;

/// A job as the archive has it. It counts only if the state has nothing newer.
pub(crate) struct Stored<J = Arc<Job>> {
    pub(crate) number: u64,
    pub(crate) job: Result<J, Unreadable>,
}

pub(crate) struct Unreadable {
    pub(crate) cause: String,
    /// No copy of it is left anywhere.
    pub(crate) is_lost: bool,
}

impl Stored<JobImage> {
    /// From its envelope and the payloads of all its parts, or else the first damage in those.
    pub(crate) fn decode(envelope: &Envelope, payload: Result<Vec<u8>, Unreadable>) -> Self {
        let undecodable = |fault: codec::Undecodable| Unreadable { cause: fault.to_string(), is_lost: false };
        let job = payload.and_then(|payload| codec::decode(envelope, &payload).map_err(undecodable));
        Self { number: envelope.number, job }
    }

    pub(crate) fn into_job(self) -> Stored {
        let undecodable = |error: prost::DecodeError| Unreadable { cause: error.to_string(), is_lost: false };
        let job = self.job.and_then(|image| Job::from_image(image).map(Arc::new).map_err(undecodable));
        Stored { number: self.number, job }
    }
}

impl Unreadable {
    pub(crate) fn lost() -> Self {
        Self { cause: "its record was damaged on the journal's disk".into(), is_lost: true }
    }

    pub(crate) fn refusal(&self) -> Refusal {
        let again = if self.is_lost { "" } else { "try again later, as another node may mend it; if none does, " };
        let message = format!(
            "this job or call was accepted and may have run, but it cannot be read: {}; {again}its key stays taken \
             until its retention ends, so ask its back end before you send it again under a new key",
            self.cause
        );
        Reason::JobDamaged.refusal(message)
    }
}

pub(crate) fn by_id(job_id: &str) -> Vec<Query> {
    vec![query(By::Id(codec::id_bytes(job_id)))]
}

/// `None` unless `text` is the start of an id, and long enough to stand for it.
pub(crate) fn by_id_prefix(text: &str) -> Option<Vec<Query>> {
    let start = hex::decode(text.get(..text.len() & !1)?).ok().filter(|_| (8..32).contains(&text.len()))?;
    Some(vec![query(By::Id(start.into()))])
}

pub(crate) fn by_number(number: u64, part: u32) -> Query {
    Query { by: Some(By::Number(number)), part }
}

/// Finds every job whose key may match `key`.
pub(crate) fn by_key(key: &Key, kind: JobKind) -> Vec<Query> {
    let (exact, any_scope) = (key.in_archive(), key.in_any_scope());
    if kind == JobKind::DurableCall && !key.has_scope() {
        vec![query(By::KeyPrefix(any_scope))]
    } else if exact == any_scope {
        vec![query(By::Key(exact))]
    } else {
        vec![query(By::Key(exact)), query(By::Key(any_scope))]
    }
}

/// Finds any job that `submission` may repeat. One with the same id has the same key too.
pub(crate) fn by_submission(submission: &Submission) -> Vec<Query> {
    match &submission.key {
        Some(key) => by_key(key, submission.header.kind()),
        None => by_id(&submission.header.job_id),
    }
}

fn query(by: By) -> Query {
    Query { by: Some(by), part: 0 }
}
