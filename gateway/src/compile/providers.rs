//! Reads the keys by which callers are verified.

use std::collections::BTreeMap;
use std::sync::Arc;

use gateway_proxy::security::{External, Jwks, Jwt, KeySource, Kind, Provider, Providers};
use gateway_spec::{Key, KeyLocation, Problem, ProviderSpec};
use tidegate_rpc::auth::Keys;
use tidegate_rpc::tls::Connector;

pub(super) fn compile(specs: &BTreeMap<String, ProviderSpec>) -> Result<Providers, Problem> {
    let mut providers = Vec::new();
    for (name, spec) in specs {
        let key = Key::of("auth").name(name);
        let kind = match spec {
            ProviderSpec::ApiKeys { header, file } => Kind::ApiKeys {
                header: header.clone(),
                keys: key.name("api_keys").name("file").blame(Keys::file(file))?,
            },
            ProviderSpec::Jwt { header, config, keys } => {
                let jwt = Jwt::new(config.as_ref().clone(), key_source(keys, &key.name("jwt"))?);
                Kind::Jwt { header: header.clone(), jwt: Box::new(jwt) }
            }
            ProviderSpec::External(config) => {
                let connector = config.tls.as_ref().map(|tls| Connector::new(&tls.files())).transpose();
                let connector = key.name("external").name("tls").blame(connector)?;
                Kind::External(Box::new(External::new(config.as_ref().clone(), connector)))
            }
        };
        providers.push(Provider::new(name, kind));
    }
    Ok(Providers::new(providers, specs.values().flat_map(ProviderSpec::vouches_for).cloned().collect()))
}

fn key_source(location: &KeyLocation, key: &Key) -> Result<KeySource, Problem> {
    match location {
        KeyLocation::PublicFile(file) => key.name("key_file").blame(KeySource::public(file)),
        KeyLocation::SecretFile(file) => key.name("secret_file").blame(KeySource::secrets(file)),
        KeyLocation::Url { url, tls, refresh, max_age } => {
            let connector = key.name("jwks_ca").blame(tls.as_ref().map(Connector::new).transpose())?;
            Ok(KeySource::Url(Arc::new(Jwks::new(url.clone(), connector, *refresh, *max_age))))
        }
    }
}
