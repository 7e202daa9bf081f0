//! How a command finds Tidegate, and its token.

use std::path::PathBuf;

use anyhow::Context;
use etcetera::BaseStrategy;
use tidegate_client::{Address, Client};
use tidegate_rpc::auth::TokenSource;

use crate::tls::Tls;
use crate::token;

pub(crate) const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";

#[derive(clap::Args)]
#[command(next_help_heading = "Options of commands that call Tidegate")]
pub(crate) struct Connection {
    /// The gateways to call, with commas between them
    #[arg(long, global = true, env = "TIDEGATE_ENDPOINT", value_name = "ADDRESS,..", value_delimiter = ',')]
    #[arg(default_value = DEFAULT_ADDRESS)]
    endpoint: Vec<Address>,
    /// The data directory: `tidegate up` keeps its token there, which is used when TIDEGATE_TOKEN is not set
    #[arg(long, global = true, env = "TIDEGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    tls: Tls,
}

impl Connection {
    pub(crate) fn client(&self) -> anyhow::Result<Client> {
        let token = match token::from_environment()? {
            None => self.stored_token()?,
            token => token,
        };
        let (endpoints, token) = (self.endpoint.as_slice(), token.as_ref().map(TokenSource::first));
        Ok(match self.tls.connector()? {
            Some(connector) => Client::with_tls(endpoints, token, connector),
            None => Client::new(endpoints, token),
        })
    }

    /// The stored token is this machine's, and nobody asked to send it anywhere else.
    fn stored_token(&self) -> anyhow::Result<Option<TokenSource>> {
        if self.endpoint.iter().all(Address::is_loopback) { token::stored(&self.data_dir()?) } else { Ok(None) }
    }

    pub(crate) fn data_dir(&self) -> anyhow::Result<PathBuf> {
        self.data_dir.clone().map_or_else(default_data_dir, Ok)
    }
}

/// `tidegate` in the user's XDG state directory.
pub(crate) fn default_data_dir() -> anyhow::Result<PathBuf> {
    let state = etcetera::base_strategy::Xdg::new().ok().and_then(|xdg| xdg.state_dir());
    Ok(state.context("this user has no home directory; give --data-dir")?.join("tidegate"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_token_is_only_for_loopback() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("token"), "\u{feff}secret\r\n").unwrap();
        let token_for = |endpoints: &[&str]| {
            let endpoint = endpoints.iter().map(|text| text.parse().unwrap()).collect();
            Connection { endpoint, data_dir: Some(directory.path().into()), tls: Tls::default() }
                .stored_token()
                .unwrap()
        };
        assert_eq!(token_for(&["localhost:1", "[::1]:1"]).unwrap().first().reveal(), b"secret");
        assert!(token_for(&["localhost:1", "gateway.example:1"]).is_none());
    }
}
