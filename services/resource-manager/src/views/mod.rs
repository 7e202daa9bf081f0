//! The scheduler's state as the API shows it.

mod cluster;
mod jobs;
mod reasons;

use crate::scheduler::Scheduler;

#[derive(Clone, Copy)]
pub(crate) struct View<'a>(pub(crate) &'a Scheduler);
