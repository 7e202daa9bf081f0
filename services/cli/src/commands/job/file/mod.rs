//! Reads a job from TOML.

mod call;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use serde::Deserialize;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Command, Halt, SubmitJobRequest, TaskArray, TaskSpec, Undo, When, undo};

use self::call::CallEntry;
use crate::commands::tasks::input;
use crate::commands::tasks::settings::{self, Settings};
use crate::values;

const MAX_FILE: ByteSize = ByteSize::mib(128);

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
    halt: Option<toml::Value>,
    after: Vec<String>,
    tasks: Vec<TaskEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TaskEntry {
    name: String,
    command: Option<Words>,
    call: Option<CallEntry>,
    undo: Option<toml::Value>,
    when: WhenEntry,
    env: BTreeMap<String, String>,
    cwd: Option<PathBuf>,
    stdin: String,
    inputs: Option<Vec<String>>,
    count: Option<NonZeroU32>,
    concurrency: Option<NonZeroU32>,
    replace: String,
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
#[serde(
    untagged,
    expecting = "a command is a list of words, which no shell reads; write [\"echo\", \"hi\"], or [\"sh\", \"-c\", \"echo hi\"]"
)]
enum Words {
    List(Vec<String>),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum WhenEntry {
    #[default]
    Success,
    Failure,
    Always,
}

/// The keys of a call, or those of a command.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct UndoEntry {
    method: Option<String>,
    body: Option<toml::Value>,
    json_file: Option<PathBuf>,
    body_file: Option<PathBuf>,
    metadata: BTreeMap<String, String>,
    command: Option<Words>,
    env: BTreeMap<String, String>,
    cwd: Option<PathBuf>,
    stdin: String,
    attempts: Option<NonZeroU32>,
    #[serde(with = "humantime_serde")]
    backoff: Option<Duration>,
    #[serde(with = "humantime_serde")]
    timeout: Option<Duration>,
}

pub(crate) fn read(path: &Path) -> anyhow::Result<SubmitJobRequest> {
    input::read(path, MAX_FILE)
        .and_then(|text| parse(&text))
        .with_context(|| format!("cannot use the job file {path:?}"))
}

fn parse(text: &[u8]) -> anyhow::Result<SubmitJobRequest> {
    let text = tidegate_rpc::text::decode(text)?.replace("\r\n", "\n");
    let file: JobFile = toml::from_str(&text).map_err(|error| explain(&text, error))?;
    let halt = match &file.halt {
        None | Some(toml::Value::Boolean(false)) => Halt::Unspecified,
        Some(toml::Value::Boolean(true)) => Halt::Soon,
        Some(how) => how.as_str().and_then(settings::halt).context("for halt, write true, \"soon\" or \"now\"")?,
    };
    ensure!(!file.tasks.is_empty(), "it has no [[tasks]]");
    let tasks = file.tasks.into_iter().zip(1..).map(|(task, number)| {
        let name = task.name.clone();
        task.spec().with_context(|| {
            if name.is_empty() { format!("[[tasks]] number {number}") } else { format!("task {name:?}") }
        })
    });
    Ok(SubmitJobRequest {
        request_id: String::new(),
        tasks: tasks.collect::<Result<_, _>>()?,
        name: file.name,
        queue: file.queue,
        priority: file.priority,
        retention: file.retention.map(TryInto::try_into).transpose().context("retention")?,
        failed_retention: file.failed_retention.map(TryInto::try_into).transpose().context("failed_retention")?,
        halt: halt.into(),
        after: file.after,
    })
}

/// Text from a web page or a word processor has characters that look right, and the parser does not name them.
fn explain(text: &str, error: toml::de::Error) -> anyhow::Error {
    let span = error.span().unwrap_or_default();
    let before = &text[..text.floor_char_boundary(span.start)];
    let near = before.chars().next_back().into_iter().chain(text[before.len()..].chars().take(span.len().max(1)));
    let is_syntax = text.parse::<toml::Table>().is_err();
    let stranger = near.filter(|_| is_syntax).find_map(|character| {
        let (name, remedy) = match character {
            '\u{a0}' | '\u{202f}' => ("a no-break space", "type a plain space there"),
            '\u{2018}' | '\u{2019}' | '\u{201c}'..='\u{201e}' => ("a curly quotation mark", "type a plain \" there"),
            '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => ("an invisible character", "delete it"),
            _ if character.is_whitespace() && !character.is_ascii() => ("an unusual space", "type a plain space there"),
            _ => return None,
        };
        let line = before.matches('\n').count() + 1;
        Some(anyhow!("line {line} has {name} (U+{:04X}); {remedy}", u32::from(character)))
    });
    stranger.unwrap_or_else(|| error.into())
}

