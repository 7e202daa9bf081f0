//! Lists the jobs that a filter admits, from the narrowest table of the index that has them all.

use std::collections::BTreeSet;
use std::io;

use tidegate_proto::internal::archive::v1::{Filter, Posting, ScanRequest, Summary};
use tidegate_proto::tasks::v1::{JobKind, JobState, UndoState};
use tidegate_rpc::call_filter::Matcher;

use super::index::{BY_NUMBER, Index, Row, UNUSUAL, key_key, order_key, parse_row_key, row_key, starting_with};
use super::tree::Tree;

const MAX_PAGE: usize = 10_000;
/// Bound the time for which one scan keeps writes waiting.
const ROWS_PER_SCAN: usize = 20_000;
const LOOKUPS_PER_SCAN: usize = 2_000;

/// A job's number, with its posting if that counts.
type Candidate = io::Result<(u64, Option<Posting>)>;
type Candidates<'a> = Box<dyn DoubleEndedIterator<Item = Candidate> + 'a>;

impl Index {
    /// The jobs of one page, and the number to go on from, which is 0 at the end.
    pub(super) fn scan(&self, request: &ScanRequest) -> io::Result<(Vec<Row>, u64)> {
        let Some(tree) = &self.tree else { return Ok((Vec::new(), 0)) };
        let filter = request.filter.clone().unwrap_or_default();
        let calls = filter.calls.clone().map(Matcher::new);
        let (low, high) = if request.ascending { (request.from, u64::MAX) } else { (0, request.from) };
        let (mut candidates, most) = match self.by_keys(tree, calls.as_ref(), low, high)? {
            Some(candidates) => (candidates, LOOKUPS_PER_SCAN),
            None => (self.by_number(tree, table_for(&filter, calls.as_ref()), low, high), ROWS_PER_SCAN),
        };
        if !request.ascending {
            candidates = Box::new(candidates.rev());
        }
        let (limit, mut rows) = ((request.limit as usize).clamp(1, MAX_PAGE), Vec::new());
        for (scanned, candidate) in candidates.enumerate() {
            let (number, posting) = candidate?;
            if rows.len() >= limit || scanned == most {
                return Ok((rows, number));
            }
            let admits = |job: &Summary| admits(&filter, job) && calls.as_ref().is_none_or(|it| it.may_admit(job));
            let posting = posting.filter(|posting| posting.summary.as_ref().is_some_and(admits));
            let row = posting.map(|posting| Row { number, part: 0, posting });
            rows.extend(row.filter(|row| !row.has_expired(request.now)));
        }
        Ok((rows, 0))
    }

    fn by_number<'a>(&'a self, tree: &'a Tree, table: u8, low: u64, high: u64) -> Candidates<'a> {
        Box::new(tree.range(row_key(table, low, 0)..=row_key(table, high, 0)).filter_map(|entry| match entry {
            Ok((key, postings)) => {
                let (number, part) = parse_row_key(&key);
                (part == 0).then(|| Ok((number, postings.into_iter().rfind(|posting| self.counts(posting)))))
            }
            Err(error) => Some(Err(error)),
        }))
    }

    /// `None` unless the filter names an idempotency key or an order key.
    fn by_keys<'a>(
        &'a self,
        tree: &'a Tree,
        calls: Option<&Matcher>,
        low: u64,
        high: u64,
    ) -> io::Result<Option<Candidates<'a>>> {
        let look_up = |number: u64| Ok((number, self.row(number, 0)?.map(|row| row.posting)));
        Ok(match calls.map(Matcher::conditions) {
            Some(wanted) if !wanted.key_prefix.is_empty() => {
                let mut numbers = BTreeSet::new();
                for entry in tree.range(starting_with(&key_key(&wanted.key_prefix))) {
                    numbers.extend(entry?.1.iter().map(|it| it.number).filter(|it| (low..=high).contains(it)));
                }
                Some(Box::new(numbers.into_iter().map(look_up)))
            }
            Some(wanted) if wanted.order_key != 0 => {
                let entries = tree.range(order_key(wanted.order_key, low)..=order_key(wanted.order_key, high));
                let numbers = entries.filter_map(|entry| entry.map(|it| Some(it.1.first()?.number)).transpose());
                Some(Box::new(numbers.map(move |number| look_up(number?))))
            }
            _ => None,
        })
    }
}

fn table_for(filter: &Filter, calls: Option<&Matcher>) -> u8 {
    let wants_success = filter.states.is_empty() || filter.states.contains(&JobState::Succeeded.into());
    if wants_success && filter.kind() != JobKind::Submitted && calls.is_none_or(Matcher::admits_success) {
        BY_NUMBER
    } else {
        UNUSUAL
    }
}

fn admits(filter: &Filter, summary: &Summary) -> bool {
    (filter.kind() == JobKind::Unspecified || filter.kind == summary.kind)
        && (filter.states.is_empty() || filter.states.contains(&summary.state))
        && filter.queue.as_ref().is_none_or(|queue| *queue == summary.queue)
        && (!filter.needs_attention || summary.undo_state() == UndoState::NeedsAttention)
}
