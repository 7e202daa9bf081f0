//! Puts an array's item into a command's arguments.

use bytes::Bytes;
use tidegate_proto::tasks::v1::Command;

const PLACEHOLDER: &[u8] = b"{}";

/// The program and its arguments, from whichever field has them.
pub(crate) fn arguments(command: &Command) -> impl Iterator<Item = &[u8]> {
    command.argv.iter().map(String::as_bytes).chain(command.raw_argv.iter().map(Bytes::as_ref))
}

pub(crate) fn placeholders(command: &Command) -> usize {
    arguments(command).flat_map(|argument| argument.windows(2)).filter(|pair| *pair == PLACEHOLDER).count()
}

pub(crate) fn expand(command: &Command, input: Option<Bytes>) -> Vec<Bytes> {
    match input {
        Some(input) if placeholders(command) > 0 => arguments(command).map(|text| replace(text, &input)).collect(),
        _ => arguments(command).map(Bytes::copy_from_slice).chain(input).collect(),
    }
}

fn replace(mut argument: &[u8], input: &[u8]) -> Bytes {
    let mut replaced = Vec::new();
    while let Some(start) = argument.windows(2).position(|pair| pair == PLACEHOLDER) {
        replaced.extend([&argument[..start], input].concat());
        argument = &argument[start + PLACEHOLDER.len()..];
    }
    replaced.extend(argument);
    replaced.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expanded(argv: &[&str], input: Option<&[u8]>) -> Vec<Bytes> {
        let command = Command { argv: argv.iter().map(ToString::to_string).collect(), ..Default::default() };
        expand(&command, input.map(Bytes::copy_from_slice))
    }

    #[test]
    fn an_item_is_appended_only_when_it_has_no_place() {
        assert_eq!(expanded(&["cat"], Some(b"a \xff")), [&b"cat"[..], b"a \xff"]);
        assert_eq!(expanded(&["cp", "{}", "{}.{}"], Some(b"{}x")), ["cp", "{}x", "{}x.{}x"]);
        assert_eq!(expanded(&["find", "{}"], None), ["find", "{}"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn replacing_agrees_with_the_standard_library(argument in "[{}aé]{0,12}", input in "[{}b]{0,4}") {
            prop_assert_eq!(replace(argument.as_bytes(), input.as_bytes()), argument.replace("{}", &input));
        }
    }
}
