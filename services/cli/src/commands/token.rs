//! `tidegate token`: prints the token, and keeps the files of tokens and API keys.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use tidegate_rpc::auth::{Holder, Keys, Scope};
use tidegate_rpc::watched::Contents;

use crate::connection::Connection;
use crate::private_file::{self, OWNER_ONLY};
use crate::token;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  curl -H \"authorization: Bearer $(tidegate token)\" 127.0.0.1:7400/tidegate/v1/jobs"
)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a file with a new token, for TIDEGATE_TOKEN_FILE, unless the file exists
    #[command(after_help = "Example:\n  tidegate token init /etc/tidegate/token")]
    Init {
        /// The file to make
        #[arg(env = "TIDEGATE_TOKEN_FILE")]
        file: PathBuf,
    },
    /// Make a scoped token or an API key: print it once, and add its hash to a file
    ///
    /// Roles accept the tokens in the file that TIDEGATE_SCOPED_TOKENS_FILE names. A gateway accepts the API keys in
    /// the file that its configuration names. Both notice a change within a second.
    #[command(after_help = "Example:\n  tidegate token add scoped-tokens ci --scope read,submit-commands")]
    Add {
        /// The file of tokens or of API keys; it is made if need be
        file: PathBuf,
        /// Whose it is; one name may have several
        name: String,
        /// read, journal-write, submit-calls, submit-commands or admin; an API key has none
        #[arg(long, value_name = "SCOPE,..", value_delimiter = ',')]
        scope: Vec<Scope>,
    },
    /// Remove a name's scoped tokens or API keys from a file
    #[command(after_help = "Example:\n  tidegate token remove scoped-tokens ci --keep-newest")]
    Remove {
        /// The file of tokens or of API keys
        file: PathBuf,
        /// Whose they are
        name: String,
        /// Keep the one that was added last, to finish a replacement
        #[arg(long)]
        keep_newest: bool,
    },
}

pub(crate) fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    match args.action {
        None => print(connection)?,
        Some(Action::Init { file }) => init(&file)?,
        Some(Action::Add { file, name, scope }) => add(&file, &Holder::new(&name, scope).map_err(|e| anyhow!(e))?)?,
        Some(Action::Remove { file, name, keep_newest }) => remove(&file, &name, keep_newest)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print(connection: &Connection) -> anyhow::Result<()> {
    let source = match token::from_environment()? {
        Some(source) => source,
        None => {
            let data_dir = connection.data_dir()?;
            let advice = "run `tidegate up`, give its --data-dir, or set TIDEGATE_TOKEN";
            token::stored(&data_dir)?.with_context(|| format!("{} holds no token; {advice}", data_dir.display()))?
        }
    };
    Ok(stdout().write_all(&[source.first().reveal(), b"\n"].concat())?)
}

fn init(file: &Path) -> anyhow::Result<()> {
    // A file that exists may be on a volume that cannot be written.
    if !file.is_file() && !private_file::create(file, &format!("{}\n", token::new_secret()), OWNER_ONLY)? {
        ensure!(file.is_file(), "{} exists, but is not a file", file.display());
    }
    Ok(())
}

fn add(file: &Path, holder: &Holder) -> anyhow::Result<()> {
    let _lock = private_file::lock_beside(file)?;
    let mut lines = if file.exists() { lines(file)? } else { Vec::new() };
    let secret = token::new_secret();
    lines.push(holder.line(&secret.parse()?));
    save(file, &lines)?;
    Ok(writeln!(stdout(), "{secret}")?)
}

fn remove(file: &Path, name: &str, keep_newest: bool) -> anyhow::Result<()> {
    let _lock = private_file::lock_beside(file)?;
    let lines = lines(file)?;
    let is_theirs = |line: &String| line.split_ascii_whitespace().next() == Some(name);
    let newest = lines.iter().rposition(is_theirs).with_context(|| format!("{} has no {name:?}", file.display()))?;
    let stays = |(index, line): &(usize, String)| !is_theirs(line) || (keep_newest && *index == newest);
    save(file, &lines.into_iter().enumerate().filter(stays).map(|(_, line)| line).collect::<Vec<_>>())
}

fn lines(file: &Path) -> anyhow::Result<Vec<String>> {
    Ok(Contents::read(file)?.text()?.lines().map(str::to_owned).collect())
}

/// A role would ignore a file with a bad line, and the change with it.
fn save(file: &Path, lines: &[String]) -> anyhow::Result<()> {
    let text: String = lines.iter().flat_map(|line| [line, "\n"]).collect();
    Keys::parse(&text)
        .map_err(|problem| anyhow!("{} is unchanged, for it has a fault in {problem}", file.display()))?;
    private_file::replace(file, &text, OWNER_ONLY)
}
