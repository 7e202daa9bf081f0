//! A node's id, which is made with its data directory, and the cluster that it belongs to.

use std::io;

use parking_lot::{Mutex, RwLock};
use prost::Message;
use tidegate_proto::internal::journal::v1::Identity;

use super::FORMAT_VERSION;
use crate::disk::Volume;

pub(super) const FILE: &str = "identity";

pub(crate) struct IdentityFile {
    volume: Volume,
    saved: RwLock<Identity>,
    saving: Mutex<()>,
}

/// Never 0, which stands for none.
pub(crate) fn random_id() -> u64 {
    u64::from_str_radix(&tidegate_rpc::random_id()[..16], 16).unwrap_or_default().max(1)
}

pub(super) fn fresh() -> Identity {
    Identity { format_version: FORMAT_VERSION, node_id: random_id(), ..Identity::default() }
}

pub(super) fn load(volume: &Volume) -> io::Result<Option<Identity>> {
    let identity: Option<Identity> = volume.load(FILE)?;
    identity.iter().try_for_each(|identity| super::check_version(identity.format_version, volume.root()))?;
    Ok(identity)
}

pub(super) fn save(volume: &Volume, identity: &Identity) -> io::Result<()> {
    volume.save(FILE, &identity.encode_to_vec())
}

impl IdentityFile {
    pub(super) fn new(volume: Volume, identity: Identity) -> Self {
        Self { volume, saved: RwLock::new(identity), saving: Mutex::default() }
    }

    pub(crate) fn get(&self) -> Identity {
        self.saved.read().clone()
    }

    pub(crate) fn node_id(&self) -> u64 {
        self.saved.read().node_id
    }

    pub(crate) fn cluster_id(&self) -> u64 {
        self.saved.read().cluster_id
    }

    /// The change shows only once it is durable.
    pub(super) fn update(&self, change: impl FnOnce(&mut Identity)) -> io::Result<()> {
        let _saving = self.saving.lock();
        let mut identity = self.get();
        change(&mut identity);
        if identity != self.get() {
            save(&self.volume, &identity)?;
            *self.saved.write() = identity;
        }
        Ok(())
    }
}
