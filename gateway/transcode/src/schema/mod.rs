//! What the gateway knows about APIs: where it learns them, and what it tells others.
//!
//! Routing and reflection work on descriptors as they were received, so a definition that cannot be understood costs
//! only JSON, and only for the methods that need it.

mod builtin;
mod closed;
pub(crate) mod compatibility;
mod fetch;
mod file;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod layout;
pub(crate) mod link;
mod load;
mod merge;
mod method;
mod published;
mod received;
pub mod reflection;
pub(crate) mod revision;
mod router;
mod saved;
mod scalar;
mod secrets;
pub(crate) mod template;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, LazyLock};

use prost_reflect::DescriptorPool;
use tidegate_rpc::catalog;

pub use self::builtin::standard_types;
pub(crate) use self::closed::HiddenTypes;
pub use self::compatibility::Compatibility;
pub use self::fetch::{FetchError, ReflectionOrder, is_busy, is_denial};
use self::file::File;
use self::link::{Linked, Uses};
pub(crate) use self::method::{Binding, BodyRule, field_named, field_path};
pub use self::method::{Method, Types};
pub(crate) use self::published::SchemaSnapshot;
pub use self::published::{DISCOVERY_WAIT, Publication, Schemas, TYPE_WAIT, TypeSource};
pub use self::received::Linker;
pub use self::router::Routed;
pub use self::scalar::ScalarPath;
pub use self::secrets::Secrets;

/// The API of one back end, or Tidegate's own.
#[derive(Clone)]
pub struct Schema {
    /// Each file comes after its imports.
    files: Arc<[File]>,
    services: BTreeMap<String, Vec<Arc<Method>>>,
    types: DescriptorPool,
    /// The names that types which are used and not defined may have.
    missing: Arc<BTreeSet<String>>,
    uses: Arc<Uses>,
    secrets: Secrets,
    /// Each with the service that it is in.
    problems: Vec<(String, String)>,
    source: Option<Arc<dyn TypeSource>>,
}

impl Schema {
    /// Tidegate's public services, with health and reflection.
    pub fn own() -> Self {
        static OWN: LazyLock<Schema> = LazyLock::new(|| {
            let files = builtin::own_files();
            let services = files.iter().flat_map(File::service_names).collect();
            Schema::new(files, services)
        });
        OWN.clone()
    }

    /// A back end's schema, less the services that the gateway answers itself.
    fn of_backend(files: Vec<File>, services: impl IntoIterator<Item = String>) -> Self {
        Self::new(files, services.into_iter().filter(|service| !catalog::is_reserved(service)).collect())
    }

    fn new(files: Vec<File>, names: BTreeSet<String>) -> Self {
        let files = file::with_imports_first(files);
        let mut linked = Linked::new(&files);
        let (mut services, mut problems) = (BTreeMap::new(), Vec::new());
        for (name, service) in files.iter().flat_map(File::services).filter(|(name, _)| names.contains(name)) {
            services.entry(name).or_insert_with_key(|name| {
                let (methods, found) = method::read_all(name, service, &linked);
                problems.extend(found.into_iter().map(|problem| (name.clone(), problem)));
                methods
            });
        }
        for name in names {
            services.entry(name).or_insert_with_key(|name| {
                problems.push((name.clone(), format!("{name} is listed but not described, so it has no JSON")));
                Vec::new()
            });
        }
        // Clients of the gateway's reflection do go by imports.
        let completed = files.into_iter().map(|file| match linked.unlisted_imports.remove(file.name()) {
            Some(more) => file.renamed(file.name().to_owned(), file.imports().iter().cloned().chain(more).collect()),
            None => file,
        });
        let files = file::with_imports_first(completed.collect()).into();
        let Linked { types, missing, uses, secrets, .. } = linked;
        Self { files, services, types, missing: missing.into(), uses: uses.into(), secrets, problems, source: None }
    }

    /// The same schema with only the services that `keep` accepts.
    pub fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        let mut schema = self.clone();
        schema.services.retain(|name, _| keep(name));
        schema.problems.retain(|(service, _)| schema.services.contains_key(service));
        schema
    }

    /// The same schema, with a way to ask for more types.
    pub fn with_source(self, source: Option<Arc<dyn TypeSource>>) -> Self {
        Self { source, ..self }
    }

    pub fn has_message(&self, name: &str) -> bool {
        self.types.get_message_by_name(name).is_some()
    }

    /// Whether it has each file of `other`, byte for byte.
    pub fn includes(&self, other: &Self) -> bool {
        let own = HashSet::<_>::from_iter(self.files.iter().map(|file| &file.bytes));
        other.files.iter().all(|file| own.contains(&file.bytes))
    }

    /// Whether it is `other`, perhaps with more files that no service imports.
    pub fn extends(&self, other: &Self) -> bool {
        self.services().eq(other.services()) && self.includes(other)
    }

    pub fn secrets(&self) -> Secrets {
        self.secrets.clone()
    }

    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.services.keys().map(String::as_str)
    }

    pub fn methods(&self) -> impl Iterator<Item = &Method> {
        self.services.values().flatten().map(Arc::as_ref)
    }

    /// The bare names of the methods of `service`.
    pub fn method_names<'a>(&'a self, service: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.services.get(service).into_iter().flatten().filter_map(|method| method.path.rsplit('/').next())
    }

    /// The method at a path such as `/package.Service/Method`.
    pub fn method(&self, path: &str) -> Option<&Arc<Method>> {
        self.services.get(catalog::service_of(path))?.iter().find(|method| method.path == path)
    }

    /// Why JSON or an HTTP rule is unavailable, for each place where it is.
    pub fn problems(&self) -> Vec<&str> {
        self.problems.iter().map(|(_, problem)| problem.as_str()).collect()
    }
}

impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        self.services().eq(other.services()) && (Arc::ptr_eq(&self.files, &other.files) || self.files == other.files)
    }
}

impl std::fmt::Debug for Schema {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.services()).finish()
    }
}

/// Whether `service` is one of those that the gateway answers for anyone. Their requests are all small.
pub fn needs_no_token(service: &str) -> bool {
    let prefixes = ["tidegate.handshake.", "tidegate.calls.", "grpc.health.", "grpc.reflection."];
    prefixes.iter().any(|prefix| service.starts_with(prefix))
}
