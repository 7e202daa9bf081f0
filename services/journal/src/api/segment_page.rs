//! Serves a segment's records over plain HTTP.
//!
//! A URL holds the journal's id, the first sequence and the size, so its body never changes, even while the segment grows.

use std::ops::Range;
use std::sync::Arc;

use bytes::BytesMut;
use futures_util::Stream;
use http::header::{ACCEPT_RANGES, ALLOW, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE, X_CONTENT_TYPE_OPTIONS};
use http::{Method, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use tidegate_proto::internal::journal::v1::Position;
use tidegate_proto::journal::v1::Segment;
use tidegate_rpc::{Body, Reason, Request, Response};
use tonic::Status;

use super::range::{self, Wanted};
use crate::cluster::Cluster;
use crate::state::Extent;
use crate::state::block::Blocks;

pub(crate) const PREFIX: &str = "/_tidegate/journal/segments/";

pub(super) fn describe(extent: Extent) -> Segment {
    let Extent { id, end, finalized } = extent;
    Segment {
        first_sequence: id.first_sequence,
        last_sequence: end.sequence - 1,
        in_progress: !finalized,
        url: format!("{PREFIX}{}-{}-{}", id.journal, id.first_sequence, end.body_offset),
        size_bytes: end.body_offset,
    }
}

fn parse(path: &str) -> Option<[u64; 3]> {
    let numbers: Option<Vec<u64>> =
        path.strip_prefix(PREFIX)?.splitn(3, '-').map(|number| number.parse().ok()).collect();
    numbers?.try_into().ok()
}

fn unknown() -> Status {
    Reason::SegmentUnknown.error("there is no such segment, or it was purged; take its url from a new manifest")
}

pub(crate) async fn serve(cluster: Arc<Cluster>, request: Request) -> Result<Response, Status> {
    let (request, _) = request.into_parts();
    let finish =
        |head: http::response::Builder, body| head.body(body).map_err(|error| Status::internal(error.to_string()));
    let head = http::Response::builder().header(ACCEPT_RANGES, "bytes");
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return finish(head.status(StatusCode::METHOD_NOT_ALLOWED).header(ALLOW, "GET, HEAD"), Body::empty());
    }
    let [journal_id, first_sequence, size] = parse(request.uri.path()).ok_or_else(unknown)?;
    let header =
        request.headers.get(RANGE).filter(|_| request.method == Method::GET).and_then(|range| range.to_str().ok());
    let wanted = header.map_or(Wanted::Whole, |header| range::parse(header, size));
    let range = if let Wanted::Part(range) = &wanted { range.clone() } else { 0..size };

    cluster.catch_up_with_leader().await?;
    let found = cluster.store.machine.with_state(|state| {
        let journal = state.list_after("").find(|journal| journal.id() == journal_id)?;
        journal.seek(first_sequence, |block| block.body_offset <= range.start)
    });
    let is_named =
        |extent: &Extent| extent.id.first_sequence == first_sequence && size != 0 && size <= extent.end.body_offset;
    let (extent, start) = found.filter(|(extent, _)| is_named(extent)).ok_or_else(unknown)?;

    let head = match wanted {
        Wanted::Whole => head,
        Wanted::Part(_) => head
            .status(StatusCode::PARTIAL_CONTENT)
            .header(CONTENT_RANGE, format!("bytes {}-{}/{size}", range.start, range.end - 1)),
        Wanted::Unsatisfiable => {
            let head = head.status(StatusCode::RANGE_NOT_SATISFIABLE).header(CONTENT_RANGE, format!("bytes */{size}"));
            return finish(head, Body::empty());
        }
    };
    let head = head
        .header(CONTENT_TYPE, "application/octet-stream")
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(CONTENT_LENGTH, range.end - range.start);
    if request.method == Method::HEAD {
        return finish(head, Body::empty());
    }
    // Read before the headers go, so that damage here is an error with its cause, and not only a body cut short.
    let first = cluster.records.read(extent.id, start.file_offset, extent.end.file_offset).await?;
    finish(head, Body::new(StreamBody::new(body(cluster, extent, start, first, range))))
}

fn body(
    cluster: Arc<Cluster>,
    extent: Extent,
    mut at: Position,
    mut blocks: Blocks,
    range: Range<u64>,
) -> impl Stream<Item = Result<Frame<bytes::Bytes>, Status>> {
    async_stream::try_stream! {
        loop {
            let mut part = BytesMut::new();
            for block in blocks.iter() {
                let within = |offset: u64| offset.saturating_sub(at.body_offset).min(block.body.len() as u64) as usize;
                part.extend_from_slice(&block.body[within(range.start)..within(range.end)]);
                at.body_offset += block.body.len() as u64;
            }
            at.file_offset += blocks.file_bytes();
            if !part.is_empty() {
                yield Frame::data(part.freeze());
            }
            if at.body_offset >= range.end {
                break;
            }
            blocks = cluster.records.read(extent.id, at.file_offset, extent.end.file_offset).await?;
        }
    }
}
