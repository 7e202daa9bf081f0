//! Crashes and damage, in what a follower and the offline commands do to a store.

use bytes::Bytes;
use futures_util::TryStreamExt;
use prost::Message;
use tidegate_proto::internal::journal::v1::entry::Payload;
use tidegate_proto::internal::journal::v1::{Entry, LogId, Vote};
use tidegate_proto::journal::v1::{JournalInfo, Record};

use super::*;
use crate::disk::Damage;
use crate::disk::forgetful::{Crash, Forgetful};
use crate::state::tests::{append, batch, create};

const LOG: &str = "log/00000000000000000001.log";
const CRASHES: [Crash; 6] = [
    Crash::Kill,
    Crash::FailedSync,
    Crash::PowerCut,
    Crash::TornPowerCut(1),
    Crash::TornPowerCut(2),
    Crash::TornPowerCut(3),
];

/// All that callers can see.
pub(crate) type Picture = Vec<(JournalInfo, Vec<Record>)>;

/// The first entry makes a journal, and each later one adds a record that names its term and index.
fn entry(term: u64, index: u64) -> Entry {
    let change = if index == 0 { create("j") } else { append("j", &[&format!("{term}.{index:0>400}")]) };
    let payload = Some(Payload::Batch(batch(0, [change]).encode_to_vec().into()));
    Entry { id: Some(LogId { term, leader: 1, index }), payload }
}

fn open(disk: &Forgetful) -> Arc<Store> {
    Store::open(disk.volume(), None).unwrap()
}

async fn log(store: &Store, term: u64, indexes: std::ops::Range<u64>) {
    store.log.append(indexes.map(|index| entry(term, index)).collect(), Box::new(drop)).await.unwrap();
    store.log.synced().await.unwrap();
}

async fn apply_and_save(store: &Arc<Store>) {
    let next = store.machine.applied().map_or(0, |id| id.index + 1);
    for entry in store.log.read(next..u64::MAX, usize::MAX).await.unwrap() {
        store.machine.apply(entry, drop).await.unwrap();
    }
    store.save(store.freeze().await.unwrap()).await.unwrap();
}

/// A closed store with six records in a checkpoint, and two more in its log.
async fn filled() -> Forgetful {
    let disk = Forgetful::new();
    let store = open(&disk);
    log(&store, 1, 0..7).await;
    apply_and_save(&store).await;
    log(&store, 1, 7..9).await;
    store.log.close().await.unwrap();
    disk
}

/// The vote's term, and the journals that the checkpoint and the whole log make.
pub(crate) async fn stored(disk: &Forgetful) -> io::Result<(u64, Picture)> {
    let (store, mut picture) = (backup::open_with_whole_log(disk.volume()).await?, Picture::new());
    let journals: Vec<(_, Vec<_>)> = store.machine.with_state(|state| {
        state.list_after("").map(|journal| (journal.info(), journal.extents(0).collect())).collect()
    });
    for (info, extents) in journals {
        let mut records = Vec::new();
        for extent in extents {
            let mut offset = 0;
            while offset < extent.end.file_offset {
                let blocks = store.segments.read(extent.id, offset, extent.end.file_offset).await?;
                records.extend(blocks.iter().flat_map(|block| block.records()));
                offset += blocks.file_bytes();
            }
        }
        picture.push((info, records));
    }
    Ok((store.log.vote().unwrap_or_default().term, picture))
}

async fn contents(disk: &Forgetful) -> io::Result<(u64, Vec<Bytes>)> {
    let (term, picture) = stored(disk).await?;
    Ok((term, picture.into_iter().flat_map(|(_, records)| records).map(|record| record.data).collect()))
}

async fn backup_of(disk: &Forgetful) -> Vec<u8> {
    let store = backup::open_with_whole_log(disk.volume()).await.unwrap();
    let parts = backup::stream(store.hold_journals(), |id, start, end| store.segments.read(id, start, end));
    parts.try_collect::<Vec<_>>().await.unwrap().concat()
}

fn read(disk: &Forgetful, name: &str) -> Vec<u8> {
    disk.volume().open(name).unwrap().unwrap().read_all().unwrap().into()
}

