//! Gives prost-reflect as many definitions as it takes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use prost::Message;
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

use super::descriptors::FileProto;
use crate::schema::file::RawSet;

/// Each copies the pool. After so many, definitions that fail together are no longer told apart.
const MAX_FAILED_ATTEMPTS: usize = 128;

/// A definition that has been lowered.
pub(super) struct Unit {
    pub(super) proto: FileProto,
    /// The places of the units that it refers to.
    pub(super) needs: Vec<usize>,
    /// Why it is not in the pool.
    pub(super) fault: Option<String>,
}

#[derive(Default)]
pub(super) struct Pool {
    pub(super) types: DescriptorPool,
    pub(super) units: Vec<Unit>,
    failed_attempts: usize,
}

impl Pool {
    /// Each unit goes into `types` or gets a fault.
    pub(super) fn extend(&mut self, units: Vec<Unit>) {
        let first = self.units.len();
        self.units.extend(units);
        let mut graph = DiGraph::<(), ()>::new();
        self.units.iter().for_each(|_| _ = graph.add_node(()));
        for (place, unit) in self.units.iter().enumerate() {
            graph.extend_with_edges(unit.needs.iter().map(|need| (NodeIndex::new(place), NodeIndex::new(*need))));
        }
        // Messages that contain each other stand or fall together. Each such circle follows what it needs.
        let circles = kosaraju_scc(&graph).into_iter().map(|it| it.into_iter().map(NodeIndex::index).collect());
        self.add(&circles.filter(|circle: &Vec<_>| circle[0] >= first).collect::<Vec<_>>());
    }

    /// Adds the circles together or, failing that, by halves, so that a few bad ones cost few attempts.
    fn add(&mut self, circles: &[Vec<usize>]) {
        let mut sound = Vec::new();
        for circle in circles {
            let involved = circle.iter().chain(circle.iter().flat_map(|place| &self.units[*place].needs));
            match involved.into_iter().find_map(|place| self.units[*place].fault.clone()) {
                Some(fault) => self.fail(circle, &fault),
                None => sound.push(circle.clone()),
            }
        }
        let Some(first) = sound.first() else { return };
        let error = match self.extended(sound.iter().flatten()) {
            Ok(types) => return self.types = types,
            Err(error) => error,
        };
        self.failed_attempts += 1;
        if sound.len() == 1 {
            self.fail(first, &format!("{} is malformed: {error}", self.units[first[0]].proto.name));
        } else if self.failed_attempts > MAX_FAILED_ATTEMPTS {
            self.fail(&sound.concat(), &format!("the schema has too many faults, such as: {error}"));
        } else {
            sound.chunks(sound.len().div_ceil(2)).for_each(|half| self.add(half));
        }
    }

    fn fail(&mut self, places: &[usize], fault: &str) {
        for place in places {
            self.units[*place].fault.get_or_insert_with(|| fault.to_owned());
        }
    }

    fn extended<'p>(&self, places: impl Iterator<Item = &'p usize>) -> Result<DescriptorPool, String> {
        let encode = |place: &usize| {
            let Unit { proto, needs, .. } = &self.units[*place];
            let others = needs.iter().filter(|need| *need != place);
            let dependency = others.map(|need| self.units[*need].proto.name.clone()).collect();
            // Two encoded messages with no field in common make one.
            [proto.encode_to_vec(), FileProto { dependency, ..FileProto::default() }.encode_to_vec()].concat().into()
        };
        let (set, mut types) = (RawSet { file: places.map(encode).collect() }.encode_to_vec(), self.types.clone());
        // prost-reflect trusts descriptors to come from a compiler, and panics on some that do not.
        catch_unwind(AssertUnwindSafe(|| types.decode_file_descriptor_set(set.as_slice())))
            .map_err(|_| "it cannot be decoded".to_owned())?
            .map_err(|error| error.to_string())?;
        let malformed = types.all_messages().find(|message| message.is_map_entry() && !is_sound_map_entry(message));
        match malformed {
            Some(entry) => Err(format!("{} is not a valid map entry", entry.full_name())),
            None => Ok(types),
        }
    }
}

fn is_sound_map_entry(entry: &MessageDescriptor) -> bool {
    let (Some(key), Some(value)) = (entry.get_field(1), entry.get_field(2)) else { return false };
    let bad_key = matches!(key.kind(), Kind::Double | Kind::Float | Kind::Bytes | Kind::Message(_) | Kind::Enum(_));
    !bad_key && !key.is_list() && !value.is_list()
}
