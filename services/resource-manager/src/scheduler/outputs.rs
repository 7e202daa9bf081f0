//! Short outputs that came with their results, which saves watchers a trip to the executor for each task.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use prost::Message;
use tidegate_proto::tasks::v1::Output;

use crate::state::TaskId;

const MAX_BYTES: usize = 16 << 20;
const ENTRY_OVERHEAD: usize = 128;

/// Forgets the oldest when it is full. Nothing here is journaled.
#[derive(Default)]
pub(crate) struct Outputs {
    encoded: HashMap<(TaskId, u32), Bytes>,
    order: VecDeque<(TaskId, u32)>,
    bytes: usize,
}

impl Outputs {
    pub(super) fn keep(&mut self, task: TaskId, attempt: u32, output: Output) {
        if output.chunks.is_empty() {
            return;
        }
        let encoded = Bytes::from(output.encode_to_vec());
        self.bytes += encoded.len() + ENTRY_OVERHEAD;
        self.encoded.insert((task, attempt), encoded);
        self.order.push_back((task, attempt));
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.order.pop_front()
        {
            self.bytes -= self.encoded.remove(&oldest).map_or(0, |encoded| encoded.len()) + ENTRY_OVERHEAD;
        }
    }

    pub(crate) fn get(&self, task: TaskId, attempt: u32) -> Option<Output> {
        Output::decode(self.encoded.get(&(task, attempt))?.clone()).ok()
    }
}
