//! Keeps the secret files of this process from the user that its commands run as.

use std::path::{Path, PathBuf};

use tidegate_gateway::SecretFileCheck;
use tidegate_task_executor::Account;

use crate::tls::RoleTls;
use crate::token;

/// Refuses to start if `user` can read a file that a flag or a variable names, or one of `others`.
pub(crate) fn check(user: Option<&Account>, tls: &RoleTls, others: &[PathBuf]) -> anyhow::Result<()> {
    let Some(user) = user else { return Ok(()) };
    let mut files = token::files().chain(tls.key_file()).chain(others.iter().cloned());
    files.try_for_each(|file| keep_from(user, &file)).map_err(anyhow::Error::msg)
}

/// The same for the files that the gateway's configuration names.
pub(crate) fn check_for_gateway(user: Account) -> SecretFileCheck {
    SecretFileCheck::new(move |file| keep_from(&user, file))
}

fn keep_from(user: &Account, file: &Path) -> Result<(), String> {
    if user.can_read(file) {
        return Err(format!("the user of --run-as can read {}; give it to root, with mode 0600", file.display()));
    }
    Ok(())
}
