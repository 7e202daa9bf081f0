//! The commands that call a running Tidegate.

pub(crate) mod executor;
pub(crate) mod job;
pub(crate) mod journal;
pub(crate) mod run;
mod tasks;

pub(crate) mod certificate;
pub(crate) mod check;
pub(crate) mod status;
pub(crate) mod token;
