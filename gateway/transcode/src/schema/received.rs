//! The files that reflection has sent, and the schema that they make.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_rpc::catalog;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use super::file::{self, File};
use super::{FetchError, Schema};

pub(super) const MAX_SCHEMA_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 20_000;

/// Makes a schema of the files that a fetch has received.
#[derive(Default)]
pub struct Linker {
    known: Vec<Arc<Schema>>,
    is_at_work: AtomicBool,
}

impl Linker {
    /// One of the `known` schemas is not linked again.
    pub fn knowing(known: Vec<Arc<Schema>>) -> Self {
        Self { known, ..Self::default() }
    }

    /// If so, the fetch is not waiting for its server.
    pub fn is_at_work(&self) -> bool {
        self.is_at_work.load(Relaxed)
    }

    pub(super) async fn link(&self, received: &Received, services: &BTreeSet<String>) -> Result<Schema, FetchError> {
        let (files, services, known) =
            (received.files.values().cloned().collect(), services.clone(), self.known.clone());
        // A large schema takes long enough to decode that it would stall calls.
        let linking = tokio::task::spawn_blocking(move || {
            let (files, served) =
                (file::with_imports_first(files), services.iter().filter(|it| !catalog::is_reserved(it)));
            let same = known.iter().find(|it| *it.files == *files && it.services().eq(served.clone()));
            same.map_or_else(|| Schema::of_backend(files, services.clone()), |same| Schema::clone(same))
        });
        self.is_at_work.store(true, Relaxed);
        let linked = linking.await;
        self.is_at_work.store(false, Relaxed);
        linked.map_err(|error| FetchError::invalid(error.to_string()))
    }
}

#[derive(Default)]
pub(super) struct Received {
    pub(super) files: HashMap<String, File>,
    bytes: usize,
    pub(super) services: HashSet<String>,
    /// Imports that may not have been sent yet.
    pub(super) imports: Vec<String>,
    pub(super) asked: HashSet<String>,
    /// A file has come that differs from the one that it has under that name.
    pub(super) has_two_of_a_name: bool,
}

impl Received {
    pub(super) fn beginning_with(files: &[File]) -> Self {
        let by_name = files.iter().map(|file| (file.name().to_owned(), file.clone())).collect();
        Self { files: by_name, bytes: files.iter().map(|file| file.bytes.len()).sum(), ..Self::default() }
    }

    /// An answer without files, or a file that cannot be decoded, is passed over: the schema reports what it lacks.
    pub(super) fn add(&mut self, answer: Option<MessageResponse>) -> Result<(), FetchError> {
        let Some(MessageResponse::FileDescriptorResponse(answer)) = answer else { return Ok(()) };
        for file in answer.file_descriptor_proto.into_iter().filter_map(|bytes| File::decode(bytes.into()).ok()) {
            if let Some(first) = self.files.get(file.name()) {
                self.has_two_of_a_name |= first.bytes != file.bytes && !file.is_placeholder();
                continue;
            }
            self.bytes += file.bytes.len();
            if self.bytes > MAX_SCHEMA_BYTES || self.files.len() == MAX_FILES {
                return Err(FetchError::invalid(format!(
                    "the schema is over {MAX_SCHEMA_BYTES} bytes or {MAX_FILES} files"
                )));
            }
            self.services.extend(file.service_names());
            self.imports.extend_from_slice(file.imports());
            self.files.insert(file.name().to_owned(), file);
        }
        Ok(())
    }
}
