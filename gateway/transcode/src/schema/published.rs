//! The schemas that are in force, as every thread sees them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use tidegate_rpc::{Reason, catalog};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tonic::Status;

use super::closed::{Concealed, HiddenTypes};
use super::merge::Merged;
use super::router::{Routed, Router};
use super::{Binding, Method, Schema};

/// How long an early call waits for the first discovery.
pub const DISCOVERY_WAIT: Duration = Duration::from_secs(2);

/// How long a call waits for a type that its back end is asked for.
pub const TYPE_WAIT: Duration = Duration::from_secs(3);
/// Between two names that callers of reflection have back ends asked for.
const LOOKUP_PAUSE: Duration = Duration::from_millis(100);
const MAX_TYPE_NAME: usize = 512;

/// A back end that can be asked for a type which none of its services imports.
pub trait TypeSource: Send + Sync {
    /// Whether a schema that has the message `name` is about to be published. `None` if the back end does not say.
    fn ask_for<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Option<bool>>;
}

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
pub struct Schemas {
    current: watch::Sender<Arc<SchemaSnapshot>>,
    /// Anyone may use reflection, so its callers have back ends asked for one name at a time. It holds the time
    /// of the last question.
    reflection_turn: Arc<Mutex<Option<Instant>>>,
}

impl Schemas {
    pub fn publish(&self, publication: Publication) {
        self.current.send_replace(Arc::new(SchemaSnapshot::new(publication)));
    }

    /// The schemas once they are `enough`, or discovery is over, or it has taken too long.
    pub async fn when(&self, enough: impl Fn(&SchemaSnapshot) -> bool) -> Arc<SchemaSnapshot> {
        let settled = |snapshot: &Arc<SchemaSnapshot>| !snapshot.publication.discovering || enough(snapshot);
        if !settled(&self.current.borrow()) {
            let _ = timeout(DISCOVERY_WAIT, self.current.subscribe().wait_for(settled)).await;
        }
        self.current.borrow().clone()
    }

    pub async fn discovered(&self) -> Arc<SchemaSnapshot> {
        self.when(|_| false).await
    }

    pub fn current(&self) -> Arc<SchemaSnapshot> {
        self.current.borrow().clone()
    }

    /// The method at `path` once its schema has the message `name`, which its back ends are asked for if need be.
    pub(crate) async fn learn_for(&self, path: &str, name: &str) -> Result<Option<Arc<Method>>, Status> {
        let service = catalog::service_of(path);
        let knows = |snapshot: &Arc<SchemaSnapshot>| snapshot.owner(service).is_some_and(|it| it.has_message(name));
        let learning = async {
            let snapshot = self.current();
            if !knows(&snapshot) {
                // Another back end with the service may define the type otherwise. Its owner comes first.
                let serving = snapshot.publication.schemas.iter().filter(|it| it.services.contains_key(service));
                let answers = join_all(Vec::from_iter(serving.map(|schema| schema.ask_for(name)))).await;
                if !answers.first().copied().unwrap_or(Some(false))? {
                    return Some(None);
                }
            }
            Some(self.current.subscribe().wait_for(knows).await.ok()?.method(path).cloned())
        };
        timeout(TYPE_WAIT, learning).await.ok().flatten().ok_or_else(|| {
            Reason::SchemaPending.error(format!("the back end has not said whether it knows {name}; try again"))
        })
    }

    /// The schemas once one has the message `name`, for a caller of reflection. A back end with a closed service is not
    /// asked, since its answer might show what that service hides.
    pub(super) async fn learn_anywhere(&self, name: &str) -> Option<Arc<SchemaSnapshot>> {
        let knows = |it: &Arc<SchemaSnapshot>| it.publication.schemas.iter().any(|schema| schema.has_message(name));
        let learning = async {
            let (mut turn, snapshot) = (self.reflection_turn.lock().await, self.current());
            if !knows(&snapshot) {
                if let Some(last) = *turn {
                    sleep_until(last + LOOKUP_PAUSE).await;
                }
                *turn = Some(Instant::now());
                let Publication { schemas, closed, .. } = &snapshot.publication;
                let is_open =
                    |it: &&Arc<Schema>| !it.services.is_empty() && !it.services().any(|it| closed.contains(it));
                let asks: Vec<_> = schemas.iter().filter(is_open).map(|schema| schema.ask_for(name)).collect();
                let mut answers = FuturesUnordered::from_iter(asks);
                while answers.next().await? != Some(true) {}
            }
            self.current.subscribe().wait_for(knows).await.ok().map(|snapshot| snapshot.clone())
        };
        timeout(TYPE_WAIT, learning).await.ok()?
    }
}

