//! Refuses a reload that looks like an accident, such as a file that an editor or a full disk has emptied or cut short.

use std::path::Path;

use toml::de::DeTable;

use crate::Spec;
use crate::error::ConfigError;
use crate::route::RouteConfig;

/// The file at one time, and what it says.
#[derive(Clone, Copy)]
pub struct Version<'a> {
    pub text: &'a str,
    pub spec: &'a Spec,
}

/// `asked` says that an operator has sent SIGHUP, and so has finished writing.
pub fn check_reload(file: Option<&Path>, old: Version, new: Version, asked: bool) -> Result<(), ConfigError> {
    let unguards = old.spec.is_guarded() && !new.spec.is_guarded();
    let message = if is_empty(new.text) && !is_empty(old.text) && unguards {
        "the file has become empty; restore it or, to let anyone call, write `[[routes]]` with `open = true`"
    } else if is_empty(new.text) && !is_empty(old.text) {
        "the file has become empty; restore it or, to run with no settings, write `routes = []`"
    } else if unguards && !opens_on_purpose(old.spec, new.spec) {
        "this would remove every guard, and let anyone call; if that is meant, add `[[routes]]` with `open = true`"
    } else if unguards && !asked && old.text.starts_with(new.text) {
        "the file now ends before its first guard, as if half written; if anyone is meant to call, send SIGHUP"
    } else if !asked && is_cut_in_mid_line(old.text, new.text) {
        "the file is the old one cut off in the middle of a line, as if half written; restore it, or end that line"
    } else {
        return Ok(());
    };
    let message = format!("{message}. A restart would take the file as it is");
    Err(ConfigError::new(file, new.text, None, String::new(), message))
}

/// A route that opened a few calls beside the guards says nothing about opening the rest.
fn opens_on_purpose(old: &Spec, new: &Spec) -> bool {
    let was_open = |route: &RouteConfig| old.routes.iter().any(|old| old.open && old.shadows(route));
    new.routes.iter().any(|route| route.open && (route.shadows(&RouteConfig::default()) || !was_open(route)))
}

/// What is left may be valid and yet lack a `deny`. A cut between two lines cannot be told from an edit.
fn is_cut_in_mid_line(old: &str, new: &str) -> bool {
    let Some((rest_of_line, _)) = old.strip_prefix(new).and_then(|rest| rest.split_once('\n')) else { return false };
    !new.ends_with('\n') && !rest_of_line.trim().is_empty()
}

/// Comments and white space count for nothing.
fn is_empty(text: &str) -> bool {
    DeTable::parse(text).is_ok_and(|table| table.get_ref().is_empty())
}
