//! How a saved schema says that it is a revision. Gateways and resource managers must agree on it.

use crate::internal::calls::v1::SavedSchema;

impl SavedSchema {
    /// The `source` under which `revision` is saved. No back end's address starts alike.
    pub fn source_of_revision(revision: u64) -> String {
        format!("#{revision:016x}")
    }

    /// Otherwise it is a back end's last schema.
    pub fn is_revision(&self) -> bool {
        self.source.starts_with('#')
    }
}
