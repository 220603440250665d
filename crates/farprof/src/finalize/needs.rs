//! What a result still lacks, and the tasks that may supply it.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use farprof_profile::ResultFile;
use farprof_symbols::{Answer, Sampled, Task};
use farprof_wire::*;

/// A source, and a segment or module of it.
type Key<T> = (u16, T);

#[derive(Default)]
struct Need {
    module: Option<Module>,
    identities: Vec<Identity>,
    status: SymbolStatus,
    /// The segments that hold it, each with the code of its hot functions.
    segments: BTreeMap<u32, Vec<(u64, Vec<u8>)>>,
}

/// Where tasks are done: on the host, or on a target.
pub struct Searcher<'a> {
    pub perform: &'a mut dyn FnMut(Task) -> Result<Answer>,
    /// Whether to note in the result where it looked in vain.
    pub records_misses: bool,
}

#[derive(Default)]
pub struct Needs {
    modules: BTreeMap<Key<ModuleId>, Need>,
    releases: BTreeMap<u16, String>,
    spans: Vec<Key<SourceSpan>>,
    texts: BTreeMap<String, Vec<SourceText>>,
    /// To be appended to the result.
    pub additions: Vec<SealedChunk>,
    /// The paths of the modules that have gained names or lines.
    pub improved: Vec<String>,
    pub added_sources: bool,
}

impl Needs {
    /// Reads only records, so that a result that lacks nothing costs next to nothing.
    pub fn of(file: &ResultFile) -> Result<Self> {
        let mut needs = Self::default();
        for chunk in file.chunks().filter(|chunk| chunk.kind == ChunkKind::Records) {
            if let Decoded::Records(records) = file.decode(&mut SegmentDecoder::default(), &chunk)? {
                records.into_iter().for_each(|record| needs.learn(chunk.source, chunk.segment, record));
            }
        }
        Ok(needs)
    }

    fn learn(&mut self, source: u16, segment: u32, record: Record) {
        match record {
            Record::Machine(machine) => drop(self.releases.insert(source, machine.kernel)),
            Record::SourceWanted(span) => self.spans.push((source, span)),
            Record::Source(text) => self.texts.entry(text.path.clone()).or_default().push(text),
            Record::Module(id, module) => {
                let need = self.modules.entry((source, id)).or_default();
                need.module = Some(module);
                need.segments.entry(segment).or_default();
            }
            Record::Identity(id, identity) => {
                let known = &mut self.modules.entry((source, id)).or_default().identities;
                known.retain(|known| known.owner != identity.owner);
                known.push(identity);
            }
            Record::SymbolStatus(id, status) => {
                let best = &mut self.modules.entry((source, id)).or_default().status;
                if status.level >= best.level {
                    *best = status;
                }
            }
            Record::Code { module, address, bytes } => {
                let need = self.modules.entry((source, module)).or_default();
                need.segments.entry(segment).or_default().push((address, bytes));
            }
            _ => {}
        }
    }

    /// The paths of the modules that still have no more than their exports' names.
    pub fn unnamed(&self) -> impl Iterator<Item = &str> {
        let lacking = self.modules.values().filter(|need| need.status.level < SymbolLevel::Symbols);
        let modules =
            lacking.filter_map(|need| need.module.as_ref()).filter(|module| module.kind == ModuleKind::Elf);
        modules.map(|module| module.path.as_str()).filter(|path| !path.starts_with('['))
    }

