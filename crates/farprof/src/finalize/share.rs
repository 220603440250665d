//! Stores the names, hot code and source of a build once, however many of a result's targets ran it.
//!
//! Each target sends its own, so that losing one costs the others nothing. Readers pool them by build.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use anyhow::Result;
use farprof_profile::ResultFile;
use farprof_wire::*;

use crate::terminal::say;

/// Keeps a chunk within the format's limits.
const CHUNK_NAMES: usize = 16 << 10;

/// A source, and a segment or module of it.
type Key<T> = (u16, T);

#[derive(Default)]
struct Pool {
    /// A number for each build, and the number of each module that is one.
    numbers: HashMap<(Vec<u8>, String), usize>,
    builds: HashMap<Key<ModuleId>, usize>,
    codes: HashSet<(usize, u64)>,
    texts: HashSet<SourceText>,
    /// Source files that differ between targets. Each target keeps its own.
    disputed: HashSet<String>,
    /// Each build's names, with the first segment that had any.
    names: BTreeMap<usize, (Key<u32>, ModuleNames)>,
    chunks: Vec<SealedChunk>,
}

/// Call it on a result that nothing appends to any more. A failure leaves it as it was.
pub fn share_builds(path: &Path) {
    let share = || {
        let file = ResultFile::open(path)?;
        let sources: HashSet<u16> = file.chunks().map(|chunk| chunk.source).collect();
        if sources.len() < 2 || file.flaw.is_some() {
            return anyhow::Ok(());
        }
        let is_pooled = |chunk: &Chunk| matches!(chunk.kind, ChunkKind::Names);
        let mut pool = Pool {
            disputed: disputed_paths(file.chunks().filter(|chunk| !is_pooled(chunk)))?,
            ..Pool::default()
        };
        super::replace(file, |file, write| {
            for chunk in file.chunks().filter(|chunk| !is_pooled(chunk)) {
                match pool.without_repeats(&chunk)? {
                    Some(smaller) => write(&smaller.0)?,
                    None => write(chunk.bytes())?,
                }
            }
            pool.take_names(file.chunks().filter(is_pooled).collect())?;
            pool.chunks.iter().try_for_each(|chunk| write(&chunk.0))
        })
    };
    if let Err(error) = share() {
        say(format_args!("{} keeps each target's own copy of its names: {error:#}", path.display()));
    }
}

fn disputed_paths<'a>(chunks: impl Iterator<Item = Chunk<'a>>) -> Result<HashSet<String>> {
    let mut texts = HashSet::new();
    for chunk in chunks {
        for record in farprof_session::records_of(&chunk)? {
            if let Record::Source(text) = record {
                texts.insert(text);
            }
        }
    }
    Ok(SourceText::disputed_paths(&texts).into_iter().map(str::to_owned).collect())
}

impl Pool {
    /// `None` if the chunk has no record that an earlier one had.
    fn without_repeats(&mut self, chunk: &Chunk) -> Result<Option<SealedChunk>> {
        let mut records = farprof_session::records_of(chunk)?;
        let count = records.len();
        records.retain(|record| match record {
            Record::Module(id, module) => {
                if let Some(build) = module.build() {
                    let next = self.numbers.len();
                    self.builds.insert((chunk.source, *id), *self.numbers.entry(build).or_insert(next));
                }
                true
            }
            Record::Code { module, address, .. } => self
                .builds
                .get(&(chunk.source, *module))
                .is_none_or(|build| self.codes.insert((*build, *address))),
            Record::Source(text) => self.disputed.contains(&text.path) || self.texts.insert(text.clone()),
            _ => true,
        });
        let smaller = || Record::seal(chunk.segment, &records).parse()?.with_source(chunk.source);
        Ok((records.len() < count).then(smaller).transpose()?)
    }

    fn take_names(&mut self, mut chunks: Vec<Chunk>) -> Result<()> {
        let place = |chunk: &Chunk| (chunk.source, chunk.segment);
        chunks.sort_by_key(place);
        for segment in chunks.chunk_by(|one, other| place(one) == place(other)) {
            let (here, mut decoder, mut own) = (place(&segment[0]), SegmentDecoder::default(), Vec::new());
            let mut grown = HashSet::new();
            for chunk in segment {
                let Decoded::Names(modules) = decoder.decode(chunk)? else { continue };
                for names in modules {
                    let Some(&build) = self.builds.get(&(here.0, names.module)) else {
                        own.push(names);
                        continue;
                    };
                    let empty = ModuleNames { module: names.module, ..ModuleNames::default() };
                    let (_, pooled) = self.names.entry(build).or_insert((here, empty));
                    pooled.symbols.extend(names.symbols);
                    pooled.lines.extend(names.lines);
                    grown.insert(build);
                }
            }
            // Later names replace earlier ones, and a stable sort keeps their order.
            for (_, (_, pooled)) in self.names.iter_mut().filter(|(build, _)| grown.contains(*build)) {
                pooled.symbols.sort_by_key(|symbol| symbol.start);
                pooled.symbols.dedup();
                pooled.lines.sort_by_key(|entry| entry.address);
                pooled.lines.dedup();
            }
            self.seal(here, &own)?;
        }
        for (here, names) in std::mem::take(&mut self.names).into_values() {
            self.seal(here, &[names])?;
        }
        Ok(())
    }

    fn seal(&mut self, (source, segment): Key<u32>, modules: &[ModuleNames]) -> Result<()> {
        let mut encoder = NamesEncoder::new(segment, 0);
        for names in modules {
            let empty = || ModuleNames { module: names.module, ..ModuleNames::default() };
            let symbols = names
                .symbols
                .chunks(CHUNK_NAMES)
                .map(|part| ModuleNames { symbols: part.to_vec(), ..empty() });
            let lines =
                names.lines.chunks(CHUNK_NAMES).map(|part| ModuleNames { lines: part.to_vec(), ..empty() });
            for part in symbols.chain(lines) {
                self.chunks.push(encoder.seal(&[part]).parse()?.with_source(source)?);
            }
        }
        Ok(())
    }
}
