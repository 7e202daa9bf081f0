//! Starts a command.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::{End, Start};

// The exit codes that shells give.
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

pub(super) fn launch(start: &Start) -> Result<Child, End> {
    let mut argv = start.argv.iter().map(|argument| OsStr::from_bytes(argument));
    let name = argv.next().unwrap_or_default();
    let cwd = Path::new(OsStr::from_bytes(&start.cwd));
    let search_path = start.env.get("PATH").map_or("", String::as_str);
    let refuse = |exit_code, cause: String| {
        let (exit_code, cause) = match cwd.join(".").metadata() {
            Ok(_) => (exit_code, cause),
            Err(error) => (CANNOT_RUN, format!("the working directory {cwd:?} cannot be entered: {error}")),
        };
        End { exit_code, start_error: format!("cannot run {name:?}: {cause}"), ..End::default() }
    };
    let program =
        find(name, search_path, cwd).ok_or_else(|| refuse(NOT_FOUND, format!("it is not in PATH ({search_path})")))?;
    Command::new(&program)
        .arg0(name)
        .args(argv)
        .env_clear()
        .envs(&start.env)
        .current_dir(cwd)
        .stdin(if start.stdin.is_empty() { Stdio::null() } else { Stdio::piped() })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(|error| match error.kind() {
            io::ErrorKind::NotFound if program.exists() => refuse(NOT_FOUND, "its interpreter is missing".into()),
            io::ErrorKind::NotFound => refuse(NOT_FOUND, error.to_string()),
            _ if Errno::from_io_error(&error) == Some(Errno::NOEXEC) => {
                refuse(CANNOT_RUN, "it is not a program for this machine; a script needs a #! line".into())
            }
            _ => refuse(CANNOT_RUN, error.to_string()),
        })
}

/// Searches as a shell does. Left to the standard library, a search in another PATH than ours would cost a full fork.
fn find(name: &OsStr, search_path: &str, cwd: &Path) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(cwd.join(name));
    }
    let mut files =
        search_path.split(':').map(|directory| cwd.join(directory).join(name)).filter(|path| path.is_file());
    let is_executable = |path: &PathBuf| access(path, Access::EXEC_OK).is_ok();
    let first = files.next()?;
    Some(if is_executable(&first) { first } else { files.find(is_executable).unwrap_or(first) })
}
