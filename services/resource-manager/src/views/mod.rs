//! The scheduler's state as the API shows it.

mod backlogs;
mod calls;
mod cluster;
mod jobs;
mod list;
mod problems;
mod reasons;
mod schedules;
mod steps;

pub(crate) use self::backlogs::Backlogs;
pub(crate) use self::calls::Archived;
pub(crate) use self::list::scan_for;
use crate::scheduler::Scheduler;

#[derive(Clone, Copy)]
pub(crate) struct View<'a>(pub(crate) &'a Scheduler);
