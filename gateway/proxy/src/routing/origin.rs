//! The listener and the peer that a request came by.

use std::net::SocketAddr;

use gateway_spec::{Offer, Offers};
use tidegate_rpc::{Reason, Refusal};

/// Where a request came in.
#[derive(Clone, Copy)]
pub struct Origin {
    pub serves: Offers,
    /// `None` unless it came by TCP.
    pub peer: Option<SocketAddr>,
    /// It was made on this machine, and neither by another site's page nor through a proxy.
    pub this_machine: bool,
}

impl Origin {
    pub fn require(self, offer: Offer, path: &str) -> Result<(), Refusal> {
        if self.serves.has(offer) {
            return Ok(());
        }
        let message = format!("this listener does not serve {path}; call another, or add \"{offer}\" to its `serves`");
        Err(Reason::NotServedHere.refusal(message))
    }
}
