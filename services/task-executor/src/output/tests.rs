use std::pin::pin;

use futures_util::{FutureExt, StreamExt};
use proptest::prelude::*;
use tempfile::TempDir;

use super::writer::Written;
use super::*;
use crate::frame::Kind::{Stderr, Stdout};

const HOUR: Duration = Duration::from_secs(3600);

fn open(directory: &TempDir, task_bytes: u64, total_bytes: u64) -> Store {
    Store::open(
        directory.path().to_owned(),
        OutputLimits { task_bytes, total_bytes, retention: HOUR, disk_reserve: Some(0) },
    )
    .unwrap()
}

fn put(store: &Store, name: &str, bytes: usize) -> Written {
    let mut writer = store.writer(name);
    writer.write(Stdout, &vec![b'x'; bytes]);
    writer.finish()
}

#[derive(Default)]
struct Found {
    bytes: Vec<(Kind, u8)>,
    cut: Option<String>,
    error: Option<ReadError>,
}

#[tokio::main(flavor = "current_thread")]
async fn read(store: &Store, name: &str, offset: u64) -> Found {
    let (mut found, mut pieces) = (Found::default(), pin!(store.read(name, offset, false)));
    while let Some(piece) = pieces.next().await {
        let Ok(piece) = piece.map_err(|error| found.error = Some(error)) else { break };
        found.bytes.extend(piece.chunks.iter().flat_map(|(kind, data)| data.iter().map(|byte| (*kind, *byte))));
        assert_eq!(piece.next_offset, offset + found.bytes.len() as u64);
        found.cut = piece.cut;
    }
    found
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_offset_gives_the_rest_and_a_shortened_file_says_so(
        chunks in prop::collection::vec((any::<bool>(), prop::collection::vec(any::<u8>(), 1..40)), 1..12),
        limit in 0..400_u64,
        offset in 0..200_usize,
        lost in 1..100_u64,
    ) {
        let directory = TempDir::new().unwrap();
        let store = open(&directory, limit, 1 << 20);
        let (mut writer, mut all) = (store.writer("a"), Vec::new());
        for (is_stdout, data) in chunks {
            let kind = if is_stdout { Stdout } else { Stderr };
            writer.write(kind, &data);
            all.extend(data.into_iter().map(|byte| (kind, byte)));
        }
        let (written, is_cut) = (writer.finish(), all.len() as u64 > limit);
        all.truncate(limit as usize);
        prop_assert_eq!(written.stdout_bytes + written.stderr_bytes, all.len() as u64);

        let found = read(&store, "a", offset as u64);
        prop_assert_eq!(&found.bytes, all.get(offset..).unwrap_or_default());
        prop_assert_eq!((found.cut.is_some(), found.error.is_some()), (is_cut, false));
        prop_assert_eq!(found.cut, written.cut);

        let file = fs::File::options().write(true).open(store.path("a")).unwrap();
        file.set_len(file.metadata().unwrap().len().saturating_sub(lost)).unwrap();
        let found = read(&store, "a", 0);
        prop_assert!(all.starts_with(&found.bytes));
        prop_assert!(matches!(found.error, Some(ReadError::Incomplete(bytes)) if bytes == found.bytes.len() as u64));
    }
}

#[tokio::test]
async fn a_follower_waits_for_output_and_ends_with_the_attempt() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, 100, 1 << 20);
    let (mut writer, silent) = (store.writer("a"), store.writer("b"));
    let (mut follower, mut of_silent) = (pin!(store.read("a", 0, true)), pin!(store.read("b", 0, true)));
    assert!(follower.next().now_or_never().is_none());
    writer.write(Stderr, b"hi");
    assert_eq!(follower.next().await.unwrap().unwrap().chunks, [(Stderr, "hi".into())]);
    assert_eq!(store.read("a", 0, false).count().await, 1);
    assert!(follower.next().now_or_never().is_none());
    writer.finish();
    silent.finish();
    assert!(follower.next().await.is_none() && of_silent.next().await.is_none());
    assert!(!store.path("b").exists());
}

