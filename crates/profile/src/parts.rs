//! Joins the parts of a recording, such as the results of a rotation, into one source.
//!
//! Invariant: a whole series reads as the one result that it would have been without rotation.

use std::collections::BTreeMap;
use std::ops::Range;

use farprof_wire::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Profile, Source, Window};

/// What one file holds of one source.
#[derive(Debug, Default)]
pub struct Part {
    /// An index into [`Profile::files`].
    pub file: usize,
    /// An index into [`Profile::sources`].
    pub source: usize,
    /// The time that it covers.
    pub window: Window,
    /// Whether it lacks its end, and nothing says why.
    pub(crate) is_unfinished: bool,
    pub(crate) series: FxHashMap<SeriesId, Series>,
    /// Indices into [`Profile::modules`].
    pub(crate) modules: FxHashMap<ModuleId, usize>,
    /// For each series that comes as snapshots, the chunks that hold the one that counts.
    pub(crate) level_snapshots: FxHashMap<SeriesId, Range<usize>>,
    /// Added to the ids of its threads, where another part has given them to other threads.
    pub(crate) first_thread: u32,
}

impl Part {
    /// Whether it says what was live, and so replaces what earlier parts said.
    fn has_levels(&self) -> bool {
        self.series.values().any(|series| series.aggregation() != Aggregation::Sum)
    }
}

impl Source {
    /// Whether this only stands, in a rotation's first result, for a target that came later.
    fn is_placeholder(&self) -> bool {
        self.notes.contains(&Note::not_started())
    }

    /// Takes in a later part's facts. Gives what to add to that part's ids of threads.
    fn absorb(&mut self, later: Source) -> u32 {
        let first_thread = self.absorb_tasks(later.processes, later.threads);
        for note in later.notes {
            if !self.notes.contains(&note) {
                self.notes.push(note);
            }
        }
        // Each part repeats the last pause or resumption before it.
        self.pauses.extend(later.pauses);
        self.pauses.sort_by_key(|pause| pause.0);
        self.pauses.dedup();
        for (kind, count) in later.losses {
            crate::weights::add(self.losses.entry(kind).or_default(), count);
        }
        self.counters.extend(later.counters);
        self.gauges.extend(later.gauges);
        self.readings.extend(later.readings);
        self.tree = later.tree.or(self.tree.take());
        self.covered.extend(later.covered);
        self.machine = later.machine.or(self.machine.take());
        self.vector_bits = later.vector_bits.or(self.vector_bits);
        self.method = later.method.or(self.method.take());
        self.is_filtered_copy |= later.is_filtered_copy;
        (self.file, self.end, self.program_end) = (later.file, later.end, later.program_end);
        first_thread
    }

    /// The results of a rotation agree on their ids. Exported copies of them each have their own.
    fn absorb_tasks(
        &mut self,
        processes: FxHashMap<ProcessId, Process>,
        threads: FxHashMap<ThreadId, Thread>,
    ) -> u32 {
        let process_agrees =
            |(id, new): (_, &Process)| self.processes.get(id).is_none_or(|old| old.pid == new.pid);
        let thread_agrees = |(id, new): (_, &Thread)| {
            self.threads.get(id).is_none_or(|old| (old.process, old.tid) == (new.process, new.tid))
        };
        let (mut first_process, mut first_thread) = (0, 0);
        if !processes.iter().all(process_agrees) || !threads.iter().all(thread_agrees) {
            first_process = self.processes.keys().max().map_or(0, |id| id.0.wrapping_add(1));
            first_thread = self.threads.keys().max().map_or(0, |id| id.0.wrapping_add(1));
        }
        let moved = |id: ProcessId| ProcessId(id.0.wrapping_add(first_process));
        for (id, process) in processes {
            self.processes.insert(moved(id), process);
        }
        for (id, thread) in threads {
            let thread = Thread { process: moved(thread.process), ..thread };
            self.threads.insert(ThreadId(id.0.wrapping_add(first_thread)), thread);
        }
        first_thread
    }

