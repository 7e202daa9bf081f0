//! The refusals that more than one module makes.

use tidegate_rpc::{Reason, Refusal};

pub(crate) fn job_unknown(job_id: &str) -> Refusal {
    let hint = if job_id.len() == 32 { "" } else { " (32 digits in lower case, of which 8 will do with a token)" };
    let message =
        format!("there is no job {job_id:?}; check the id{hint}, or it was deleted, or its retention has passed");
    Reason::JobUnknown.refusal(message)
}

pub(crate) fn executor_unknown(executor_id: &str) -> Refusal {
    let message = format!("there is no executor {executor_id:?}; `tidegate executor list` shows the ids");
    Reason::ExecutorUnknown.refusal(message)
}

pub(crate) fn deposed() -> Refusal {
    let message = "the resource manager stood down during this call, which may have taken effect; \
                   call again, with the same request_id if it has one";
    Reason::ManagerChanged.refusal(message)
}
