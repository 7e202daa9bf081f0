//! What is wrong with a value, and where in its message it is.

use std::fmt;

/// An error repeats no more of a name or a value than this, since either may have megabytes.
const MAX_QUOTED: usize = 100;

#[derive(Debug)]
pub(super) struct Fault {
    /// Such as `.children[1].name`. It grows at its front as the error goes up.
    path: String,
    cause: String,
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

    /// For a schema that defines one of protobuf's well-known types in its own way.
    pub(super) fn unusual_type() -> Self {
        "the schema's definition of this well-known type is not the usual one".into()
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { path: String::new(), cause }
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
