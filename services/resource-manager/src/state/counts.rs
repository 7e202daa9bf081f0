//! How many tasks are in each state.

use tidegate_proto::tasks::v1::TaskState;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counts([u32; TaskState::Skipped as usize + 1]);

impl Counts {
    pub(crate) fn of(&self, state: TaskState) -> u32 {
        self.0[state as usize]
    }

    pub(crate) fn total(&self) -> u32 {
        self.0.iter().copied().fold(0, u32::saturating_add)
    }

    /// By the number of each state, without the zeros at the end.
    pub(crate) fn to_vec(self) -> Vec<u32> {
        self.0[..self.0.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1)].to_vec()
    }

    /// Adds counts that are by the number of each state.
    pub(crate) fn plus(mut self, counts: impl IntoIterator<Item = u64>) -> Self {
        for (own, more) in self.0.iter_mut().zip(counts) {
            *own = u32::try_from(more).map_or(u32::MAX, |more| own.saturating_add(more));
        }
        self
    }

    pub(super) fn add(&mut self, state: TaskState) {
        self.0[state as usize] += 1;
    }

    pub(super) fn remove(&mut self, state: TaskState) {
        self.0[state as usize] -= 1;
    }
}