impl Schema {
    async fn ask_for(&self, name: &str) -> Option<bool> {
        let is_name =
            name.len() <= MAX_TYPE_NAME && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._".contains(&b));
        match &self.source {
            Some(source) if is_name && !name.is_empty() => source.ask_for(name).await,
            _ => Some(false),
        }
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
    /// For each schema of the publication.
    concealed: OnceLock<Vec<Concealed>>,
    hidden_rules: Vec<String>,
    /// The method of each, and its place among that one's rules.
    left_out: BTreeSet<(String, usize)>,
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
            if let Some((earlier, _)) = taken.filter(|(earlier, _)| earlier.path != method.path) {
                self.left_out.insert((method.path.clone(), place));
                let (path, earlier) = (&method.path, &earlier.path);
                self.hidden_rules.push(format!("an HTTP rule of {path} is left out, because {earlier} has the same"));
            }
        }
    }

    /// Why JSON or an HTTP rule is unavailable, for each place where it is.
    pub fn problems(&self) -> Vec<String> {
        let of_schemas = self.publication.schemas.iter().flat_map(|schema| schema.problems()).map(str::to_owned);
        BTreeSet::from_iter(of_schemas.chain(self.hidden_rules.clone())).into_iter().collect()
    }

    fn owner(&self, service: &str) -> Option<&Schema> {
        self.owners.get(service).map(|place| &*self.publication.schemas[*place])
    }

    /// The services that are shown to callers.
    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.owners.keys().map(String::as_str).filter(|service| !self.publication.closed.contains(*service))
    }

    /// Every method of those services, in the order in which HTTP rules are claimed.
    pub fn methods(&self) -> impl Iterator<Item = &Method> {
        let claimed = self.publication.schemas.iter().flat_map(|schema| schema.methods());
        let shown = claimed.filter(|method| !self.is_closed(&method.path));
        shown.filter(|method| self.method(&method.path).is_some_and(|kept| std::ptr::eq(&**kept, *method)))
    }

    pub fn method(&self, path: &str) -> Option<&Arc<Method>> {
        self.methods.get(path)
    }

    /// The method, and the place of its binding, for a REST request.
    pub fn route(&self, http_method: &http::Method, path: &str) -> Routed<(Arc<Method>, usize)> {
        self.router.find(http_method, path)
    }

    /// The HTTP rules of `method` that no other method has taken.
    pub(crate) fn bindings_of<'a>(&self, method: &'a Method) -> Vec<&'a Binding> {
        let kept = |(place, _): &(usize, _)| !self.left_out.contains(&(method.path.clone(), *place));
        method.bindings.iter().enumerate().filter(kept).map(|(_, binding)| binding).collect()
    }

    pub(crate) fn has_service(&self, service: &str) -> bool {
        self.owners.contains_key(service)
    }

    /// Whether the method at `path` is in a service that nobody may call.
    pub(crate) fn is_closed(&self, path: &str) -> bool {
        self.publication.closed.contains(catalog::service_of(path))
    }

    /// What a request for the method at `path` must not find.
    pub(crate) fn hidden_types(&self, path: &str) -> HiddenTypes {
        let place = self.owners.get(catalog::service_of(path));
        place.map(|place| self.concealed()[*place].types.clone()).unwrap_or_default()
    }

    fn concealed(&self) -> &[Concealed] {
        let Publication { schemas, closed, .. } = &self.publication;
        self.concealed.get_or_init(|| schemas.iter().map(|schema| Concealed::of(schema, closed)).collect())
    }

    pub(crate) fn silent_backends(&self) -> &[String] {
        &self.publication.silent
    }

    pub(super) fn merged(&self) -> &Merged {
        self.merged.get_or_init(|| Merged::new(&self.publication.schemas, &self.owners, self.concealed()))
    }
}
