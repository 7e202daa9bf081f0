//! The scheduler with a journal and an archive in memory and simulated executors, on a clock that the test moves.

mod archive;
mod calls;
mod executor;
mod executors;
mod fairness;
mod jobs;
mod keys;
mod paging;
mod placement;
mod quotas;
mod redelivery;
mod rig;
mod simulation;
pub(crate) mod specs;
mod stored;
