//! Reads those of a back end's HTTP/2 settings that `h2` ignores.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll, ready};

use http::Request;
use tokio::io::{AsyncRead, ReadBuf};

use super::frames::{Frames, Part};
use crate::metadata;

const SETTINGS: u8 = 0x4;
const MAX_HEADER_LIST_SIZE: [u8; 2] = [0, 0x6];
/// GRPC_ALLOW_TRUE_BINARY_METADATA, of gRFC G1.
const TRUE_BINARY_METADATA: [u8; 2] = [0xfe, 0x03];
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

pub(super) struct PeerSettings {
    /// `u32::MAX` while none is stated. It is only advice, but grpc-java closes the whole connection over a request
    /// that is well above it.
    pub(super) max_header_list_size: AtomicU32,
    /// Only gRPC's core library has this setting.
    pub(super) has_true_binary_metadata: AtomicBool,
}

pub(super) struct Settings {
    frames: Frames,
    in_settings: bool,
    /// The setting that has begun and not ended.
    partial: Vec<u8>,
    pub(super) stated: Arc<PeerSettings>,
}

impl Settings {
    pub(super) fn new() -> Self {
        let stated = PeerSettings { max_header_list_size: u32::MAX.into(), has_true_binary_metadata: false.into() };
        Self { frames: Frames::after(0), in_settings: false, partial: Vec::new(), stated: Arc::new(stated) }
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
                        match [first, second] {
                            MAX_HEADER_LIST_SIZE => {
                                self.stated.max_header_list_size.store(u32::from_be_bytes(value), Relaxed)
                            }
                            TRUE_BINARY_METADATA => self.stated.has_true_binary_metadata.store(true, Relaxed),
                            _ => {}
                        }
                        self.partial.clear();
                    }
                }
            }
            Part::Payload(_) => {}
        });
    }
}

/// Reads from a back end, and notes its settings before `h2` sees the frame that states them.
pub(super) struct SettingsReader<T> {
    inner: T,
    settings: Settings,
}

impl<T> SettingsReader<T> {
    pub(super) fn new(inner: T) -> Self {
        Self { inner, settings: Settings::new() }
    }

    pub(super) fn stated(&self) -> Arc<PeerSettings> {
        self.settings.stated.clone()
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for SettingsReader<T> {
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
        fn what_settings_frames_state_holds_however_the_bytes_arrive(
            sent in vec((3..6_u8, vec((prop_oneof![5..8_u16, 0xfe02..0xfe05_u16], any::<u32>()), 0..4)), 0..8),
            step in 1..40_usize,
        ) {
            let (mut bytes, mut expected, mut is_core) = (Vec::new(), u32::MAX, false);
            for (kind, entries) in sent {
                bytes.extend([0, 0, (entries.len() * SETTING_BYTES) as u8, kind, 0, 0, 0, 0, 0]);
                for (identifier, value) in entries {
                    bytes.extend([&identifier.to_be_bytes()[..], &value.to_be_bytes()].concat());
                    is_core |= kind == SETTINGS && identifier == 0xfe03;
                    if kind == SETTINGS && identifier == 6 {
                        expected = value;
                    }
                }
            }
            let mut settings = Settings::new();
            bytes.chunks(step).for_each(|chunk| settings.advance(chunk));
            prop_assert_eq!(settings.stated.max_header_list_size.load(Relaxed), expected);
            prop_assert_eq!(settings.stated.has_true_binary_metadata.load(Relaxed), is_core);
        }

        #[test]
        fn any_bytes_take_no_more_room_than_one_setting(bytes in vec(0..7_u8, 0..200)) {
            let mut settings = Settings::new();
            settings.advance(&bytes);
            prop_assert!(settings.partial.len() < SETTING_BYTES);
        }
    }
}
