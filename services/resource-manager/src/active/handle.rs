//! How calls reach the active manager's task.

use tidegate_proto::internal::assignments::v1::{AttachResponse, Hello};
use tidegate_proto::task_executor::v1::ExecutorInfo;
use tidegate_rpc::status;
use tidegate_rpc::trace::Context;
use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

use super::desk::{Answer, Desk};
use super::mailbox::Mailbox;
use crate::errors::job_unknown;
use crate::scheduler::{Scheduler, SessionId};
use crate::state::job::Job;
use crate::views::View;

const UNREAD_ORDERS: usize = 4096;

pub(super) type Request = Box<dyn FnOnce(&mut Desk) + Send>;

/// Good for one spell as the active manager. After it, every method fails with UNAVAILABLE.
#[derive(Clone)]
pub(crate) struct Handle {
    executors: mpsc::Sender<Request>,
    callers: mpsc::Sender<Request>,
    trace: Option<Context>,
}

impl Handle {
    pub(super) fn new(mailbox: &Mailbox<Request>) -> Self {
        Self { executors: mailbox.executors.sender.clone(), callers: mailbox.callers.sender.clone(), trace: None }
    }

    /// Makes the commit that follows a request a part of the current call's trace.
    pub(crate) fn traced(self) -> Self {
        Self { trace: Some(Context::current()).filter(Context::is_sampled), ..self }
    }

    /// Runs `act`, and gives its result once the journal has all that it did or saw.
    pub(crate) async fn transact<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Scheduler) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.ask(&self.callers, |desk| act(&mut desk.scheduler)).await
    }

    pub(crate) async fn view<T: Send + 'static>(
        &self,
        look: impl FnOnce(View) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.transact(|scheduler| look(View(scheduler))).await
    }

    /// Shows `look` the job that `find` names, at each change and each tick, until it gives a result.
    pub(crate) async fn wait_for<T: Send + 'static>(
        &self,
        find: impl FnOnce(&mut Scheduler) -> Result<u64, Status> + Send + 'static,
        mut look: impl FnMut(View, &Job) -> Option<Result<T, Status>> + Send + 'static,
    ) -> Result<T, Status> {
        let (sender, receiver) = oneshot::channel();
        let request = move |desk: &mut Desk| {
            let number = match find(&mut desk.scheduler) {
                Ok(number) => number,
                Err(status) => return desk.answers.push(answer(sender, Err(status))),
            };
            let (mut sender, job_id) = (Some(sender), desk.scheduler.state.jobs[&number].header.job_id.clone());
            let waiter = move |scheduler: &Scheduler| {
                let result = match scheduler.state.jobs.get(&number) {
                    Some(job) if !sender.as_ref()?.is_closed() => look(View(scheduler), job)?,
                    _ => Err(job_unknown(&job_id)),
                };
                Some(answer(sender.take()?, result))
            };
            desk.wait(number, Box::new(waiter));
        };
        self.send(&self.callers, Box::new(request)).await?;
        receiver.await.map_err(|_| deposed())?
    }

    /// Runs `act` for an executor, and waits for nothing but a place in the mailbox.
    pub(crate) async fn tell(&self, act: impl FnOnce(&mut Scheduler) + Send + 'static) -> Result<(), Status> {
        self.send(&self.executors, Box::new(|desk| act(&mut desk.scheduler))).await
    }

    /// What the executor with this id said when it last registered.
    pub(crate) async fn registration(&self, id: String) -> Result<Option<ExecutorInfo>, Status> {
        let look = move |desk: &mut Desk| Ok(desk.scheduler.state.executors.get(&id).and_then(|it| it.info.clone()));
        self.ask(&self.executors, look).await
    }

    /// Opens an executor's session, and gives the messages for it.
    pub(crate) async fn attach(&self, id: SessionId, hello: Hello) -> Result<mpsc::Receiver<AttachResponse>, Status> {
        self.ask(&self.executors, move |desk| {
            desk.scheduler.attach(id, hello)?;
            let (sender, orders) = mpsc::channel(UNREAD_ORDERS);
            desk.sessions.insert(id, sender);
            Ok(orders)
        })
        .await
    }

    async fn ask<T: Send + 'static>(
        &self,
        inbox: &mpsc::Sender<Request>,
        act: impl FnOnce(&mut Desk) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let (sender, receiver) = oneshot::channel();
        let request = move |desk: &mut Desk| {
            let result = act(desk);
            desk.answers.push(answer(sender, result));
        };
        self.send(inbox, Box::new(request)).await?;
        receiver.await.map_err(|_| deposed())?
    }

    async fn send(&self, inbox: &mpsc::Sender<Request>, mut request: Request) -> Result<(), Status> {
        if let Some(trace) = self.trace.clone() {
            request = Box::new(move |desk| {
                desk.traces.push(trace);
                request(desk);
            });
        }
        inbox.send(request).await.map_err(|_| status::not_leader(None))
    }
}

fn answer<T: Send + 'static>(sender: oneshot::Sender<T>, value: T) -> Answer {
    Box::new(move || _ = sender.send(value))
}

fn deposed() -> Status {
    let message = "the resource manager stood down during this call, which may have taken effect; \
                   call again, with the same request_id if it has one";
    status::error(Code::Unavailable, "MANAGER_CHANGED", message)
}
