//! The scheduler with a journal in memory and simulated executors, on a clock that the test moves.

mod calls;
mod executor;
mod executors;
mod jobs;
mod keys;
mod placement;
mod redelivery;
mod rig;
mod simulation;
pub(crate) mod specs;
mod stored;
