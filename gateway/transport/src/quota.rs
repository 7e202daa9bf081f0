//! Counts something that the whole process shares, against a limit that a reload may change.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
pub struct Quota {
    used: AtomicUsize,
    limit: AtomicUsize,
}

impl Quota {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit: AtomicUsize::new(limit) })
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, SeqCst);
    }

    /// Takes `amount`, unless that would pass the limit.
    pub fn take(self: &Arc<Self>, amount: usize) -> Option<Share> {
        self.add(amount).then(|| Share { quota: self.clone(), amount })
    }

    /// Takes `amount` even past the limit, for what exists already. Others are then refused until it is given back.
    pub fn overdraw(self: &Arc<Self>, amount: usize) -> Share {
        self.used.fetch_add(amount, SeqCst);
        Share { quota: self.clone(), amount }
    }

    fn add(&self, amount: usize) -> bool {
        let limit = self.limit();
        self.used.fetch_update(SeqCst, SeqCst, |used| used.checked_add(amount).filter(|sum| *sum <= limit)).is_ok()
    }
}

/// A part of a [`Quota`], given back when dropped.
pub struct Share {
    quota: Arc<Quota>,
    amount: usize,
}

impl Share {
    /// Makes `share` hold `amount` of `quota`. Past the limit it changes nothing, and returns false.
    pub fn resize(share: &mut Option<Self>, quota: &Arc<Quota>, amount: usize) -> bool {
        match share {
            None if amount == 0 => return true,
            None => *share = quota.take(amount),
            Some(share) if amount <= share.amount => share.shrink_to(amount),
            Some(share) if quota.add(amount - share.amount) => share.amount = amount,
            Some(_) => return false,
        }
        share.is_some()
    }

    pub fn shrink_to(&mut self, amount: usize) {
        if amount < self.amount {
            self.quota.used.fetch_sub(self.amount - amount, SeqCst);
            self.amount = amount;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_never_pass_the_limit_and_are_given_back() {
        let quota = Quota::new(10);
        let (first, mut second) = (quota.take(6), None);
        assert!(Share::resize(&mut second, &quota, 4));
        assert!(!Share::resize(&mut second, &quota, 5));
        assert_eq!(quota.used(), 10);
        drop(first);
        assert!(Share::resize(&mut second, &quota, 9) && Share::resize(&mut second, &quota, 2));
        assert_eq!(quota.used(), 2);
        drop(second);
        assert_eq!(quota.used(), 0);
    }
}
