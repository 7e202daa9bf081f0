//! What one tap has of one call, and has not shown yet.

use std::sync::Arc;
use std::time::Duration;

use gateway_proxy::upstream::{Backend, Progress};
use gateway_transcode::compression::Encoding;
use gateway_transcode::schema::Method;
use gateway_transport::quota::{Quota, Share};
use tidegate_proto::gateway::v1::TappedCall;
use tokio::time::Instant;

use super::MAX_MESSAGE_BYTES;
use super::splitter::{Piece, Splitter};

/// For each call, so that one busy stream leaves room for the others.
const MAX_MESSAGES: usize = 100;
/// What a message costs beside its bytes.
const MESSAGE_OVERHEAD: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Request,
    Reply,
}

pub(super) struct Message {
    pub(super) side: Side,
    pub(super) offset: Duration,
    pub(super) encoding: Encoding,
    pub(super) piece: Piece<Share>,
}

pub(super) struct Recording {
    /// Without its messages.
    pub(super) call: TappedCall,
    pub(super) started: Instant,
    pub(super) backend: Option<Arc<Backend>>,
    pub(super) progress: Progress,
    /// For each side, the method by which it is known to be encoded.
    pub(super) methods: [Option<Arc<Method>>; 2],
    pub(super) messages: Vec<Message>,
    splitters: [Splitter<Share>; 2],
    bytes: Arc<Quota>,
    /// Its place among the tap's calls, and the size of its metadata.
    _shares: [Share; 2],
}

impl Recording {
    pub(super) fn new(call: TappedCall, started: Instant, bytes: Arc<Quota>, shares: [Share; 2]) -> Self {
        let (backend, progress, methods, messages, splitters) = Default::default();
        Self { call, started, backend, progress, methods, messages, splitters, bytes, _shares: shares }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.call.duration.is_some()
    }

    pub(super) fn take_in(&mut self, side: Side, encoding: Encoding, mut chunk: &[u8]) {
        loop {
            let has_room = self.messages.len() < MAX_MESSAGES;
            let permit =
                |size| (has_room && size <= MAX_MESSAGE_BYTES).then(|| self.bytes.take(size + MESSAGE_OVERHEAD))?;
            let Some(piece) = self.splitters[side as usize].next(&mut chunk, permit) else { return };
            if has_room && (piece.kept.is_some() || piece.size > MAX_MESSAGE_BYTES) {
                self.messages.push(Message { side, offset: self.started.elapsed(), encoding, piece });
            } else {
                self.call.dropped_messages += 1;
            }
        }
    }
}
