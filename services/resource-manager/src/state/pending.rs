//! How many calls a back end has pending, and how large they are, for its quotas.

use std::collections::BTreeMap;
use std::ops::{Add, AddAssign, SubAssign};

use crate::time::SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Amount {
    pub(crate) calls: u64,
    pub(crate) bytes: u64,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Pending {
    pub(crate) all: Amount,
    pub(crate) anonymous: Amount,
    /// Those whose delay is not over.
    pub(crate) delayed: Amount,
    /// The same, by the second in which it ends.
    delayed_until: BTreeMap<u64, Amount>,
}

/// What the quotas know of one call.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub(super) bytes: u64,
    pub(super) anonymous: bool,
    pub(super) due_at: u64,
}

/// How many calls have a time in each second.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Seconds(BTreeMap<u64, u32>);

impl Seconds {
    /// The start of the first second that has any.
    pub(crate) fn first(&self) -> Option<u64> {
        self.0.first_key_value().map(|(second, _)| second * SECOND)
    }

    pub(super) fn set(&mut self, at: u64, is_there: bool) {
        super::tally(&mut self.0, at / SECOND, is_there);
    }
}

impl Pending {
    pub(super) fn advance(&mut self, at: u64) {
        while let Some(second) = self.delayed_until.first_entry().filter(|second| *second.key() <= at / SECOND) {
            self.delayed -= second.remove();
        }
    }

    /// `at` is the time of the last [`Self::advance`].
    pub(super) fn set(&mut self, Charge { bytes, anonymous, due_at }: Charge, at: u64, is_there: bool) {
        let change = if is_there { Amount::add_assign } else { Amount::sub_assign };
        let (one, second) = (Amount { calls: 1, bytes }, due_at / SECOND);
        change(&mut self.all, one);
        if anonymous {
            change(&mut self.anonymous, one);
        }
        if second > at / SECOND {
            change(&mut self.delayed, one);
            let of_second = self.delayed_until.entry(second).or_default();
            change(of_second, one);
            if of_second.calls == 0 {
                self.delayed_until.remove(&second);
            }
        }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, bytes: self.bytes + other.bytes }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        *self = Self { calls: self.calls - other.calls, bytes: self.bytes - other.bytes };
    }
}
