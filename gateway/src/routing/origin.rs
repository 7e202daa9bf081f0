//! The listener and the peer that a request came by.

use std::net::SocketAddr;

use tidegate_rpc::{Reason, Refusal};

use crate::spec::{Offer, Offers};

/// Where a request came in.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) serves: Offers,
    /// `None` unless it came by TCP.
    pub(crate) peer: Option<SocketAddr>,
    /// It was made on this machine, and neither by another site's page nor through a proxy.
    pub(crate) this_machine: bool,
}

impl Origin {
    pub(crate) fn require(self, offer: Offer, path: &str) -> Result<(), Refusal> {
        if self.serves.has(offer) {
            return Ok(());
        }
        let message = format!("this listener does not serve {path}; call another, or add \"{offer}\" to its `serves`");
        Err(Reason::NotServedHere.refusal(message))
    }
}
