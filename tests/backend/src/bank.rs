//! An account service that honours `idempotency-key`, declines at random, and often loses its answer.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tonic::{Request, Response, Status};

pub use self::pb::Entry;

#[allow(missing_docs, clippy::all)]
mod pb {
    include!(concat!(env!("OUT_DIR"), "/test.bank.v1.rs"));
}

/// The `descriptors` of a server that is a bank.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bank.bin"));
pub(crate) const SERVICE: &str = "test.bank.v1.Accounts";

#[derive(Default)]
pub(crate) struct Bank(Mutex<Books>);

#[derive(Default)]
struct Books {
    ledger: Vec<Entry>,
    answers: HashMap<String, Result<Entry, Status>>,
    repeats: usize,
}

impl Bank {
    pub(crate) async fn answer(&self, method: &str, request: Request<Entry>) -> Result<Response<Entry>, Status> {
        let key = request.metadata().get("idempotency-key").and_then(|key| key.to_str().ok());
        let key = key.ok_or_else(|| Status::invalid_argument("it has no idempotency-key"))?.to_owned();
        let answer = self.0.lock().answer(key, method, request.into_inner());
        // So that faults often come between the work and its answer.
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..150))).await;
        if fastrand::u8(..16) == 0 {
            Err(Status::unavailable("the answer was lost"))
        } else {
            answer.map(Response::new)
        }
    }

    /// The entries, and how many calls were repeats.
    pub(crate) fn books(&self) -> (Vec<Entry>, usize) {
        let books = self.0.lock();
        (books.ledger.clone(), books.repeats)
    }
}

impl Books {
    fn answer(&mut self, key: String, method: &str, request: Entry) -> Result<Entry, Status> {
        if let Some(answer) = self.answers.get(&key) {
            self.repeats += 1;
            return answer.clone();
        }
        let entry = match (method, self.ledger.iter().find(|entry| entry.id == request.id)) {
            ("Reverse", Some(it)) => Ok(Entry { credit: it.debit, debit: it.credit, ..it.clone() }),
            ("Reverse", None) => Err(Status::not_found("there is no such entry")),
            _ if fastrand::u8(..8) == 0 => Err(Status::failed_precondition("declined")),
            _ => Ok(request),
        };
        let answer = entry.map(|entry| Entry { id: self.ledger.len() as u64 + 1, ..entry });
        self.ledger.extend(answer.clone());
        self.answers.insert(key, answer.clone());
        answer
    }
}
