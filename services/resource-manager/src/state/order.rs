//! The calls that have an order key. Only the head of a key is in its back end's queues.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::scheduler::v1::Fence;

use super::TaskId;
use crate::time::SECOND;

/// A key's head comes first, and then the others as they joined it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Member {
    pub(crate) key: u64,
    pub(crate) awaits_turn: bool,
    /// In the future for a delayed call, which joins only when it is due.
    pub(crate) joins_at: u64,
    pub(crate) job: u64,
    pub(crate) index: u32,
}

impl Member {
    pub(crate) fn task(self) -> TaskId {
        (self.job, self.index)
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct OrderKeys {
    members: BTreeSet<Member>,
    /// The keys with no head, by when their first call joins them.
    headless: BTreeSet<(u64, u64)>,
    /// Until when a lost delivery may still reach its back end.
    fences: BTreeMap<u64, u64>,
}

impl OrderKeys {
    pub(crate) fn members(&self, key: u64) -> impl Iterator<Item = Member> {
        let from_key = self.members.range(Member { key, ..Member::default() }..);
        from_key.copied().take_while(move |member| member.key == key)
    }

    /// A call that is due, and the first of a key that has no head.
    pub(crate) fn next_head(&self, at: u64) -> Option<Member> {
        let (_, key) = self.headless.first().filter(|(joins_at, _)| *joins_at <= at)?;
        self.members(*key).next()
    }

    pub(crate) fn fenced_until(&self, key: u64) -> u64 {
        self.fences.get(&key).copied().unwrap_or(0)
    }

    pub(super) fn fences(&self) -> impl Iterator<Item = Fence> {
        self.fences.iter().map(|(key, at)| Fence { order_key: *key, at: *at })
    }

    pub(super) fn add_fence(&mut self, fence: Fence, now: u64) {
        if stands(fence.at, now) {
            self.fences.insert(fence.order_key, fence.at.max(self.fenced_until(fence.order_key)));
        }
    }

    pub(super) fn drop_old_fences(&mut self, now: u64) {
        self.fences.retain(|_, at| stands(*at, now));
    }

    pub(super) fn set(&mut self, member: Member, is_there: bool) {
        if member.key == 0 {
            return;
        }
        let waiting_first = |keys: &Self| keys.members(member.key).next().filter(|first| first.awaits_turn);
        if let Some(first) = waiting_first(self) {
            self.headless.remove(&(first.joins_at, first.key));
        }
        super::set(&mut self.members, member, is_there);
        self.headless.extend(waiting_first(self).map(|first| (first.joins_at, first.key)));
    }
}

/// By whole seconds, which is how often old ones are dropped.
fn stands(fence: u64, now: u64) -> bool {
    fence / SECOND >= now / SECOND
}
