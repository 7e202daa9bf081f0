//! Puts an array's item into a command's arguments, as GNU parallel does.

use bytes::Bytes;
use tidegate_proto::tasks::v1::{Command, TaskArray};

/// The most digits of a task's number.
pub(crate) const NUMBER_BYTES: usize = 10;

/// An array's item, and its place there from 1.
#[derive(Clone, Copy)]
pub(crate) struct Item<'a> {
    pub(crate) text: &'a [u8],
    pub(crate) number: u32,
}

#[derive(Clone, Copy)]
enum Marker {
    /// A part of the item.
    Part(fn(&[u8]) -> &[u8]),
    Number,
}

const OTHER_MARKERS: [(&[u8], Marker); 5] = [
    (b"{.}", Marker::Part(without_extension)),
    (b"{/}", Marker::Part(last_part)),
    (b"{//}", Marker::Part(directory)),
    (b"{/.}", Marker::Part(|item| without_extension(last_part(item)))),
    (b"{#}", Marker::Number),
];

/// The markers of one array.
pub(crate) struct Markers<'a> {
    whole: &'a [u8],
    others: &'static [(&'static [u8], Marker)],
}

enum Piece<'a> {
    Byte(&'a u8),
    Marker(Marker),
}

/// The program and its arguments, from whichever field has them.
pub(crate) fn arguments(command: &Command) -> impl Iterator<Item = &[u8]> {
    command.argv.iter().map(String::as_bytes).chain(command.raw_argv.iter().map(Bytes::as_ref))
}

impl<'a> Markers<'a> {
    /// A job that was accepted when there was only `{}` does not have `all`, and keeps its meaning.
    pub(crate) fn of(array: &'a TaskArray, all: bool) -> Self {
        let whole = if array.replace.is_empty() { b"{}" } else { array.replace.as_bytes() };
        Self { whole, others: if all { &OTHER_MARKERS } else { &[] } }
    }

    pub(crate) fn count(&self, command: &Command) -> usize {
        arguments(command).flat_map(|it| self.pieces(it)).filter(|it| matches!(it, Piece::Marker(_))).count()
    }

    pub(crate) fn expand(&self, command: &Command, item: Item) -> Vec<Bytes> {
        if self.count(command) == 0 {
            return arguments(command).chain([item.text]).map(Bytes::copy_from_slice).collect();
        }
        let fill = |argument| {
            let mut filled = Vec::new();
            for piece in self.pieces(argument) {
                match piece {
                    Piece::Byte(byte) => filled.push(*byte),
                    Piece::Marker(Marker::Part(part)) => filled.extend(part(item.text)),
                    Piece::Marker(Marker::Number) => filled.extend(item.number.to_string().bytes()),
                }
            }
            filled.into()
        };
        arguments(command).map(fill).collect()
    }

    fn pieces<'t>(&self, mut rest: &'t [u8]) -> impl Iterator<Item = Piece<'t>> {
        std::iter::from_fn(move || {
            let mut markers = [(self.whole, Marker::Part(|item| item))].into_iter().chain(self.others.iter().copied());
            let (length, piece) = match markers.find(|(text, _)| rest.starts_with(text)) {
                Some((text, marker)) => (text.len(), Piece::Marker(marker)),
                None => (1, Piece::Byte(rest.first()?)),
            };
            rest = &rest[length..];
            Some(piece)
        })
    }
}

fn last_part(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
}

fn without_extension(path: &[u8]) -> &[u8] {
    let name = last_part(path);
    name.iter().rposition(|byte| *byte == b'.').map_or(path, |dot| &path[..path.len() - name.len() + dot])
}

/// As dirname(1) has it.
fn directory(path: &[u8]) -> &[u8] {
    fn without_slashes(path: &[u8]) -> &[u8] {
        &path[..path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1)]
    }
    let whole = without_slashes(path);
    match without_slashes(&whole[..whole.len() - last_part(whole).len()]) {
        [] if path.starts_with(b"/") => b"/",
        [] => b".",
        parent => parent,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expanded(argv: &[&str], replace: &str, all: bool, text: &[u8]) -> Vec<Bytes> {
        let command = Command { argv: argv.iter().map(ToString::to_string).collect(), ..Default::default() };
        let array = TaskArray { replace: replace.into(), ..Default::default() };
        Markers::of(&array, all).expand(&command, Item { text, number: 7 })
    }

    #[test]
    fn an_item_is_appended_only_when_there_is_no_marker() {
        assert_eq!(expanded(&["cat"], "", true, b"a \xff"), [&b"cat"[..], b"a \xff"]);
        assert_eq!(expanded(&["cp", "{}", "{}.{#}"], "", true, b"{#}x"), ["cp", "{#}x", "{#}x.7"]);
        assert_eq!(expanded(&["echo", "{#}"], "", true, b"x"), ["echo", "7"]);
        assert_eq!(expanded(&["jq", ".b // {}"], "@", true, b"x"), ["jq", ".b // {}", "x"]);
        assert_eq!(expanded(&["@", "{}", "{.}"], "@", true, b"x.y"), ["x.y", "{}", "x"]);
    }

    #[test]
    fn each_marker_gives_its_part() {
        for (item, parts) in [
            ("a.b/c.tar.gz", ["a.b/c.tar", "c.tar.gz", "a.b", "c.tar"]),
            (".bashrc", ["", ".bashrc", ".", ""]),
            ("/a/b.c/", ["/a/b.c/", "", "/a", ""]),
            ("//a", ["//a", "a", "/", "a"]),
        ] {
            assert_eq!(expanded(&["{.}", "{/}", "{//}", "{/.}"], "", true, item.as_bytes()), parts);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_older_job_has_only_one_marker(argument in "[{}a.#/é]{0,12}", item in "[{}b]{0,4}") {
            let expected = [item.clone(), argument.replace("{}", &item)];
            prop_assert_eq!(expanded(&["{}", &argument], "", false, item.as_bytes()), expected);
        }
    }
}
