//! How fast one back end is given its calls: by its limits, and by how it has been answering.
//!
//! Each refusal takes one delivery off those that may run at once, and ten successes put one back. A saturated back end
//! therefore refuses about one delivery in eleven, whatever its capacity. Below one at a time, the same rule widens and
//! narrows a gap between deliveries. Calls that have been refused have their own gap, so that those which are simply too
//! large slow no others. So have retries: while nearly all of them fail, they are spaced out and cost little.

use std::ops::RangeInclusive;

use tidegate_proto::internal::calls::v1::BackendLimits;
use tidegate_proto::internal::scheduler::v1::{CallQueue, Setback};
use tidegate_proto::tasks::v1::Reply;
use tidegate_rpc::MAX_CALL_BODY_BYTES;
use tonic::Code;

use super::redelivery::Others;
use super::rotation::Rotation;
use super::spacing::{Spacing, gap_of};
use crate::state::job::Group;
use crate::time::SECOND;

/// After this many deliveries in a row that were not sent, a back end only gets probes.
const UNREACHABLE_AFTER: u32 = 3;
const UNREACHABLE_PROBE: u64 = 250;
/// How often one stalled call is delivered early, to learn whether an outage is over.
const OUTAGE_PROBE: u64 = 4 * SECOND;

/// The share of a refusal that one success undoes.
const RECOVERY: f64 = 0.1;
const NARROWEST_GAP: f64 = 2.0;
const WIDEST_GAP: f64 = 512.0;
/// For this long after an answer to a call that had not been refused, only such calls measure the back end's load.
const FRESH_FOR: u64 = 2 * SECOND;
/// A call that has been refused this often while others succeeded never measures it.
const SUSPECT_AFTER: u32 = 2;

/// Each retry that fails widens the gap between retries by this factor, and each that is served halves it.
const RETRY_SLOWDOWN: f64 = 1.1;
const RETRY_GAPS: RangeInclusive<f64> = 0.02..=5.0;
/// A back end counts as answering for this long after an answer, and for twice as long as that took.
const ANSWERING_FOR: u64 = 2 * SECOND;
const SMALLEST_REPLY: u64 = 4 << 10;

#[derive(Default)]
pub(super) struct Pace {
    pub(super) others: Others,
    pub(super) rotation: Rotation,
    /// When a call last stalled, which means that nothing had succeeded since it failed before.
    pub(super) stalled_at: u64,
    rate: Spacing,
    last_at: u64,
    not_sent: u32,
    /// The deliveries at once that a busy back end gets. `None` while it is not busy.
    window: Option<f64>,
    /// When the back end last answered a call that it had not refused before.
    fresh_at: u64,
    /// The size of the largest call that it has served.
    largest_served: Option<u64>,
    unrefused: Throttle,
    refused: Throttle,
    retried: Throttle,
    /// About the size of its largest recent reply.
    largest_reply: Option<u64>,
    /// Until then it counts as answering.
    answering_until: u64,
}

#[derive(Default)]
struct Throttle {
    gap: f64,
    spacing: Spacing,
}

impl Throttle {
    fn is_open(&self, at: u64) -> bool {
        self.spacing.is_due(self.gap, at)
    }

    fn take(&mut self, at: u64) {
        self.spacing.take(self.gap, at);
    }

    fn widen(&mut self) {
        self.gap = (self.gap * 2.0).clamp(2.0 * NARROWEST_GAP, WIDEST_GAP);
    }

    fn narrow(&mut self) {
        self.gap /= RECOVERY.exp2();
        if self.gap < NARROWEST_GAP {
            self.gap = 0.0;
        }
    }
}

impl Pace {
    /// Whether a back end that has `running` deliveries may have another now.
    pub(super) fn has_room(&self, running: u32, limits: &BackendLimits, at: u64) -> bool {
        let is_probing = self.not_sent >= UNREACHABLE_AFTER && at < self.last_at + UNREACHABLE_PROBE;
        !is_probing && running < self.concurrency(limits) && self.rate.is_due(gap_of(limits.rate), at)
    }

    /// Whether that may be a call from `queue`.
    pub(super) fn is_open(&self, queue: CallQueue, at: u64) -> bool {
        match queue {
            CallQueue::Unspecified => self.unrefused.is_open(at),
            CallQueue::Refused => self.refused.is_open(at),
            CallQueue::Retried => self.unrefused.is_open(at) && self.retried.is_open(at),
            // Ahead of their backoff: all once the back end has recovered, and before that one as a probe.
            CallQueue::Stalled => {
                let is_probe_due = at >= self.last_at.max(self.stalled_at) + OUTAGE_PROBE;
                self.is_open(CallQueue::Retried, at) && (self.others.served_at > self.stalled_at || is_probe_due)
            }
        }
    }

