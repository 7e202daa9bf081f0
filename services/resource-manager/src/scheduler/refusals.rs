//! The latest refusals of new work, so that operators see what callers were told.

use std::collections::BTreeMap;

use tidegate_rpc::Refusal;

use crate::time::MINUTE;

const SHOWN_FOR: u64 = MINUTE;
const MAX_REFUSALS: usize = 256;

/// The last message and its time, by back end and reason.
#[derive(Default)]
pub(crate) struct Refusals(BTreeMap<String, (String, u64)>);

impl Refusals {
    pub(super) fn note(&mut self, refusal: &Refusal, backend: &str, at: u64) {
        if self.0.len() >= MAX_REFUSALS {
            self.0.retain(|_, (_, refused_at)| *refused_at + SHOWN_FOR > at);
        }
        if self.0.len() < MAX_REFUSALS {
            let subject = format!("{backend} {}", refusal.reason().name());
            self.0.insert(subject, (refusal.message().to_owned(), at));
        }
    }

    /// Each one's subject and message.
    pub(crate) fn recent(&self, at: u64) -> impl Iterator<Item = (&String, &String)> {
        let recent = self.0.iter().filter(move |(_, (_, refused_at))| refused_at + SHOWN_FOR > at);
        recent.map(|(subject, (message, _))| (subject, message))
    }
}
