//! Prints one attempt's output, and knows how far it has come.

use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Outcome, Output, ReadOutputRequest, ReadOutputResponse};
use tonic::{Code, Status};

use super::console::Console;
use crate::output::printable;

pub(crate) type Pieces = BoxStream<'static, Result<ReadOutputResponse, Status>>;

pub(crate) struct Transcript {
    request: ReadOutputRequest,
    /// The bytes of stdout and stderr together.
    pub(crate) printed_bytes: u64,
    truncated: bool,
}

impl Transcript {
    pub(crate) fn new(job_id: &str, index: u32, attempt: u32) -> Self {
        let request = ReadOutputRequest { job_id: job_id.to_owned(), index, attempt, ..Default::default() };
        Self { request, printed_bytes: 0, truncated: false }
    }

    pub(crate) fn attempt(&self) -> u32 {
        self.request.attempt
    }

    /// What has not been printed yet.
    pub(crate) fn rest(&self, tasks: &Tasks, follow: bool) -> Pieces {
        tasks.read_output(ReadOutputRequest { follow, ..self.request.clone() })
    }

    pub(crate) fn print(&mut self, piece: ReadOutputResponse, console: &mut Console) {
        self.request.offset = piece.next_offset;
        self.printed_bytes += piece.chunks.iter().map(|chunk| chunk.data.len() as u64).sum::<u64>();
        self.truncated |= piece.truncated;
        console.print(piece.chunks);
    }

    /// Prints the rest of an attempt whose size is not known, and says so if it is cut or lost. Returns whether
    /// neither is so.
    pub(crate) async fn print_unsized(
        &mut self,
        tasks: &Tasks,
        subject: impl Fn() -> String,
        follow: bool,
        console: &mut Console,
    ) -> anyhow::Result<bool> {
        let read = self.print_all(self.rest(tasks, follow), console).await?;
        if let Err(status) = &read {
            console.say(&format!("{}: {}", subject(), printable(status.message())));
        } else if self.truncated {
            console.say(&format!("{}: truncated after {} bytes", subject(), self.printed_bytes));
        }
        Ok(read.is_ok() && !self.truncated)
    }

    /// Prints `pieces` as they come. The outer error is ours, and the inner one says why the output is lost.
    async fn print_all(&mut self, mut pieces: Pieces, console: &mut Console) -> anyhow::Result<Result<(), Status>> {
        loop {
            match pieces.try_next().await {
                Ok(Some(piece)) => self.print(piece, console),
                Ok(None) => return Ok(Ok(())),
                Err(status) if matches!(status.code(), Code::DataLoss | Code::NotFound) => return Ok(Err(status)),
                Err(status) => return Err(status.into()),
            }
            console.flush().await?;
        }
    }

    /// Prints the rest of an ended attempt, from `at_hand` if possible, and says so if any is missing. Returns whether
    /// all that the attempt printed has been printed.
    pub(crate) async fn finish(
        &mut self,
        tasks: &Tasks,
        subject: impl Fn() -> String,
        (outcome, at_hand): (&Outcome, Option<Output>),
        console: &mut Console,
    ) -> anyhow::Result<bool> {
        let kept_bytes = outcome.stdout_bytes + outcome.stderr_bytes;
        let is_lost = outcome.end == Some(End::Interruption(Interruption::Lost.into()));
        // An executor that disappeared never said how much the attempt had printed.
        if kept_bytes == 0 && is_lost {
            return self.print_unsized(tasks, subject, false, console).await;
        }
        let mut cause = "its executor has less than it reported".to_owned();
        if let Some(Output { chunks }) = at_hand.filter(|_| self.printed_bytes == 0) {
            self.print(ReadOutputResponse { chunks, ..Default::default() }, console);
        } else if self.printed_bytes < kept_bytes
            && let Err(status) = self.print_all(self.rest(tasks, false), console).await?
        {
            cause = printable(status.message());
        }
        let missing = kept_bytes.saturating_sub(self.printed_bytes);
        if missing > 0 {
            console.say(&format!("{}: {missing} of {kept_bytes} bytes of its output are lost: {cause}", subject()));
        } else if outcome.output_truncated {
            let why = printable(&outcome.message);
            console.say(&format!("{}: truncated after {kept_bytes} bytes; {why}", subject()));
        } else if is_lost {
            console.say(&format!("{}: its output ends where attempt {} was lost", subject(), self.attempt()));
        }
        Ok(missing == 0 && !outcome.output_truncated && !is_lost)
    }
}
