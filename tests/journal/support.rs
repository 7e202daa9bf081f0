//! Nodes, clients and shorthands that the tests share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

use bytes::Bytes;
use futures_util::TryStreamExt;
use tidegate_client::journal::{Journals, SERVICE};
use tidegate_client::{Channel, Client};
use tidegate_proto::journal::v1::journal_service_client::JournalServiceClient;
use tidegate_proto::journal::v1::*;
use tidegate_test_harness::{Process, Site, TOKEN, eventually, within_patience};
use tokio::io::AsyncWriteExt;
use tonic::{Code, Status};

use crate::network::{Cut, Network};

pub(crate) fn site() -> Site {
    Site::new(env!("CARGO_BIN_EXE_tidegate"))
}

pub(crate) fn client(address: &str) -> Client {
    Client::new([address.parse().unwrap()], Some(TOKEN.parse().unwrap()))
}

pub(crate) fn journals(process: &Process) -> Journals {
    client(&process.address).journals()
}

/// What a user who has only the generated code would call.
pub(crate) fn stub(process: &Process) -> JournalServiceClient<Channel> {
    JournalServiceClient::new(client(&process.address).channel(SERVICE)).max_decoding_message_size(usize::MAX)
}

/// A cluster of one, with its data in `data`.
pub(crate) async fn single(site: &Site, data: &str) -> Process {
    let node = site.serve("journal", &site.address(), &["--data-dir", data]).await;
    node.ready().await;
    node
}

pub(crate) async fn create(journals: &Journals, journal: &str, segment_bytes: u64) {
    let request_id = "made by a test".into();
    let request = CreateJournalRequest { journal: journal.into(), segment_bytes, request_id, retention: None };
    eventually("the journal to be made", async || journals.create(request.clone()).await).await;
}

pub(crate) fn request(journal: &str, epoch: u64, records: &[impl AsRef<[u8]>]) -> AppendRequest {
    let records = records.iter().map(|record| Bytes::copy_from_slice(record.as_ref())).collect();
    AppendRequest { journal: journal.into(), epoch, records, ..Default::default() }
}

pub(crate) fn streamed(request: AppendRequest) -> AppendStreamRequest {
    let AppendRequest { journal, epoch, records, request_id, expected_sequence } = request;
    AppendStreamRequest { journal, epoch, records, request_id, expected_sequence }
}

/// Appends once, however many elections that takes.
pub(crate) async fn append(journals: &Journals, journal: &str, epoch: u64, records: &[impl AsRef<[u8]>]) -> u64 {
    let request = AppendRequest { request_id: tidegate_rpc::random_id(), ..request(journal, epoch, records) };
    eventually("an append", async || journals.append(request.clone()).await).await.first_sequence
}

/// Records of 200 bytes that differ from each other.
pub(crate) fn numbered(numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|number| format!("{number:0>200}")).collect()
}

pub(crate) async fn read(journals: &Journals, request: ReadRequest) -> Result<Vec<Record>, Status> {
    journals.read(request).try_concat().await
}

pub(crate) fn whole(journal: &str) -> ReadRequest {
    ReadRequest { journal: journal.into(), ..Default::default() }
}

pub(crate) async fn texts(journals: &Journals, journal: &str) -> Vec<String> {
    let records = eventually("a read", async || read(journals, whole(journal)).await).await;
    records.into_iter().map(|record| String::from_utf8(record.data.into()).unwrap()).collect()
}

#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, words: &str) {
    let status = outcome.unwrap_err();
    assert!(status.code() == code && status.message().contains(words), "{status:?}");
}

/// Runs `tidegate journal` with these words, which calls `server` if there is one.
pub(crate) async fn run(site: &Site, server: Option<&Process>, words: &str, stdin: &[u8]) -> Output {
    let arguments: Vec<_> = ["journal"].into_iter().chain(words.split(' ')).collect();
    let mut command = server.map_or(site.command(&arguments), |server| site.client(server, &arguments));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    // A command that fails may leave its input unread.
    let feed = async move { drop(input.write_all(stdin).await) };
    within_patience(words, async { tokio::join!(feed, child.wait_with_output()).1 }).await.unwrap()
}

#[track_caller]
pub(crate) fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub(crate) fn assert_fails(output: Output, words: &str) {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.code() == Some(1) && text.contains(words), "{}: {text}", output.status);
}

