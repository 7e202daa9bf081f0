//! A short cut between JSON and the wire format, for the ordinary spellings of ordinary fields.
//!
//! prost-reflect builds a tree for each message, which is most of the cost of a call with many values. This builds
//! none. It has no errors of its own: at anything unusual or wrong it gives up, and prost-reflect starts again. So
//! prost-reflect alone says what ProtoJSON means, and the tests hold this to its answers. The one exception is
//! -0.0, which prost-reflect takes for a default value and drops.

mod read;
#[cfg(test)]
mod tests;
mod write;

pub(super) use self::read::read;
pub(super) use self::write::write;

/// Each level may move what it holds once, to make room for its length.
const MAX_DEPTH: usize = 16;
