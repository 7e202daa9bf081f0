//! Decides where a call goes, and whether it may. That needs only the call's headers.

mod claims;
mod decide;
mod durable_problems;
mod guard_problems;
mod matched;
mod name_problems;
mod options;
mod path;
mod plan;
mod web;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use gateway_transcode::schema::{Publication, Schema};
use gateway_transport::workers::PerWorker;
use parking_lot::Mutex;

pub use self::claims::Unclaimed;
use self::claims::{Claimant, ServiceOwners};
pub use self::decide::{
    CallHead, Decision, Forward, Routed, Witness, authorize_stored, decide, decide_in_job, decide_web,
};
pub use self::durable_problems::{durable_problems, unfit_for_notices};
pub use self::guard_problems::guard_problems;
pub use self::matched::{has_same_conditions, key_space_changes, plan_of_stored, rule_of_stored, stored_uri};
pub use self::name_problems::name_problems;
pub use self::options::{Delay, DurableOptions, MAX_KEY_BYTES, order_key};
pub use self::path::split_path;
pub(crate) use self::plan::Plan;
pub use self::plan::{Choice, Rule, Selection};
pub use self::web::WebRoute;
use crate::settings::{Route, Settings};
use crate::upstream::{Backend, DiscoveredSchema};

/// The most plans that each worker remembers. Callers choose the paths, so the number and their length are bounded.
const MAX_PLANS: usize = 16_384;
const MAX_REMEMBERED_PATH: usize = 256;

/// The routes and back ends at one moment. A reload or a new schema makes a new one.
pub struct Snapshot {
    pub settings: Arc<Settings>,
    /// Some back end is being asked for the first time, and the gateway has just started.
    pub starting: bool,
    backends: BTreeMap<String, Arc<Backend>>,
    claims: ServiceOwners,
    /// The places of the routes that name one service, by its name in lower case.
    routes_by_service: HashMap<String, Vec<usize>>,
    /// The places of the others.
    wildcard_routes: Vec<usize>,
    /// Those of the routes with `path`, in order.
    web_rules: Vec<Arc<Rule>>,
    plans: PerWorker<Mutex<HashMap<Box<str>, Arc<Plan>>>>,
}

impl Snapshot {
    /// `backends` has those of `settings`.
    pub fn new(settings: Arc<Settings>, backends: Vec<Arc<Backend>>, young: bool, workers: usize) -> Self {
        let claimants: Vec<_> = backends
            .iter()
            .map(|backend| Claimant {
                name: backend.name().to_owned(),
                config: backend.config(),
                discovered: backend.discovered(),
            })
            .collect();
        let (mut routes_by_service, mut wildcard_routes) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (place, route) in settings.spec.routes.iter().enumerate().filter(|(_, route)| !route.is_web()) {
            match route.service.as_ref().and_then(|service| service.literal()) {
                Some(service) => routes_by_service.entry(service.to_ascii_lowercase()).or_default().push(place),
                None => wildcard_routes.push(place),
            }
        }
        let mut snapshot = Self {
            settings,
            starting: young && claimants.iter().any(|claimant| !claimant.discovered.tried),
            backends: backends.into_iter().map(|backend| (backend.name().to_owned(), backend)).collect(),
            claims: ServiceOwners::new(claimants),
            routes_by_service,
            wildcard_routes,
            web_rules: Vec::new(),
            plans: PerWorker::new(workers),
        };
        let web_routes = snapshot.settings.routes.iter().filter(|route| route.config.is_web());
        snapshot.web_rules = web_routes.map(|route| Arc::new(Rule::new(&snapshot, route, "", None))).collect();
        snapshot
    }

    pub fn backend(&self, name: &str) -> Option<&Arc<Backend>> {
        self.backends.get(name)
    }

    /// What was known of the back end `name` when this snapshot was made.
    pub fn discovered(&self, name: &str) -> Option<&DiscoveredSchema> {
        self.claims.named(name).map(|claimant| &claimant.discovered)
    }

    /// Each back end with what was known of it when this snapshot was made.
    pub fn backends(&self) -> impl Iterator<Item = (&Arc<Backend>, &DiscoveredSchema)> {
        self.claims.all().iter().map(|claimant| (&self.backends[&claimant.name], &claimant.discovered))
    }

    /// The back ends that may yet claim any service, because they have no `services` list and have never answered.
    pub fn silent(&self) -> impl Iterator<Item = (&Arc<Backend>, &DiscoveredSchema)> {
        self.claims.silent().map(|claimant| (&self.backends[&claimant.name], &claimant.discovered))
    }

    pub fn has_silent(&self) -> bool {
        self.claims.has_silent()
    }

    /// Whether a back end lists or describes `service`, or a route names it. Otherwise it may not exist at all.
    pub fn knows(&self, service: &str) -> bool {
        self.routes_for(service)
            .any(|route| route.config.service.as_ref().and_then(|glob| glob.literal()) == Some(service))
            || self.claims.is_claimed(service)
    }

    /// Whether the back end `name` gets the paths that nobody claims.
    pub fn is_fallback(&self, name: &str) -> bool {
        self.claims.fallback().is_ok_and(|fallback| fallback.iter().any(|claimant| claimant.name == name))
    }

