//! Keeps the symbols that a target has sent, so that it need not send them again in the next run.
//!
//! Invariant: the result gets every symbol as the target would have sent it, so it is complete by itself.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Once;

use farprof_log::Logged;
use farprof_session::{invalid, records_of};
use farprof_symbols::SegmentNames;
use farprof_wire::collector::{Ascending, KnownSymbols};
use farprof_wire::{ChunkKind, Decoded, ModuleId, Record, SealedChunk, SegmentDecoder, Symbol, link};

use crate::cache;

/// Each costs every later run two bytes of upload.
const MAX_SYMBOLS: usize = 32 << 10;
const MAX_NAME_BYTES: usize = 16 << 20;
/// The symbolizer's table in a segment is zero, `finalize` has one, and runtimes start at eight.
const NAMES_TABLE: u8 = 2;

/// By the symbolizer's key of their file. Each list is sorted.
type Symbols = BTreeMap<u64, Vec<Symbol>>;

pub struct SymbolCache {
    file: PathBuf,
    known: Symbols,
    /// Those of this run, by key and start, and how many bytes their names take.
    used: (BTreeMap<(u64, u64), Symbol>, usize),
    keys: HashMap<ModuleId, u64>,
    /// What reads and writes the names of the newest segment.
    segment: (SegmentDecoder, SegmentNames),
}

impl SymbolCache {
    /// Opens what earlier runs of `program` on `target` have left. Only the same agent's names are taken.
    pub fn open(target: &str, program: Option<&[u8]>) -> Self {
        let mut name = DefaultHasher::new();
        (target, program, Vec::from_iter(crate::embedded::AGENTS.iter().map(|agent| agent.hash)))
            .hash(&mut name);
        let directory = cache::of_user().join("farprof/symbols");
        static PRUNED: Once = Once::new();
        PRUNED.call_once(|| cache::prune(&directory));
        Self::at(directory.join(format!("{:016x}/symbols", name.finish())))
    }

    fn at(file: PathBuf) -> Self {
        let known = File::open(&file).and_then(link::receive).ok_or_log("read the symbols of earlier runs");
        let (used, keys, decoder) = Default::default();
        Self {
            file,
            known: known.unwrap_or_default(),
            used,
            keys,
            segment: (decoder, SegmentNames::new(0, NAMES_TABLE)),
        }
    }

    /// What to tell the target.
    pub fn offer(&self) -> Vec<KnownSymbols> {
        let offer = |(&key, symbols): (&u64, &Vec<Symbol>)| KnownSymbols {
            key,
            starts: Ascending::new(symbols.iter().map(|symbol| symbol.start)),
        };
        self.known.iter().map(offer).collect()
    }

    /// Gives what to store in place of one of the target's chunks.
    pub fn complete(&mut self, sealed: SealedChunk) -> io::Result<Vec<SealedChunk>> {
        let chunk = sealed.parse().map_err(invalid)?;
        let records = records_of(&chunk)?;
        let is_recall = matches!(records.first(), Some(Record::Recalled { .. }));
        if !is_recall {
            // What cannot be decoded from here on has a runtime's frames, and no file's symbols.
            if (chunk.kind, chunk.segment) == (ChunkKind::Names, self.segment.1.segment)
                && let Ok(Decoded::Names(modules)) = self.segment.0.decode(&chunk)
            {
                modules.iter().for_each(|names| self.note_use(names.module, &names.symbols));
            }
            return Ok(vec![sealed]);
        }
        if chunk.segment != self.segment.1.segment {
            self.segment = (SegmentDecoder::default(), SegmentNames::new(chunk.segment, NAMES_TABLE));
        }
        for record in records {
            let Record::Recalled { module, key, places } = record else { continue };
            let known = self.known.get(&key).map_or(&[][..], Vec::as_slice);
            let symbols: Option<Vec<_>> =
                places.iter().map(|place| known.get(place as usize).cloned()).collect();
            let symbols = symbols.filter(|symbols| symbols.len() <= known.len());
            let symbols = symbols
                .ok_or(io::Error::new(ErrorKind::InvalidData, "it refers to a symbol that it never sent"))?;
            self.keys.insert(module, key);
            self.note_use(module, &symbols);
            self.segment.1.add_names(module, symbols, Vec::new());
        }
        Ok(self.segment.1.take())
    }

