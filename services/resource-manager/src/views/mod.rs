//! The scheduler's state as the API shows it.

mod cluster;
mod jobs;
mod list;
mod problems;
mod reasons;

pub(crate) use self::jobs::page_token;
pub(crate) use self::list::scan_for;
use crate::scheduler::Scheduler;

#[derive(Clone, Copy)]
pub(crate) struct View<'a>(pub(crate) &'a Scheduler);