/// A copy of `disk` in which one file has other bytes.
fn with_file(disk: &Forgetful, name: &str, bytes: &[u8]) -> Forgetful {
    let copy = disk.image().after(Crash::Kill);
    let file = copy.volume().open_to_write(name).unwrap();
    file.truncate(0).and_then(|()| file.write_at(bytes, 0)).unwrap();
    copy
}

fn refusal(disk: &Forgetful) -> (String, u64) {
    let error = Store::open(disk.volume(), None).err().expect("damage is not skipped");
    let Damage { file, offset, .. } = Damage::of(&error).unwrap();
    (file.strip_prefix("/").unwrap().display().to_string(), *offset)
}

#[tokio::test]
async fn a_follower_that_crashes_at_any_step_keeps_all_that_it_promised() {
    let leader = open(&Forgetful::new());
    log(&leader, 1, 0..3).await;
    log(&leader, 2, 3..5).await;
    log(&leader, 4, 5..12).await;
    apply_and_save(&leader).await;

    let disk = Forgetful::new();
    let (store, mut promises) = (open(&disk), vec![(0, (0, Vec::new()))]);
    let vote = async |term| store.log.save_vote(Vote { term, candidate: 1, committed: true }).await.unwrap();
    let mut promise = async || promises.push((disk.steps(), contents(&disk.image().after(Crash::Kill)).await.unwrap()));
    vote(1).await;
    promise().await;
    log(&store, 1, 0..6).await;
    promise().await;
    vote(2).await;
    promise().await;
    store.log.truncate_from(3);
    store.log.synced().await.unwrap();
    promise().await;
    log(&store, 2, 3..5).await;
    promise().await;
    apply_and_save(&store).await;
    store.log.purge(store.machine.applied().unwrap());
    log(&store, 3, 5..14).await;
    promise().await;

    // The leader's checkpoint replaces a longer log that disagrees with it.
    let incoming = store.hold_incoming(Checkpoint::clone(&leader.checkpoint().unwrap())).await.unwrap();
    for extent in checkpoint::extents(&incoming) {
        let blocks = leader.segments.read(extent.id, 0, extent.end.file_offset).await.unwrap();
        store.segments.write(extent.id, 0, blocks.bytes()).unwrap();
    }
    store.install(incoming.clone()).await.unwrap();
    promise().await;
    store.log.truncate_from(5);
    store.log.purge(incoming.applied.unwrap());
    log(&store, 4, 12..13).await;
    promise().await;
    let terms: Vec<u8> = promises.last().unwrap().1.1.iter().map(|record| record[0]).collect();
    assert_eq!(terms, b"112244444444");

    for (step, image) in disk.history().iter().enumerate() {
        let allowed = &promises[promises.partition_point(|(made, _)| *made <= step) - 1..];
        for crash in CRASHES {
            let disk = image.after(crash);
            assert_eq!(verify::verify(&disk.volume()).unwrap().damage, [], "{crash:?} at step {step}");
            let found = contents(&disk).await.unwrap();
            assert!(allowed.iter().take(2).any(|(_, promised)| *promised == found), "{crash:?} at step {step}");
            let later = contents(&disk.image().after(Crash::PowerCut)).await.unwrap();
            assert!(later == found, "what was read after {crash:?} at step {step} was then lost");
        }
    }
}

#[tokio::test]
async fn a_follower_that_catches_up_again_after_a_failed_sync_keeps_the_blocks_that_it_finds() {
    let source = filled().await;
    let (leader, disk) = (open(&source), Forgetful::new());
    let (checkpoint, store) = (leader.checkpoint().unwrap(), open(&disk));
    for extent in checkpoint::extents(&checkpoint) {
        let blocks = leader.segments.read(extent.id, 0, extent.end.file_offset).await.unwrap();
        store.segments.write(extent.id, 0, blocks.bytes()).unwrap();
    }

    let disk = disk.image().after(Crash::FailedSync);
    let store = open(&disk);
    for extent in checkpoint::extents(&checkpoint) {
        store.segments.adopt(extent.id, 0, extent.end.file_offset).await.unwrap();
    }
    store.install(checkpoint).await.unwrap();
    assert_eq!(contents(&disk.image().after(Crash::PowerCut)).await.unwrap().1.len(), 6);
}

