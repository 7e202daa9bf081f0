//! `tidegate run`: a command as a task, or a task for each line of a list.

mod list;
mod stdin;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Halt, SubmitJobRequest, Task, TaskArray, TaskSpec, TaskState};
use tokio::time::timeout;

use super::tasks::console::Console;
use super::tasks::input::read;
use super::tasks::ordered::Showing;
use super::tasks::settings::{self, Settings};
use super::tasks::{self, TIMED_OUT, live, ordered, words};
use crate::connection::Connection;
use crate::output::is_closed_pipe;
use crate::signals::StopSignals;

/// As timeout(1) has it.
const NO_RESULT: u8 = 125;

const MAX_LIST: ByteSize = ByteSize::mib(128);
const MAX_STDIN: ByteSize = ByteSize::mib(4);
/// How long Tidegate has to answer once we have been told to stop.
const CANCEL_LIMIT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tidegate run --timeout 10m -- make test
  find . -name '*.png' | tidegate run --each - -- optipng {}
  tidegate run --each list.txt -j 4 --halt -- convert {} out/{/.}.png

Markers of --each, for the line dir/photo.jpg:
  {}  dir/photo.jpg    {/}   photo.jpg    {//}  dir
  {.} dir/photo        {/.}  photo        {#}   its number, from 1")]
pub(crate) struct Args {
    /// Run a task for each line of FILE (- is stdin); the line replaces the markers below, or is appended
    #[arg(long, value_name = "FILE")]
    each: Option<PathBuf>,
    /// The items of --each end with NUL, as from `find -print0`
    #[arg(long, short = '0', requires = "each")]
    null: bool,
    /// Run at most this many of the tasks of --each at once; 0 means no limit
    #[arg(long, short, value_name = "N", requires = "each")]
    jobs: Option<u32>,
    /// At the first failure start no more tasks; with =now, also stop those that run
    #[arg(long, value_name = "soon|now", requires = "each", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "soon", value_parser = |text: &str| settings::halt(text).ok_or("write soon or now"))]
    halt: Option<Halt>,
    /// Begin each line of output with its task's item and a tab
    #[arg(long, requires = "each", conflicts_with = "detach")]
    tag: bool,
    /// The marker for the item, in place of {}
    #[arg(long, short = 'I', value_name = "TEXT", requires = "each", value_parser = NonEmptyStringValueParser::new())]
    replace: Option<String>,
    /// Start only once these jobs have succeeded
    #[arg(long, value_name = "JOB", value_delimiter = ',')]
    after: Vec<String>,
    /// Print the job's id, and do not wait
    #[arg(long)]
    detach: bool,
    /// Print nothing until the task has ended, and then only its last attempt's output, as --each does
    #[arg(long, conflicts_with = "detach")]
    buffer: bool,
    /// The working directory [default: ours]
    #[arg(long, env = "TIDEGATE_TASK_CWD", value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Add a variable to the clean environment; NAME alone passes on our value
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Read our stdin to its end, and give it to the command; a file that is redirected with < needs no flag
    #[arg(long)]
    stdin: bool,
    #[command(flatten)]
    settings: Settings,
    /// A name for the job [default: its command]
    #[arg(long)]
    name: Option<String>,
    /// The job's queue
    #[arg(long, env = "TIDEGATE_JOB_QUEUE", value_name = "NAME", default_value = "default")]
    queue: String,
    /// Within a queue, higher goes first
    #[arg(long, env = "TIDEGATE_JOB_PRIORITY", value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Join the job that was submitted with this id, if there is one
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let (detach, buffer, tagged) = (args.detach, args.buffer, args.tag);
    let job = describe(args)?;
    let items = job.tasks[0].array.as_ref().map(|array| array.inputs.len());
    let mut console = Console::new();
    if items == Some(0) {
        console.notices().say("the list is empty, so there is nothing to run");
        return Ok(ExitCode::SUCCESS);
    }
    let tasks = tasks::of(&connection.client()?, &console);
    if detach {
        writeln!(io::stdout(), "{}", tasks.submit(job).await?.job_id)?;
        return Ok(ExitCode::SUCCESS);
    }

    let mut signals = StopSignals::new()?;
    let mut submission = pin!(tasks.submit(job));
    let job_id = tokio::select! {
        accepted = &mut submission => accepted?.job_id,
        code = signals.next() => {
            let accepted = timeout(CANCEL_LIMIT, submission).await.context("stopped before the job was known to be accepted")??;
            return cancel(&tasks, &accepted.job_id, &mut signals).await.map(|()| code);
        }
    };
    let notices = console.notices();
    let attend = async {
        match items {
            Some(total) => attend_each(&tasks, &job_id, total, tagged, &mut console).await,
            None => attend_one(&tasks, &job_id, buffer, &mut console).await,
        }
    };
    let stopped = tokio::select! {
        outcome = attend => match outcome {
            // Nobody reads the rest, so it is not run, as with a local pipe.
            Err(error) if is_closed_pipe(&error) => Err(error),
            outcome => return outcome.with_context(|| format!("job {job_id} may go on without us")),
        },
        code = signals.next() => Ok(code),
    };
    notices.hide_progress();
    // Not to a pipe, which may be full.
    if stopped.is_ok() && io::stderr().is_terminal() {
        notices.say(&format!("cancelling job {job_id}"));
    }
    cancel(&tasks, &job_id, &mut signals).await?;
    stopped
}

fn describe(args: Args) -> anyhow::Result<SubmitJobRequest> {
    if let Some(how) = args.command[0].to_str().filter(|first| args.halt.is_some() && settings::halt(first).is_some()) {
        anyhow::bail!("write --halt={how}, with the equals sign");
    }
    let stdin = Path::new("-");
    ensure!(
        !args.stdin || args.each.as_deref() != Some(stdin),
        "--stdin and --each - cannot both read stdin; put the list in a file"
    );
    let list = args.each.as_deref().map(|path| {
        let list = read(path, MAX_LIST).and_then(|text| list::parse(&text, args.null));
        list.with_context(|| {
            format!("cannot use the list {}", if path == stdin { "on stdin".into() } else { format!("{path:?}") })
        })
    });
    let (inputs, concurrency, replace) = (list.transpose()?, args.jobs.unwrap_or(0), args.replace.unwrap_or_default());
    let input = match args.stdin {
        true => read(stdin, MAX_STDIN).context("cannot pass on stdin")?,
        false if args.each.is_none() => stdin::unasked(MAX_STDIN)?,
        false => Default::default(),
    };
    let env = args.env.iter().map(|setting| variable(setting)).collect::<anyhow::Result<BTreeMap<_, _>>>()?;
    let argv = args.command.into_iter().map(OsString::into_vec).collect();
    let cwd = settings::working_directory(args.cwd.as_deref(), "--cwd")?;
    let task = TaskSpec {
        work: Some(Work::Command(settings::command(argv, env, cwd, input))),
        array: inputs.map(|inputs| TaskArray { inputs, count: 0, concurrency, replace }),
        ..args.settings.spec()?
    };
    Ok(SubmitJobRequest {
        request_id: args.request_id.unwrap_or_default(),
        tasks: vec![task],
        name: args.name.unwrap_or_default(),
        queue: args.queue,
        priority: args.priority,
        retention: None,
        failed_retention: None,
        halt: args.halt.unwrap_or_default().into(),
        after: args.after,
    })
}

fn variable(setting: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = match setting.split_once('=') {
        Some((name, value)) => (name, value.to_owned()),
        None => (
            setting,
            std::env::var(setting).ok().with_context(|| {
                format!("--env {setting}: we have no such variable in UTF-8; write {setting}=VALUE")
            })?,
        ),
    };
    ensure!(!name.is_empty(), "--env needs a name before the =");
    Ok((name.to_owned(), value))
}

async fn attend_one(tasks: &Tasks, job_id: &str, buffer: bool, console: &mut Console) -> anyhow::Result<ExitCode> {
    let (task, is_whole) = if buffer {
        let mut ended = None;
        let keep = |task: &Task, _: &mut Console| ended = Some(task.clone());
        let is_whole =
            ordered::print(tasks, job_id, console, &Showing::default(), |_| "the task".to_owned(), keep).await?;
        (ended.context("the job ended with no word of its task")?, is_whole)
    } else {
        live::print(tasks, job_id, 0, console).await?
    };
    let result = words::result(&task);
    let code = match result.and_then(|result| result.end.as_ref()) {
        Some(End::ExitCode(0)) if !is_whole => NO_RESULT,
        Some(End::ExitCode(code)) => u8::try_from(*code).unwrap_or(u8::MAX),
        Some(End::Signal(signal)) => u8::try_from(*signal).unwrap_or(u8::MAX).saturating_add(128),
        _ if task.state() == TaskState::TimedOut => TIMED_OUT,
        _ => NO_RESULT,
    };
    // A command that exited has spoken for itself.
    if task.state() == TaskState::DependencyFailed {
        console.say(&format!("the task did not run, since {}", tasks.get(job_id).await?.after_failure));
    } else if !result.is_some_and(|result| matches!(result.end, Some(End::ExitCode(_)))) {
        console.say(&format!("the task {}", words::ending(&task)));
    } else if let Some(remark) = words::remark(&task) {
        console.say(&remark);
    }
    console.flush().await?;
    Ok(code.into())
}

async fn attend_each(
    tasks: &Tasks,
    job_id: &str,
    total: usize,
    tagged: bool,
    console: &mut Console,
) -> anyhow::Result<ExitCode> {
    let (mut failed, mut cancelled, mut held_up) = (0, 0, 0);
    let report = |task: &Task, console: &mut Console| match task.state() {
        TaskState::Succeeded => {
            if let Some(remark) = words::remark(task) {
                console.say(&format!("{}: {remark}", words::subject(task)));
            }
        }
        TaskState::Cancelled => cancelled += 1,
        TaskState::DependencyFailed => held_up += 1,
        _ => {
            failed += 1;
            console.say(&format!("{} {}", words::subject(task), words::ending(task)));
        }
    };
    let showing = Showing { tagged, ..Showing::default() };
    let is_whole = ordered::print(tasks, job_id, console, &showing, words::subject, report).await?;
    let retry = format!("to run them again: tidegate job retry {job_id}");
    if held_up > 0 {
        console.say(&format!("no task ran, since {}; {retry}", tasks.get(job_id).await?.after_failure));
    } else if failed + cancelled > 0 {
        let also = if cancelled > 0 { format!(" and {cancelled} were cancelled") } else { String::new() };
        console.say(&format!("{failed} of {total} tasks failed{also}; {retry}"));
    }
    console.flush().await?;
    Ok(if failed + cancelled + held_up == 0 && is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Cancels the job, and waits until its processes are gone or we are signalled again.
async fn cancel(tasks: &Tasks, job_id: &str, signals: &mut StopSignals) -> anyhow::Result<()> {
    let unconfirmed = || format!("job {job_id} may still run; stop it with: tidegate job cancel {job_id}");
    tokio::select! {
        answer = timeout(CANCEL_LIMIT, tasks.cancel(job_id)) => answer.ok().with_context(unconfirmed)?.with_context(unconfirmed)?,
        _ = signals.next() => anyhow::bail!(unconfirmed()),
    };
    tokio::select! {
        _ = timeout(CANCEL_LIMIT, tasks.wait(job_id)) => {}
        _ = signals.next() => {}
    }
    Ok(())
}
