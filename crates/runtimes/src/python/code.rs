//! A code object: its names and lines, and what its frames are like.

use std::cell::{Cell, OnceCell};
use std::ops::Range;

use farprof_cpython::Layout;
use farprof_wire::Frame;

use super::lines;
use super::objects::text;
use crate::function::Function;
use crate::memory::{MAX_BYTES, read_vec, read_word, word_at};
use crate::names::{Interner, Name};

/// The flags of generators, coroutines and asynchronous generators.
const GENERATOR_FLAGS: u64 = 0x20 | 0x80 | 0x200;

const MAX_NAMES: u64 = 4 << 10;
/// A function runs long if its calls have been checked `MIN_CHECKS` times, and at most one in this many
/// had returned.
const CHECKS_PER_RETURN: u16 = 32;
const MIN_CHECKS: u16 = 8;
/// An offset for a call whose place in its caller is not known.
pub const NO_LINE: u32 = u32::MAX;

/// A code object up to its bytecode, in any version.
pub type Header = [u8; 256];

pub struct Code {
    /// Unique in its process. An address is not, since it can be reused.
    pub id: u64,
    pub address: u64,
    pub bytecode: Range<u64>,
    pub fingerprint: u64,
    pub is_generator: bool,
    /// Whether it is one of asyncio's, that is on the stack for as long as an event loop runs.
    pub runs_event_loop: bool,
    /// Whether it is the one of importlib's that runs a module's code.
    pub runs_module: bool,
    pub is_module: bool,
    /// Whether it is where a `threading.Thread` begins, with that as its first argument.
    pub starts_thread: bool,
    /// How much of its thread's stack of frames a call takes.
    pub frame_bytes: u64,
    /// The addresses of its own name, and of the tuple of those that it uses. Names are interned.
    short_name: u64,
    /// Its length, and its first item.
    names_tuple: [u64; 2],
    names: OnceCell<Vec<u8>>,
    /// How often a call was checked again some microseconds later, and how often it had returned.
    checks: Cell<(u16, u16)>,
    pub function: Function,
    lines: Vec<Line>,
}

/// A run of bytecode that is all of one line.
struct Line {
    end: u32,
    number: u32,
    frame: Cell<Option<Frame>>,
}

impl Code {
    pub fn read(
        tid: u32,
        layout: &Layout,
        id: u64,
        address: u64,
        fingerprint: u64,
        header: &Header,
    ) -> Option<Self> {
        let field = |offset| word_at(header, offset);
        let narrow_field = |offset| field(offset) as u32;
        let data_of = |bytes: u64| {
            Some((
                bytes.checked_add(layout.bytes_data as u64)?,
                read_word(tid, bytes + layout.length as u64)?,
            ))
        };
        let (start, length) = if layout.is_inlined() {
            (address + layout.bytecode as u64, field(layout.length).checked_mul(2)?)
        } else {
            data_of(field(layout.bytecode))?
        };
        if length > MAX_BYTES {
            return None;
        }
        let (table, table_length) = data_of(field(layout.line_table))?;
        let first_line = narrow_field(layout.first_line);
        let lines = lines::decode(layout.minor, &read_vec(tid, table, table_length)?, first_line);
        let last_line = lines.iter().map(|(_, number)| *number).max().unwrap_or(0);
        let lines = lines.into_iter().chain([(NO_LINE, 0)]);
        let (function, file) =
            (text(tid, layout, field(layout.name))?, text(tid, layout, field(layout.file))?);
        let is = |path, name| file.ends_with(path) && function.rsplit('.').next() == Some(name);
        let is_generator = field(layout.flags) & GENERATOR_FLAGS != 0;
        let slots = u64::from(narrow_field(layout.locals)) + u64::from(narrow_field(layout.stack_size));
        Some(Self {
            id,
            address,
            bytecode: start..start.checked_add(length)?,
            fingerprint,
            is_generator,
            runs_event_loop: is("/asyncio/base_events.py", "run_forever") || is("/asyncio/runners.py", "run"),
            runs_module: is("importlib._bootstrap>", "_call_with_frames_removed"),
            is_module: &*function == "<module>",
            starts_thread: is("/threading.py", "_bootstrap"),
            frame_bytes: if is_generator { 0 } else { layout.frame_header as u64 + 8 * slots },
            short_name: field(layout.short_name),
            names_tuple: [layout.length, layout.tuple_items]
                .map(|offset| field(layout.names).wrapping_add(offset as u64)),
            names: OnceCell::new(),
            checks: Cell::default(),
            function: Function::new(
                Name { function, owner: Some(module_name(&file).into()), file: Some(file), line: first_line },
                last_line,
            ),
            lines: lines.map(|(end, number)| Line { end, number, frame: Cell::new(None) }).collect(),
        })
    }

