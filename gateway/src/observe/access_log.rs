//! Writes a line of JSON for each call, on a thread of its own, so that a slow disk or pipe never slows a call.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use gateway_spec::ObservabilityConfig;
use gateway_transport::workers::off_the_runtime;
use serde::{Serialize, Serializer};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// Lines that may wait. More are dropped and counted.
const QUEUE: usize = 32_768;
const BATCH: usize = 1024;
/// Lets lines gather, so that calls seldom have to wake the thread.
const LINGER: Duration = Duration::from_millis(20);
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// A call that has ended. It has no metadata, query or message, any of which may hold a secret.
#[derive(Serialize)]
pub(super) struct Entry {
    /// When it began.
    #[serde(serialize_with = "rfc3339")]
    pub(super) time: SystemTime,
    pub(super) method: String,
    pub(super) code: &'static str,
    pub(super) duration_ms: f64,
    pub(super) protocol: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) backend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) peer: Option<SocketAddr>,
    /// The peer's address, or that of the client behind trusted proxies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) client: Option<IpAddr>,
    #[serde(flatten)]
    pub(super) web: Option<WebEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) caller: Option<String>,
    /// The job id of a durable call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) job: Option<String>,
    /// The number of a delivery.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) attempt: Option<u32>,
    /// The reason of an error of Tidegate's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) trace_id: Option<String>,
}

/// What is added for a request to a web back end.
#[derive(Serialize)]
pub(super) struct WebEntry {
    pub(super) http_method: String,
    /// There is none if the caller left before the response.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) http_status: Option<u16>,
}

/// A caller chooses its path, so a log has only its start.
pub(super) fn logged_path(path: &str) -> String {
    path[..path.floor_char_boundary(256)].to_owned()
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    // The formatter panics on a clock that is set before 1970.
    serializer.collect_str(&humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH.max(*time)))
}

/// Its thread ends once this is dropped and the last line is written.
pub(super) struct AccessLog {
    entries: mpsc::Sender<Entry>,
    dropped: Arc<AtomicU64>,
    ended: CancellationToken,
}

/// The access log cannot be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot open the access log {}: {cause}; check observability.access_log", path.display())]
pub struct AccessLogError {
    path: PathBuf,
    cause: io::Error,
}

impl AccessLog {
    pub(super) async fn open(path: PathBuf, dropped: Arc<AtomicU64>) -> Result<Self, AccessLogError> {
        off_the_runtime(move || {
            let log = if path.as_os_str() == ObservabilityConfig::STDOUT {
                Self::start(io::stdout(), dropped)
            } else {
                open_private(&path).and_then(|file| Self::start(file, dropped))
            };
            log.map_err(|cause| AccessLogError { path, cause })
        })
        .await
    }

    fn start(output: impl Write + Send + 'static, dropped: Arc<AtomicU64>) -> io::Result<Self> {
        let (entries, queue) = mpsc::channel(QUEUE);
        let log = Self { entries, dropped: dropped.clone(), ended: CancellationToken::new() };
        let ending = log.ended.clone().drop_guard();
        std::thread::Builder::new().name("access-log".to_owned()).spawn(move || {
            write_all(queue, output, &dropped);
            drop(ending);
        })?;
        Ok(log)
    }

    pub(super) fn write(&self, entry: Entry) {
        if self.entries.try_send(entry).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Waits, for a short time at most, until this has been dropped and its lines are written.
    pub(super) fn written(&self) -> impl Future<Output = ()> + use<> {
        let ended = self.ended.clone();
        async move { drop(tokio::time::timeout(CLOSE_LIMIT, ended.cancelled()).await) }
    }
}

/// The log says who called what from where, so a new one is its owner's alone. One that exists keeps what its group may
/// do, which is how an operator lets a log shipper read it.
fn open_private(path: &Path) -> io::Result<File> {
    const OTHERS: u32 = 0o007;
    let file = File::options().create(true).append(true).mode(0o600).open(path)?;
    let metadata = file.metadata()?;
    let mode = metadata.permissions().mode();
    if metadata.is_file()
        && mode & OTHERS != 0
        && let Err(cause) = file.set_permissions(Permissions::from_mode(mode & !OTHERS))
    {
        tracing::warn!(%cause, path = %path.display(), "the access log is open to every user; run chmod o= on it");
    }
    Ok(file)
}

fn write_all(mut queue: mpsc::Receiver<Entry>, mut output: impl Write, dropped: &AtomicU64) {
    let (mut batch, mut text, mut failing) = (Vec::new(), Vec::new(), false);
    while let count @ 1.. = queue.blocking_recv_many(&mut batch, BATCH) {
        text.clear();
        let outcome = batch.drain(..).try_for_each(|entry| {
            serde_json::to_writer(&mut text, &entry)?;
            writeln!(text)
        });
        // Whole lines in one write, so that those of another process never land inside one.
        let outcome = outcome.and_then(|()| output.write_all(&text)).and_then(|()| output.flush());
        if let Err(cause) = &outcome {
            dropped.fetch_add(count as u64, Relaxed);
            if !failing {
                tracing::warn!(%cause, "cannot write the access log; dropping its lines");
            }
        }
        failing = outcome.is_err();
        if count < BATCH {
            std::thread::sleep(LINGER);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn entry() -> Entry {
        Entry {
            time: SystemTime::UNIX_EPOCH,
            method: "/a\"\n".to_owned(),
            code: "OK",
            duration_ms: 1.5,
            protocol: "grpc",
            backend: None,
            peer: None,
            client: None,
            web: None,
            caller: None,
            job: None,
            attempt: None,
            error: None,
            request_id: None,
            trace_id: None,
        }
    }

    #[test]
    fn a_reader_that_stalls_loses_lines_that_are_counted_and_the_rest_are_whole() {
        let ((mut reader, writer), dropped) = (io::pipe().unwrap(), Arc::new(AtomicU64::new(0)));
        let log = AccessLog::start(writer, dropped.clone()).unwrap();
        (0..2 * QUEUE).for_each(|_| log.write(entry()));
        drop(log);
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        let line =
            r#"{"time":"1970-01-01T00:00:00.000Z","method":"/a\"\n","code":"OK","duration_ms":1.5,"protocol":"grpc"}"#;
        assert!(text.lines().all(|written| written == line), "{:?}", text.lines().next());
        assert!(dropped.load(Relaxed) > 0);
        assert_eq!(text.lines().count() + dropped.load(Relaxed) as usize, 2 * QUEUE);
    }
}
