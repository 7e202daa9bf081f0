//! A cgroup for each keeper, so that a process tree can be ended even when its keeper is gone.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::memory::Controller;

const REMOVAL_LIMIT: Duration = Duration::from_secs(5);

/// Names the cgroups of one executor, below the cgroup that it runs in.
pub(crate) struct Cgroups {
    parent: PathBuf,
    prefix: String,
    made: AtomicU64,
    pub(super) memory: Option<Controller>,
}

impl Cgroups {
    /// Returns `None` without a cgroup v2 that may be written and has `cgroup.kill` (Linux 5.14).
    ///
    /// The names come from the inode of `lock`, a file that only this executor holds. So what is found under them was
    /// left by an earlier run, and is ended here.
    pub(crate) fn claim(lock: &Path) -> Option<Self> {
        let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let parent = own_cgroup(&mounts, &memberships, None)?;
        let lock = fs::metadata(lock).ok()?;
        let prefix = format!("tidegate-{:x}-{:x}-", lock.dev(), lock.ino());
        for entry in fs::read_dir(&parent).ok()?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
                Cgroup(entry.path()).destroy();
            }
        }
        let cgroups = Self { parent, prefix, made: AtomicU64::new(0), memory: None };
        let Cgroup(probe) = cgroups.next();
        fs::create_dir(&probe).ok()?;
        let can_kill = probe.join("cgroup.kill").exists();
        fs::remove_dir(probe).ok()?;
        can_kill.then(|| Self {
            memory: Controller::find(&mounts, &memberships, &cgroups.parent, &cgroups.prefix),
            ..cgroups
        })
    }

    pub(crate) fn limit_memory(&self) -> bool {
        self.memory.is_some()
    }

    pub(super) fn next(&self) -> Cgroup {
        Cgroup(self.parent.join(format!("{}{}", self.prefix, self.made.fetch_add(1, Ordering::Relaxed))))
    }
}

/// Where the process's cgroup is mounted, given `/proc/self/mountinfo` and `/proc/self/cgroup`. It is that of v2, or of
/// the v1 hierarchy that has `controller`.
pub(super) fn own_cgroup(mounts: &str, memberships: &str, controller: Option<&str>) -> Option<PathBuf> {
    let has_controller = |names: &str| names.split(',').any(|name| name == controller.unwrap_or(""));
    let mut hierarchies = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let own = Path::new(hierarchies.find(|(names, _)| has_controller(names))?.1);
    let is_wanted = |line: &&str| match controller {
        None => line.contains(" - cgroup2 "),
        Some(_) => line.contains(" - cgroup ") && line.rsplit(' ').next().is_some_and(has_controller),
    };
    mounts.lines().filter(is_wanted).find_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let (root, mount_point) = (fields.next()?, fields.next()?);
        Some(Path::new(mount_point).join(own.strip_prefix(root).ok()?))
    })
}

pub(super) struct Cgroup(pub(super) PathBuf);

impl Cgroup {
    /// Creates the cgroup and moves this process into it. Its children are then born there at no cost.
    pub(super) fn enter(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        fs::write(self.0.join("cgroup.procs"), "0")
    }

    /// Moves this process back out, and destroys the cgroup. A parent that gives its children a controller takes no
    /// process, and then the executor destroys it.
    pub(super) fn leave(&self) {
        if fs::write(self.0.with_file_name("cgroup.procs"), "0").is_ok() {
            self.destroy();
        }
    }

    /// Moves this process back out, and removes the cgroup, which has no other.
    pub(super) fn step_out(&self) {
        let _ = fs::write(self.0.with_file_name("cgroup.procs"), "0").and_then(|()| fs::remove_dir(&self.0));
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
        assert_eq!(own_cgroup(hybrid, "8:pids:/x\n0::/a/b\n", None).unwrap(), Path::new("/sys/fs/cgroup/unified/a/b"));
        let of = |controller| own_cgroup(hybrid, "8:pids:/x\n0::/a/b\n", Some(controller));
        assert_eq!((of("pids").unwrap(), of("memory")), ("/sys/fs/cgroup/pids/x".into(), None));
        let subtree = "31 24 0:27 /a /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";
        assert_eq!(own_cgroup(subtree, "0::/a/b\n", None).unwrap(), Path::new("/sys/fs/cgroup/b"));
        assert_eq!(own_cgroup(subtree, "0::/elsewhere\n", None), None);
        assert_eq!(own_cgroup(hybrid, "8:pids:/x\n", None), None);
    }
}
