use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tidegate_rpc::Reason;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Pings, ServerSettings, serve};
use crate::body::Body;
use crate::quota::Quota;

#[tokio::test]
async fn a_panic_ends_only_its_own_call() {
    static RELEASED: Notify = Notify::const_new();
    let answer = |request: Request<Body>| {
        let path = request.uri().path().to_owned();
        assert_ne!(path, "/at-once");
        async move {
            assert_ne!(path, "/before-headers");
            if path == "/in-the-body" {
                let frames =
                    futures_util::stream::poll_fn(|_| -> std::task::Poll<Option<Result<Frame<Bytes>, _>>> { panic!() });
                return Response::new(Body::new(StreamBody::new(frames)));
            }
            RELEASED.notified().await;
            Response::new(Body::full(Bytes::from("sound")))
        }
    };
    let (long, (near, far)) = (Duration::from_secs(600), tokio::io::duplex(1 << 16));
    let settings = ServerSettings {
        max_streams: 10,
        pings: Pings { interval: long, timeout: long },
        greeting_limit: long,
        head_limit: long,
        buffered: Quota::new(1 << 20),
        retire: CancellationToken::new(),
        close: CancellationToken::new(),
        reset: Default::default(),
    };
    tokio::spawn(serve(Box::pin(far), settings, answer));
    let (mut sender, connection) = h2::client::handshake(near).await.unwrap();
    tokio::spawn(connection);
    let mut call = |path: &str| {
        let request = Request::post(format!("http://gateway.test{path}")).header("content-type", "application/grpc");
        sender.send_request(request.body(()).unwrap(), true).unwrap().0
    };

    let neighbour = call("/sound");
    for path in ["/at-once", "/before-headers", "/in-the-body"] {
        let (head, mut body) = call(path).await.unwrap().into_parts();
        let ending = body.trailers().await.unwrap().unwrap_or(head.headers);
        assert_eq!(Reason::in_headers(&ending), Some(Reason::GatewayFault), "{path}");
    }
    RELEASED.notify_one();
    assert_eq!(neighbour.await.unwrap().into_body().data().await.unwrap().unwrap(), "sound");
}
