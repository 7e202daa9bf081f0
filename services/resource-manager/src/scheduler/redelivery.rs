//! Whether a call is delivered again after a delivery has failed, and how soon.

use tidegate_proto::internal::calls::v1::DeliveryFacts;
use tidegate_proto::internal::scheduler::v1::{Setback, Setbacks};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Outcome};
use tidegate_rpc::Backoff;
use tonic::Code;

use super::backoff::{self, doubling};
use crate::time::{MINUTE, SECOND};

/// How often a call may be refused while others succeed. After that, the fault is taken to be its size.
const MAX_REFUSALS: u32 = 20;
const MAX_ERRORS: u32 = 20;
/// How long a deploy may leave a back end without a method.
const DEPLOY: u64 = 10 * MINUTE;
/// A pushback of 0 must not make a busy loop.
const SHORTEST_PUSHBACK: u64 = 50;

/// Short, since a busy back end is spared by its throttle, and a refusal costs it little.
const BUSY: Backoff = doubling(100, 2 * SECOND);
const ORDINARY: Backoff = doubling(250, 30 * SECOND);
/// For a call that may be what breaks its back end, and for any call during an outage, which a success cuts short.
const LONG: Backoff = doubling(250, 15 * MINUTE);
/// A pause up to this long is waited out, even if the back end recovers.
const SHORT_PAUSE: u64 = 2 * SECOND;

/// How the back end's other calls have fared. 0 means never.
#[derive(Clone, Copy, Default)]
pub(super) struct Others {
    /// When it last did the work of a call, with whatever result.
    pub(super) served_at: u64,
    /// The same for calls that it has never refused. Refusing one of those resets it: the back end is busy for all.
    pub(super) served_unrefused_at: u64,
}

/// What an outcome says about its call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// The back end did the work, and its answer is the call's result.
    Served,
    Failed(Setback),
    /// The call ends, and that says nothing about its back end.
    Stopped,
}

pub(super) fn read(outcome: &Outcome, facts: &DeliveryFacts) -> Reading {
    let code = match &outcome.end {
        Some(End::Reply(reply)) => Code::from(reply.code),
        Some(End::Interruption(cause)) if *cause == Interruption::Cancelled as i32 => return Reading::Stopped,
        Some(End::Interruption(cause)) if *cause == Interruption::TimedOut as i32 => {
            return Reading::Failed(Setback::TimedOut);
        }
        _ => return Reading::Failed(Setback::Lost),
    };
    Reading::Failed(match code {
        Code::Ok => return Reading::Served,
        _ if facts.is_final || facts.pushback_millis.is_some_and(i32::is_negative) => return Reading::Stopped,
        Code::ResourceExhausted => Setback::Busy,
        Code::Unavailable => Setback::Unavailable,
        _ if facts.code_is_retried => Setback::Unavailable,
        Code::Unimplemented if facts.described => Setback::Unimplemented,
        Code::Internal | Code::Unknown | Code::Aborted | Code::Cancelled | Code::DeadlineExceeded
            if facts.idempotent =>
        {
            Setback::Error
        }
        _ => return Reading::Served,
    })
}

/// Adds a setback at the time `at` to a call's record. Gives the pause before its next delivery, if it is to have one.
pub(super) fn pause_after(
    setback: Setback,
    facts: &DeliveryFacts,
    record: &mut Setbacks,
    others: Others,
    at: u64,
    random: &mut fastrand::Rng,
) -> Option<u64> {
    let previous_at = std::mem::replace(&mut record.last_at, at);
    if record.last() != setback {
        (record.streak, record.streak_at) = (0, at);
        record.set_last(setback);
    }
    record.streak = record.streak.saturating_add(1);
    (record.stalled, record.held) = (false, false);

    let is_excused = facts.code_is_retried || facts.pushback_millis.is_some();
    if setback == Setback::Busy && !is_excused && others.served_unrefused_at > previous_at {
        record.refusals += 1;
    }
    if setback == Setback::Error {
        record.errors += 1;
    }
    let deploy_is_over = setback == Setback::Unimplemented && at >= record.streak_at + DEPLOY;
    if record.refusals >= MAX_REFUSALS || record.errors >= MAX_ERRORS || deploy_is_over {
        return None;
    }
    if let Some(pushback) = facts.pushback_millis {
        return Some(u64::from(pushback.unsigned_abs()).max(SHORTEST_PUSHBACK));
    }

    let is_outage = others.served_at <= previous_at;
    let (backoff, ends_with_outage) = match setback {
        Setback::Busy => (BUSY, false),
        Setback::Unavailable if is_outage => (LONG, true),
        Setback::TimedOut => (LONG, is_outage),
        Setback::Lost => (LONG, false),
        Setback::Unimplemented => (ORDINARY, is_outage),
        Setback::Unavailable | Setback::Error | Setback::Unspecified => (ORDINARY, false),
    };
    let pause = backoff::pause(backoff, record.streak, random);
    record.stalled = ends_with_outage && pause > SHORT_PAUSE;
    Some(pause)
}
