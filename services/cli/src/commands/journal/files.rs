//! Backs up, restores, checks and repairs a journal's data.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use tidegate_journal::offline;
use tidegate_proto::journal::v1::BackupRequest;
use tidegate_resource_manager::Census;
use tidegate_rpc::Reason;

use crate::connection::Connection;
use crate::private_file::{Draft, OWNER_ONLY, restrict_to_owner};
use crate::roles::journal::directory_in;

/// A backup that finds damage in the archive has it mended, and so succeeds when it is tried again.
const BACKUP_TRIES: u32 = 5;

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// Write a consistent copy of every journal, and of the jobs, while the cluster serves
    #[command(after_help = "Example:\n  tidegate journal backup tidegate.backup")]
    Backup {
        /// The file to write, or - for stdout
        file: PathBuf,
        /// Read the stopped node in --data-dir, for a cluster that has lost its majority
        #[arg(long)]
        offline: bool,
    },
    /// Make --data-dir that of the first node of a new cluster, from a backup
    #[command(after_help = "Example:\n  tidegate journal restore tidegate.backup --data-dir /var/lib/tidegate")]
    Restore {
        /// The backup, or - for stdin
        file: PathBuf,
    },
    /// Check every checksum of a backup, or of the stopped node in --data-dir, and fail if there is damage
    #[command(after_help = "Example:\n  tidegate journal verify --data-dir /var/lib/tidegate")]
    Verify {
        /// A backup, or - for stdin
        file: Option<PathBuf>,
    },
    /// Say how the stopped single node in --data-dir can be mended, and what that would drop
    #[command(after_help = "Example:\n  tidegate journal repair --data-dir /var/lib/tidegate")]
    Repair {
        /// Make the repair, and drop what it says
        #[arg(long)]
        yes: bool,
    },
}

pub(super) async fn run(args: Args, connection: &Connection) -> anyhow::Result<()> {
    match args {
        Args::Backup { file, offline } if file == Path::new("-") => {
            ensure!(!io::stdout().is_terminal(), "a backup is not text; name a file, or redirect stdout");
            let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            if !stdout.metadata()?.is_file() {
                return back_up(connection, offline, &stdout).await;
            }
            // The shell made the file, most often for everyone to read.
            restrict_to_owner(&stdout).context("cannot make the file on stdout private; name a file of your own")?;
            back_up(connection, offline, &stdout).await?;
            stdout.sync_all().context("cannot sync the backup")
        }
        Args::Backup { file, offline } => {
            let mut tries = 0;
            let draft = loop {
                let draft = Draft::of(&file, OWNER_ONLY)?;
                // A draft has the mode of the file that it replaces.
                restrict_to_owner(draft.file()).with_context(|| format!("cannot make {} private", file.display()))?;
                tries += 1;
                match back_up(connection, offline, draft.file()).await {
                    Err(error) if tries < BACKUP_TRIES && is_being_mended(&error) => {}
                    outcome => break outcome.map(|()| draft).context("no backup was made")?,
                }
            };
            let size = ByteSize(draft.file().metadata()?.len());
            draft.finish()?;
            Ok(writeln!(io::stdout(), "wrote {size} to {}", file.display())?)
        }
        Args::Restore { file } => {
            let data_dir = connection.data_dir()?;
            let (backup, name) = open_backup(&file)?;
            let restored = offline::restore(&directory_in(&data_dir), backup, name).await?;
            Ok(writeln!(io::stdout(), "restored {} into {}", describe(&restored)?, data_dir.display())?)
        }
        Args::Repair { yes } => repair(&directory_in(&connection.data_dir()?), yes).await,
        Args::Verify { file: None } => verify(&directory_in(&connection.data_dir()?)),
        Args::Verify { file: Some(file) } => {
            let (backup, name) = open_backup(&file)?;
            let report = offline::verify_backup(backup, name)?;
            let (segments, size) = (report.segments, ByteSize(report.segment_bytes));
            Ok(writeln!(io::stdout(), "no damage (segments: {segments}, in segments: {size})")?)
        }
    }
}

fn is_being_mended(error: &anyhow::Error) -> bool {
    error.downcast_ref::<tonic::Status>().and_then(Reason::of) == Some(Reason::ArchiveDamaged)
}

fn describe(restored: &offline::Restored) -> anyhow::Result<String> {
    let mut census = Census::default();
    restored.read_system_journal(Census::JOURNAL, |record| census.read(&record))?;
    census.skip_archived(|number| restored.has_archived(number))?;
    let ((pending_calls, ended_calls), (unfinished_jobs, ended_jobs)) = (census.calls(), census.jobs());
    let count = |count: u64, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    Ok(format!(
        "{}, {}, {}, {} and {}",
        count(restored.journals as u64, "journal"),
        count(pending_calls, "pending call"),
        count(restored.archived_calls + ended_calls, "ended call"),
        count(unfinished_jobs, "unfinished job"),
        count(restored.archived_jobs + ended_jobs, "ended job"),
    ))
}

async fn repair(directory: &Path, confirmed: bool) -> anyhow::Result<()> {
    let (repair, mut stdout) = (offline::Repair::plan(directory)?, io::stdout());
    if repair.findings().is_empty() {
        return Ok(writeln!(stdout, "no damage, so there is nothing to repair")?);
    }
    for finding in repair.findings() {
        writeln!(stdout, "{}\n  {}", finding.damage, finding.remedy)?;
    }
    let cost = if repair.findings().iter().any(|finding| finding.drops_data) {
        "copy the directory first, or restore a backup if that loses less"
    } else {
        "it drops nothing that can be read"
    };
    ensure!(confirmed, "nothing was changed; run this again with --yes to make the repair: {cost}");
    repair.apply().await?;
    Ok(writeln!(
        stdout,
        "the repair of {} is made; start the node, which mends what was left to it",
        directory.display()
    )?)
}

/// A backup, and its name for errors.
fn open_backup(file: &Path) -> anyhow::Result<(Box<dyn Read>, &Path)> {
    if file == Path::new("-") {
        return Ok((Box::new(io::stdin()), Path::new("stdin")));
    }
    ensure!(!file.is_dir(), "{} is a directory, not a backup; give a node's directory as --data-dir", file.display());
    let backup = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok((Box::new(BufReader::new(backup)), file))
}

async fn back_up(connection: &Connection, offline: bool, mut backup: impl Write) -> anyhow::Result<()> {
    if offline {
        offline::back_up(&directory_in(&connection.data_dir()?), &mut backup).await?;
    } else {
        let mut parts = connection.client()?.journal_admin().backup(BackupRequest {}).await?.into_inner();
        while let Some(part) = parts.message().await? {
            backup.write_all(&part.data)?;
        }
    }
    Ok(backup.flush()?)
}

fn verify(directory: &Path) -> anyhow::Result<()> {
    let (report, mut stdout) = (offline::verify(directory)?, io::stdout());
    report.damage.iter().try_for_each(|damage| writeln!(stdout, "{damage}"))?;
    if let Some(torn) = report.torn_tail {
        let (file, offset) = (torn.file.display(), torn.offset);
        writeln!(stdout, "{file} ends at offset {offset} with an unacknowledged write, which the next start drops")?;
    }
    ensure!(
        report.damage.is_empty(),
        "{} is damaged; a node of a cluster gets its data back from its peers once it is started, and a single node needs `tidegate journal repair`",
        directory.display()
    );
    let (entries, segments, size) = (report.log_entries, report.segments, ByteSize(report.segment_bytes));
    Ok(writeln!(stdout, "no damage (log entries: {entries}, segments: {segments}, in segments: {size})")?)
}
