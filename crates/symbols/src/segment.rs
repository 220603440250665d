//! Gathers the names, code and source of one segment into chunks, sending each thing once.

use std::collections::BTreeMap;
use std::ops::Range;

use farprof_wire::collector::{Ascending, KnownSymbols};
use farprof_wire::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::source::{self, SourceFile};
use crate::{Lookup, Places};

/// How many addresses are looked up at once.
const BATCH_ADDRESSES: usize = 16 << 10;
/// These keep a chunk well within the format's limits.
const CHUNK_NAMES: usize = 48 << 10;
const CHUNK_RECORD_BYTES: usize = 1 << 20;
const MAX_SOURCE_BYTES: usize = 4 << 20;
/// How many addresses of a hot function are looked up to learn which lines it has, if its rows are unknown.
const MAX_PROBES: u64 = 8 << 10;

/// The source that a run has embedded so far.
#[derive(Default)]
pub struct SourceLog {
    spans: FxHashMap<String, Vec<(u32, u32)>>,
    bytes: usize,
}

impl SourceLog {
    fn is_new(&mut self, span: &SourceSpan) -> bool {
        let known = self.spans.entry(span.path.clone()).or_default();
        let is_new = !known.iter().any(|(first, last)| *first <= span.first_line && span.last_line <= *last);
        known.extend(is_new.then_some((span.first_line, span.last_line)));
        is_new
    }

    /// The text of each span, and the span itself where the right text may be elsewhere.
    pub fn read(&mut self, mut spans: Vec<SourceSpan>, places: &Places) -> Vec<Record> {
        spans.retain(|span| self.is_new(span));
        spans.sort_by(|a, b| a.path.cmp(&b.path));
        let mut records = Vec::new();
        for spans in spans.chunk_by(|a, b| a.path == b.path) {
            let file = SourceFile::find(&spans[0], places);
            for span in spans {
                let text = file.as_ref().map(|file| file.excerpt(span));
                let text = text.filter(|text| self.bytes + text.text.len() <= MAX_SOURCE_BYTES);
                self.bytes += text.as_ref().map_or(0, |text| text.text.len());
                let is_wanted = text.as_ref().is_none_or(|text| text.doubt.is_some());
                records.extend(is_wanted.then(|| Record::SourceWanted(span.clone())));
                records.extend(text.map(Record::Source));
            }
        }
        records
    }
}

/// What the host has of a module's symbols.
struct Known {
    key: u64,
    starts: Vec<u64>,
    /// The places in `starts` that it has yet to be told to store. `None` if there is nothing to tell it.
    recalled: Option<Vec<u64>>,
}

pub struct SegmentNames {
    pub segment: u32,
    encoder: NamesEncoder,
    sent: FxHashSet<(ModuleId, u64)>,
    known: BTreeMap<ModuleId, Known>,
    with_code: FxHashSet<ModuleId>,
    described: FxHashMap<ModuleId, Vec<Record>>,
    names: BTreeMap<ModuleId, ModuleNames>,
    pending_names: usize,
    records: Vec<Record>,
    pending_bytes: usize,
    chunks: Vec<SealedChunk>,
}

impl SegmentNames {
    /// `table` is as for [`NamesEncoder::new`].
    pub fn new(segment: u32, table: u8) -> Self {
        Self {
            segment,
            encoder: NamesEncoder::new(segment, table),
            sent: FxHashSet::default(),
            known: BTreeMap::new(),
            with_code: FxHashSet::default(),
            described: FxHashMap::default(),
            names: BTreeMap::new(),
            pending_names: 0,
            records: Vec::new(),
            pending_bytes: 0,
            chunks: Vec::new(),
        }
    }

    /// Where to add something that counts as `size` names.
    fn room(&mut self, module: ModuleId, size: usize) -> &mut ModuleNames {
        if self.pending_names + size > CHUNK_NAMES {
            self.seal();
        }
        self.pending_names += size;
        self.names.entry(module).or_insert_with(|| ModuleNames { module, ..Default::default() })
    }

    /// From now on the module's symbols that `host` lists under `key` are only referred to.
    pub fn leave_out_known(&mut self, module: ModuleId, key: u64, host: &[KnownSymbols]) {
        if self.known.get(&module).is_none_or(|known| known.key != key) {
            if self.known.contains_key(&module) {
                self.seal();
            }
            let starts = host.iter().filter(|known| known.key == key).flat_map(|known| known.starts.iter());
            self.known.insert(module, Known { key, starts: starts.collect(), recalled: Some(Vec::new()) });
        }
    }

    pub fn add_names(&mut self, module: ModuleId, mut symbols: Vec<Symbol>, lines: Vec<AddressLines>) {
        if let Some(Known { starts, recalled, .. }) = self.known.get_mut(&module) {
            symbols.retain(|symbol| {
                let place = starts.binary_search(&symbol.start);
                place.map(|place| recalled.get_or_insert_default().push(place as u64)).is_err()
            });
        }
        symbols.into_iter().for_each(|symbol| self.room(module, symbol.bulk()).symbols.push(symbol));
        for entry in lines {
            self.room(module, entry.frames.iter().map(SourceFrame::bulk).sum()).lines.push(entry);
        }
    }

