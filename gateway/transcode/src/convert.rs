//! Keeps large conversions off the threads that carry calls.

use std::sync::LazyLock;

use tokio::sync::Semaphore;

/// Conversions of more bytes than this leave the thread that serves calls.
const HEAVY_BYTES: usize = 128 << 10;

/// Runs a conversion of about `bytes` bytes, on another thread if it would hold up other calls.
pub async fn convert<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    // A conversion takes many times the memory of its input, and more of them than cores would be no faster.
    static TURNS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)));
    if bytes <= HEAVY_BYTES {
        return work();
    }
    let turn = TURNS.acquire().await;
    gateway_transport::workers::off_the_runtime(move || {
        let _until_done = turn;
        work()
    })
    .await
}
