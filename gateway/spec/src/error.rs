//! Says where a configuration is wrong, and what to write instead.

use std::fmt;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

/// A configuration that cannot be used.
#[derive(Debug)]
pub struct ConfigError {
    file: Option<PathBuf>,
    line: Option<usize>,
    key: String,
    message: String,
}

impl ConfigError {
    pub fn new(file: Option<&Path>, text: &str, offset: Option<usize>, key: String, message: String) -> Self {
        let line = offset.map(|offset| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1);
        Self { file: file.map(Path::to_owned), line, key, message }
    }

    /// A fault of the file as a whole, or of one line, that concerns no key.
    pub(crate) fn at_line(file: &Path, line: Option<usize>, message: String) -> Self {
        Self { file: Some(file.to_owned()), line, key: String::new(), message }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, _) => {}
        }
        if !self.key.is_empty() {
            write!(f, "{}: ", self.key)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

/// The way to a value, such as `routes[2].backend`.
#[derive(Clone, Debug, Default)]
pub struct Key(Vec<Step>);

#[derive(Clone, Debug)]
enum Step {
    Name(String),
    Index(usize),
}

/// A value that is well formed, but makes no sense beside the others.
#[derive(Debug)]
pub struct Problem {
    pub key: Key,
    pub message: String,
}

impl Problem {
    /// Finds its line in `text`, which came from `file`.
    pub fn locate(self, file: Option<&Path>, text: &str) -> ConfigError {
        ConfigError::new(file, text, self.key.offset(text), self.key.to_string(), self.message)
    }
}

impl Key {
    pub fn of(name: &str) -> Self {
        Self::default().name(name)
    }

    pub fn name(&self, name: &str) -> Self {
        Self([&self.0[..], &[Step::Name(name.to_owned())]].concat())
    }

    pub fn index(&self, index: usize) -> Self {
        Self([&self.0[..], &[Step::Index(index)]].concat())
    }

    pub fn problem(self, message: impl Into<String>) -> Problem {
        Problem { key: self, message: message.into() }
    }

    /// Fails with `message` about the key `name` below this one, unless `holds`.
    pub fn require(&self, holds: bool, name: &str, message: &str) -> Result<(), Problem> {
        if holds { Ok(()) } else { Err(self.name(name).problem(message)) }
    }

    /// Fails unless `name`, which a user chose for a table below this one, is fit for logs and metadata.
    pub(crate) fn require_plain(&self, name: &str) -> Result<(), Problem> {
        let plain = (1..=128).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        self.require(plain, name, "a name has up to 128 letters, digits, _, - and .")
    }

    /// Puts a failure down to this key.
    pub fn blame<T>(&self, outcome: Result<T, impl fmt::Display>) -> Result<T, Problem> {
        outcome.map_err(|error| self.clone().problem(error.to_string()))
    }

    /// Where in `text` the value stands or, if it is missing, the nearest table around it.
    fn offset(&self, text: &str) -> Option<usize> {
        let root = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
        let (mut value, mut offset) = (&root, None);
        for step in &self.0 {
            let inner = match step {
                Step::Name(name) => value.get(name.as_str()),
                Step::Index(index) => value.get(*index),
            };
            let Some(inner) = inner else { break };
            (value, offset) = (inner.get_ref(), Some(inner.span().start));
        }
        offset
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, step)| match step {
            Step::Name(name) if position == 0 => write!(f, "{}", name.escape_debug()),
            Step::Name(name) => write!(f, ".{}", name.escape_debug()),
            Step::Index(index) => write!(f, "[{index}]"),
        })
    }
}

/// Advice for someone who wrote `wrong` where one of `known` belongs.
pub fn suggest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 30;
    let known: Vec<_> = known.into_iter().collect();
    let likeness = |name: &str| strsim::jaro_winkler(wrong, name);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("use one of {}", known[..known.len().min(MOST_LISTED)].join(", ")),
        None => "none is defined".to_owned(),
    }
}

/// Puts what serde says in the terms of TOML. It has names in backticks.
pub(crate) fn reword(message: &str) -> String {
    if let Some((_, expected)) = message.rsplit_once(", expected ").filter(|_| message.starts_with("invalid ")) {
        return format!("this value does not fit; write {}", in_toml(expected.trim()));
    }
    let mut names = message.split('`').skip(1).step_by(2);
    match (message.split(" `").next(), names.next()) {
        (Some("unknown field"), Some(wrong)) => format!("unknown key `{wrong}`; {}", suggest(wrong, names)),
        (Some("unknown variant"), Some(wrong)) => format!("unknown value `{wrong}`; {}", suggest(wrong, names)),
        (Some("missing field"), Some(missing)) => format!("the key `{missing}` is missing; add it"),
        (Some("duplicate key"), None) => "this is given twice; keep one".to_owned(),
        _ => message.trim().to_owned(),
    }
}

fn in_toml(rust_type: &str) -> &str {
    match rust_type {
        "a sequence" => "a list in brackets, or [[NAME]] above each of its tables",
        "u32" => "a whole number from 0 to 4294967295",
        "a nonzero u32" => "a whole number from 1 to 4294967295",
        "f64" => "a number",
        "a boolean" => "true or false, with no quotes",
        table if table == "a map" || table.starts_with("struct ") => "a table, as { key = value } or below [NAME]",
        other => other,
    }
}
