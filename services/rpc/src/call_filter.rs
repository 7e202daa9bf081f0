//! What a filter of durable calls means. The journal applies it to its index, and the resource manager to whole calls.

use sha2::{Digest, Sha256};
use tidegate_proto::internal::archive::v1::{CallConditions, CallSummary, Summary};
use tidegate_proto::tasks::v1::{JobState, TaskState};
use wildmatch::WildMatch;

/// A summary with this many calls may leave some out.
pub const MAX_CALL_SUMMARIES: usize = 64;

/// Stands for some texts where they would take too much room. It is stored, so never change it. It is never 0.
pub fn hash(parts: &[&str]) -> u64 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().first_chunk().map_or(1, |bytes| u64::from_be_bytes(*bytes).max(1))
}

/// The same for one text, or 0 if it is empty.
pub fn hash_if_any(text: &str) -> u64 {
    if text.is_empty() { 0 } else { hash(&[text]) }
}

/// A glob for a method's name or, if it has a slash, for its whole path. An empty one fits all.
#[derive(Clone, Debug, PartialEq)]
pub struct MethodGlob {
    pattern: WildMatch,
    has_service: bool,
}

impl MethodGlob {
    /// The slash at the start of a path may be left out.
    pub fn new(glob: &str) -> Self {
        let glob = if glob.is_empty() { "*" } else { glob.trim_start_matches('/') };
        Self { pattern: WildMatch::new(glob), has_service: glob.contains('/') }
    }

    /// `path` is such as `/shop.v1.Orders/Create`.
    pub fn matches(&self, path: &str) -> bool {
        let (path, name) = (path.trim_start_matches('/'), path.rsplit('/').next().unwrap_or_default());
        self.pattern.matches(path) || (!self.has_service && self.pattern.matches(name))
    }
}

/// [`CallConditions`], ready to be applied.
pub struct Matcher {
    conditions: CallConditions,
    method: MethodGlob,
    group: u64,
}

impl Matcher {
    /// It leaves `key_prefix` to its user.
    pub fn new(conditions: CallConditions) -> Self {
        Self { method: MethodGlob::new(&conditions.method), group: hash_if_any(&conditions.group), conditions }
    }

    /// What it was made from.
    pub fn conditions(&self) -> &CallConditions {
        &self.conditions
    }

    /// Whether a job may have a call that is wanted.
    pub fn may_admit(&self, job: &Summary) -> bool {
        let admits = |call: &CallSummary| self.admits_call(&job.caller, call, state_of(job, call));
        self.admits_job(&job.caller, job.submit_time)
            && (job.calls.len() >= MAX_CALL_SUMMARIES || job.calls.iter().any(admits))
    }

    /// The conditions on what all calls of a job share.
    pub fn admits_job(&self, caller: &str, submit_time: i64) -> bool {
        let wanted = &self.conditions;
        (wanted.caller.is_empty() || wanted.caller == caller)
            && wanted.since.is_none_or(|since| submit_time >= since)
            && wanted.until.is_none_or(|until| submit_time < until)
    }

    /// The other conditions.
    pub fn admits_call(&self, caller: &str, call: &CallSummary, state: TaskState) -> bool {
        let wanted = &self.conditions;
        self.admits_state(state)
            && (wanted.codes.is_empty() || call.code.is_some_and(|code| wanted.codes.contains(&code)))
            && (wanted.order_key == 0 || wanted.order_key == call.order_key)
            && (self.group == 0 || self.group == call.group || (call.group == 0 && wanted.group == caller))
            && (wanted.backend.is_empty() || wanted.backend == call.backend)
            && (wanted.method.is_empty() || self.method.matches(&call.method))
    }

    /// FAILED stands for every end but success and a cancel.
    pub fn admits_state(&self, state: TaskState) -> bool {
        use TaskState::*;
        let has_failed = matches!(state, TimedOut | Lost | DependencyFailed | Expired);
        self.conditions.states.is_empty()
            || self.conditions.states().any(|wanted| wanted == state || (wanted == Failed && has_failed))
    }

    /// Whether it admits any call that has succeeded, as most that are kept have.
    pub fn admits_success(&self) -> bool {
        let codes = &self.conditions.codes;
        self.admits_state(TaskState::Succeeded) && (codes.is_empty() || codes.contains(&0))
    }
}

/// The state of a call in the index. One that was lost to damage while it was pending has failed.
pub fn state_of(job: &Summary, call: &CallSummary) -> TaskState {
    let is_pending = matches!(call.state(), TaskState::Waiting | TaskState::Running);
    if is_pending && job.state() == JobState::Failed { TaskState::Lost } else { call.state() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_is_for_a_name_or_a_path() {
        let fits = |glob| MethodGlob::new(glob).matches("/shop.v1.Payments/Charge");
        for glob in ["", "Charge", "Ch*", "/shop.v1.Payments/Charge", "shop.v1.Payments/*", "*Payments*", "*/Charge"] {
            assert!(fits(glob), "{glob}");
        }
        for glob in ["charge", "Charge2", "Payments/Charge", "shop.v1.Payments", "/"] {
            assert!(!fits(glob), "{glob}");
        }
    }

    #[test]
    fn the_stored_hash_stays_and_tells_parts_apart() {
        assert_eq!(hash_if_any("c-7"), 0x0cc7_dcf2_2713_dc3e);
        assert_ne!(hash(&["ab", "c"]), hash(&["a", "bc"]));
    }
}
