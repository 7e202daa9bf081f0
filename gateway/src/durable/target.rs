//! Which back end gets a stored call, under routes and back ends that may have changed since it was accepted.

use std::sync::Arc;

use gateway_proxy::routing::{Rule, Selection, Snapshot, has_same_conditions};
use gateway_proxy::upstream::{Backend, SchemaSource};
use tidegate_proto::internal::calls::v1::CallContext;
use tidegate_rpc::version::VersionRange;
use tonic::Code;

pub(super) enum Target<'a> {
    /// The back end that it was accepted for.
    Own {
        backend: &'a Arc<Backend>,
        /// Its route still leads there, so the route's `set_metadata` is meant for this back end.
        route_leads_here: bool,
    },
    Moved(&'a Arc<Backend>),
    /// The named back ends have yet to say what they serve.
    Undiscovered(String),
    /// It has nowhere to go until the operator acts, for this reason.
    Stranded(String),
}

/// What is known of whether a back end serves a service.
#[derive(Clone, Copy, PartialEq)]
enum Serves {
    Yes,
    No,
    /// It has no reflection, and no `services`.
    CannotSay,
    NeverAnswered,
}

/// Where a call to `service` goes that was accepted for the back end `name`, and whose route is now that of `rule`.
pub(super) fn find<'a>(
    snapshot: &'a Snapshot,
    rule: &'a Rule,
    name: &str,
    service: &str,
    context: &CallContext,
) -> Target<'a> {
    let (route, version) = (&rule.route, VersionRange::new(context.version, context.version).ok());
    let present = match &rule.choices {
        Ok(choices) => Selection::among(choices.iter(), version, service).map(|chosen| &chosen.choice.backend),
        Err(unclaimed) => Err(unclaimed.refusal(snapshot, service, Code::Unimplemented)),
    };
    let speaks = |backend: &&Arc<Backend>| backend.config().spoken_versions().choose(version).is_some();
    let own = snapshot.backend(name).filter(speaks);
    let is_same_server = own.is_some_and(|own| has_flag_address(own, context));
    if !is_same_server && !context.flag_addresses.is_empty() {
        let may_serve = |backend: &Backend| serves(snapshot, backend.name(), service) != Serves::No;
        let all = snapshot.backends().map(|(backend, _)| backend).filter(speaks);
        let (flags, in_file): (Vec<_>, Vec<_>) =
            all.filter(|it| has_flag_address(it, context) && may_serve(it)).partition(|it| it.config().is_flag);
        match (&flags[..], &in_file[..]) {
            ([renamed, ..], _) => return Target::Moved(renamed),
            // One with a credential may be a privileged way to the same server.
            ([], [renamed]) if renamed.config().credential.is_none() => return Target::Moved(renamed),
            ([], [other, ..]) if own.is_some() => {
                return Target::Stranded(format!(
                    "{service} went to the --backend flag {name}, which now has other addresses, while back end {} has \
                     the old ones; give those as a --backend flag again",
                    other.name()
                ));
            }
            ([], _) => {}
        }
    }
    if let Some(backend) = own {
        // A share of 0 drains a back end, and its backlog is a part of that.
        let is_named = route.backend.as_deref() == Some(name) || route.split.contains_key(name);
        let is_owner = !route.names_backends() && present.as_ref().is_ok_and(|owner| owner.name() == name);
        let stays = match serves(snapshot, name, service) {
            Serves::Yes => true,
            Serves::No => false,
            _ if is_same_server => true,
            // One that once described the method, and now cannot, is another server under the same name.
            Serves::CannotSay => context.named_by_route || (!context.described && present.is_ok()),
            Serves::NeverAnswered => context.named_by_route,
        };
        if is_named || is_owner || stays {
            return Target::Own { backend, route_leads_here: is_named || is_owner };
        }
        if snapshot.discovered(name).is_some_and(|known| known.awaits_saved()) {
            return Target::Undiscovered(format!("back end {name} has not yet said what it serves"));
        }
    }

    let fate = if snapshot.backend(name).is_some() { "does not serve it at its version" } else { "is gone" };
    if context.named_by_route && !(route.names_backends() && has_same_conditions(route, context)) {
        return Target::Stranded(format!(
            "a route sent {service} to back end {name}, which {fate}, and no route with the same `authority` and \
             `metadata` names another; bring that back end or such a route back"
        ));
    }
    let young: Vec<_> =
        snapshot.silent().filter(|(_, known)| !known.overdue).map(|(backend, _)| backend.name()).collect();
    match present {
        _ if !young.is_empty() && !route.names_backends() => {
            Target::Undiscovered(format!("back end {} has not yet said what it serves", young.join(", ")))
        }
        // A default back end must not get the backlog of one that is merely down.
        Ok(_) if rule.by_default && snapshot.has_silent() => {
            let silent: Vec<_> = snapshot.silent().map(|(backend, _)| backend.name()).collect();
            Target::Undiscovered(format!("back end {} may serve {service}, but has never answered", silent.join(", ")))
        }
        Ok(backend) => Target::Moved(backend),
        Err(refusal) if refusal.code() == Code::Unavailable => Target::Undiscovered(refusal.message().to_owned()),
        Err(refusal) => {
            Target::Stranded(format!("{service} went to back end {name}, which {fate}, and {}", refusal.message()))
        }
    }
}

/// The same for a call with no [`CallContext`]. Nothing says whether a route chose its back end, so it never moves.
pub(super) fn find_by_name<'a>(snapshot: &'a Snapshot, name: &str, service: &str) -> Target<'a> {
    let plan = snapshot.plan_for_service(service);
    let is_routed_here = plan.backends().any(|backend| backend.name() == name);
    let fate = match (snapshot.backend(name), serves(snapshot, name, service)) {
        (None, _) => "is gone",
        (Some(_), Serves::No) if !is_routed_here => "does not serve it",
        (Some(_), Serves::NeverAnswered) if !is_routed_here => {
            return Target::Undiscovered(format!("back end {name} has never answered"));
        }
        (Some(backend), _) => return Target::Own { backend, route_leads_here: false },
    };
    Target::Stranded(format!("{service} went to back end {name}, which {fate}; give its server that name again"))
}

/// Whether `backend` has a replica of the `--backend` flag that a call was accepted for, whatever its name is now.
fn has_flag_address(backend: &Backend, context: &CallContext) -> bool {
    let stored = &context.flag_addresses;
    !stored.is_empty() && backend.config().address_hashes().any(|hash| stored.contains(&hash))
}

fn serves(snapshot: &Snapshot, name: &str, service: &str) -> Serves {
    let Some((backend, discovered)) = snapshot.backend(name).zip(snapshot.discovered(name)) else { return Serves::No };
    let has_service = match (&backend.config().services, &discovered.schema) {
        (Some(listed), _) => listed.iter().any(|glob| glob.matches(service)),
        (None, Some(schema)) => schema.services().any(|described| described == service),
        (None, None) if discovered.source == SchemaSource::Unknown => return Serves::NeverAnswered,
        (None, None) => return Serves::CannotSay,
    };
    if has_service { Serves::Yes } else { Serves::No }
}
