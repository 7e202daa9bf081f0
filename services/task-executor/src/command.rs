//! Runs one command to its result. These calls block.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tidegate_proto::internal::assignments::v1::AssignmentResult;
use tidegate_proto::tasks::v1::outcome::End as Ending;
use tidegate_proto::tasks::v1::{Interruption, Outcome, Output};

use crate::holdings::Command;
use crate::keeper::{Cgroups, End, Keeper, KeeperCommand, Start, Stopper, millis};
use crate::output::{Writer, chunk};
use crate::{Config, descriptors};

/// Output up to this size travels with the result, which saves its reader two hops.
const INLINE_BYTES: usize = 4 << 10;
/// What stops a keeper from starting, such as a lack of memory, would use up the task's attempts in a moment.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
const HELPERS_STOPPED: &str = "processes that it left running were stopped; have it wait for them or end them, or raise the executor's --helper-grace";

/// What all commands have in common.
pub(crate) struct Commands {
    keeper: KeeperCommand,
    cgroups: Option<Cgroups>,
    default_cwd: PathBuf,
    search_path: String,
    pub(crate) stop_grace: Duration,
    helper_grace: Duration,
    max_output_bytes: u64,
}

impl Commands {
    pub(crate) fn new(config: &Config, default_cwd: PathBuf, cgroups: Option<Cgroups>) -> Self {
        let (mut keeper, search_path) = (config.keeper.clone(), config.search_path.clone());
        keeper.args.extend(config.run_as.as_ref().map(|account| format!("--run-as={account}").into()));
        Self {
            keeper,
            cgroups,
            default_cwd,
            search_path,
            stop_grace: config.stop_grace,
            helper_grace: config.helper_grace,
            max_output_bytes: config.output.task_bytes,
        }
    }

    /// Returns when every process of the command is gone. One that was stopped is reported as cancelled.
    ///
    /// `keeper` is started when there is none, and kept for the next command if it is still sound.
    pub(crate) fn run(
        &self,
        keeper: &mut Option<Keeper>,
        command: Command,
        mut writer: Writer,
        started: impl FnOnce(Stopper),
    ) -> AssignmentResult {
        let (assignment_id, began) = (command.id, Instant::now());
        writer.discard_predecessor();
        let (mut inline, mut printed) = (Output::default(), 0_usize);
        let end = match self.start(keeper, &self.describe(command)) {
            Ok((keeper, stopper)) => {
                started(stopper);
                let end = keeper.wait(|stream, data| {
                    writer.write(stream, data);
                    printed = printed.saturating_add(data.len());
                    if printed <= INLINE_BYTES {
                        inline.chunks.push(chunk(stream, Bytes::copy_from_slice(data)));
                    }
                });
                end.map_err(|_| "the helper process that ran it was killed".to_owned())
            }
            Err(error) => {
                tracing::error!(%error, "cannot start a keeper");
                std::thread::sleep(PAUSE_AFTER_FAILURE);
                Err(format!("the executor cannot start a helper process: {error}"))
            }
        };
        keeper.take_if(|_| end.as_ref().map_or(true, |end| end.survivors));

        let unfinished = end.as_ref().is_ok_and(|end| end.output_cut);
        if unfinished {
            writer.cut(HELPERS_STOPPED.to_owned());
        }
        let written = writer.finish();
        let (end, mut message) = end.map_or_else(|why| (interrupted(Interruption::Lost), why), ending);
        let output_truncated = written.cut.is_some();
        if let Some(why) = written.cut.filter(|_| message.is_empty() || message == HELPERS_STOPPED) {
            message = format!("its output was cut: {why}");
        }
        let (stdout_bytes, stderr_bytes) = (written.stdout_bytes, written.stderr_bytes);
        AssignmentResult {
            assignment_id,
            outcome: Some(Outcome {
                end: Some(end),
                message,
                stdout_bytes,
                stderr_bytes,
                output_truncated,
                unfinished,
            }),
            run_time: began.elapsed().try_into().ok(),
            output: (printed <= INLINE_BYTES && !output_truncated).then_some(inline),
            ..AssignmentResult::default()
        }
    }

    fn start<'a>(&self, keeper: &'a mut Option<Keeper>, start: &Start) -> io::Result<(&'a mut Keeper, Stopper)> {
        if let Some(mut idle) = keeper.take()
            && let Ok(stopper) = idle.start(start)
        {
            return Ok((keeper.insert(idle), stopper));
        }
        let mut fresh = descriptors::patiently(|| Keeper::spawn(&self.keeper, self.cgroups.as_ref()))?;
        let stopper = fresh.start(start)?;
        Ok((keeper.insert(fresh), stopper))
    }

    fn describe(&self, Command { attempt, timeout, process, .. }: Command) -> Start {
        let mut env = BTreeMap::from([("PATH".to_owned(), self.search_path.clone())]);
        env.extend(process.env);
        env.insert("TIDEGATE_JOB_ID".to_owned(), attempt.job_id);
        env.insert("TIDEGATE_TASK_INDEX".to_owned(), attempt.index.to_string());
        env.insert("TIDEGATE_TASK_ATTEMPT".to_owned(), attempt.attempt.to_string());
        for grant in process.grants {
            let name = grant.resource.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            let indices: Vec<_> = grant.indices.iter().map(u32::to_string).collect();
            env.insert(format!("TIDEGATE_TASK_RESOURCE_{name}"), indices.join(","));
        }
        Start {
            argv: process.argv,
            env,
            cwd: self.default_cwd.join(process.cwd).into_os_string().into_vec().into(),
            stdin: process.stdin,
            time_limit_ms: timeout.map(millis),
            grace_ms: millis(self.stop_grace),
            helper_grace_ms: millis(self.helper_grace),
            // The byte too many shows that there was a cut.
            wanted_bytes: self.max_output_bytes.saturating_add(1),
        }
    }
}

pub(crate) fn interrupted(interruption: Interruption) -> Ending {
    Ending::Interruption(interruption.into())
}

fn ending(end: End) -> (Ending, String) {
    let ending = match end {
        End { timed_out: true, .. } => interrupted(Interruption::TimedOut),
        End { stopped: true, .. } => interrupted(Interruption::Cancelled),
        // The signal that is stopping the executor has most likely reached the command as well.
        End { keeper_signalled: true, exit_code, signal, .. } if exit_code != 0 || signal != 0 => {
            return (interrupted(Interruption::Lost), "its executor was stopped".to_owned());
        }
        End { signal: 0, exit_code, .. } => Ending::ExitCode(exit_code),
        End { signal, .. } => Ending::Signal(signal),
    };
    let message = match end {
        End { survivors: true, .. } => "some of its processes outlasted SIGKILL".to_owned(),
        End { helpers_stopped: true, .. } => HELPERS_STOPPED.to_owned(),
        End { start_error, .. } => start_error,
    };
    (ending, message)
}
