//! A function's bytecode and its machine code, and the frames for an offset in either.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use farprof_sys::clock::{MILLISECOND, SECOND};
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::heap::{ITEMS, address_of, is_object, small_integer};
use super::layout::Layout;
use super::positions::{Position, bytecode_at, position_at};
use super::process::{JsFunction, Process};
use crate::aarch64;
use crate::cache::{Found, Identity};
use crate::memory::{read_vec, word_at};
use crate::names::Interner;

/// A sample that is read this soon has the same objects. To reuse an address takes a full collection and a
/// compilation.
const REUSE_NS: u64 = 6 * MILLISECOND;
/// V8 allocates code in aligned pages of this size. Larger code has pages of its own, and starts on one.
const CODE_PAGE: u64 = 256 << 10;
const MAX_CODE_BYTES: u64 = 4 * CODE_PAGE;
const CODE_ALIGNMENT: u64 = 32;
/// Most code is shorter than this.
const FIRST_SEARCH_BYTES: u64 = 2 << 10;
const CODE_INSTRUCTIONS: usize = 32;
/// `stp x29, x30, [sp, -16]!; mov x29, sp`, or `push rbp; mov rbp, rsp`, and how far into optimised code it may be.
const PROLOGUE: &[u8] =
    if aarch64::IS_NATIVE { b"\xfd\x7b\xbf\xa9\xfd\x03\0\x91" } else { b"\x55\x48\x89\xe5" };
const PROLOGUE_WITHIN: u64 = 160;
/// Baseline code loads two registers, then calls a built-in to make its frame.
const BASELINE_PROLOGUE_BYTES: u64 = 20;
/// Its length, its tables and the size of its frame.
const BYTECODE_IDENTITY: std::ops::Range<usize> = 8..48;
const DEOPT_INLINED_COUNT: usize = 1;
const INLINED_CALL_BYTES: usize = 16;

/// The frames for one place in code.
pub struct Site {
    /// Innermost first. There is one more for each inlined call.
    pub frames: Vec<Frame>,
    pub leaf: Rc<JsFunction>,
}

impl Site {
    /// For a function whose line is not known.
    pub fn start_of(function: &Rc<JsFunction>, interner: &mut Interner) -> Self {
        Self { frames: vec![frame_at(function, Position::default(), interner)], leaf: function.clone() }
    }
}

fn frame_at(function: &JsFunction, position: Position, interner: &mut Interner) -> Frame {
    let line = position.character().map(|character| function.script.line(character));
    // Code that has no position of its own may be given that of its neighbour, in another function.
    function.function.frame(line.filter(|line| function.function.has_line(*line)), interner)
}

/// The sites that have been sampled, by offset.
#[derive(Default)]
struct Sites(RefCell<FxHashMap<u64, Rc<Site>>>);

impl Sites {
    fn at(&self, offset: u64, find: impl FnOnce() -> Option<Site>) -> Option<Rc<Site>> {
        let known = self.0.borrow().get(&offset).cloned();
        known.or_else(|| Some(self.0.borrow_mut().entry(offset).insert_entry(Rc::new(find()?)).get().clone()))
    }
}

pub struct Bytecode {
    pub function: Rc<JsFunction>,
    instructions: Vec<u8>,
    positions: Vec<u8>,
    sites: Sites,
}

impl Bytecode {
    /// A frame counts its place from the array's tagged pointer.
    pub fn offset_of(&self, place: u64, layout: &Layout) -> Option<u64> {
        place
            .checked_sub(layout.bytecode_header - 1)
            .filter(|offset| *offset < self.instructions.len() as u64)
    }

    pub fn site(&self, offset: Option<u64>, layout: &Layout, interner: &mut Interner) -> Option<Rc<Site>> {
        self.sites.at(offset.unwrap_or(u64::MAX), || {
            let position =
                offset.map(|offset| position_at(&self.positions, layout.version.position_flags, offset));
            let frame = frame_at(&self.function, position.unwrap_or_default(), interner);
            Some(Site { frames: vec![frame], leaf: self.function.clone() })
        })
    }
}

pub enum Tier {
    /// With its bytecode's tagged pointer.
    Baseline(u64),
    /// With each inlined call's position in its caller, and its function.
    Optimised(Rc<JsFunction>, Vec<(Position, Rc<JsFunction>)>),
    /// A regular expression or a stub.
    Other,
}

