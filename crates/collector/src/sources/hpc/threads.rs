//! One process's regions and MPI calls: which region each thread was in at each time, and the rows to write.
//!
//! Invariant: the rows of a site add up to its spans' time, count and saving, however many there are.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::site::Site;
use crate::MILLISECOND;

/// A span of this length has a row of its own.
const LONG: u64 = MILLISECOND;
/// A row adds up the shorter spans of this long a time, or longer if there are many sites.
const MIN_SLICE: u64 = 10 * MILLISECOND;
const SLICE_A_SITE: u64 = MILLISECOND;
/// A thread's older regions are forgotten past this many, which take 24 MB.
const MAX_REMEMBERED: usize = 1 << 20;

/// One run of a region. While it lasts, it ends at `u64::MAX`.
#[derive(Clone)]
pub struct Fork {
    pub begin: u64,
    pub end: u64,
    pub site: Arc<Site>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Team {
    /// Zero until it is known.
    pub size: u32,
    pub has_tasks: bool,
}

#[derive(Clone)]
pub struct SpanRow {
    pub tid: u32,
    pub site: Arc<Site>,
    pub team: Team,
    pub time: u64,
    /// Nanoseconds, a count, and the nanoseconds that balance would save. A later part of a span counts zero.
    pub values: [u64; 3],
    /// Otherwise it adds up short spans from its time on.
    pub is_single: bool,
}

/// What all threads add to.
#[derive(Default)]
pub struct Rows {
    pub rows: Vec<SpanRow>,
    /// Since when, or `None` during a pause.
    pub recording_since: Option<u64>,
}

struct Open {
    depth: u32,
    site: Arc<Site>,
    team: Team,
    written_until: u64,
    is_counted: bool,
    /// The saving that has no row yet, and since when it has accrued.
    saving: u64,
    reported_at: u64,
}

#[derive(Default)]
struct Thread {
    open: Vec<Open>,
    /// The regions that it forked, by their depth.
    forks: Vec<VecDeque<Fork>>,
    /// Each time that it began to work for another thread, with that one's id and the depth of the regions there.
    leaders: VecDeque<(u64, u32, u32)>,
    sums: FxHashMap<(usize, Team), SpanRow>,
    ended: Option<u64>,
}

#[derive(Default)]
pub struct Threads(FxHashMap<u32, Thread>);

fn last_begun(forks: &VecDeque<Fork>, time: u64) -> impl Iterator<Item = &Fork> {
    forks.range(..forks.partition_point(|fork| fork.begin <= time)).rev()
}

impl Thread {
    /// Writes what is left of an open span, up to `end`.
    fn write(&mut self, tid: u32, place: usize, end: u64, rows: &mut Rows) {
        let open = &mut self.open[place];
        let Some(since) = rows.recording_since.filter(|since| end >= *since) else { return };
        let time = std::mem::replace(&mut open.written_until, end).max(since).min(end);
        let count = u64::from(!std::mem::replace(&mut open.is_counted, true));
        let values = [end - time, count, std::mem::take(&mut open.saving)];
        let (team, is_single) = (open.team, end - time >= LONG);
        let row = || SpanRow { tid, site: open.site.clone(), team, time, values, is_single };
        if is_single {
            return rows.rows.push(row());
        }
        let slice = MIN_SLICE.max(SLICE_A_SITE * self.sums.len() as u64);
        let key = (Arc::as_ptr(&open.site).addr(), team);
        match self.sums.get_mut(&key).filter(|sum| time.saturating_sub(sum.time) <= slice) {
            Some(sum) => sum.values = std::array::from_fn(|at| sum.values[at].saturating_add(values[at])),
            None => rows.rows.extend(self.sums.insert(key, row())),
        }
    }

    /// Removes the open spans from `depth` on.
    fn close(&mut self, depth: u32, time: u64) {
        while let Some(open) = self.open.pop_if(|open| open.depth >= depth) {
            let forks = self.forks.get_mut(open.depth as usize).filter(|_| open.site.is_region());
            if let Some(fork) = forks.and_then(VecDeque::back_mut) {
                fork.end = time;
            }
        }
    }
}

impl Threads {
    fn thread(&mut self, tid: u32) -> &mut Thread {
        let thread = self.0.entry(tid).or_default();
        thread.ended = None;
        thread
    }

    pub fn enter(&mut self, tid: u32, depth: u32, site: Arc<Site>, time: u64) {
        let thread = self.thread(tid);
        // Their ends were lost.
        thread.close(depth, 0);
        if site.is_region() {
            thread.forks.resize_with(thread.forks.len().max(depth as usize + 1), VecDeque::new);
            let forks = &mut thread.forks[depth as usize];
            forks.drain(..forks.len().saturating_sub(MAX_REMEMBERED));
            forks.push_back(Fork { begin: time, end: u64::MAX, site: site.clone() });
        }
        let team = Team::default();
        let open =
            Open { depth, site, team, written_until: time, is_counted: false, saving: 0, reported_at: time };
        thread.open.push(open);
    }

    /// `saving` is of the time from the last report until `time`.
    pub fn report(&mut self, tid: u32, depth: u32, team: Team, saving: u64, time: u64, rows: &Rows) {
        let Some(open) = self.thread(tid).open.iter_mut().rfind(|open| open.depth == depth) else { return };
        let since = std::mem::replace(&mut open.reported_at, time);
        let recorded = rows.recording_since.map_or(0, |resumed| time.saturating_sub(since.max(resumed)));
        open.team = team;
        open.saving = open.saving.saturating_add(if team.has_tasks { 0 } else { saving.min(recorded) });
    }

    pub fn leave(&mut self, tid: u32, depth: u32, time: u64, rows: &mut Rows) {
        let thread = self.thread(tid);
        if let Some(place) = thread.open.iter().rposition(|open| open.depth == depth) {
            thread.write(tid, place, time, rows);
        }
        thread.close(depth, time);
    }

