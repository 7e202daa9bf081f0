//! How a task is to be run, as both the flags of `run` and the keys of a job file say it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use tidegate_proto::tasks::v1::{Command, Halt, Requirements, TaskSpec};

use crate::values;

#[derive(clap::Args, Default)]
pub(crate) struct Settings {
    /// Stop an attempt that runs for longer than this, such as 30s
    #[arg(long, env = "TIDEGATE_TASK_TIMEOUT", value_name = "DURATION", value_parser = values::duration)]
    pub(crate) timeout: Option<Duration>,
    /// How often to try a command that fails or times out [default: 1]
    #[arg(long, env = "TIDEGATE_TASK_ATTEMPTS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) attempts: Option<u32>,
    /// The pause before the second attempt, which then doubles [default: 1s]
    #[arg(long, env = "TIDEGATE_TASK_BACKOFF", value_name = "DURATION", value_parser = values::duration)]
    pub(crate) backoff: Option<Duration>,
    /// Start no sooner than this
    #[arg(long, env = "TIDEGATE_TASK_DELAY", value_name = "DURATION", value_parser = values::duration)]
    pub(crate) delay: Option<Duration>,
    /// End a task as lost, rather than run it again, when its executor disappears
    #[arg(long, env = "TIDEGATE_TASK_AT_MOST_ONCE", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) at_most_once: bool,
    /// The slots that each task takes [default: 1]
    #[arg(long, env = "TIDEGATE_TASK_SLOTS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) slots: Option<u32>,
    /// The cores that each task needs, such as 0.5
    #[arg(long, env = "TIDEGATE_TASK_CPU", value_name = "CORES", value_parser = values::cpu_millis)]
    pub(crate) cpu: Option<u32>,
    /// The memory that each task needs, such as 2GiB; an executor with cgroups holds it to that
    #[arg(long, env = "TIDEGATE_TASK_MEMORY", value_name = "SIZE")]
    pub(crate) memory: Option<ByteSize>,
    /// A named resource that each task needs, such as gpu=1
    #[arg(long, env = "TIDEGATE_TASK_RESOURCE", value_name = "NAME=COUNT", value_delimiter = ',')]
    #[arg(value_parser = values::pair::<u32>)]
    pub(crate) resource: Vec<(String, u32)>,
    /// A label that the executor must have
    #[arg(long, env = "TIDEGATE_TASK_LABEL", value_name = "NAME=VALUE", value_delimiter = ',')]
    #[arg(value_parser = values::pair::<String>)]
    pub(crate) label: Vec<(String, String)>,
}

impl Settings {
    /// A task that lacks only its work.
    pub(crate) fn spec(self) -> anyhow::Result<TaskSpec> {
        ensure!(
            self.timeout != Some(Duration::ZERO),
            "a timeout of 0 leaves no time to run; leave it out for no limit"
        );
        let requirements = Requirements {
            slots: self.slots.unwrap_or_default(),
            cpu_millis: self.cpu.unwrap_or_default(),
            memory_bytes: self.memory.unwrap_or_default().as_u64(),
            resources: self.resource.into_iter().collect(),
            labels: self.label.into_iter().collect(),
        };
        Ok(TaskSpec {
            attempts: self.attempts.unwrap_or_default(),
            backoff: self.backoff.map(TryInto::try_into).transpose()?,
            timeout: self.timeout.map(TryInto::try_into).transpose()?,
            delay: self.delay.map(TryInto::try_into).transpose()?,
            at_most_once: self.at_most_once,
            requirements: (requirements != Requirements::default()).then_some(requirements),
            ..TaskSpec::default()
        })
    }
}

/// Also as GNU parallel spells it.
pub(crate) fn halt(text: &str) -> Option<Halt> {
    match text.strip_suffix(",fail=1").unwrap_or(text) {
        "soon" => Some(Halt::Soon),
        "now" => Some(Halt::Now),
        _ => None,
    }
}

/// Our working directory, or `cwd` taken from there. An error advises to give `setting`.
pub(crate) fn working_directory(cwd: Option<&Path>, setting: &str) -> anyhow::Result<String> {
    let cwd = std::path::absolute(cwd.unwrap_or(Path::new(".")));
    let cwd = cwd.with_context(|| format!("cannot tell the working directory; give {setting}"))?;
    let text = cwd.to_str().with_context(|| format!("the working directory {cwd:?} is not UTF-8; give {setting}"))?;
    Ok(text.to_owned())
}

pub(crate) fn command(argv: Vec<Vec<u8>>, env: BTreeMap<String, String>, cwd: String, stdin: Bytes) -> Command {
    let command = Command { env, cwd, stdin, ..Command::default() };
    match argv.iter().cloned().map(String::from_utf8).collect() {
        Ok(argv) => Command { argv, ..command },
        Err(_) => Command { raw_argv: argv.into_iter().map(Bytes::from).collect(), ..command },
    }
}
