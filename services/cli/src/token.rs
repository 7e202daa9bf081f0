//! Where tokens come from: the environment, or the data directory of `tidegate up`.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::Context;
use tidegate_rpc::auth::{Token, Tokens};
use tidegate_rpc::{DataDir, random_id};

const FILE: &str = "token";

/// There is no flag for it, because other users can read a process's arguments.
pub(crate) fn from_environment() -> anyhow::Result<Option<Token>> {
    variable("TIDEGATE_TOKEN")
}

/// What a role accepts when `user` is the token of its users.
pub(crate) fn accepted(user: Token) -> anyhow::Result<Tokens> {
    Ok(Tokens::new(user, variable("TIDEGATE_CLUSTER_TOKEN")?))
}

/// An empty variable counts as unset, which is how Compose passes on one that is missing.
fn variable(name: &str) -> anyhow::Result<Option<Token>> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    value.map(|value| value.to_string_lossy().parse().with_context(|| format!("{name} is malformed"))).transpose()
}

pub(crate) fn stored(data_dir: &Path) -> anyhow::Result<Option<Token>> {
    let path = data_dir.join(FILE);
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.with_context(|| format!("cannot read the token in {}", path.display()))?,
    };
    let token = text.trim_start_matches('\u{feff}').parse();
    Ok(Some(token.with_context(|| format!("{} is malformed; delete it to get a new token", path.display()))?))
}

pub(crate) fn stored_or_new(data_dir: &DataDir) -> anyhow::Result<Token> {
    if let Some(token) = stored(data_dir.path())? {
        return Ok(token);
    }
    let text = format!("{}{}\n", random_id(), random_id());
    data_dir.write(FILE, text.as_bytes())?;
    Ok(text.parse()?)
}

pub(crate) fn print(data_dir: &Path) -> anyhow::Result<ExitCode> {
    let token = match from_environment()? {
        Some(token) => token,
        None => stored(data_dir)?.with_context(|| {
            format!(
                "{} holds no token; run `tidegate up`, give its --data-dir, or set TIDEGATE_TOKEN",
                data_dir.display()
            )
        })?,
    };
    std::io::stdout().write_all(&[token.reveal(), b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}
