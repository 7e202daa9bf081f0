//! The calls that change a journal.

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use tidegate_proto::internal::journal::v1::Write;
use tidegate_proto::internal::journal::v1::write::Change;
use tidegate_proto::journal::v1::*;
use tidegate_rpc::Reason;
use tonic::{Result, Status, Streaming};

use super::{Journals, check, segment_page};
use crate::state::{Outcome, Owner};

/// What a stream has sent by the time its last appends commit goes into one entry, up to this much.
const STREAM_GROUP_BYTES: usize = 1 << 20;

impl Journals {
    pub(super) async fn create(&self, request: CreateJournalRequest) -> Result<CreateJournalResponse> {
        let Outcome::Described(info) = self.write(Change::Create(request)).await? else { return Err(mismatch()) };
        Ok(CreateJournalResponse { info: Some(*info) })
    }

    pub(super) async fn retain(&self, request: SetRetentionRequest) -> Result<SetRetentionResponse> {
        let Outcome::Described(info) = self.write(Change::SetRetention(request)).await? else { return Err(mismatch()) };
        Ok(SetRetentionResponse { info: Some(*info) })
    }

    pub(super) async fn delete(&self, request: DeleteJournalRequest) -> Result<DeleteJournalResponse> {
        self.write(Change::Delete(request)).await.map(|_| DeleteJournalResponse {})
    }

    pub(super) async fn fence(&self, request: NewEpochRequest) -> Result<NewEpochResponse> {
        let Outcome::Epoch(response) = self.write(Change::NewEpoch(request)).await? else { return Err(mismatch()) };
        Ok(response)
    }

    pub(super) async fn add(&self, request: AppendRequest) -> Result<AppendResponse> {
        appended(self.write(Change::Append(request)).await?)
    }

    pub(super) async fn finalize(&self, request: FinalizeSegmentRequest) -> Result<FinalizeSegmentResponse> {
        let Outcome::Finalized(extent) = self.write(Change::Finalize(request)).await? else { return Err(mismatch()) };
        Ok(FinalizeSegmentResponse { segment: extent.map(segment_page::describe) })
    }

    pub(super) async fn drop_before(&self, request: PurgeRequest) -> Result<PurgeResponse> {
        let Outcome::Purged(first_sequence) = self.write(Change::Purge(request)).await? else { return Err(mismatch()) };
        Ok(PurgeResponse { first_sequence })
    }

    /// One group is committed at a time, and within it a failure skips the rest, so nothing follows a failure.
    pub(super) fn add_all(
        self,
        requests: Streaming<AppendStreamRequest>,
    ) -> BoxStream<'static, Result<AppendStreamResponse>> {
        let mut requests = requests.fuse();
        Box::pin(async_stream::try_stream! {
            while let Some(first) = requests.next().await {
                let (mut group, mut bytes, mut next, mut failure) = (Vec::new(), 0, Some(first), None);
                while let Some(request) = next.take() {
                    match request.and_then(|request| self.prepare(Change::Append(unary(request)), !group.is_empty())) {
                        Ok(write) => {
                            bytes += write.encoded_len();
                            group.push(write);
                            next = (bytes < STREAM_GROUP_BYTES).then(|| requests.next().now_or_never()).flatten().flatten();
                        }
                        Err(status) => failure = Some(status),
                    }
                }
                for answer in self.cluster.proposer.submit(group).await? {
                    let AppendResponse { first_sequence, last_sequence } = appended(answer?)?;
                    yield AppendStreamResponse { first_sequence, last_sequence };
                }
                failure.map_or(Ok(()), Err)?;
            }
        })
    }

    async fn write(&self, change: Change) -> Result<Outcome> {
        let answers = self.cluster.proposer.submit(vec![self.prepare(change, false)?]).await?;
        Ok(answers.into_iter().next().ok_or_else(mismatch)??)
    }

    fn prepare(&self, change: Change, chained: bool) -> Result<Write> {
        check::change(&change)?;
        Ok(Write { system: self.owner == Owner::System, chained, change: Some(change) })
    }
}

fn unary(request: AppendStreamRequest) -> AppendRequest {
    let AppendStreamRequest { journal, epoch, records, request_id, expected_sequence } = request;
    AppendRequest { journal, epoch, records, request_id, expected_sequence }
}

fn appended(outcome: Outcome) -> Result<AppendResponse> {
    if let Outcome::Appended(response) = outcome { Ok(response) } else { Err(mismatch()) }
}

fn mismatch() -> Status {
    Reason::AnswerMismatched.error("the write was answered as one of another kind; report this bug")
}
