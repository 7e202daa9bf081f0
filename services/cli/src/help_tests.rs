//! Every `--help` has an example, and the program accepts each one.

use clap::{Command, CommandFactory};

use crate::Cli;

/// The words of the command at the start of `text`, up to the shell operator that ends it.
fn first_command(text: &str) -> Vec<String> {
    let (mut command, mut quote, mut depth) = (String::new(), None, 0);
    for character in text.chars() {
        match (character, quote, depth) {
            ('(', None, _) => depth += 1,
            (')', None, 1..) => depth -= 1,
            // What is left of `$(..)` is a `$`, which stands for its output.
            (_, _, 1..) => {}
            ('|' | '<' | '>' | '&' | ';' | ')' | '\n', None, _) => break,
            _ => {
                if matches!(character, '"' | '\'') && quote.is_none_or(|open| open == character) {
                    quote = quote.xor(Some(character));
                }
                command.push(character);
            }
        }
    }
    shlex::split(&command).unwrap_or_else(|| panic!("a shell cannot read: {command}"))
}

fn examples(command: &mut Command) -> Vec<Vec<String>> {
    let help = command.render_long_help().to_string().replace("\\\n", " ");
    let text = help.split_once("\nExample").map_or("", |(_, text)| text);
    let starts = text.match_indices("tidegate ").map(|(start, _)| start);
    starts
        .filter(|&start| ["  ", "(", "| ", "& ", "; "].iter().any(|before| text[..start].ends_with(before)))
        .map(|start| first_command(&text[start..]))
        .collect()
}

fn check(command: &Command, parents: &[&str], faults: &mut Vec<String>) {
    let path = [parents, &[command.get_name()]].concat();
    let mut shown = false;
    for words in examples(&mut command.clone().term_width(0)) {
        match Cli::command().try_get_matches_from(&words) {
            Ok(matches) => {
                let called = std::iter::successors(matches.subcommand(), |(_, matches)| matches.subcommand());
                shown |= called.map(|(name, _)| name).collect::<Vec<_>>().starts_with(&path[1..]);
            }
            Err(error) => faults.push(format!("`{}`: {error}", words.join(" "))),
        }
    }
    if !shown {
        faults.push(format!("`{} --help` has no example of that command", path.join(" ")));
    }
    for subcommand in command.get_subcommands().filter(|command| !command.is_hide_set()) {
        check(subcommand, &path, faults);
    }
}

#[test]
fn every_help_has_an_example_that_parses() {
    Cli::command().debug_assert();
    let mut faults = Vec::new();
    check(&Cli::command(), &[], &mut faults);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
