//! The fields that have `debug_redact`, in a form that outlasts their schema.

use std::collections::HashMap;
use std::sync::Arc;

/// Across all the releases of one back end. Past it, only the marks of its present schema are added to these.
const MAX_MESSAGES: usize = 100_000;

/// The number and the name of each, by the full name of its message.
#[derive(Clone, Default)]
pub struct Secrets(Arc<HashMap<String, Vec<(u32, String)>>>);

impl Secrets {
    pub(super) fn add(&mut self, message: &str, number: u32, name: &str) {
        let is_known = |fields: &Vec<(u32, String)>| fields.iter().any(|it| (it.0, &*it.1) == (number, name));
        if self.0.get(message).map_or(self.0.len() < MAX_MESSAGES, |fields| !is_known(fields)) {
            Arc::make_mut(&mut self.0).entry(message.to_owned()).or_default().push((number, name.to_owned()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, more: &Self) {
        for (message, fields) in more.0.iter() {
            fields.iter().for_each(|(number, name)| self.add(message, *number, name));
        }
    }

    /// Either the number or the name is enough, since a release may have changed the other.
    pub(crate) fn has(&self, message: &str, number: u32, name: &str) -> bool {
        self.0.get(message).is_some_and(|fields| fields.iter().any(|it| it.0 == number || it.1 == name))
    }
}
