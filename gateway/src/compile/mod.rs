//! Makes the live objects of a [`Spec`]: it reads the keys, certificates and schemas that the configuration names, and
//! gives each route its guard. It uses no network, and puts nothing in force.

mod listeners;
mod providers;
mod routes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use gateway_proxy::settings::Settings;
use gateway_proxy::upstream::BackendSettings;
use gateway_spec::{BackendConfig, ConfigError, Flags, Key, Problem, SchemaConfig, Spec};
use gateway_transcode::schema::Schema;
use tidegate_rpc::auth::TokenSource;
use tidegate_rpc::tls::Connector;

use crate::flags::Config;

/// Parses and compiles `text`, which came from `flags.file`. It blocks.
pub(crate) fn load(text: &str, flags: &Config, previous: Option<&Settings>) -> Result<Settings, ConfigError> {
    let (file, listen, default_listen) = (flags.file.as_deref(), flags.listen.as_ref(), flags.default_listen.as_ref());
    let (backends, has_client_ca) = (&flags.backends, flags.has_client_ca);
    let spec = Spec::parse(text, Flags { file, listen, default_listen, backends, has_client_ca })?;
    let settings = compile(spec, previous).map_err(|problem| problem.locate(file, text))?;
    if let (Some(check), Some(path)) = (&flags.secret_file_check, file) {
        check.apply(text, path).map_err(|problem| problem.locate(file, text))?;
    }
    Ok(settings)
}

/// The keys that `previous` has fetched, and the calls that it has counted, carry over.
fn compile(spec: Spec, previous: Option<&Settings>) -> Result<Settings, Problem> {
    let providers = providers::compile(&spec.providers)?;
    if let Some(previous) = previous {
        providers.inherit(&previous.providers);
    }
    let routes = routes::compile(&spec, &providers, previous.map_or(&[], |previous| &previous.routes));
    let (mut backends, mut schemas) = (BTreeMap::new(), BTreeMap::new());
    for (name, config) in &spec.backends {
        let key = Key::of("backends").name(name);
        backends.insert(name.clone(), Arc::new(backend(config, &key)?));
        if let Some(schema) = schema(&config.schema, &key.name("schema"))? {
            schemas.insert(name.clone(), Arc::new(schema));
        }
    }
    let (listeners, default_route) = (listeners::compile(&spec)?, routes::default_route(&spec));
    Ok(Settings { spec, listeners, backends, schemas, providers, routes, default_route })
}

fn backend(config: &BackendConfig, key: &Key) -> Result<BackendSettings, Problem> {
    let connector = config.tls.as_ref().map(|tls| Connector::new(&tls.files())).transpose();
    let secret = config.credential.as_ref().map(|credential| TokenSource::file(&credential.file)).transpose();
    Ok(BackendSettings {
        config: config.clone(),
        connector: key.name("tls").blame(connector)?,
        secret: key.name("credential").name("file").blame(secret)?,
    })
}

fn schema(config: &SchemaConfig, key: &Key) -> Result<Option<Schema>, Problem> {
    let files = if config.descriptor_set.is_some() { "descriptor_set" } else { "proto_files" };
    key.name(files).blame(Schema::from_files(config).transpose())
}
