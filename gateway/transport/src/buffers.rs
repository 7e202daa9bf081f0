//! Counts the buffers that the gateway gathers messages in, against `limits.max_buffered_size`.

use std::sync::Arc;

use tidegate_rpc::Reason;
use tonic::Status;

use crate::quota::{Quota, Share};

/// A buffer up to this size is part of the cost of any call, and is not counted.
pub const SMALL_BUFFER: usize = 64 << 10;

/// The part of that limit that one buffer takes.
pub struct Held {
    buffered: Arc<Quota>,
    share: Option<Share>,
}

impl Held {
    pub fn new(buffered: &Arc<Quota>) -> Self {
        Self { buffered: buffered.clone(), share: None }
    }

    pub fn resize(&mut self, bytes: usize) -> Result<(), Status> {
        let counted = if bytes > SMALL_BUFFER { bytes } else { 0 };
        if Share::resize(&mut self.share, &self.buffered, counted) { Ok(()) } else { Err(buffers_full(&self.buffered)) }
    }
}

pub fn buffers_full(buffered: &Quota) -> Status {
    let limit = buffered.limit();
    let message = format!(
        "the gateway's buffers are at their limit of {limit} bytes; try again, or raise limits.max_buffered_size"
    );
    Reason::BuffersFull.error(message)
}
