//! Draws the steps of a job, each below one that it waits for.

use std::collections::HashMap;
use std::io::{self, Write};

use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_client::tasks::Tasks;
use tidegate_proto::calls::v1::{InspectCallRequest, InspectCallResponse};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::*;

use crate::commands::call::Calls;
use crate::commands::tasks::words;
use crate::output::{as_json, printable};

/// A longer request or reply is cut.
const VALUE_CHARACTERS: usize = 300;
/// Deeper steps are drawn at this depth.
const MAX_DEPTH: usize = 16;
const LOOKUPS_AT_ONCE: usize = 8;

type Details = Vec<(&'static str, String)>;

struct Step {
    name: String,
    title: String,
    depends_on: Vec<String>,
    when: When,
    details: Details,
}

/// A job as it stands. `shown` are all of its tasks.
pub(super) async fn of_job(job_id: &str, shown: &[Task], tasks: &Tasks, calls: &Calls) -> anyhow::Result<()> {
    let look = async |task: &Task| {
        let request = GetTaskRequest { job_id: job_id.to_owned(), index: task.index };
        let GetTaskResponse { spec, argv, .. } = tasks.generated().get_task(request).await?.into_inner();
        let details = match task.method.is_empty() {
            true => vec![("command", command_line(argv.iter().map(|word| String::from_utf8_lossy(word))))],
            false => of_call(job_id, task, calls.clone()).await,
        };
        anyhow::Ok((spec.unwrap_or_default(), details))
    };
    let looked: Vec<_> = stream::iter(shown).map(look).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
    if looked.iter().all(|(spec, _)| spec.depends_on.is_empty())
        && shown.iter().all(|it| it.method.is_empty() && it.undo_index.is_none())
    {
        return Ok(());
    }
    let step = |(task, (spec, details)): (&Task, &(TaskSpec, Details))| {
        let mut details = details.clone();
        if let Some((undo, (_, of_undo))) =
            task.undo_index.and_then(|it| shown.get(it as usize).zip(looked.get(it as usize)))
        {
            details.push(("undo", format!("task {}: {}", undo.index, words::task_state(undo))));
            details.extend(of_undo.iter().map(|(name, value)| ("", format!("{name:<9}{value}"))));
        }
        let title = format!("{}: {}", words::subject(task), words::step_state(task, shown));
        Step { name: task.name.clone(), title, depends_on: spec.depends_on.clone(), when: spec.when(), details }
    };
    writeln!(io::stdout())?;
    draw(shown.iter().zip(&looked).filter(|(task, _)| task.undoes_index.is_none()).map(step).collect())
}

/// A job that has only been checked.
pub(super) fn of_plan(job: SubmitJobRequest, checked: CheckJobResponse) -> anyhow::Result<()> {
    let of_work = |work: Option<Work>| match work {
        Some(Work::Command(command)) => vec![("command", command_line(command.argv.iter().map(Into::into)))],
        Some(Work::Call(call)) if call.json_body.is_empty() => vec![("call", call.method)],
        Some(Work::Call(call)) => vec![("call", call.method), ("request", cut(&call.json_body))],
        None => Vec::new(),
    };
    let mut index = 0;
    let step = |(spec, Dependencies { names }): (TaskSpec, _)| {
        let (when, count) = (spec.when(), spec.array.as_ref().map_or(1, |it| it.inputs.len().max(it.count as usize)));
        let numbers =
            if count == 1 { format!("task {index}") } else { format!("tasks {index} to {}", index + count - 1) };
        index += count;
        let mut details = of_work(spec.work);
        let undo = of_work(spec.undo.and_then(|undo| undo.work).map(|work| match work {
            undo::Work::Command(command) => Work::Command(command),
            undo::Work::Call(call) => Work::Call(call),
        }));
        let labels = ["undo"].into_iter().chain(std::iter::repeat(""));
        details.extend(labels.zip(undo).map(|(label, (name, value))| (label, format!("{name:<9}{value}"))));
        let title = if spec.name.is_empty() { numbers } else { format!("{numbers} ({})", spec.name) };
        Step { name: spec.name, title, depends_on: names, when, details }
    };
    draw(job.tasks.into_iter().zip(checked.dependencies).map(step).collect())
}

/// Only a gateway can read a call's messages, and without one the method is all that is shown.
async fn of_call(job_id: &str, task: &Task, mut calls: Calls) -> Details {
    let inspected = calls.inspect_call(InspectCallRequest { job_id: job_id.to_owned(), index: task.index }).await;
    let InspectCallResponse { request, response, .. } = inspected.map(tonic::Response::into_inner).unwrap_or_default();
    let failure = words::result(task).filter(|_| task.state() != TaskState::Succeeded).map(words::outcome);
    let [request, reply] = [request, response].map(|message| message.map(|it| cut(&as_json(it).to_string())));
    let details = [("call", Some(task.method.clone())), ("request", request), ("reply", reply), ("error", failure)];
    details.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn draw(steps: Vec<Step>) -> anyhow::Result<()> {
    let positions: HashMap<_, _> = steps.iter().map(|step| &step.name).zip(0..).collect();
    // The last is the root of all that wait for nothing.
    let mut below = vec![Vec::new(); steps.len() + 1];
    for (position, step) in steps.iter().enumerate() {
        let parent = step.depends_on.iter().filter_map(|name| positions.get(name).copied()).max();
        below[parent.unwrap_or(steps.len())].push(position);
    }
    let mut out = io::stdout().lock();
    let mut open: Vec<_> = below[steps.len()].iter().rev().map(|root| (*root, String::new(), "", "")).collect();
    while let Some((position, margin, branch, stem)) = open.pop() {
        let (step, children) = (&steps[position], &below[position]);
        writeln!(out, "{margin}{branch}{}{}", printable(&step.title), printable(&condition(step)))?;
        let inner = margin.clone() + stem;
        for (name, value) in &step.details {
            writeln!(out, "{inner}{}  {name:<9}{}", if children.is_empty() { ' ' } else { '│' }, printable(value))?;
        }
        let inner = if inner.chars().count() > 3 * MAX_DEPTH { margin } else { inner };
        for (place, child) in children.iter().enumerate().rev() {
            let (branch, stem) = if place + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            open.push((*child, inner.clone(), branch, stem));
        }
    }
    Ok(())
}

fn condition(step: &Step) -> String {
    let names = step.depends_on.join(", ");
    match step.when {
        When::Failure => format!("  [on failure of {names}]"),
        When::Always if names.is_empty() => "  [always]".to_owned(),
        When::Always => format!("  [always, after {names}]"),
        _ if names.is_empty() => String::new(),
        _ => format!("  [after {names}]"),
    }
}

fn command_line<'a>(words: impl Iterator<Item = std::borrow::Cow<'a, str>>) -> String {
    let quoted = words.map(|word| shlex::try_quote(&word).map(Into::into).unwrap_or_default());
    cut(&quoted.collect::<Vec<String>>().join(" "))
}

fn cut(text: &str) -> String {
    words::shorten(text, VALUE_CHARACTERS)
}