pub struct Code {
    pub start: u64,
    pub tier: Tier,
    /// The first offset at which the frame pointer is its own.
    pub framed_from: u64,
    /// The earliest time at which it is known to have been at its address.
    pub since: Cell<u64>,
    table: Vec<u8>,
    sites: Sites,
}

impl Code {
    pub fn baseline_site(
        &self,
        address: u64,
        bytecode: &Bytecode,
        layout: &Layout,
        interner: &mut Interner,
    ) -> Option<Rc<Site>> {
        self.sites.at(address - self.start, || {
            let offset = bytecode_at(
                &self.table,
                &bytecode.instructions,
                &layout.bytecode_sizes,
                address - self.start,
            );
            let site = bytecode.site(offset, layout, interner)?;
            Some(Site { frames: site.frames.clone(), leaf: site.leaf.clone() })
        })
    }

    pub fn optimised_site(&self, address: u64, layout: &Layout, interner: &mut Interner) -> Option<Rc<Site>> {
        let Tier::Optimised(outermost, inlined) = &self.tier else { return None };
        self.sites.at(address - self.start, || {
            let mut position = position_at(&self.table, layout.version.position_flags, address - self.start);
            let (mut frames, mut leaf) = (Vec::new(), None);
            while let Some(call) = position.inlined_call() {
                let (in_caller, function) = inlined.get(call).filter(|_| frames.len() < inlined.len())?;
                frames.push(frame_at(function, position, interner));
                leaf.get_or_insert(function);
                position = *in_caller;
            }
            frames.push(frame_at(outermost, position, interner));
            Some(Site { frames, leaf: leaf.unwrap_or(outermost).clone() })
        })
    }
}

impl Process {
    /// Bytecode does not point to its function, so `closure` must lead to it the first time.
    pub fn bytecode(&mut self, tagged: u64, closure: Option<u64>) -> Option<Rc<Bytecode>> {
        if let Found::Current(known) = self.bytecodes.find(tagged, self.reading) {
            return Some(known);
        }
        let layout = self.layout.clone();
        let shared = self.heap.field(closure?, layout.function_shared)?;
        let shared = self.read_shared(shared).filter(|shared| shared.bytecode == Some(tagged))?;
        let array = self.heap.typed(tagged, layout.types.bytecode, layout.bytecode_header as usize)?;
        let length = small_integer(array.word(8))?;
        let positions = array.word(layout.version.bytecode_positions);
        let bytecode = Bytecode {
            function: shared.function.clone()?,
            instructions: read_vec(self.heap.pid, array.address + layout.bytecode_header, length.into())?,
            positions: self.heap.bytes(positions, layout.types.byte_arrays).unwrap_or_default(),
            sites: Sites::default(),
        };
        let mut identity = shared.identity();
        identity.add(array.address + BYTECODE_IDENTITY.start as u64, array.bytes.get(BYTECODE_IDENTITY)?);
        Some(self.bytecodes.insert(tagged..tagged + 1, bytecode, identity, self.reading))
    }

    /// The code that is at `address` now, or was for the sample. See [`Code::since`].
    pub fn code(&mut self, address: u64) -> Option<Rc<Code>> {
        match self.codes.find(address, self.reading) {
            Found::Current(code) => Some(code),
            Found::InDoubt | Found::Nothing => self.find_code(address),
        }
    }

    /// Searches backwards for the header of the `InstructionStream` that holds `address`.
    fn find_code(&mut self, address: u64) -> Option<Rc<Code>> {
        let page = address - address % CODE_PAGE;
        if self.foreign_pages.get(&page).is_some_and(|found| self.reading.now < found + SECOND) {
            return None;
        }
        let (header, kind) = (self.layout.instructions_header, self.layout.types.instructions);
        let (mut end, mut length) = (address - address % CODE_ALIGNMENT, FIRST_SEARCH_BYTES);
        while address - end < MAX_CODE_BYTES {
            // A code page may start with memory that cannot be read, so the steps get shorter there.
            let start = end.checked_sub(length)?;
            let Some(bytes) = read_vec(self.heap.pid, start, length) else {
                length /= 4;
                if length < CODE_ALIGNMENT { break } else { continue }
            };
            for (index, unit) in bytes.chunks(CODE_ALIGNMENT as usize).enumerate().rev() {
                let words = &unit[(CODE_ALIGNMENT - header) as usize..];
                let (map, code) = (word_at(words, 0), word_at(words, 8));
                if is_object(map) && is_object(code) && self.heap.type_in(map) == Some(kind) {
                    return self.read_code(start + (index as u64 + 1) * CODE_ALIGNMENT, words, address);
                }
            }
            (end, length) = (start, (length * 4).min(CODE_PAGE / 4));
        }
        self.foreign_pages.retain(|_, found| self.reading.now < *found + SECOND);
        self.foreign_pages.insert(page, self.reading.now);
        None
    }

