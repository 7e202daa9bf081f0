//! The keeper process: one thread, one `poll` loop.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use prost::Message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::process::Pid;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};

use super::cgroup::Cgroup;
use super::launch::launch;
use super::tree::{Progress, Tree};
use super::{End, Start};
use crate::Account;
use crate::frame::{self, Kind};

const CHUNK_BYTES: usize = 64 << 10;
/// Output waits this long for more, so that a short command's output and its end wake the executor once.
const LINGER: Duration = Duration::from_millis(10);

/// Runs the commands that an executor sends on standard input, which is a socket, until it closes.
///
/// This must be all that the process does. It lives in `cgroup`, and as the user `run_as`, if they are given.
pub fn run_keeper(cgroup: Option<PathBuf>, run_as: Option<Account>) -> io::Result<()> {
    close_inherited_descriptors();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Ctrl-C and signals to the executor's group must leave us alive to clean up.
    rustix::process::setsid()?;
    #[cfg(target_os = "linux")]
    {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let _ = std::fs::write("/proc/self/comm", "tidegate-keeper");
    }
    let (child_exits, on_child_exit) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(SIGCHLD, on_child_exit)?;
    // A stop or a reload that is sent to every `tidegate` process is the executor's to act on. And with a handler here,
    // commands get these signals' defaults even if the executor was started with them ignored.
    for signal in [SIGHUP, SIGINT, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let got_sigterm = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTERM, got_sigterm.clone())?;

    let cgroup = cgroup.map(Cgroup);
    if let Some(Err(error)) = cgroup.as_ref().map(Cgroup::enter) {
        let _ = writeln!(io::stderr(), "tidegate: a keeper runs without its cgroup: {error}");
    }
    // Once, here: changing the user for each command would cost a full fork.
    run_as.as_ref().map(Account::assume).transpose()?;
    let link = Link { socket: Some(socket), unsent: Vec::new(), flush_at: None };
    let served = Process { link, child_exits, got_sigterm, chunk: vec![0; CHUNK_BYTES], wanted_bytes: 0 }.serve();
    cgroup.inspect(Cgroup::leave);
    served
}

/// Whatever started the executor may have left it a lock or a secret, which no command should get.
fn close_inherited_descriptors() {
    let listed = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    open.into_iter().filter(|fd| *fd > 2).for_each(|fd| _ = nix::unistd::close(fd));
}

/// The socket to the executor, until that is gone.
struct Link {
    socket: Option<UnixStream>,
    unsent: Vec<u8>,
    flush_at: Option<Instant>,
}

impl Link {
    fn receive(&mut self) -> Option<(Kind, Bytes)> {
        let mut payload = Vec::new();
        let kind = frame::read(self.socket.as_mut()?, &mut payload).inspect_err(|_| self.socket = None).ok()?;
        Some((kind, payload.into()))
    }

    fn send(&mut self, kind: Kind, payload: &[u8]) {
        frame::put(&mut self.unsent, kind, payload);
        self.flush_at.get_or_insert_with(|| Instant::now() + LINGER);
        if self.unsent.len() >= CHUNK_BYTES || kind == Kind::End {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.socket.take_if(|socket| socket.write_all(&self.unsent).is_err());
        self.unsent.clear();
        self.flush_at = None;
    }
}

struct Process {
    link: Link,
    child_exits: UnixStream,
    got_sigterm: Arc<AtomicBool>,
    chunk: Vec<u8>,
    /// How much more of the command's output the executor has a use for.
    wanted_bytes: u64,
}

impl Process {
    fn serve(mut self) -> io::Result<()> {
        while let Some((kind, payload)) = self.link.receive() {
            // Anything else is a stop that crossed the end of its command.
            if kind == Kind::Start {
                let start = Start::decode(payload)?;
                self.got_sigterm.store(false, Ordering::Relaxed);
                let end = match launch(&start) {
                    Ok(child) => self.watch(child, start)?,
                    Err(end) => end,
                };
                self.link.send(Kind::End, &end.encode_to_vec());
            }
        }
        Ok(())
    }

