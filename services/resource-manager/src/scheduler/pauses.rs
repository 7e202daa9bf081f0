//! Pauses and resumes deliveries.

use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Hold, PauseRecord};
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;

/// Each is tried against each lane at every delivery.
const MAX_PAUSES: usize = 100;

impl Scheduler {
    /// Says whether there was such a pause already.
    pub(crate) fn pause(&mut self, backend: String, method: String) -> Result<bool, Refusal> {
        if self.state.pauses.get(&backend, &method).is_some() {
            return Ok(true);
        }
        if self.state.pauses.records().len() >= MAX_PAUSES {
            let message = format!("{MAX_PAUSES} pauses are in force; resume some, or put a glob in their place");
            return Err(Reason::TooManyPauses.refusal(message));
        }
        self.record(Kind::Paused(PauseRecord { backend, method, start: Some(self.now.moment()) }));
        Ok(false)
    }

    /// Says whether there was such a pause.
    pub(crate) fn unpause(&mut self, backend: &str, method: &str) -> bool {
        let Some(pause) = self.state.pauses.get(backend, method) else { return false };
        let (from_at, to_at) = (pause.record.start.unwrap_or_default().at, self.now.at);
        let lanes = self.state.index.call_lines().flat_map(|(_, line)| line.lanes.keys());
        let holds = lanes.filter(|lane| pause.holds(lane)).map(|lane| {
            Kind::Held(Hold { backend: lane.backend.clone(), method: lane.method.clone(), from_at, to_at })
        });
        for change in holds.chain([Kind::Resumed(pause.record.clone())]).collect::<Vec<_>>() {
            self.record(change);
        }
        true
    }
}
