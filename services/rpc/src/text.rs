//! Turns the bytes of a file that a person has saved into text. A byte order mark says UTF-8 or UTF-16, and is dropped.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Bytes that are not in the encoding that they should be in.
#[derive(Debug, thiserror::Error)]
#[error("line {line} is not UTF-8")]
pub struct NotText {
    /// The first such line, from 1.
    pub line: usize,
}

/// With no mark, it must be UTF-8.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    if is_malformed {
        let line =
            text.chars().take_while(|it| *it != char::REPLACEMENT_CHARACTER).filter(|it| *it == '\n').count() + 1;
        return Err(NotText { line });
    }
    Ok(text)
}

/// The same, with U+FFFD for what is malformed.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// The same for what need not be text, such as a list of file names: all but UTF-16 is kept byte for byte.
pub fn decode_bytes(bytes: &[u8]) -> Result<Cow<'_, [u8]>, NotText> {
    match Encoding::for_bom(bytes).unwrap_or((UTF_8, 0)) {
        (encoding, mark) if encoding == UTF_8 => Ok(Cow::Borrowed(&bytes[mark..])),
        _ => Ok(Cow::Owned(decode(bytes)?.into_owned().into_bytes())),
    }
}

/// An RFC 3339 time. The library would also take one with no offset, as UTC, though its writer may have meant any zone.
pub fn rfc3339(text: &str) -> Option<std::time::SystemTime> {
    let has_offset = text.ends_with(['Z', 'z']) || text.rsplit_once(['+', '-']).is_some_and(|(it, _)| it.contains(':'));
    text.to_ascii_uppercase().parse::<prost_types::Timestamp>().ok().filter(|_| has_offset)?.try_into().ok()
}

/// How a refusal names the task at `position` of a job.
pub fn task_in_job(name: &str, position: usize) -> String {
    if name.is_empty() {
        format!("tasks[{position}]")
    } else {
        format!("task {:?}", &name[..name.floor_char_boundary(256)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_marked_form_gives_the_same_text() {
        for saved in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"] {
            assert_eq!(decode(saved).unwrap(), "aé");
            assert_eq!(decode_bytes(saved).unwrap(), "aé".as_bytes());
        }
        assert_eq!(decode(b"a\n\xe9\n").unwrap_err().line, 2);
        assert_eq!(decode_bytes(b"\xef\xbb\xbf\xe9").unwrap(), &b"\xe9"[..]);
    }
}
