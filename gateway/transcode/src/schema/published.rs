//! The schemas that are in force, as every thread sees them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tidegate_rpc::catalog;
use tokio::sync::watch;

use super::merge::Merged;
use super::router::{Routed, Router};
use super::{Method, Schema};

/// How long an early call waits for the first discovery.
pub const DISCOVERY_WAIT: Duration = Duration::from_secs(2);

/// All that is known at one moment.
#[derive(Default)]
pub struct Publication {
    /// The first to claim a service, or an HTTP rule, gets it.
    pub schemas: Vec<Arc<Schema>>,
    /// The services that nobody may call. They are not shown, but their paths are known, so that a call gets its refusal.
    pub closed: BTreeSet<String>,
    /// Some back end is being asked for the first time.
    pub discovering: bool,
    /// The back ends that have never answered.
    pub silent: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Schemas(watch::Sender<Arc<SchemaSnapshot>>);

impl Schemas {
    pub fn publish(&self, publication: Publication) {
        self.0.send_replace(Arc::new(SchemaSnapshot::new(publication)));
    }

    /// The schemas once they are `enough`, or discovery is over, or it has taken too long.
    pub async fn when(&self, enough: impl Fn(&SchemaSnapshot) -> bool) -> Arc<SchemaSnapshot> {
        let settled = |snapshot: &Arc<SchemaSnapshot>| !snapshot.publication.discovering || enough(snapshot);
        if !settled(&self.0.borrow()) {
            let _ = tokio::time::timeout(DISCOVERY_WAIT, self.0.subscribe().wait_for(settled)).await;
        }
        self.0.borrow().clone()
    }

    pub async fn discovered(&self) -> Arc<SchemaSnapshot> {
        self.when(|_| false).await
    }
}

/// A publication with its indexes.
#[derive(Default)]
pub struct SchemaSnapshot {
    publication: Publication,
    /// The place in the publication of each service's schema.
    owners: BTreeMap<String, usize>,
    methods: HashMap<String, Arc<Method>>,
    /// Leads to a method and the place of one of its bindings.
    router: Router<(Arc<Method>, usize)>,
    merged: OnceLock<Merged>,
}

impl SchemaSnapshot {
    fn new(publication: Publication) -> Self {
        let mut snapshot = Self::default();
        for (place, schema) in publication.schemas.iter().enumerate() {
            for (service, methods) in &schema.services {
                if *snapshot.owners.entry(service.clone()).or_insert(place) == place {
                    methods.iter().for_each(|method| snapshot.add(method));
                }
            }
        }
        Self { publication, ..snapshot }
    }

    fn add(&mut self, method: &Arc<Method>) {
        self.methods.insert(method.path.clone(), method.clone());
        for (place, binding) in method.bindings.iter().enumerate() {
            let taken = self.router.insert(binding.http_method.clone(), &binding.template, (method.clone(), place));
            if let Some((earlier, _)) = taken {
                tracing::warn!(hidden = method.path, by = earlier.path, "two methods have the same HTTP rule");
            }
        }
    }

    /// The services that are shown to callers.
    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.owners.keys().map(String::as_str).filter(|service| !self.publication.closed.contains(*service))
    }

    /// Every method of those services, in the order in which HTTP rules are claimed.
    pub fn methods(&self) -> impl Iterator<Item = &Method> {
        let claimed = self.publication.schemas.iter().flat_map(|schema| schema.methods());
        let shown = claimed.filter(|method| !self.publication.closed.contains(catalog::service_of(&method.path)));
        shown.filter(|method| self.method(&method.path).is_some_and(|kept| std::ptr::eq(&**kept, *method)))
    }

    pub fn method(&self, path: &str) -> Option<&Arc<Method>> {
        self.methods.get(path)
    }

    /// The method, and the place of its binding, for a REST request.
    pub fn route(&self, http_method: &http::Method, path: &str) -> Routed<(Arc<Method>, usize)> {
        self.router.find(http_method, path)
    }

    pub(crate) fn silent_backends(&self) -> &[String] {
        &self.publication.silent
    }

    pub(super) fn merged(&self) -> &Merged {
        self.merged.get_or_init(|| Merged::new(&self.publication.schemas, &self.owners, &self.publication.closed))
    }
}
