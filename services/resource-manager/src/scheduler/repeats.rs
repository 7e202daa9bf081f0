//! Whether a submission repeats an earlier one, and may join it.

use bytes::Bytes;
use tidegate_proto::internal::calls::v1::{FetchKeyedBodyRequest, KeyScope};
use tidegate_proto::tasks::v1::JobKind;
use tidegate_rpc::status;
use tonic::{Code, Status};

use super::{Accepted, Scheduler};
use crate::errors::invalid;
use crate::state::job::Job;
use crate::state::key::{Key, salted};
use crate::submission::Submission;

impl Scheduler {
    pub(super) fn repeat_of(&self, Submission { header, specs, .. }: &Submission) -> Result<Option<Accepted>, Status> {
        if let Some(&job) = self.state.index.ids.get(&header.job_id) {
            return Ok(Some(Accepted { job, duplicate: false }));
        }
        let Some(key) = specs.first().and_then(|first| Key::of(header, first)) else { return Ok(None) };
        let Some(job) = self.keyed(&key, header.key_scope.as_ref())? else { return Ok(None) };
        if job.header.digest == header.digest {
            return Ok(Some(Accepted { job: job.number(), duplicate: true }));
        }
        let key = &header.key;
        Err(if header.kind() == JobKind::DurableCall {
            invalid("KEY_REUSED", format!("idempotency-key {key:?} was used with another request; use a new key"))
        } else {
            invalid("REQUEST_ID_REUSED", format!("request_id {key:?} was used for another job; use a new one"))
        })
    }

    pub(crate) fn keyed_body(&self, request: &FetchKeyedBodyRequest) -> Result<Option<Bytes>, Status> {
        let scope = request.key_scope.as_ref();
        let job = self.keyed(&Key::new(&request.caller, &request.method, &request.idempotency_key, scope), scope)?;
        Ok(job.and_then(|job| job.group(0).call()).map(|call| call.body.clone()))
    }

    /// The job that has `key`, for a caller who shows the credentials in `scope`.
    fn keyed(&self, key: &Key, scope: Option<&KeyScope>) -> Result<Option<&Job>, Status> {
        let Some(job) = self.state.index.keys.find(key).map(|job| &*self.state.jobs[&job]) else { return Ok(None) };
        match (&job.header.key_scope, scope) {
            (Some(first), Some(scope)) if first.credentials != salted(&job.header.job_id, &scope.credentials) => {
                let message = "this idempotency-key was first sent with other credentials; repeat the call with those";
                Err(status::error(Code::PermissionDenied, "NOT_THE_CALLER", message))
            }
            (Some(first), None) if *first != KeyScope::default() => {
                let message = "this gateway is too old to tell whose idempotency-key this is; repeat the call, and \
                               finish the upgrade of the gateways";
                Err(status::error(Code::Unavailable, "UPGRADE_UNFINISHED", message))
            }
            _ => Ok(Some(job)),
        }
    }
}
