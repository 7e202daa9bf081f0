//! Prints one attempt's output, and knows how far it has come.

use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{Outcome, Output, ReadOutputRequest, ReadOutputResponse};
use tonic::{Code, Status};

use super::console::Console;

pub(crate) type Pieces = BoxStream<'static, Result<ReadOutputResponse, Status>>;

pub(crate) struct Transcript {
    request: ReadOutputRequest,
    /// Of both streams.
    pub(crate) printed_bytes: u64,
    pub(crate) truncated: bool,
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

    /// Prints `pieces` as they come. The outer error is ours, and the inner one says why the output is lost.
    pub(crate) async fn print_all(
        &mut self,
        mut pieces: Pieces,
        console: &mut Console,
    ) -> anyhow::Result<Result<(), Status>> {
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
    /// all that was kept has been printed.
    pub(crate) async fn finish(
        &mut self,
        tasks: &Tasks,
        subject: impl Fn() -> String,
        (outcome, at_hand): (&Outcome, Option<Output>),
        console: &mut Console,
    ) -> anyhow::Result<bool> {
        let kept_bytes = outcome.stdout_bytes + outcome.stderr_bytes;
        let mut cause = "its executor has less than it reported".to_owned();
        if let Some(Output { chunks }) = at_hand.filter(|_| self.printed_bytes == 0) {
            self.print(ReadOutputResponse { chunks, ..Default::default() }, console);
        } else if self.printed_bytes < kept_bytes
            && let Err(status) = self.print_all(self.rest(tasks, false), console).await?
        {
            cause = crate::output::printable(status.message());
        }
        let missing = kept_bytes.saturating_sub(self.printed_bytes);
        if missing > 0 {
            console.say(&format!("{}: {missing} of {kept_bytes} bytes of its output are lost: {cause}", subject()));
        } else if outcome.output_truncated {
            let why = crate::output::printable(&outcome.message);
            console.say(&format!("{}: truncated after {kept_bytes} bytes; {why}", subject()));
        }
        Ok(missing == 0)
    }
}
