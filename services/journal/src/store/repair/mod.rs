//! Makes the directory of a cluster's only node usable again, after saying what that costs.

mod log;
mod segments;

use std::collections::BTreeMap;
use std::io;

use tidegate_proto::internal::journal::v1::{Checkpoint, Identity, Membership};

use self::log::SalvagedLog;
use self::segments::SegmentRepair;
use super::{Segments, checkpoint, identity};
use crate::disk::{Damage, Volume};

/// A piece of damage, and what a repair does about it.
#[derive(Debug)]
pub struct Finding {
    /// Where it is.
    pub damage: Damage,
    /// What becomes of it, in words.
    pub remedy: String,
    /// Whether the repair gives up something that was acknowledged.
    pub drops_data: bool,
}

/// What a repair must know of the archive, to leave it the damage that it can deal with itself.
pub(crate) trait Partitions {
    /// For each partition, the offset up to which the saved index knows its records. Empty if there is no sound index.
    fn indexed(&self, segments: &Segments, cluster_id: u64) -> BTreeMap<u64, u64>;

    /// Whether the index can take in the records of a damaged block all the same.
    fn heads_are_sound(&self, segments: &Segments, partition: u64, offset: u64, end: u64) -> bool;
}

pub(crate) struct Plan {
    pub(crate) findings: Vec<Finding>,
    volume: Volume,
    /// Set if it has to be written.
    identity: Option<Identity>,
    checkpoint: Option<Checkpoint>,
    log: SalvagedLog,
    segments: Vec<SegmentRepair>,
}

impl Plan {
    pub(crate) fn of(volume: Volume, archive: &dyn Partitions) -> io::Result<Self> {
        let mut findings = Vec::new();
        let checkpoint = load_checkpoint(&volume, &mut findings)?;
        let log = SalvagedLog::read(&volume, checkpoint.as_ref(), &mut findings)?;
        let members = log.membership().or(checkpoint.as_ref().and_then(|checkpoint| checkpoint.membership.clone()));
        let node_id = only_node(&volume, members.as_ref())?;
        let (identity, cluster_id) = match sound(identity::load(&volume))? {
            Ok(Some(identity)) => (None, identity.cluster_id),
            lost => {
                let damage = lost.err().unwrap_or_else(|| volume.damage(identity::FILE, 0, "it is missing"));
                findings.push(Finding::harmless(damage, "it is written anew, with the node's id from the log"));
                let cluster_id = identity::random_id();
                (Some(Identity { node_id, cluster_id, ..identity::fresh() }), cluster_id)
            }
        };

        let (files, mut segments) = (Segments::new(volume.clone()), Vec::new());
        let indexed = archive.indexed(&files, cluster_id);
        for journal in checkpoint.iter().flat_map(|checkpoint| &checkpoint.journals) {
            for segment in &journal.segments {
                let indexed = indexed.get(&journal.id).copied().unwrap_or(0);
                segments.extend(SegmentRepair::of(&files, journal, segment, indexed, archive, &mut findings)?);
            }
        }
        Ok(Self { findings, volume, identity, checkpoint, log, segments })
    }

    /// After a crash at any step, a new plan finishes the work.
    pub(crate) async fn apply(mut self) -> io::Result<()> {
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint::write(&self.volume, checkpoint)?;
            for repair in self.segments {
                repair.apply(&self.volume, checkpoint)?;
                checkpoint::write(&self.volume, checkpoint)?;
            }
        } else {
            self.volume.remove(checkpoint::FILE)?;
        }
        self.log.apply(&self.volume).await?;
        self.identity.map_or(Ok(()), |identity| identity::save(&self.volume, &identity))
    }
}

impl Finding {
    fn harmless(damage: Damage, remedy: &str) -> Self {
        Self { damage, remedy: remedy.to_owned(), drops_data: false }
    }
}

/// `None` if there is no sound one, which will do only if the log has every entry.
fn load_checkpoint(volume: &Volume, findings: &mut Vec<Finding>) -> io::Result<Option<Checkpoint>> {
    let damage = match sound(volume.load::<Checkpoint>(checkpoint::FILE))? {
        Ok(Some(checkpoint)) => return Ok(Some(checkpoint)),
        Ok(None) => None,
        Err(damage) => Some(damage),
    };
    let copy = sound(volume.load::<Checkpoint>(checkpoint::COPY))?.ok().flatten();
    let damage = damage.or(copy.as_ref().map(|_| volume.damage(checkpoint::FILE, 0, "it is missing")));
    let remedy = if copy.is_some() { "it is replaced by its copy" } else { "it is made anew from the log" };
    findings.extend(damage.map(|damage| Finding::harmless(damage, remedy)));
    Ok(copy)
}

fn only_node(volume: &Volume, members: Option<&Membership>) -> io::Result<u64> {
    let root = volume.root().display();
    match Vec::from_iter(members.iter().flat_map(|members| members.addresses.keys()))[..] {
        [only] => Ok(*only),
        [] => Err(beyond_repair(volume)),
        _ => Err(io::Error::other(format!(
            "{root} is one node of several, so it needs no repair: start it, and it gets its data from the others"
        ))),
    }
}

fn beyond_repair(volume: &Volume) -> io::Error {
    io::Error::other(format!(
        "{} has no sound checkpoint, and its log does not go back to the start; restore a backup into an empty \
         directory with `tidegate journal restore`",
        volume.root().display()
    ))
}

/// Tells damage from any other error.
fn sound<T>(outcome: io::Result<T>) -> io::Result<Result<T, Damage>> {
    outcome.map(Ok).or_else(|error| Damage::of(&error).cloned().map(Err).ok_or(error))
}
