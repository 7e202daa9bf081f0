//! The threads that carry calls. Each has a runtime and back-end connections of its own, so a call never changes thread.

use std::cell::Cell;
use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

thread_local! {
    static INDEX: Cell<usize> = const { Cell::new(0) };
}

/// The threads end when this is dropped.
pub struct Workers {
    /// Each running task holds a clone of its worker's `Arc`, which therefore counts them.
    runtimes: Vec<Arc<Handle>>,
    _stop: DropGuard,
}

impl Workers {
    pub fn start(count: NonZeroUsize) -> io::Result<Self> {
        let stop = CancellationToken::new();
        let mut workers = Self { runtimes: Vec::new(), _stop: stop.clone().drop_guard() };
        for index in 0..count.get() {
            let (built, runtime) = std::sync::mpsc::channel();
            let stop = stop.clone();
            // Built on its thread, because a runtime must not be dropped inside another.
            std::thread::Builder::new().name(format!("gateway-{index}")).spawn(move || {
                INDEX.set(index);
                match Builder::new_current_thread().enable_all().build() {
                    Ok(runtime) if built.send(Ok(runtime.handle().clone())).is_ok() => {
                        runtime.block_on(stop.cancelled());
                    }
                    Ok(_) => {}
                    Err(error) => drop(built.send(Err(error))),
                }
            })?;
            workers.runtimes.push(Arc::new(runtime.recv().map_err(io::Error::other)??));
        }
        Ok(workers)
    }

    /// The caller's runtime as the only worker, so that a test controls its clock.
    pub fn current() -> Self {
        Self { runtimes: vec![Arc::new(Handle::current())], _stop: CancellationToken::new().drop_guard() }
    }

    pub fn count(&self) -> usize {
        self.runtimes.len()
    }

    /// Runs `connection` on the worker that has the fewest.
    pub fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let runtime = self.runtimes.iter().min_by_key(|runtime| Arc::strong_count(runtime));
        let runtime = runtime.expect("there is at least one worker");
        let (counted, connection) = (runtime.clone(), Box::pin(connection));
        runtime.spawn(async move {
            connection.await;
            drop(counted);
        });
    }
}

/// One value for each worker. Any other thread shares the first worker's.
pub struct PerWorker<T>(Box<[OwnCacheLine<T>]>);

#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

impl<T: Default> PerWorker<T> {
    pub fn new(workers: usize) -> Self {
        Self((0..workers).map(|_| OwnCacheLine::default()).collect())
    }

    pub fn here(&self) -> &T {
        &self.0.get(INDEX.get()).unwrap_or(&self.0[0]).0
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|value| &value.0)
    }
}

/// Runs `work`, which blocks or takes long, where it holds up no call.
pub async fn off_the_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is stopping, and will drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}
