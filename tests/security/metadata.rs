//! Headers that HTTP allows and gRPC forbids never reach a back end.

use serde_json::json;
use tonic::Code::{self, InvalidArgument};

use crate::caller::{Caller, Protocol};
use crate::{ECHO, Scene};

#[tokio::test]
async fn illegal_metadata_is_dropped_or_refused_in_every_adapted_protocol() {
    let scene = Scene::new().await;
    let gateway = scene.gateway("").await;
    gateway.logged("learnt a schema").await;
    let nobody = Caller::at(&gateway.address);
    nobody.until(ECHO, Code::Ok).await;
    let dropped = [("x-ab!test", "1"), ("x-city", "Zürich"), ("x-tab", "a\tb")];
    let kept = [("x-plain", "a b"), ("x-trace-bin", "AQI"), ("cookie", "a=1; b=é; c=3")];
    let caller = dropped.iter().chain(&kept).fold(nobody.clone(), |caller, (name, value)| caller.with(name, value));
    for protocol in [Protocol::GrpcWeb, Protocol::Connect, Protocol::Rest] {
        caller.call(protocol, ECHO, &json!({})).await.ok();
        let calls = scene.backend.calls();
        let metadata = &calls.last().expect("a call").metadata;
        assert!(dropped.iter().all(|(name, _)| !metadata.contains_key(*name)), "{metadata:?}");
        assert_eq!([&metadata["x-plain"], &metadata["cookie"]], ["a b", "a=1; c=3"]);
        assert!(metadata.contains_key("x-trace-bin"), "{metadata:?}");

        for (name, value) in [("x-trace-bin", "not base64!"), ("idempotency-key", "é"), ("tidegate-durable", "é")] {
            let answer = nobody.with(name, value).call(protocol, ECHO, &json!({})).await;
            answer.assert_refused(InvalidArgument, "REQUEST_MALFORMED");
        }
        assert_eq!(scene.backend.calls().len(), calls.len());
    }
}