    /// Whether it uses the name of `other`, or defines it.
    pub fn mentions(&self, tid: u32, other: &Self) -> bool {
        let names = self.names.get_or_init(|| {
            let [length, items] = self.names_tuple;
            read_word(tid, length)
                .and_then(|count| read_vec(tid, items, 8 * count.min(MAX_NAMES)))
                .unwrap_or_default()
        });
        let inner_name = other.function.name.function.strip_prefix(&*self.function.name.function);
        names.as_chunks().0.contains(&other.short_name.to_le_bytes())
            || inner_name.is_some_and(|name| name.starts_with(".<locals>."))
                && other.function.name.file == self.function.name.file
    }

    /// Counts whether a call was still running a moment after it was seen. Old counts are halved now and then.
    pub fn count_survival(&self, has_lasted: bool) {
        let (checks, ends) = self.checks.get();
        let halvings = u16::from(checks >= 8 * CHECKS_PER_RETURN);
        self.checks.set(((checks >> halvings) + 1, (ends >> halvings) + u16::from(!has_lasted)));
    }

    pub fn has_known_duration(&self) -> bool {
        let (checks, ends) = self.checks.get();
        checks >= CHECKS_PER_RETURN || ends > 0
    }

    /// Whether its calls are known to last much longer than the delay between a sample and its read.
    pub fn runs_long(&self) -> bool {
        let (checks, ends) = self.checks.get();
        checks >= MIN_CHECKS && ends * CHECKS_PER_RETURN <= checks
    }

    /// Where a frame's `instruction` is in the bytecode, if it is.
    pub fn offset_of(&self, instruction: u64, layout: &Layout) -> Option<u32> {
        let offset = match layout.minor {
            ..=9 => instruction,
            10 => instruction.wrapping_mul(2),
            _ => instruction.wrapping_sub(self.bytecode.start),
        } as i64;
        // A frame that has not started is one instruction before its first.
        (-2..(self.bytecode.end - self.bytecode.start) as i64)
            .contains(&offset)
            .then_some(offset.max(0) as u32)
    }

    /// `None` for the interpreter's own stubs, which have no source.
    pub fn frame(&self, offset: u32, interner: &mut Interner) -> Option<Frame> {
        if self.function.name.line == 0 {
            return None;
        }
        let run = self.lines.partition_point(|line| line.end <= offset);
        let Line { number, frame: known, .. } = self.lines.get(run).or(self.lines.last())?;
        if known.get().is_none_or(|frame| !interner.names.holds(frame)) {
            let name = Name { line: *number, ..self.function.name.clone() };
            known.set(Some(interner.frame(name)));
        }
        known.get()
    }
}

/// A library's file keeps its package, since many have a `utils.py`.
fn module_name(file: &str) -> &str {
    let in_library =
        ["/site-packages/", "/dist-packages/"].iter().find_map(|library| file.rsplit_once(library));
    let in_standard = || file.rsplit_once("/lib/python3.")?.1.split_once('/');
    let parts = if file.ends_with("/__init__.py") { 1 } else { 0 };
    let short = || file.rmatch_indices('/').nth(parts).map_or(file, |(index, _)| &file[index + 1..]);
    in_library.or_else(in_standard).map_or_else(short, |(_, relative)| relative)
}

#[cfg(test)]
impl Code {
    pub fn brief(id: u64) -> Self {
        Self { checks: Cell::default(), ..Self::long_running(id) }
    }

    /// A function whose calls have been seen to take long.
    pub fn long_running(id: u64) -> Self {
        Self {
            id,
            address: id,
            bytecode: 0..0,
            fingerprint: id,
            is_generator: false,
            runs_event_loop: false,
            runs_module: false,
            is_module: false,
            starts_thread: false,
            frame_bytes: 100,
            short_name: 0,
            names_tuple: [0; 2],
            names: OnceCell::new(),
            checks: Cell::new((CHECKS_PER_RETURN, 0)),
            function: Function::new(Name::plain("long"), 0),
            lines: Vec::new(),
        }
    }
}
