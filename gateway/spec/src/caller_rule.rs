//! An entry of a route's `allow` or `deny`.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::auth::ProviderSpec;
use crate::error::{Key, Problem};
use crate::names::{is_any, is_name};
use crate::network::Network;
use crate::values::{Glob, Text};

/// Some callers' calls to some methods. A call must fit every key that is given.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CallerRule {
    /// Matches the verified caller, `PROVIDER:NAME`, as a glob. Default: anyone.
    pub caller: Option<Text<Glob>>,
    /// Matches the method name as a glob or, on a route with `path`, the HTTP method. Default: any.
    pub method: Option<Text<Glob>>,
    /// Matches the client's address, as one address or a range such as "10.0.0.0/8". Default: any.
    pub address: Option<Text<Network>>,
    /// Matches a JWT in which each of these claims equals the value, or is a list or a scope that contains it.
    #[serde(default)]
    pub claims: BTreeMap<String, ClaimValue>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "write one string, whole number or boolean; for a claim inside another, write \"outer.inner\" in quotes, and for either of two values, two rules"
)]
#[schemars(inline)]
pub enum ClaimValue {
    Text(String),
    Number(i64),
    Flag(bool),
}

impl CallerRule {
    /// Whether it fits a call whoever makes it, and from wherever.
    pub(crate) fn is_for_anyone(&self) -> bool {
        is_any(&self.caller) && self.address.is_none() && self.claims.is_empty()
    }

    /// A denial that can never match would leave a route open in silence. `auth` is the route's.
    pub(crate) fn check(
        &self,
        key: &Key,
        auth: &[String],
        providers: &BTreeMap<String, ProviderSpec>,
    ) -> Result<(), Problem> {
        let bare = self.method.as_ref().is_none_or(|method| is_name(method));
        key.require(bare, "method", "write the method's name alone, such as \"GetOrder\" or \"Get*\"")?;
        let has_jwt = auth.iter().any(|name| matches!(providers.get(name), Some(ProviderSpec::Jwt { .. })));
        key.require(self.claims.is_empty() || has_jwt, "claims", "only a JWT has claims; add a jwt provider to auth")?;
        let Some(caller) = self.caller.as_ref().map(|glob| glob.as_str()) else { return Ok(()) };
        let named: Vec<_> =
            auth.iter().filter(|name| providers.get(*name).is_none_or(ProviderSpec::names_callers)).collect();
        let advice = if auth.is_empty() { "add auth" } else { "give the external provider a caller_header" };
        let first =
            named.first().ok_or_else(|| key.name("caller").problem(format!("nobody is verified here; {advice}")))?;
        let fixed = caller.split(['*', '?']).next().unwrap_or_default();
        let possible = |name: &&String| {
            let prefix = format!("{name}:");
            fixed.starts_with(&prefix) || (fixed != caller && prefix.starts_with(fixed))
        };
        let advice = format!("start with a name from this route's auth, as in \"{first}:NAME\"");
        key.require(named.iter().any(possible), "caller", &advice)?;
        let escaped = caller.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',');
        key.require(escaped, "caller", "percent-encode spaces, commas and what is not ASCII, as tidegate-caller does")
    }
}

impl fmt::Display for CallerRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = vec![match (&self.caller, &self.method) {
            (Some(caller), Some(method)) => format!("{} by {}", method.as_str(), caller.as_str()),
            (Some(only), None) | (None, Some(only)) => only.as_str().to_owned(),
            (None, None) => "*".to_owned(),
        }];
        words.extend(self.address.iter().map(|network| format!("from {}", network.0)));
        words.extend(self.claims.iter().map(|(name, value)| match value {
            ClaimValue::Text(text) => format!("with {name}={text}"),
            ClaimValue::Number(number) => format!("with {name}={number}"),
            ClaimValue::Flag(flag) => format!("with {name}={flag}"),
        }));
        f.write_str(&words.join(" "))
    }
}
