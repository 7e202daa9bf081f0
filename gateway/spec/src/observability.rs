//! `[observability]`.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::values::Period;

/// What the gateway writes about single calls.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ObservabilityConfig {
    /// A file that gets a line of JSON for each call, or "-" for stdout. A reload opens it again. Default: none.
    pub access_log: Option<PathBuf>,
    /// A call to a back end that takes this long is logged as a warning, unless it is a stream. Default: none.
    pub slow_call: Option<Period>,
    /// Gives an `x-request-id` to each call that has none, and returns it with the answer. Default: false.
    pub request_ids: bool,
}

impl ObservabilityConfig {
    pub const STDOUT: &str = "-";

    /// Makes a relative path relative to `directory`.
    pub(crate) fn anchor(&mut self, directory: &Path) {
        if let Some(path) = self.access_log.as_mut().filter(|path| path.as_os_str() != Self::STDOUT) {
            *path = directory.join(&path);
        }
    }
}
