//! Kills, freezes, partitions and replaces three nodes under load, and checks all that their callers saw.
//!
//! `TIDEGATE_FAULT_ROUNDS` sets the length, and `TIDEGATE_FAULT_SEED` the faults. A round has each kind once.

mod history;
mod load;

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use fastrand::Rng;
use tidegate_proto::journal::v1::*;
use tidegate_test_harness::{Signal, eventually, setting};
use tokio::time::sleep;

use self::load::{JOURNALS, Load};
use crate::network::Cut;
use crate::support::*;

const HEARTBEAT: &str = "50ms";
/// Some faults end before an election, and some outlast the log that their node would need.
const LONGEST_FAULT_MS: u64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    KillAll,
    Stop,
    Freeze,
    Isolate,
    /// It hears no other node.
    Deafen,
    /// No other node hears it.
    Mute,
    /// It cannot dial one other node, which can still dial it.
    Refuse,
    /// It comes back empty, at the same address.
    Wipe,
    /// A node at another address takes its place.
    Replace,
}

const PASSING: [Fault; 8] = {
    use Fault::*;
    [Kill, KillAll, Stop, Freeze, Isolate, Deafen, Mute, Refuse]
};

struct Nemesis<'a> {
    nodes: &'a mut Nodes,
    load: &'a Load,
    random: Rng,
    counts: BTreeMap<Fault, usize>,
}

impl Nemesis<'_> {
    async fn round(&mut self) {
        let mut faults = [&PASSING[..], &[Fault::Wipe, Fault::Replace]].concat();
        self.random.shuffle(&mut faults);
        for fault in faults {
            let order = self.nodes.settled().await;
            self.load.progress().await;
            // Half of the faults hit the leader, and half are overlapped by another.
            let victim = order[self.random.usize(..4).saturating_sub(1)];
            let second = self.random.choice(PASSING).filter(|_| self.random.bool());
            let other = order[self.random.usize(..3)];
            eprintln!("{fault:?} of {victim} in {order:?}, then {second:?} of {other}");

            let spare = (0..4).find(|place| !order.contains(place)).unwrap();
            let change = AddNodeRequest { node: self.nodes.advertised(spare), replaces: self.nodes.advertised(victim) };
            let staying = *order.iter().rfind(|&&place| place != victim).unwrap();
            let mut admin = client(&self.nodes.addresses[staying]).journal_admin();
            self.begin(fault, victim, spare).await;
            let replaced = async {
                if fault == Fault::Replace {
                    eventually("the replacement", async || admin.add_node(change.clone()).await).await;
                }
            };
            tokio::join!(replaced, self.overlap_and_heal(second, other, spare));
            if fault == Fault::Replace {
                self.nodes.members = order.iter().map(|&place| if place == victim { spare } else { place }).collect();
                self.nodes.wipe(victim).await;
            }
        }
    }

    async fn overlap_and_heal(&mut self, second: Option<Fault>, victim: usize, spare: usize) {
        let members = self.nodes.members.clone();
        let pauses = [0; 2].map(|_| Duration::from_millis(self.random.u64(..LONGEST_FAULT_MS / 2)));
        sleep(pauses[0]).await;
        if let Some(second) = second {
            self.begin(second, victim, spare).await;
        }
        sleep(pauses[1]).await;
        self.nodes.network.heal();
        for place in members {
            self.nodes.run(place).await;
            self.signal(place, Signal::CONT);
        }
    }

    async fn begin(&mut self, fault: Fault, victim: usize, spare: usize) {
        *self.counts.entry(fault).or_default() += 1;
        let members = self.nodes.members.clone();
        let others = || (0..4).filter(|&other| other != victim);
        match fault {
            Fault::Kill => self.nodes.kill(victim).await,
            Fault::KillAll => {
                members.iter().for_each(|&place| self.signal(place, Signal::KILL));
                for place in members {
                    self.nodes.kill(place).await;
                }
            }
            Fault::Stop => {
                self.signal(victim, Signal::CONT);
                self.nodes.stop(victim).await;
            }
            Fault::Freeze => self.signal(victim, Signal::STOP),
            Fault::Isolate => self.nodes.isolate(victim),
            Fault::Deafen => self.nodes.network.cut(others().map(|other| Cut::Silence(other, victim))),
            Fault::Mute => self.nodes.network.cut(others().map(|other| Cut::Silence(victim, other))),
            Fault::Refuse => {
                self.nodes.network.cut(others().find(|&other| other != spare).map(|other| Cut::Refusal(victim, other)))
            }
            Fault::Wipe => {
                self.nodes.wipe(victim).await;
                self.nodes.run(victim).await;
            }
            Fault::Replace => self.nodes.run(spare).await,
        }
    }

    fn signal(&self, place: usize, signal: Signal) {
        if let Some(process) = self.nodes.process(place) {
            process.signal(signal);
        }
    }
}

