//! What `run`, `job` and `call` share: submitting tasks, showing their output, and putting their state in words.

pub(super) mod batch;
pub(super) mod console;
pub(super) mod input;
pub(super) mod live;
mod once;
pub(super) mod ordered;
mod redirect;
pub(super) mod reply;
pub(super) mod settings;
mod tag;
mod transcript;
mod waiting;
pub(super) mod words;

use tidegate_client::Client;
use tidegate_client::tasks::Tasks;

use self::console::Console;
pub(super) use self::transcript::Transcript;
use crate::output::printable;

/// The exit code, as timeout(1) has it.
pub(super) const TIMED_OUT: u8 = 124;

/// A client that tells `console` when it has to wait for Tidegate.
pub(super) fn of(client: &Client, console: &Console) -> Tasks {
    let notices = console.notices();
    let notice = move |status: &tonic::Status| notices.say(&format!("trying again: {}", printable(status.message())));
    client.tasks().on_outage(notice)
}