#[tokio::test]
async fn no_checkpoint_is_made_of_a_segment_whose_write_was_lost_without_an_error() {
    let disk = Forgetful::new();
    let store = open(&disk);
    log(&store, 1, 0..3).await;
    for entry in store.log.read(0..3, usize::MAX).await.unwrap() {
        store.machine.apply(entry, drop).await.unwrap();
    }
    let frozen = store.freeze().await.unwrap();
    disk.lose_writes(&format!("/{}", segments::file_name(checkpoint::extents(&frozen).next().unwrap().id)));
    store.save(frozen).await.unwrap_err();
    assert!(store.volume.failed().await.contains("the disk lost a write"));
    assert_eq!(contents(&disk.image().after(Crash::PowerCut)).await.unwrap().1.len(), 2);
}

#[tokio::test]
async fn a_segment_that_is_deleted_between_two_writes_is_no_lost_write() {
    let disk = Forgetful::new();
    let store = open(&disk);
    log(&store, 1, 0..3).await;
    for entry in store.log.read(0..3, usize::MAX).await.unwrap() {
        let index = entry.id.unwrap().index;
        store.machine.apply(entry, drop).await.unwrap();
        if index == 1 {
            store.segments.flush().await.unwrap();
        }
    }
    store.segments.remove(store.segments.list().unwrap()[0]).unwrap();
    store.segments.flush().await.unwrap();
    store.sync_segments().await.unwrap();
}

#[tokio::test]
async fn a_bad_frame_is_dropped_only_if_it_can_be_an_unacknowledged_tail() {
    let disk = Forgetful::new();
    let (mut ends, mut marks) = (Vec::new(), Vec::new());
    for indexes in [0..2, 2..3, 3..4] {
        let store = open(&disk);
        log(&store, 1, indexes).await;
        store.log.close().await.unwrap();
        ends.push(read(&disk, LOG).len());
        marks.push(read(&disk, "log/synced"));
    }
    let (whole, unsynced) = (read(&disk, LOG), with_file(&disk, "log/synced", &marks[1]));
    let zeroed =
        |range: std::ops::Range<usize>| [&whole[..range.start], &vec![0; range.len()], &whole[range.end..]].concat();

    for offset in ends[1]..ends[2] {
        for bytes in [whole[..offset].to_vec(), zeroed(offset..ends[2])] {
            assert_eq!(refusal(&with_file(&disk, LOG, &bytes)), (LOG.into(), ends[1] as u64), "it was acknowledged");
            let torn = with_file(&unsynced, LOG, &bytes);
            let reported = verify::verify(&torn.volume()).unwrap().torn_tail.map(|tail| tail.offset as usize);
            assert_eq!(reported, bytes[ends[1]..].iter().any(|&byte| byte != 0).then_some(ends[1]));
            assert_eq!(contents(&torn).await.unwrap().1.len(), 2);
        }
    }
    let unmarked = with_file(&disk, "log/synced", &[]);
    for offset in ends[0]..ends[1] {
        let holed = with_file(&unmarked, LOG, &zeroed(offset..ends[1]));
        assert_eq!(refusal(&holed), (LOG.into(), ends[0] as u64), "a sound frame follows the hole");
    }
}

