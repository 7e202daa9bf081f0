//! The figures that a scrape of a journal node shows.

use tidegate_rpc::metrics::Report;

use super::{Cluster, format_id};

impl Cluster {
    pub(crate) fn report(&self, report: &mut Report) {
        let (view, leads) = (self.consensus.view(), self.leads());
        let free = self.store.volume.space().map_or(0, |space| space.free);
        for (name, help, value) in [
            ("tidegate_journal_is_leader", "1 if this node leads, with a majority.", leads.into()),
            ("tidegate_journal_has_leader", "1 if this node leads or hears a leader.", (*self.ready.borrow()).into()),
            ("tidegate_journal_term", "The term of the latest election.", view.term),
            ("tidegate_journal_voters", "The nodes that vote.", view.voters().count() as u64),
            ("tidegate_journal_disk_free_bytes", "The free space of this node's disk, with its reserve.", free),
        ] {
            report.gauge(name, help, &[], value);
        }
        for (id, member) in view.members.iter().filter(|(id, _)| leads && **id != self.consensus.node_id()) {
            report.gauge(
                "tidegate_journal_follower_lag_entries",
                "The committed entries that another node lacks, as the leader knows it.",
                &[("node", &format_id(*id)), ("address", &member.address)],
                view.lag_of(member),
            );
        }
        let help = "The time that a sync of the log takes.";
        report.histogram("tidegate_journal_sync_duration_seconds", help, &[], &self.store.log.sync_times);
    }
}
