//! A back end's configuration, with what was read from the files that it names.

use std::ops::Deref;

use gateway_spec::BackendConfig;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use tidegate_rpc::auth::TokenSource;
use tidegate_rpc::tls::Connector;

pub struct BackendSettings {
    pub config: BackendConfig,
    /// Set if the configuration has `tls`.
    pub connector: Option<Connector>,
    /// Set if the configuration has a `credential`.
    pub secret: Option<TokenSource>,
}

impl BackendSettings {
    /// Puts the back end's own credential, if it has one, in place of the caller's.
    pub(super) fn present_credential(&self, headers: &mut HeaderMap) {
        let (Some(credential), Some(secret)) = (&self.config.credential, &self.secret) else { return };
        let (name, token) = (credential.name(), secret.first());
        let mut value = if name == AUTHORIZATION {
            token.header()
        } else {
            HeaderValue::from_bytes(token.reveal()).expect("a token is visible ASCII")
        };
        value.set_sensitive(true);
        headers.insert(name, value);
    }
}

impl Deref for BackendSettings {
    type Target = BackendConfig;

    fn deref(&self) -> &BackendConfig {
        &self.config
    }
}
