//! Reads a back end's SETTINGS_MAX_HEADER_LIST_SIZE, which `h2` ignores.
//!
//! The setting is only advice, but grpc-java closes the whole connection over a request that is well above it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use http::Request;
use tokio::io::{AsyncRead, ReadBuf};

use super::frames::{Frames, Part};
use crate::metadata;

const SETTINGS: u8 = 0x4;
const MAX_HEADER_LIST_SIZE: [u8; 2] = [0, 0x6];
/// An identifier of two bytes, and a value of four.
const SETTING_BYTES: usize = 6;

/// The size of a request's head as that setting counts it (RFC 9113, section 6.5.2).
pub fn header_list_size(head: &Request<()>) -> usize {
    let uri = head.uri();
    let pseudo_headers = [
        (":method", head.method().as_str()),
        (":scheme", uri.scheme_str().unwrap_or_default()),
        (":authority", uri.authority().map_or("", |authority| authority.as_str())),
        (":path", uri.path_and_query().map_or("", |path| path.as_str())),
    ];
    let pseudo_size: usize = pseudo_headers.iter().map(|(name, value)| name.len() + value.len() + 32).sum();
    pseudo_size + metadata::size(head.headers())
}

pub(super) struct Settings {
    frames: Frames,
    in_settings: bool,
    /// The setting that has begun and not ended.
    partial: Vec<u8>,
    pub(super) limit: Arc<AtomicU32>,
}

impl Settings {
    pub(super) fn new() -> Self {
        Self { frames: Frames::after(0), in_settings: false, partial: Vec::new(), limit: Arc::new(u32::MAX.into()) }
    }

    pub(super) fn advance(&mut self, bytes: &[u8]) {
        self.frames.advance(bytes, |part| match part {
            Part::Header { kind, .. } => {
                self.in_settings = kind == SETTINGS;
                self.partial.clear();
            }
            Part::Payload(payload) if self.in_settings => {
                for byte in payload {
                    self.partial.push(*byte);
                    if let Ok([first, second, value @ ..]) = <[u8; SETTING_BYTES]>::try_from(&self.partial[..]) {
                        if [first, second] == MAX_HEADER_LIST_SIZE {
                            self.limit.store(u32::from_be_bytes(value), Relaxed);
                        }
                        self.partial.clear();
                    }
                }
            }
            Part::Payload(_) => {}
        });
    }
}

/// Reads from a back end, and notes its limit before `h2` sees the frame that states it.
pub(super) struct LimitReader<T> {
    inner: T,
    settings: Settings,
}

impl<T> LimitReader<T> {
    pub(super) fn new(inner: T) -> Self {
        Self { inner, settings: Settings::new() }
    }

    /// It holds `u32::MAX` while the back end has stated none.
    pub(super) fn limit(&self) -> Arc<AtomicU32> {
        self.settings.limit.clone()
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for LimitReader<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.inner).poll_read(cx, into))?;
        self.settings.advance(&into.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_last_limit_in_a_settings_frame_holds_however_the_bytes_arrive(
            sent in vec((3..6_u8, vec((5..8_u16, any::<u32>()), 0..4)), 0..8),
            step in 1..40_usize,
        ) {
            let (mut bytes, mut expected) = (Vec::new(), u32::MAX);
            for (kind, entries) in sent {
                bytes.extend([0, 0, (entries.len() * SETTING_BYTES) as u8, kind, 0, 0, 0, 0, 0]);
                for (identifier, value) in entries {
                    bytes.extend([&identifier.to_be_bytes()[..], &value.to_be_bytes()].concat());
                    if kind == SETTINGS && identifier == 6 {
                        expected = value;
                    }
                }
            }
            let mut settings = Settings::new();
            bytes.chunks(step).for_each(|chunk| settings.advance(chunk));
            prop_assert_eq!(settings.limit.load(Relaxed), expected);
        }

        #[test]
        fn any_bytes_take_no_more_room_than_one_setting(bytes in vec(0..7_u8, 0..200)) {
            let mut settings = Settings::new();
            settings.advance(&bytes);
            prop_assert!(settings.partial.len() < SETTING_BYTES);
        }
    }
}
