//! Where tokens come from: the environment, a file that it names, or the data directory of `tidegate up`.
//!
//! There is no flag for a token, because other users can read a process's arguments.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tidegate_rpc::auth::{Keys, Token, TokenSource, Tokens};
use tidegate_rpc::{DataDir, random_id};

const FILE: &str = "token";

pub(crate) fn from_environment() -> anyhow::Result<Option<TokenSource>> {
    source("TIDEGATE_TOKEN")
}

/// What a role accepts when `user` is the token of its users.
pub(crate) fn accepted(user: TokenSource) -> anyhow::Result<Tokens> {
    let scoped = variable("TIDEGATE_SCOPED_TOKENS_FILE").map(|path| Keys::file(path.as_ref())).transpose();
    let scoped = scoped.context("TIDEGATE_SCOPED_TOKENS_FILE must name a file as `tidegate token add` writes it")?;
    Ok(Tokens::from_sources(user, source("TIDEGATE_CLUSTER_TOKEN")?, scoped))
}

/// The files of tokens that the environment names.
pub(crate) fn files() -> impl Iterator<Item = PathBuf> {
    let names = ["TIDEGATE_TOKEN_FILE", "TIDEGATE_CLUSTER_TOKEN_FILE", "TIDEGATE_SCOPED_TOKENS_FILE"];
    names.into_iter().filter_map(variable).map(PathBuf::from)
}

/// Where `tidegate up` keeps its token.
pub(crate) fn stored_file(data_dir: &Path) -> PathBuf {
    data_dir.join(FILE)
}

/// The variable `name`, or else the file that `name_FILE` names.
fn source(name: &str) -> anyhow::Result<Option<TokenSource>> {
    if let Some(value) = variable(name) {
        let token: Token = value.to_string_lossy().parse().with_context(|| format!("{name} is malformed"))?;
        return Ok(Some(token.into()));
    }
    let file = variable(&format!("{name}_FILE")).map(|path| TokenSource::file(path.as_ref())).transpose();
    file.with_context(|| format!("{name}_FILE must name a file with a token, which `tidegate token init` can make"))
}

/// An empty variable counts as unset, which is how Compose passes on one that is missing.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

pub(crate) fn stored(data_dir: &Path) -> anyhow::Result<Option<TokenSource>> {
    let path = stored_file(data_dir);
    if matches!(path.try_exists(), Ok(false)) { Ok(None) } else { read_stored(&path).map(Some) }
}

pub(crate) fn stored_or_new(data_dir: &DataDir) -> anyhow::Result<TokenSource> {
    if let Some(token) = stored(data_dir.path())? {
        return Ok(token);
    }
    data_dir.write(FILE, format!("{}\n", new_secret()).as_bytes())?;
    read_stored(&stored_file(data_dir.path()))
}

fn read_stored(path: &Path) -> anyhow::Result<TokenSource> {
    TokenSource::file(path).context("the stored token is unreadable or malformed; delete it to get a new one")
}

/// 256 random bits.
pub(crate) fn new_secret() -> String {
    random_id() + &random_id()
}
