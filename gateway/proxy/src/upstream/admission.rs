//! Limits the calls to one back end, and the queue before it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use gateway_transport::body::Body;
use gateway_transport::quota::{Quota, Share};
use http::Response;
use tidegate_rpc::stage::Next;
use tokio::sync::Notify;
use tonic::Status;

use super::call::{Call, Waiting};

/// The layer that gets a call a place among its back end's `max_calls`. It keeps that until its answer has ended.
pub(crate) async fn hold_a_place(
    mut call: Box<Call>,
    mut next: impl Next<Box<Call>, Response<Body>>,
) -> Result<Response<Body>, Status> {
    call.permit = call.backend.try_admit();
    if call.permit.is_none() {
        call.progress.note(|| Waiting::InQueue);
        let mut place = Box::pin(call.backend.clone().admit());
        let waiting = poll_fn(|cx| {
            let placed = place.as_mut().poll(cx);
            if placed.is_pending() {
                // What arrives meanwhile must count against the limit on buffers, and not pile up in the connection.
                call.request.body_mut().poll_stalled(cx, &call.backend.limits().buffered)?;
            }
            placed
        });
        call.permit = Some(waiting.await?);
        call.progress.note(|| Waiting::ForConnection);
    }
    next.call(call).await
}

#[derive(Default)]
pub(super) struct Admission {
    pub(super) calls: Arc<Quota>,
    pub(super) queue: Arc<Quota>,
    room: Notify,
}

#[derive(Debug, PartialEq)]
pub(super) enum NoPlace {
    QueueFull,
    WaitedTooLong,
}

impl Admission {
    /// A place, if there is one and nobody waits for it.
    pub(super) fn try_enter(&self) -> Option<Share> {
        if self.queue.used() == 0 { self.calls.take(1) } else { None }
    }

    /// Waits for a place, in order of arrival.
    pub(super) async fn enter(&self, patience: Duration) -> Result<Share, NoPlace> {
        let _queued = self.queue.take(1).ok_or(NoPlace::QueueFull)?;
        let wait = async {
            loop {
                let mut turn = pin!(self.room.notified());
                turn.as_mut().enable();
                // A place may have come free just before this call joined the queue.
                self.offer_room();
                turn.await;
                if let Some(place) = self.calls.take(1) {
                    self.offer_room();
                    return place;
                }
            }
        };
        tokio::time::timeout(patience, wait).await.map_err(|_| NoPlace::WaitedTooLong)
    }

    /// Wakes the head of the queue if it can go on. To be called whenever a place may have come free.
    pub(super) fn offer_room(&self) {
        if self.queue.used() > 0 && self.calls.used() < self.calls.limit() {
            self.room.notify_one();
        }
    }
}
