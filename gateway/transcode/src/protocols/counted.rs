//! Counts the large chunks of a response against the gateway's buffers, until the caller has taken them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use gateway_transport::body::Body;
use gateway_transport::buffers::SMALL_BUFFER;
use gateway_transport::quota::{Quota, Share};
use http_body::{Body as _, Frame, SizeHint};
use tonic::Status;

pub(super) fn body(inner: Body, buffered: &Arc<Quota>) -> Body {
    if inner.size_hint().upper().is_some_and(|size| size <= SMALL_BUFFER as u64) {
        return inner;
    }
    Body::new(Counted { inner, buffered: buffered.clone() })
}

/// Unlike `map_frame`, it keeps the size, and so `Content-Length`.
struct Counted {
    inner: Body,
    buffered: Arc<Quota>,
}

struct Chunk {
    bytes: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl http_body::Body for Counted {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = Pin::new(&mut self.inner).poll_frame(cx);
        // The call has run, so its reply is never thrown away for lack of room.
        let count = |bytes: Bytes| match bytes.len() {
            ..=SMALL_BUFFER => bytes,
            size => Bytes::from_owner(Chunk { bytes, _share: self.buffered.overdraw(size) }),
        };
        frame.map_ok(|frame| frame.map_data(count))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
