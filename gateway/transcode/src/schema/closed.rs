//! What is kept from callers along with a service that nobody may call.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::{Schema, builtin};

/// Clients know the files of these packages by name, so they stay whole.
const PUBLIC_PACKAGES: [&str; 3] = ["google.protobuf.", "google.api.", "google.rpc."];

/// What one schema has only for its closed services.
#[derive(Default)]
pub(super) struct Concealed {
    pub(super) files: HashSet<String>,
    /// Those services, and definitions at any depth in any file.
    pub(super) definitions: BTreeSet<String>,
    pub(super) types: HiddenTypes,
}

/// The types and extensions that JSON cannot name, since its errors would confirm a guess at them. There is a set,
/// perhaps empty, for each back end that has a closed service.
#[derive(Clone, Default)]
pub(crate) struct HiddenTypes(Option<Arc<HashSet<String>>>);

impl HiddenTypes {
    pub(crate) const NONE: &Self = &Self(None);

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|names| names.contains(name))
    }

    /// Whether a caller may have the back end asked for a type. Its answer might show what a closed service hides.
    pub(crate) fn allows_questions(&self) -> bool {
        self.0.is_none()
    }
}

impl Concealed {
    pub(super) fn of(schema: &Schema, closed: &BTreeSet<String>) -> Self {
        if !schema.files.iter().flat_map(|file| file.service_names()).any(|name| closed.contains(&name)) {
            return Self::default();
        }
        let files = files_only_of(closed, schema);
        let is_ambient = |name: &str| builtin::ambient_files().any(|file| file.name() == name);
        let whole = schema.files.iter().filter(|file| files.contains(file.name()) && !is_ambient(file.name()));
        let mut names: HashSet<_> = whole.flat_map(|file| file.symbols().names).collect();

        let with_needs = |come_along| schema.uses.with_needs(closed.iter().map(String::as_str), move |_| come_along);
        let (used_by_closed, of_closed) = (with_needs(false), with_needs(true));
        // A type that nothing uses may be for an `Any`. It is as public as the message that it is nested in.
        let others = schema.uses.names().filter(|name| !of_closed.contains(name) && !names.contains(*name));
        let needed = schema.uses.with_needs(others, |relative| !used_by_closed.contains(relative));
        let only = of_closed.difference(&needed).filter(|name| !PUBLIC_PACKAGES.iter().any(|it| name.starts_with(it)));
        let definitions: BTreeSet<_> = only.map(|name| (*name).to_owned()).collect();
        names.extend(definitions.iter().cloned());
        Self { files, definitions, types: HiddenTypes(Some(Arc::new(names))) }
    }
}

/// The files of `schema` that `closed` services need, and no others do.
fn files_only_of(closed: &BTreeSet<String>, schema: &Schema) -> HashSet<String> {
    let (mut hidden, mut shown) = (HashSet::new(), HashSet::new());
    // In this order, a file comes after all that import it.
    for file in schema.files.iter().rev() {
        let serves = file.service_names().any(|name| schema.services.contains_key(&name) && !closed.contains(&name));
        let of_closed = hidden.contains(file.name()) || file.service_names().any(|name| closed.contains(&name));
        let set = if of_closed && !serves && !shown.contains(file.name()) { &mut hidden } else { &mut shown };
        set.extend(file.imports().iter().map(String::as_str).chain([file.name()]));
    }
    hidden.difference(&shown).map(|name| (*name).to_owned()).collect()
}
