//! The revisions by which stored messages were encoded. The resource manager keeps them, for every gateway to read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use gateway_transcode::schema::{Method, Schema};
use gateway_transport::workers::off_the_runtime;
use parking_lot::Mutex;
use tidegate_proto::internal::calls::v1::{LoadSchemaRequest, SaveSchemaRequest, SavedSchema};
use tidegate_rpc::Reason;
use tokio::time::Instant;
use tonic::Status;

use super::{Intake, MAX_SCHEMA_BYTES, as_outage};

/// A revision that is still in use is saved again after so long, since the resource manager forgets the oldest.
const SAVED_FOR: Duration = Duration::from_secs(3600);
const MAX_LOADED: usize = 64;

/// False if the resource manager is too old to keep revisions.
type Saving = Shared<BoxFuture<'static, Result<bool, Status>>>;

#[derive(Default)]
pub(super) struct Revisions {
    saved: Mutex<HashMap<u64, (Instant, Saving)>>,
    loaded: Mutex<HashMap<u64, Arc<Schema>>>,
}

impl Intake {
    /// The number to store beside a message of `method`, once its types are stored too. 0 if the manager is too old.
    pub(crate) async fn keep_revision(&self, method: &Arc<Method>) -> Result<u64, Status> {
        let revision = method.revision();
        let saving = {
            let mut saved = self.revisions.saved.lock();
            match saved.get(&revision).filter(|(since, _)| since.elapsed() < SAVED_FOR).map(|(_, it)| (it.peek(), it)) {
                _ if revision == 0 => return Ok(0),
                Some((Some(Ok(true)), _)) => return Ok(revision),
                Some((Some(Ok(false)) | None, saving)) => saving.clone(),
                Some((Some(Err(_)), _)) | None => {
                    saved.retain(|_, (since, _)| since.elapsed() < SAVED_FOR);
                    let saving = self.save(method.clone());
                    saved.insert(revision, (Instant::now(), saving.clone()));
                    saving
                }
            }
        };
        Ok(if saving.await? { revision } else { 0 })
    }

    /// It is saved by a task, which goes on when a call stops waiting.
    fn save(&self, method: Arc<Method>) -> Saving {
        let mut client = self.client();
        let task = tokio::spawn(async move {
            let source = SavedSchema::source_of_revision(method.revision());
            let files = off_the_runtime(move || method.packed_revision()).await;
            if files.len() > MAX_SCHEMA_BYTES {
                // Its messages are then read only while the back end has these very types.
                return Ok(true);
            }
            let schema = Some(SavedSchema { source, files, ..SavedSchema::default() });
            match client.save_schema(SaveSchemaRequest { schema }).await {
                Err(error) if Reason::of(&error) == Some(Reason::VersionMismatch) => Ok(false),
                saved => saved.map(|_| true).map_err(as_outage),
            }
        });
        task.map(|ended| ended.map_err(|error| Status::internal(error.to_string()))?).boxed().shared()
    }

    /// `None` if it has been forgotten.
    pub(crate) async fn load_revision(&self, revision: u64) -> Result<Option<Arc<Schema>>, Status> {
        if let Some(schema) = self.revisions.loaded.lock().get(&revision) {
            return Ok(Some(schema.clone()));
        }
        let request = LoadSchemaRequest { source: SavedSchema::source_of_revision(revision) };
        let Some(saved) = self.client().load_schema(request).await.map_err(as_outage)?.into_inner().schema else {
            return Ok(None);
        };
        let schema = off_the_runtime(move || Schema::from_packed_revision(&saved.files)).await.ok().map(Arc::new);
        let mut loaded = self.revisions.loaded.lock();
        if loaded.len() == MAX_LOADED {
            loaded.clear();
        }
        loaded.extend(schema.clone().map(|schema| (revision, schema)));
        Ok(schema)
    }
}
