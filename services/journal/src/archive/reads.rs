//! Looks jobs up in the index, and reads their records.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tidegate_proto::internal::archive::v1::head::Kind;
use tidegate_proto::internal::archive::v1::*;
use tidegate_rpc::Reason;
use tonic::{Code, Status};

use super::index::Row;
use super::{Archive, partition, record};
use crate::disk::blocking;
use crate::records::unreadable;
use crate::store::Store;

/// An answer takes no more queries once its records are this large.
const ANSWER_BYTES: u64 = 4 << 20;
/// Almost every envelope lies within this much of its record.
const ENVELOPE_BYTES: u32 = 4096;

/// How much of a record to read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    Envelope,
    Whole,
}

impl Archive {
    pub(super) async fn look_up(&self, request: FindRequest) -> Result<FindResponse, Status> {
        let (mut version, request) = (request.version, Arc::new(request));
        loop {
            let request = request.clone();
            let find = move |index: &super::Index| {
                let (mut found, mut bytes) = (Vec::new(), 0);
                for query in &request.queries {
                    let rows = index.find(query, request.now)?;
                    bytes += rows.iter().map(|row| u64::from(row.posting.length)).sum::<u64>();
                    found.push(rows);
                    if bytes >= ANSWER_BYTES {
                        break;
                    }
                }
                Ok(found)
            };
            let found = self.with_index(version, find).await?;
            if let Some(records) = self.read(found.concat(), Extent::Whole).await? {
                let mut records = records.into_iter();
                let matches = found.iter().map(|rows| Matches { records: records.by_ref().take(rows.len()).collect() });
                return Ok(FindResponse { matches: matches.collect() });
            }
            version = self.version();
        }
    }

    pub(super) async fn list(&self, request: ScanRequest) -> Result<ScanResponse, Status> {
        let (mut version, summaries_only, request) = (request.version, request.summaries_only, Arc::new(request));
        loop {
            let request = request.clone();
            let (rows, next) = self.with_index(version, move |index| index.scan(&request)).await?;
            if summaries_only {
                return Ok(ScanResponse { envelopes: rows.iter().map(Row::envelope).collect(), next });
            }
            if let Some(records) = self.read(rows, Extent::Envelope).await? {
                return Ok(ScanResponse {
                    envelopes: records.into_iter().filter_map(|it| it.envelope).collect(),
                    next,
                });
            }
            version = self.version();
        }
    }

    /// One record for each row, or `None` if some partition has been deleted since the rows were looked up.
    pub(super) async fn read(&self, rows: Vec<Row>, extent: Extent) -> Result<Option<Vec<Record>>, Status> {
        if rows.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let store = self.cluster.store.clone();
        let read_all = move || rows.into_iter().map(|row| Ok((read(&store, &row, extent)?, row))).collect();
        let read: Vec<_> = blocking(read_all).await.map_err(|error| unreadable(&error))?;
        let mut records = Vec::with_capacity(read.len());
        for (record, row) in read {
            match record {
                Some(record) => records.push(record),
                None => match self.mend(row, extent).await {
                    Err(status) if status.code() == Code::OutOfRange => return Ok(None),
                    record => records.push(record?),
                },
            }
        }
        Ok(Some(records))
    }

    /// Reads a record again once its block has been fetched from another node, or else says where the damage is.
    async fn mend(&self, row: Row, extent: Extent) -> Result<Record, Status> {
        let Posting { partition, offset, .. } = row.posting;
        let damage = match self.cluster.records.mend(partition::segment(partition), offset).await {
            Err(status) if status.code() != Code::DataLoss => return Err(status),
            outcome => outcome.err().map(|status| status.message().to_owned()),
        };
        let (store, envelope) = (self.cluster.store.clone(), Some(row.envelope()));
        let record = blocking(move || read(&store, &row, extent)).await.map_err(|error| unreadable(&error))?;
        match (record, damage) {
            (Some(record), _) => Ok(record),
            (None, Some(damage)) => Ok(Record { envelope, damage, payload: Bytes::new() }),
            (None, None) => {
                self.fault.send_replace(Some("it points to no record".into()));
                let message = "the index of stored jobs and calls is being built anew; try again";
                Err(Reason::IndexBehind.error(message))
            }
        }
    }
}

/// `None` if the bytes at the row's place are not its record.
fn read(store: &Store, row: &Row, extent: Extent) -> io::Result<Option<Record>> {
    let Posting { partition, offset, length, .. } = row.posting;
    let wanted = if extent == Extent::Envelope { length.min(ENVELOPE_BYTES) } else { length };
    let bytes = store.segments.read_unchecked(partition::segment(partition), offset, wanted as usize)?;
    let (envelope, rest) = match record::head(&bytes) {
        Ok((Kind::Envelope(envelope), rest)) if (envelope.number, envelope.part) == (row.number, row.part) => {
            (envelope, rest)
        }
        _ if wanted < length => return read(store, row, Extent::Whole),
        _ => return Ok(None),
    };
    let payload = match extent {
        Extent::Envelope => Some(Bytes::new()),
        Extent::Whole => record::payload(rest).ok().filter(|_| bytes.len() == length as usize),
    };
    Ok(payload.map(|payload| Record { envelope: Some(envelope), payload, damage: String::new() }))
}
