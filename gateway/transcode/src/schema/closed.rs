//! What is kept from callers along with a service that nobody may call.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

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
            Arc::new(files.flat_map(|file| file.symbols().names).collect())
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
