//! Sets, shows and controls schedules.

use tidegate_proto::schedules::v1::schedule_service_client::ScheduleServiceClient;
use tidegate_proto::schedules::v1::schedule_service_server::SERVICE_NAME;
use tidegate_rpc::Channel;

use crate::Client;

impl Client {
    /// The cluster's schedules. Only a gateway serves them.
    pub fn schedules(&self) -> ScheduleServiceClient<Channel> {
        ScheduleServiceClient::new(self.channel(SERVICE_NAME))
    }
}
