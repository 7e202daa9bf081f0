//! Typed clients for Tidegate's services that follow the leader.

pub mod journal;
