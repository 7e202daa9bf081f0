//! Finds, replays and pauses durable calls.

use tidegate_proto::calls::v1::call_admin_service_client::CallAdminServiceClient;
use tidegate_proto::calls::v1::call_admin_service_server::SERVICE_NAME;
use tidegate_rpc::{Channel, MAX_MESSAGE_BYTES};

use crate::Client;

/// A call's request and reply both come as bytes and as JSON.
const LARGEST_ANSWER: usize = 8 * MAX_MESSAGE_BYTES;

impl Client {
    /// The cluster's durable calls. Only a gateway serves them.
    pub fn calls(&self) -> CallAdminServiceClient<Channel> {
        CallAdminServiceClient::new(self.channel(SERVICE_NAME)).max_decoding_message_size(LARGEST_ANSWER)
    }
}
