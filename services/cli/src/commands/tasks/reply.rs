//! Prints what a call was answered, as a command's output is.

use tidegate_proto::calls::v1::InspectCallRequest;
use tidegate_proto::tasks::v1::{OutputChunk, OutputStream, Task, TaskState};

use super::console::Console;
use super::words;
use crate::commands::call::Calls;
use crate::output::as_json;

/// A reply goes to stdout as a line of JSON, and an error to stderr. Returns whether all that there is was printed.
pub(crate) async fn print(mut calls: Calls, job_id: &str, task: &Task, console: &mut Console) -> anyhow::Result<bool> {
    if task.state() != TaskState::Succeeded {
        if words::result(task).is_some() {
            console.say(&format!("{} {}", words::subject(task), words::ending(task)));
        }
        return Ok(true);
    }
    let request = InspectCallRequest { job_id: job_id.to_owned(), index: task.index };
    let Some(reply) = calls.inspect_call(request).await?.into_inner().response else {
        let bytes = format!("tidegate call show {job_id} --task {} --json", task.index);
        console.say(&format!("{}: no schema at hand reads its reply; for its bytes: {bytes}", words::subject(task)));
        return Ok(false);
    };
    console.print([OutputChunk { stream: OutputStream::Stdout.into(), data: format!("{}\n", as_json(reply)).into() }]);
    Ok(true)
}
