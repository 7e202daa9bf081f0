//! What is kept from callers along with a service that nobody may call.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use prost_reflect::FileDescriptor;
use tidegate_rpc::catalog;

use super::file::File;
use super::{Schema, builtin};

/// The types that an `Any` in a request cannot name, since its errors would confirm a guess at them. There is a set,
/// perhaps empty, for each back end that has a closed service.
#[derive(Clone, Default)]
pub(crate) struct HiddenTypes(Option<Arc<HashSet<String>>>);

impl HiddenTypes {
    pub(crate) const NONE: &Self = &Self(None);

    pub(super) fn of(schema: &Schema, closed: &BTreeSet<String>) -> Self {
        let has_closed = schema.files.iter().flat_map(|file| file.service_names()).any(|name| closed.contains(&name));
        Self(has_closed.then(|| {
            let mut hidden = needed_only_by(closed, schema);
            builtin::ambient_files().for_each(|file| _ = hidden.remove(file.name()));
            let files = schema.files.iter().filter(|file| hidden.contains(file.name()));
            let dropped = definitions_only_of(closed, schema);
            let others = schema.types.all_messages().filter(|it| dropped.contains(it.parent_file().name()));
            let others = others.map(|message| message.full_name().to_owned());
            Arc::new(files.flat_map(|file| file.symbols().names).chain(others).collect())
        }))
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|names| names.contains(name))
    }

    /// Whether a caller may have the back end asked for a type. Its answer might show what a closed service hides.
    pub(crate) fn allows_questions(&self) -> bool {
        self.0.is_none()
    }
}

/// The files of `schema` that `closed` services need, and no others do.
pub(super) fn needed_only_by<'a>(closed: &BTreeSet<String>, schema: &'a Schema) -> HashSet<&'a str> {
    let (mut hidden, mut shown) = (HashSet::new(), HashSet::new());
    // In this order, a file comes after all that import it.
    for file in schema.files.iter().rev() {
        let serves = file.service_names().any(|name| schema.services.contains_key(&name) && !closed.contains(&name));
        let of_closed = hidden.contains(file.name()) || file.service_names().any(|name| closed.contains(&name));
        let set = if of_closed && !serves && !shown.contains(file.name()) { &mut hidden } else { &mut shown };
        set.extend(file.imports().iter().map(String::as_str).chain([file.name()]));
    }
    hidden.difference(&shown).copied().collect()
}

/// The `closed` services, and the top-level types that they need and nothing else does.
///
/// Each definition is a file of its own in `schema.types`, with its full name, and imports those that it refers to.
pub(super) fn definitions_only_of(closed: &BTreeSet<String>, schema: &Schema) -> BTreeSet<String> {
    let mut only = with_needs(closed.iter().filter_map(|service| schema.types.get_file_by_name(service)));
    // A definition with a fault is not among the types, so there is no telling what it needs.
    let has_open_fault =
        schema.methods().any(|it| it.types.is_err() && !closed.contains(catalog::service_of(&it.path)));
    if only.is_empty() || has_open_fault {
        return closed.clone();
    }
    let used = with_needs(schema.types.files().filter(|it| !only.contains(it.name())));
    // Nor are options, so a file that declares one stays whole, as does one that clients know by name.
    let is_whole = |file: &&File| !file.definitions()[3].is_empty() || file.package().starts_with("google.");
    let whole: HashSet<_> = schema.files.iter().filter(is_whole).flat_map(|file| file.symbols().names).collect();
    let needed =
        with_needs(whole.iter().filter(|it| !closed.contains(*it)).filter_map(|it| schema.types.get_file_by_name(it)));
    only.retain(|name| !used.contains(name) && !needed.contains(name) && !name.starts_with("google."));
    only.into_iter().chain(closed.iter().cloned()).collect()
}

fn with_needs(definitions: impl Iterator<Item = FileDescriptor>) -> HashSet<String> {
    let (mut found, mut next) = (HashSet::new(), Vec::from_iter(definitions));
    while let Some(definition) = next.pop() {
        if found.insert(definition.name().to_owned()) {
            next.extend(definition.dependencies());
        }
    }
    found
}
