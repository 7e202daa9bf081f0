//! A back end with no replicas, for the tests of the layers.

use std::sync::Arc;

use gateway_spec::{BackendConfig, LimitsConfig};
use gateway_transport::body::Body;
use http::Request;

use super::{Backend, BackendSettings, Call, Environment, Supervised, system_resolver};
use crate::limits::Limits;

pub(crate) fn backend(name: &str, config: &str) -> Arc<Backend> {
    let limits = Limits::default();
    limits.set(LimitsConfig::default());
    let environment = Environment { limits, workers: 1, resolver: system_resolver(), learnt: Arc::default() };
    let config: BackendConfig = toml::from_str(config).unwrap();
    let settings = Arc::new(BackendSettings { config, connector: None, secret: None });
    let mut supervised = Supervised::new(name, &settings, Arc::new(environment));
    supervised.configure(&settings, None);
    supervised.backend.clone()
}

/// A call to `/a.B/C` by the `route` with these keys.
pub(crate) fn call(backend: &Arc<Backend>, route: &str) -> Box<Call> {
    let request = Request::post("/a.B/C").header("x-old", "1").body(Body::full("hello")).unwrap();
    Call::new(request, backend.clone(), Arc::new(toml::from_str(route).unwrap()), None)
}
