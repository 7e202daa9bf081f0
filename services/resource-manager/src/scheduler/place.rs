//! Chooses which commands run next, and where.
//!
//! The next slot goes to the queue that holds the fewest for its weight, and within it to the highest priority, then
//! to the oldest task.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use super::Scheduler;
use super::capacity::FreeCapacity;
use super::control::MAX_WEIGHT;
use crate::state::line::{Line, Needs, QueueKey};
use crate::state::ready::Rank;

/// What one slot counts for at weight 1. Large enough that dividing by any weight loses nothing that matters.
const SLOT: u64 = 1000 * MAX_WEIGHT as u64;

/// A queue during one round of placing.
#[derive(Default)]
struct Contender {
    /// Its lines, by the rank of their first task.
    lines: BinaryHeap<Reverse<(Rank, Arc<QueueKey>)>>,
    commands: u32,
    slots: u64,
}

/// An executor during one round of placing.
struct Offer {
    executor_id: String,
    room: FreeCapacity,
    /// Some command is saving up for it.
    held: bool,
}

impl Scheduler {
    pub(super) fn place_commands(&mut self) {
        let mut contenders = self.contenders();
        let mut offers = if contenders.is_empty() { Vec::new() } else { self.offers() };
        let mut turns: BinaryHeap<_> = contenders.iter().map(|(queue, it)| self.turn(queue.clone(), it)).collect();
        while offers.iter().any(|offer| offer.room.appeal() > (0, 0))
            && let Some(Reverse((_, _, queue))) = turns.pop()
            && let Some(contender) = contenders.get_mut(&queue)
        {
            let limit = self.state.queues.get(&queue).map_or(0, |queue| queue.concurrency);
            if (limit == 0 || contender.commands < limit)
                && let Some(Reverse((rank, queue_key))) = contender.lines.pop()
                && let QueueKey::Commands { needs, .. } = &*queue_key
            {
                if let Some(executor_id) = self.choose(&mut offers, needs) {
                    self.assign((rank.job, rank.index), &executor_id);
                    contender.commands += 1;
                    contender.slots += u64::from(needs.slots);
                    let cost = self.weighed(&queue, needs.slots.into());
                    self.fair_share.charge(&queue, cost);
                    let next = next_of(&self.state.index.lines[&queue_key], needs);
                    contender.lines.extend(next.map(|rank| Reverse((rank, queue_key.clone()))));
                }
                turns.push(self.turn(queue, contender));
            }
        }
    }

    /// The queues that have commands ready.
    fn contenders(&mut self) -> BTreeMap<String, Contender> {
        let mut contenders = BTreeMap::<_, Contender>::new();
        for (queue_key, line) in &self.state.index.lines {
            if let QueueKey::Commands { queue, needs } = &**queue_key {
                let contender = contenders.entry(queue.clone()).or_default();
                contender.commands += line.assigned;
                contender.slots += u64::from(line.assigned) * u64::from(needs.slots);
                contender.lines.extend(next_of(line, needs).map(|rank| Reverse((rank, queue_key.clone()))));
            }
        }
        contenders.retain(|_, contender| !contender.lines.is_empty());
        self.fair_share.begin_round(&contenders, 16 * SLOT);
        contenders
    }

    fn offers(&self) -> Vec<Offer> {
        let offers = self.takers().filter(|(_, session)| session.strays.is_empty()).map(|(id, session)| Offer {
            executor_id: id.clone(),
            room: FreeCapacity::left(&session.info, self.state.load(id), session.queue_length(self.now.at)),
            held: false,
        });
        offers.collect()
    }

    /// Orders queues by what they hold now. Past service breaks ties, which is what shares out a single slot.
    fn turn(&self, queue: String, contender: &Contender) -> Reverse<(u64, u64, String)> {
        Reverse((self.weighed(&queue, contender.slots), self.fair_share.served(&queue), queue))
    }

    fn weighed(&self, queue: &str, slots: u64) -> u64 {
        slots * SLOT / self.state.queues.get(queue).map_or(1, |queue| u64::from(queue.weight.max(1)))
    }

    /// Takes room for a command on the freest executor that suits it, or else starts saving up on one.
    fn choose(&self, offers: &mut [Offer], needs: &Needs) -> Option<String> {
        let info = |offer: &Offer| &self.sessions[&offer.executor_id].info;
        let fitting = offers.iter_mut().filter(|offer| offer.room.lack(needs).is_none() && needs.selects(info(offer)));
        if let Some(offer) = fitting.max_by_key(|offer| offer.room.appeal()) {
            offer.room.take(needs);
            return Some(offer.executor_id.clone());
        }
        let suits =
            |offer: &Offer| needs.selects(info(offer)) && FreeCapacity::whole(info(offer)).lack(needs).is_none();
        if !needs.can_queue()
            && let Some(offer) = offers.iter_mut().find(|offer| !offer.held && suits(offer))
        {
            offer.room.hold_for(needs);
            offer.held = true;
        }
        None
    }
}

fn next_of(line: &Line, needs: &Needs) -> Option<Rank> {
    line.ready.first().filter(|_| needs.limit_reached(line).is_none())
}
