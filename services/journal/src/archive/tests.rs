//! The archive of one node, on a real disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tempfile::TempDir;
use tidegate_proto::internal::archive::v1::archive_service_client::ArchiveServiceClient;
use tidegate_proto::internal::archive::v1::query::By;
use tidegate_proto::internal::journal::v1::system_journal_service_client::SystemJournalServiceClient;
use tidegate_proto::internal::journal::v1::system_journal_service_server;
use tidegate_proto::journal::v1::{CreateJournalRequest, NewEpochRequest};
use tidegate_proto::tasks::v1::{JobKind, JobState};
use tidegate_rpc::auth::Tokens;
use tidegate_rpc::{Address, Channel, MAX_MESSAGE_BYTES, Node, Running};
use tidegate_test_harness::{PATIENCE, eventually, within_patience};

use super::*;
use crate::Config;
use crate::offline::Repair;

const MANAGER: &str = "manager";
const DAY: u64 = 86_400_000;

struct Scene {
    directory: TempDir,
    running: Option<(Node, Running)>,
    version: u64,
    now: u64,
}

fn call(number: u64, expires_at: u64, payload: impl Into<Bytes>) -> Record {
    let state = if expires_at == 0 { JobState::Waiting } else { JobState::Succeeded };
    let calls = vec![CallSummary { backend: "shop".into(), ..CallSummary::default() }];
    let summary =
        Summary { expires_at, kind: JobKind::DurableCall.into(), state: state.into(), calls, ..Summary::default() };
    let envelope = Envelope { number, id: id(number), key: key(number), summary: Some(summary), ..Envelope::default() };
    Record { envelope: Some(envelope), payload: payload.into(), damage: String::new() }
}

fn id(number: u64) -> Bytes {
    number.to_le_bytes().repeat(2).into()
}

fn key(number: u64) -> Bytes {
    format!("key-{number:04}").into()
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(directory).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
}

fn copy(from: &Path, to: &Path) {
    _ = fs::remove_dir_all(to);
    for file in files(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::copy(file, copy)).unwrap();
    }
}

impl Scene {
    async fn new() -> Self {
        let mut scene = Self { directory: tempfile::tempdir().unwrap(), running: None, version: 0, now: 1 };
        scene.start().await;
        let request = CreateJournalRequest { journal: MANAGER.into(), ..Default::default() };
        scene.journals().create_journal(request).await.unwrap();
        scene
    }

    async fn start(&mut self) {
        let node =
            Node::new("test", Address::InProcess("journal".into()), Some(Tokens::new("token".parse().unwrap(), None)));
        // This reserve makes partitions of 64 KiB.
        let config = Config {
            disk_reserve: Some(1),
            heartbeat_interval: Duration::from_millis(10),
            ..Config::new(self.path(""))
        };
        let running = crate::start(config, node.clone(), node.peers.listen("journal")).await.unwrap();
        self.running = Some((node, running));
    }

    async fn stop(&mut self) {
        let (node, running) = self.running.take().unwrap();
        node.shutdown.cancel();
        within_patience("the node to stop", running).await.unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join("node").join(name)
    }

    fn channel(&self, service: &'static str) -> Channel {
        let (node, _) = self.running.as_ref().unwrap();
        node.peers.channel(service, [node.advertise.clone()]).wait_for_ready().timeout(PATIENCE)
    }

    fn journals(&self) -> SystemJournalServiceClient<Channel> {
        SystemJournalServiceClient::new(self.channel(system_journal_service_server::SERVICE_NAME))
    }