    /// Feeds a command and passes on its output, until its whole tree is gone.
    fn watch(&mut self, mut child: Child, start: Start) -> io::Result<End> {
        let mut tree = Tree::new(Pid::from_child(&child));
        let mut outputs =
            [(Kind::Stdout, child.stdout.take().map(pipe)), (Kind::Stderr, child.stderr.take().map(pipe))];
        let (mut stdin, mut input) = (child.stdin.take().map(pipe), start.stdin);
        stdin.as_ref().map(|stdin| ioctl_fionbio(stdin, true)).transpose()?;
        let grace = Duration::from_millis(start.grace_ms);
        let mut limit = start.time_limit_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        self.wanted_bytes = start.wanted_bytes;
        let mut end = End::default();
        let mut look_at = None;
        let mut helper_grace = Some(Duration::from_millis(start.helper_grace_ms));
        loop {
            let watched = [
                (Some(self.child_exits.as_fd()), PollFlags::IN),
                (self.link.socket.as_ref().map(AsFd::as_fd), PollFlags::IN),
                (stdin.as_ref().map(AsFd::as_fd), PollFlags::OUT),
                (outputs[0].1.as_ref().map(AsFd::as_fd), PollFlags::IN),
                (outputs[1].1.as_ref().map(AsFd::as_fd), PollFlags::IN),
            ];
            let wake_at = [look_at, limit, self.link.flush_at].into_iter().flatten().min();
            let [exited, told, writable, readable @ ..] = wait_for(watched, wake_at)?;

            for ((kind, output), _) in outputs.iter_mut().zip(readable).filter(|(_, readable)| *readable) {
                output.take_if(|output| self.pass_on(*kind, output) == 0);
            }
            if writable {
                stdin.take_if(|stdin| !feed(stdin, &mut input));
            }
            if self.link.flush_at.is_some_and(|due| due <= Instant::now()) {
                self.link.flush();
            }
            if exited {
                let _ = self.child_exits.read(&mut self.chunk);
            }
            let stop = told && self.link.receive().is_some();

            // Reaping comes first, so that a command that has already ended keeps its own result.
            let now = Instant::now();
            let mut progress = tree.advance(now);
            // A shell does not wait for `>(gzip >file)`, which still has work to do when the command exits.
            if let Some(helper_grace) = helper_grace.take_if(|_| tree.status.is_some()) {
                limit = limit.into_iter().chain(now.checked_add(helper_grace)).min();
            }
            let expired = limit.take_if(|limit| *limit <= now).is_some();
            if matches!(progress, Progress::Alive(_)) && (stop || expired || self.link.socket.is_none()) {
                match tree.status {
                    _ if tree.is_ending() => {}
                    None => (end.timed_out, end.stopped) = (expired, !expired),
                    Some(_) => {
                        end.helpers_stopped = true;
                        end.output_cut = outputs.iter().any(|(_, output)| output.is_some());
                        // A cancel or a drain, and not the task, is then why its work is unfinished.
                        end.stopped = stop && end.output_cut;
                    }
                }
                tree.end(if self.link.socket.is_some() { grace } else { Duration::ZERO }, now);
                progress = tree.advance(now);
            }
            match progress {
                Progress::Alive(at) => look_at = at,
                over => {
                    end.survivors = over == Progress::Unkillable;
                    break;
                }
            }
        }

        // A process outside the tree may have been handed the pipes, so take what is there and wait for no more.
        for (kind, mut output) in outputs.into_iter().filter_map(|(kind, output)| Some((kind, output?))) {
            let mut left = ioctl_fionread(&output)?;
            while left > 0
                && let count @ 1.. = self.pass_on(kind, &mut output)
            {
                left = left.saturating_sub(count as u64);
            }
        }
        end.exit_code = tree.status.and_then(|status| status.code()).unwrap_or_default();
        end.signal = tree.status.map_or(Some(SIGKILL), |status| status.signal()).unwrap_or(0);
        (end.cpu_micros, end.peak_memory_bytes) = (tree.cpu_time.as_micros() as u64, tree.peak_memory);
        end.keeper_signalled = self.got_sigterm.load(Ordering::Relaxed);
        Ok(end)
    }

    /// Reads once from a pipe that is ready. Returns 0 at its end.
    fn pass_on(&mut self, kind: Kind, output: &mut File) -> usize {
        let count = output.read(&mut self.chunk).unwrap_or(0);
        let wanted = self.wanted_bytes.min(count as u64);
        if wanted > 0 {
            self.wanted_bytes -= wanted;
            self.link.send(kind, &self.chunk[..wanted as usize]);
        }
        count
    }
}

fn pipe(end: impl Into<OwnedFd>) -> File {
    end.into().into()
}

/// Writes what fits. Returns whether there is more to write and someone to read it.
fn feed(stdin: &mut File, input: &mut Bytes) -> bool {
    match stdin.write(input) {
        Ok(count) => input.advance(count),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
        Err(_) => return false,
    }
    !input.is_empty()
}

/// Says which of the descriptors are ready, once one is or `until` has come.
fn wait_for<const N: usize>(
    watched: [(Option<std::os::fd::BorrowedFd<'_>>, PollFlags); N],
    until: Option<Instant>,
) -> io::Result<[bool; N]> {
    let mut polled: Vec<_> =
        watched.iter().filter_map(|&(fd, events)| Some(PollFd::from_borrowed_fd(fd?, events))).collect();
    // Some systems refuse long time-outs.
    let wait = until.map(|until| until.saturating_duration_since(Instant::now()).min(Duration::from_secs(3600)));
    match poll(&mut polled, wait.and_then(|wait| Timespec::try_from(wait).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut polled = polled.iter();
    Ok(watched.map(|(fd, _)| fd.and_then(|_| polled.next()).is_some_and(|fd| !fd.revents().is_empty())))
}
