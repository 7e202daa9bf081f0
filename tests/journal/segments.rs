//! Manifests, segments' URLs, purge and retention.

use std::fs;

use tidegate_proto::journal::v1::*;
use tidegate_test_harness::{Process, TOKEN, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code;

use crate::support::*;

/// The head, in lower case, and the body.
async fn get(server: &Process, path: &str, token: &str, range: &str) -> (String, Vec<u8>) {
    let (mut stream, mut answer) = (TcpStream::connect(&server.address).await.unwrap(), Vec::new());
    let range = if range.is_empty() { String::new() } else { format!("range: bytes={range}\r\n") };
    let head = format!("host: test\r\nauthorization: Bearer {token}\r\n{range}connection: close");
    stream.write_all(format!("GET {path} HTTP/1.1\r\n{head}\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_end(&mut answer).await.unwrap();
    let body = answer.split_off(answer.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
    (String::from_utf8(answer).unwrap().to_lowercase(), body)
}

fn manifest(from_sequence: u64, in_progress_ok: bool) -> GetManifestRequest {
    GetManifestRequest { journal: "j".into(), from_sequence, in_progress_ok }
}

#[tokio::test]
async fn a_segments_url_serves_its_records_and_ranges_on_every_node_and_the_gateway() {
    let site = site();
    let cluster = site.cluster([3, 0, 0, 1], &[]).await;
    let journals = journals(&cluster.gateways[0]);
    create(&journals, "j", 0).await;
    let mut random = fastrand::Rng::with_seed(1);
    let records: Vec<Vec<u8>> = (0..40).map(|size| (0..size * 2000).map(|_| random.u8(..)).collect()).collect();
    append(&journals, "j", 0, &records).await;
    let body: Vec<u8> =
        records.iter().flat_map(|data| [&(data.len() as u32).to_be_bytes(), &data[..]].concat()).collect();
    let segment = eventually("a manifest", async || journals.manifest(manifest(0, true)).await).await.remove(0);
    assert_eq!((segment.in_progress, segment.size_bytes), (true, body.len() as u64));
    append(&journals, "j", 0, &["later records are not in the body of an earlier url"]).await;

    for server in cluster.journals.iter().chain(&cluster.gateways) {
        let fetch = async |range: &str| {
            let answer = async || {
                Some(get(server, &segment.url, TOKEN, range).await).filter(|(head, _)| !head.contains(" 503 "))
            };
            eventually("a leader", async || answer().await.ok_or(())).await
        };
        let (head, whole) = fetch("").await;
        assert!(head.contains(" 200 ") && whole == body, "{head}");
        for (range, part) in
            [("0-0", 0..1), ("1200000-1400000", 1_200_000..1_400_001), ("-5", body.len() - 5..body.len())]
        {
            let (head, bytes) = fetch(range).await;
            assert!(head.contains(&format!("content-range: bytes {}-{}/{}", part.start, part.end - 1, body.len())));
            assert!(head.contains(" 206 ") && bytes == body[part], "{head}");
        }
        assert!(fetch("99999999-").await.0.contains(" 416 "));
        assert!(get(server, &segment.url, "wrong", "").await.0.contains(" 401 "));
        assert!(get(server, "/_tidegate/journal/segments/identity", TOKEN, "").await.0.contains(" 404 "));
    }
}

#[tokio::test]
async fn a_purge_drops_whole_finalized_segments_and_their_space_beside_an_idle_journal() {
    let site = site();
    let node = single(&site, "data").await;
    let journals = journals(&node);
    create(&journals, "idle", 0).await;
    append(&journals, "idle", 0, &["written once"]).await;
    create(&journals, "j", 1 << 20).await;
    for records in [0..6000, 6000..12_000, 12_000..12_010] {
        append(&journals, "j", 0, &numbered(records)).await;
    }
    let listed = async |from, in_progress_ok| {
        let segments = journals.manifest(manifest(from, in_progress_ok)).await?;
        Ok(segments.iter().map(|segment| (segment.first_sequence, segment.last_sequence)).collect::<Vec<_>>())
    };
    assert_eq!(listed(0, false).await.unwrap(), [(1, 6000), (6001, 12_000)]);
    assert_eq!(listed(12_000, true).await.unwrap(), [(6001, 12_000), (12_001, 12_010)]);
    let url = journals.manifest(manifest(0, false)).await.unwrap().remove(0).url;

    assert_eq!(journals.purge("j", 0, 12_000).await.unwrap(), 6001);
    assert_eq!(journals.purge("j", 0, u64::MAX).await.unwrap(), 12_001);
    assert_refused(listed(5, true).await, Code::OutOfRange, "the oldest kept is 12001");
    let purged = ReadRequest { from_sequence: 12_000, ..whole("j") };
    assert_refused(read(&journals, purged).await, Code::OutOfRange, "the oldest kept is 12001");
    assert!(get(&node, &url, TOKEN, "").await.0.contains(" 404 "));
    eventually("the space to be given back", async || {
        let files = ["log", "segments"].map(|directory| files_in(site.path(&format!("data/journal/{directory}"))));
        let bytes: u64 = files.concat().iter().filter_map(|file| fs::metadata(file).ok()).map(|file| file.len()).sum();
        if bytes < 10_000 { Ok(()) } else { Err(bytes) }
    })
    .await;
    assert_eq!(texts(&journals, "j").await, numbered(12_000..12_010));
    assert_eq!(texts(&journals, "idle").await, ["written once"]);
    assert_eq!(journals.finalize("j", 0).await.unwrap().unwrap().last_sequence, 12_010);
    assert_eq!(journals.finalize("j", 0).await.unwrap(), None);
}

#[tokio::test]
async fn retention_drops_the_oldest_by_size_and_then_all_by_age() {
    let site = site();
    let node = single(&site, "data").await;
    let journals = journals(&node);
    create(&journals, "j", 0).await;
    journals.set_retention("j", Retention { max_bytes: 10_000, max_age: None }).await.unwrap();
    for part in numbered(0..200).chunks(5) {
        append(&journals, "j", 0, part).await;
    }
    let info = journals.get("j").await.unwrap();
    assert!((6000..=10_000).contains(&info.size_bytes), "{info:?}");
    assert_eq!(texts(&journals, "j").await, numbered(info.first_sequence as usize - 1..200));

    let max_age = Some(prost_types::Duration { seconds: 0, nanos: 1_000_000 });
    journals.set_retention("j", Retention { max_bytes: 0, max_age }).await.unwrap();
    eventually("the records to expire", async || texts(&journals, "j").await.is_empty().then_some(()).ok_or(())).await;
    assert_eq!(append(&journals, "j", 0, &["sequences go on"]).await, 201);
}
