//! Traffic classes.

/// Each class has its own connections and its own bounded queue, so a flood of one never delays another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Class {
    /// What keeps the cluster going: votes, heartbeats, the manager's journal appends and executors' sessions.
    Control,
    /// Short calls.
    #[default]
    Ordinary,
    /// Large transfers and calls that wait for long.
    Bulk,
}
