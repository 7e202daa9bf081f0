//! HTTP/2 settings that both ends of a connection between roles share.

/// What one stalled stream can make its receiver hold.
pub(crate) const STREAM_WINDOW: u32 = 512 << 10;

/// The largest that HTTP/2 allows. Streams are bounded one by one, so that stalled ones cannot starve the rest, and
/// h2 scales its guard against unread small frames by this window.
pub(crate) const CONNECTION_WINDOW: u32 = (1 << 31) - 1;

/// Above the server's own queues, so that excess calls are refused at once and do not wait unseen in the client.
pub(crate) const MAX_STREAMS: u32 = 16_384;

/// The gateway's default metadata limit, with room for what it adds.
pub(crate) const MAX_HEADER_BYTES: u32 = 80 << 10;
