//! A short cut between JSON and the wire format, for the ordinary spellings of ordinary fields.
//!
//! The general way builds two trees for each message, which is most of the cost of a call with many values. This
//! builds none. It has no errors of its own: at anything unusual or wrong it gives up, and the general way starts again.
//! So that alone says what ProtoJSON means, and the tests hold this to its answers.

mod read;
mod write;

pub(super) use self::read::read;
pub(super) use self::write::write;

/// Each level may move what it holds once, to make room for its length.
const MAX_DEPTH: usize = 16;
