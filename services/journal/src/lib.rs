//! Internal to Tidegate: the replicated journal. It offers no stable Rust API.
//!
//! An append is checked in `api`, batched by `cluster::proposer`, agreed on in `raft`, synced by `store::log`, and then
//! applied to the pure `state`, which says what `store::segments` must add to the files that `records` reads. The
//! `archive` is built on hidden journals.

mod api;
mod archive;
mod cluster;
mod disk;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod limits;
pub mod offline;
mod peers;
mod raft;
mod records;
mod role;
mod state;
mod store;

pub use disk::Damage;
pub use role::{Config, DEFAULT_HEARTBEAT_INTERVAL, StartError, start};