#[tokio::test]
async fn every_changed_byte_and_every_missing_file_is_found() {
    let disk = filled().await;
    let report = verify::verify(&disk.volume()).unwrap();
    assert_eq!((report.damage, report.log_entries, report.segments), (vec![], 9, 2));

    let mut names = vec![identity::FILE.to_owned(), checkpoint::FILE.to_owned()];
    for directory in [log::DIRECTORY, segments::DIRECTORY] {
        let files = disk.volume().list(directory).unwrap().into_iter().filter(|name| name != "synced");
        names.extend(files.map(|name| format!("{directory}/{name}")));
    }
    assert_eq!(names.len(), 6);
    let found_in = |disk: Forgetful, name: &str| {
        let damage = verify::verify(&disk.volume()).unwrap().damage;
        damage.iter().find(|damage| damage.file.ends_with(name)).map(|damage| damage.offset as usize)
    };
    for name in &names {
        let mut bytes = read(&disk, name);
        for place in 0..bytes.len() {
            bytes[place] ^= 1 << (place % 8);
            assert!(found_in(with_file(&disk, name, &bytes), name).is_some_and(|at| at <= place), "{name} at {place}");
            bytes[place] ^= 1 << (place % 8);
        }
        // Until the log is purged, it can stand in for the checkpoint.
        let without = disk.image().after(Crash::Kill);
        without.volume().remove(name).unwrap();
        match name.as_str() {
            checkpoint::FILE => assert_eq!(contents(&without).await.unwrap().1.len(), 8),
            _ => assert_ne!(verify::verify(&without.volume()).unwrap().damage, [], "{name} is missing"),
        }
    }
}

#[tokio::test]
async fn a_damaged_node_never_comes_back_under_its_old_id() {
    let sound = filled().await;
    let old = identity::load(&sound.volume()).unwrap().unwrap();
    identity::save(&sound.volume(), &Identity { cluster_id: 7, peers: vec!["peer:1".into()], ..old.clone() }).unwrap();
    let damaged = with_file(&sound, LOG, b"garbage");
    damaged.volume().open(LOG).unwrap().unwrap().sync().unwrap();
    let disk = damaged.image().after(Crash::PowerCut);
    Store::set_aside(&disk.volume(), false).unwrap().unwrap();

    for (image, crash) in disk.history().iter().flat_map(|image| CRASHES.map(|crash| (image, crash))) {
        let store = crate::role::open(image.after(crash).volume(), None, false).unwrap();
        let now = store.identity.get();
        assert!(now.node_id != old.node_id && now.rejoining && now.cluster_id == 7, "{now:?}");
    }
}

#[tokio::test]
async fn a_restore_gives_all_of_a_backup_or_no_node() {
    let source = filled().await;
    let (backup, name) = (backup_of(&source).await, Path::new("backup"));
    let (_, records) = contents(&source).await.unwrap();
    let disk = Forgetful::new();
    assert_eq!(backup::restore(&disk.volume(), &backup[..], name).await.unwrap().0.list_after("").count(), 1);
    assert_eq!(contents(&disk.image().after(Crash::PowerCut)).await.unwrap().1, records);

    for (image, crash) in disk.history().iter().flat_map(|image| CRASHES.map(|crash| (image, crash))) {
        let disk = image.after(crash);
        let untouched = disk.volume().open(checkpoint::FILE).unwrap().is_none();
        assert!(untouched || contents(&disk).await.ok().is_none_or(|(_, found)| found == records));
    }
    for place in (0..backup.len()).step_by(7) {
        let mut changed = backup.clone();
        changed[place] ^= 1;
        for bad in [&backup[..place], &changed] {
            let error = backup::restore(&Forgetful::new().volume(), bad, name).await.err().unwrap();
            assert_eq!(Damage::of(&error).unwrap().file, name);
            backup::verify(bad, name).unwrap_err();
        }
    }
    assert_eq!(backup::verify(&backup[..], name).unwrap().segments, 3);
}

#[tokio::test]
async fn an_offline_backup_puts_no_uncommitted_record_in_a_segment() {
    let disk = Forgetful::new();
    let store = open(&disk);
    log(&store, 1, 0..3000).await;
    store.log.close().await.unwrap();
    assert!(backup_of(&disk).await.len() > 1 << 20);
    assert_eq!(disk.volume().list(segments::DIRECTORY).unwrap(), [""; 0]);
}

#[tokio::test]
async fn a_newer_format_is_refused_and_left_alone() {
    let disk = filled().await;
    identity::save(&disk.volume(), &Identity { format_version: FORMAT_VERSION + 1, ..identity::fresh() }).unwrap();
    let steps = disk.steps();
    let error = crate::role::open(disk.volume(), None, true).err().unwrap();
    assert!(error.to_string().contains("has format version 2, and this Tidegate reads 1"), "{error}");
    assert_eq!(disk.steps(), steps);
}
