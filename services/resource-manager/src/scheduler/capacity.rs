//! What is left of an executor's capacity.

use std::fmt;

use tidegate_proto::task_executor::v1::{Capacity, ExecutorInfo};

use crate::state::Load;
use crate::state::line::Needs;

#[derive(Clone)]
pub(crate) struct FreeCapacity {
    free: Capacity,
    /// Places for commands to wait for a slot.
    queue: u32,
}

/// What keeps a command off an executor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lack<'a> {
    Resource(&'a str, u32),
    Memory(u64),
    Cpu(u32),
    Slots(u32),
}

impl FreeCapacity {
    /// An executor with nothing to do.
    pub(crate) fn whole(executor: &ExecutorInfo) -> Self {
        Self { free: executor.capacity.clone().unwrap_or_default(), queue: 0 }
    }

    pub(crate) fn left(executor: &ExecutorInfo, load: &Load, queue_length: u32) -> Self {
        let mut free = Self::whole(executor).free;
        let queue = queue_length.saturating_sub(load.slots.saturating_sub(free.slots));
        free.slots = free.slots.saturating_sub(load.slots);
        free.cpu_millis = free.cpu_millis.saturating_sub(load.cpu_millis);
        free.memory_bytes = free.memory_bytes.saturating_sub(load.memory_bytes);
        for (resource, count) in &mut free.resources {
            *count = count.saturating_sub(load.units.get(resource).map_or(0, |units| units.len() as u32));
        }
        Self { free, queue }
    }

    pub(crate) fn lack<'a>(&self, needs: &'a Needs) -> Option<Lack<'a>> {
        let free = &self.free;
        let short = needs.resources.iter().find(|(name, count)| free.resources.get(*name).unwrap_or(&0) < count);
        if let Some((name, count)) = short {
            Some(Lack::Resource(name, *count))
        } else if free.memory_bytes < needs.memory_bytes {
            Some(Lack::Memory(needs.memory_bytes))
        } else if free.cpu_millis < needs.cpu_millis {
            Some(Lack::Cpu(needs.cpu_millis))
        } else if free.slots < needs.slots && !(needs.can_queue() && self.queue > 0) {
            Some(Lack::Slots(needs.slots))
        } else {
            None
        }
    }

    /// Greater for the executor that would start a command sooner.
    pub(super) fn appeal(&self) -> (u32, u32) {
        (self.free.slots, self.queue)
    }

    pub(super) fn take(&mut self, needs: &Needs) {
        if self.free.slots == 0 {
            self.queue = self.queue.saturating_sub(1);
        }
        self.free.slots = self.free.slots.saturating_sub(needs.slots);
        self.free.cpu_millis = self.free.cpu_millis.saturating_sub(needs.cpu_millis);
        self.free.memory_bytes = self.free.memory_bytes.saturating_sub(needs.memory_bytes);
        self.take_resources(needs);
    }

    /// Keeps what frees up for a command that does not fit yet, so that smaller ones cannot starve it.
    pub(super) fn hold_for(&mut self, needs: &Needs) {
        // A GPU may be busy for hours, and slots need not idle through that.
        if matches!(self.lack(needs), Some(Lack::Resource(..))) {
            return self.take_resources(needs);
        }
        if self.free.slots < needs.slots {
            self.queue = 0;
        }
        self.take(needs);
    }

    fn take_resources(&mut self, needs: &Needs) {
        for (resource, count) in &mut self.free.resources {
            *count = count.saturating_sub(needs.resources.get(resource).copied().unwrap_or(0));
        }
    }
}

impl fmt::Display for Lack<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resource(name, count) => write!(f, "{count} of resource {name:?}"),
            Self::Memory(bytes) => write!(f, "{bytes} bytes of memory"),
            Self::Cpu(millis) => write!(f, "{} CPU cores", f64::from(*millis) / 1000.0),
            Self::Slots(1) => f.write_str("a slot"),
            Self::Slots(slots) => write!(f, "{slots} slots"),
        }
    }
}
