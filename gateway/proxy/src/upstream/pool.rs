//! One worker's connections to one replica.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use gateway_transport::{Connection, StreamPermit};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::class::ConnectionClass;
use super::replica::Replica;
use super::web::pool::WebPool;

const IDLE_PERIOD: Duration = Duration::from_secs(120);
/// After this many connections that are gone before they carry a call, the replica counts as unreachable.
const MAX_WASTED_DIALS: u32 = 3;

#[derive(Debug, PartialEq)]
pub(super) enum NoSlot {
    Unreachable,
    Full,
}

/// Whether it succeeded.
type Dial = Shared<BoxFuture<'static, bool>>;

#[derive(Default)]
pub(super) struct ConnectionPool {
    state: Mutex<State>,
    room: Arc<Notify>,
}

#[derive(Default)]
struct State {
    connections: Vec<Connection>,
    dial: Option<Dial>,
}

impl ConnectionPool {
    /// Fills the oldest connection first, so that the others fall idle and close.
    fn try_slot(&self) -> Option<StreamPermit> {
        self.state.lock().connections.iter().filter(|connection| !connection.is_congested()).find_map(Connection::slot)
    }

    /// Puts up with a congested connection. The newest is the least likely to be stuck.
    fn any_slot(&self) -> Option<StreamPermit> {
        self.try_slot().or_else(|| self.state.lock().connections.iter().rev().find_map(Connection::slot))
    }

    /// The connections that take calls.
    pub(super) fn live(&self) -> usize {
        let mut state = self.state.lock();
        state.connections.retain(|connection| !connection.is_retired());
        state.connections.len()
    }

    pub(super) fn clear(&self) {
        self.state.lock().connections.clear();
    }
}

impl Replica {
    fn pool(&self, class: ConnectionClass) -> &ConnectionPool {
        &self.pools.here()[class as usize]
    }

    pub(super) fn try_slot(&self, class: ConnectionClass) -> Option<StreamPermit> {
        self.pool(class).try_slot()
    }

    /// Opens another connection if need be. At the limit on connections it waits for room, until `queue_until`.
    pub(super) async fn slot(
        self: &Arc<Self>,
        class: ConnectionClass,
        queue_until: Instant,
    ) -> Result<StreamPermit, NoSlot> {
        let (pool, mut wasted, mut choosy) = (self.pool(class), 0, true);
        loop {
            let mut room = pin!(pool.room.notified());
            room.as_mut().enable();
            if let Some(slot) = if choosy { pool.try_slot() } else { pool.any_slot() } {
                // There may be room for the next in line too.
                pool.room.notify_one();
                return Ok(slot);
            }
            match self.dial_for(class) {
                Some(dial) => {
                    let opened = dial.await;
                    wasted += u32::from(pool.live() == 0);
                    if !opened || wasted >= MAX_WASTED_DIALS {
                        return pool.any_slot().ok_or(NoSlot::Unreachable);
                    }
                }
                None if choosy => {}
                None => timeout_at(queue_until, room).await.map_err(|_| NoSlot::Full)?,
            }
            // A call waits for one new connection at most to avoid congestion.
            choosy = false;
        }
    }

    /// The dial in progress, or a new one if the limit allows. Each worker may always have one connection.
    fn dial_for(self: &Arc<Self>, class: ConnectionClass) -> Option<Dial> {
        let pool = self.pool(class);
        let _one_at_a_time = self.dialling.lock();
        if let Some(dial) = pool.state.lock().dial.clone() {
            return Some(dial);
        }
        let opening = self.pools.iter().flatten().filter(|pool| pool.state.lock().dial.is_some()).count();
        if pool.live() > 0 && self.connections() + opening >= self.context.config.load().max_connections as usize {
            return None;
        }
        // A task, so that it goes on for the others when the call that began it leaves.
        let (replica, mut state) = (self.clone(), pool.state.lock());
        let task = tokio::spawn(async move {
            let pool = replica.pool(class);
            let was_down = replica.is_down();
            let connection = replica.dial(IDLE_PERIOD, pool.room.clone()).await;
            if was_down != connection.is_none() {
                replica.recheck.notify_one();
            }
            let mut state = pool.state.lock();
            state.dial = None;
            connection.map(|connection| state.connections.push(connection)).is_some()
        });
        Some(state.dial.insert(task.map(|opened| opened.unwrap_or(false)).boxed().shared()).clone())
    }

    /// The connections for calls, over all workers.
    pub fn connections(&self) -> usize {
        self.pools.iter().flatten().map(ConnectionPool::live).chain(self.web_pools.iter().map(WebPool::len)).sum()
    }
}
