//! The commands other than `up` and `serve`. Most call a running Tidegate; some work only on files.

pub(crate) mod call;
pub(crate) mod certificate;
pub(crate) mod check;
pub(crate) mod executor;
pub(crate) mod job;
pub(crate) mod journal;
pub(crate) mod run;
pub(crate) mod schedule;
pub(crate) mod status;
pub(crate) mod tap;
mod tasks;
pub(crate) mod token;
