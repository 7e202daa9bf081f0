//! Whether a submission repeats an earlier one, and may join it.

use tidegate_proto::internal::calls::v1::{Destination, FetchKeyedBodyResponse, KeyScope};
use tidegate_proto::tasks::v1::JobKind;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use super::locate::Located;
use crate::archive::stored::Stored;
use crate::state::key::{Key, salted};
use crate::submission::Submission;

impl Scheduler {
    pub(super) fn repeat_of(&self, submission: &Submission, stored: &[Stored]) -> Result<Option<Located>, Refusal> {
        let Submission { header, key, .. } = submission;
        if let Some(job) = self.state.job(&header.job_id) {
            return Ok(Some(Located::InMemory(job.number())));
        }
        let Some(key) = key else { return self.among(stored, |job| job.header.job_id == header.job_id) };
        let Some(earlier) = self.keyed(key, header.key_scope.as_ref(), stored)? else { return Ok(None) };
        let destinations = [self.job(&earlier).group(0).destination.as_ref(), submission.destinations.first()];
        if self.job(&earlier).header.digest == header.digest && !may_mean_otherwise(destinations.map(encoding)) {
            return Ok(Some(earlier));
        }
        let key = &header.key;
        Err(if header.kind() == JobKind::DurableCall {
            Reason::KeyReused.refusal(format!("idempotency-key {key:?} was used with another request; use a new key"))
        } else {
            // A library may order a body's map entries anew, so the difference need not be one that was meant.
            let message = format!(
                "request_id {key:?} belongs to job {}, which differs, if only in the bytes of a call's body; use a new \
                 one unless that is the job you meant",
                self.job(&earlier).header.job_id
            );
            Reason::RequestIdReused.refusal(message)
        })
    }

    /// The request that `key` was first used with.
    pub(crate) fn keyed_body(
        &self,
        key: &Key,
        scope: Option<&KeyScope>,
        stored: &[Stored],
    ) -> Result<FetchKeyedBodyResponse, Refusal> {
        let Some(earlier) = self.keyed(key, scope, stored)? else { return Ok(FetchKeyedBodyResponse::default()) };
        let group = self.job(&earlier).group(0);
        let body = group.call().map(|call| call.body.clone());
        let (revision, is_converted) = encoding(group.destination.as_ref());
        Ok(FetchKeyedBodyResponse { body, revision, is_converted })
    }

    /// The job that has `key`, for a caller who shows the credentials in `scope`.
    fn keyed(&self, key: &Key, scope: Option<&KeyScope>, stored: &[Stored]) -> Result<Option<Located>, Refusal> {
        let earlier = match self.state.index.keys.find(key) {
            Some(number) => Some(Located::InMemory(number)),
            None => self.among(stored, |job| job.key().is_some_and(|own| own.matches(key)))?,
        };
        let Some(header) = earlier.as_ref().map(|earlier| &self.job(earlier).header) else { return Ok(None) };
        match (&header.key_scope, scope) {
            (Some(first), Some(scope)) if first.credentials != salted(&header.job_id, &scope.credentials) => {
                let message =
                    "this idempotency-key was first sent with other credentials or claims; repeat the call with those";
                Err(Reason::NotTheCaller.refusal(message))
            }
            (Some(first), None) if *first != KeyScope::default() => {
                let message = "this gateway is too old to tell whose idempotency-key this is; repeat the call, and \
                               finish the upgrade of the gateways";
                Err(Reason::UpgradeUnfinished.refusal(message))
            }
            _ => Ok(earlier),
        }
    }
}

/// The revision of a call's body, and whether a gateway made that body from JSON.
fn encoding(destination: Option<&Destination>) -> (u64, bool) {
    destination.and_then(|it| it.context.as_ref()).map_or((0, false), |it| (it.revision, it.is_converted))
}

/// The same bytes may mean something else by other types, which only a gateway can tell. Where both are the caller's
/// own, that caller has not changed.
fn may_mean_otherwise([(first, is_first_converted), (own, is_converted)]: [(u64, bool); 2]) -> bool {
    (is_first_converted || is_converted) && first != own && first != 0 && own != 0
}
