//! Reads the list of `run --each`.

use std::borrow::Cow;

use anyhow::{Context, ensure};
use bytes::Bytes;

/// Linux refuses a longer argument.
const MAX_ITEM_BYTES: usize = (128 << 10) - 1;

/// The items of a list, which need not be UTF-8. They end at NUL if `null` is set, and are then taken exactly. Otherwise
/// they are the lines that are not blank.
pub(super) fn parse(text: &Bytes, null: bool) -> anyhow::Result<Vec<Bytes>> {
    let text = &if null { text.clone() } else { decode(text)? };
    let end = match null {
        true => 0,
        false if text.contains(&b'\n') => b'\n',
        false => b'\r',
    };
    let mut items = Vec::new();
    for (item, line) in text.split(|&byte| byte == end).zip(1..) {
        let item = item.strip_suffix(b"\r").filter(|_| !null).unwrap_or(item);
        if item.is_empty() || !null && item.trim_ascii().is_empty() {
            continue;
        }
        ensure!(!item.contains(&0), "line {line} holds a NUL byte; if items end with NUL, add --null");
        ensure!(
            item.len() <= MAX_ITEM_BYTES,
            "line {line} has {} bytes, and an argument can have {MAX_ITEM_BYTES}",
            item.len()
        );
        items.push(text.slice_ref(item));
    }
    Ok(items)
}

/// Windows PowerShell writes UTF-16 by default.
fn decode(text: &Bytes) -> anyhow::Result<Bytes> {
    Ok(
        match tidegate_rpc::text::decode_bytes(text).ok().context("it begins as UTF-16 but is not; save it as UTF-8")? {
            Cow::Borrowed(same) => text.slice_ref(same),
            Cow::Owned(converted) => converted.into(),
        },
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &[u8], null: bool) -> anyhow::Result<Vec<Bytes>> {
        super::parse(&Bytes::copy_from_slice(text), null)
    }

    #[test]
    fn lines_keep_their_spaces() {
        let list = parse(b"\xef\xbb\xbfa b\r\n\r\n \t\n c\xff \n'd'", false).unwrap();
        assert_eq!(list, [&b"a b"[..], b" c\xff ", b"'d'"]);
    }

    #[test]
    fn lists_from_powershell_and_old_macs_are_read() {
        for text in [&b"\xff\xfea\0\r\0\n\0\xe9\0"[..], b"\xfe\xff\0a\0\n\0\xe9", "a\ré\r".as_bytes()] {
            assert_eq!(parse(text, false).unwrap(), ["a", "é"]);
        }
        assert_eq!(parse(b"a\rb\n", false).unwrap(), ["a\rb"]);
    }

    #[test]
    fn a_list_in_another_form_is_refused_with_the_remedy() {
        let refusal = |text: &[u8]| parse(text, false).unwrap_err().to_string();
        assert_eq!(refusal(b"a\nb\0c\0"), "line 2 holds a NUL byte; if items end with NUL, add --null");
        assert_eq!(refusal(b"\xff\xfea\0\n"), "it begins as UTF-16 but is not; save it as UTF-8");
        assert_eq!(refusal(&[b'x'; 131_072]), "line 1 has 131072 bytes, and an argument can have 131071");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_way_to_write_lines_reads_the_same(
            lines in prop::collection::vec(("[ a-z{}é]{0,4}[a-z$'][ \t]?", prop::sample::select(&["\n", "\r\n", "\n\n", "\r\n \r\n"][..])), 0..8),
            bom: bool,
            last in prop::option::of("[a-z]+"),
        ) {
            let mut text = String::from(if bom { "\u{feff}" } else { "" });
            text.extend(lines.iter().flat_map(|(line, end)| [line, *end]).chain(last.as_deref()));
            let expected: Vec<_> = lines.into_iter().map(|(line, _)| line).chain(last).collect();
            prop_assert_eq!(parse(text.as_bytes(), false).unwrap(), expected);
        }

        #[test]
        fn null_keeps_every_other_byte(items in prop::collection::vec(prop::collection::vec(1..=255_u8, 1..6), 0..8)) {
            prop_assert_eq!(parse(&items.join(&0), true).unwrap(), items);
        }
    }
}
