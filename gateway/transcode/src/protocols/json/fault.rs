//! What is wrong with a value, and where in its message it is.

use std::fmt;
use std::sync::Arc;

use tonic::Status;

/// An error repeats no more of a name or a value than this, since either may have megabytes.
const MAX_QUOTED: usize = 100;

#[derive(Debug)]
pub(super) struct Fault {
    /// Such as `.children[1].name`. It grows at its front as the error goes up.
    path: String,
    cause: String,
    unknown: Option<UnknownType>,
}

/// The source of an error over an `Any` whose type the schema lacks.
#[derive(Debug, thiserror::Error)]
#[error("message '{}' not found", excerpt(.0))]
pub(in crate::protocols) struct UnknownType(pub(in crate::protocols) String);

impl From<UnknownType> for Fault {
    fn from(unknown: UnknownType) -> Self {
        Self { path: String::new(), cause: unknown.to_string(), unknown: Some(unknown) }
    }
}

impl Fault {
    pub(super) fn in_member(mut self, name: &str) -> Self {
        self.path.insert_str(0, &format!(".{}", excerpt(name)));
        self
    }

    pub(super) fn in_item(mut self, place: usize) -> Self {
        self.path.insert_str(0, &format!("[{place}]"));
        self
    }

    /// The error that `word` makes of it.
    pub(super) fn into_status(self, word: impl FnOnce(&Self) -> Status) -> Status {
        let mut status = word(&self);
        if let Some(unknown) = self.unknown {
            status.set_source(Arc::new(unknown));
        }
        status
    }

    /// For a schema that defines one of protobuf's well-known types in its own way.
    pub(super) fn unusual_type() -> Self {
        "the schema's definition of this well-known type is not the usual one".into()
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { path: String::new(), cause, unknown: None }
    }
}

impl From<&str> for Fault {
    fn from(cause: &str) -> Self {
        cause.to_owned().into()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.strip_prefix('.').unwrap_or(&self.path) {
            "" => f.write_str(&self.cause),
            path => write!(f, "{path}: {}", self.cause),
        }
    }
}

/// The start of `text`.
pub(super) fn excerpt(text: &str) -> String {
    if text.len() <= MAX_QUOTED {
        text.to_owned()
    } else {
        format!("{}..", &text[..text.floor_char_boundary(MAX_QUOTED)])
    }
}
