//! The record of the calls that a server has seen.

use std::collections::HashMap;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use hyper::body::Incoming;
use tokio::sync::watch;

use crate::Call;

/// Later calls, and later texts of one call, are not recorded.
const MAX_RECORDED: usize = 200_000;

#[derive(Default)]
pub(crate) struct Record(watch::Sender<Vec<Call>>);

impl Record {
    pub(crate) fn calls(&self) -> Vec<Call> {
        self.0.borrow().clone()
    }

    pub(crate) async fn wait_for(&self, condition: impl Fn(&[Call]) -> bool) -> Vec<Call> {
        self.0.subscribe().wait_for(|calls| condition(calls)).await.expect("the sender is borrowed").clone()
    }

    pub(crate) fn count_with_text(&self, text: &str) -> usize {
        self.0.borrow().iter().filter(|call| call.texts.first().is_some_and(|first| first == text)).count()
    }

    pub(crate) fn add(&self, call: Call) -> Entry {
        let mut entry = Entry::default();
        self.0.send_modify(|calls| {
            if calls.len() < MAX_RECORDED {
                entry = Entry(Some((self.0.clone(), calls.len())));
                calls.push(call);
            }
        });
        entry
    }
}

/// One call's place in the record.
#[derive(Clone, Default)]
pub(crate) struct Entry(Option<(watch::Sender<Vec<Call>>, usize)>);

impl Entry {
    fn update(&self, change: impl FnOnce(&mut Call)) {
        if let Some((calls, index)) = &self.0 {
            calls.send_modify(|calls| change(&mut calls[*index]));
        }
    }

    pub(crate) fn saw(&self, text: &str) {
        self.update(|call| call.texts.extend((call.texts.len() < MAX_RECORDED).then(|| text.to_owned())));
    }

    fn cancel(&self) {
        self.update(|call| call.cancelled = !call.finished);
    }
}

/// Marks a call as cancelled if it is dropped before it has finished.
pub(crate) struct Running(pub(crate) Entry);

impl Running {
    pub(crate) fn finish(&self) {
        self.0.update(|call| call.finished = !call.cancelled);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// A request body that records how it ends, since tonic shows a reset as a clean end.
pub(crate) struct Watched(pub(crate) Incoming, pub(crate) Entry);

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(cx));
        match &frame {
            Some(Ok(_)) => {}
            Some(Err(_)) => self.1.cancel(),
            None => self.1.update(|call| call.half_closed = !call.cancelled),
        }
        Poll::Ready(frame)
    }
}

pub(crate) fn joined(headers: &HeaderMap) -> HashMap<String, String> {
    let values = |name| headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
    headers.keys().map(|name| (name.to_string(), values(name).collect::<Vec<_>>().join(","))).collect()
}
