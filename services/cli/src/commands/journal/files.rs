//! Backs up, restores and checks a journal's data.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use tidegate_journal::offline;
use tidegate_proto::journal::v1::BackupRequest;

use crate::connection::Connection;
use crate::private_file::{Draft, OWNER_ONLY};
use crate::roles::journal::directory_in;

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
    /// Check every checksum of the stopped node in --data-dir, and fail if there is damage
    #[command(after_help = "Example:\n  tidegate journal verify --data-dir /var/lib/tidegate")]
    Verify,
}

pub(super) async fn run(args: Args, connection: &Connection) -> anyhow::Result<()> {
    match args {
        Args::Backup { file, offline } if file == Path::new("-") => {
            ensure!(!io::stdout().is_terminal(), "a backup is not text; name a file, or redirect stdout");
            back_up(connection, offline, io::stdout()).await
        }
        Args::Backup { file, offline } => {
            let draft = Draft::of(&file, OWNER_ONLY)?;
            back_up(connection, offline, draft.file()).await.context("no backup was made")?;
            let size = ByteSize(draft.file().metadata()?.len());
            draft.finish()?;
            Ok(writeln!(io::stdout(), "wrote {size} to {}", file.display())?)
        }
        Args::Restore { file } => {
            let data_dir = connection.data_dir()?;
            let count = if file == Path::new("-") {
                offline::restore(&directory_in(&data_dir), io::stdin(), Path::new("stdin")).await?
            } else {
                let backup = File::open(&file).with_context(|| format!("cannot read {}", file.display()))?;
                offline::restore(&directory_in(&data_dir), BufReader::new(backup), &file).await?
            };
            let plural = if count == 1 { "" } else { "s" };
            Ok(writeln!(io::stdout(), "restored {count} journal{plural} into {}", data_dir.display())?)
        }
        Args::Verify => verify(&directory_in(&connection.data_dir()?)),
    }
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
        "{} is damaged; a node of a cluster gets its data back from its peers once it is started, and a single node needs `tidegate journal restore`",
        directory.display()
    );
    let (entries, segments, size) = (report.log_entries, report.segments, ByteSize(report.segment_bytes));
    Ok(writeln!(stdout, "no damage (log entries: {entries}, segments: {segments}, in segments: {size})")?)
}
