//! Every role agrees on versions in the same way.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use tidegate_proto::handshake::v1::handshake_service_client::HandshakeServiceClient;
use tidegate_proto::handshake::v1::handshake_service_server::SERVICE_NAME;
use tidegate_proto::handshake::v1::{HandshakeRequest, Role};
use tidegate_rpc::{Body, catalog, status};
use tidegate_test_harness::{Process, TOKEN};
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::{client, site};

const LIST_JOURNALS: &str = "/tidegate.journal.v1.JournalService/ListJournals";
const LIST_JOBS: &str = "/tidegate.tasks.v1.TaskService/ListJobs";
const GET_INFO: &str = "/tidegate.task_executor.v1.TaskExecutorService/GetInfo";
const HANDSHAKE: &str = "/tidegate.handshake.v1.HandshakeService/Handshake";

/// The version that an empty request is answered with.
async fn chosen(server: &Process, path: &'static str, offer: Option<&str>) -> Result<String, Status> {
    let mut request = http::Request::post(path).header("content-type", "application/grpc");
    request = request.header("authorization", format!("Bearer {TOKEN}"));
    if let Some(offer) = offer {
        request = request.header("tidegate-version", offer);
    }
    let request = request.body(Body::new(Full::new(Bytes::from_static(&[0; 5])))).expect("a request");
    let (head, body) =
        client(server).channel(catalog::service_of(path)).forwarding().oneshot(request).await?.into_parts();
    match status::read(body.collect().await?.trailers().unwrap_or(&head.headers)).expect("a status") {
        status if status.code() == Code::Ok => Ok(head.headers["tidegate-version"].to_str().expect("text").to_owned()),
        status => Err(status),
    }
}

#[tokio::test]
async fn overlapping_disjoint_and_malformed_versions_get_the_same_answers_from_every_role() {
    let site = site();
    let cluster = site.cluster([1, 1, 1, 1], &[]).await;
    site.stdout(&cluster.gateways[0], &["run", "--", "true"]).await;
    for (server, role, paths) in [
        (&cluster.journals[0], Role::Journal, &[LIST_JOURNALS, HANDSHAKE][..]),
        (&cluster.managers[0], Role::ResourceManager, &[LIST_JOBS, HANDSHAKE]),
        (&cluster.executors[0], Role::TaskExecutor, &[GET_INFO, HANDSHAKE]),
        (&cluster.gateways[0], Role::Gateway, &[LIST_JOURNALS, LIST_JOBS, HANDSHAKE]),
    ] {
        let handshake = async |service: &str, min_version, max_version| {
            let request = HandshakeRequest { service: service.into(), min_version, max_version };
            HandshakeServiceClient::new(client(server).channel(SERVICE_NAME)).handshake(request).await
        };
        for path in paths {
            let latest = if *path == LIST_JOBS { 2 } else { 1 };
            for (offer, version) in [(None, 1), (Some("1"), 1), (Some("1-3"), latest)] {
                assert_eq!(
                    chosen(server, path, offer).await.unwrap(),
                    version.to_string(),
                    "{role:?} {path} {offer:?}"
                );
            }
            let refusal = chosen(server, path, Some("7-9")).await.unwrap_err();
            assert_eq!(
                (refusal.code(), status::reason(&refusal)),
                (Code::FailedPrecondition, Some("VERSION_MISMATCH"))
            );
            assert!(refusal.message().contains("7-9") && refusal.message().contains("speaks 1"), "{refusal}");
            for offer in ["two", "3-1", "0", ""] {
                let code = chosen(server, path, Some(offer)).await.unwrap_err().code();
                assert_eq!(code, Code::InvalidArgument, "{role:?} {path} {offer:?}");
            }

            let service = catalog::service_of(path);
            let answer = handshake(service, 1, 5).await.unwrap().into_inner();
            assert_eq!((answer.version, answer.role(), answer.cluster_name.as_str()), (latest, role, "default"));
            assert_ne!(answer.node_id, "");
            assert_eq!(handshake(service, 7, 9).await.unwrap_err().code(), Code::FailedPrecondition);
        }
        assert_eq!(handshake("no.Such", 1, 1).await.unwrap_err().code(), Code::NotFound);
    }
}
