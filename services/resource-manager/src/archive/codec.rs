//! A job as records of the archive.
//!
//! The payload is a format number and the job's image, compressed, without what its envelope says. A large one is cut
//! into parts.

use bytes::Bytes;
use prost::Message;
use tidegate_proto::internal::archive::v1::{CallSummary, Envelope, Record, Summary};
use tidegate_proto::internal::scheduler::v1::{JobImage, Moment};
use tidegate_proto::tasks::v1::JobKind;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_rpc::call_filter::MAX_CALL_SUMMARIES;

use crate::outcome::call_summary;
use crate::state::job::Job;
use crate::submission::{DEFAULT_QUEUE, digest};
use crate::time::unix_millis;

const FORMAT: u8 = 1;
const PART_BYTES: usize = 1 << 20;
const ID_BYTES: usize = 16;
/// Text that most calls have, which would not compress within one. It is part of the format, so never change it.
const DICTIONARY: &[u8] = b"x-request-id x-forwarded-for traceparent accept-language application/json text/plain \
    Mozilla/5.0 curl/ python-requests/ connect-go/ grpc-node-js/ grpc-java-netty/ grpc-go/1. grpc-dotnet/ tonic/ \
    grpc-status-details-bin localhost:7400 127.0.0.1:7400 backend-1 \
    \n\x14grpc-accept-encoding\x12\x17identity, deflate, gzip\n\x04date\x12\x1d GMT\
    \n\nuser-agent\x12grpc-python/1. grpc-c/.0.0 (linux; chttp2)\n\x0fidempotency-key\x12$";

/// A job on its way to the archive.
pub(crate) struct Departure {
    envelope: Envelope,
    image: JobImage,
}

/// A payload that this release cannot follow.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Undecodable {
    #[error("it was stored by a newer Tidegate; upgrade the resource manager")]
    Newer,
    #[error("its stored form cannot be decoded")]
    Malformed,
}

/// What the archive files a job id under.
pub(crate) fn id_bytes(job_id: &str) -> Bytes {
    let mut id = [0; ID_BYTES];
    match hex::decode_to_slice(job_id, &mut id) {
        Ok(()) => Bytes::copy_from_slice(&id),
        Err(_) => digest(job_id.as_bytes()).slice(..ID_BYTES),
    }
}

pub(crate) fn job_id(envelope: &Envelope) -> String {
    if !envelope.job_id.is_empty() {
        return envelope.job_id.clone();
    }
    // Only the start of a lost job's id may be known, which is all that a lookup needs.
    format!("{:0<digits$}", hex::encode(&envelope.id), digits = 2 * ID_BYTES)
}

/// A summary leaves the default queue out.
pub(crate) fn queue_in_summary(queue: &str) -> String {
    if queue == DEFAULT_QUEUE { String::new() } else { queue.to_owned() }
}

pub(crate) fn queue(summary: &Summary) -> String {
    if summary.queue.is_empty() { DEFAULT_QUEUE.to_owned() } else { summary.queue.clone() }
}

impl Departure {
    /// `name` is what lists show.
    pub(crate) fn of(job: &Job, name: String) -> Self {
        let (header, id) = (&job.header, id_bytes(&job.header.job_id));
        let millis = |moment: Option<Moment>| moment?.time.map(unix_millis);
        let submit_time = millis(header.submitted).unwrap_or(0);
        let summary = Summary {
            expires_at: job.expires_at().unwrap_or(0),
            kind: header.kind,
            state: job.state().into(),
            submit_time,
            caller: header.caller.clone(),
            queue: queue_in_summary(&header.queue),
            tasks: job.counts.to_vec(),
            calls: call_summaries(job),
            undo_state: job.undo_state().into(),
        };
        let envelope = Envelope {
            number: job.number(),
            summary: Some(summary),
            job_id: if hex::encode(&id) == header.job_id { String::new() } else { header.job_id.clone() },
            id,
            key: job.key().map(|key| key.in_archive()).unwrap_or_default(),
            name,
            priority: header.priority,
            schedule: header.schedule.clone(),
            duration_millis: millis(header.ended).map(|end| end - submit_time),
            ..Envelope::default()
        };
        Self { envelope, image: job.image() }
    }

    pub(crate) fn into_records(self) -> Vec<Record> {
        let Self { envelope, mut image } = self;
        if let Some(header) = &mut image.header {
            (header.number, header.job_id, header.caller, header.queue) = Default::default();
            if header.kind() == JobKind::DurableCall
                && let Some(Work::Call(call)) = &mut image.specs[0].work
            {
                (header.digest, call.method, image.destinations[0].backend) = Default::default();
            }
        }
        let encoded = image.encode_to_vec();
        drop(image);
        let mut payload = vec![FORMAT];
        prost::encode_length_delimiter(encoded.len(), &mut payload).expect("a vector grows");
        payload.extend(lz4_flex::block::compress_with_dict(&encoded, DICTIONARY));

        let (payload, mut records) = (Bytes::from(payload), Vec::new());
        let more_parts = ((payload.len() - 1) / PART_BYTES) as u32;
        for part in 1..=more_parts {
            let envelope =
                Envelope { number: envelope.number, part, summary: envelope.summary.clone(), ..Envelope::default() };
            records.push(record(envelope, &payload));
        }
        records.insert(0, record(Envelope { more_parts, ..envelope }, &payload));
        records
    }
}

/// `payload` is that of all its parts together.
pub(crate) fn decode(envelope: &Envelope, payload: &[u8]) -> Result<JobImage, Undecodable> {
    let Some((&FORMAT, mut rest)) = payload.split_first() else { return Err(Undecodable::Newer) };
    let length = prost::decode_length_delimiter(&mut rest).map_err(|_| Undecodable::Malformed)?;
    // LZ4 cannot make anything smaller than this.
    if length > 256 * payload.len() {
        return Err(Undecodable::Malformed);
    }
    let encoded =
        lz4_flex::block::decompress_with_dict(rest, length, DICTIONARY).map_err(|_| Undecodable::Malformed)?;
    // Decoding a slice copies, so that a request that is kept does not pin its reply.
    let mut image = JobImage::decode(&encoded[..]).map_err(|_| Undecodable::Malformed)?;
    let (Some(header), Some(summary)) = (&mut image.header, &envelope.summary) else {
        return Err(Undecodable::Malformed);
    };
    (header.number, header.job_id) = (envelope.number, job_id(envelope));
    (header.caller, header.queue) = (summary.caller.clone(), queue(summary));
    if header.kind() == JobKind::DurableCall {
        let (Some(Work::Call(call)), [destination], [CallSummary { backend, method, .. }]) = (
            image.specs.first_mut().and_then(|spec| spec.work.as_mut()),
            &mut image.destinations[..],
            &summary.calls[..],
        ) else {
            return Err(Undecodable::Malformed);
        };
        (call.method, destination.backend) = (method.clone(), backend.clone());
        if !header.key.is_empty() {
            header.digest = digest(&call.body);
        }
    }
    Ok(image)
}

fn record(envelope: Envelope, payload: &Bytes) -> Record {
    let start = envelope.part as usize * PART_BYTES;
    Record {
        payload: payload.slice(start..payload.len().min(start + PART_BYTES)),
        envelope: Some(envelope),
        damage: String::new(),
    }
}

fn call_summaries(job: &Job) -> Vec<CallSummary> {
    let mut summaries = Vec::new();
    for summary in job.groups.iter().filter_map(|group| call_summary(job, group.tasks.start, true)) {
        if summaries.len() < MAX_CALL_SUMMARIES && !summaries.contains(&summary) {
            summaries.push(summary);
        }
    }
    summaries
}
