//! Builds a [`Profile`] from the records and names of its files.

use std::collections::BTreeMap;
use std::path::Path;

use farprof_wire::*;
use rustc_hash::FxHashMap;

use crate::latency::SlowLabels;
use crate::levels::Level;
use crate::segment::Segment;
use crate::{Mark, ModuleInfo, Part, Profile, Result, ResultFile, Source, Window, parallel};

/// Room for about 60 million stack nodes. Segments past that are unpacked each time they are needed.
const STACK_BUDGET: usize = 512 << 20;
/// Of where one module's names were looked for.
const MAX_LISTED_PLACES: usize = 200;

/// By [`Module::build`]. Other modules are known by their id in their source.
type ModuleIndex = FxHashMap<(Vec<u8>, String), usize>;

/// Keeps `keys` sorted, with each once.
pub(crate) fn list_key(keys: &mut Vec<String>, key: &str) {
    if let Err(place) = keys.binary_search_by(|known| known.as_str().cmp(key)) {
        keys.insert(place, key.to_owned());
    }
}

impl Profile {
    /// Opens results as one profile. A file that is cut off or damaged is read up to that point:
    /// [`Profile::warnings`] says so.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut profile = Self { stack_budget: STACK_BUDGET.into(), ..Self::default() };
        for path in paths {
            profile.add_file(ResultFile::open(path.as_ref())?);
        }
        profile.read_definitions()?;
        profile.name_regions();
        profile.list_metrics()?;
        profile.name_data()?;
        // A filter that works on one result of an analysis must work on the next.
        if profile.metric(io::IO_BYTES).is_some() {
            list_key(&mut profile.label_keys, io::IO_STACK);
        }
        profile.align_times()?;
        profile.join_parts();
        for segment in &mut profile.segments {
            let part = &profile.parts[segment.part];
            if !part.level_snapshots.is_empty() {
                segment.drop_replaced(&profile.files[part.file], &part.level_snapshots);
            }
        }
        for source in &mut profile.sources {
            source.levels = Level::all_of(std::mem::take(&mut source.gauges), &source.covered);
        }
        profile.gather_trees()?;
        profile.set_slow_limits()?;
        Ok(profile)
    }

    fn add_file(&mut self, file: ResultFile) {
        let mut sources = BTreeMap::<u16, BTreeMap<u32, Segment>>::new();
        for (index, chunk) in file.chunks().enumerate() {
            sources.entry(chunk.source).or_default().entry(chunk.segment).or_default().add(chunk.kind, index);
        }
        for segments in sources.into_values() {
            let first = segments.keys().find(|number| **number != RUN_SEGMENT);
            let lacks_early_segments = first.is_some_and(|first| *first > RUN_SEGMENT + 1);
            for mut segment in segments.into_values() {
                (segment.index, segment.source) = (self.segments.len(), self.sources.len());
                segment.part = self.parts.len();
                self.segments.push(segment);
            }
            self.parts.push(Part { file: self.files.len(), source: self.sources.len(), ..Part::default() });
            self.sources.push(Source { file: self.files.len(), lacks_early_segments, ..Source::default() });
        }
        self.files.push(file);
    }

    fn read_definitions(&mut self) -> Result<()> {
        let mut modules = ModuleIndex::default();
        for first in (0..self.segments.len()).step_by(parallel::MAX_WORKERS) {
            // Nearly every query needs the stacks, and one segment alone would leave a core idle.
            let jobs: Vec<_> = (first..self.segments.len())
                .take(parallel::MAX_WORKERS)
                .flat_map(|index| [(index, false), (index, true)])
                .filter(|&(_, stacks)| !stacks || first == 0)
                .collect();
            let decoded = parallel::map(&jobs, |&(index, stacks)| match stacks {
                true => self.segments[index].stacks(self).map(|_| None),
                false => Ok(Some((index, self.segments[index].definitions(self)?))),
            })?;
            for (index, (records, names)) in decoded.into_iter().flatten() {
                for (chunk, record) in records {
                    if let Record::Snapshot(series) = record {
                        let last =
                            self.parts[self.segments[index].part].level_snapshots.entry(series).or_default();
                        *last = last.end..chunk;
                    }
                    self.add_record(index, record, &mut modules)?;
                }
                for names in names {
                    if let Some(&module) = self.parts[self.segments[index].part].modules.get(&names.module) {
                        self.names.add(module, self.modules[module].module.kind, index, names);
                    }
                }
            }
        }
        Ok(())
    }

    fn add_record(&mut self, segment: usize, record: Record, known_modules: &mut ModuleIndex) -> Result<()> {
        let segment = &mut self.segments[segment];
        let (source, part) = (&mut self.sources[segment.source], &mut self.parts[segment.part]);
        match record {
            Record::Run(run) => source.run = run,
            Record::Machine(machine) => source.machine = Some(machine),
            Record::Started { unix_ns } => source.started_unix_ns = Some(unix_ns),
            Record::Method(method) => source.method = Some(method),
            Record::Filtered => source.is_filtered_copy = true,
            Record::Note(note) => source.notes.push(note),
            Record::Mark { time, name } => segment.marks.push((time, name)),
            Record::Paused { time, paused } => source.pauses.push((time, paused)),
            Record::Counter(counter) => source.counters.push(counter),
            Record::Source(text) => self.source_texts.push((segment.source, text)),
            Record::ProgramEnded(end) => source.program_end = Some(end),
            Record::End { time } => source.end = Some(time),
            Record::Process(id, process) => drop(source.processes.insert(id, process)),
            Record::Thread(id, thread) => drop(source.threads.insert(id, thread)),
            Record::Series(id, series) => drop(part.series.insert(id, series)),
            Record::SegmentStart { time } => segment.start = Some(time),
            Record::Identity(..) | Record::SourceWanted(_) | Record::Snapshot(_) => {}
            Record::Format1Series(..) | Record::Format1Gauge(_) | Record::Recalled { .. } => {}
            Record::Ranks(ranks) => source.job_ranks = Some(ranks),
            Record::VectorBits(bits) => source.vector_bits = Some(bits),
            Record::LinedCode(id, address) => {
                if let Some(&module) = part.modules.get(&id) {
                    self.modules[module].lined_code.insert(address);
                }
            }
            Record::TopDown(tree) => source.tree = Some(tree.into()),
            Record::Counted(reading) => source.readings.push(reading),
            Record::Gauge(gauge) => source.gauges.push(gauge),
            Record::Loss { kind, count, .. } => {
                let lost = source.losses.entry(kind).or_default();
                *lost = lost.saturating_add(count);
            }
            Record::Labels(id, mut labels) => {
                segment.slow_labels.extend(SlowLabels::split(&mut labels).map(|slow| (id, slow)));
                for (key, _) in &labels {
                    list_key(&mut self.label_keys, key);
                    if self.label_keys.len() > MAX_METRICS {
                        return Err(self.files[source.file].error(FormatError::OverLimit("keys of labels")));
                    }
                }
                segment.labels.insert(id, labels);
            }
            Record::Module(id, module) => {
                if part.modules.get(&id).is_some_and(|&known| self.modules[known].module == module) {
                    return Ok(());
                }
                let file_name = module.path.rsplit('/').next().filter(|_| module.kind != ModuleKind::Marker);
                let name = file_name.filter(|name| !name.is_empty()).unwrap_or(&module.path).to_owned();
                let mut index = self.modules.len();
                if let Some(build) = module.build() {
                    index = *known_modules.entry(build).or_insert(index);
                }
                if index == self.modules.len() {
                    let code = BTreeMap::new();
                    self.modules.push(ModuleInfo {
                        module,
                        name,
                        status: None,
                        code,
                        lined_code: Default::default(),
                        architecture: None,
                        source: segment.source,
                    });
                }
                part.modules.insert(id, index);
            }
            Record::SymbolStatus(id, status) => {
                if let Some(&module) = part.modules.get(&id) {
                    merge_status(self.modules[module].status.get_or_insert_default(), status);
                }
            }
            Record::Architecture(id, architecture) => {
                if let Some(&module) = part.modules.get(&id) {
                    self.modules[module].architecture = Some(architecture);
                }
            }
            Record::Code { module, address, bytes } => {
                if let Some(&module) = part.modules.get(&module) {
                    self.modules[module].code.insert(address, bytes);
                }
            }
        }
        Ok(())
    }

    fn list_metrics(&mut self) -> Result<()> {
        for part in &self.parts {
            let series: BTreeMap<_, _> = part.series.iter().collect();
            for metric in series.values().flat_map(|series| &series.metrics) {
                if self.metrics.iter().all(|known| known.name != metric.name) {
                    self.metrics.push(metric.clone());
                }
                if self.metrics.len() > MAX_METRICS {
                    return Err(self.files[part.file].error(FormatError::OverLimit("metrics")));
                }
            }
        }
        self.companions = self.metrics.extract_if(.., |metric| metric.role == Role::Companion).collect();
        for metric in self.metrics.iter_mut().filter(|metric| metric.role == Role::Plain) {
            if [metric.variance(), metric.floor()].iter().any(|companion| self.companions.contains(companion))
            {
                metric.role = Role::Doubted;
            }
        }
        let method = self.sources.iter().find_map(|source| source.method.as_ref());
        self.metrics.sort_by_key(|metric| method.is_none_or(|method| method.default_metric != metric.name));
        Ok(())
    }

    fn align_times(&mut self) -> Result<()> {
        self.started_unix_ns = self.sources.iter().filter_map(|source| source.started_unix_ns).min();
        for source in &mut self.sources {
            source.offset =
                source.started_unix_ns.zip(self.started_unix_ns).map_or(0, |(own, zero)| own - zero);
            let gauges = source.gauges.iter_mut().map(|gauge| &mut gauge.time);
            for time in
                gauges.chain(source.pauses.iter_mut().map(|pause| &mut pause.0)).chain(&mut source.end)
            {
                *time = time.saturating_add(source.offset);
            }
        }
        for segment in &mut self.segments {
            let source = &self.sources[segment.source];
            self.marks.extend(segment.marks.drain(..).map(|(time, name)| Mark {
                time: time.saturating_add(source.offset),
                name,
                host: source.run.host.clone(),
            }));
        }
        self.marks.sort_by_key(|mark| mark.time);

        let mut extent = Window::NOTHING;
        for segments in self.segments.chunk_by(|a, b| a.part == b.part) {
            let index = segments[0].part;
            let window = self.window_of(&self.sources[index], segments)?;
            let (source, part) = (&mut self.sources[index], &mut self.parts[index]);
            // A target that could not be reached has a note that says why.
            part.is_unfinished = source.end.is_none() && (!source.never_started() || source.notes.is_empty());
            if segments.iter().any(|segment| !segment.blocks.is_empty()) || source.end.is_some() {
                // Version 0.1.0 said this of a lone target in every rotation's first result.
                source.notes.retain(|note| *note != Note::not_started());
            }
            if !source.never_started() {
                (part.window, extent) = (window, extent.union(window));
                source.covered.push(window);
            }
        }
        self.extent = Window { begin: extent.begin.min(extent.end), end: extent.end };
        Ok(())
    }

    /// From the start of the first segment that was kept, to the end of what was recorded.
    fn window_of(&self, source: &Source, segments: &[Segment]) -> Result<Window> {
        let mut sampled = segments.iter().filter(|segment| !segment.blocks.is_empty());
        let stated = segments.iter().find_map(|segment| segment.start);
        let begin = match (stated, sampled.clone().next()) {
            (Some(start), _) if source.lacks_early_segments => start.saturating_add(source.offset),
            (None, Some(first)) if source.lacks_early_segments => first.extent(self)?.begin,
            _ => source.offset,
        };
        let last_reading = source.gauges.iter().map(|gauge| gauge.time).max().unwrap_or(0);
        let end = match (source.end, sampled.next_back()) {
            (Some(end), _) => end,
            (None, Some(last)) => last.extent(self)?.end.max(last_reading).max(begin),
            (None, None) => last_reading.max(begin),
        };
        Ok(Window { begin, end })
    }
}

fn merge_status(best: &mut SymbolStatus, new: SymbolStatus) {
    if new.level >= best.level {
        (best.level, best.advice) = (new.level, new.advice);
    }
    for (places, new_places) in [(&mut best.found, new.found), (&mut best.searched, new.searched)] {
        for place in new_places {
            if places.len() < MAX_LISTED_PLACES && !places.contains(&place) {
                places.push(place);
            }
        }
    }
}
