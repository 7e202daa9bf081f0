//! A request that the gateway has encoded is encoded anew for a replica that would misread it.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gateway_transcode::Converted;
use gateway_transcode::schema::Method;
use tidegate_rpc::{Reason, retry};
use tonic::{Code, Status};

use super::attempt::NotSent;
use super::backend::Backend;
use super::description::{self, Description};
use super::lease::Lease;
use super::process::Process;

/// For one attempt.
pub(super) struct Recoding {
    converted: Converted,
    reader: Arc<Method>,
    process: Process,
    /// The chunk that is to be sent next.
    ready: Option<Bytes>,
    /// The question for a type that this chunk holds.
    learning: Option<BoxFuture<'static, Result<Option<Arc<Method>>, Status>>>,
    /// The last type that was asked for.
    asked: Option<String>,
}

/// Why a chunk cannot be sent.
struct Misfit {
    refusal: Status,
    /// A type that it holds and the reader has not described, if that is the cause.
    missing: Option<String>,
}

impl Recoding {
    /// `None` if the request can go by `lease` as it is. After an error nothing may be sent there.
    pub(super) fn plan(
        converted: &Converted,
        lease: &Lease,
        backend: &Arc<Backend>,
    ) -> Result<Option<Box<Self>>, NotSent> {
        let passed_over = |refusal| NotSent::Unfit {
            replica: lease.replica.clone(),
            size: None,
            refusal: retry::mark_unsent(refusal),
        };
        if let Some(dispute) = lease.replica.dispute(Some(&converted.by.path)) {
            return Err(passed_over(Reason::SchemaDiffers.error(dispute)));
        }
        let unfit = |refusal| {
            description::redial(&lease.slot.link());
            passed_over(refusal)
        };
        let reader = reader(&converted.by.path, lease, backend).map_err(unfit)?;
        let Some(reader) = reader.filter(|it| converted.may_grow() || converted.by.may_be_misread_by(it)) else {
            return Ok(None);
        };
        let (converted, process) = (converted.clone(), Process::behind(lease, backend));
        let mut recoding = Self { converted, reader, process, ready: None, learning: None, asked: None };
        let is_unlearnt = |name: &str| backend.schema().is_none_or(|schema| !schema.has_message(name));
        match recoding.converted.whole.as_ref().map(|whole| recoding.recode(whole)).transpose() {
            Ok(whole) => recoding.ready = whole,
            Err(Misfit { refusal, missing: Some(name) }) if is_unlearnt(&name) => {
                return Err(NotSent::Early(retry::mark_unsent(refusal)));
            }
            Err(Misfit { missing: Some(name), .. }) if !backend.is_up_to_date(&lease.slot.link()) => {
                return Err(passed_over(recoding.process.unsaid(&name)));
            }
            Err(misfit) => return Err(unfit(misfit.refusal)),
        }
        Ok(Some(Box::new(recoding)))
    }

    /// What to send in place of `original`, until it is `sent`.
    pub(super) fn poll_chunk(&mut self, cx: &mut Context<'_>, original: &Bytes) -> Poll<Result<Bytes, Status>> {
        loop {
            if let Some(chunk) = &self.ready {
                return Poll::Ready(Ok(chunk.clone()));
            }
            if let Some(learning) = &mut self.learning {
                let learnt = ready!(learning.poll_unpin(cx));
                self.learning = None;
                self.reader = learnt?.unwrap_or_else(|| self.reader.clone());
            }
            self.converted.catch_up();
            match self.recode(original) {
                Ok(chunk) => self.ready = Some(chunk),
                Err(Misfit { missing: Some(name), .. }) if self.asked.as_ref() != Some(&name) => {
                    let (process, path) = (self.process.clone(), self.reader.path.clone());
                    self.asked = Some(name.clone());
                    self.learning = Some(async move { process.learn(&path, &name).await }.boxed());
                }
                Err(misfit) => return Poll::Ready(Err(misfit.refusal)),
            }
        }
    }

    pub(super) fn sent(&mut self) {
        self.ready = None;
    }

    fn recode(&self, original: &Bytes) -> Result<Bytes, Misfit> {
        if !self.converted.by.may_be_misread_by(&self.reader) {
            return Ok(original.clone());
        }
        let (Process { backend, replica, .. }, path, missing) = (&self.process, &self.reader.path, Cell::new(None));
        let is_opaque = |name: &str| {
            let is_opaque = backend.has_no_type(name);
            missing.set((!is_opaque).then(|| name.to_owned()));
            is_opaque
        };
        self.converted.recode(original, &self.reader, &is_opaque).map_err(|fault| Misfit {
            refusal: Reason::SchemaDiffers.error(format!(
                "{replica} has another schema, and would misread this request to {path}: {fault}; finish or undo its \
                 release, or give a renamed field its old json_name"
            )),
            missing: missing.take(),
        })
    }
}

/// The method at `path` as the connection of `lease` has it. `None` if the operator has said not to ask.
fn reader(path: &str, lease: &Lease, backend: &Backend) -> Result<Option<Arc<Method>>, Status> {
    let (replica, advice) = (
        &lease.replica,
        "mend its reflection or, once all replicas are alike, give its back end a schema.descriptor_set",
    );
    let method = match &lease.description {
        Description::Known(schema) => schema.method(path),
        Description::None => return Ok(None),
        Description::Pending(cause) => {
            let message = format!("{replica} has not said which schema it has: {cause}; try again");
            return Err(Reason::SchemaPending.error(message));
        }
        Description::Withheld(cause) => {
            let message = format!("{replica} gives no schema, and might misread JSON for {path}: {cause}; {advice}");
            return Err(Reason::SchemaDiffers.error(message));
        }
    };
    if method.is_none_or(|method| method.types.is_err()) && backend.config().schema.is_by_reflection() {
        let message =
            format!("{replica} does not describe {path}; finish its release or, if it has that method, {advice}");
        return Err(Reason::SchemaDiffers.error_with_code(Code::Unimplemented, message));
    }
    Ok(method.cloned())
}
