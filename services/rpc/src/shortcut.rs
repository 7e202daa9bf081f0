//! Lets one role of a process call a service of another with no HTTP/2 between them.
//!
//! The call passes every layer on both sides, and the connection still does the handshake. Only the framing is saved,
//! which is a quarter of what a durable call costs.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock, Weak};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::{Request, Response, catalog};

/// It gives `None` for a call that was cut off.
type Answer = Box<dyn Fn(Request) -> BoxFuture<'static, Option<Response>> + Send + Sync>;

/// Once it is dropped, calls take the connection again.
pub struct Shortcut {
    service: &'static str,
    answer: Answer,
}

/// Where an in-process listener offers its shortcut.
#[derive(Clone, Default)]
pub(crate) struct Offer(Arc<OnceLock<Weak<Shortcut>>>);

impl Offer {
    pub(crate) fn make(&self, service: &'static str, answer: Answer) -> Arc<Shortcut> {
        let shortcut = Arc::new(Shortcut { service, answer });
        self.0.get_or_init(|| Arc::downgrade(&shortcut));
        shortcut
    }

    pub(crate) fn for_path(&self, path: &str) -> Option<Arc<Shortcut>> {
        self.0.get()?.upgrade().filter(|shortcut| shortcut.service == catalog::service_of(path))
    }
}

impl Shortcut {
    pub(crate) async fn call(&self, mut request: Request) -> Option<Response> {
        // As on a connection, only headers and bodies cross, and a panic ends only the one call.
        request.extensions_mut().clear();
        let mut response = AssertUnwindSafe((self.answer)(request)).catch_unwind().await.ok()??;
        response.extensions_mut().clear();
        Some(response)
    }
}
