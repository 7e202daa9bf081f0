//! Which address a service's next call tries first.

use std::time::Duration;

use parking_lot::Mutex;
use tower::retry::budget::TpsBudget;

use crate::{Address, Peers};

/// The processes that serve one service, and what the calls to them have learnt.
pub(super) struct Replicas {
    pub(super) peers: Peers,
    pub(super) service: &'static str,
    pub(super) addresses: Vec<Address>,
    /// The last to answer, or the hinted leader, which need not be among `addresses`.
    preferred: Mutex<Option<Address>>,
    pub(super) budget: TpsBudget,
}

impl Replicas {
    pub(super) fn new(peers: Peers, service: &'static str, addresses: Vec<Address>) -> Self {
        // A fifth of the calls, above a floor that covers every call in flight when a leader dies.
        let budget = TpsBudget::new(Duration::from_secs(10), 200, 0.2);
        Self { peers, service, preferred: Mutex::new(addresses.first().cloned()), addresses, budget }
    }

    pub(super) fn preferred(&self) -> Option<Address> {
        self.preferred.lock().clone()
    }

    pub(super) fn trial<'a>(&'a self, address: &'a Address) -> Trial<'a> {
        Trial { replicas: self, address, answered: false }
    }

    /// The addresses from the one after `address`, all the way round.
    pub(super) fn after(&self, address: &Address) -> impl Iterator<Item = &Address> {
        let next = self.addresses.iter().position(|known| known == address).map_or(0, |index| index + 1);
        self.addresses[next..].iter().chain(&self.addresses[..next])
    }
}

/// Moves the preference on unless the address answered, so that a frozen peer does not use up every call's deadline.
pub(super) struct Trial<'a> {
    replicas: &'a Replicas,
    address: &'a Address,
    pub(super) answered: bool,
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        let mut preferred = self.replicas.preferred.lock();
        match (self.answered, preferred.as_ref() == Some(self.address)) {
            (true, false) => *preferred = Some(self.address.clone()),
            (false, true) => *preferred = self.replicas.after(self.address).next().cloned(),
            _ => {}
        }
    }
}
