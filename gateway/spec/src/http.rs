//! The `[http]` table of the configuration.

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::openapi::OpenApiConfig;
use crate::values::{Size, Text};
use crate::web_path::Prefix;

/// How methods are served as REST, Connect and gRPC-Web.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HttpConfig {
    /// Serves REST, Connect and gRPC-Web below this path, such as "/api". Default: none.
    pub path_prefix: Option<Text<Prefix>>,
    /// The largest body or message that is converted, before and after decompression. 16 MiB by default.
    #[serde(deserialize_with = "body_size")]
    #[schemars(with = "Size")]
    pub max_body_size: usize,
    /// The origins whose pages may call, such as `https://app.example.com`. `*` allows any, without cookies.
    #[serde(deserialize_with = "origins")]
    pub cors_origins: Vec<String>,
    /// Skip unknown JSON fields and query parameters, and unknown enum names in JSON, rather than refuse them.
    pub ignore_unknown_fields: bool,
    /// Write fields that have their default value too.
    pub emit_default_values: bool,
    /// Write field names as the `.proto` file spells them, not in lowerCamelCase.
    pub use_proto_names: bool,
    pub openapi: OpenApiConfig,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            path_prefix: None,
            max_body_size: 16 << 20,
            cors_origins: Vec::new(),
            ignore_unknown_fields: false,
            emit_default_values: false,
            use_proto_names: false,
            openapi: OpenApiConfig::default(),
        }
    }
}

impl HttpConfig {
    /// Empty if there is none.
    pub fn prefix(&self) -> &str {
        self.path_prefix.as_ref().map_or("", |prefix| prefix.as_str())
    }
}

fn body_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let size = Size::deserialize(deserializer)?.get();
    if !(1 << 10..=512 << 20).contains(&size) {
        return Err(D::Error::custom("max_body_size must be from 1 KiB to 512 MiB"));
    }
    Ok(size)
}

fn origins<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let as_browsers_send_it = |text: String| {
        let origin = text.strip_suffix('/').unwrap_or(&text).to_ascii_lowercase();
        let is_host = |host: &str| !host.contains(['*', '@']) && host.parse::<http::uri::Authority>().is_ok();
        let default_port = match origin.split_once("://") {
            None if origin == "*" => "",
            Some(("http", host)) if is_host(host) => ":80",
            Some(("https", host)) if is_host(host) => ":443",
            Some((scheme, host)) if !scheme.is_empty() && is_host(host) => "",
            _ => {
                return Err(format!("{text:?} is not an origin; write one like \"https://app.example.com\", or \"*\""));
            }
        };
        Ok(origin.strip_suffix(default_port).unwrap_or(&origin).to_owned())
    };
    let origins = Vec::<String>::deserialize(deserializer)?.into_iter().map(as_browsers_send_it);
    origins.collect::<Result<_, _>>().map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_checked_and_put_as_browsers_send_them() {
        let text = "max_body_size = '1 MiB'\ncors_origins = ['HTTPS://App.test:443/', 'http://[::1]:8080', '*']";
        let config: HttpConfig = toml::from_str(text).unwrap();
        assert_eq!(config.max_body_size, 1 << 20);
        assert_eq!(config.cors_origins, ["https://app.test", "http://[::1]:8080", "*"]);
        for origin in ["app.test", "https://app.test/page", "https://*.test", "null", ""] {
            let error = toml::from_str::<HttpConfig>(&format!("cors_origins = ['{origin}']")).unwrap_err();
            assert!(error.message().contains("is not an origin"), "{origin}");
        }
        assert!(toml::from_str::<HttpConfig>("max_body_size = '5 GiB'").is_err());
    }
}