    /// Whether a route that verifies its callers may lead to the back end `name`.
    pub(crate) fn has_verified_callers(&self, name: &str) -> bool {
        let owns = |service: &str| self.claims.owners(service).is_ok_and(|all| all.iter().any(|it| it.name == name));
        self.settings.spec.routes.iter().filter(|route| !route.auth.is_empty()).any(|route| {
            if route.names_backends() {
                return route.backend.as_deref() == Some(name) || route.split.contains_key(name);
            }
            let Some(glob) = &route.service else { return true };
            match (glob.literal(), self.discovered(name).and_then(|discovered| discovered.schema.as_ref())) {
                (Some(service), _) => owns(service),
                (None, Some(schema)) => schema.services().any(|service| route.fits(glob, service)),
                (None, None) => true,
            }
        })
    }

    /// What is done with calls to `path`, which [`split_path`] has accepted. It costs the same for any number of routes.
    pub fn plan(&self, path: &str, service: &str, method: &str) -> Arc<Plan> {
        let mut plans = self.plans.here().lock();
        if let Some(plan) = plans.get(path) {
            return plan.clone();
        }
        let plan = Arc::new(Plan::new(self, service, Some((method, path))));
        if path.len() <= MAX_REMEMBERED_PATH {
            if plans.len() >= MAX_PLANS {
                plans.clear();
            }
            plans.insert(path.into(), plan.clone());
        }
        plan
    }

    /// What is done with calls to the methods of `service`, by the routes that match any of them.
    pub fn plan_for_service(&self, service: &str) -> Plan {
        Plan::new(self, service, None)
    }

    /// The routes whose `service` matches, in order.
    fn routes_for(&self, service: &str) -> impl Iterator<Item = &Route> {
        let routes = &self.settings.spec.routes;
        let matching =
            |place: &&usize| routes[**place].service.as_ref().is_none_or(|glob| routes[**place].fits(glob, service));
        let named = self.routes_by_service.get(&service.to_ascii_lowercase()).into_iter().flatten();
        let mut places: Vec<_> = self.wildcard_routes.iter().chain(named).filter(matching).collect();
        places.sort_unstable();
        places.into_iter().map(|place| &self.settings.routes[*place])
    }

    /// What an operator should put right, in words.
    pub fn problems(&self) -> Vec<String> {
        // A route that says where a service's calls go settles any contest for it.
        let mut problems = self
            .claims
            .problems(|service| self.routes_for(service).any(|route| plan::directs_every_call(&route.config)));
        let schema_of = |name: &str| self.claims.named(name)?.discovered.schema.as_deref();
        problems.extend(name_problems(&self.settings.spec, schema_of));
        problems.extend(guard_problems(&self.settings.spec, schema_of));
        problems.extend(durable_problems(&self.settings.spec, schema_of));
        problems
    }

    /// The services of which no caller may call any method, in any back end's schema.
    fn closed_services(&self) -> BTreeSet<String> {
        if !self.settings.spec.is_guarded() {
            return BTreeSet::new();
        }
        let (mut closed, mut callable) = (BTreeSet::new(), BTreeSet::new());
        for schema in self.claims.all().iter().filter_map(|claimant| claimant.discovered.schema.as_ref()) {
            for service in schema.services() {
                let mut methods = schema.method_names(service).peekable();
                let is_closed = match methods.peek() {
                    Some(_) => methods.all(|method| {
                        let plan = Plan::new(self, service, Some((method, &format!("/{service}/{method}"))));
                        plan.routes().all(|route| route.is_closed(method))
                    }),
                    // The service is listed, but its methods are not known.
                    None => {
                        let plan = self.plan_for_service(service);
                        plan.routes().all(|route| route.allow.as_ref().is_some_and(Vec::is_empty))
                    }
                };
                if is_closed {
                    closed.insert(service)
                } else {
                    callable.insert(service)
                };
            }
        }
        closed.difference(&callable).map(|service| (*service).to_owned()).collect()
    }

    /// The schemas of the services that can be called, for reflection and the other protocols.
    pub fn publication(&self, own: Arc<Schema>) -> Publication {
        let mut claimants: Vec<_> = self.claims.all().iter().collect();
        // The newest version describes a service.
        claimants.sort_by_key(|claimant| {
            std::cmp::Reverse((claimant.config.spoken_versions().max(), claimant.config.default))
        });
        let routed = claimants.into_iter().filter_map(|claimant| {
            let reachable =
                |service: &str| self.plan_for_service(service).backends().any(|b| b.name() == claimant.name);
            let schema = claimant.discovered.schema.as_ref()?.only(reachable);
            Some(Arc::new(schema.with_source(self.backends[&claimant.name].type_source())))
        });
        let unanswered = || self.claims.all().iter().filter(|claimant| claimant.has_never_answered());
        Publication {
            schemas: std::iter::once(own).chain(routed).collect(),
            closed: self.closed_services(),
            discovering: unanswered().any(|claimant| !claimant.discovered.overdue),
            silent: unanswered().map(|claimant| claimant.name.clone()).collect(),
        }
    }
}
