//! Moves jobs to the archive and parked calls back from it, beside the scheduler's task.

use std::time::Duration;

use tidegate_proto::internal::archive::v1::{Record, StoreResponse};
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::Handle;
use crate::archive::codec::Departure;
use crate::archive::stored;
use crate::errors::deposed;
use crate::scheduler::Scheduler;
use crate::scheduler::paging::Departures;

/// Jobs that end within it share one write.
const STORE_PAUSE: Duration = Duration::from_millis(50);
/// How often an idle manager hears how full the disk is, and lets the archive drop what has expired.
const REPORT_PAUSE: Duration = Duration::from_millis(500);
const AWAITED_PAUSE: Duration = Duration::from_millis(250);
const LOAD_PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));

impl Handle {
    /// Ends with this spell as the active manager.
    pub(super) async fn store_jobs(self) -> Result<(), Status> {
        let (mut version, mut report_due) = (None, Instant::now());
        loop {
            // Its answer comes once the journal has all that it saw, so the archive is never ahead of the journal.
            let choose = |scheduler: &mut Scheduler| {
                (scheduler.departures(), scheduler.is_congested(), scheduler.journaled_bytes())
            };
            let (Departures { jobs, removals, is_full }, is_congested, written) = self.upkeep(choose).await?;
            self.congested.send_if_modified(|was| std::mem::replace(was, is_congested && is_full) != *was);
            if jobs.is_empty() && removals.is_empty() && Instant::now() < report_due {
                sleep(STORE_PAUSE).await;
                continue;
            }
            let stored = self.archive.store(version.unwrap_or(0), encode(jobs).await?, removals.clone()).await;
            let StoreResponse { version: reached, usage, compacting, .. } = match stored {
                Ok(response) => response,
                Err(status) => {
                    self.upkeep(move |scheduler| scheduler.disk.trouble = Some(status.message().to_owned())).await?;
                    sleep(REPORT_PAUSE).await;
                    continue;
                }
            };
            let usage = usage.unwrap_or_default();
            // No submission may be looked up before the scheduler knows the disk.
            if version.replace(reached).is_none() {
                let usage = usage.clone();
                self.upkeep(move |scheduler| scheduler.note_usage(usage, written)).await?;
            }
            self.archive.publish(reached).await;
            self.tell(move |scheduler| {
                scheduler.note_usage(usage, written);
                scheduler.departed(&removals);
            })
            .await?;
            report_due = Instant::now() + if compacting { Duration::ZERO } else { REPORT_PAUSE };
            if !is_full && !compacting {
                sleep(STORE_PAUSE).await;
            }
        }
    }

    pub(super) async fn load_calls(self) -> Result<(), Status> {
        let (shortest, longest) = LOAD_PAUSES;
        let mut pause = longest;
        loop {
            let wanted = self.upkeep(|scheduler| scheduler.arrivals()).await?;
            // If the archive is away, `store_jobs` says so.
            let arrived =
                !wanted.is_empty() && self.unpark(wanted, |_, arrived| !arrived.is_empty()).await.unwrap_or(false);
            pause = if arrived { shortest } else { longest.min(2 * pause) };
            if !arrived {
                sleep(pause).await;
            }
        }
    }

    /// Finds out how the jobs ended that others have only now begun to wait for.
    pub(super) async fn look_up_awaited(self) -> Result<(), Status> {
        loop {
            let mut is_idle = true;
            for job_id in self.upkeep(|scheduler| scheduler.awaited_ends()).await? {
                // If the archive is away, `store_jobs` says so.
                let Ok(read) = self.archive.find(stored::by_id(&job_id)).await else { break };
                self.tell(move |scheduler| scheduler.look_at_awaited(&job_id, read.found())).await?;
                is_idle = false;
            }
            sleep(if is_idle { AWAITED_PAUSE } else { LOAD_PAUSES.0 }).await;
        }
    }

    /// Brings parked calls into memory, and runs `then` with their numbers before anything else can happen to them.
    pub(crate) async fn unpark<T: Send + 'static>(
        &self,
        wanted: Vec<u64>,
        then: impl FnOnce(&mut Scheduler, Vec<u64>) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let read = self.archive.load(wanted.clone()).await?;
        self.upkeep(move |scheduler| {
            let arrived = read.use_up(|stored| scheduler.unpark(wanted, stored));
            then(scheduler, arrived)
        })
        .await
    }
}

async fn encode(jobs: Vec<Departure>) -> Result<Vec<Record>, Status> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let encode = || jobs.into_iter().flat_map(Departure::into_records).collect();
    Ok(tokio::task::spawn_blocking(encode).await.map_err(|_| deposed())?)
}
