//! Appends to and reads journals.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use prost::Message;
use tidegate_proto::internal::journal::v1::system_journal_service_server;
use tidegate_proto::journal::v1::journal_admin_service_client::JournalAdminServiceClient;
use tidegate_proto::journal::v1::*;
use tidegate_rpc::{Backoff, Channel, Class, Idempotent, MAX_MESSAGE_BYTES, Reason, random_id, retry};
pub use tidegate_rpc::{MAX_APPEND_BYTES, MAX_APPEND_RECORDS};
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

/// The service of users' journals.
pub const SERVICE: &str = journal_service_server::SERVICE_NAME;
/// The service of the roles' own journals, which users cannot see.
#[doc(hidden)]
pub const SYSTEM_SERVICE: &str = system_journal_service_server::SERVICE_NAME;

/// How long a broken read keeps trying to go on.
const RESUME_LIMIT: Duration = Duration::from_secs(30);

/// Whether a write was refused because another writer has taken a newer epoch.
pub fn is_fenced(status: &Status) -> bool {
    Reason::of(status) == Some(Reason::EpochFenced)
}

/// The journals behind one channel, whose deadline and `wait_for_ready` apply to every call.
#[derive(Clone)]
pub struct Journals {
    channel: Channel,
    service: &'static str,
}

impl crate::Client {
    /// Users' journals.
    pub fn journals(&self) -> Journals {
        Journals::new(self.channel(SERVICE))
    }

    /// The journal's nodes, and its backups.
    pub fn journal_admin(&self) -> JournalAdminServiceClient<Channel> {
        JournalAdminServiceClient::new(self.channel(journal_admin_service_server::SERVICE_NAME))
    }
}

impl Journals {
    /// Users' journals, over a channel to [`SERVICE`].
    pub fn new(channel: Channel) -> Self {
        Self { channel, service: SERVICE }
    }

    /// The roles' own journals, over a channel to [`SYSTEM_SERVICE`]. They cannot be listed or deleted, and have no
    /// manifest or retention.
    #[doc(hidden)]
    pub fn system(channel: Channel) -> Self {
        Self { channel, service: SYSTEM_SERVICE }
    }

    /// Makes a journal. Fails with `AlreadyExists` if another call made it.
    pub async fn create(&self, mut request: CreateJournalRequest) -> Result<JournalInfo, Status> {
        fill_id(&mut request.request_id);
        let response: CreateJournalResponse = self.repeatable("CreateJournal", request).await?;
        Ok(response.info.unwrap_or_default())
    }

    /// Makes a journal with the default settings, unless it exists.
    pub async fn ensure(&self, journal: &str) -> Result<(), Status> {
        match self.create(CreateJournalRequest { journal: journal.into(), ..Default::default() }).await {
            Err(status) if status.code() != Code::AlreadyExists => Err(status),
            _ => Ok(()),
        }
    }

    /// A journal's state, with every write that was acknowledged before this call.
    pub async fn get(&self, journal: &str) -> Result<JournalInfo, Status> {
        let request = GetJournalRequest { journal: journal.into() };
        let response: GetJournalResponse = self.repeatable("GetJournal", request).await?;
        Ok(response.info.unwrap_or_default())
    }

