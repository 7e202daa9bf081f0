//! Runs one command to its result. These calls block.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use signal_hook::consts::SIGKILL;
use tidegate_proto::internal::assignments::v1::AssignmentResult;
use tidegate_proto::tasks::v1::outcome::End as Ending;
use tidegate_proto::tasks::v1::{Interruption, Outcome, Output};

use crate::holdings::Command;
use crate::keeper::{Cgroups, End, Keeper, KeeperCommand, Start, Stopper, millis};
use crate::output::{Writer, chunk};
use crate::{Config, descriptors, environment};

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
    /// What every command has in its environment, unless it says otherwise.
    env: BTreeMap<String, String>,
    pub(crate) stop_grace: Duration,
    helper_grace: Duration,
    max_output_bytes: u64,
}

impl Commands {
    pub(crate) fn new(config: &Config, default_cwd: PathBuf, cgroups: Option<Cgroups>) -> Self {
        let mut keeper = config.keeper.clone();
        keeper.args.extend(config.run_as.as_ref().map(|account| format!("--run-as={account}").into()));
        Self {
            keeper,
            cgroups,
            default_cwd,
            env: environment::of_commands(config),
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
        let can_limit = self.cgroups.as_ref().is_some_and(Cgroups::limit_memory);
        let memory = Some(command.process.memory_bytes).filter(|bytes| can_limit && *bytes > 0);
        let end = match self.start(keeper, &self.describe(command), memory) {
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
        let passed_limit = memory.filter(|_| keeper.as_ref().is_some_and(Keeper::has_run_out_of_memory));
        keeper.take_if(|_| memory.is_some() || end.as_ref().map_or(true, |end| end.survivors));
        let cpu_time = end.as_ref().ok().and_then(|end| Duration::from_micros(end.cpu_micros).try_into().ok());
        let peak_memory_bytes = end.as_ref().map_or(0, |end| end.peak_memory_bytes);

        let unfinished = end.as_ref().is_ok_and(|end| end.output_cut);
        if unfinished {
            writer.cut(HELPERS_STOPPED.to_owned());
        }
        let written = writer.finish();
        let (mut end, mut message) = end.map_or_else(|why| (interrupted(Interruption::Lost), why), ending);
        if let Some(limit) = passed_limit {
            // A shell may go on when its child is killed, and the keeper may have been the one.
            if end == Ending::ExitCode(0) || end == interrupted(Interruption::Lost) {
                end = Ending::Signal(SIGKILL);
            }
            message =
                format!("it passed its memory limit of {}, and a process was killed; ask for more", ByteSize(limit));
        }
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
                cpu_time,
                peak_memory_bytes,
                out_of_memory: passed_limit.is_some(),
            }),
            run_time: began.elapsed().try_into().ok(),
            output: (printed <= INLINE_BYTES && !output_truncated).then_some(inline),
            ..AssignmentResult::default()
        }
    }

    fn start<'a>(
        &self,
        keeper: &'a mut Option<Keeper>,
        start: &Start,
        memory: Option<u64>,
    ) -> io::Result<(&'a mut Keeper, Stopper)> {
        // What earlier commands have left in a cgroup would count against a limit.
        if let Some(mut idle) = keeper.take().filter(|_| memory.is_none())
            && let Ok(stopper) = idle.start(start)
        {
            return Ok((keeper.insert(idle), stopper));
        }
        let mut fresh = descriptors::patiently(|| Keeper::spawn(&self.keeper, self.cgroups.as_ref()))?;
        self.cgroups.as_ref().zip(memory).map(|(cgroups, bytes)| fresh.limit_memory(cgroups, bytes)).transpose()?;
        let stopper = fresh.start(start)?;
        Ok((keeper.insert(fresh), stopper))
    }

    fn describe(&self, Command { attempt, timeout, process, .. }: Command) -> Start {
        let mut env = self.env.clone();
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
