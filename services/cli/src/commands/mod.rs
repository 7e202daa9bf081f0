//! The commands that call a running Tidegate.

pub(crate) mod executor;
pub(crate) mod job;
pub(crate) mod run;
mod tasks;