/// Runs `trouble` beside the load, and returns the promises that were broken.
async fn violations(seed: u64, trouble: impl AsyncFnOnce(&mut Nemesis)) -> Vec<String> {
    let (mut nodes, mut random) = (Nodes::with_heartbeat(3, HEARTBEAT).await, Rng::with_seed(seed));
    for journal in JOURNALS {
        create(&nodes.journals(0), journal, 256 << 10).await;
    }
    let load = Load::new(&nodes.addresses, random.fork());
    let mut nemesis = Nemesis { nodes: &mut nodes, load: &load, random, counts: BTreeMap::new() };
    tokio::join!(load.run(), async {
        trouble(&mut nemesis).await;
        load.progress().await;
        load.stopping.set(true);
    });
    eprintln!("seed {seed}: {} faults: {:?}", nemesis.counts.values().sum::<usize>(), nemesis.counts);

    let (members, mut found) = (nodes.settled().await, Vec::new());
    for (journal, history) in JOURNALS.into_iter().zip(load.histories.map(|history| history.into_inner())) {
        for &place in &members {
            let log = eventually("a copy", async || read(&nodes.journals(place), whole(journal)).await).await;
            found.extend(history.violations(&log));
        }
        let refused = history.appends.iter().filter(|append| append.first.is_none()).count();
        let (records, reads, epochs) = (history.newest, history.reads.len(), history.grants.len());
        eprintln!("{journal}: {records} records, {reads} reads, {epochs} epochs, {refused} appends fenced");
    }
    for place in members {
        nodes.stop(place).await;
        printed(run(&nodes.site, None, &format!("verify --data-dir {place}"), b"").await);
    }
    let logs: String = (0..4).map(|place| nodes.log(place)).collect();
    eprintln!("{} nodes caught up from a checkpoint", logs.matches("catching up from").count());
    found.extend(logs.lines().filter(|line| line.contains("panicked") || line.contains("is damaged")).map(Into::into));
    found
}

#[tokio::test]
async fn no_fault_breaks_a_promise() {
    let rounds = setting("TIDEGATE_FAULT_ROUNDS", 1);
    let found = violations(setting("TIDEGATE_FAULT_SEED", 1), async |nemesis| {
        for _ in 0..rounds {
            nemesis.round().await;
        }
        let fenced = nemesis.load.histories[1].borrow();
        assert!(fenced.appends.iter().any(|append| append.first.is_none()) && !fenced.reads.is_empty());
    });
    assert_eq!(found.await.into_iter().take(20).collect::<Vec<_>>(), [""; 0]);
}

/// The planted bug is that of nodes which acknowledge without syncing: a power cut takes their files back in time.
#[tokio::test]
async fn the_checker_catches_nodes_that_forget_what_they_acknowledged() {
    let found = violations(1, async |nemesis| {
        for is_power_cut in [false, true] {
            nemesis.load.progress().await;
            nemesis.begin(Fault::KillAll, 0, 3).await;
            for place in 0..3 {
                let (data, earlier) = (nemesis.nodes.data_dir(place), nemesis.nodes.data_dir(10 + place));
                if is_power_cut {
                    fs::remove_dir_all(&data).and_then(|()| fs::rename(&earlier, &data)).unwrap();
                } else {
                    copy_directory(&data, &earlier);
                }
                nemesis.nodes.run(place).await;
            }
        }
    });
    assert!(found.await.iter().any(|violation| violation.starts_with("lost")));
}