/// In order of name.
pub(crate) fn files_in(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

pub(crate) fn copy_directory(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for file in files_in(from) {
        let copy = to.join(file.file_name().unwrap());
        if file.is_dir() { copy_directory(&file, &copy) } else { _ = fs::copy(&file, copy).unwrap() }
    }
}

/// The nodes of a cluster, which reach each other through a [`Network`]. There is one more place than nodes.
pub(crate) struct Nodes {
    processes: Vec<Option<Process>>,
    pub(crate) site: Site,
    pub(crate) network: Network,
    pub(crate) addresses: Vec<String>,
    /// The places that are in use.
    pub(crate) members: Vec<usize>,
    heartbeat: &'static str,
}

impl Nodes {
    pub(crate) async fn start(count: usize) -> Self {
        Self::with_heartbeat(count, "100ms").await
    }

    pub(crate) async fn with_heartbeat(count: usize, heartbeat: &'static str) -> Self {
        let site = site();
        let (sockets, addresses): (Vec<_>, Vec<_>) =
            (0..=count).map(|place| (site.path(&format!("{place}.socket")), site.address())).unzip();
        let (network, processes) = (Network::new(&sockets, &addresses), (0..=count).map(|_| None).collect());
        let mut nodes = Self { site, network, addresses, members: (0..count).collect(), processes, heartbeat };
        for place in 0..count {
            nodes.run(place).await;
        }
        nodes.settled().await;
        nodes
    }

    /// Starts the node in a place, unless it runs.
    pub(crate) async fn run(&mut self, place: usize) {
        if self.processes[place].is_none() {
            let peers: Vec<_> = self.members.iter().map(|&member| self.advertised(member)).collect();
            let flags = [
                ["--data-dir", &place.to_string()],
                ["--advertise", &self.advertised(place)],
                ["--peers", &peers.join(",")],
                ["--heartbeat-interval", self.heartbeat],
            ];
            self.processes[place] =
                Some(self.site.serve("journal", &self.addresses[place], flags.as_flattened()).await);
        }
    }

    /// Fails if the node had ended by itself.
    pub(crate) async fn kill(&mut self, place: usize) {
        if let Some(mut process) = self.processes[place].take() {
            process.kill().await;
            assert_eq!(process.exit().await.code(), None, "node {place} ended by itself");
        }
    }

    pub(crate) async fn stop(&mut self, place: usize) {
        if let Some(mut process) = self.processes[place].take() {
            assert!(process.stop().await.success());
        }
    }

    pub(crate) async fn wipe(&mut self, place: usize) {
        self.kill(place).await;
        fs::remove_dir_all(self.data_dir(place)).unwrap();
    }

    pub(crate) fn isolate(&self, place: usize) {
        let others = (0..self.addresses.len()).filter(|&other| other != place);
        self.network.cut(others.flat_map(|other| [Cut::Silence(place, other), Cut::Silence(other, place)]));
    }

    pub(crate) fn process(&self, place: usize) -> Option<&Process> {
        self.processes[place].as_ref()
    }

    pub(crate) fn journals(&self, place: usize) -> Journals {
        client(&self.addresses[place]).journals()
    }

    pub(crate) fn advertised(&self, place: usize) -> String {
        format!("unix:{}", self.site.path(&format!("{place}.socket")))
    }

    pub(crate) fn data_dir(&self, place: usize) -> PathBuf {
        self.site.directory().join(place.to_string())
    }

    /// Across restarts.
    pub(crate) fn log(&self, place: usize) -> String {
        fs::read_to_string(self.site.path(&format!("{}.log", self.addresses[place]))).unwrap_or_default()
    }

    pub(crate) async fn listed_by(&self, place: usize) -> Result<ListNodesResponse, Status> {
        Ok(client(&self.addresses[place]).journal_admin().list_nodes(ListNodesRequest {}).await?.into_inner())
    }

    /// Waits until every member, and no other node, votes and knows it. Returns the members, the leader first.
    pub(crate) async fn settled(&self) -> Vec<usize> {
        eventually("every member to vote", async || {
            let mut order = self.members.clone();
            for &place in &self.members {
                let nodes = self.listed_by(place).await.map_err(|status| status.to_string())?.nodes;
                let listed = |member| nodes.iter().find(|node| node.address == self.advertised(member));
                order.sort_by_key(|&member| listed(member).map(JournalNode::role));
                let page = self.process(place).unwrap().get("/_tidegate/metrics").await.unwrap_or_default();
                let votes = |node: &JournalNode| node.reachable && node.role() != NodeRole::Learner;
                let is_settled = nodes.len() == order.len()
                    && order.iter().all(|&member| listed(member).is_some_and(votes))
                    && listed(order[0]).is_some_and(|first| first.role() == NodeRole::Leader)
                    && page.contains(&format!("\ntidegate_journal_voters {}\n", order.len()));
                if !is_settled {
                    return Err(format!("node {place} lists {nodes:#?}"));
                }
            }
            Ok(order)
        })
        .await
    }
}
