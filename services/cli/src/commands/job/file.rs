//! Reads a job from TOML.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use serde::Deserialize;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, Header, SubmitJobRequest, TaskArray, TaskSpec};

use crate::commands::tasks::input::read;
use crate::commands::tasks::settings::{self, Settings};
use crate::values;

const MAX_BODY: ByteSize = ByteSize::b(tidegate_rpc::MAX_CALL_BODY_BYTES as u64);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct JobFile {
    name: String,
    queue: String,
    priority: i32,
    #[serde(with = "humantime_serde")]
    retention: Option<Duration>,
    #[serde(with = "humantime_serde")]
    failed_retention: Option<Duration>,
    tasks: Vec<TaskEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TaskEntry {
    name: String,
    command: Option<Vec<String>>,
    call: Option<CallEntry>,
    env: BTreeMap<String, String>,
    cwd: Option<PathBuf>,
    stdin: String,
    inputs: Option<Vec<String>>,
    count: Option<NonZeroU32>,
    depends_on: Vec<String>,
    attempts: Option<NonZeroU32>,
    #[serde(with = "humantime_serde")]
    backoff: Option<Duration>,
    #[serde(with = "humantime_serde")]
    timeout: Option<Duration>,
    #[serde(with = "humantime_serde")]
    delay: Option<Duration>,
    at_most_once: bool,
    slots: Option<NonZeroU32>,
    cpu: Option<f64>,
    memory: Option<ByteSize>,
    resources: BTreeMap<String, u32>,
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CallEntry {
    method: String,
    /// Holds the encoded request message.
    body_file: Option<PathBuf>,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
}

pub(super) fn parse(text: &[u8]) -> anyhow::Result<SubmitJobRequest> {
    let text = tidegate_rpc::text::decode(text)?;
    let file: JobFile = toml::from_str(&text.replace("\r\n", "\n"))?;
    ensure!(!file.tasks.is_empty(), "it has no [[tasks]]");
    let tasks = file
        .tasks
        .into_iter()
        .zip(1..)
        .map(|(task, number)| task.spec().with_context(|| format!("[[tasks]] number {number}")));
    Ok(SubmitJobRequest {
        request_id: String::new(),
        tasks: tasks.collect::<Result<_, _>>()?,
        name: file.name,
        queue: file.queue,
        priority: file.priority,
        retention: file.retention.map(TryInto::try_into).transpose().context("retention")?,
        failed_retention: file.failed_retention.map(TryInto::try_into).transpose().context("failed_retention")?,
    })
}

impl TaskEntry {
    fn spec(self) -> anyhow::Result<TaskSpec> {
        let work = match (self.command, self.call) {
            (Some(argv), None) => {
                let argv = argv.into_iter().map(String::into_bytes).collect();
                let cwd = settings::working_directory(self.cwd.as_deref(), "the task a cwd")?;
                Work::Command(settings::command(argv, self.env, cwd, self.stdin.into()))
            }
            (None, Some(call)) => {
                ensure!(
                    self.env.is_empty() && self.cwd.is_none() && self.stdin.is_empty(),
                    "a call has no env, cwd or stdin"
                );
                Work::Call(call.read()?)
            }
            _ => bail!("give it either a command or a call"),
        };
        let array = match (self.inputs, self.count) {
            (Some(_), Some(_)) => bail!("give it inputs or a count, not both"),
            (Some(inputs), None) if inputs.is_empty() => bail!("its inputs are empty"),
            (Some(inputs), None) => Some(TaskArray { inputs: inputs.into_iter().map(Bytes::from).collect(), count: 0 }),
            (None, count) => count.map(|count| TaskArray { inputs: Vec::new(), count: count.get() }),
        };
        let cpu = self.cpu.map(|cores| values::cpu_millis(&cores.to_string())).transpose();
        let settings = Settings {
            timeout: self.timeout,
            attempts: self.attempts.map(NonZeroU32::get),
            backoff: self.backoff,
            delay: self.delay,
            at_most_once: self.at_most_once,
            slots: self.slots.map(NonZeroU32::get),
            cpu: cpu.map_err(anyhow::Error::msg).context("cpu")?,
            memory: self.memory,
            resource: self.resources.into_iter().collect(),
            label: self.labels.into_iter().collect(),
        };
        Ok(TaskSpec { work: Some(work), name: self.name, array, depends_on: self.depends_on, ..settings.spec()? })
    }
}

impl CallEntry {
    fn read(self) -> anyhow::Result<Call> {
        let body = self.body_file.map(|path| read(&path, MAX_BODY).with_context(|| format!("cannot read {path:?}")));
        let header = |(name, value): (String, String)| Header { name: name.to_lowercase(), value: value.into() };
        let metadata = self.metadata.into_iter().map(header).collect();
        Ok(Call { method: self.method, body: body.transpose()?.unwrap_or_default(), metadata })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::describe;

    const JOB: &str = r#"
name = "nightly"
retention = "2d"

[[tasks]]
name = "shrink"
command = ["convert", "{}"]
inputs = ["a", "b"]
stdin = """
one
"""
cwd = "/srv"
timeout = "90s"
cpu = 2
memory = "1KiB"
resources = { gpu = 1 }

[[tasks]]
call = { method = "/a.B/C", metadata = { X-Shop = "1" } }
depends_on = ["shrink"]
"#;

    #[test]
    fn a_job_reads_the_same_with_crlf_and_a_bom() {
        let job = parse(JOB.as_bytes()).unwrap();
        assert_eq!(job, parse(format!("\u{feff}{}", JOB.replace('\n', "\r\n")).as_bytes()).unwrap());
        let [shrink, call] = &job.tasks[..] else { panic!("{job:?}") };
        let (Some(Work::Command(command)), Some(Work::Call(request))) = (&shrink.work, &call.work) else {
            panic!("{job:?}")
        };
        assert_eq!((command.cwd.as_str(), &command.stdin[..]), ("/srv", &b"one\n"[..]));
        assert_eq!((job.retention.unwrap().seconds, shrink.timeout.unwrap().seconds), (172_800, 90));
        let needs = shrink.requirements.as_ref().unwrap();
        assert_eq!((needs.cpu_millis, needs.memory_bytes, needs.resources["gpu"]), (2000, 1024, 1));
        assert_eq!((request.metadata[0].name.as_str(), call.depends_on[0].as_str()), ("x-shop", "shrink"));
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (text, expected) in [
            ("", "it has no [[tasks]]"),
            ("[[tasks]]\ncomand = ['a']", "line 2"),
            ("[[tasks]]\ncommand = 'a b'", "expected a sequence"),
            ("[[tasks]]\ncommand = ['a']\n[[tasks]]", "[[tasks]] number 2: give it either a command or a call"),
            ("[[tasks]]\ncommand = ['a']\ninputs = []", "its inputs are empty"),
            ("[[tasks]]\ncommand = ['a']\ncpu = -1", "cpu: write a number of cores"),
            ("[[tasks]]\ncommand = ['a']\ntimeout = '0s'", "a timeout of 0"),
            ("[[tasks]]\ncommand = ['a']\ncwd = ''", "give the task a cwd"),
        ] {
            let error = describe(&parse(text.as_bytes()).unwrap_err());
            assert!(error.contains(expected), "{text:?} gave {error}");
        }
    }
}
