//! What a set of records adds up to.

use tidegate_proto::internal::archive::v1::{Posting, Totals};
use tidegate_proto::tasks::v1::{JobKind, JobState, UndoState};

/// About what a record's entries in the index take.
const INDEX_BYTES: u64 = 90;

/// Counts a record in with `u64::saturating_add`, or out with `u64::saturating_sub`.
pub(super) fn count(totals: &mut Totals, record: &Posting, part: u32, operation: fn(u64, u64) -> u64) {
    let change = |total: &mut u64, by: u64| *total = operation(*total, by);
    let Some(summary) = &record.summary else { return };
    let call = summary.calls.first().filter(|_| summary.kind() == JobKind::DurableCall);
    let bytes = match call.map(|call| totals.call_bytes.entry(call.backend.clone()).or_default()) {
        Some(bytes) if summary.caller.is_empty() => &mut bytes.anonymous,
        Some(bytes) => &mut bytes.verified,
        None => &mut totals.job_bytes,
    };
    change(bytes, u64::from(record.length) + INDEX_BYTES);
    if let Some(call) = call.filter(|call| call.route != 0) {
        change(totals.route_bytes.entry(call.route).or_default(), u64::from(record.length) + INDEX_BYTES);
    }
    if let Some(call) = call.filter(|_| part == 0 && summary.state() == JobState::Failed) {
        change(totals.failed_calls.entry(call.backend.clone()).or_default(), 1);
    }
    if part == 0 && summary.undo_state() == UndoState::NeedsAttention {
        change(&mut totals.jobs_needing_attention, 1);
    }
    if record.lost {
        change(&mut totals.lost_records, 1);
    } else if part == 0 && summary.expires_at != 0 {
        change(if call.is_some() { &mut totals.calls } else { &mut totals.jobs }, 1);
        totals.tasks.resize(totals.tasks.len().max(summary.tasks.len()), 0);
        for (total, count) in totals.tasks.iter_mut().zip(&summary.tasks) {
            change(total, (*count).into());
        }
    }
}

pub(super) fn sum<'a>(parts: impl Iterator<Item = &'a Totals>) -> Totals {
    let mut sum = Totals::default();
    for part in parts {
        sum.jobs += part.jobs;
        sum.calls += part.calls;
        sum.job_bytes += part.job_bytes;
        sum.jobs_needing_attention += part.jobs_needing_attention;
        sum.lost_records += part.lost_records;
        sum.tasks.resize(sum.tasks.len().max(part.tasks.len()), 0);
        sum.tasks.iter_mut().zip(&part.tasks).for_each(|(sum, count)| *sum += count);
        for (route, bytes) in part.route_bytes.iter().filter(|(_, bytes)| **bytes > 0) {
            *sum.route_bytes.entry(*route).or_default() += bytes;
        }
        for (backend, count) in part.failed_calls.iter().filter(|(_, count)| **count > 0) {
            *sum.failed_calls.entry(backend.clone()).or_default() += count;
        }
        for (backend, bytes) in part.call_bytes.iter().filter(|(_, bytes)| bytes.anonymous + bytes.verified > 0) {
            let total = sum.call_bytes.entry(backend.clone()).or_default();
            total.anonymous += bytes.anonymous;
            total.verified += bytes.verified;
        }
    }
    sum
}