    /// Every journal, in order of name.
    pub async fn list(&self) -> Result<Vec<JournalInfo>, Status> {
        let (mut journals, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = ListJournalsRequest { page_size: 0, page_token };
            let page: ListJournalsResponse = self.repeatable("ListJournals", request).await?;
            journals.extend(page.journals);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(journals);
            }
        }
    }

    /// Replaces a journal's retention.
    pub async fn set_retention(&self, journal: &str, retention: Retention) -> Result<JournalInfo, Status> {
        let request = SetRetentionRequest { journal: journal.into(), retention: Some(retention) };
        let response: SetRetentionResponse = self.repeatable("SetRetention", request).await?;
        Ok(response.info.unwrap_or_default())
    }

    /// Removes a journal and its records.
    pub async fn delete(&self, journal: &str) -> Result<(), Status> {
        let request = Request::new(DeleteJournalRequest { journal: journal.into() });
        self.unary("DeleteJournal", request).await.map(|DeleteJournalResponse {}| ())
    }

    /// Fences every earlier writer.
    pub async fn new_epoch(&self, journal: &str) -> Result<NewEpochResponse, Status> {
        self.repeatable("NewEpoch", NewEpochRequest { journal: journal.into(), request_id: random_id() }).await
    }

    /// Adds records, once, even across a failover: a request with no id is given one.
    ///
    /// After `Unavailable` or `DeadlineExceeded` the outcome is unknown. To find out, set the id yourself and repeat.
    pub async fn append(&self, mut request: AppendRequest) -> Result<AppendResponse, Status> {
        fill_id(&mut request.request_id);
        self.repeatable("Append", request).await
    }

    /// Adds one record to a journal that has no epochs, and returns its sequence.
    pub async fn append_one(&self, journal: &str, record: impl Into<Bytes>) -> Result<u64, Status> {
        let request = AppendRequest { journal: journal.into(), records: vec![record.into()], ..Default::default() };
        Ok(self.append(request).await?.first_sequence)
    }

    /// Batches of records, with no gap or repeat. If its node fails, the stream goes on from another.
    pub fn read(&self, mut request: ReadRequest) -> BoxStream<'static, Result<Vec<Record>, Status>> {
        let journals = self.clone();
        Box::pin(async_stream::try_stream! {
            let mut stream = journals.open(request.clone()).await?;
            loop {
                match stream.message().await {
                    Ok(None) => break,
                    Ok(Some(ReadResponse { records })) => {
                        let complete = request.limit != 0 && request.limit <= records.len() as u64;
                        request.limit = request.limit.saturating_sub(records.len() as u64);
                        request.from_sequence = records.last().map_or(request.from_sequence, |last| last.sequence + 1);
                        yield records;
                        if complete {
                            break;
                        }
                    }
                    Err(status) if status.code() == Code::Unavailable => stream = journals.reopen(&request).await?,
                    Err(status) => Err(status)?,
                }
            }
        })
    }

    /// Ends the segment in progress and returns it, if there was one.
    ///
    /// It is not retried once it may have run: a repeat would return nothing, or end the next segment too.
    pub async fn finalize(&self, journal: &str, epoch: u64) -> Result<Option<Segment>, Status> {
        let request = FinalizeSegmentRequest { journal: journal.into(), epoch };
        let response: FinalizeSegmentResponse = self.unary("FinalizeSegment", Request::new(request)).await?;
        Ok(response.segment)
    }

    /// Every segment that the request asks for, oldest first.
    pub async fn manifest(&self, mut request: GetManifestRequest) -> Result<Vec<Segment>, Status> {
        let mut segments = Vec::new();
        loop {
            let page: GetManifestResponse = self.repeatable("GetManifest", request.clone()).await?;
            segments.extend(page.segments);
            request.from_sequence = page.next_sequence;
            if page.next_sequence == 0 {
                return Ok(segments);
            }
        }
    }

    /// Drops the finalized segments that lie wholly before a sequence, and returns the oldest record kept.
    pub async fn purge(&self, journal: &str, epoch: u64, before_sequence: u64) -> Result<u64, Status> {
        let request = PurgeRequest { journal: journal.into(), epoch, before_sequence };
        let response: PurgeResponse = self.repeatable("Purge", request).await?;
        Ok(response.first_sequence)
    }

    async fn open(&self, request: ReadRequest) -> Result<Streaming<ReadResponse>, Status> {
        let mut grpc = ready(self.channel.clone().class(Class::Bulk)).await?;
        Ok(grpc.server_streaming(Request::new(request), self.path("Read"), ProstCodec::default()).await?.into_inner())
    }

    async fn reopen(&self, request: &ReadRequest) -> Result<Streaming<ReadResponse>, Status> {
        // Or a stream that breaks at once would be opened again with no pause.
        Backoff::between_roles().wait().await;
        let journals = Self { channel: self.channel.clone().without_repeats(), service: self.service };
        retry::persist(RESUME_LIMIT, &[Code::Unavailable], || journals.open(request.clone())).await
    }

    async fn repeatable<Q, A>(&self, method: &str, message: Q) -> Result<A, Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let mut request = Request::new(message);
        request.extensions_mut().insert(Idempotent);
        self.unary(method, request).await
    }

    async fn unary<Q, A>(&self, method: &str, request: Request<Q>) -> Result<A, Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let mut grpc = ready(self.channel.clone()).await?;
        Ok(grpc.unary(request, self.path(method), ProstCodec::default()).await?.into_inner())
    }

    fn path(&self, method: &str) -> PathAndQuery {
        format!("/{}/{method}", self.service).try_into().expect("service and method names are valid in a path")
    }
}

async fn ready(channel: Channel) -> Result<Grpc<Channel>, Status> {
    let mut grpc = Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.ready().await?;
    Ok(grpc)
}

fn fill_id(request_id: &mut String) {
    if request_id.is_empty() {
        *request_id = random_id();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tidegate_proto::handshake::v1::Role;
    use tidegate_rpc::auth::Access;
    use tidegate_rpc::{Listener, Node, Server};

    use super::*;

    #[tokio::test]
    async fn a_finalize_that_may_have_run_is_not_sent_again() {
        let listener = Listener::bind(&"127.0.0.1:0".parse().unwrap()).await.unwrap();
        let (address, calls) = (listener.address().clone(), Arc::new(AtomicUsize::new(0)));
        let (node, counted) = (Node::new("test", address.clone(), None), calls.clone());
        let server = Server::new(&node, Role::Journal, "n1").service_fn(SERVICE, Access::Open, move |_| {
            counted.fetch_add(1, Ordering::Relaxed);
            async { Err(Status::unavailable("the outcome is unknown")) }
        });
        tokio::spawn(server.serve(listener));

        let failure = crate::Client::new([address], None).journals().finalize("j", 0).await.unwrap_err();
        assert_eq!((failure.code(), calls.load(Ordering::Relaxed)), (Code::Unavailable, 1));
    }
}
