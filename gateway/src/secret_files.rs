//! Finds the secret files of a configuration, so that the program can check who may read them.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use gateway_spec::{Key, Problem};
use toml::de::{DeTable, DeValue};

/// The keys that name a file with a secret. `*` is every table of a map or a list.
const SECRET_FILES: [&str; 9] = [
    "auth.*.api_keys.file",
    "auth.*.external.tls.key",
    "auth.*.jwt.secret_file",
    "backends.*.credential.file",
    "backends.*.tls.key",
    "listener_defaults.tls.key",
    "listener_defaults.tls.certificates.*.key",
    "listeners.*.tls.key",
    "listeners.*.tls.certificates.*.key",
];
/// The keys whose values may be secrets, which makes the configuration file itself one.
const SECRET_VALUES: [&str; 2] = ["backends.*.set_metadata.*", "routes.*.set_metadata.*"];

type Check = dyn Fn(&Path) -> Result<(), String> + Send + Sync;

/// Judges each file of a configuration that holds a secret, at the start and at every reload. It may block.
#[derive(Clone)]
pub struct SecretFileCheck(Arc<Check>);

impl SecretFileCheck {
    /// An error from `check` refuses the configuration, and should say what to do.
    pub fn new(check: impl Fn(&Path) -> Result<(), String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(check))
    }

    /// What is wrong by now with the secret files of `text`, which once passed.
    pub(crate) fn recheck(&self, text: &str, file: &Path) -> Option<String> {
        self.apply(text, file).err().map(|Problem { key, message }| format!("{key}: {message}"))
    }

    /// `text` is a valid configuration, from `file`.
    pub(crate) fn apply(&self, text: &str, file: &Path) -> Result<(), Problem> {
        let root = DeValue::Table(Key::default().blame(DeTable::parse(text))?.into_inner());
        let directory = file.parent().unwrap_or(Path::new(""));
        for (key, value) in SECRET_FILES.into_iter().flat_map(|pattern| find(&root, pattern)) {
            key.blame((self.0)(&directory.join(value.as_str().unwrap_or_default())))?;
        }
        match SECRET_VALUES.into_iter().flat_map(|pattern| find(&root, pattern)).next() {
            Some((key, _)) => (self.0)(file).map_err(|why| key.problem(format!("this may be a secret, and {why}"))),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for SecretFileCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretFileCheck(..)")
    }
}

fn find<'a, 'text>(root: &'a DeValue<'text>, pattern: &str) -> Vec<(Key, &'a DeValue<'text>)> {
    let mut found = vec![(Key::default(), root)];
    for step in pattern.split('.') {
        for (key, value) in std::mem::take(&mut found) {
            match value {
                DeValue::Table(table) => {
                    let fitting = table.iter().filter(|(name, _)| step == "*" || name.get_ref() == step);
                    found.extend(fitting.map(|(name, inner)| (key.name(name.get_ref()), inner.get_ref())));
                }
                DeValue::Array(list) => {
                    found.extend(list.iter().enumerate().map(|(index, inner)| (key.index(index), inner.get_ref())));
                }
                _ => {}
            }
        }
    }
    found
}