impl TaskEntry {
    fn spec(self) -> anyhow::Result<TaskSpec> {
        let undo = self.undo.map(|undo| UndoEntry::read(undo, &self.env, self.cwd.as_deref())).transpose();
        let work = match (self.command, self.call) {
            (Some(words), None) => Work::Command(words.command(self.env, self.cwd.as_deref(), self.stdin)?),
            (None, Some(call)) => {
                ensure!(
                    self.env.is_empty() && self.cwd.is_none() && self.stdin.is_empty(),
                    "a call has no env, cwd or stdin"
                );
                Work::Call(call.read()?)
            }
            _ => bail!("give it either a command or a call"),
        };
        let array = TaskArray {
            concurrency: self.concurrency.map_or(0, NonZeroU32::get),
            replace: self.replace,
            ..TaskArray::default()
        };
        let array = match (self.inputs, self.count) {
            (Some(_), Some(_)) => bail!("give it inputs or a count, not both"),
            (Some(inputs), None) if inputs.is_empty() => bail!("its inputs are empty"),
            (Some(inputs), None) => Some(TaskArray { inputs: inputs.into_iter().map(Bytes::from).collect(), ..array }),
            (None, Some(count)) => Some(TaskArray { count: count.get(), ..array }),
            (None, None) if array == TaskArray::default() => None,
            (None, None) => bail!("concurrency and replace need inputs or a count"),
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
        let when = match self.when {
            WhenEntry::Success => When::Unspecified,
            WhenEntry::Failure => When::Failure,
            WhenEntry::Always => When::Always,
        };
        Ok(TaskSpec {
            work: Some(work),
            name: self.name,
            array,
            depends_on: self.depends_on,
            undo: undo.context("its undo")?.map(Box::new),
            when: when.into(),
            ..settings.spec()?
        })
    }
}

impl Words {
    fn command(self, env: BTreeMap<String, String>, cwd: Option<&Path>, stdin: String) -> anyhow::Result<Command> {
        let (Self::List(words), cwd) = (self, settings::working_directory(cwd, "the task a cwd")?);
        Ok(settings::command(words.into_iter().map(String::into_bytes).collect(), env, cwd, stdin.into()))
    }
}

impl UndoEntry {
    /// A command runs with the `env` and in the `cwd` of its task, unless it has its own.
    fn read(mut undo: toml::Value, env: &BTreeMap<String, String>, cwd: Option<&Path>) -> anyhow::Result<Undo> {
        let keys =
            undo.as_table_mut().context("write undo = { command = [..] }, or undo = { method = .., body = .. }")?;
        // People who have just written `call = { .. }` write it here too.
        if let Some(toml::Value::Table(call)) = keys.remove("call") {
            keys.extend(call);
        }
        // Taken out first, since a trip through serde would turn its dates into tables.
        let body = keys.remove("body");
        let undo = Self { body, ..undo.try_into()? };
        let has_call_keys =
            undo.body.is_some() || undo.json_file.is_some() || undo.body_file.is_some() || !undo.metadata.is_empty();
        let has_command_keys = !undo.env.is_empty() || undo.cwd.is_some() || !undo.stdin.is_empty();
        let work = match (undo.method, undo.command) {
            (Some(method), None) if !has_command_keys => {
                let Self { body, json_file, body_file, metadata, .. } = undo;
                undo::Work::Call(CallEntry { method, body, json_file, body_file, metadata }.read()?)
            }
            (None, Some(words)) if !has_call_keys => {
                let env = env.clone().into_iter().chain(undo.env).collect();
                undo::Work::Command(words.command(env, undo.cwd.as_deref().or(cwd), undo.stdin)?)
            }
            _ => bail!("give it either a method or a command, and only the keys that go with that"),
        };
        let (attempts, backoff, timeout) = (undo.attempts.map(NonZeroU32::get), undo.backoff, undo.timeout);
        let TaskSpec { attempts, backoff, timeout, .. } =
            Settings { attempts, backoff, timeout, ..Settings::default() }.spec()?;
        Ok(Undo { work: Some(work), attempts, backoff, timeout })
    }
}
