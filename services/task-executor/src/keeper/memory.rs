//! Holds a keeper and its command to a memory limit, by the memory controller of cgroup v2 or v1.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::cgroup::{Cgroup, own_cgroup};

/// Where cgroups with a memory limit can be made.
pub(super) enum Controller {
    /// Each keeper's own cgroup takes one.
    Unified,
    /// Below this cgroup of a hierarchy of its own.
    Separate(PathBuf),
}

/// A cgroup with a limit. It must outlive the processes in it.
pub(super) struct Limited {
    path: PathBuf,
    is_separate: bool,
}

impl Controller {
    /// `parent` is this process's cgroup v2, and all that this executor makes have names that begin with `prefix`.
    pub(super) fn find(mounts: &str, memberships: &str, parent: &Path, prefix: &str) -> Option<Self> {
        let Some(own) = own_cgroup(mounts, memberships, Some("memory")) else {
            return enable_below(parent, prefix).ok().map(|()| Self::Unified);
        };
        for entry in fs::read_dir(&own).ok()?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
                let _ = fs::remove_dir(entry.path());
            }
        }
        let probe = own.join(prefix);
        fs::create_dir(&probe).and_then(|()| fs::remove_dir(&probe)).ok().map(|()| Self::Separate(own))
    }

    /// Limits the keeper with the id `process`, which is to enter `cgroup`, and has not been given its command yet.
    pub(super) fn limit(&self, Cgroup(cgroup): &Cgroup, process: u32, bytes: u64) -> io::Result<Limited> {
        let limited = match self {
            Self::Unified => Limited { path: cgroup.clone(), is_separate: false },
            Self::Separate(own) => {
                Limited { path: own.join(cgroup.file_name().unwrap_or_default()), is_separate: true }
            }
        };
        fs::create_dir_all(&limited.path)?;
        let write = |file: &str, value: u64| fs::write(limited.path.join(file), value.to_string());
        // Swap would make the limit only a cause of slowness. A kernel that does not count it lacks these files.
        if limited.is_separate {
            write("memory.limit_in_bytes", bytes)?;
            let _ = (write("memory.memsw.limit_in_bytes", bytes), write("memory.swappiness", 0));
        } else {
            write("memory.max", bytes)?;
            let _ = write("memory.swap.max", 0);
        }
        write("cgroup.procs", process.into())?;
        Ok(limited)
    }
}

/// A cgroup v2 can give its children a controller only while it has no process itself, so we move into a child.
fn enable_below(parent: &Path, prefix: &str) -> io::Result<()> {
    let enable = || fs::write(parent.join("cgroup.subtree_control"), "+memory");
    match enable() {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            let own = Cgroup(parent.join(format!("{prefix}executor")));
            own.enter().and_then(|()| enable()).inspect_err(|_| own.step_out())
        }
        outcome => outcome,
    }
}

impl Limited {
    /// Whether the kernel has killed any process in it for lack of memory.
    pub(super) fn was_passed(&self) -> bool {
        let events = self.path.join(if self.is_separate { "memory.oom_control" } else { "memory.events" });
        let events = fs::read_to_string(events).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_gets_the_files_that_the_kernel_documents() {
        let root = tempfile::tempdir().unwrap();
        let cgroup = Cgroup(root.path().join("unified/k"));
        for (controller, directory, limit, events) in [
            (Controller::Unified, "unified/k", "memory.max", "memory.events"),
            (
                Controller::Separate(root.path().join("memory")),
                "memory/k",
                "memory.limit_in_bytes",
                "memory.oom_control",
            ),
        ] {
            let (limited, directory) = (controller.limit(&cgroup, 7, 4096).unwrap(), root.path().join(directory));
            assert_eq!(
                [limit, "cgroup.procs"].map(|file| fs::read_to_string(directory.join(file)).unwrap()),
                ["4096", "7"]
            );
            for (text, is_passed) in [("oom_kill_disable 1\noom 1\noom_kill 0\n", false), ("max 9\noom_kill 2\n", true)]
            {
                fs::write(directory.join(events), text).unwrap();
                assert_eq!(limited.was_passed(), is_passed);
            }
        }
    }
}
