//! The facts of the summary. It looks only at innermost frames, so it never builds a shape.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use farprof_wire::hpc::Layer;
use farprof_wire::memory::{ALLOC_BYTES, ALLOC_COUNT};
use farprof_wire::{Aggregation, Column, Field, Frame, LossKind, Metric, Role, StackEnd};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::detail::LINE_KEYS;
use crate::names::{CUT_STACK, Inlined, Location, Locator, NO_STACK, Text, UNSAMPLED};
use crate::owner::Owner;
use crate::segment::Segment;
use crate::select::Selection;
use crate::weight::weights_of;
use crate::weights::{add, add_each};
use crate::{
    Flaw, HostSummary, Key, Place, Profile, Query, Result, Source, StackMode, Trust, Value, Weight, Window,
    parallel,
};

const HOT_FUNCTIONS: usize = 10;
/// A module's missing names are worth a line when they hide this share of the profile.
const HIDDEN_SHARE: f64 = 0.01;

#[derive(Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Summary<'a> {
    pub sources: &'a [Source],
    pub window: Window,
    /// The part of the window for which recording was paused: of several targets, the longest.
    pub paused: u64,
    /// Those that have selected samples. One that calls exec counts once.
    pub threads: u64,
    pub processes: u64,
    /// Of all sources, over their whole time.
    pub losses: BTreeMap<LossKind, u64>,
    /// How many of an MPI job's ranks are here and how many it had, if some are missing.
    pub missing_ranks: Option<(usize, u32)>,
    /// Weights here are of the first.
    pub metrics: Vec<Metric>,
    pub totals: Vec<u64>,
    /// The same, with how far to trust them.
    #[serde(skip)]
    pub total_weights: Vec<Weight>,
    pub hot_functions: Vec<HotFunction<'a>>,
    pub stacks: StackCounts,
    pub unsampled: u64,
    pub missing_symbols: Vec<MissingSymbols<'a>>,
    /// Those whose recordings can be compared. Empty unless there are several.
    pub hosts: Vec<HostSummary<'a>>,
    /// Whether the result holds source text, and machine code.
    pub has_source: bool,
    pub has_code: bool,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub(crate) code_weights: crate::CodeWeights,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct HotFunction<'a> {
    pub function: &'a str,
    pub module: &'a str,
    #[serde(rename = "self")]
    pub own: u64,
    /// The file and number of the line with the most weight.
    pub hottest_line: Option<(&'a str, u32)>,
    /// Whether this is the program's code, and not a library's or the kernel's.
    #[serde(skip)]
    pub is_own: bool,
}

/// Counts of samples. Those whose end is [`StackEnd::Unstated`] are in none of them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct StackCounts {
    pub whole: u64,
    /// Of the whole ones, how many have outer frames that were read after the sample.
    pub inferred: u64,
    pub cut: BTreeMap<StackEnd, u64>,
}

impl StackCounts {
    pub fn stated(&self) -> u64 {
        self.whole + self.cut.values().sum::<u64>()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct MissingSymbols<'a> {
    pub module: &'a str,
    /// The weight of the samples there that have no name.
    pub hidden: u64,
    pub advice: Option<&'a str>,
}

/// What the samples of one segment add up to.
struct Leaves<'a> {
    segment: &'a Segment,
    totals: Vec<u64>,
    /// Samples by the root of their stack.
    ends: [u64; StackEnd::ROOTS as usize],
    inferred: u64,
    frames: Vec<(Frame, u64)>,
    /// The weight of the empty stacks.
    roots: [u64; StackEnd::ROOTS as usize],
}

/// A function and its module.
pub(crate) type FunctionKey = (Option<Text>, Option<Text>);

