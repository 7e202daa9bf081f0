//! Keeps web back ends and their routes apart from those for gRPC.

use std::collections::BTreeMap;

use crate::backend::{BackendConfig, Protocol, SchemaConfig};
use crate::error::{Key, Problem};
use crate::route::RouteConfig;

impl BackendConfig {
    pub fn is_web(&self) -> bool {
        self.protocol != Protocol::Grpc
    }

    /// Refuses the keys that are for the other kind, and keeps a web back end from claiming any service.
    pub(crate) fn settle_protocol(&mut self, key: &Key) -> Result<(), Problem> {
        let usual = Self::default();
        if !self.is_web() {
            let advice = "this is for web back ends; add protocol = \"http\", or remove it";
            key.name("health").require(self.health.path.is_none(), "path", advice)?;
            key.require(self.response_timeout == usual.response_timeout, "response_timeout", advice)?;
            return key.require(self.idle_timeout == usual.idle_timeout, "idle_timeout", advice);
        }
        for (name, is_usual) in [
            ("services", self.services.is_none()),
            ("default", !self.default),
            ("versions", self.versions.is_none()),
            ("schema", self.schema == usual.schema),
            ("durable", self.durable == usual.durable),
        ] {
            key.require(is_usual, name, "this is for gRPC; a web back end gets what routes with `path` send it")?;
        }
        let advice = "a web back end has as many connections as its requests need; limit those with max_calls";
        key.require(self.max_connections == usual.max_connections, "max_connections", advice)?;
        key.name("health").require(self.health.service.is_empty(), "service", "this is for gRPC; give `path`")?;
        let is_path = self.health.path.as_ref().is_none_or(|path| path.as_str().starts_with('/'));
        key.name("health").require(is_path, "path", "start it with a slash, as in \"/healthz\"")?;
        self.services = Some(Vec::new());
        self.schema = SchemaConfig { reflection: false, ..usual.schema };
        Ok(())
    }
}

impl RouteConfig {
    pub fn is_web(&self) -> bool {
        self.path.is_some()
    }

    /// `backends` has all that the route names.
    pub(crate) fn check_protocol(&self, key: &Key, backends: &BTreeMap<String, BackendConfig>) -> Result<(), Problem> {
        let mut named = self.backend.iter().chain(self.split.keys()).chain(self.mirror.iter().map(|it| &it.backend));
        if let Some(name) = named.find(|name| backends[*name].is_web() != self.is_web()) {
            return Err(key.clone().problem(match self.is_web() {
                true => format!("a route with `path` needs a web back end; add protocol = \"http\" to {name}"),
                false => format!("{name} is a web back end, so its route needs a `path`, such as \"/app/*\""),
            }));
        }
        let Some(path) = &self.path else {
            return key.require(self.strip_prefix.is_none(), "strip_prefix", "this has no effect; add path");
        };
        key.require(self.names_backends(), "path", "add `backend`, the web back end that gets these requests")?;
        let advice = "this names gRPC methods; to restrict HTTP methods, write allow = [{ method = \"GET\" }]";
        key.require(self.method.is_none(), "method", advice)?;
        for (name, is_usual) in [
            ("service", self.service.is_none()),
            ("mirror", self.mirror.is_none()),
            ("durable", self.durable == Self::default().durable),
        ] {
            key.require(is_usual, name, "this is for gRPC, and cannot go with `path`; remove one of them")?;
        }
        for (name, is_usual) in [
            ("retry", self.retry.is_none()),
            ("hedge", self.hedge.is_none()),
            ("idempotent", self.idempotent != Some(true)),
        ] {
            key.require(is_usual, name, "a web request is repeated only if it never ran or is safe; remove this")?;
        }
        let rules = self.allow.iter().flatten().chain(&self.deny);
        let is_upper = rules.flat_map(|rule| &rule.method).all(|glob| !glob.as_str().contains(char::is_lowercase));
        key.require(is_upper, "path", "a rule's `method` is the HTTP method here; write it like \"GET\"")?;
        let fits = self.strip_prefix.as_ref().is_none_or(|prefix| path.is_below(prefix));
        key.require(fits, "strip_prefix", "`path` must begin with this, and then end or have a slash")
    }
}