    fn note_gaps(&mut self) {
        let gaps: Vec<_> = self.covered.windows(2).filter(|pair| pair[0].end < pair[1].begin).collect();
        let Some(first) = gaps.first() else { return };
        let [begin, end] = [first[0].end, first[1].begin].map(|time| time as f64 / 1e9);
        let more = if gaps.len() > 1 { format!(", and in {} later gaps", gaps.len() - 1) } else { "".into() };
        let text = format!("These results lack what was recorded from {begin:.3} s to {end:.3} s{more}.");
        self.notes.push(Note { doubt: Doubt::Totals, text });
    }
}

impl Profile {
    /// Until now each part has been a source of its own, with the same index.
    pub(crate) fn join_parts(&mut self) {
        let recordings = self.recordings();
        let mut apart: Vec<Source> = std::mem::take(&mut self.sources);
        for parts in recordings {
            let mut source = std::mem::take(&mut apart[parts[0]]);
            for &part in &parts[1..] {
                let later = std::mem::take(&mut apart[part]);
                if later.is_placeholder() {
                    self.parts[part].is_unfinished = false;
                } else {
                    self.parts[part].first_thread = source.absorb(later);
                }
            }
            let newest = parts.iter().rposition(|part| self.parts[*part].has_levels()).unwrap_or(0);
            for &part in &parts[..newest] {
                self.parts[part].level_snapshots.values_mut().for_each(|chunks| *chunks = 0..0);
            }
            for &part in &parts {
                self.parts[part].source = self.sources.len();
            }
            source.note_gaps();
            self.sources.push(source);
        }
        let indices = (self.segments.iter_mut().map(|segment| &mut segment.source))
            .chain(self.modules.iter_mut().map(|module| &mut module.source))
            .chain(self.source_texts.iter_mut().map(|text| &mut text.0));
        for index in indices {
            *index = self.parts[*index].source;
        }
    }

    /// The parts of each recording in order of time, then its placeholder.
    fn recordings(&mut self) -> Vec<Vec<usize>> {
        let (sources, parts) = (&self.sources, &self.parts);
        let (placeholders, mut others): (Vec<usize>, Vec<usize>) =
            (0..parts.len()).partition(|part| sources[*part].is_placeholder());
        others.sort_by_key(|part| parts[*part].window.begin);

        let mut recordings = Vec::<Vec<usize>>::new();
        // A target and the nanosecond at which it started tell one recording from all others.
        let mut known = BTreeMap::<(&str, u64), usize>::new();
        for part in others {
            let key = sources[part].started_unix_ns.map(|start| (&*sources[part].run.host, start));
            if let Some(&recording) = key.and_then(|key| known.get(&key)) {
                let last = recordings[recording][recordings[recording].len() - 1];
                if parts[last].window.end <= parts[part].window.begin {
                    recordings[recording].push(part);
                    continue;
                }
                // Filtered copies can hold different samples of the same time.
                if !sources[last].is_filtered_copy || !sources[part].is_filtered_copy {
                    self.overlap.get_or_insert([parts[last].file, parts[part].file]);
                }
            }
            known.extend(key.map(|key| (key, recordings.len())));
            recordings.push(vec![part]);
        }
        for part in placeholders {
            match recordings.iter_mut().find(|known| sources[known[0]].run == sources[part].run) {
                Some(recording) => recording.push(part),
                None => recordings.push(vec![part]),
            }
        }
        recordings.sort_by_key(|parts| parts.iter().min().copied());
        recordings
    }

    /// How many different targets, or ranks, the sources have.
    pub fn host_count(&self) -> usize {
        self.sources.iter().map(|source| &source.run.host).collect::<FxHashSet<_>>().len()
    }

    /// Every kind of sample. One may be listed many times.
    pub fn series(&self) -> impl Iterator<Item = &Series> {
        self.parts.iter().flat_map(|part| part.series.values())
    }
}
