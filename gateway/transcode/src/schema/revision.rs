//! A method's revision: the types of its messages as one release defines them, and a number that names them.
//!
//! Protobuf's bytes have no field names, so a stored message keeps that number, to be read by the same types later.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use bytes::Bytes;
use prost_reflect::FileDescriptor;
use xxhash_rust::xxh3::Xxh3;

use super::compatibility::Verdicts;
use super::{Method, Schema, Types, link, saved};

pub(crate) const ANY: &str = "google.protobuf.Any";

/// What is worked out from all of a schema's types, which its methods share.
#[derive(Default)]
pub(super) struct Whole {
    revision: OnceLock<u64>,
    pub(super) verdicts: Verdicts,
}

impl Method {
    /// It changes with any of its types, and not with comments or other methods. 0 if it has no types.
    pub fn revision(&self) -> u64 {
        let Ok(types) = &self.types else { return 0 };
        *types.revision.get_or_init(|| match types.own_definitions() {
            Some(own) => hash(own),
            None => types.of_whole_schema(),
        })
    }

    /// Whether its messages can hold an `Any`, and so any type at all.
    pub fn holds_any(&self) -> bool {
        let revision = self.revision();
        self.types.as_ref().is_ok_and(|types| types.whole.revision.get() == Some(&revision))
    }

    /// A stand-in whose revision is that of its whole schema, since an error's details may be of any type.
    pub fn for_errors(&self) -> Self {
        let widen = |own: &Types| {
            let types = Types::new(own.method.clone(), own.whole.clone());
            types.revision.get_or_init(|| own.of_whole_schema());
            types
        };
        Self::bare(&self.path, self.types.as_ref().map(widen).map_err(String::clone))
    }

    /// The types of its revision, for [`Schema::from_packed_revision`].
    pub fn packed_revision(&self) -> Bytes {
        let definitions = |types: &Types| {
            types.own_definitions().filter(|_| !self.holds_any()).unwrap_or_else(|| types.all_definitions())
        };
        saved::pack(self.types.as_ref().map(definitions).unwrap_or_default())
    }
}

impl Schema {
    /// It has only the types of its methods, and none of their options.
    pub fn from_packed_revision(packed: &[u8]) -> std::io::Result<Self> {
        let files = saved::unpack(packed)?;
        let services: Vec<_> = files.iter().flat_map(|file| file.service_names()).collect();
        Ok(Self::of_backend(files, services))
    }
}

impl Types {
    pub(super) fn of_whole_schema(&self) -> u64 {
        *self.whole.revision.get_or_init(|| hash(self.all_definitions()))
    }

    /// The method, and what its messages can hold, each as a file. `None` if an `Any` lets them hold anything.
    fn own_definitions(&self) -> Option<Vec<Bytes>> {
        let (mut found, mut next) = (BTreeMap::new(), vec![self.input.parent_file(), self.output.parent_file()]);
        while !next.is_empty() {
            while let Some(file) = next.pop() {
                if file.name() == ANY {
                    return None;
                }
                if found.insert(file.name().to_owned(), file.clone()).is_none() {
                    next.extend(file.dependencies());
                }
            }
            let is_found = |file: &FileDescriptor| found.contains_key(file.name());
            let extensions = self.input.parent_pool().all_extensions();
            let extensions = extensions.filter(|it| is_found(&it.containing_message().parent_file()));
            next.extend(extensions.map(|it| it.parent_file()).filter(|file| !is_found(file)));
        }
        let service = link::bare(&self.method.parent_file(), Some(self.method.name()));
        Some(found.values().map(|it| link::bare(it, None)).chain([service]).collect())
    }

    fn all_definitions(&self) -> Vec<Bytes> {
        let mut files = Vec::from_iter(self.input.parent_pool().files());
        files.sort_by(|a, b| a.name().cmp(b.name()));
        files.iter().map(|file| link::bare(file, None)).collect()
    }
}

fn hash(definitions: Vec<Bytes>) -> u64 {
    let mut hasher = Xxh3::new();
    definitions.iter().for_each(|definition| hasher.update(definition));
    hasher.digest().max(1)
}
