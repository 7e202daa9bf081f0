//! Finds what a request is addressed to.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tonic::{Code, Status};
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use super::drain::{GRACE, RESUMABLE_GRACE};
use crate::auth::Access;
use crate::deadline::{Deadline, INHERITED};
use crate::handshake::{Responder, role_name};
use crate::page::is_grpc;
use crate::stage::Next;
use crate::{Class, Reason, Request, Response, catalog};

#[derive(Clone)]
pub(super) struct Route {
    pub(super) access: Access,
    pub(super) handler: BoxCloneSyncService<Request, Response, Status>,
}

pub(super) struct Routes {
    pub(super) responder: Responder,
    pub(super) services: HashMap<&'static str, Route>,
    pub(super) pages: Vec<(&'static str, Route)>,
    pub(super) classes: HashMap<&'static str, Class>,
    pub(super) accesses: HashMap<&'static str, Access>,
    pub(super) led: HashSet<&'static str>,
    pub(super) undrained: HashSet<&'static str>,
}

/// What the layers below need to know about a request. It travels in the request's extensions.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) route: Route,
    /// `None` for a page.
    pub(super) service: Option<&'static str>,
    pub(super) class: Class,
    pub(super) leader_only: bool,
    /// How long it may go on once the role is stopping. `None` leaves its end to whoever serves the stack.
    pub(super) grace: Option<Duration>,
    pub(super) client_streaming: bool,
}

impl Target {
    pub(super) fn of(request: &Request) -> &Self {
        request.extensions().get().expect("the routes come before every layer that reads the target")
    }
}

impl Routes {
    fn method(&self, path: &str) -> Result<Target, Status> {
        let name = catalog::service_of(path);
        let (service, route) =
            self.services.get_key_value(name).ok_or_else(|| self.responder.not_served(Code::Unimplemented, name))?;
        let method = catalog::method(path);
        let streams = method.is_some_and(|method| method.client_streaming || method.server_streaming);
        let class = self.classes.get(path).or_else(|| self.classes.get(name)).copied();
        let resumable = streams || route.access == Access::Open || method.is_some_and(|method| method.idempotent);
        Ok(Target {
            route: Route { access: self.accesses.get(path).copied().unwrap_or(route.access), ..route.clone() },
            service: Some(service),
            class: class.unwrap_or(if streams { Class::Bulk } else { Class::Ordinary }),
            leader_only: self.led.contains(path) || self.led.contains(name),
            grace: (!self.undrained.contains(name)).then_some(if resumable { RESUMABLE_GRACE } else { GRACE }),
            client_streaming: method.is_some_and(|method| method.client_streaming),
        })
    }

    fn page(&self, path: &str) -> Result<Target, Status> {
        let (_, route) = self.pages.iter().find(|(prefix, _)| path.starts_with(prefix)).ok_or_else(|| {
            let role = role_name(self.responder.role);
            let message = format!("this {role} has no such page; call it by gRPC, or through a gateway for JSON");
            Reason::PageUnknown.error(message)
        })?;
        Ok(Target {
            route: route.clone(),
            service: None,
            class: Class::Bulk,
            leader_only: false,
            grace: Some(RESUMABLE_GRACE),
            client_streaming: false,
        })
    }

    pub(super) async fn find(self: Arc<Self>, mut request: Request, mut next: impl Next) -> Result<Response, Status> {
        let path = request.uri().path();
        let target = if is_grpc(request.headers()) { self.method(path) } else { self.page(path) }?;
        request.extensions_mut().insert(target);
        next.call(request).await
    }
}

/// Runs the handler, below every layer. The calls that it makes inherit its deadline.
pub(super) async fn dispatch(mut request: Request) -> Result<Response, Status> {
    let target = request.extensions_mut().remove::<Target>().expect("the routes come before the handler");
    let deadline = request.extensions().get::<Deadline>().copied();
    let answer = target.route.handler.oneshot(request);
    match deadline {
        Some(deadline) => INHERITED.scope(deadline, answer).await,
        None => answer.await,
    }
}
