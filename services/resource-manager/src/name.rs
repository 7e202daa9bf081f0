//! What a job is called in lists.

use tidegate_proto::tasks::v1::task_spec::Work;

use crate::command;
use crate::state::job::Job;

const NAME_CHARACTERS: usize = 100;

/// The name that a job was given, or else its first command or method.
pub(crate) fn listed_name(job: &Job) -> String {
    if !job.header.name.is_empty() {
        return job.header.name.clone();
    }
    match &job.group(0).spec.work {
        Some(Work::Command(command)) => {
            let words = command::arguments(command).flat_map(|word| b" ".iter().chain(word));
            let start: Vec<u8> = words.skip(1).take(4 * NAME_CHARACTERS).copied().collect();
            String::from_utf8_lossy(&start).chars().take(NAME_CHARACTERS).collect()
        }
        Some(Work::Call(call)) => call.method.clone(),
        None => String::new(),
    }
}
