//! Reads the header with which a load balancer begins a connection, in version 1 or 2 of the PROXY protocol.

use std::io;
use std::net::SocketAddr;

use ppp::{v1, v2};
use tidegate_rpc::Stream;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};

const LONGEST_LINE: u64 = 107;
/// A header of version 2 has the length of its rest in the last two of these bytes.
const FIXED_BYTES: usize = 16;

/// The rest of the connection, and the client. There is none if the load balancer speaks for itself, as in a check.
pub(super) async fn accept(stream: Stream) -> io::Result<(Stream, Option<SocketAddr>)> {
    // Reads larger than the buffer bypass it.
    let mut stream = BufReader::with_capacity(128, stream);
    let source = read(&mut stream).await?;
    Ok((Box::pin(stream), source))
}

async fn read(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    let mut header = vec![0; 6];
    stream.read_exact(&mut header).await?;
    let garbled = |cause: &dyn std::error::Error| io::Error::new(io::ErrorKind::InvalidData, cause.to_string());
    if header == b"PROXY " {
        stream.take(LONGEST_LINE - 6).read_until(b'\n', &mut header).await?;
        return Ok(match v1::Header::try_from(&header[..]).map_err(|cause| garbled(&cause))?.addresses {
            v1::Addresses::Tcp4(both) => Some((both.source_address, both.source_port).into()),
            v1::Addresses::Tcp6(both) => Some((both.source_address, both.source_port).into()),
            v1::Addresses::Unknown => None,
        });
    }
    if !v2::PROTOCOL_PREFIX.starts_with(&header) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is missing"));
    }
    header.resize(FIXED_BYTES, 0);
    stream.read_exact(&mut header[6..]).await?;
    stream.take(u16::from_be_bytes([header[14], header[15]]).into()).read_to_end(&mut header).await?;
    let header = v2::Header::try_from(&header[..]).map_err(|cause| garbled(&cause))?;
    Ok(match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(both)) => Some((both.source_address, both.source_port).into()),
        (v2::Command::Proxy, v2::Addresses::IPv6(both)) => Some((both.source_address, both.source_port).into()),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const V1: &[u8] = b"PROXY TCP4 192.0.2.1 10.0.0.1 5 443\r\n";
    /// With an extension of one byte.
    const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x10\xc0\0\x02\x01\x0a\0\0\x01\0\x05\x01\xbb\x04\0\x01\0";

    fn parse(header: &[u8]) -> io::Result<(Option<SocketAddr>, Vec<u8>)> {
        let bytes = [header, b"GET /"].concat();
        let mut rest = bytes.as_slice();
        Ok((read(&mut rest).now_or_never().unwrap()?, rest.to_vec()))
    }

    #[test]
    fn both_versions_give_the_client_and_leave_the_rest() {
        for header in [V1, V2] {
            assert_eq!(parse(header).unwrap(), ("192.0.2.1:5".parse().ok(), b"GET /".to_vec()));
        }
        for own in [&b"PROXY UNKNOWN\r\n"[..], b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0"] {
            assert_eq!(parse(own).unwrap(), (None, b"GET /".to_vec()));
        }
        for garbled in [&b"GET / HTTP/1.1\r\n"[..], b"PROXY TCP4 1.2.3 4 5 6\r\n", &V1[..V1.len() - 2], &V2[..20]] {
            assert!(parse(garbled).is_err(), "{garbled:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_header_is_refused_or_read_within_its_bounds(second: bool, place: prop::sample::Index, byte: u8) {
            let mut header = if second { V2 } else { V1 }.to_vec();
            *place.get_mut(&mut header) = byte;
            if let Ok((_, rest)) = parse(&header) {
                prop_assert!(rest.ends_with(b"GET /") || header[15] > V2[15]);
            }
        }
    }
}
