//! The appends that a journal remembers by request id.

use std::collections::{HashMap, VecDeque};

use bytes::{Buf, BufMut, Bytes};
use sha2::{Digest, Sha256};

const STORED_BYTES: usize = 32;

/// A digest stands for the id, so that each costs the same however long it is.
type Key = [u8; 16];

/// What identifies an append.
#[derive(Clone, Copy)]
pub(super) struct Request {
    key: Key,
    count: u32,
    checksum: u32,
}

pub(super) enum Seen {
    Never,
    /// With its first record at this sequence.
    At(u64),
    WithOtherRecords,
}

#[derive(Default)]
pub(super) struct Requests {
    /// Oldest first, each with the sequence of its first record.
    order: VecDeque<(Request, u64)>,
    /// Places in `order`, plus `forgotten`. Both wrap around.
    places: HashMap<Key, u32>,
    forgotten: u32,
}

impl Request {
    pub(super) fn new(request_id: &str, records: &[Bytes]) -> Self {
        let mut checksum = crc32fast::Hasher::new();
        for record in records {
            checksum.update(&(record.len() as u32).to_be_bytes());
            checksum.update(record);
        }
        let mut key = Key::default();
        key.copy_from_slice(&Sha256::digest(request_id)[..size_of::<Key>()]);
        Self { key, count: records.len() as u32, checksum: checksum.finalize() }
    }
}

impl Requests {
    pub(super) fn len(&self) -> usize {
        self.order.len()
    }

    pub(super) fn find(&self, request: &Request) -> Seen {
        let Some(place) = self.places.get(&request.key) else { return Seen::Never };
        let (earlier, sequence) = self.order[place.wrapping_sub(self.forgotten) as usize];
        let same = (earlier.count, earlier.checksum) == (request.count, request.checksum);
        if same { Seen::At(sequence) } else { Seen::WithOtherRecords }
    }

    pub(super) fn remember(&mut self, request: Request, sequence: u64) {
        self.places.insert(request.key, self.forgotten.wrapping_add(self.order.len() as u32));
        self.order.push_back((request, sequence));
    }

    pub(super) fn keep_newest(&mut self, count: usize) {
        for (request, _) in self.order.drain(..self.order.len().saturating_sub(count)) {
            self.places.remove(&request.key);
            self.forgotten = self.forgotten.wrapping_add(1);
        }
        if self.order.capacity() > 2 * count {
            self.order.shrink_to_fit();
            self.places.shrink_to_fit();
        }
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(self.len() * STORED_BYTES);
        for (request, sequence) in &self.order {
            bytes.put_slice(&request.key);
            bytes.put_u64(*sequence);
            bytes.put_u32(request.count);
            bytes.put_u32(request.checksum);
        }
        bytes.into()
    }

    pub(super) fn decode(bytes: &[u8]) -> Self {
        let mut requests = Self::default();
        for mut stored in bytes.chunks_exact(STORED_BYTES) {
            let mut key = Key::default();
            stored.copy_to_slice(&mut key);
            let sequence = stored.get_u64();
            requests.remember(Request { key, count: stored.get_u32(), checksum: stored.get_u32() }, sequence);
        }
        requests
    }
}