#[test]
fn the_oldest_output_makes_room_also_after_a_restart() {
    let directory = TempDir::new().unwrap();
    put(&open(&directory, 1 << 20, 3 * BLOCK_BYTES), "a", 10);
    let store = open(&directory, 1 << 20, 3 * BLOCK_BYTES);
    assert_eq!(put(&store, "b", 10).cut, None);
    assert_eq!(read(&store, "a", 0).bytes.len(), 10);
    assert_eq!(put(&store, "c", 5000).cut, None);
    assert!(matches!(read(&store, "a", 0).error, Some(ReadError::Missing)));
    assert_eq!(read(&store, "b", 0).bytes.len(), 10);
}

#[test]
fn running_tasks_that_fill_the_total_are_cut() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, 1 << 20, 2 * BLOCK_BYTES);
    let mut hog = store.writer("hog");
    hog.write(Stdout, &[0; 5000]);
    assert!(put(&store, "late", 1).cut.unwrap().contains("--max-total-output of 8.0 KiB"));
    assert!(read(&store, "late", 0).cut.is_some());
    assert_eq!(hog.finish().cut, None);
    assert_eq!(put(&store, "next", 1).cut, None);
}

#[test]
fn output_that_cannot_be_written_is_cut_with_the_cause() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, 100, 1 << 20);
    directory.close().unwrap();
    let written = put(&store, "a", 1);
    assert!(written.stdout_bytes == 0 && written.cut.unwrap().contains("cannot write to its disk"));
    assert_eq!(store.0.ledger.lock().used_bytes, 0);
}

#[test]
fn output_expires() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, 100, 1 << 20);
    put(&store, "a", 1);
    store.expire(SystemTime::now() + HOUR / 2);
    assert!(store.path("a").exists());
    store.expire(SystemTime::now() + HOUR * 2);
    assert!(!store.path("a").exists());
    assert_eq!(store.0.ledger.lock().used_bytes, 0);
}

#[test]
fn a_discarded_predecessor_is_neither_counted_nor_evicted() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, 1 << 20, 2 * BLOCK_BYTES);
    put(&store, "a", 1);
    let mut writer = store.writer("a");
    writer.discard_predecessor();
    assert_eq!(store.used_bytes(), 0);
    writer.write(Stdout, b"new");
    writer.finish();

    put(&store, "b", 1);
    assert_eq!((read(&store, "a", 0).bytes.len(), store.used_bytes()), (3, 2 * BLOCK_BYTES));
}

#[test]
fn a_follower_hears_of_a_cut_that_no_file_could_record() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, 100, 1 << 20);
    directory.close().unwrap();
    let mut writer = store.writer("a");
    writer.write(Stdout, b"x");
    assert!(read(&store, "a", 0).cut.unwrap().contains("cannot write to its disk"));
}

#[test]
fn a_changed_byte_is_never_served() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, 100, 1 << 20);
    put(&store, "a", 20);
    let whole = fs::read(store.path("a")).unwrap();
    for place in 0..whole.len() {
        let mut changed = whole.clone();
        changed[place] ^= 1;
        fs::write(store.path("a"), changed).unwrap();
        let found = read(&store, "a", 0);
        assert!(found.error.is_some() && found.bytes.iter().all(|byte| *byte == (Stdout, b'x')), "{place}");
    }
}

#[test]
fn output_of_every_format_is_still_read() {
    let formats: [&[u8]; 2] = [
        b"TGOUTPT\x01\x01\x02\0\0\0hi\x02\x01\0\0\0!\x03\0\0\0\0",
        b"TGOUTPT\x02\x01\x02\0\0\0hi\x76\x8b\xc9\x67\x02\x01\0\0\0!\x23\x60\x86\x3f\x03\0\0\0\0\x37\xbe\x0b\x4b",
    ];
    for file in formats {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("a"), file).unwrap();
        let found = read(&open(&directory, 100, 1 << 20), "a", 1);
        assert!(found.error.is_none());
        assert_eq!(found.bytes, [(Stdout, b'i'), (Stderr, b'!')]);
    }
}