    fn note_use(&mut self, module: ModuleId, symbols: &[Symbol]) {
        let (Some(&key), (used, bytes)) = (self.keys.get(&module), &mut self.used) else { return };
        // A symbol with no name is as cheap to send as to refer to.
        for (symbol, name) in symbols.iter().filter_map(|symbol| Some((symbol, symbol.name.as_ref()?))) {
            if used.len() < MAX_SYMBOLS
                && *bytes < MAX_NAME_BYTES
                && used.insert((key, symbol.start), symbol.clone()).is_none()
            {
                *bytes += name.len();
            }
        }
    }

    /// Keeps the symbols of this run, and as many earlier ones of the same files as there is room for.
    pub fn save(mut self) -> io::Result<()> {
        for (module, key) in self.keys.clone() {
            let earlier = self.known.remove(&key).unwrap_or_default();
            self.note_use(module, &earlier);
        }
        let mut symbols = Symbols::new();
        for ((key, _), symbol) in self.used.0 {
            symbols.entry(key).or_default().push(symbol);
        }
        let Some(directory) = self.file.parent().filter(|_| !symbols.is_empty()) else { return Ok(()) };
        fs::create_dir_all(directory)?;
        let draft = tempfile::NamedTempFile::new_in(directory)?;
        link::send(&draft, &symbols)?;
        Ok(draft.persist(&self.file).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// Sends the symbols at `starts` as a symbolizer would. Gives the names in the result, and the bytes on the link.
    fn run(file: &Path, key: u64, prefix: &str, starts: impl Iterator<Item = u64>) -> (Vec<String>, usize) {
        let symbol = |start: u64| {
            let name = format!("{prefix}{start}_{:x}", start.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            Symbol { start, size: 1, name: Some(name.into()), owner: None }
        };
        let (mut cache, mut target) = (SymbolCache::at(file.to_owned()), SegmentNames::new(1, 0));
        target.leave_out_known(ModuleId(3), key, &cache.offer());
        let symbols = Vec::from_iter(starts.map(symbol));
        target.add_names(ModuleId(3), symbols.clone(), Vec::new());
        let sent = target.take();
        let bytes = sent.iter().map(|chunk| chunk.0.len()).sum();
        let (mut decoder, mut stored) = (SegmentDecoder::default(), Vec::new());
        for chunk in sent.into_iter().flat_map(|chunk| cache.complete(chunk).unwrap()) {
            let Decoded::Names(mut names) = decoder.decode(&chunk.parse().unwrap()).unwrap() else {
                panic!()
            };
            stored.append(&mut names[0].symbols);
        }
        cache.save().unwrap();
        stored.sort_by_key(|symbol| symbol.start);
        assert_eq!(stored, symbols);
        (stored.iter().map(|symbol| symbol.name.as_deref().unwrap().to_owned()).collect(), bytes)
    }

    #[test]
    fn a_later_run_stores_the_same_symbols_for_fewer_bytes_unless_the_file_has_changed() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("entry/symbols");
        let (_, first) = run(&file, 7, "old", 1..1000);
        let (_, second) = run(&file, 7, "old", 20..1020);
        let (_, third) = run(&file, 7, "old", 1..1020);
        assert!(second * 10 < first && third < second, "{first} {second} {third}");
        let (names, _) = run(&file, 8, "new", 1..1000);
        assert!(names.iter().all(|name| name.starts_with("new")));
        fs::write(&file, "damaged").unwrap();
        assert_eq!(run(&file, 7, "old", 1..1000).1, first);
    }
}
