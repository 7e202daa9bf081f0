//! The four roles together, as real processes.

mod crash;
mod peers;
mod start;
mod versions;

use tidegate_client::Client;
use tidegate_test_harness::{Process, Site, TOKEN};

fn site() -> Site {
    Site::new(env!("CARGO_BIN_EXE_tidegate"))
}

fn client(server: &Process) -> Client {
    Client::new([server.address.parse().expect("an address")], Some(TOKEN.parse().expect("a token")))
}