impl Profile {
    pub fn summary(&self, query: &Query) -> Result<Summary<'_>> {
        let mut selection = self.select(query)?;
        let companions = self.add_companions(&mut selection.metrics);
        // What is counted for a function belongs to it, whatever is inlined at its first instruction.
        let no_inline = query.no_inline || selection.metrics[0].role == Role::Sparse;
        let (mut totals, mut stacks) = (vec![0; selection.metrics.len()], StackCounts::default());
        let mut by_location = FxHashMap::<Location, u64>::default();
        let mut code_weights = crate::CodeWeights::new();
        let mut by_host = BTreeMap::<&str, FxHashMap<FunctionKey, u64>>::new();
        for segments in self.segments.chunks(4 * parallel::MAX_WORKERS) {
            let mut all_leaves = parallel::map(segments, |segment| leaves(&selection, segment))?;
            self.merge_repeated_frames(&mut all_leaves);
            for leaves in &all_leaves {
                add_each(&mut totals, &leaves.totals);
                stacks.inferred += leaves.inferred;
                for (end, count) in StackEnd::ALL.into_iter().zip(leaves.ends).filter(|pair| pair.1 > 0) {
                    match end {
                        StackEnd::Complete => stacks.whole += count,
                        StackEnd::Unstated | StackEnd::Entry => {}
                        cut => *stacks.cut.entry(cut).or_default() += count,
                    }
                }
                for (frame, weight) in &leaves.frames {
                    if let Some(&module) = self.parts[leaves.segment.part].modules.get(&frame.module)
                        && self.modules[module].code_around(frame.address).is_some()
                    {
                        add(code_weights.entry((module, frame.address)).or_default(), *weight);
                    }
                }
                let host = by_host.entry(&self.sources[leaves.segment.source].run.host).or_default();
                by_location.reserve(leaves.frames.len().saturating_sub(by_location.len()));
                for (location, weight) in self.locate_leaves(leaves, no_inline)? {
                    add(by_location.entry(location).or_default(), weight);
                    if self.sources.len() > 1 {
                        add(host.entry((location.function, location.module)).or_default(), weight);
                    }
                }
            }
        }
        let missing_symbols = self.missing_symbols(&by_location, totals[0]);
        if query.stack_mode != StackMode::All {
            by_location = self.innermost_shown(query)?;
        }
        let mut total_weights = weights_of(&companions, &totals, &totals);
        for (metric, weight) in selection.metrics.iter().zip(&mut total_weights) {
            weight.trust = trust_in_total(metric, weight, query);
        }
        let (window, (threads, processes)) = (self.window(query)?, self.count_tasks(query)?);
        let mut losses = BTreeMap::new();
        for (&kind, &count) in self.sources.iter().flat_map(|source| &source.losses) {
            add(losses.entry(kind).or_default(), count);
        }
        let job_ranks = self.sources.iter().filter_map(|source| source.job_ranks).max();
        selection.metrics.truncate(companions.len());
        totals.truncate(companions.len());
        let unsampled = self.names.marker(UNSAMPLED);
        Ok(Summary {
            sources: &self.sources,
            window,
            paused: self.sources.iter().map(|source| source.paused_time(window)).max().unwrap_or(0),
            threads,
            processes,
            losses,
            missing_ranks: job_ranks
                .map(|all| (self.host_count(), all))
                .filter(|(here, all)| *here < *all as usize),
            hot_functions: self
                .hot_functions(&by_location, query.limit.map_or(HOT_FUNCTIONS, |_| query.row_limit())),
            unsampled: by_location.get(&unsampled).copied().unwrap_or(0),
            missing_symbols,
            hosts: self.compare_hosts(by_host),
            has_source: !self.source_texts.is_empty(),
            has_code: self.modules.iter().any(|module| !module.code.is_empty()),
            warnings: self.warnings(),
            metrics: selection.metrics,
            totals,
            total_weights,
            stacks,
            code_weights,
        })
    }

    /// Most of a long recording's frames come again in each segment. Their weights go to the first, to be named once.
    fn merge_repeated_frames(&self, all_leaves: &mut [Leaves]) {
        for of_part in all_leaves.chunk_by_mut(|a, b| a.segment.part == b.segment.part) {
            let Some((first, later)) = of_part.split_first_mut() else { continue };
            for Leaves { segment, frames, .. } in later {
                let mut known = first.frames.iter_mut().peekable();
                frames.retain(|&(frame, weight)| {
                    while known.next_if(|known| known.0 < frame).is_some() {}
                    let is_same = || self.frame_key(segment, frame) == self.frame_key(first.segment, frame);
                    let same = known.next_if(|known| known.0 == frame && is_same());
                    same.map(|same| add(&mut same.1, weight)).is_none()
                });
            }
        }
    }

    /// The first metric by the innermost frame that the query's stack mode shows. That needs whole stacks.
    fn innermost_shown(&self, query: &Query) -> Result<FxHashMap<Location, u64>> {
        let mut by_location = FxHashMap::<Location, u64>::default();
        self.weigh(&self.first_metric_only(query), &LINE_KEYS)?.each_group(|_, weights| {
            for node in weights.live().filter(|node| weights.own(*node)[0] > 0) {
                let location = weights.shape.locations[weights.shape.location[node as usize] as usize];
                add(by_location.entry(location).or_default(), weights.own(node)[0]);
            }
            Ok::<_, crate::Error>(())
        })?;
        Ok(by_location)
    }

    /// The program's function with the most weight, once it is charged with the libraries that it calls.
    pub fn hottest_own(&self, query: &Query) -> Result<Option<HotFunction<'_>>> {
        let by_location = self.innermost_shown(&Query { stack_mode: StackMode::Own, ..query.clone() })?;
        Ok(self.hot_functions(&by_location, HOT_FUNCTIONS).into_iter().find(|hot| hot.is_own))
    }

    /// The threads and the processes that have selected samples.
    fn count_tasks(&self, query: &Query) -> Result<(u64, u64)> {
        let (mut threads, mut processes) = (FxHashSet::default(), FxHashSet::default());
        let rows;
        if query.is_filtered() {
            let all = Query { limit: None, sort: None, ..query.clone() };
            rows = self.table_by(&all, vec![Key::Host, Key::Pid, Key::Tid])?.rows;
            for row in &rows {
                if let [Value::Text(host), Value::Number(pid), Value::Number(tid)] = &row.keys[..] {
                    processes.insert((&**host, *pid));
                    threads.insert((&**host, *tid));
                }
            }
        } else {
            // Only those with samples are defined, so no sample need be read.
            for Source { run, processes: own_processes, threads: own_threads, .. } in &self.sources {
                processes.extend(own_processes.values().map(|process| (&*run.host, u64::from(process.pid))));
                threads.extend(own_threads.values().map(|thread| (&*run.host, u64::from(thread.tid))));
            }
        }
        // An import without ids has zeros.
        let count = |ids: FxHashSet<(&str, u64)>| ids.iter().filter(|id| id.1 != 0).count() as u64;
        Ok((count(threads), count(processes)))
    }

    /// What every reader should say first: why this is not the whole recording.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (index, file) in self.files.iter().enumerate() {
            let parts = || self.parts.iter().filter(|part| part.file == index);
            let unfinished = parts().filter(|part| part.is_unfinished);
            let unfinished: Vec<_> = unfinished.map(|part| &*self.sources[part.source].run.host).collect();
            let path = file.path.display();
            warnings.push(match &file.flaw {
                Some(Flaw::Damaged { at, cause }) => format!(
                    "{path} is damaged at byte {at} of {} ({cause}), and only what comes before is shown. \
                     Copy it again from where it was made, or collect it again.",
                    file.size()
                ),
                None if unfinished.is_empty() => continue,
                None if file.being_written => format!("{path} is still being written. This shows it so far."),
                None if unfinished.len() < parts().count() => {
                    format!("The recording did not finish on {}. What arrived is shown.", unfinished.join(", "))
                }
                _ => format!("{path} is cut off: the recording or a copy of it did not finish. What came before the cut is shown."),
            });
        }
        if let Some([one, other]) =
            self.overlap.map(|files| files.map(|file| self.files[file].path.display()))
        {
            warnings.push(format!(
                "{one} and {other} hold the same time of one recording, so that time counts twice. Read one at a time."
            ));
        }
        warnings
    }

    fn locate_leaves(&self, leaves: &Leaves, no_inline: bool) -> Result<Vec<(Location, u64)>> {
        let inlined = if no_inline { Inlined::None } else { Inlined::Innermost };
        let jobs: Vec<_> = leaves.frames.chunks(1024).collect();
        let parts = parallel::fold(
            &jobs,
            || (Locator::new(self), Vec::new()),
            |(locator, located), frames| {
                for &(frame, weight) in *frames {
                    locator.locate(leaves.segment, frame, inlined, |location| {
                        located.push((
                            Location { address: None, inlined: false, start_line: 0, ..location },
                            weight,
                        ));
                    });
                }
                Ok(())
            },
        )?;
        let empty =
            StackEnd::ALL.into_iter().zip(leaves.roots).filter(|pair| pair.1 > 0).map(|(end, weight)| {
                (
                    self.names.marker(if matches!(end, StackEnd::Complete | StackEnd::Unstated) {
                        NO_STACK
                    } else {
                        CUT_STACK
                    }),
                    weight,
                )
            });
        Ok(parts.into_iter().flat_map(|part| part.1).chain(empty).collect())
    }

    fn hot_functions<'a>(
        &'a self,
        by_location: &FxHashMap<Location, u64>,
        limit: usize,
    ) -> Vec<HotFunction<'a>> {
        let mut functions = FxHashMap::<FunctionKey, (u64, u64, &Location)>::default();
        for (location, &weight) in by_location {
            let (sum, most, hottest) =
                functions.entry((location.function, location.module)).or_insert((0, 0, location));
            add(sum, weight);
            if location.line > 0 && (weight, hottest.line) > (*most, location.line) {
                (*most, *hottest) = (weight, location);
            }
        }
        let mut hot = Vec::from_iter(
            functions.into_values().map(|(own, _, location)| (own, self.names.place(location))),
        );
        hot.sort_unstable_by_key(|(own, place)| (Reverse(*own), place.function, place.module));
        let describe = |(own, place): (u64, Place<'a>)| HotFunction {
            function: place.function,
            module: place.module,
            own,
            hottest_line: place.file.filter(|_| place.line > 0).map(|file| (file, place.line)),
            is_own: self.owner_of(&place) == Owner::Program,
        };
        hot.into_iter().take(limit).map(describe).collect()
    }

    fn missing_symbols(&self, by_location: &FxHashMap<Location, u64>, total: u64) -> Vec<MissingSymbols<'_>> {
        let mut hidden = BTreeMap::new();
        for (location, &weight) in by_location.iter().filter(|entry| entry.0.unnamed) {
            add(hidden.entry(self.names.place(location).module).or_default(), weight);
        }
        let mut missing: Vec<_> = (hidden.into_iter())
            .filter(|entry| entry.1 as f64 >= HIDDEN_SHARE * total as f64)
            // Regions and calls already say what that time is.
            .filter(|entry| !self.has_hpc() || matches!(Layer::of(entry.0), Layer::Program | Layer::System))
            .map(|(module, hidden)| {
                let mut files = self.modules.iter().filter(|info| info.name == module);
                MissingSymbols {
                    module,
                    hidden,
                    advice: files.find_map(|info| info.status.as_ref()?.advice.as_deref()),
                }
            })
            .collect();
        missing.sort_by_key(|missing| Reverse(missing.hidden));
        missing
    }
}

