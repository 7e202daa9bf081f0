//! The state beside a model that simply keeps every record.

use std::collections::HashMap;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidegate_proto::internal::journal::v1::{Expire, Write};
use tidegate_proto::journal::v1::*;

use super::block::Blocks;
use super::*;
use crate::limits::{MIN_SEGMENT_BYTES, REQUESTS_PER_JOURNAL};

pub(crate) fn batch(time: u64, changes: impl IntoIterator<Item = Change>) -> Batch {
    Batch {
        time,
        writes: changes.into_iter().map(|change| Write { change: Some(change), ..Write::default() }).collect(),
    }
}

pub(crate) fn create(journal: &str) -> Change {
    let (journal, segment_bytes) = (journal.into(), MIN_SEGMENT_BYTES);
    Change::Create(CreateJournalRequest { journal, segment_bytes, ..Default::default() })
}

pub(crate) fn append(journal: &str, records: &[&str]) -> Change {
    let records = records.iter().map(|record| Bytes::copy_from_slice(record.as_bytes())).collect();
    Change::Append(AppendRequest { journal: journal.into(), records, ..Default::default() })
}

fn identified(journal: &str, id: usize) -> Change {
    let (journal, records) = (journal.into(), vec![Bytes::new()]);
    Change::Append(AppendRequest { journal, records, request_id: id.to_string(), ..Default::default() })
}

fn apply(state: &mut State, time: u64, change: Change) -> Answer {
    state.apply(batch(time, [change]), &mut Effects::default()).remove(0)
}

fn retain(journal: &str, max_bytes: u64, seconds: i64) -> Change {
    let retention = Some(Retention { max_bytes, max_age: Some(prost_types::Duration { seconds, nanos: 0 }) });
    Change::SetRetention(SetRetentionRequest { journal: journal.into(), retention })
}

fn at(first_sequence: u64) -> Answer {
    Ok(Outcome::Appended(AppendResponse { first_sequence, last_sequence: first_sequence }))
}

#[derive(Default)]
struct Model {
    epoch: u64,
    records: Vec<Bytes>,
    requests: HashMap<String, (Vec<Bytes>, AppendResponse)>,
    /// No record from here on may be dropped, unless there was a retention.
    purged_before: u64,
}

impl Model {
    fn append(&mut self, request: AppendRequest) -> Option<AppendResponse> {
        let next = self.records.len() as u64 + 1;
        if let Some((records, response)) = self.requests.get(&request.request_id) {
            return (*records == request.records).then_some(*response);
        } else if request.epoch != self.epoch || ![0, next].contains(&request.expected_sequence) {
            return None;
        }
        self.records.extend(request.records.clone());
        let response = AppendResponse { first_sequence: next, last_sequence: self.records.len() as u64 };
        self.requests
            .extend((!request.request_id.is_empty()).then_some((request.request_id, (request.records, response))));
        Some(response)
    }
}

