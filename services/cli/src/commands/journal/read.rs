//! `tidegate journal read` and `tail`.

use std::io::{self, BufWriter, IsTerminal, Write};

use futures_util::TryStreamExt;
use tidegate_client::journal::Journals;
use tidegate_proto::journal::v1::ReadRequest;

use crate::output;

#[derive(clap::Args)]
pub(crate) struct Read {
    #[command(flatten)]
    reader: Reader,
    /// The first record to print [default: the oldest kept]
    #[arg(long, value_name = "SEQUENCE")]
    from: Option<u64>,
    /// Stop after this many records
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Accept a node's own copy, which may be behind; this works without a majority
    #[arg(long)]
    allow_stale: bool,
}

#[derive(clap::Args)]
pub(crate) struct Tail {
    #[command(flatten)]
    reader: Reader,
    /// How many to print
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 10)]
    records: u64,
}

#[derive(clap::Args)]
struct Reader {
    /// The journal
    journal: String,
    /// Keep printing records as they are appended
    #[arg(long, short)]
    follow: bool,
    /// End each record with NUL, not a newline
    #[arg(long, short = '0', group = "form")]
    null: bool,
    /// Put nothing after each record
    #[arg(long, group = "form")]
    raw: bool,
    /// Print each as a line of JSON, with its sequence, and its data in base64
    #[arg(long, group = "form")]
    json: bool,
}

impl Read {
    pub(super) async fn run(self, journals: &Journals) -> anyhow::Result<()> {
        let (from_sequence, limit) = (self.from.unwrap_or(0), self.limit.unwrap_or(0));
        let request = ReadRequest { from_sequence, limit, allow_stale: self.allow_stale, ..Default::default() };
        self.reader.print(journals, request).await
    }
}

impl Tail {
    pub(super) async fn run(self, journals: &Journals) -> anyhow::Result<()> {
        let info = journals.get(&self.reader.journal).await?;
        let wanted = (info.last_sequence + 1).saturating_sub(self.records);
        // Retention may drop the oldest record at any moment, and 0 names whichever is the oldest then.
        let from_sequence = if wanted <= info.first_sequence && self.records > 0 { 0 } else { wanted };
        if self.records == 0 && !self.reader.follow {
            return Ok(());
        }
        let limit = if self.reader.follow { 0 } else { self.records };
        self.reader.print(journals, ReadRequest { from_sequence, limit, ..Default::default() }).await
    }
}

impl Reader {
    async fn print(self, journals: &Journals, request: ReadRequest) -> anyhow::Result<()> {
        let mut batches = journals.read(ReadRequest { journal: self.journal, follow: self.follow, ..request });
        let (escapes, mut stdout) = (io::stdout().is_terminal(), BufWriter::with_capacity(64 << 10, io::stdout()));
        while let Some(records) = batches.try_next().await? {
            for record in records {
                if self.json {
                    writeln!(stdout, "{}", output::to_json(&record)?)?;
                } else if self.null || self.raw {
                    stdout.write_all(&record.data)?;
                    stdout.write_all(if self.null { b"\0" } else { b"" })?;
                } else if escapes {
                    writeln!(stdout, "{}", output::printable(&String::from_utf8_lossy(&record.data)))?;
                } else {
                    stdout.write_all(&record.data)?;
                    stdout.write_all(b"\n")?;
                }
            }
            stdout.flush()?;
        }
        Ok(())
    }
}
