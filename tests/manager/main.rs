//! The resource manager as a real process, with a real journal and real executors.

mod api;
mod failover;
mod limits;
mod registration;
mod restarts;
mod support;
