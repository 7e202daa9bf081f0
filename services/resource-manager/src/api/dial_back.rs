//! Confirms that an executor is where it says, and is the only one with its id.

use std::time::Duration;

use prost::Message;
use tidegate_proto::task_executor::v1::{ExecutorInfo, GetInfoRequest};
use tidegate_rpc::{Address, Class, Reason};
use tonic::Status;

use super::{Api, executor_client};
use crate::active::Handle;

const ANSWER_LIMIT: Duration = Duration::from_millis(1500);
const MAX_ID_BYTES: usize = 128;
const MAX_INFO_BYTES: usize = 4096;
/// The most slots, calls or units of one named resource that an executor may offer.
const MAX_COUNT: u32 = 65_536;

impl Api {
    pub(super) async fn confirm(&self, active: &Handle, claimed: &ExecutorInfo) -> Result<(), Status> {
        check(claimed)?;
        let (id, address) = (claimed.executor_id.clone(), &claimed.address);
        let found = self.ask(address).await.map_err(|error| {
            let message = format!(
                "the resource manager cannot call this executor at {address}; \
                 set --advertise to an address that it can reach ({})",
                error.message()
            );
            Reason::ExecutorUnreachable.error(message)
        })?;
        if (&found.executor_id, &found.incarnation) != (&id, &claimed.incarnation) {
            let message = format!(
                "another process, executor {}, answers at {address}; give each executor its own --advertise",
                found.executor_id
            );
            return Err(Reason::AddressTaken.error(message));
        }

        let known = active.registration(id).await?;
        let Some(known) = known.filter(|known| known.address != *address) else { return Ok(()) };
        let is_twin = |it: ExecutorInfo| it.executor_id == claimed.executor_id && it.incarnation != claimed.incarnation;
        if self.ask(&known.address).await.is_ok_and(is_twin) {
            let message = format!(
                "executor {} already runs at {}; give each executor its own --data-dir, and not a copy of another's",
                known.executor_id, known.address
            );
            return Err(Reason::ExecutorIdTaken.error(message));
        }
        Ok(())
    }

    async fn ask(&self, address: &str) -> Result<ExecutorInfo, Status> {
        let address = address.parse::<Address>().map_err(|error| Reason::AddressInvalid.error(error.to_string()))?;
        let channel = self.channel_to_executor(address).class(Class::Control).timeout(ANSWER_LIMIT).wait_for_ready();
        Ok(executor_client(channel).get_info(GetInfoRequest {}).await?.into_inner().info.unwrap_or_default())
    }
}

fn check(info: &ExecutorInfo) -> Result<(), Status> {
    let capacity = info.capacity.clone().unwrap_or_default();
    let problem = if !(1..=MAX_ID_BYTES).contains(&info.executor_id.len()) {
        format!("an executor's id has 1 to {MAX_ID_BYTES} bytes")
    } else if info.encoded_len() > MAX_INFO_BYTES {
        format!("an executor's labels and resources must fit in {MAX_INFO_BYTES} bytes")
    } else if capacity.resources.into_values().chain([capacity.slots, capacity.calls]).any(|count| count > MAX_COUNT) {
        format!("an executor may offer {MAX_COUNT} slots, calls or units of a resource")
    } else {
        return Ok(());
    };
    Err(Reason::ExecutorInvalid.error(problem))
}
