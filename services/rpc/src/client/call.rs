//! A call, as the client's layers see it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::replicas::Replicas;
use crate::deadline::Deadline;
use crate::{Address, Class, Request};

/// A request extension that allows a retry although the call may have run, because it carries a request id.
#[derive(Clone, Copy, Debug)]
pub struct Idempotent;

/// What a channel asks of each of its calls. Its methods say what each means.
#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub(super) class: Class,
    pub(super) wait_for_ready: bool,
    pub(super) timeout: Option<Duration>,
    pub(super) forwarding: bool,
    pub(super) without_repeats: bool,
}

pub(super) struct Call {
    pub(super) request: Request,
    pub(super) replicas: Arc<Replicas>,
    pub(super) options: Options,
    /// Set by the deadline's layer, for a call that has one.
    pub(super) timing: Option<(Deadline, Arc<Mutex<WaitingFor>>)>,
}

/// What a call is held up by, for the error at its deadline.
#[derive(Default)]
pub(super) struct WaitingFor {
    pub(super) address: Option<Address>,
    pub(super) last_failure: Option<String>,
}

impl fmt::Display for WaitingFor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            Some(address) => write!(f, "{address}")?,
            None => f.write_str("a connection")?,
        }
        self.last_failure.as_ref().map_or(Ok(()), |failure| write!(f, " ({failure})"))
    }
}
