//! The variables that programs take for granted.

use std::collections::BTreeMap;
use std::env;

use nix::unistd::{User, geteuid};

use crate::Config;

/// `HOME`, `USER` and `LOGNAME` are those of the user whom commands run as.
pub(crate) fn of_commands(config: &Config) -> BTreeMap<String, String> {
    let ours = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let uid = config.run_as.as_ref().map_or_else(geteuid, |account| account.uid());
    let user = User::from_uid(uid).ok().flatten();
    let home = match &config.run_as {
        Some(account) => account.working_directory().to_str().map(str::to_owned),
        None => ours("HOME").or_else(|| user.as_ref()?.dir.to_str().map(str::to_owned)),
    };
    let name = user.map_or_else(|| uid.to_string(), |user| user.name);
    let variables = [
        ("PATH", config.search_path.clone()),
        ("HOME", home.unwrap_or_else(|| "/tmp".to_owned())),
        ("USER", name.clone()),
        ("LOGNAME", name),
        ("LANG", ours("LANG").unwrap_or_else(|| "C.UTF-8".to_owned())),
    ];
    variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
