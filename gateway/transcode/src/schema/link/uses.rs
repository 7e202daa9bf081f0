//! Which top-level definitions need which, including those that have a fault or only declare an option.

use std::collections::{HashMap, HashSet};

use super::definition::Definition;
use super::descriptors::{FieldProto, MessageProto};
use super::lower::is_option;
use super::symbols::Symbols;
use crate::schema::file::join;

/// By full name. A message needs its extensions, too.
#[derive(Default)]
pub(in crate::schema) struct Uses(HashMap<String, HashSet<String>>);

impl Uses {
    /// `symbols` have their places in `types`.
    pub(super) fn of<'a>(
        all: impl Iterator<Item = &'a Definition<'a>>,
        types: &[Definition<'_>],
        symbols: &Symbols,
    ) -> Self {
        let home = |scope: &str, name: &str| Some(types[symbols.find(scope, name)?.1.within].proto.name.clone());
        let mut uses = HashMap::<_, HashSet<_>>::new();
        for Definition { proto, .. } in all {
            let mut fields = Vec::from_iter(proto.extension.iter().map(|it| (proto.package.clone(), it)));
            proto.message.iter().for_each(|message| gather(&proto.package, message, &mut fields));
            let of_fields =
                fields.iter().flat_map(|(scope, it)| [home(scope, &it.type_name), home(scope, &it.extendee)]);
            let methods = proto.service.iter().flat_map(|service| &service.method);
            let of_methods = methods.flat_map(|it| [&it.input_type, &it.output_type].map(|it| home(&proto.name, it)));
            uses.entry(proto.name.clone()).or_default().extend(of_fields.chain(of_methods).flatten());
            let extended = proto.extension.iter().filter(|it| !is_option(it));
            for message in extended.filter_map(|it| home(&proto.package, &it.extendee)) {
                uses.entry(message).or_default().insert(proto.name.clone());
            }
        }
        Self(uses)
    }

    pub(in crate::schema) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// `roots`, and all that they need, however indirectly.
    pub(in crate::schema) fn with_needs<'a>(&'a self, roots: impl Iterator<Item = &'a str>) -> HashSet<&'a str> {
        let (mut found, mut next) = (HashSet::new(), Vec::from_iter(roots));
        while let Some(name) = next.pop() {
            if found.insert(name) {
                next.extend(self.0.get(name).into_iter().flatten().map(String::as_str));
            }
        }
        found
    }
}

/// Every field and extension in `message`, each with its scope.
fn gather<'a>(outer: &str, message: &'a MessageProto, into: &mut Vec<(String, &'a FieldProto)>) {
    let (scope, fields) = (join(outer, &message.name), message.field.iter().chain(&message.extension));
    into.extend(fields.filter(|it| !it.type_name.is_empty() || !it.extendee.is_empty()).map(|it| (scope.clone(), it)));
    message.nested_type.iter().for_each(|nested| gather(&scope, nested, into));
}