    pub fn search_modules(
        &mut self,
        file: &ResultFile,
        searcher: &mut Searcher<'_>,
        wants: impl Fn(&Module) -> bool,
    ) -> Result<()> {
        let mut sampled = None;
        for key in Vec::from_iter(self.modules.keys().copied()) {
            let (need, (source, id)) = (&self.modules[&key], key);
            let is_nameable = |module: &Module| matches!(module.kind, ModuleKind::Elf | ModuleKind::Kernel);
            let Some(module) = need.module.clone().filter(|module| is_nameable(module) && wants(module))
            else {
                continue;
            };
            let (old, segments) = (need.status.clone(), need.segments.clone());
            let is_kernel = module.kind == ModuleKind::Kernel;
            if old.level == SymbolLevel::Lines && old.advice.is_none() && !is_kernel {
                continue;
            }
            let (path, release) =
                (module.path.clone(), self.releases.get(&source).cloned().unwrap_or_default());
            let mut answer =
                (searcher.perform)(Task::Open { module, identities: need.identities.clone(), release })?;
            let has_new_files = answer.status.found.iter().any(|file| !old.found.contains(file));
            if answer.status.level > old.level || answer.status.level == SymbolLevel::Lines && has_new_files {
                let sampled = match &mut sampled {
                    Some(sampled) => sampled,
                    None => sampled.insert(self.sampled(file)?),
                };
                for (&segment, hot) in &segments {
                    let Some(own) = sampled.remove(&(key, segment)) else { continue };
                    answer = (searcher.perform)(Task::Name {
                        id,
                        segment,
                        sampled: Sampled { hot: hot.clone(), ..own },
                    })?;
                    self.add(source, &answer.chunks)?;
                }
                answer
                    .status
                    .found
                    .extend(old.found.iter().filter(|_| old.level == answer.status.level).cloned());
                self.improved.push(path);
            } else {
                let is_news = answer.status.searched.iter().any(|place| !old.searched.contains(place));
                if !(answer.met_other_build || searcher.records_misses && is_news) {
                    continue;
                }
                let mut status = old;
                answer.status.searched.retain(|place| !status.searched.contains(place));
                status.searched.extend(answer.status.searched);
                status.advice = answer.status.advice.filter(|_| answer.met_other_build).or(status.advice);
                answer.status = status;
            }
            if let Some(last) = segments.keys().next_back() {
                self.add(source, &[Record::seal(*last, &[Record::SymbolStatus(id, answer.status)])])?;
            }
        }
        Ok(())
    }

    pub fn search_sources(&mut self, searcher: &mut Searcher<'_>) -> Result<()> {
        let mut wanted = BTreeMap::<u16, Vec<SourceSpan>>::new();
        for (source, span) in &self.spans {
            let mut texts = self.texts.get(&span.path).into_iter().flatten();
            if !texts.any(|text| text.doubt.is_none() && text.first_line == span.first_line) {
                wanted.entry(*source).or_default().push(span.clone());
            }
        }
        for (source, spans) in wanted {
            self.add(source, &(searcher.perform)(Task::ReadSource(spans))?.chunks)?;
        }
        Ok(())
    }

    /// Takes chunks only if they decode, since those from a target could spoil the result.
    fn add(&mut self, source: u16, chunks: &[SealedChunk]) -> Result<()> {
        let mut decoder = SegmentDecoder::default();
        for chunk in chunks {
            let chunk = chunk.parse()?;
            let mut records = match decoder.decode(&chunk)? {
                Decoded::Records(records) => records,
                Decoded::Names(_) => {
                    self.additions.push(chunk.with_source(source)?);
                    continue;
                }
                _ => bail!("the target sent more than names"),
            };
            records.retain(|record| match record {
                Record::Source(text) => !self.texts.get(&text.path).is_some_and(|known| known.contains(text)),
                other => matches!(
                    other,
                    Record::SourceWanted(_) | Record::SymbolStatus(..) | Record::LinedCode(..)
                ),
            });
            if !records.is_empty() {
                self.additions.push(Record::seal(chunk.segment, &records).parse()?.with_source(source)?);
            }
            for record in records {
                self.added_sources |= matches!(&record, Record::Source(text) if !text.text.is_empty());
                self.learn(source, chunk.segment, record);
            }
        }
        Ok(())
    }

    /// The addresses of each module in each segment.
    fn sampled(&self, file: &ResultFile) -> Result<BTreeMap<(Key<ModuleId>, u32), Sampled>> {
        let mut segments = BTreeMap::<Key<u32>, Vec<Chunk<'_>>>::new();
        for chunk in file.chunks().filter(|chunk| matches!(chunk.kind, ChunkKind::Stacks | ChunkKind::Names))
        {
            segments.entry((chunk.source, chunk.segment)).or_default().push(chunk);
        }
        let mut sampled = BTreeMap::<_, Sampled>::new();
        for ((source, segment), chunks) in segments {
            let mut decoder = SegmentDecoder::default();
            for chunk in chunks {
                let Decoded::Names(names) = decoder.decode(&chunk)? else { continue };
                for names in names {
                    let module =
                        self.modules.get(&(source, names.module)).and_then(|need| need.module.as_ref());
                    if module.is_some_and(|module| module.kind == ModuleKind::Kernel) {
                        sampled
                            .entry(((source, names.module), segment))
                            .or_default()
                            .symbols
                            .extend(names.symbols);
                    }
                }
            }
            for frame in decoder.stacks.frames {
                sampled.entry(((source, frame.module), segment)).or_default().addresses.push(frame.address);
            }
        }
        Ok(sampled)
    }
}
