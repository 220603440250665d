//! MPI time by call and by rank, and the rank that the others wait for.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use farprof_wire::hpc::Layer;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Frames, FunctionTime, ThreadTimes, heaviest, sum};
use crate::weights::{add, add_each};
use crate::{Stack, WaitFrame};

/// A rank holds the others up if they spend this much more of the run in MPI.
const NOTABLE: f64 = 0.05;
/// It is the machine's doing if the rank waited longer for a CPU by this share of that difference.
const KEPT_FROM_CPU: f64 = 0.6;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Mpi {
    pub mpi_time: u64,
    /// The most time first.
    pub calls: Vec<MpiCall>,
    /// In their order. Empty if no launcher gave the processes ranks.
    pub ranks: Vec<RankTimes>,
    pub waited_for: Option<Straggler>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct MpiCall {
    pub call: String,
    pub caller: Option<WaitFrame>,
    pub mpi_time: u64,
    /// Zero where the time is from samples.
    pub count: u64,
}

/// But for `work`, these are the times of the rank's thread that was longest in MPI.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct RankTimes {
    pub rank: u64,
    pub elapsed: u64,
    pub mpi_time: u64,
    /// The sampled CPU time of all its threads, outside MPI and OpenMP.
    pub work: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Straggler {
    pub rank: u64,
    /// How much longer the median of the other ranks was in MPI, leaving `MPI_Init` out.
    pub others_waited: u64,
    /// How many more ranks are nearer to this one than to that median.
    pub ranks_like_it: usize,
    /// Where it spent more time than that median rank, and how much more.
    pub functions: Vec<FunctionTime>,
    /// Set if the cause is that it waited this much longer for a CPU.
    pub kept_from_cpu: Option<u64>,
}

#[derive(Default)]
pub(super) struct Calls(FxHashMap<(String, Option<WaitFrame>), [u64; 2]>);

impl Calls {
    /// Returns whether the call is the one that starts MPI.
    pub fn add(&mut self, stack: Stack, values: [u64; 2], frames: &mut Frames) -> bool {
        // The library's own functions may be inlined at the call's first instruction.
        let is_mpi = |frame: &Stack| frames.about(*frame).0 == Layer::Mpi;
        let own = Vec::from_iter(stack.outwards().take_while(is_mpi));
        let call = own.iter().find(|frame| frame.place().function.starts_with("MPI_")).or(own.last());
        let name = call.unwrap_or(&stack).place().function;
        let caller = own.last().unwrap_or(&stack).caller().and_then(|caller| frames.own(caller));
        add_each(
            self.0.entry((name.to_owned(), caller.map(|frame| frame.place().into()))).or_default(),
            &values,
        );
        name.to_ascii_lowercase().contains("mpi_init")
    }
}

impl ThreadTimes {
    fn waited_in_mpi(&self) -> u64 {
        self.mpi_time.saturating_sub(self.mpi_start)
    }
}

impl Straggler {
    /// `ranks` has each rank with its thread that calls MPI.
    fn of(mut ranks: Vec<(u64, &ThreadTimes)>) -> Option<Self> {
        ranks.sort_by_key(|(rank, thread)| (thread.waited_in_mpi(), *rank));
        let (&(rank, slow), others) = ranks.split_first()?;
        // The lower median, so that one idle rank, such as a manager, does not accuse a worker.
        let usual = others.get(others.len().checked_sub(1)? / 2)?.1;
        let others_waited = usual.waited_in_mpi() - slow.waited_in_mpi();
        if others_waited == 0 || (others_waited as f64) < NOTABLE * usual.elapsed as f64 {
            return None;
        }
        let excess = |(function, times): (&String, &[u64; 2])| {
            (
                function.clone(),
                times[1].saturating_sub(usual.functions.get(function).map_or(0, |times| times[1])),
            )
        };
        let is_like_it =
            |other: &&(u64, &ThreadTimes)| other.1.waited_in_mpi() - slow.waited_in_mpi() < others_waited / 2;
        let kept_from_cpu = slow.waited_for_cpu.saturating_sub(usual.waited_for_cpu);
        Some(Self {
            rank,
            others_waited,
            ranks_like_it: others.iter().filter(is_like_it).count(),
            functions: heaviest(slow.functions.iter().map(excess)),
            kept_from_cpu: Some(kept_from_cpu)
                .filter(|time| *time as f64 >= KEPT_FROM_CPU * others_waited as f64),
        })
    }
}

impl Mpi {
    pub(super) fn of(calls: Calls, threads: &[ThreadTimes]) -> Option<Self> {
        let mut by_rank = BTreeMap::<u64, (&ThreadTimes, u64)>::new();
        for (rank, thread) in threads.iter().filter_map(|thread| Some((thread.rank?, thread))) {
            let (caller, work) = by_rank.entry(rank).or_insert((thread, 0));
            *caller = std::cmp::max_by_key(*caller, thread, |thread| (thread.mpi_time, thread.elapsed));
            add(work, thread.work);
        }
        let ranks = by_rank.iter().map(|(&rank, &(thread, work))| RankTimes {
            rank,
            elapsed: thread.elapsed.max(thread.mpi_time),
            mpi_time: thread.mpi_time,
            work,
        });
        let callers =
            by_rank.iter().map(|(rank, (thread, _))| (*rank, *thread)).filter(|rank| rank.1.mpi_time > 0);
        let call =
            |((call, caller), [mpi_time, count]): (_, [u64; 2])| MpiCall { call, caller, mpi_time, count };
        let mut calls = Vec::from_iter(calls.0.into_iter().map(call));
        calls.sort_by(|a, b| {
            (Reverse(a.mpi_time), &a.call, &a.caller).cmp(&(Reverse(b.mpi_time), &b.call, &b.caller))
        });
        (!calls.is_empty()).then(|| Self {
            mpi_time: sum(calls.iter().map(|call| call.mpi_time)),
            ranks: ranks.collect(),
            waited_for: Straggler::of(callers.collect()),
            calls,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waited_for(mpi_times: &[u64]) -> Option<(u64, usize)> {
        let thread = |&mpi_time| ThreadTimes { elapsed: 1000, mpi_time, ..ThreadTimes::default() };
        let threads = Vec::from_iter(mpi_times.iter().map(thread));
        Straggler::of((0..).zip(&threads).collect()).map(|found| (found.rank, found.ranks_like_it))
    }

    #[test]
    fn a_rank_is_named_only_if_most_others_wait_for_it() {
        assert_eq!(waited_for(&[660, 5]), Some((1, 0)));
        assert_eq!(waited_for(&[500, 12, 10, 510]), Some((2, 1)));
        assert_eq!(waited_for(&[300, 320, 290]), None);
        assert_eq!(waited_for(&[990, 10, 20]), None);
        assert_eq!(waited_for(&[10]), None);
    }
}
