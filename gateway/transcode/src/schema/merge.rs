//! Puts the files of every schema under one set of names, since reflection's clients cache files by name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;

use super::closed::Concealed;
use super::file::File;
use super::{Schema, builtin};

/// Files by name, and the names of the files that define each symbol.
#[derive(Default)]
pub(super) struct Merged {
    files: HashMap<String, File>,
    pub(super) symbols: HashMap<String, Arc<str>>,
    pub(super) extensions: HashMap<String, BTreeMap<i32, Arc<str>>>,
}

impl Merged {
    /// `owners` has the place in `schemas` of each service that is served. What is `concealed` of each is left out.
    pub(super) fn new(schemas: &[Arc<Schema>], owners: &BTreeMap<String, usize>, concealed: &[Concealed]) -> Self {
        let mut merged = Self::default();
        for (place, (schema, concealed)) in schemas.iter().zip(concealed).enumerate() {
            let mut names: HashMap<&str, String> = HashMap::new();
            for original in schema.files.iter().filter(|file| !concealed.files.contains(file.name())) {
                let file = original.without(&concealed.definitions);
                let imports = file.imports().iter().map(|import| names.get(import.as_str()).unwrap_or(import).clone());
                let name = merged.add(file.renamed(file.name().to_owned(), imports.collect()));
                // Another back end may carry an older copy of the file, so a service points at its owner's.
                for (service, raw) in file.services().filter(|(service, _)| owners.get(service) == Some(&place)) {
                    let methods = raw.method.iter().map(|method| format!("{service}.{}", method.name));
                    let name: Arc<str> = name.as_str().into();
                    merged.symbols.extend(methods.chain([service.clone()]).map(|symbol| (symbol, name.clone())));
                }
                names.insert(original.name(), name);
            }
        }
        // grpcurl asks for the types of an error's details, which no service imports.
        for file in builtin::ambient_files() {
            if !merged.files.contains_key(file.name()) {
                merged.add(file.clone());
            }
        }
        merged
    }

    /// Returns the name under which the file is served: its own, or `variant-2/NAME` and so on if that is taken.
    fn add(&mut self, file: File) -> String {
        let (mut name, mut variant) = (file.name().to_owned(), 1);
        while let Some(earlier) = self.files.get(&name) {
            if earlier.defines_the_same(&file) {
                return name;
            }
            if only_grows(&file) {
                if earlier.symbols().names.len() >= file.symbols().names.len() {
                    return name;
                }
                break;
            }
            variant += 1;
            name = format!("variant-{variant}/{}", file.name());
        }
        let (symbols, shared) = (file.symbols(), Arc::<str>::from(name.as_str()));
        for symbol in symbols.names {
            self.symbols.entry(symbol).or_insert_with(|| shared.clone());
        }
        for (extended, number) in symbols.extensions {
            self.extensions.entry(extended).or_default().entry(number).or_insert_with(|| shared.clone());
        }
        self.files.insert(name.clone(), file.renamed(name.clone(), file.imports().to_vec()));
        name
    }

    /// The file `name`, followed by those of its imports, however indirect, that are not in `sent`.
    pub(super) fn with_imports(&self, name: &str, sent: &mut HashSet<String>) -> Option<Vec<Bytes>> {
        let mut files = vec![self.files.get(name)?];
        sent.insert(name.to_owned());
        let mut next = 0;
        while let Some(&file) = files.get(next) {
            let unsent = file.imports().iter().filter(|import| sent.insert((*import).clone()));
            files.extend(unsent.filter_map(|import| self.files.get(import)));
            next += 1;
        }
        Some(files.into_iter().map(|file| file.bytes.clone()).collect())
    }
}

/// Clients know these files by name, and a later edition of one can stand in for an earlier.
fn only_grows(file: &File) -> bool {
    file.name().starts_with("google/protobuf/")
        || matches!(file.name(), "google/api/annotations.proto" | "google/api/http.proto")
}
