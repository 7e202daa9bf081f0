//! Executors and the `run`, `job` and `executor` commands, as real processes.

// Helpers outside `#[test]` functions fail a test in the same way.
#![allow(clippy::unwrap_used)]

mod attempts;
mod batches;
mod cluster_faults;
mod descriptors;
mod each;
mod executors;
mod jobs;
mod output;
mod process_trees;
mod run;
mod schedules;
mod support;