    /// Names `addresses`, which are sorted.
    pub fn name(&mut self, module: ModuleId, lookup: &mut dyn Lookup, addresses: &[u64]) {
        lookup.prepare(addresses);
        for addresses in addresses.chunks(BATCH_ADDRESSES) {
            let is_new = |address: &&u64| {
                lookup.function(**address).is_some_and(|function| self.sent.insert((module, function.start)))
            };
            let symbols =
                addresses.iter().filter(is_new).filter_map(|address| lookup.symbol(*address)).collect();
            self.add_names(module, symbols, lookup.lines(addresses));
        }
    }

    /// Records the module's identity, and what was found for it, unless nothing has changed.
    pub fn describe(&mut self, module: ModuleId, identities: Vec<Identity>, status: SymbolStatus) {
        let identities = identities.into_iter().map(|identity| Record::Identity(module, identity));
        let records: Vec<_> = identities.chain([Record::SymbolStatus(module, status)]).collect();
        let known = self.described.insert(module, records.clone()).unwrap_or_default();
        self.records.extend(records.into_iter().filter(|record| !known.contains(record)));
    }

    pub fn add_code(&mut self, module: ModuleId, lookup: &dyn Lookup, address: u64, code: &[u8]) {
        if let Some(architecture) = lookup.architecture()
            && self.with_code.insert(module)
        {
            self.records.push(Record::Architecture(module, architecture.to_owned()));
        }
        self.records.push(Record::Code { module, address, bytes: code.to_vec() });
        self.pending_bytes += code.len();
        if self.pending_bytes >= CHUNK_RECORD_BYTES {
            self.seal();
        }
    }

    /// Names what a hot function's code refers to.
    pub fn name_callees(&mut self, module: ModuleId, lookup: &dyn Lookup, start: u64, code: &[u8]) {
        let mut callees = lookup.callees(start, code);
        callees.retain(|callee| self.sent.insert((module, callee.start)));
        self.add_names(module, callees, Vec::new());
    }

    /// Adds the lines of all of a hot function's instructions, and gives the source that it needs.
    /// `sampled` is sorted, has been named, and may reach beyond the function.
    pub fn add_lines(
        &mut self,
        module: ModuleId,
        lookup: &mut dyn Lookup,
        function: Range<u64>,
        sampled: &[u64],
    ) -> Vec<SourceSpan> {
        let inside = |bound: u64| sampled.partition_point(|address| *address < bound);
        let sampled = &sampled[inside(function.start)..inside(function.end)];
        let mut probes = lookup.line_starts(function.clone());
        let is_exact = !probes.is_empty();
        if !is_exact {
            let step = ((function.end - function.start) / MAX_PROBES).max(4);
            probes.extend(function.clone().step_by(step as usize));
        }
        probes.extend(sampled);
        probes.sort_unstable();
        probes.dedup();
        let lines = lookup.lines(&probes);
        let mut spans = source::spans(&lines, sampled);
        spans.iter_mut().for_each(|span| lookup.describe_source(span));
        if is_exact {
            let (mut found, mut last, mut changes) = (lines.into_iter().peekable(), Vec::new(), Vec::new());
            for address in probes {
                let frames = found.next_if(|entry| entry.address == address).unwrap_or_default().frames;
                if frames != last && (frames.is_empty() || sampled.binary_search(&address).is_err()) {
                    changes.push(AddressLines { address, frames: frames.clone() });
                }
                last = frames;
            }
            self.add_names(module, Vec::new(), changes);
            self.records.push(Record::LinedCode(module, function.start));
        }
        spans
    }

    /// Adds records about the whole run.
    pub fn add_run_records(&mut self, records: &[Record]) {
        self.chunks.extend((!records.is_empty()).then(|| Record::seal(RUN_SEGMENT, records)));
    }

    fn seal(&mut self) {
        let recalled = self.known.iter_mut().filter_map(|(&module, known)| {
            let mut places = known.recalled.take()?;
            places.sort_unstable();
            Some(Record::Recalled { module, key: known.key, places: Ascending::new(places) })
        });
        self.chunks.extend(Record::seal_all(self.segment, &Vec::from_iter(recalled)));
        let mut names: Vec<_> = std::mem::take(&mut self.names).into_values().collect();
        names.iter_mut().for_each(|names| names.symbols.sort_unstable_by_key(|symbol| symbol.start));
        self.chunks.extend((!names.is_empty()).then(|| self.encoder.seal(&names)));
        self.chunks.extend(Record::seal_all(self.segment, &std::mem::take(&mut self.records)));
        (self.pending_names, self.pending_bytes) = (0, 0);
    }

    /// Everything added since the last call, to be stored in this order.
    pub fn take(&mut self) -> Vec<SealedChunk> {
        self.seal();
        std::mem::take(&mut self.chunks)
    }
}
