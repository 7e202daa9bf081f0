//! `tidegate journal`: works with journals, and operates the nodes that keep them.

mod append;
mod files;
mod lines;
mod nodes;
mod read;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use bytesize::ByteSize;
use tidegate_proto::journal::v1::*;

use crate::connection::Connection;
use crate::{output, values};

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// Make an empty journal
    #[command(after_help = "Example:\n  tidegate journal create events --max-age 30d")]
    Create {
        /// Its name: 1 to 255 bytes, with no "/"
        journal: String,
        #[command(flatten)]
        limits: JournalLimits,
        /// The size at which a segment ends, from 1KiB to 1GiB [default: 64MiB]
        #[arg(long, value_name = "SIZE")]
        segment_size: Option<ByteSize>,
        #[command(flatten)]
        format: Format,
    },
    /// List the journals
    #[command(after_help = "Example:\n  tidegate journal list --json")]
    List(Format),
    /// Show one journal's epoch, sequences, size and retention
    #[command(after_help = "Example:\n  tidegate journal get events")]
    Get {
        /// The journal
        journal: String,
        #[command(flatten)]
        format: Format,
    },
    /// Add records: the arguments, or else the lines of stdin
    #[command(after_help = "Example:\n  seq 1000 | tidegate journal append events")]
    Append(append::Args),
    /// Print records, oldest first
    #[command(after_help = "Example:\n  tidegate journal read events --from 500 --follow")]
    Read(read::Read),
    /// Print the newest records
    #[command(after_help = "Example:\n  tidegate journal tail events -n 20 --follow")]
    Tail(read::Tail),
    /// Fence every earlier writer, and print the epoch that writes must now carry
    #[command(after_help = "Example:\n  epoch=$(tidegate journal new-epoch events)")]
    NewEpoch {
        /// The journal
        journal: String,
        #[command(flatten)]
        format: Format,
    },
    /// End the segment in progress
    #[command(after_help = "Example:\n  tidegate journal finalize events")]
    Finalize {
        #[command(flatten)]
        writer: Writer,
        #[command(flatten)]
        format: Format,
    },
    /// List segments, with their URLs
    #[command(after_help = "Example:\n  tidegate journal manifest events --in-progress")]
    Manifest {
        /// The journal
        journal: String,
        /// List the segments that contain or follow this record [default: the oldest kept]
        #[arg(long, value_name = "SEQUENCE")]
        from: Option<u64>,
        /// Also list the segment in progress
        #[arg(long)]
        in_progress: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Drop the finalized segments that lie wholly before a record
    #[command(after_help = "Example:\n  tidegate journal purge events --before 5000")]
    Purge {
        #[command(flatten)]
        writer: Writer,
        /// This record and all later ones are kept
        #[arg(long, value_name = "SEQUENCE")]
        before: u64,
        #[command(flatten)]
        format: Format,
    },
    /// Replace both limits on what a journal keeps; one that is not given is lifted
    #[command(after_help = "Example:\n  tidegate journal set-retention events --max-size 10GiB")]
    SetRetention {
        /// The journal
        journal: String,
        #[command(flatten)]
        limits: JournalLimits,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a journal and its records
    #[command(after_help = "Example:\n  tidegate journal delete events")]
    Delete {
        /// The journal
        journal: String,
    },
    #[command(flatten)]
    Nodes(nodes::Args),
    #[command(flatten)]
    Files(files::Args),
}

#[derive(clap::Args)]
pub(crate) struct JournalLimits {
    /// Drop the oldest segments while the journal is larger than this
    #[arg(long, value_name = "SIZE")]
    max_size: Option<ByteSize>,
    /// Drop a segment once its newest record is older than this
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    max_age: Option<Duration>,
}

#[derive(clap::Args)]
pub(crate) struct Writer {
    /// The journal
    journal: String,
    /// Its current epoch, as `new-epoch` printed it
    #[arg(long, default_value_t = 0)]
    epoch: u64,
}

#[derive(clap::Args)]
pub(crate) struct Format {
    /// Print lines of JSON
    #[arg(long)]
    json: bool,
}

impl JournalLimits {
    fn retention(&self) -> anyhow::Result<Retention> {
        let max_age = self.max_age.map(TryInto::try_into).transpose()?;
        Ok(Retention { max_bytes: self.max_size.unwrap_or_default().as_u64(), max_age })
    }
}

impl Format {
    fn line(&self, message: &impl prost::Name, text: impl std::fmt::Display) -> anyhow::Result<()> {
        if self.json { output::json(message) } else { Ok(writeln!(io::stdout(), "{text}")?) }
    }

    fn table<M: prost::Name>(&self, header: &[&str], items: &[M], row: fn(&M) -> Vec<String>) -> anyhow::Result<()> {
        if self.json {
            items.iter().try_for_each(output::json)
        } else {
            Ok(output::table(header, items.iter().map(row))?)
        }
    }

    fn journals(&self, journals: &[JournalInfo]) -> anyhow::Result<()> {
        self.table(&["JOURNAL", "EPOCH", "RECORDS", "SIZE", "SEGMENTS", "MAX SIZE", "MAX AGE"], journals, |info| {
            let Retention { max_bytes, max_age } = info.retention.unwrap_or_default();
            let max_age = max_age.and_then(|age| Duration::try_from(age).ok()).filter(|age| !age.is_zero());
            vec![
                info.journal.clone(),
                info.epoch.to_string(),
                span(info.first_sequence, info.last_sequence),
                ByteSize(info.size_bytes).to_string(),
                info.segment_count.to_string(),
                if max_bytes == 0 { "-".into() } else { ByteSize(max_bytes).to_string() },
                max_age.map_or("-".into(), |age| humantime::format_duration(age).to_string()),
            ]
        })
    }

    fn segments(&self, segments: &[Segment]) -> anyhow::Result<()> {
        self.table(&["RECORDS", "SIZE", "STATE", "URL"], segments, |segment| {
            vec![
                span(segment.first_sequence, segment.last_sequence),
                ByteSize(segment.size_bytes).to_string(),
                if segment.in_progress { "in progress" } else { "finalized" }.into(),
                segment.url.clone(),
            ]
        })
    }
}

fn span(first: u64, last: u64) -> String {
    if first > last { "none".into() } else { format!("{first}-{last}") }
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let journals = || connection.client().map(|client| client.journals());
    match args {
        Args::Create { journal, limits, segment_size, format } => {
            let (retention, segment_bytes) = (Some(limits.retention()?), segment_size.unwrap_or_default().as_u64());
            let request = CreateJournalRequest { journal, retention, segment_bytes, ..Default::default() };
            format.journals(&[journals()?.create(request).await?])
        }
        Args::List(format) => format.journals(&journals()?.list().await?),
        Args::Get { journal, format } => format.journals(&[journals()?.get(&journal).await?]),
        Args::Append(args) => append::run(args, &journals()?).await,
        Args::Read(args) => args.run(&journals()?).await,
        Args::Tail(args) => args.run(&journals()?).await,
        Args::NewEpoch { journal, format } => {
            let response = journals()?.new_epoch(&journal).await?;
            format.line(&response, response.epoch)
        }
        Args::Finalize { writer, format } => {
            format.segments(journals()?.finalize(&writer.journal, writer.epoch).await?.as_slice())
        }
        Args::Manifest { journal, from, in_progress, format } => {
            let request = GetManifestRequest { journal, from_sequence: from.unwrap_or(0), in_progress_ok: in_progress };
            format.segments(&journals()?.manifest(request).await?)
        }
        Args::Purge { writer, before, format } => {
            let first_sequence = journals()?.purge(&writer.journal, writer.epoch, before).await?;
            format.line(&PurgeResponse { first_sequence }, format!("kept the records from {first_sequence}"))
        }
        Args::SetRetention { journal, limits, format } => {
            format.journals(&[journals()?.set_retention(&journal, limits.retention()?).await?])
        }
        Args::Delete { journal } => Ok(journals()?.delete(&journal).await?),
        Args::Nodes(args) => nodes::run(args, connection).await,
        Args::Files(args) => files::run(args, connection).await,
    }?;
    Ok(ExitCode::SUCCESS)
}
