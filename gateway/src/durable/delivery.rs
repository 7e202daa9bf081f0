//! `DeliveryService`: sends a stored call to its back end, for an executor.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Uri};
use tidegate_proto::internal::calls::v1::deliver_response::Result as Answer;
use tidegate_proto::internal::calls::v1::delivery_service_server::DeliveryService;
use tidegate_proto::internal::calls::v1::{DeliverRequest, DeliverResponse};
use tidegate_rpc::deadline::Deadline;
use tidegate_rpc::trace::Context;
use tidegate_rpc::{MAX_CALL_BODY_BYTES, status};
use tonic::{Code, Request, Response, Status};

use super::message::Unary;
use super::stored;
use super::wish::KEY;
use crate::body::Body;
use crate::replies::{self, Next};
use crate::state::State;
use crate::upstream::{Options, unsent};
use crate::{envelope, metadata};

/// A back end's timer may fire this much before ours.
const TIMER_SLACK: Duration = Duration::from_millis(20);

pub(crate) struct Deliveries(pub(crate) Arc<State>);

#[tonic::async_trait]
impl DeliveryService for Deliveries {
    async fn deliver(&self, request: Request<DeliverRequest>) -> Result<Response<DeliverResponse>, Status> {
        Ok(Response::new(DeliverResponse { result: Some(self.send(request.into_inner()).await) }))
    }
}

impl Deliveries {
    async fn send(&self, delivery: DeliverRequest) -> Answer {
        let request = match request(&delivery) {
            Ok(request) => request,
            Err(fault) => return Answer::NotSent(format!("the stored call cannot be sent: {fault}")),
        };
        let table = self.0.table.load_full();
        let (Some(backend), route) = (table.backend(&delivery.backend).cloned(), table.default_route.clone()) else {
            let name = &delivery.backend;
            return Answer::NotSent(format!("the gateway at {} has no back end {name}", self.0.node.advertise));
        };
        drop(table);
        let deadline = delivery.timeout.and_then(|timeout| timeout.try_into().ok()).map(Deadline::after);
        // Only the resource manager repeats a delivery, since only it can count the attempts.
        let options = Options { route: &route, deadline, idempotent: false, single_reply: false };
        let (headers, mut chunks) = match backend.send(request, options).await {
            Ok(response) => replies::split(response),
            Err(failure) => return no_answer(&failure),
        };

        let answer = |headers: &HeaderMap, body: Bytes, ending: &Status| {
            Answer::Reply(stored::reply(headers, body, ending, &delivery.hidden_metadata))
        };
        // Another delivery would only do the work again and get the same reply, so this error is final.
        let unstorable = |fault: Status| answer(&HeaderMap::new(), Bytes::new(), &fault);
        let mut unary = Unary::new("reply", MAX_CALL_BODY_BYTES);
        let ending = loop {
            match chunks.next().await {
                Next::Item(chunk) if let Err(fault) = unary.push(&chunk) => return unstorable(fault),
                Next::Item(_) => {}
                Next::End(ending) => break ending,
            }
        };
        let out_of_time = deadline.is_some_and(|deadline| deadline.remaining() <= TIMER_SLACK);
        match ending.code() {
            Code::Ok => unary.finish(&headers).await.map_or_else(unstorable, |body| answer(&headers, body, &ending)),
            Code::DeadlineExceeded | Code::Cancelled if out_of_time => no_answer(&ending),
            _ if status::reason(&ending).is_some() => no_answer(&ending),
            _ => answer(&headers, Bytes::new(), &ending),
        }
    }
}

fn no_answer(failure: &Status) -> Answer {
    let why = failure.message().to_owned();
    if unsent::is_proven_by(failure) { Answer::NotSent(why) } else { Answer::Unanswered(why) }
}

fn request(delivery: &DeliverRequest) -> Result<http::Request<Body>, String> {
    let DeliverRequest { call, job_id, index, attempt, caller, .. } = delivery;
    let call = call.as_ref().ok_or("it is missing")?;
    let value = |text: &str| HeaderValue::try_from(text).map_err(|_| format!("{text:?} is not fit for metadata"));
    let mut headers = stored::with_content_type(stored::map(&call.metadata)?);
    if !headers.contains_key(KEY) {
        let made = if *index == 0 { job_id.clone() } else { format!("{job_id}-{index}") };
        headers.insert(KEY, value(&made)?);
    }
    // The back end's span belongs under this attempt.
    Context::current().write(&mut headers);
    headers.insert(metadata::JOB, value(job_id)?);
    headers.insert(metadata::ATTEMPT, (*attempt).into());
    if !caller.is_empty() {
        headers.insert(metadata::CALLER, value(caller)?);
    }
    let mut request = http::Request::new(Body::full(envelope::encode(0, &call.body)));
    *request.uri_mut() = Uri::try_from(&call.method).map_err(|error| format!("its method is malformed: {error}"))?;
    *request.headers_mut() = headers;
    Ok(request)
}
