//! One question for a connection's schema, and what its outcome says of the servers behind that connection.

use std::collections::BTreeSet;
use std::sync::Arc;

use gateway_transcode::schema::{FetchError, Linker, ReflectionOrder, Schema};
use gateway_transport::Link;
use gateway_transport::body::Body;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

use super::backend::Backend;
use super::discovery::FETCH_LIMIT;
use super::doubt::{Finding, OVERDUE, TIMED_OUT};
use super::replica::Replica;

pub(super) struct Inquiry<'a> {
    pub(super) backend: &'a Arc<Backend>,
    pub(super) replica: &'a Arc<Replica>,
    pub(super) link: &'a Link,
    pub(super) wanted: &'a BTreeSet<String>,
    pub(super) order: ReflectionOrder,
    /// If not, no JSON goes over the connection, and so its failures raise no doubt.
    pub(super) had_answered: bool,
}

/// One try.
struct Fetch {
    schema: Result<Schema, FetchError>,
    was_overdue: bool,
    has_hung: bool,
}

impl Inquiry<'_> {
    pub(super) async fn run(&mut self) -> (Result<Schema, FetchError>, Option<Finding>) {
        let mut fetch = self.fetch().await;
        let mut first_error = self.order.first_error();
        // A limit on callers refuses the next try too, while a proxy gives it to another server.
        if let (true, Err(FetchError::Busy(code, _))) = (self.had_answered, &fetch.schema) {
            first_error = Some(*code);
            fetch = self.fetch().await;
        }
        let finding = match (&fetch.schema, first_error.filter(|_| self.had_answered)) {
            (Ok(_), Some(code)) => Some(Finding::AnsweredAfter(code)),
            (Ok(_), None) if fetch.was_overdue => Some(Finding::AnsweredLate),
            (Ok(_), None) => Some(Finding::Answered),
            (Err(_), _) if !self.had_answered => None,
            (Err(FetchError::Down(_)), _) => fetch.has_hung.then_some(Finding::Hung),
            (Err(FetchError::Busy(code, cause)), _) => Some(Finding::Busy(*code, cause.clone())),
            (Err(error), _) => error.lasting_code().map(|code| Finding::Failed(code, error.to_string())),
        };
        (fetch.schema, finding)
    }

    async fn fetch(&mut self) -> Fetch {
        let Self { backend, replica, link, wanted, had_answered, .. } = *self;
        // A large schema takes many answers, so a hang counts from the last that came.
        let (began, heard) = (Instant::now(), Arc::new(Mutex::new(Instant::now())));
        let hear = {
            let heard = heard.clone();
            move |frame| {
                *heard.lock() = Instant::now();
                frame
            }
        };
        let reflection = replica.clone().reflection(link.clone());
        let reflection = reflection.map_response(move |it| it.map(|body| Body::new(body.map_frame(hear.clone()))));

        let (mut overdue, linker) = (None, Linker::knowing(backend.schemas()));
        let watching = async {
            while !replica.dispute.lock().doubt.is_overdue(*heard.lock()) {
                sleep(OVERDUE / 4).await;
                if linker.is_at_work() {
                    *heard.lock() = Instant::now();
                }
            }
            overdue = Some(backend.count_overdue(replica));
            std::future::pending().await
        };
        let fetched = tokio::select! {
            fetched = timeout(FETCH_LIMIT, Schema::fetch(reflection, &mut self.order, wanted, &linker)) => fetched,
            never = watching, if had_answered => never,
        };
        if let Ok(Ok(_)) = fetched {
            replica.sampling.lock().answered_in(began.elapsed());
        }
        Fetch {
            has_hung: fetched.is_err() && overdue.is_some(),
            schema: fetched.unwrap_or_else(|_| Err(FetchError::Down(TIMED_OUT.to_owned()))),
            was_overdue: overdue.is_some(),
        }
    }
}