    fn read_code(&mut self, start: u64, header: &[u8], address: u64) -> Option<Rc<Code>> {
        let layout = self.layout.clone();
        let (version, stream) = (layout.version, start - layout.instructions_header);
        let code = self.heap.typed(word_at(header, 8), layout.types.code, 64)?;
        let size = u64::from(code.word(version.code_size) as u32);
        if address_of(code.word(CODE_INSTRUCTIONS)) != stream || address - start >= size {
            return None;
        }
        let (data, table) = (code.word(version.code_data), code.word(version.code_data + 8));
        let mut identity = Identity::default();
        identity.add(stream, header);
        let (tier, framed_from) = match (code.word(version.code_flags) & 15).cmp(&layout.baseline_kind) {
            std::cmp::Ordering::Less => (Tier::Other, 0),
            std::cmp::Ordering::Equal => {
                let tables = code.bytes.get(version.code_data..)?.get(..16)?;
                identity.add(code.address + version.code_data as u64, tables);
                let wrapped = self.heap.typed(data, layout.types.interpreter_data, 16);
                (Tier::Baseline(wrapped.map_or(data, |wrapped| wrapped.word(8))), BASELINE_PROLOGUE_BYTES)
            }
            std::cmp::Ordering::Greater => {
                let (tier, id) = self.read_inlining(data)?;
                let id_address = address_of(data) + ITEMS + 8 * layout.deopt_id as u64;
                identity.add(id_address, &id.to_le_bytes());
                // Code that replaces a running loop has no prologue.
                let head = read_vec(self.heap.pid, start, size.min(PROLOGUE_WITHIN))?;
                let prologue = head.windows(PROLOGUE.len()).position(|code| code == PROLOGUE);
                (tier, prologue.map_or(0, |at| (at + PROLOGUE.len()) as u64))
            }
        };
        let table = self.heap.bytes(table, layout.types.byte_arrays).unwrap_or_default();
        let since = Cell::new(self.reading.now.saturating_sub(REUSE_NS));
        let code = Code { start, tier, framed_from, since, table, sites: Sites::default() };
        Some(self.codes.insert(start..start + size, code, identity, self.reading))
    }

    /// Reads deoptimisation data. Also gives the number of the compilation, which is never reused.
    fn read_inlining(&mut self, data: u64) -> Option<(Tier, u64)> {
        let layout = self.layout.clone();
        let data = self.heap.object(data, ITEMS as usize + 8 * (layout.deopt_function + 2))?;
        let mut shared = data.item(layout.deopt_function);
        if let Some(wrapper) = layout.types.shared_wrapper.and_then(|kind| self.heap.typed(shared, kind, 16))
        {
            shared = wrapper.word(8);
        }
        let outermost = self.shared(shared)?.function.clone()?;
        let count = small_integer(data.item(DEOPT_INLINED_COUNT))?;
        let mut inlined = Vec::new();
        if count > 0 {
            let literals = address_of(data.item(layout.deopt_literals)).checked_add(ITEMS)?;
            let literals = read_vec(self.heap.pid, literals, 8 * u64::from(count))?;
            let calls = self.heap.bytes(data.item(layout.deopt_function + 1), layout.types.byte_arrays)?;
            for call in calls.chunks(INLINED_CALL_BYTES) {
                // A function that is inlined into itself has the index -1.
                let function = match usize::try_from(word_at(call, 8) as i32) {
                    Ok(index) => {
                        self.shared(address_of(word_at(&literals, 8 * index)) | 1)?.function.clone()?
                    }
                    Err(_) => outermost.clone(),
                };
                inlined.push((Position(word_at(call, 0)), function));
            }
        }
        Some((Tier::Optimised(outermost, inlined), data.item(layout.deopt_id)))
    }
}
