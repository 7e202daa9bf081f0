//! Finds a stream whose connection has said which schema it has.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::backend::Backend;
use super::class::ConnectionClass;
use super::description::{Description, Question};
use super::lease::{Lease, Needs};
use super::load::Load;
use super::replica::Replica;

/// After so long a call takes the connection for health checks, if that has said its schema and its own has not.
const BRIEF_WAIT: Duration = Duration::from_millis(100);
/// For the answer after a lull. The replica has given its schema before, and most likely has the same, so a call gives
/// this only a tenth of its patience.
const SAMPLE_WAIT: Duration = Duration::from_millis(500);
/// Most doubts end within this time, so calls that have no other replica wait for that.
const DOUBT_WAIT: Duration = Duration::from_secs(4);
/// Connections may close as fast as they are asked.
const MAX_WAITS: usize = 6;

/// A connection's answer that is worth waiting for.
pub(super) struct Wait {
    pub(super) replica: Arc<Replica>,
    question: Question,
    until: Instant,
}

impl Backend {
    /// Gives up the stream if it must wait, since reflection needs one, and the replica may allow no second.
    pub(super) fn with_description(self: &Arc<Self>, lease: Lease, needs: &Needs) -> Result<Lease, Wait> {
        let Some(patience) = needs.patience_for_schema else { return Ok(lease) };
        let (replica, link) = (lease.replica.clone(), lease.slot.link());
        let (description, question) = self.glance(&replica, &link);
        let wait = |question: &Option<Question>, time: Duration| match question {
            Some(question) if question.since.elapsed() < time => {
                Err(Wait { replica: replica.clone(), question: question.clone(), until: question.since + time })
            }
            _ => Ok(()),
        };
        if !matches!(description, Description::Withheld(_)) {
            let time = SAMPLE_WAIT.min(patience / 10);
            wait(&self.sample_if_due(&replica, &link, time), time)?;
        }
        if self.replicas().len() <= needs.ruled_out() + 1 {
            wait(&replica.dispute.lock().end_of_doubt(), DOUBT_WAIT.min(patience))?;
        }
        wait(&question, BRIEF_WAIT.min(patience))?;
        if matches!(description, Description::Pending(_) | Description::Withheld(_))
            && let Some(lease) = self.control_lease(&replica, needs)
        {
            return Ok(lease);
        }
        wait(&question, patience)?;
        Ok(Lease { description, ..lease })
    }

    /// It leaves a stream for the health checks, and never risks that connection on odd metadata.
    fn control_lease(self: &Arc<Self>, replica: &Arc<Replica>, needs: &Needs) -> Option<Lease> {
        let link = replica.control_link().filter(|_| needs.class == ConnectionClass::Usual)?;
        let (description @ Description::Known(_), None) = self.glance(replica, &link) else { return None };
        let (_spare, slot) = (link.slot()?, link.slot()?);
        Some(Lease { description, ..self.lease_of(slot, replica, needs) })
    }

    pub(super) async fn described_lease(
        self: Arc<Self>,
        mut chosen: Option<Load>,
        mut wait: Option<Wait>,
        mut needs: Needs,
        uri: Uri,
    ) -> Result<Lease, Status> {
        let mut waits = 0;
        loop {
            if let Some(Wait { replica, question, until }) = wait {
                chosen.get_or_insert_with(|| self.load_on(&replica));
                let _ = timeout_at(until, question.answered).await;
                waits += 1;
            }
            if waits == MAX_WAITS {
                needs.patience_for_schema = Some(Duration::ZERO);
            }
            wait = match self.with_description(self.lease(chosen.take(), &needs, &uri).await?, &needs) {
                Ok(lease) => return Ok(lease),
                Err(wait) => Some(wait),
            };
        }
    }
}