fn trust_in_total(metric: &Metric, total: &Weight, query: &Query) -> Trust {
    match total.trust {
        // No process was at its peak within the time filter, and no lower level has stacks.
        _ if metric.aggregation == Aggregation::Peak && query.time_filter.is_some() && total.total == 0 => {
            Trust::Uncounted
        }
        // The functions that were not counted add to it too.
        Trust::Plain | Trust::Estimate { .. } if metric.role == Role::Sparse => Trust::LowerBound,
        // Every allocation is counted, and only their division among stacks is estimated.
        Trust::Estimate { .. }
            if [ALLOC_BYTES, ALLOC_COUNT].contains(&&*metric.name) && !query.is_filtered() =>
        {
            Trust::Plain
        }
        trust => trust,
    }
}

fn leaves<'a>(selection: &Selection<'a>, segment: &'a Segment) -> Result<Leaves<'a>> {
    const ROOTS: usize = StackEnd::ROOTS as usize;
    let stacks = segment.stacks(selection.profile)?;
    let ends = stacks.ends();
    let totals = vec![0; selection.metrics.len()];
    let mut leaves =
        Leaves { segment, totals, ends: [0; ROOTS], inferred: 0, frames: Vec::new(), roots: [0; ROOTS] };
    // Each stack's weight and samples lie together, so that a sample costs one miss of the CPU's cache.
    let mut sums = vec![[0; 2]; ends.len()];
    selection.scan(segment, &segment.blocks, |batch| {
        let (ids, values, inferred) =
            (batch.stacks(ends.len())?, batch.values(0)?, batch.column(Field::InferredFrames)?);
        for (row, &id) in ids.iter().enumerate() {
            let [weight, samples] = &mut sums[id as usize];
            add(weight, values.get(row));
            *samples += 1;
        }
        if !matches!(*inferred, Column::Constant(0)) {
            let counts =
                |row: &usize| inferred.get(*row) > 0 && ends[ids[*row] as usize] == StackEnd::Complete;
            leaves.inferred += (0..ids.len()).filter(counts).count() as u64;
        }
        for (metric, total) in leaves.totals.iter_mut().enumerate() {
            add(total, batch.sum(metric)?);
        }
        Ok::<_, crate::Error>(())
    })?;
    for (end, [_, samples]) in ends.iter().zip(&sums).filter(|pair| pair.1[1] > 0) {
        leaves.ends[*end as usize] += samples;
    }
    leaves.roots = std::array::from_fn(|root| sums[root][0]);
    let mut by_frame = vec![0; stacks.frames.len()];
    for (node, &[weight, _]) in stacks.nodes.iter().zip(&sums[ROOTS..]).filter(|pair| pair.1[0] > 0) {
        add(&mut by_frame[node.frame.0 as usize], weight);
    }
    leaves.frames = stacks.frames.iter().copied().zip(by_frame).filter(|pair| pair.1 > 0).collect();
    // In order of address, so that each function is demangled by one worker.
    leaves.frames.sort_unstable_by_key(|pair| pair.0);
    Ok(leaves)
}
