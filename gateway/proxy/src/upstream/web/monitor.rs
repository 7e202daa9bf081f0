//! Checks the health of a web back end's replica.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use gateway_transport::WebConnection;
use gateway_transport::body::Body;
use http::header::USER_AGENT;
use http::uri::PathAndQuery;
use http::{HeaderValue, Request, StatusCode};
use tokio::time::timeout;

use super::head;
use super::pool::WebPool;
use crate::upstream::condition::Health;
use crate::upstream::replica::Replica;

const MISSES_IN_A_ROW: u32 = 2;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// With no `health.path`, it connects only until that has worked, and leaves it to requests to find a later fault.
pub(in crate::upstream) async fn watch(replica: Arc<Replica>) {
    let found = |health, detail: &str| replica.update(|condition| condition.checked(health, detail.to_owned()));
    let (mut connection, mut misses) = (None, 0);
    loop {
        let config = replica.context.config.load().health.clone();
        let mut pause = config.interval.get();
        if let Some(path) = config.path.filter(|_| config.enabled) {
            let before = std::mem::take(&mut misses);
            let answer = timeout(config.timeout.get(), ask(&replica, &mut connection, path.0)).await;
            match answer.unwrap_or_else(|_| Err("it timed out".to_owned())) {
                Ok(status) if status.as_u16() < 400 => found(Health::Serving, ""),
                Ok(status) => found(Health::NotServing, &format!("its health check answers {status}")),
                Err(cause) if before + 1 >= MISSES_IN_A_ROW => {
                    misses = before;
                    found(Health::Unresponsive, &format!("its health check failed: {cause}"));
                }
                Err(_) => misses = before + 1,
            }
        } else {
            pause = LONGEST_PAUSE;
            if replica.health().0 != Health::Serving && replica.dial_web(false).await.is_some() {
                found(Health::Serving, "");
            }
        }
        replica.web_pools.iter().for_each(WebPool::sweep);
        let _ = timeout(pause, replica.recheck.notified()).await;
    }
}

/// `kept` is the connection of the last check, which the server may have closed since.
async fn ask(replica: &Replica, kept: &mut Option<WebConnection>, path: PathAndQuery) -> Result<StatusCode, String> {
    let mut reused = kept.take().filter(|connection| connection.is_ready() && !replica.is_down());
    loop {
        let is_new = reused.is_none();
        let mut connection = match reused.take() {
            Some(connection) => connection,
            None => replica.dial_web(false).await.ok_or("it takes no connection")?,
        };
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = path.clone().into();
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("tidegate-health-check"));
        let (config, uri) = (replica.context.config.load_full(), request.uri().clone());
        head::address(&mut request, &uri, replica, &config, connection.is_http2());
        match connection.send(request).await {
            Ok(response) => {
                let (head, mut body) = response.into_parts();
                while let Some(frame) = poll_fn(|cx| body.poll_frame(cx)).await {
                    frame?;
                }
                *kept = Some(connection);
                return Ok(head.status);
            }
            Err(failure) if is_new => return Err(failure.cause),
            Err(_) => {}
        }
    }
}