    pub fn join(&mut self, tid: u32, leader: u32, depth: u32, time: u64) {
        let leaders = &mut self.thread(tid).leaders;
        leaders.drain(..leaders.len().saturating_sub(MAX_REMEMBERED));
        leaders.push_back((time, leader, depth));
    }

    pub fn end_thread(&mut self, tid: u32, time: u64, rows: &mut Rows) {
        let Some(thread) = self.0.get_mut(&tid) else { return };
        (0..thread.open.len()).for_each(|place| thread.write(tid, place, time, rows));
        thread.close(0, time);
        thread.ended.get_or_insert(time);
    }

    pub fn end_all(&mut self, time: u64, rows: &mut Rows) {
        for tid in Vec::from_iter(self.0.keys().copied()) {
            self.end_thread(tid, time, rows);
        }
    }

    /// Writes the sums, and the part so far of each open span.
    pub fn settle(&mut self, time: u64, rows: &mut Rows) {
        for (tid, thread) in &mut self.0 {
            for place in 0..thread.open.len() {
                if thread.open[place].written_until < time {
                    thread.write(*tid, place, time, rows);
                }
            }
            rows.rows.extend(thread.sums.drain().map(|(_, sum)| sum));
        }
    }

    /// Returns whether any thread is left.
    pub fn forget_before(&mut self, time: u64) -> bool {
        self.0.retain(|_, thread| {
            for forks in &mut thread.forks {
                forks.drain(..forks.partition_point(|fork| fork.end < time));
            }
            thread
                .leaders
                .drain(..thread.leaders.partition_point(|change| change.0 <= time).saturating_sub(1));
            thread.ended.is_none_or(|ended| ended >= time)
        });
        !self.0.is_empty()
    }

    /// The innermost region that the thread itself had forked.
    pub fn own_fork(&self, tid: u32, time: u64) -> Option<&Fork> {
        let mut innermost_first = self.0.get(&tid)?.forks.iter().rev();
        innermost_first.find_map(|forks| last_begun(forks, time).next().filter(|fork| time <= fork.end))
    }

    /// The thread that this one worked for, and that one's regions which had begun by then, the latest first.
    pub fn leader(&self, tid: u32, time: u64) -> Option<(u32, impl Iterator<Item = &Fork>)> {
        let leaders = &self.0.get(&tid)?.leaders;
        let (_, leader, depth) =
            leaders[leaders.partition_point(|change| change.0 <= time).checked_sub(1)?];
        Some((leader, last_begun(self.0.get(&leader)?.forks.get(depth as usize)?, time)))
    }
}

#[cfg(test)]
mod tests {
    use farprof_wire::StackEnd;
    use proptest::prelude::*;

    use super::*;

    fn site(body: u64) -> Arc<Site> {
        Arc::new(Site::new(1, (StackEnd::Complete, Vec::new().into()), 0, body))
    }

    #[test]
    fn a_worker_is_in_its_leaders_region_of_the_depth_that_it_joined() {
        let (mut threads, mut rows, sites) = (Threads::default(), Rows::default(), [site(1), site(2)]);
        threads.enter(1, 0, sites[0].clone(), 10);
        threads.join(2, 1, 0, 10);
        threads.enter(1, 1, sites[1].clone(), 20);
        threads.join(3, 1, 1, 20);
        threads.leave(1, 1, 30, &mut rows);
        let begin = |tid, time| Some(threads.leader(tid, time)?.1.next()?.begin);
        assert_eq!([begin(2, 5), begin(2, 25), begin(3, 25)], [None, Some(10), Some(20)]);
        assert_eq!(
            [25, 35].map(|time| threads.own_fork(1, time).map(|fork| fork.begin)),
            [Some(20), Some(10)]
        );
    }

    #[test]
    fn a_span_counts_for_the_part_outside_a_pause() {
        let (mut threads, mut rows) = (Threads::default(), Rows::default());
        threads.enter(1, 0, site(1), 10);
        rows.recording_since = Some(90);
        threads.report(1, 0, Team::default(), 60, 100, &rows);
        threads.leave(1, 0, 100, &mut rows);
        threads.settle(200, &mut rows);
        assert_eq!(Vec::from_iter(rows.rows.iter().map(|row| (row.time, row.values))), [(90, [10, 1, 10])]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn totals_are_exact_however_spans_are_split_or_added_up(
            steps in prop::collection::vec((0..5usize, 1..2 * MILLISECOND), 0..300),
        ) {
            let (mut threads, sites) = (Threads::default(), [site(0), site(1)]);
            let mut rows = Rows { recording_since: Some(0), ..Rows::default() };
            let (mut time, mut open, mut expected) = (0, Vec::new(), [[0; 2]; 2]);
            for (step, length) in steps {
                match step {
                    0 | 1 => {
                        threads.enter(1, open.len() as u32, sites[step].clone(), time);
                        open.push(step);
                        expected[step][1] += 1;
                    }
                    2 | 3 if open.pop().is_some() => threads.leave(1, open.len() as u32, time, &mut rows),
                    _ => threads.settle(time, &mut rows),
                }
                open.iter().for_each(|site| expected[*site][0] += length);
                time += length;
                prop_assert_eq!(threads.own_fork(1, time).is_some(), open.contains(&1));
            }
            threads.end_all(time, &mut rows);
            threads.settle(time, &mut rows);
            let mut found = [[0; 2]; 2];
            for row in rows.rows {
                let sum = &mut found[usize::from(row.site.is_region())];
                *sum = [sum[0] + row.values[0], sum[1] + row.values[1]];
            }
            prop_assert_eq!(found, expected);
        }
    }
}
