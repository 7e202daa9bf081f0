//! `tidegate journal append`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, ensure};
use bytes::Bytes;
use tidegate_client::journal::{Journals, MAX_APPEND_BYTES, MAX_APPEND_RECORDS};
use tidegate_proto::journal::v1::{AppendRequest, AppendResponse};
use tidegate_rpc::random_id;
use tokio::io::AsyncReadExt;
use tonic::Code;

use super::lines::{Ending, Splitter};
use super::{Format, Writer, span};

const READ_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    writer: Writer,
    /// Records to add, all or none
    #[arg(value_name = "RECORD", conflicts_with_all = ["null", "whole"])]
    records: Vec<OsString>,
    /// Records on stdin end with NUL, and every other byte is kept
    #[arg(long, short = '0')]
    null: bool,
    /// All of stdin is one record
    #[arg(long, conflicts_with = "null")]
    whole: bool,
    /// Make the journal if there is none
    #[arg(long)]
    create: bool,
    /// Fail unless the first record gets this sequence, and the others follow it with no gap
    #[arg(long, value_name = "SEQUENCE", value_parser = clap::value_parser!(u64).range(1..))]
    expected_sequence: Option<u64>,
    /// Add all the records as one append, which the same command with the same id does not add again
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    #[command(flatten)]
    format: Format,
}

/// Gathers records, and sends them one append at a time.
struct Appender<'a> {
    journals: &'a Journals,
    next: AppendRequest,
    next_bytes: usize,
    count: u64,
    /// From the first record that was acknowledged to the last.
    added: Option<AppendResponse>,
}

impl Appender<'_> {
    async fn push(&mut self, record: Bytes) -> anyhow::Result<()> {
        if self.next.records.len() == MAX_APPEND_RECORDS || self.next_bytes + record.len() > MAX_APPEND_BYTES {
            ensure!(
                self.next.request_id.is_empty(),
                "with --request-id the input is one append, of up to {MAX_APPEND_RECORDS} records and {MAX_APPEND_BYTES} bytes; split it"
            );
            self.send().await?;
        }
        self.next_bytes += record.len();
        self.next.records.push(record);
        Ok(())
    }

    async fn send(&mut self) -> anyhow::Result<()> {
        let records = std::mem::take(&mut self.next.records);
        if records.is_empty() {
            return Ok(());
        }
        let count = records.len() as u64;
        let id = if self.next.request_id.is_empty() { random_id() } else { self.next.request_id.clone() };
        let request = AppendRequest { records, request_id: id.clone(), ..self.next.clone() };
        let response = match self.journals.append(request).await {
            Err(status) if [Code::Unavailable, Code::DeadlineExceeded].contains(&status.code()) => {
                let advice = format!("an append of {count} may have gone in; repeat those with --request-id {id:?}");
                return Err(anyhow::Error::new(status).context(advice));
            }
            outcome => outcome?,
        };
        self.added.get_or_insert(response).last_sequence = response.last_sequence;
        (self.count, self.next_bytes) = (self.count + count, 0);
        if self.next.expected_sequence != 0 {
            self.next.expected_sequence = response.last_sequence + 1;
        }
        Ok(())
    }

    /// What a read brings is sent at once, so that the lines of a slow pipe do not wait for later ones.
    async fn send_stdin(&mut self, ending: Ending) -> anyhow::Result<()> {
        let (mut stdin, mut buffer, mut splitter) = (tokio::io::stdin(), vec![0; READ_BYTES], Splitter::new(ending));
        loop {
            let count = stdin.read(&mut buffer).await.context("cannot read stdin")?;
            splitter.push(&buffer[..count]);
            while let Some(record) = splitter.next(count == 0)? {
                self.push(record).await?;
            }
            if count == 0 {
                return self.send().await;
            } else if self.next.request_id.is_empty() {
                self.send().await?;
            }
        }
    }

    fn summary(&self) -> String {
        let sequences = self.added.map(|added| format!(" at {}", span(added.first_sequence, added.last_sequence)));
        let plural = if self.count == 1 { "" } else { "s" };
        format!("appended {} record{plural}{}", self.count, sequences.unwrap_or_default())
    }
}

pub(super) async fn run(args: Args, journals: &Journals) -> anyhow::Result<()> {
    let Writer { journal, epoch } = args.writer;
    if args.create {
        journals.ensure(&journal).await?;
    }
    let next = AppendRequest {
        journal,
        epoch,
        records: args.records.into_iter().map(|record| record.into_vec().into()).collect(),
        request_id: args.request_id.unwrap_or_default(),
        expected_sequence: args.expected_sequence.unwrap_or(0),
    };
    let mut appender = Appender { journals, next, next_bytes: 0, count: 0, added: None };
    let outcome = match (args.null, args.whole) {
        _ if !appender.next.records.is_empty() => appender.send().await,
        (true, _) => appender.send_stdin(Ending::Null).await,
        (_, true) => appender.send_stdin(Ending::Input).await,
        _ => appender.send_stdin(Ending::Line).await,
    };
    match outcome {
        Ok(()) => args.format.line(&appender.added.unwrap_or_default(), appender.summary()),
        Err(error) if appender.count == 0 => Err(error),
        Err(error) => Err(error.context(format!("{}, and then failed", appender.summary()))),
    }
}
