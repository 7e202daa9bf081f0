//! The `[http.openapi]` table of the configuration.

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::names::check_service;
use crate::values::{Glob, Text};

/// What the OpenAPI document says of itself, and what it lists.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OpenApiConfig {
    /// Default: "Tidegate".
    pub title: Option<String>,
    /// The version of the API. Default: Tidegate's release.
    pub version: Option<String>,
    /// In Markdown. Default: none.
    pub description: Option<String>,
    /// The URLs at which callers reach the API. Default: wherever the document came from.
    #[serde(deserialize_with = "urls")]
    pub servers: Vec<String>,
    /// The only services that it lists, as globs. This hides, and does not guard. Default: all.
    #[serde(deserialize_with = "services")]
    pub services: Option<Vec<Text<Glob>>>,
}

fn urls<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let checked = |url: String| {
        let is_url = ["https://", "http://", "/"].iter().any(|start| url.starts_with(start)) && !url.contains(' ');
        let advice = || D::Error::custom(format!("{url:?} is not a URL; write one like \"https://api.example.com\""));
        // Paths are appended to it as they are.
        is_url.then(|| url.strip_suffix('/').filter(|it| !it.is_empty()).unwrap_or(&url).to_owned()).ok_or_else(advice)
    };
    Vec::deserialize(deserializer)?.into_iter().map(checked).collect()
}

fn services<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Text<Glob>>>, D::Error> {
    let globs = Vec::<Text<Glob>>::deserialize(deserializer)?;
    let mut of_backends = globs.iter().filter(|glob| !tidegate_rpc::catalog::is_reserved(glob.as_str()));
    of_backends.try_for_each(|glob| check_service(glob)).map_err(D::Error::custom)?;
    Ok(Some(globs))
}
