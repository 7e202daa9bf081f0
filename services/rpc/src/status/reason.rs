//! Makes errors with a [`Reason`], and reads it back.

use http::HeaderMap;
use tonic::{Code, Status};

use super::{ERROR_MARK, Reason};

impl Reason {
    /// An error with this reason. `message` names the cause, and says what to do next.
    pub fn error(self, message: impl Into<String>) -> Status {
        self.error_with_code(self.code(), message)
    }

    /// The same with another code than its usual one.
    pub fn error_with_code(self, code: Code, message: impl Into<String>) -> Status {
        super::marked(code, self.name(), message)
    }

    /// `None` if the error is not Tidegate's own, or is of a later release.
    pub fn of(status: &Status) -> Option<Self> {
        Self::named(super::reason(status)?)
    }

    /// The same for the headers or trailers that end a call.
    pub fn in_headers(headers: &HeaderMap) -> Option<Self> {
        Self::named(headers.get(ERROR_MARK)?.to_str().ok()?)
    }

    /// Whether it proves that the call had no effect, and that another try may do better.
    pub fn never_ran(self) -> bool {
        matches!(
            self,
            Self::BackendBusy
                | Self::BackendRefused
                | Self::CertificateUntrusted
                | Self::ConnectionsFull
                | Self::NoReplica
                | Self::NotLeader
                | Self::Overloaded
                | Self::TooManyConnections
                | Self::Unreachable
        )
    }
}
