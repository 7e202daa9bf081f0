//! What the API promises, on one node.

use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_client::journal::{MAX_APPEND_BYTES, MAX_APPEND_RECORDS, is_fenced};
use tidegate_proto::journal::v1::*;
use tidegate_test_harness::{eventually, within_patience};
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_name_is_data_and_never_a_path() {
    let site = site();
    let node = single(&site, "data").await;
    let journals = journals(&node);
    for bad in ["", "a/b", "../up", &"é".repeat(128)] {
        assert_refused(journals.ensure(bad).await, Code::InvalidArgument, "the journal's name");
        assert_refused(journals.append_one(bad, "x").await, Code::InvalidArgument, "the journal's name");
        assert_refused(read(&journals, whole(bad)).await, Code::InvalidArgument, "the journal's name");
    }
    let names = ["\0\n", ".", "..", "A", "a", &"x".repeat(255), "日誌"];
    for name in names {
        create(&journals, name, 0).await;
        assert_eq!(append(&journals, name, 0, &[name]).await, 1);
    }
    let mut page = ListJournalsRequest { page_size: 1, ..Default::default() };
    for name in names {
        assert_eq!(texts(&journals, name).await, [name]);
        let listed = stub(&node).list_journals(page.clone()).await.unwrap().into_inner();
        assert_eq!(listed.journals[0].journal, name);
        page.page_token = listed.next_page_token;
    }
    assert_eq!(page.page_token, "");
    let again = CreateJournalRequest { journal: "a".into(), ..Default::default() };
    assert_refused(journals.create(again).await, Code::AlreadyExists, "exists already");
    assert_refused(journals.append_one("b", "x").await, Code::NotFound, "there is no journal \"b\"");
}

#[tokio::test]
async fn an_append_may_reach_its_limits_but_not_pass_them() {
    let site = site();
    let mut node = single(&site, "data").await;
    let journals = journals(&node);
    create(&journals, "j", 0).await;
    let largest: Vec<u8> = (0..251).collect::<Vec<u8>>().repeat(MAX_APPEND_BYTES / 251 + 1)[..MAX_APPEND_BYTES].into();
    for (refused, words) in [
        (request("j", 0, &[""; 0]), "no records"),
        (request("j", 0, &[&largest[..], b"x"]), "the limit is 8388608"),
        (request("j", 0, &vec![""; MAX_APPEND_RECORDS + 1]), "the limit is 65536"),
        (AppendRequest { request_id: "x".repeat(257), ..request("j", 0, &[""]) }, "request_id has 257 bytes"),
    ] {
        assert_refused(journals.append(refused).await, Code::InvalidArgument, words);
    }
    assert_eq!(append(&journals, "j", 0, &[&largest]).await, 1);
    assert_eq!(append(&journals, "j", 0, &vec![""; MAX_APPEND_RECORDS]).await, 2);

    node.restart().await;
    let records = eventually("a read", async || read(&journals, whole("j")).await).await;
    assert!(records.len() == 1 + MAX_APPEND_RECORDS && records[0].data == largest);
    assert!(
        records[1..].iter().zip(2..).all(|(record, sequence)| record.sequence == sequence && record.data.is_empty())
    );
}

#[tokio::test]
async fn epochs_and_request_ids_outlast_a_kill_and_a_stop() {
    let site = site();
    let mut node = single(&site, "data").await;
    let journals = journals(&node);
    create(&journals, "j", 0).await;
    let first = AppendRequest { request_id: "first".into(), expected_sequence: 1, ..request("j", 0, &["a", "b"]) };
    let answer = journals.append(first.clone()).await.unwrap();
    let takeover = NewEpochRequest { journal: "j".into(), request_id: "takeover".into() };

    for gracefully in [false, true, false] {
        let granted = stub(&node).new_epoch(takeover.clone()).await.unwrap().into_inner();
        assert_eq!(granted, NewEpochResponse { epoch: 1, last_sequence: 2 });
        assert_eq!(journals.append(first.clone()).await.unwrap(), answer, "a fenced writer learns what went in");
        assert!(is_fenced(&journals.append_one("j", "late").await.unwrap_err()));
        assert!(is_fenced(&journals.finalize("j", 0).await.unwrap_err()));
        assert!(is_fenced(&journals.purge("j", 0, 9).await.unwrap_err()));
        assert_refused(journals.append(request("j", 2, &["c"])).await, Code::FailedPrecondition, "has not begun");
        let reused = AppendRequest { request_id: "first".into(), ..request("j", 1, &["ab", ""]) };
        assert_refused(journals.append(reused).await, Code::InvalidArgument, "was used for other records");
        let misplaced = AppendRequest { expected_sequence: 2, ..request("j", 1, &["c"]) };
        assert_refused(journals.append(misplaced).await, Code::Aborted, "the next sequence of \"j\" is 3");
        assert!(!gracefully || node.stop().await.success());
        node.restart().await;
        assert_eq!(texts(&journals, "j").await, ["a", "b"]);
    }
}

#[tokio::test]
async fn a_stream_appends_in_order_and_nothing_after_its_first_failure() {
    let site = site();
    let node = single(&site, "data").await;
    for (journal, bad, code) in [
        ("fenced", request("fenced", 7, &["x"]), Code::FailedPrecondition),
        ("malformed", request("malformed", 0, &[""; 0]), Code::InvalidArgument),
    ] {
        create(&journals(&node), journal, 0).await;
        let mut requests: Vec<_> = numbered(0..600).iter().map(|record| request(journal, 0, &[record])).collect();
        requests[500] = bad;
        let answers = stub(&node).append_stream(stream::iter(requests).map(streamed)).await.unwrap();
        let mut answers: Vec<_> = answers.into_inner().map_ok(|answer| answer.first_sequence).collect().await;
        assert_eq!(answers.pop().unwrap().unwrap_err().code(), code);
        assert!(answers.into_iter().map(Result::unwrap).eq(1..=500));
        assert_eq!(texts(&journals(&node), journal).await, numbered(0..500));
    }
}

#[tokio::test]
async fn a_read_starts_and_ends_anywhere_and_a_follower_sees_all_until_the_journal_is_deleted() {
    let site = site();
    let node = single(&site, "data").await;
    let journals = journals(&node);
    create(&journals, "j", 2 << 20).await;
    let mut follower = journals.read(ReadRequest { follow: true, from_sequence: 14_999, ..whole("j") });
    let all = numbered(0..15_000);
    for part in all.chunks(1000) {
        append(&journals, "j", 0, part).await;
    }
    for (from_sequence, limit, expected) in [
        (0, 2, 0..2),
        (1000, 2, 999..1001),
        (7777, 5000, 7776..12_776),
        (15_000, 9, 14_999..15_000),
        (u64::MAX, 9, 0..0),
    ] {
        let records = read(&journals, ReadRequest { from_sequence, limit, ..whole("j") }).await.unwrap();
        assert!(records.iter().map(|record| record.sequence as usize - 1).eq(expected.clone()));
        assert!(records.iter().map(|record| &record.data).eq(&all[expected]));
    }
    let mut next = async || within_patience("the follower", follower.next()).await.unwrap();
    assert_eq!(next().await.unwrap().len(), 2);
    append(&journals, "j", 0, &["new"]).await;
    assert_eq!(next().await.unwrap(), [Record { sequence: 15_001, data: "new".into() }]);
    journals.delete("j").await.unwrap();
    create(&journals, "j", 0).await;
    assert_refused(next().await, Code::NotFound, "there is no journal");
    assert_eq!(append(&journals, "j", 0, &["anew"]).await, 1);
}
