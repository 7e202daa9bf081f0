//! Why a decision went against a call, as plain data.

use std::time::Duration;

use http::{HeaderName, Response};
use tonic::{Code, Status};

use super::{PUSHBACK, Reason};

/// In an error for [`Reason::AuthorizationDenied`], the HTTP status that the authorization server has asked for.
pub const HTTP_STATUS: HeaderName = HeaderName::from_static("tidegate-http-status");

/// The error of code that only decides, such as routing, guards and the scheduler. At the edge of a service, `?` makes
/// it the [`Status`] that goes on the wire.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    reason: Reason,
    code: Code,
    message: String,
    retry_after: Option<Duration>,
    page: Option<Box<Response<String>>>,
}

impl Reason {
    /// A refusal for this reason. `message` names the cause, and says what to do next.
    pub fn refusal(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, code: self.code(), message: message.into(), retry_after: None, page: None }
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

    /// Gives it the HTTP response that another server wants the caller to have. Its headers become metadata.
    pub fn with_page(self, page: Response<String>) -> Self {
        Self { page: Some(Box::new(page)), ..self }
    }

    /// What [`Self::with_page`] was given.
    pub fn page(&self) -> Option<&Response<String>> {
        self.page.as_deref()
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
        if let Some(page) = refusal.page {
            let (mut head, _) = page.into_parts();
            head.headers.remove(http::header::CONTENT_TYPE);
            head.headers.remove(http::header::CONTENT_ENCODING);
            head.headers.insert(HTTP_STATUS, head.status.as_u16().into());
            status.metadata_mut().as_mut().extend(head.headers);
        }
        status
    }
}
