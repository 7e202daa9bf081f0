//! The processes below a keeper.

use std::collections::HashMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, kill_process_group, wait, waitid,
};
use wait4::ResUse;

/// SIGKILL is repeated, since a process may fork between the listing and the signal.
const KILL_INTERVAL: Duration = Duration::from_millis(20);
const KILL_LIMIT: Duration = Duration::from_secs(1);

/// A command and its descendants, on their way from running to gone.
pub(super) struct Tree {
    leader: Pid,
    /// How the command itself ended.
    pub(super) status: Option<ExitStatus>,
    /// Of the processes that have ended: their sum, and the most resident bytes that any one had.
    pub(super) cpu_time: Duration,
    pub(super) peak_memory: u64,
    /// When SIGKILL is due, once the tree has been told to end.
    kill_at: Option<Instant>,
}

#[derive(PartialEq)]
pub(super) enum Progress {
    /// Look again on SIGCHLD, or at this time.
    Alive(Option<Instant>),
    Gone,
    Unkillable,
}

impl Tree {
    pub(super) fn new(leader: Pid) -> Self {
        Self { leader, status: None, cpu_time: Duration::ZERO, peak_memory: 0, kill_at: None }
    }

    /// Whether it has been told to end.
    pub(super) fn is_ending(&self) -> bool {
        self.kill_at.is_some()
    }

    /// Sends SIGTERM now, and SIGKILL after `grace`. A later call can only bring that forward.
    pub(super) fn end(&mut self, grace: Duration, now: Instant) {
        if self.kill_at.is_none() {
            // A stopped process would not see SIGTERM.
            self.signal(&[Signal::TERM, Signal::CONT]);
        }
        self.kill_at = Some(self.kill_at.map_or(now + grace, |due| due.min(now + grace)));
    }

    /// Reaps what has exited, and sends the signals that are due.
    pub(super) fn advance(&mut self, now: Instant) -> Progress {
        loop {
            // It only looks, since only a wait for one process tells what that one has used.
            match waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT) {
                Ok(Some(_)) => self.reap_any(),
                Err(Errno::INTR) => {}
                Ok(None) => break,
                Err(_) => {
                    if !cfg!(target_os = "linux") {
                        let _ = kill_process_group(self.leader, Signal::KILL);
                    }
                    return Progress::Gone;
                }
            }
        }
        match self.kill_at {
            Some(due) if now >= due => {
                self.signal(&[Signal::KILL]);
                if now >= due + KILL_LIMIT { Progress::Unkillable } else { Progress::Alive(Some(now + KILL_INTERVAL)) }
            }
            due => Progress::Alive(due),
        }
    }

    fn reap_any(&mut self) {
        let (leader, own) = (self.leader.as_raw_pid(), getpid().as_raw_pid());
        if self.status.is_none() && self.reap(leader) {
            return;
        }
        let orphans = descendants(own).into_iter().filter(|process| process.parent == own);
        // Where /proc does not show it, what it has used stays unknown.
        if orphans.filter(|orphan| self.reap(orphan.pid)).count() == 0
            && let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG)
            && pid == self.leader
        {
            self.status.get_or_insert(ExitStatus::from_raw(status.as_raw()));
        }
    }

    /// Says whether that child had exited.
    fn reap(&mut self, pid: i32) -> bool {
        let Ok(Some(ResUse { status, rusage })) = wait4::try_wait4_pid(pid.unsigned_abs()) else { return false };
        self.cpu_time += rusage.utime + rusage.stime;
        // Linux starts a child's figure at its parent's, so one that is no higher says nothing of the command.
        if own_peak_memory().is_none_or(|own| rusage.maxrss > own) {
            self.peak_memory = self.peak_memory.max(rusage.maxrss);
        }
        if pid == self.leader.as_raw_pid() {
            self.status.get_or_insert(status);
        }
        true
    }

    /// The command's group gets each signal as one, so that no fork within it slips through. No process gets it twice.
    fn signal(&self, signals: &[Signal]) {
        let group = self.leader.as_raw_pid();
        let members = descendants(getpid().as_raw_pid());
        // Once the group is empty and its leader reaped, its number may be someone else's.
        let group_is_ours = self.status.is_none() || members.iter().any(|member| member.group == group);
        for &signal in signals {
            if group_is_ours {
                let _ = kill_process_group(self.leader, signal);
            }
            for pid in members.iter().filter(|member| member.group != group).filter_map(|m| Pid::from_raw(m.pid)) {
                let _ = kill_process(pid, signal);
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Process {
    pid: i32,
    parent: i32,
    group: i32,
}

fn descendants(ancestor: i32) -> Vec<Process> {
    let mut children = HashMap::<i32, Vec<Process>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        if let Some(process) = fs::read(entry.path().join("stat")).ok().and_then(|stat| parse_stat(pid, &stat)) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut found = children.remove(&ancestor).unwrap_or_default();
    let mut visited = 0;
    while let Some(process) = found.get(visited) {
        found.extend(children.remove(&process.pid).unwrap_or_default());
        visited += 1;
    }
    found
}

/// The name in parentheses may hold any bytes, so the fields are counted from its end.
fn parse_stat(pid: i32, stat: &[u8]) -> Option<Process> {
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let mut fields = fields.split_ascii_whitespace().skip(1);
    Some(Process { pid, parent: fields.next()?.parse().ok()?, group: fields.next()?.parse().ok()? })
}

#[cfg(target_os = "linux")]
fn own_peak_memory() -> Option<u64> {
    /// The kernel's counts of resident pages are approximate.
    const SLACK: u64 = 1 << 20;
    Some((procfs::process::Process::myself().ok()?.status().ok()?.vmhwm? << 10) + SLACK)
}

#[cfg(not(target_os = "linux"))]
fn own_peak_memory() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_the_fields_after_it() {
        assert_eq!(parse_stat(7, b"7 (a) S 1 1 \xff) R 5 6 7 0\n"), Some(Process { pid: 7, parent: 5, group: 6 }));
        assert_eq!(parse_stat(7, b""), None);
    }
}
