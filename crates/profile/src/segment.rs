//! Unpacks a segment's stacks and columns when they are asked for, and keeps what the budget allows.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use farprof_wire::*;
use rustc_hash::FxHashMap;

use crate::{Profile, Result, ResultFile, Window};

/// A record, after the index of its chunk.
type PlacedRecord = (usize, Record);

#[derive(Default)]
pub(crate) struct Segment {
    pub index: usize,
    pub source: usize,
    pub part: usize,
    /// In the source's time.
    pub start: Option<u64>,
    pub labels: FxHashMap<LabelsId, Vec<(String, String)>>,
    pub slow_labels: FxHashMap<LabelsId, crate::latency::SlowLabels>,
    /// Held until the source's offset is known.
    pub marks: Vec<(u64, String)>,
    pub blocks: Vec<Block>,
    definition_chunks: Vec<usize>,
    stack_chunks: Vec<usize>,
    stacks: OnceLock<Arc<Stacks>>,
}

#[derive(Default)]
pub(crate) struct Stacks {
    pub frames: Vec<Frame>,
    pub nodes: Vec<StackNode>,
}

/// A chunk of samples.
#[derive(Default)]
pub(crate) struct Block {
    chunk: usize,
    columns: Mutex<Vec<(Field, Arc<Column>)>>,
    extent: OnceLock<Window>,
}

fn spend(budget: &AtomicUsize, bytes: usize) -> bool {
    let left = budget.load(Ordering::Relaxed);
    // A race overspends by at most one item a worker.
    budget.store(left.checked_sub(bytes).unwrap_or(left), Ordering::Relaxed);
    left >= bytes
}

impl Segment {
    pub fn add(&mut self, kind: ChunkKind, chunk: usize) {
        match kind {
            ChunkKind::Records | ChunkKind::Names => self.definition_chunks.push(chunk),
            ChunkKind::Stacks => self.stack_chunks.push(chunk),
            ChunkKind::Samples => self.blocks.push(Block { chunk, ..Block::default() }),
        }
    }

    pub fn file<'a>(&self, profile: &'a Profile) -> &'a ResultFile {
        &profile.files[profile.parts[self.part].file]
    }

    pub fn definitions(&self, profile: &Profile) -> Result<(Vec<PlacedRecord>, Vec<ModuleNames>)> {
        let (file, mut decoder) = (self.file(profile), SegmentDecoder::default());
        let (mut records, mut names) = (Vec::new(), Vec::new());
        for &chunk in &self.definition_chunks {
            match file.decode(&mut decoder, &file.chunk(chunk))? {
                Decoded::Records(new) => records.extend(new.into_iter().map(|record| (chunk, record))),
                Decoded::Names(new) => names.extend(new),
                Decoded::Stacks | Decoded::Samples(_) => {}
            }
        }
        Ok((records, names))
    }

    /// Keeps, of each series in `level_snapshots`, only the blocks in its range of chunks.
    pub fn drop_replaced(&mut self, file: &ResultFile, level_snapshots: &FxHashMap<SeriesId, Range<usize>>) {
        self.blocks.retain(|block| {
            let packed = SampleBlock::parse(file.chunk(block.chunk).unchecked_payload()).ok();
            packed
                .and_then(|packed| level_snapshots.get(&packed.series))
                .is_none_or(|last| last.contains(&block.chunk))
        });
    }

    pub fn stacks(&self, profile: &Profile) -> Result<Arc<Stacks>> {
        if let Some(stacks) = self.stacks.get() {
            return Ok(stacks.clone());
        }
        let (file, mut decoder) = (self.file(profile), SegmentDecoder::default());
        for &chunk in &self.stack_chunks {
            decoder.decode(&file.chunk(chunk)).map_err(|cause| file.error(cause))?;
        }
        let stacks = Arc::new(Stacks { frames: decoder.stacks.frames, nodes: decoder.stacks.nodes });
        if spend(&profile.stack_budget, size_of_val(&*stacks.frames) + size_of_val(&*stacks.nodes)) {
            self.stacks.set(stacks.clone()).ok();
        }
        Ok(stacks)
    }

    pub fn open<'a>(&'a self, profile: &'a Profile, block: &'a Block) -> Result<OpenBlock<'a>> {
        let (file, part) = (self.file(profile), &profile.parts[self.part]);
        let packed = SampleBlock::parse(file.chunk(block.chunk).unchecked_payload());
        let packed = packed.map_err(|cause| file.error(cause))?;
        let series =
            part.series.get(&packed.series).ok_or_else(|| file.error(FormatError::Malformed("samples")))?;
        let (offset, first_thread) = (profile.sources[self.source].offset, part.first_thread);
        Ok(OpenBlock { profile, file, block, series, offset, first_thread, packed, unpacked: Vec::new() })
    }

    pub fn extent(&self, profile: &Profile) -> Result<Window> {
        self.blocks
            .iter()
            .try_fold(Window::NOTHING, |all, block| Ok(all.union(self.open(profile, block)?.extent()?)))
    }
}

pub(crate) struct OpenBlock<'a> {
    pub file: &'a ResultFile,
    pub series: &'a Series,
    pub packed: SampleBlock<'a>,
    profile: &'a Profile,
    block: &'a Block,
    offset: u64,
    first_thread: u32,
    unpacked: Vec<(Field, Arc<Column>)>,
}

impl OpenBlock<'_> {
    /// Times are the profile's, not the source's.
    pub fn column(&mut self, field: Field) -> Result<Arc<Column>> {
        let mut kept = self.block.columns.lock().expect("no panic holds this lock");
        if let Some(known) = self.unpacked.iter().chain(kept.iter()).find(|known| known.0 == field) {
            return Ok(known.1.clone());
        }
        let mut column = self.packed.column(field).map_err(|cause| self.file.error(cause))?;
        let values = match &mut column {
            Column::Constant(value) => std::slice::from_mut(value),
            Column::Varying(values) => values,
        };
        if field == Field::Time && self.offset > 0 {
            values.iter_mut().for_each(|time| *time = time.saturating_add(self.offset));
        }
        if field == Field::Thread && self.first_thread > 0 {
            values.iter_mut().for_each(|id| *id = (*id as u32).wrapping_add(self.first_thread).into());
        }
        let home = if spend(&self.profile.column_budget, size_of_val(values)) {
            &mut *kept
        } else {
            &mut self.unpacked
        };
        let column = Arc::new(column);
        home.push((field, column.clone()));
        Ok(column)
    }

    /// How long each sample lasts.
    pub fn lengths(&mut self) -> Result<Arc<Column>> {
        if self.series.spans { self.column(Field::Value(0)) } else { Ok(Arc::new(Column::Constant(0))) }
    }

    /// The smallest window that holds every sample whole.
    pub fn extent(&mut self) -> Result<Window> {
        if let Some(extent) = self.block.extent.get() {
            return Ok(*extent);
        }
        let (times, lengths) = (self.column(Field::Time)?, self.lengths()?);
        let windows = (0..self.packed.samples).map(|row| Window::of_sample(times.get(row), lengths.get(row)));
        Ok(*self.block.extent.get_or_init(|| windows.fold(Window::NOTHING, Window::union)))
    }
}

impl Stacks {
    /// Why each stack ends, by its id.
    pub fn ends(&self) -> Vec<StackEnd> {
        let roots =
            (0..StackEnd::ROOTS).map(|root| StackEnd::of_root(StackId(root)).unwrap_or(StackEnd::NotUnwound));
        let mut ends: Vec<_> = roots.collect();
        self.nodes.iter().for_each(|node| ends.push(ends[node.parent.0 as usize]));
        ends
    }
}
