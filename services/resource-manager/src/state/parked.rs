//! Parked calls: those of a backlog whose images are in the archive until their turn is near.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidegate_proto::internal::scheduler::v1::{ParkedCall, ParkedCalls};

use super::lane::LaneKey;

/// The memory that one takes, with its place in line.
pub(crate) const PARKED_BYTES: u64 = 100;
/// Calls with neighbouring numbers share a vector. A map of single calls would take nearly twice the memory.
const CHUNK: u64 = 64;

/// By number.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Parked {
    chunks: BTreeMap<u64, Vec<Entry>>,
    len: u64,
}

/// A [`ParkedCall`] in fewer bytes, since there are millions.
#[derive(Debug, PartialEq)]
struct Entry {
    lane: Arc<LaneKey>,
    due_at: u64,
    later_by: u64,
    group: u64,
    order_key: u64,
    bytes: u32,
    offset: u8,
    queue: u8,
    anonymous: bool,
    awaits_turn: bool,
}

impl Entry {
    fn call(&self, chunk: u64) -> (&Arc<LaneKey>, ParkedCall) {
        let Self { ref lane, due_at, later_by, group, order_key, bytes, offset, queue, anonymous, awaits_turn } = *self;
        let (number, queue) = (chunk * CHUNK + u64::from(offset), queue.into());
        (lane, ParkedCall { number, due_at, later_by, bytes, queue, anonymous, group, order_key, awaits_turn })
    }
}

impl Parked {
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn get(&self, number: u64) -> Option<(&Arc<LaneKey>, ParkedCall)> {
        let chunk = self.chunks.get(&(number / CHUNK))?;
        Some(chunk[position(chunk, number).ok()?].call(number / CHUNK))
    }

    pub(crate) fn starting_at(&self, first: u64) -> impl Iterator<Item = (&Arc<LaneKey>, ParkedCall)> {
        let chunks = self.chunks.range(first / CHUNK..);
        let calls = chunks.flat_map(|(chunk, entries)| entries.iter().map(|entry| entry.call(*chunk)));
        calls.skip_while(move |(_, call)| call.number < first)
    }

    /// It must not be here yet.
    pub(super) fn insert(&mut self, lane: Arc<LaneKey>, call: ParkedCall) {
        let ParkedCall { number, due_at, later_by, bytes, anonymous, group, order_key, awaits_turn, .. } = call;
        let (offset, queue) = ((number % CHUNK) as u8, call.queue() as u8);
        let chunk = self.chunks.entry(number / CHUNK).or_insert_with(|| Vec::with_capacity(1));
        let entry = Entry { lane, due_at, later_by, group, order_key, bytes, offset, queue, anonymous, awaits_turn };
        chunk.insert(position(chunk, number).unwrap_or_else(|place| place), entry);
        self.len += 1;
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<(Arc<LaneKey>, ParkedCall)> {
        let chunk = self.chunks.get_mut(&(number / CHUNK))?;
        let entry = chunk.remove(position(chunk, number).ok()?);
        if chunk.is_empty() {
            self.chunks.remove(&(number / CHUNK));
        } else if chunk.len() <= chunk.capacity() / 4 {
            chunk.shrink_to_fit();
        }
        self.len -= 1;
        let (_, call) = entry.call(number / CHUNK);
        Some((entry.lane, call))
    }
}

fn position(chunk: &[Entry], number: u64) -> Result<usize, usize> {
    chunk.binary_search_by_key(&((number % CHUNK) as u8), |entry| entry.offset)
}

/// The records that park `calls`.
pub(crate) fn records<'a>(calls: impl IntoIterator<Item = (&'a Arc<LaneKey>, ParkedCall)>) -> Vec<ParkedCalls> {
    let mut lanes = BTreeMap::<_, Vec<_>>::new();
    calls.into_iter().for_each(|(lane, call)| lanes.entry(lane).or_default().push(call));
    let record = |(lane, calls): (&Arc<LaneKey>, _)| ParkedCalls {
        backend: lane.backend.clone(),
        route: lane.route,
        method: lane.method.clone(),
        calls,
    };
    lanes.into_iter().map(record).collect()
}