    fn client(&self) -> ArchiveServiceClient<Channel> {
        ArchiveServiceClient::new(self.channel(archive_service_server::SERVICE_NAME))
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn request(&self, records: Vec<Record>, removals: Vec<Removal>) -> StoreRequest {
        StoreRequest { journal: MANAGER.into(), epoch: 0, version: self.version, now: self.now, records, removals }
    }

    async fn store(&mut self, records: Vec<Record>, removals: Vec<Removal>) -> Totals {
        loop {
            let request = self.request(records.clone(), removals.clone());
            let response =
                eventually("a write", async || self.client().store(request.clone()).await).await.into_inner();
            self.version = response.version;
            if response.stored {
                return response.usage.unwrap().totals.unwrap();
            }
        }
    }

    /// Lets compaction go on until `done`.
    async fn compact_until(&mut self, what: &str, done: impl Fn(&Self, &Totals) -> bool) {
        within_patience(what, async {
            loop {
                let totals = self.store(Vec::new(), Vec::new()).await;
                if done(self, &totals) {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await;
    }

    async fn try_find(&self, by: By) -> Result<Vec<Record>, Status> {
        let request =
            FindRequest { version: self.version, now: self.now, queries: vec![Query { by: Some(by), part: 0 }] };
        Ok(self.client().find(request).await?.into_inner().matches.remove(0).records)
    }

    async fn find(&self, by: By) -> Vec<Record> {
        eventually("a lookup", async || self.try_find(by.clone()).await).await
    }

    async fn numbers(&self, states: &[JobState]) -> Vec<u64> {
        self.scan(Filter { states: states.iter().map(|state| *state as i32).collect(), ..Filter::default() }, false)
            .await
    }

    async fn scan(&self, filter: Filter, ascending: bool) -> Vec<u64> {
        let (from, filter) = (if ascending { 1 } else { u64::MAX }, Some(filter));
        let mut request = ScanRequest {
            version: self.version,
            now: self.now,
            from,
            limit: 3,
            filter,
            summaries_only: false,
            ascending,
        };
        let mut numbers = Vec::new();
        while request.from > 0 {
            let page = eventually("a scan", async || self.client().scan(request.clone()).await).await.into_inner();
            numbers.extend(page.envelopes.iter().map(|envelope| envelope.number));
            request.from = page.next;
        }
        numbers
    }

    fn file_with(&self, text: &[u8]) -> Option<(PathBuf, usize)> {
        let place = |file: &PathBuf| fs::read(file).ok()?.windows(text.len()).position(|bytes| bytes == text);
        files(&self.path("")).into_iter().find_map(|file| Some((file.clone(), place(&file)?)))
    }

    /// Flips a bit so many bytes before `text`.
    fn flip(&self, text: &[u8], before: usize) {
        let (file, place) = self.file_with(text).unwrap();
        let mut bytes = fs::read(&file).unwrap();
        bytes[place - before] ^= 1;
        fs::write(file, bytes).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_scan_finds_calls_by_any_table_in_either_direction() {
    let mut scene = Scene::new().await;
    let varied = |number: u64| {
        let mut record = call(number, scene.now + DAY, "");
        let summary = record.envelope.as_mut().unwrap().summary.as_mut().unwrap();
        let has_failed = number.is_multiple_of(5);
        summary.set_state(if has_failed { JobState::Failed } else { JobState::Succeeded });
        (summary.calls[0].code, summary.calls[0].order_key) = (Some(if has_failed { 13 } else { 0 }), number % 4);
        record
    };
    scene.store((1..=30).map(varied).collect(), Vec::new()).await;
    scene.store(Vec::new(), vec![Removal { number: 15, erase: false }]).await;
    let cases = [
        (CallConditions { codes: vec![13], ..Default::default() }, vec![5, 10, 20, 25, 30]),
        (CallConditions { order_key: 3, ..Default::default() }, vec![3, 7, 11, 19, 23, 27]),
        (
            CallConditions { key_prefix: "key-001".into(), codes: vec![0], ..Default::default() },
            vec![11, 12, 13, 14, 16, 17, 18, 19],
        ),
    ];
    for (calls, mut expected) in cases {
        for ascending in [true, false] {
            let filter = Filter { calls: Some(calls.clone()), ..Filter::default() };
            assert_eq!(scene.scan(filter, ascending).await, expected);
            expected.reverse();
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn it_answers_alike_whether_its_index_is_whole_stale_or_gone() {
    let (mut scene, mut random, mut kept) = (Scene::new().await, fastrand::Rng::with_seed(1), BTreeMap::new());
    let old_index = scene.directory.path().join("old-index");
    for round in 0..12 {
        for _ in 0..10 {
            let mut numbers: Vec<u64> = (1..60).filter(|_| random.u8(..8) == 0).collect();
            let removed = numbers.split_off(numbers.len() * 3 / 4);
            let removals = removed.iter().map(|number| Removal { number: *number, erase: random.bool() }).collect();
            let mut record = |number| {
                let expires_at = [0, scene.now + 3000, scene.now + DAY][random.usize(..3)];
                call(number, expires_at, vec![random.u8(..); random.usize(..8000)])
            };
            let records: Vec<_> = numbers.iter().copied().map(&mut record).collect();
            kept.extend(numbers.into_iter().zip(records.clone()));
            kept.retain(|number, _| !removed.contains(number));
            scene.store(records, removals).await;
            scene.now += random.u64(..1000);
        }
        scene.stop().await;
        match round % 4 {
            0 => copy(&scene.path("index"), &old_index),
            // As after a crash, which loses all that the index has taken in since its last flush.
            2 => copy(&old_index, &scene.path("index")),
            3 => fs::remove_dir_all(scene.path("index")).unwrap(),
            _ => {}
        }
        scene.start().await;

        let expires_at = |record: &Record| writes::expiry_of(record.envelope.as_ref().unwrap());
        kept.retain(|_, record| expires_at(record) == 0 || expires_at(record) > scene.now);
        for number in 1..60 {
            let expected = Vec::from_iter(kept.get(&number).cloned());
            for by in [By::Number(number), By::Id(id(number)), By::Key(key(number)), By::KeyPrefix(key(number))] {
                assert!(scene.find(by.clone()).await == expected, "round {round}: {by:?}");
            }
        }
        assert!(scene.numbers(&[]).await.iter().eq(kept.keys().rev()));
        let waiting = kept.iter().rev().filter(|(_, record)| expires_at(record) == 0).map(|(number, _)| number);
        assert!(scene.numbers(&[JobState::Waiting]).await.iter().eq(waiting));
    }

    scene.now += 2 * DAY;
    scene.store(Vec::new(), (1..60).map(|number| Removal { number, erase: false }).collect()).await;
    let is_empty =
        |scene: &Scene, totals: &Totals| files(&scene.path("segments")).is_empty() && *totals == Totals::default();
    scene.compact_until("every partition to go", is_empty).await;
    scene.stop().await;
}

#[tokio::test]
async fn neither_a_late_request_nor_a_fenced_manager_writes() {
    let mut scene = Scene::new().await;
    let late = scene.request(vec![call(1, DAY, "first")], Vec::new());
    scene.store(vec![call(1, DAY, "second")], Vec::new()).await;
    assert!(!scene.client().store(late).await.unwrap().into_inner().stored);

    scene.journals().new_epoch(NewEpochRequest { journal: MANAGER.into(), ..Default::default() }).await.unwrap();
    let refusal = scene.client().store(scene.request(vec![call(1, DAY, "third")], Vec::new())).await.unwrap_err();
    assert_eq!(tidegate_rpc::status::reason(&refusal), Some("EPOCH_FENCED"));
    assert_eq!(scene.find(By::Number(1)).await[0].payload, "second");
    scene.stop().await;
}

#[tokio::test]
async fn an_erased_job_leaves_no_bytes_of_any_of_its_versions() {
    let mut scene = Scene::new().await;
    scene.store(vec![call(1, 0, "secret request"), call(2, 0, "a pending neighbour")], Vec::new()).await;
    scene.store(vec![call(1, DAY, "secret reply"), call(3, DAY, "an ended neighbour")], Vec::new()).await;
    scene.store(Vec::new(), vec![Removal { number: 1, erase: true }]).await;
    scene.compact_until("its bytes to go", |scene, _| scene.file_with(b"secret").is_none()).await;
    assert_eq!(scene.numbers(&[]).await, [3, 2]);
    scene.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn damage_to_the_index_hides_no_key() {
    let mut scene = Scene::new().await;
    scene.store(vec![call(1, DAY, "reply")], Vec::new()).await;
    scene.stop().await;
    let (sound, index) = (scene.directory.path().join("sound"), scene.path("index"));
    copy(&index, &sound);
    let cluster_id = tree::Tree::open(&index).unwrap().1.unwrap().cluster_id;
    let mut refusals = 0;
    for file in files(&sound).iter().map(|file| file.strip_prefix(&sound).unwrap()) {
        let bytes = fs::read(sound.join(file)).unwrap();
        for place in (0..bytes.len()).step_by(3) {
            copy(&sound, &index);
            let mut flipped = bytes.clone();
            flipped[place] ^= 1 << (place % 8);
            fs::write(index.join(file), flipped).unwrap();
            let (root, query) = (scene.path(""), Query { by: Some(By::Key(key(1))), part: 0 });
            match blocking(move || Index::open(&root, cluster_id)?.find(&query, 1)).await {
                Ok(rows) => assert_eq!(rows.len(), 1, "a flip at {place} of {}", file.display()),
                Err(_) => refusals += 1,
            }
        }
    }
    assert!(refusals > 100);

    fs::write(files(&index.join("tables")).remove(0), "not a table").unwrap();
    scene.start().await;
    assert_eq!(scene.find(By::Key(key(1))).await[0].payload, "reply");
    scene.stop().await;
}

#[tokio::test]
async fn a_damaged_record_keeps_its_key_and_costs_no_other() {
    for index_is_lost in [false, true] {
        let mut scene = Scene::new().await;
        scene.store((1..=3).map(|number| call(number, DAY, format!("reply {number}"))).collect(), Vec::new()).await;
        scene.stop().await;
        scene.flip(b"reply 2", 0);
        if index_is_lost {
            fs::remove_dir_all(scene.path("index")).unwrap();
        }
        scene.start().await;
        assert!(scene.find(By::Key(key(2))).await[0].damage.contains("is damaged at offset"));
        scene.compact_until("the partition to be rewritten", |scene, _| scene.file_with(b"eply 2").is_none()).await;

        scene.stop().await;
        fs::remove_dir_all(scene.path("index")).unwrap();
        assert!(crate::offline::verify(&scene.path("")).unwrap().damage.is_empty());
        scene.start().await;
        assert!(scene.find(By::Key(key(2))).await[0].envelope.as_ref().unwrap().lost);
        assert_eq!(scene.find(By::Id(id(3))).await[0].payload, "reply 3");
        scene.stop().await;
    }
}

#[tokio::test]
async fn keys_that_are_lost_with_the_index_too_are_given_up_only_by_a_repair() {
    let mut scene = Scene::new().await;
    for number in 1..=3 {
        scene.store(vec![call(number, DAY, format!("reply {number}"))], Vec::new()).await;
    }
    scene.stop().await;
    scene.flip(b"reply 2", 8);
    fs::remove_dir_all(scene.path("index")).unwrap();
    scene.start().await;
    let refusal = scene.try_find(By::Key(key(2))).await.unwrap_err();
    assert!(refusal.message().contains("tidegate journal repair"), "{refusal}");
    scene.stop().await;

    let repair = Repair::plan(&scene.path("")).unwrap();
    let [finding] = repair.findings() else { panic!("{:?}", repair.findings()) };
    assert!(finding.drops_data && finding.remedy.starts_with("up to 1 stored jobs and calls are dropped"));
    repair.apply().await.unwrap();
    scene.start().await;
    assert_eq!(scene.numbers(&[]).await, [3, 1]);
    scene.stop().await;
}