fn changes() -> impl Strategy<Value = Change> {
    let (name, epoch) = (|| "[ab]", || prop_oneof![4 => Just(0), 1 => 1..3_u64]);
    let record =
        prop::sample::select(&[0, 1, 300, 1100][..]).prop_map(|length| Bytes::from(vec![length as u8; length]));
    let append = (name(), epoch(), vec(record, 1..3), "[a-k]?", prop_oneof![5 => Just(0), 1 => 1..6_u64]);
    prop_oneof![
        40 => append.prop_map(|(journal, epoch, records, request_id, expected_sequence)| {
            Change::Append(AppendRequest { journal, epoch, records, request_id, expected_sequence })
        }),
        8 => name().prop_map(|name| create(&name)),
        1 => name().prop_map(|journal| Change::Delete(DeleteJournalRequest { journal })),
        1 => name().prop_map(|journal| Change::NewEpoch(NewEpochRequest { journal, request_id: String::new() })),
        4 => (name(), epoch()).prop_map(|(journal, epoch)| Change::Finalize(FinalizeSegmentRequest { journal, epoch })),
        4 => (name(), epoch(), 0..12_u64).prop_map(|(journal, epoch, before_sequence)| {
            Change::Purge(PurgeRequest { journal, epoch, before_sequence })
        }),
        1 => (name(), 0..4000_u64, 0..20_i64).prop_map(|(name, bytes, seconds)| retain(&name, bytes, seconds)),
        2 => Just(Change::Expire(Expire {})),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn the_files_hold_what_the_model_does_and_a_checkpoint_loses_nothing(changes in vec(changes(), 0..80)) {
        let (mut state, mut reloaded) = (State::default(), State::default());
        let (mut models, mut files) = (BTreeMap::<String, Model>::new(), HashMap::<SegmentId, Vec<u8>>::new());
        for (change, time) in changes.into_iter().zip((0..).step_by(1000)) {
            let mut effects = Effects::default();
            let answer = state.apply(batch(time, [change.clone()]), &mut effects).remove(0);
            prop_assert_eq!(&apply(&mut reloaded, time, change.clone()), &answer);
            reloaded = State::load(&reloaded.store());
            prop_assert_eq!((state.store(), state.segments, state.requests), (reloaded.store(), reloaded.segments, reloaded.requests));
            for Addition { segment, offset, blocks } in effects.additions {
                let file = files.entry(segment).or_default();
                prop_assert_eq!(file.len() as u64, offset);
                file.extend(blocks);
            }
            match change {
                Change::Append(request) => {
                    let expected = models.get_mut(&request.journal).and_then(|model| model.append(request));
                    prop_assert_eq!(answer.ok(), expected.map(Outcome::Appended));
                }
                Change::Create(request) => {
                    prop_assert_eq!(answer.is_err(), models.contains_key(&request.journal));
                    models.entry(request.journal).or_default();
                }
                Change::Delete(request) => prop_assert_eq!(answer.is_ok(), models.remove(&request.journal).is_some()),
                Change::NewEpoch(request) => {
                    if let Some(model) = models.get_mut(&request.journal) {
                        model.epoch += 1;
                    }
                }
                Change::Purge(request) => {
                    let model = models.get_mut(&request.journal).filter(|model| model.epoch == request.epoch);
                    prop_assert_eq!(answer.is_ok(), model.is_some());
                    if let Some(model) = model {
                        model.purged_before = model.purged_before.max(request.before_sequence);
                    }
                }
                Change::SetRetention(request) => {
                    if let Some(model) = models.get_mut(&request.journal) {
                        model.purged_before = u64::MAX;
                    }
                }
                Change::Finalize(_) | Change::Expire(_) => {}
            }
        }

        for id in state.dropped(files.keys().copied().collect()) {
            files.remove(&id);
        }
        prop_assert_eq!(files.len(), state.extents().count());
        for (name, model) in models {
            let journal = state.get(Owner::User, &name).unwrap();
            let blocks = journal.extents(0).map(|extent| Blocks::check(files[&extent.id].clone().into(), 0).unwrap());
            let kept: Vec<Record> = blocks.flat_map(|all| all.iter().flat_map(|block| block.records()).collect::<Vec<_>>()).collect();
            let all = model.records.into_iter().zip(1..).map(|(data, sequence)| Record { sequence, data });
            prop_assert!(journal.first_sequence() <= model.purged_before.max(1));
            prop_assert_eq!(journal.info().size_bytes, kept.iter().map(|record| 4 + record.data.len() as u64).sum::<u64>());
            prop_assert_eq!(kept, all.skip(journal.first_sequence() as usize - 1).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_journal_remembers_exactly_its_window_of_request_ids() {
    let mut state = State::default();
    let appends = (0..=REQUESTS_PER_JOURNAL).map(|id| identified("j", id));
    state.apply(batch(0, [create("j")].into_iter().chain(appends)), &mut Effects::default());
    assert_eq!(apply(&mut state, 0, identified("j", 1)), at(2));
    assert_eq!(apply(&mut state, 0, identified("j", 0)), at(REQUESTS_PER_JOURNAL as u64 + 2));
}

#[test]
fn a_busy_journal_does_not_make_a_quiet_one_forget() {
    let mut state = State::default();
    for (name, count) in [("quiet", 3), ("busy", 100), ("busier", 200)] {
        let appends = (0..count).map(|id| identified(name, id));
        state.apply(batch(0, [create(name)].into_iter().chain(appends)), &mut Effects::default());
    }
    state.forget_requests(23);
    assert_eq!(state.all().map(|journal| journal.requests.len()).collect::<Vec<_>>(), [10, 10, 3]);
}

#[test]
fn age_drops_a_segment_only_once_its_newest_record_is_too_old() {
    let mut state = State::default();
    state.apply(batch(1000, [create("j"), retain("j", 0, 10), append("j", &["old"])]), &mut Effects::default());
    apply(&mut state, 9000, append("j", &["new"])).unwrap();
    for (now, overdue, oldest) in [(11_000, false, 1), (11_001, true, 1), (19_000, false, 1), (19_001, true, 3)] {
        assert_eq!(state.is_overdue(now), overdue, "at {now}");
        apply(&mut state, now, Change::Expire(Expire {})).unwrap();
        assert_eq!(state.get(Owner::User, "j").unwrap().first_sequence(), oldest, "at {now}");
    }
}

#[test]
fn a_file_that_the_state_has_not_reached_is_not_taken_for_dropped() {
    let mut state = State::default();
    apply(&mut state, 0, create("j")).unwrap();
    let ahead = [(1, 1), (1, 9), (2, 1)].map(|(journal, first_sequence)| SegmentId { journal, first_sequence });
    assert_eq!(state.dropped(ahead.into()), []);
}

#[test]
fn users_cannot_crowd_out_or_reach_the_journals_of_the_roles() {
    let mut state = State::default();
    state.apply(batch(0, (0..MAX_JOURNALS).map(|number| create(&number.to_string()))), &mut Effects::default());
    assert_eq!(apply(&mut state, 0, create("jobs")), Err(Refusal::TooManyJournals));
    assert!(state.change(Owner::System, create("jobs"), 0, &mut Effects::default()).is_ok());
    assert_eq!(apply(&mut state, 0, append("jobs", &["x"])), Err(Refusal::Unknown("jobs".into())));
}

#[test]
fn a_repeated_new_epoch_gets_the_same_answer_after_appends_and_a_checkpoint() {
    let mut state = State::default();
    state.apply(batch(0, [create("j"), append("j", &["before"])]), &mut Effects::default());
    let takeover = Change::NewEpoch(NewEpochRequest { journal: "j".into(), request_id: "id".into() });
    let granted = Ok(Outcome::Epoch(NewEpochResponse { epoch: 1, last_sequence: 1 }));
    assert_eq!(apply(&mut state, 0, takeover.clone()), granted);
    let after = AppendRequest { journal: "j".into(), epoch: 1, records: vec![Bytes::new()], ..Default::default() };
    assert_eq!(apply(&mut state, 0, Change::Append(after)), at(2));
    assert_eq!(apply(&mut State::load(&state.store()), 0, takeover), granted);
}
