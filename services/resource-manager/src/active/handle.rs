//! How calls reach the active manager's task.

use tidegate_proto::internal::assignments::v1::{AttachResponse, Hello};
use tidegate_proto::task_executor::v1::ExecutorInfo;
use tidegate_rpc::trace::Context;
use tidegate_rpc::{Refusal, status};
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;

use super::mailbox::Mailbox;
use super::outbox::{Answer, Outbox};
use crate::archive::Archive;
use crate::errors::deposed;
use crate::scheduler::{Scheduler, SessionId};
use crate::views::View;

const UNREAD_ORDERS: usize = 4096;

pub(super) type Request = Box<dyn FnOnce(&mut Outbox) + Send>;

/// Good for one spell as the active manager. After it, every method fails with UNAVAILABLE.
#[derive(Clone)]
pub(crate) struct Handle {
    executors: mpsc::Sender<Request>,
    callers: mpsc::Sender<Request>,
    trace: Option<Context>,
    pub(crate) archive: Archive,
    /// True while new work should wait for the archive.
    pub(super) congested: watch::Sender<bool>,
}

impl Handle {
    pub(super) fn new(mailbox: &Mailbox<Request>, archive: Archive) -> Self {
        let (executors, callers) = (mailbox.executors.sender.clone(), mailbox.callers.sender.clone());
        Self { executors, callers, trace: None, archive, congested: watch::Sender::new(false) }
    }

    /// Makes the commit that follows a request a part of the current call's trace.
    pub(crate) fn traced(self) -> Self {
        Self { trace: Some(Context::current()).filter(Context::is_sampled), ..self }
    }

    /// Runs `act`, and gives its result once the journal has all that it did or saw.
    pub(crate) async fn transact<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Scheduler) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        self.ask(&self.callers, |outbox| act(&mut outbox.scheduler)).await
    }

    pub(crate) async fn view<T: Send + 'static>(
        &self,
        look: impl FnOnce(View) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        self.transact(|scheduler| look(View(scheduler))).await
    }

    /// Like [`Self::transact`], ahead of callers.
    pub(super) async fn upkeep<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.ask(&self.executors, |outbox| Ok(act(&mut outbox.scheduler))).await
    }

    /// Hands a caller's `request` to the active task, which is to answer it.
    pub(super) async fn hand_in(&self, request: Request) -> Result<(), Status> {
        self.send(&self.callers, request).await
    }

    /// Runs `act` for an executor, and waits for nothing but a place in the mailbox.
    pub(crate) async fn tell(&self, act: impl FnOnce(&mut Scheduler) + Send + 'static) -> Result<(), Status> {
        self.send(&self.executors, Box::new(|outbox| act(&mut outbox.scheduler))).await
    }

    /// What the executor with this id said when it last registered.
    pub(crate) async fn registration(&self, id: String) -> Result<Option<ExecutorInfo>, Status> {
        let look =
            move |outbox: &mut Outbox| Ok(outbox.scheduler.state.executors.get(&id).and_then(|it| it.info.clone()));
        self.ask(&self.executors, look).await
    }

    /// Opens an executor's session, and gives the messages for it.
    pub(crate) async fn attach(&self, id: SessionId, hello: Hello) -> Result<mpsc::Receiver<AttachResponse>, Status> {
        self.ask(&self.executors, move |outbox| {
            outbox.scheduler.attach(id, hello)?;
            let (sender, orders) = mpsc::channel(UNREAD_ORDERS);
            outbox.sessions.insert(id, sender);
            Ok(orders)
        })
        .await
    }

    async fn ask<T: Send + 'static>(
        &self,
        inbox: &mpsc::Sender<Request>,
        act: impl FnOnce(&mut Outbox) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        let (sender, receiver) = oneshot::channel();
        let request = move |outbox: &mut Outbox| {
            let result = act(outbox);
            outbox.answers.push(answer(sender, result));
        };
        self.send(inbox, Box::new(request)).await?;
        Ok(receiver.await.map_err(|_| deposed())??)
    }

    async fn send(&self, inbox: &mpsc::Sender<Request>, mut request: Request) -> Result<(), Status> {
        if let Some(trace) = self.trace.clone() {
            request = Box::new(move |outbox| {
                outbox.traces.push(trace);
                request(outbox);
            });
        }
        inbox.send(request).await.map_err(|_| status::not_leader(None))
    }
}

pub(super) fn answer<T: Send + 'static>(sender: oneshot::Sender<T>, value: T) -> Answer {
    Box::new(move || _ = sender.send(value))
}
