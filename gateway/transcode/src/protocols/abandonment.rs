//! Why a call was given up.

use std::sync::{Arc, OnceLock};

use tonic::Status;

/// A request extension with which the maker of a call says why it gave the call up. That would look like a cancel.
#[derive(Clone, Default)]
pub struct Abandonment(Arc<OnceLock<Status>>);

impl Abandonment {
    /// It must come before the answer is dropped.
    pub fn explain(&self, error: &Status) {
        self.0.get_or_init(|| error.clone());
    }

    pub fn cause(&self) -> Option<&Status> {
        self.0.get()
    }
}
