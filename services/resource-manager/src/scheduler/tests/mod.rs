//! The scheduler with a journal and an archive in memory and simulated executors, on a clock that the test moves.

mod archive;
mod batches;
mod calls;
mod executor;
mod executors;
mod fairness;
mod groups;
mod jobs;
mod keys;
mod notices;
mod order;
mod paging;
mod pauses;
mod placement;
mod quotas;
mod redelivery;
mod rig;
mod sagas;
mod schedules;
mod schemas;
mod search;
mod simulation;
pub(crate) mod specs;
mod stored;
