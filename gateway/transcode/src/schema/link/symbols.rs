//! Finds a type by its name, in whichever file it is.

use std::collections::HashMap;

use super::descriptors::{FileProto, MessageProto};
use crate::schema::file::join;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sort {
    Message,
    MapEntry,
    Enum,
}

#[derive(Clone, Copy)]
pub(super) struct Symbol {
    /// The place of the top-level definition that has it.
    pub(super) within: usize,
    pub(super) sort: Sort,
}

#[derive(Default)]
pub(super) struct Symbols(HashMap<String, Symbol>);

impl Symbols {
    pub(super) fn add(&mut self, definition: &FileProto, within: usize) {
        if let Some(message) = &definition.message {
            self.add_message(definition.name.clone(), message, within);
        } else if definition.enumeration.is_some() {
            self.0.entry(definition.name.clone()).or_insert(Symbol { within, sort: Sort::Enum });
        }
    }

    fn add_message(&mut self, name: String, message: &MessageProto, within: usize) {
        for nested in &message.nested_type {
            self.add_message(join(&name, &nested.name), nested, within);
        }
        for nested in &message.enum_type {
            self.0.entry(join(&name, &nested.name)).or_insert(Symbol { within, sort: Sort::Enum });
        }
        let sort = if message.is_map_entry() { Sort::MapEntry } else { Sort::Message };
        self.0.entry(name).or_insert(Symbol { within, sort });
    }

    /// The full name of what `name` means in `scope`.
    pub(super) fn find(&self, scope: &str, name: &str) -> Option<(&str, Symbol)> {
        let found = meanings(scope, name).find_map(|candidate| self.0.get_key_value(&candidate));
        found.map(|(name, symbol)| (name.as_str(), *symbol))
    }
}

/// The full names that `name` could stand for, innermost first. protoc writes a leading dot, and protobuf.js does not.
pub(super) fn meanings<'a>(scope: &'a str, name: &'a str) -> impl Iterator<Item = String> + 'a {
    let (scope, name) = name.strip_prefix('.').map_or((scope, name), |full| ("", full));
    let outward = |scope: &&'a str| (!scope.is_empty()).then(|| scope.rsplit_once('.').map_or("", |(outer, _)| outer));
    std::iter::successors(Some(scope), outward).map(move |scope| join(scope, name))
}
