//! Says why a job waits, where no spinner can.

use std::io::{self, IsTerminal};
use std::time::Duration;

use tidegate_proto::tasks::v1::Job;
use tokio::time::{Instant, sleep_until};

use super::console::Notices;
use crate::output::printable;

/// For a job that no executor can run. One that is just starting gets this long to connect.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(60);

/// Says it at most once for each of those two cases.
#[derive(Default)]
pub(super) struct Waiting {
    /// Whether it lacks an executor, since when, and the line to say.
    cause: Option<(bool, Instant, String)>,
    told: [bool; 2],
}

impl Waiting {
    pub(super) fn note(&mut self, job: &Job) {
        let since = self.cause.take().filter(|(lacked, ..)| *lacked == job.lacks_executor).map(|(_, since, _)| since);
        if !job.waiting_reason.is_empty() && !self.told[usize::from(job.lacks_executor)] && !io::stderr().is_terminal()
        {
            let line = format!("job {} waits: {}", job.job_id, printable(&job.waiting_reason));
            self.cause = Some((job.lacks_executor, since.unwrap_or_else(Instant::now), line));
        }
    }

    /// Ends once it has said something, and can be dropped before that.
    pub(super) async fn explain(&mut self, notices: &Notices) {
        let Some((lacks_executor, since, line)) = &self.cause else { return std::future::pending().await };
        sleep_until(*since + if *lacks_executor { SHORT_PATIENCE } else { PATIENCE }).await;
        notices.say(line);
        self.told[usize::from(*lacks_executor)] = true;
        self.cause = None;
    }
}
