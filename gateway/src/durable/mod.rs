//! Durable calls: those that are journaled first, and delivered until their back end answers.
//!
//! [`call`] hands a call that has been routed to the resource manager, and `jobs` does so for the calls in a job.
//! Both store what `storable` leaves of it. An executor brings each back to `delivery`, which asks `target` where it goes
//! by the configuration that is in force then. `results` gives the reply to a caller who asks later. `upkeep` keeps the
//! resource manager's copy of limits and schemas fresh, and `admin` lets operators find, replay and pause calls.
//! `steps` makes the requests of calls whose bodies are JSON, and `schedules` submits a job at each tick.
//! `revisions` keeps track of the types that a stored message was encoded by.

mod accept;
mod admin;
mod answers;
mod credentials;
mod delivery;
mod held_types;
mod jobs;
mod message;
mod placement;
mod repeats;
mod results;
mod revisions;
mod same_message;
mod schedules;
mod steps;
mod storable;
mod stored;
mod target;
mod upkeep;

pub(crate) use self::accept::call;
pub(crate) use self::admin::Admin;
pub(crate) use self::delivery::Deliveries;
pub(crate) use self::jobs::{CHECK_JOB, SUBMIT_JOB, submit_job};
pub(crate) use self::results::Results;
pub(crate) use self::schedules::{Schedules, run_schedules};
pub(crate) use self::upkeep::{is_loading_schemas, keep_up, until_schemas_are_loaded};
