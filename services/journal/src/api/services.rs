//! The two gRPC faces of [`Journals`].

use futures_util::stream::BoxStream;
use tidegate_proto::internal::journal::v1::system_journal_service_server::SystemJournalService;
use tidegate_proto::journal::v1::journal_service_server::JournalService;
use tidegate_proto::journal::v1::*;
use tonic::{Request, Response, Result, Streaming};

use super::Journals;

/// The methods that write to the log.
pub(crate) fn leader_only_methods() -> [&'static str; 16] {
    [
        "/tidegate.journal.v1.JournalService/CreateJournal",
        "/tidegate.journal.v1.JournalService/SetRetention",
        "/tidegate.journal.v1.JournalService/DeleteJournal",
        "/tidegate.journal.v1.JournalService/NewEpoch",
        "/tidegate.journal.v1.JournalService/Append",
        "/tidegate.journal.v1.JournalService/AppendStream",
        "/tidegate.journal.v1.JournalService/FinalizeSegment",
        "/tidegate.journal.v1.JournalService/Purge",
        "/tidegate.journal.v1.JournalAdminService/AddNode",
        "/tidegate.journal.v1.JournalAdminService/RemoveNode",
        "/tidegate.internal.journal.v1.SystemJournalService/CreateJournal",
        "/tidegate.internal.journal.v1.SystemJournalService/NewEpoch",
        "/tidegate.internal.journal.v1.SystemJournalService/Append",
        "/tidegate.internal.journal.v1.SystemJournalService/FinalizeSegment",
        "/tidegate.internal.journal.v1.SystemJournalService/Purge",
        "/tidegate.internal.journal.v1.PeerService/Join",
    ]
}

/// Implements a service by passing each unary method to one of [`Journals`], with `Read` and any other items.
macro_rules! serve {
    ($service:ident { $($method:ident($request:ty) -> $response:ty = $handler:ident;)* } $($other:tt)*) => {
        #[tonic::async_trait]
        impl $service for Journals {
            $(async fn $method(&self, request: Request<$request>) -> Result<Response<$response>> {
                self.$handler(request.into_inner()).await.map(Response::new)
            })*

            type ReadStream = BoxStream<'static, Result<ReadResponse>>;

            async fn read(&self, request: Request<ReadRequest>) -> Result<Response<Self::ReadStream>> {
                self.clone().records(request.into_inner()).await.map(Response::new)
            }

            $($other)*
        }
    };
}

serve! {
    JournalService {
        create_journal(CreateJournalRequest) -> CreateJournalResponse = create;
        get_journal(GetJournalRequest) -> GetJournalResponse = get;
        list_journals(ListJournalsRequest) -> ListJournalsResponse = list;
        set_retention(SetRetentionRequest) -> SetRetentionResponse = retain;
        delete_journal(DeleteJournalRequest) -> DeleteJournalResponse = delete;
        new_epoch(NewEpochRequest) -> NewEpochResponse = fence;
        append(AppendRequest) -> AppendResponse = add;
        finalize_segment(FinalizeSegmentRequest) -> FinalizeSegmentResponse = finalize;
        get_manifest(GetManifestRequest) -> GetManifestResponse = manifest;
        purge(PurgeRequest) -> PurgeResponse = drop_before;
    }

    type AppendStreamStream = BoxStream<'static, Result<AppendStreamResponse>>;

    async fn append_stream(
        &self,
        request: Request<Streaming<AppendStreamRequest>>,
    ) -> Result<Response<Self::AppendStreamStream>> {
        Ok(Response::new(self.clone().add_all(request.into_inner())))
    }
}

serve! {
    SystemJournalService {
        create_journal(CreateJournalRequest) -> CreateJournalResponse = create;
        get_journal(GetJournalRequest) -> GetJournalResponse = get;
        new_epoch(NewEpochRequest) -> NewEpochResponse = fence;
        append(AppendRequest) -> AppendResponse = add;
        finalize_segment(FinalizeSegmentRequest) -> FinalizeSegmentResponse = finalize;
        purge(PurgeRequest) -> PurgeResponse = drop_before;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_method_for_the_leader_exists() {
        for path in super::leader_only_methods() {
            assert!(tidegate_rpc::catalog::method(path).is_some(), "{path}");
        }
    }
}
