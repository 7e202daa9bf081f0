//! Which definitions need which, including those that are nested, have a fault or only declare an option.

use std::collections::{HashMap, HashSet};

use super::definition::Definition;
use super::descriptors::{FieldProto, MessageProto};
use super::lower::is_option;
use super::symbols::Symbols;
use crate::schema::file::join;

/// By full name.
#[derive(Default)]
pub(in crate::schema) struct Uses(HashMap<String, Links>);

#[derive(Default)]
struct Links {
    /// The types that it names. A message needs its extensions, too.
    needs: HashSet<String>,
    /// The message that it is nested in, and what is nested in it.
    relatives: HashSet<String>,
}

impl Uses {
    pub(super) fn of<'a>(all: impl Iterator<Item = &'a Definition<'a>>, symbols: &Symbols) -> Self {
        let mut uses = Self::default();
        for Definition { proto, .. } in all {
            let methods = proto.service.iter().flat_map(|service| &service.method);
            uses.need(&proto.name, &proto.name, methods.flat_map(|it| [&it.input_type, &it.output_type]), symbols);
            proto.message.iter().for_each(|message| uses.add_message(&proto.name, message, symbols));
            proto.extension.iter().for_each(|extension| uses.add_extension(&proto.package, extension, symbols));
        }
        uses
    }

    fn add_message(&mut self, name: &str, message: &MessageProto, symbols: &Symbols) {
        self.need(name, name, message.field.iter().map(|field| &field.type_name), symbols);
        message.nested_type.iter().for_each(|nested| self.add_message(&join(name, &nested.name), nested, symbols));
        message.extension.iter().for_each(|extension| self.add_extension(name, extension, symbols));
        let types = message.nested_type.iter().map(|it| &it.name).chain(message.enum_type.iter().map(|it| &it.name));
        for nested in types.chain(message.extension.iter().map(|it| &it.name)).map(|nested| join(name, nested)) {
            self.links(&nested).relatives.insert(name.to_owned());
            self.links(name).relatives.insert(nested);
        }
    }

    fn add_extension(&mut self, scope: &str, extension: &FieldProto, symbols: &Symbols) {
        let name = join(scope, &extension.name);
        self.need(&name, scope, [&extension.type_name, &extension.extendee].into_iter(), symbols);
        if let Some((extended, _)) = symbols.find(scope, &extension.extendee).filter(|_| !is_option(extension)) {
            self.links(extended).needs.insert(name);
        }
    }

    fn need<'a>(&mut self, name: &str, scope: &str, types: impl Iterator<Item = &'a String>, symbols: &Symbols) {
        let found = types.filter(|it| !it.is_empty()).filter_map(|it| symbols.find(scope, it));
        self.links(name).needs.extend(found.map(|(full_name, _)| full_name.to_owned()));
    }

    fn links(&mut self, name: &str) -> &mut Links {
        self.0.entry(name.to_owned()).or_default()
    }

    pub(in crate::schema) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// `roots`, and all that they need, however indirectly. Each brings those of its relatives that `come_along`.
    pub(in crate::schema) fn with_needs<'a>(
        &'a self,
        roots: impl Iterator<Item = &'a str>,
        come_along: impl Fn(&str) -> bool,
    ) -> HashSet<&'a str> {
        let (mut found, mut next) = (HashSet::new(), Vec::from_iter(roots));
        while let Some(name) = next.pop() {
            if found.insert(name)
                && let Some(Links { needs, relatives }) = self.0.get(name)
            {
                next.extend(needs.iter().chain(relatives.iter().filter(|it| come_along(it))).map(String::as_str));
            }
        }
        found
    }
}
