//! Follows the frames that a peer sends (RFC 9113, section 4.1), for the facts that `h2` keeps to itself.

pub(super) const FRAME_HEADER_BYTES: usize = 9;

/// What has just been read.
pub(super) enum Part<'a> {
    Header {
        kind: u8,
        flags: u8,
    },
    /// More of the frame whose header came last.
    Payload(&'a [u8]),
}

pub(super) struct Frames {
    header: [u8; FRAME_HEADER_BYTES],
    filled: usize,
    payload_left: usize,
}

impl Frames {
    /// The first `preface` bytes are not a frame, and are reported as a payload.
    pub(super) fn after(preface: usize) -> Self {
        Self { header: [0; FRAME_HEADER_BYTES], filled: 0, payload_left: preface }
    }

    pub(super) fn is_in_payload(&self) -> bool {
        self.payload_left > 0
    }

    pub(super) fn advance(&mut self, mut bytes: &[u8], mut read: impl FnMut(Part<'_>)) {
        loop {
            let (payload, rest) = bytes.split_at(self.payload_left.min(bytes.len()));
            self.payload_left -= payload.len();
            read(Part::Payload(payload));

            let (header, rest) = rest.split_at((FRAME_HEADER_BYTES - self.filled).min(rest.len()));
            self.header[self.filled..][..header.len()].copy_from_slice(header);
            self.filled += header.len();
            if self.filled < FRAME_HEADER_BYTES {
                return;
            }
            let [high, middle, low, kind, flags, ..] = self.header;
            (self.filled, self.payload_left) = (0, u32::from_be_bytes([0, high, middle, low]) as usize);
            read(Part::Header { kind, flags });
            bytes = rest;
        }
    }
}
