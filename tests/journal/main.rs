//! The journal, as real processes.

// Helpers outside `#[test]` functions fail a test in the same way.
#![allow(clippy::unwrap_used)]

mod api;
mod cluster;
mod command;
mod damage;
mod faults;
mod network;
mod operations;
mod privacy;
mod segments;
mod support;
