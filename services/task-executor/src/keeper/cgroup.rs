//! A cgroup for each keeper, so that a process tree can be ended even when its keeper is gone.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

const REMOVAL_LIMIT: Duration = Duration::from_secs(5);

/// Names the cgroups of one executor, below the cgroup that it runs in.
pub(crate) struct Cgroups {
    parent: PathBuf,
    prefix: String,
    made: AtomicU64,
}

impl Cgroups {
    /// Returns `None` without a cgroup v2 that may be written and has `cgroup.kill` (Linux 5.14).
    ///
    /// The names come from the inode of `lock`, a file that only this executor holds. So what is found under them was
    /// left by an earlier run, and is ended here.
    pub(crate) fn claim(lock: &Path) -> Option<Self> {
        let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
        let parent = own_cgroup(&mounts, &fs::read_to_string("/proc/self/cgroup").ok()?)?;
        let lock = fs::metadata(lock).ok()?;
        let prefix = format!("tidegate-{:x}-{:x}-", lock.dev(), lock.ino());
        for entry in fs::read_dir(&parent).ok()?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
                Cgroup(entry.path()).destroy();
            }
        }
        let cgroups = Self { parent, prefix, made: AtomicU64::new(0) };
        let Cgroup(probe) = cgroups.next();
        fs::create_dir(&probe).ok()?;
        let can_kill = probe.join("cgroup.kill").exists();
        fs::remove_dir(probe).ok()?;
        can_kill.then_some(cgroups)
    }

    pub(super) fn next(&self) -> Cgroup {
        Cgroup(self.parent.join(format!("{}{}", self.prefix, self.made.fetch_add(1, Ordering::Relaxed))))
    }
}

/// Where the process's cgroup v2 is mounted, given `/proc/self/mountinfo` and `/proc/self/cgroup`.
fn own_cgroup(mounts: &str, memberships: &str) -> Option<PathBuf> {
    let own = Path::new(memberships.lines().find_map(|line| line.strip_prefix("0::"))?);
    mounts.lines().filter(|line| line.contains(" - cgroup2 ")).find_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let (root, mount_point) = (fields.next()?, fields.next()?);
        Some(Path::new(mount_point).join(own.strip_prefix(root).ok()?))
    })
}

pub(super) struct Cgroup(pub(super) PathBuf);

impl Cgroup {
    /// Creates the cgroup and moves this process into it. Its children are then born there at no cost.
    pub(super) fn enter(&self) -> io::Result<()> {
        fs::create_dir(&self.0)?;
        fs::write(self.0.join("cgroup.procs"), "0")
    }

    /// Moves this process back out, and destroys the cgroup.
    pub(super) fn leave(&self) {
        let _ = fs::write(self.0.with_file_name("cgroup.procs"), "0");
        self.destroy();
    }

    /// Kills every process in the cgroup, waits until they are gone, and removes it.
    pub(super) fn destroy(&self) {
        let began = Instant::now();
        while fs::write(self.0.join("cgroup.kill"), "1").is_ok() && remove(&self.0).is_err() {
            if began.elapsed() > REMOVAL_LIMIT {
                return tracing::warn!(cgroup = %self.0.display(), "some processes of a task cannot be killed");
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

/// A task may have made cgroups of its own.
fn remove(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)?.flatten() {
        if entry.file_type()?.is_dir() {
            remove(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_own_cgroup_is_found_under_the_mount_that_shows_it() {
        let hybrid = "30 24 0:26 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n\
                      31 24 0:27 / /sys/fs/cgroup/unified rw shared:9 - cgroup2 cgroup2 rw\n";
        assert_eq!(own_cgroup(hybrid, "8:pids:/x\n0::/a/b\n").unwrap(), Path::new("/sys/fs/cgroup/unified/a/b"));
        let subtree = "31 24 0:27 /a /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";
        assert_eq!(own_cgroup(subtree, "0::/a/b\n").unwrap(), Path::new("/sys/fs/cgroup/b"));
        assert_eq!(own_cgroup(subtree, "0::/elsewhere\n"), None);
        assert_eq!(own_cgroup(hybrid, "8:pids:/x\n"), None);
    }
}
