//! Why a decision went against a call, as plain data.

use std::time::Duration;

use tonic::{Code, Status};

use super::{PUSHBACK, Reason};

/// The error of code that only decides, such as routing, guards and the scheduler. At the edge of a service, `?` makes
/// it the [`Status`] that goes on the wire.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    reason: Reason,
    code: Code,
    message: String,
    retry_after: Option<Duration>,
}

impl Reason {
    /// A refusal for this reason. `message` names the cause, and says what to do next.
    pub fn refusal(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, code: self.code(), message: message.into(), retry_after: None }
    }
}

impl Refusal {
    /// Gives it another code than its reason's usual one.
    pub fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Tells the caller how long to wait before it tries again.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// What to decide by.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The code that the caller gets.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The cause, and what to do next.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let mut status = refusal.reason.error_with_code(refusal.code, refusal.message);
        if let Some(wait) = refusal.retry_after {
            status.metadata_mut().insert(PUSHBACK, (wait.as_millis() as u64).into());
        }
        status
    }
}