    pub(super) fn take(&mut self, queue: CallQueue, limits: &BackendLimits, at: u64) {
        if queue == CallQueue::Refused { &mut self.refused } else { &mut self.unrefused }.take(at);
        if matches!(queue, CallQueue::Retried | CallQueue::Stalled) {
            self.retried.take(at);
        }
        self.rate.take(gap_of(limits.rate), at);
        self.last_at = at;
    }

    /// The deliveries that may run at once.
    pub(super) fn concurrency(&self, limits: &BackendLimits) -> u32 {
        let limit = if limits.concurrency == 0 { u32::MAX } else { limits.concurrency };
        self.window.map_or(limit, |window| limit.min(window as u32))
    }

    /// What a delivery counts for in the budget of bytes. Until a reply has been seen, the largest is expected.
    pub(super) fn expected_reply(&self) -> u64 {
        self.largest_reply.map_or(u64::MAX, |largest| 2 * largest).clamp(SMALLEST_REPLY, MAX_CALL_BODY_BYTES as u64)
    }

    pub(super) fn is_answering(&self, at: u64) -> bool {
        at < self.answering_until
    }

    /// The back end answered after `run_time`, with anything.
    pub(super) fn note_answer(&mut self, reply: &Reply, run_time: u64, at: u64) {
        self.answering_until = self.answering_until.max(at + ANSWERING_FOR + 2 * run_time);
        if reply.code == Code::Ok as i32 {
            let faded = self.largest_reply.map_or(0, |largest| largest - largest / 64);
            self.largest_reply = Some(faded.max(reply.body.len() as u64));
        }
    }

    /// A delivery of `call` failed, and not because the back end was busy.
    pub(super) fn note_failed(&mut self, call: &Group) {
        if is_retry(call) {
            self.retried.gap = (self.retried.gap * RETRY_SLOWDOWN).clamp(*RETRY_GAPS.start(), *RETRY_GAPS.end());
        }
    }

    pub(super) fn note_sent(&mut self, sent: bool) {
        self.not_sent = if sent { 0 } else { self.not_sent.saturating_add(1) };
    }

    /// Gives back the turn of a delivery that its gateway held back.
    pub(super) fn refund(&mut self, limits: &BackendLimits) {
        self.rate.give_back(gap_of(limits.rate));
    }

    /// The back end did the work of `call`.
    pub(super) fn note_served(&mut self, call: &Group, limits: &BackendLimits, at: u64) {
        self.others.served_at = at;
        self.largest_served = self.largest_served.max(Some(call.call_bytes));
        if call.setbacks.last() != Setback::Busy {
            (self.others.served_unrefused_at, self.fresh_at) = (at, at);
        }
        if is_retry(call) {
            self.retried.gap = Some(self.retried.gap / 2.0).filter(|gap| RETRY_GAPS.contains(gap)).unwrap_or(0.0);
        }
        self.unrefused.narrow();
        self.refused.narrow();
        if self.unrefused.gap == 0.0 {
            let wider = self.window.map(|window| window + RECOVERY);
            self.window = wider.filter(|window| limits.concurrency == 0 || *window < limits.concurrency.into());
        }
    }

    /// The back end answered RESOURCE_EXHAUSTED to `call`, one of `running` deliveries.
    pub(super) fn note_refused(&mut self, call: &Group, limits: &BackendLimits, running: u32, at: u64) {
        let window = self.window.unwrap_or(limits.concurrency.max(running).into());
        let was_refused = call.setbacks.last() == Setback::Busy;
        let may_be_too_large = self.largest_served.is_some_and(|served| call.call_bytes > 2 * served);
        if !was_refused && may_be_too_large {
            return;
        }
        if !was_refused {
            (self.others.served_unrefused_at, self.fresh_at) = (0, at);
        }
        let says_little = call.setbacks.refusals >= SUSPECT_AFTER || at < self.fresh_at + FRESH_FOR;
        if was_refused && (says_little || window < 2.0) {
            self.refused.widen();
        } else if window < 2.0 {
            self.unrefused.widen();
        } else {
            // A limit far above what is running would otherwise take a refusal for each unused place.
            self.window = Some(window.min((2 * running).max(64).into()) - 1.0);
        }
    }
}

fn is_retry(call: &Group) -> bool {
    !matches!(call.setbacks.last(), Setback::Unspecified | Setback::Busy)
}
