//! Writers and readers that call any node, and note what they see.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_client::journal::{Journals, SERVICE};
use tidegate_client::{Channel, Client};
use tidegate_proto::journal::v1::journal_service_client::JournalServiceClient;
use tidegate_proto::journal::v1::*;
use tidegate_rpc::random_id;
use tidegate_test_harness::eventually;
use tokio::time::sleep;
use tonic::{Code, Status};

use super::history::{Append, History, Read};
use crate::support::{client, read, streamed, whole};

/// Writers share the first, and fence each other in the second.
pub(super) const JOURNALS: [&str; 2] = ["shared", "fenced"];
const CALL_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Load {
    pub(super) histories: [RefCell<History>; 2],
    pub(super) stopping: Cell<bool>,
    clients: Vec<Client>,
    random: RefCell<Rng>,
}

/// `None` if the call's outcome is unknown. No fault may cause any other error than these and a fenced write's.
fn known<T>(outcome: Result<T, Status>) -> Option<T> {
    let is_expected = |status: &Status| [Code::Unavailable, Code::DeadlineExceeded].contains(&status.code());
    outcome.inspect_err(|status| assert!(is_expected(status), "{status:?}")).ok()
}

impl Load {
    pub(super) fn new(addresses: &[String], random: Rng) -> Self {
        let clients = addresses.iter().map(|address| client(address)).collect();
        Self { histories: Default::default(), stopping: Cell::new(false), clients, random: random.into() }
    }

    /// Runs until `stopping` is set and every append has its answer.
    pub(super) async fn run(&self) {
        tokio::join!(
            join_all([0; 3].map(|_| self.repeat(10, || self.append_at(0, 0)))),
            self.repeat(40, || self.stream()),
            join_all([0; 2].map(|_| self.repeat(300, || self.take_over()))),
            join_all([0, 1].map(|journal| self.repeat(30, move || self.read_the_end(journal)))),
            join_all([0, 0, 1].map(|journal| self.follow(journal))),
            self.repeat(1500, || self.force_a_checkpoint()),
        );
    }

    /// Waits until an append that began after this call is acknowledged.
    pub(super) async fn progress(&self) {
        self.append_at(0, 0).await;
    }

    async fn repeat<F: Future>(&self, longest_pause_ms: u64, step: impl Fn() -> F) {
        while !self.stopping.get() {
            step().await;
            sleep(Duration::from_millis(self.below(longest_pause_ms))).await;
        }
    }

    fn below(&self, limit: u64) -> u64 {
        self.random.borrow_mut().u64(..limit)
    }

    fn any_node(&self) -> Channel {
        self.clients[self.below(self.clients.len() as u64) as usize].channel(SERVICE).timeout(CALL_LIMIT)
    }

    fn begin(&self, journal: usize, epoch: u64) -> (AppendRequest, Append) {
        let record = |_| {
            let padding = if self.below(200) == 0 { 70_000 } else { self.below(100) };
            Bytes::from(random_id() + &".".repeat(padding as usize))
        };
        let records: Vec<_> = (0..=self.below(3)).map(record).collect();
        let append =
            Append { epoch, records: records.clone(), after: self.histories[journal].borrow().newest, first: None };
        let journal = JOURNALS[journal].into();
        (AppendRequest { journal, epoch, records, request_id: random_id(), expected_sequence: 0 }, append)
    }

    /// Says whether it was acknowledged.
    async fn append_at(&self, journal: usize, epoch: u64) -> bool {
        let (request, append) = self.begin(journal, epoch);
        let attempt = async || match Journals::new(self.any_node()).append(request.clone()).await {
            Err(status) if status.code() == Code::FailedPrecondition && epoch > 0 => Ok(None),
            outcome => known(outcome).map(|answer| Some(answer.first_sequence)).ok_or(()),
        };
        let first = eventually("an append's answer", attempt).await;
        self.histories[journal].borrow_mut().note_append(Append { first, ..append });
        first.is_some()
    }

    async fn stream(&self) {
        let (requests, appends): (Vec<_>, Vec<_>) = (0..5).map(|_| self.begin(0, 0)).unzip();
        let attempt = async || {
            let requests = stream::iter(requests.clone()).map(streamed);
            JournalServiceClient::new(self.any_node()).append_stream(requests).await?.into_inner().try_collect().await
        };
        let answers: Vec<AppendStreamResponse> =
            eventually("a stream's answers", async || known(attempt().await).ok_or(())).await;
        assert_eq!(answers.len(), appends.len());
        let mut before = 0;
        for (append, answer) in appends.into_iter().zip(answers) {
            let after = append.after.max(std::mem::replace(&mut before, answer.last_sequence));
            self.histories[0].borrow_mut().note_append(Append { after, first: Some(answer.first_sequence), ..append });
        }
    }

    /// Writes until the other writer has taken over.
    async fn take_over(&self) {
        let Some(granted) = known(Journals::new(self.any_node()).new_epoch(JOURNALS[1]).await) else { return };
        self.histories[1].borrow_mut().grants.push(granted);
        while self.append_at(1, granted.epoch).await && !self.stopping.get() {
            sleep(Duration::from_millis(self.below(10))).await;
        }
    }

    async fn read_the_end(&self, journal: usize) {
        let must_reach = self.histories[journal].borrow().newest;
        let from = must_reach.saturating_sub(3).max(1);
        let request = ReadRequest { from_sequence: from, ..whole(JOURNALS[journal]) };
        if let Some(records) = known(read(&Journals::new(self.any_node()), request).await) {
            self.histories[journal].borrow_mut().note_read(Read { from, must_reach, records });
        }
    }

    /// Moves to another node at each deadline.
    async fn follow(&self, journal: usize) {
        let next = Cell::new(1);
        let follow = async || {
            let request = ReadRequest { from_sequence: next.get(), follow: true, ..whole(JOURNALS[journal]) };
            let mut batches = Journals::new(self.any_node()).read(request);
            while let Some(records) = batches.next().await.and_then(known) {
                let from = next.replace(next.get() + records.len() as u64);
                self.histories[journal].borrow_mut().note_read(Read { from, must_reach: 0, records });
            }
        };
        self.repeat(20, follow).await;
    }

    /// A deletion is followed by a checkpoint and a purge of the log, after which a node that was away needs both.
    async fn force_a_checkpoint(&self) {
        let journals = Journals::new(self.any_node());
        drop(journals.ensure("brief").await.and(journals.delete("brief").await));
    }
}
