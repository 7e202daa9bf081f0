//! Reads a gRPC response message by message, for the few places where the gateway is the caller.

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use tidegate_rpc::{Reason, status};
use tonic::{Code, Status};

use crate::body::Body;
use crate::buffers::Held;
use crate::envelope::{Decoder, Envelope, TooLarge};

/// What comes next in a response. The end is a status, OK too, whose metadata are the trailers.
pub enum Next<T> {
    Item(T),
    End(Status),
}

/// Parts a response into its headers and the rest. The headers of a Trailers-Only response count as trailers.
pub fn split(response: Response<Body>) -> (HeaderMap, Chunks) {
    let (head, body) = response.into_parts();
    if let Some(ending) = status::read(&head.headers) {
        return (HeaderMap::new(), Chunks::ended(ending));
    }
    if !head.status.is_success() {
        let message = format!("the back end answered HTTP {}; check that it speaks gRPC", head.status);
        return (
            HeaderMap::new(),
            Chunks::ended(Reason::BackendNotGrpc.error_with_code(status::from_http(head.status), message)),
        );
    }
    (head.headers, Chunks { body, ending: None })
}

/// The bytes of a response as they arrive.
pub struct Chunks {
    body: Body,
    ending: Option<Status>,
}

impl Chunks {
    pub fn ended(ending: Status) -> Self {
        Self { body: Body::empty(), ending: Some(ending) }
    }

    /// The status of a response that has nothing else.
    pub fn immediate_end(&self) -> Option<&Status> {
        self.ending.as_ref()
    }

    pub async fn next(&mut self) -> Next<Bytes> {
        let ending = match self.body.frame().await.map(|frame| frame.map(http_body::Frame::into_data)) {
            Some(Ok(Ok(chunk))) => return Next::Item(chunk),
            Some(Ok(Err(trailers))) => trailers.trailers_ref().and_then(status::read),
            Some(Err(error)) => Some(error),
            None => self.ending.take(),
        };
        Next::End(ending.unwrap_or_else(no_status))
    }
}

/// The messages of a response.
pub struct Replies {
    chunks: Chunks,
    decoder: Decoder,
    limit: usize,
    advice: &'static str,
    held: Option<Held>,
}

impl Replies {
    pub fn new(chunks: Chunks, limit: usize) -> Self {
        Self { chunks, decoder: Decoder::new(limit), limit, advice: "check the back end", held: None }
    }

    /// What to do about a message over the limit, where that limit is a setting.
    pub fn advising(self, advice: &'static str) -> Self {
        Self { advice, ..self }
    }

    /// Counts the message that is being gathered.
    pub fn holding(self, held: Held) -> Self {
        Self { held: Some(held), ..self }
    }

    pub async fn next(&mut self) -> Next<Envelope> {
        loop {
            if let Some(Err(full)) = self.held.as_mut().map(|held| held.resize(self.decoder.len())) {
                return Next::End(full);
            }
            match self.decoder.pop() {
                Ok(Some(envelope)) => return Next::Item(envelope),
                Ok(None) => {}
                Err(TooLarge(_)) => return Next::End(too_large(self.limit, self.advice)),
            }
            match self.chunks.next().await {
                Next::Item(chunk) => self.decoder.push(&chunk),
                Next::End(ending) if ending.code() == Code::Ok && !self.decoder.is_empty() => {
                    return Next::End(malformed("ended in the middle of a message"));
                }
                Next::End(ending) => return Next::End(ending),
            }
        }
    }
}

pub fn too_large(limit: usize, advice: &str) -> Status {
    let message = format!("a reply is over the limit of {limit} bytes; {advice}");
    Reason::ReplyTooLarge.error(message)
}

/// gRPC gives UNKNOWN to any HTTP 200 with no status.
pub fn no_status() -> Status {
    let message = "the back end's response ended without a status; check the back end";
    Reason::ReplyMalformed.error_with_code(Code::Unknown, message)
}

/// The error for a response that breaks the protocol. `fault` goes on from "the back end's response".
pub fn malformed(fault: impl std::fmt::Display) -> Status {
    Reason::ReplyMalformed.error(format!("the back end's response {fault}; check the back end"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::envelope;

    fn replies(body: Body) -> Replies {
        Replies::new(split(Response::new(body)).1, 4)
    }

    async fn ending(mut replies: Replies) -> Status {
        let Next::End(ending) = replies.next().await else { panic!("a message came") };
        ending
    }

    #[tokio::test]
    async fn only_a_limit_that_can_be_raised_says_so() {
        let long = || replies(Body::full(envelope::encode(0, b"too long")));
        assert!(ending(long()).await.message().ends_with("4 bytes; check the back end"));
        assert!(ending(long().advising("raise it")).await.message().ends_with("4 bytes; raise it"));
    }

    #[tokio::test]
    async fn a_response_with_no_status_is_unknown() {
        assert_eq!(ending(replies(Body::empty())).await.code(), Code::Unknown);
    }
}
