//! An *iseq* is the bytecode of a method, a block or a file, with its name and lines.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::layout::Layout;
use super::neighbours::Neighbours;
use crate::cache::{Cache, Found, Identity, Reading};
use crate::function::Function;
use crate::memory::{PAGE, number_at, read, read_vec, word_at};
use crate::names::{Interner, Name};

// In an object's flags.
const TYPE: u64 = 0x1f;
const STRING: u64 = 5;
const ARRAY: u64 = 7;
const INTERNAL_TYPE: u64 = 0xf01f;
const METHOD_ENTRY: u64 = 0x601a;
const ISEQ: u64 = 0x701a;
const INTERNAL: u64 = 0x1a;
/// It says that a string's bytes lie elsewhere, but that an array's items do not.
const STORAGE: u64 = 1 << 13;

pub const ISEQ_BODY: usize = 16;
// In an iseq's body.
pub const BODY_HEAD_BYTES: usize = 16;
const PATHS: usize = 64;
const LABEL: usize = 80;
const FIRST_LINE: usize = 88;
const LINE_ENTRY_BYTES: usize = 12;
/// The ranks of the first instructions take seven bits each, nine to a word. Later ones have a bit each.
const DIRECT_RANKS: usize = 54;
const DIRECT_BYTES: usize = DIRECT_RANKS / 9 * 8;
const BLOCK_RANKS: usize = 512;
const BLOCK_BYTES: usize = 80;

/// The longest instruction, and the next one's opcode.
const OPCODE_WITHIN: usize = 48;
const MAX_TEXT_BYTES: u64 = 4 << 10;
const MAX_METHODS: usize = 16;
const MAX_OBJECTS: usize = 1 << 16;

pub fn is_iseq(flags: u64) -> bool {
    flags & INTERNAL_TYPE == ISEQ
}

/// `body` is the start of an iseq's body.
pub fn instructions_in(body: &[u8]) -> Option<Range<u64>> {
    let (length, start) = (number_at(body, 4, 4), word_at(body, 8));
    Some(start..start.checked_add(8 * length).filter(|end| *end > start && *end < u64::MAX)?)
}

/// What the instruction before a place calls.
#[derive(Default)]
pub struct CallSite {
    /// The methods written in Ruby that its inline cache has held.
    pub methods: Vec<Arc<str>>,
    /// Its last operand, which is the iseq of its block if it has one.
    pub last_operand: u64,
    pub calls_c: bool,
    /// Whether it can lead to code that it does not name, as `yield`, `send` and `Proc#call` do.
    pub is_open: bool,
}

impl CallSite {
    pub fn add(&mut self, method: &Arc<str>) {
        if !self.methods.contains(method) && self.methods.len() < MAX_METHODS {
            self.methods.push(method.clone());
        }
    }
}

pub struct Iseq {
    /// The address of its Ruby object, which frames hold.
    pub object: u64,
    pub instructions: Range<u64>,
    pub function: Function,
    /// Whether it is a method or a block. Only a call leads to those.
    pub is_called: bool,
    lines: Vec<u32>,
    /// For each instruction, how many of `lines` start at or before it.
    ranks: Vec<u8>,
    frames: RefCell<FxHashMap<u64, Frame>>,
    sites: RefCell<FxHashMap<u64, CallSite>>,
}

impl Iseq {
    pub fn holds(&self, place: u64) -> bool {
        (self.instructions.start..=self.instructions.end).contains(&place)
    }

    /// `place` is its next instruction, or zero.
    pub fn frame(&self, place: u64, interner: &mut Interner) -> Frame {
        *self.frames.borrow_mut().entry(place).or_insert_with(|| {
            let index =
                self.holds(place).then(|| ((place - self.instructions.start) as usize / 8).saturating_sub(1));
            let line = index.and_then(|index| self.lines.get(rank(&self.ranks, index).saturating_sub(1)));
            self.function.frame(line.copied().filter(|line| *line > 0), interner)
        })
    }

    /// Adds to what is known of the call before `place`.
    pub fn amend_site(&self, place: u64, amend: impl FnOnce(&mut CallSite)) {
        if let Some(site) = self.sites.borrow_mut().get_mut(&place) {
            amend(site);
        }
    }
}

/// Looks `index` up in a `succ_index_table`.
fn rank(table: &[u8], index: usize) -> usize {
    let Some(later) = index.checked_sub(DIRECT_RANKS) else {
        return (word_at(table, index / 9 * 8) >> (index % 9 * 7)) as usize & 0x7f;
    };
    let (block, bit) = (DIRECT_BYTES + later / BLOCK_RANKS * BLOCK_BYTES, later % BLOCK_RANKS);
    let bits = |word: usize| word_at(table, block + 16 + 8 * word) << (64 * word + 63).saturating_sub(bit);
    number_at(table, block, 4) as usize
        + (0..=bit / 64).map(|word| bits(word).count_ones() as usize).sum::<usize>()
}

/// The iseqs of one process.
pub struct Iseqs {
    pub layout: Rc<Layout>,
    pub reading: Reading,
    /// How far above its own addresses the interpreter is loaded.
    pub bias: u64,
    by_instruction: Cache<Iseq>,
    /// The first instruction of each object.
    objects: FxHashMap<u64, u64>,
    neighbours: Neighbours,
}

impl Iseqs {
    pub fn new(pid: u32, layout: Rc<Layout>) -> Self {
        let reading = Reading { pid, sampled_at: 0, now: 0 };
        let (by_instruction, objects, neighbours) = Default::default();
        Self { layout, reading, bias: 0, by_instruction, objects, neighbours }
    }

    /// Whether `place` is in some bytecode, where each opcode is the address of its part of the evaluator.
    pub fn is_instruction(&mut self, place: u64) -> bool {
        let is_opcode =
            |word: &[u8]| self.layout.evaluator.contains(&word_at(word, 0).wrapping_sub(self.bias));
        matches!(self.by_instruction.find(place, self.reading), Found::Current(_))
            || read::<OPCODE_WITHIN>(self.reading.pid, place.wrapping_sub(OPCODE_WITHIN as u64 - 8))
                .is_none_or(|words| words.chunks(8).any(is_opcode))
                && place >= PAGE
                && place.is_multiple_of(8)
    }

    /// The iseq that has the instruction at `place`.
    pub fn holding(&mut self, place: u64) -> Option<Rc<Iseq>> {
        match self.by_instruction.find(place, self.reading) {
            Found::Current(iseq) => Some(iseq),
            Found::InDoubt => None,
            Found::Nothing => {
                let object = self.neighbours.take(self.reading.pid, place, self.reading.now)?;
                self.read(object).filter(|iseq| iseq.holds(place))
            }
        }
    }

    pub fn known(&mut self, object: u64) -> Option<Rc<Iseq>> {
        match self.by_instruction.find(*self.objects.get(&object)?, self.reading) {
            Found::Current(iseq) if iseq.object == object => Some(iseq),
            _ => None,
        }
    }

    pub fn at(&mut self, object: u64) -> Option<Rc<Iseq>> {
        self.known(object).or_else(|| self.read(object))
    }

    /// The flags of an object, and its next four words.
    fn object(&self, address: u64) -> Option<[u64; 5]> {
        let bytes: [u8; 40] = read(self.reading.pid, Some(address).filter(|address| address % 8 == 0)?)?;
        Some(std::array::from_fn(|index| word_at(&bytes, 8 * index)))
    }

    fn read(&mut self, object: u64) -> Option<Rc<Iseq>> {
        let (pid, info) = (self.reading.pid, self.layout.line_info);
        let address = self.object(object).filter(|words| is_iseq(words[0]))?[ISEQ_BODY / 8];
        let body: [u8; 160] = read(pid, address)?;
        let instructions = instructions_in(&body)?;
        let (start, length) = (instructions.start, (instructions.end - instructions.start) / 8);
        let count = number_at(&body, info + 16, 4);
        let entries = read_vec(pid, word_at(&body, info), count * LINE_ENTRY_BYTES as u64)?;
        let line = |entry: &[u8]| (number_at(entry, 0, 4) as i32).max(0) as u32;
        let lines: Vec<_> = entries.chunks(LINE_ENTRY_BYTES).map(line).collect();
        let rank_bytes = match (length as usize).checked_sub(DIRECT_RANKS) {
            Some(later) => DIRECT_BYTES + later.div_ceil(BLOCK_RANKS) * BLOCK_BYTES,
            None => (length as usize).div_ceil(9) * 8,
        };
        let ranks =
            if count > 1 { read_vec(pid, word_at(&body, info + 24), rank_bytes as u64)? } else { Vec::new() };

        let file = self.path(word_at(&body, PATHS))?;
        // RubyGems hides its `require` from warnings with such a path.
        let hidden = file.strip_prefix("<internal:/").and_then(|file| file.strip_suffix('>'));
        let file = hidden.map_or(file.clone(), |file| format!("/{file}"));
        let first_line = number_at(&body, FIRST_LINE, 4) as i32 >> u8::from(self.layout.is_before_3_2);
        let name = Name {
            function: self.text(word_at(&body, LABEL))?.into(),
            owner: Some(module_name(&file).into()),
            file: Some(file.into()),
            line: first_line.max(1) as u32,
        };
        let function = Function::new(name, lines.iter().copied().max().unwrap_or(0));
        let mut identity = Identity::default();
        identity.add(address, &body[..FIRST_LINE]);
        if self.objects.len() >= MAX_OBJECTS {
            self.objects.clear();
        }
        self.objects.insert(object, start);
        self.neighbours.add(instructions.clone(), object);
        let places = start..instructions.end + 1;
        let (frames, sites) = Default::default();
        let is_called = matches!(number_at(&body, 0, 4), 1 | 2);
        let iseq = Iseq { object, instructions, function, is_called, lines, ranks, frames, sites };
        Some(self.by_instruction.insert(places, iseq, identity, self.reading))
    }

    /// `paths` is a string, or an array of the path as given and the real one.
    fn path(&self, paths: u64) -> Option<String> {
        let [flags, _, given, real, _] = self.object(paths)?;
        if flags & TYPE != ARRAY {
            return self.text(paths);
        }
        (flags & STORAGE != 0).then(|| self.text(real).or_else(|| self.text(given)))?
    }

    fn text(&self, string: u64) -> Option<String> {
        let [flags, _, length, pointer, _] = self.object(string).filter(|words| words[0] & TYPE == STRING)?;
        let (start, length) = match (flags & STORAGE != 0, self.layout.is_before_3_2) {
            (true, _) => (pointer, length),
            (false, true) => (string + 16, flags >> 14 & 31),
            (false, false) => (string + 24, length),
        };
        Some(
            String::from_utf8_lossy(&read_vec(self.reading.pid, start, length.min(MAX_TEXT_BYTES))?)
                .into_owned(),
        )
    }

    /// Asks about what `caller` calls just before `place`. Its inline cache is read at first, and if `afresh`.
    pub fn site(&mut self, caller: &Iseq, place: u64, afresh: bool, ask: impl Fn(&CallSite) -> bool) -> bool {
        if !caller.holds(place) || place < caller.instructions.start + 16 {
            return false;
        }
        let mut sites = caller.sites.borrow_mut();
        let is_new = !sites.contains_key(&place);
        let site = sites.entry(place).or_default();
        if is_new || afresh {
            self.read_site(place, site);
        }
        ask(site)
    }

    fn read_site(&mut self, place: u64, site: &mut CallSite) -> Option<()> {
        let operands: [u8; 16] = read(self.reading.pid, place - 16)?;
        site.last_operand = word_at(&operands, 8);
        // The call's data is its last operand, or the one before its block.
        let (call, cache) = [site.last_operand, word_at(&operands, 0)].into_iter().find_map(|data| {
            let [call, cache, ..] = self.object(data)?;
            Some((call, self.object(cache).filter(|cache| cache[0] & TYPE == INTERNAL)?))
        })?;
        // Most calls are packed in a word, with the method's name in the upper half. `yield` and `super` have none.
        let name = if call & 1 == 1 { call >> 32 } else { self.object(call)?[2] };
        site.is_open |= name == 0;
        let entry = self.object(cache[2]).filter(|entry| entry[0] & INTERNAL_TYPE == METHOD_ENTRY)?;
        let definition = self.object(entry[2])?;
        // A definition starts with its type: Ruby, C, an attribute's writer or reader, or a way to another method.
        match definition[0] & 15 {
            0 => site.add(&self.at(definition[1])?.function.name.function),
            1 => site.calls_c = true,
            2 | 3 => {}
            _ => site.is_open = true,
        }
        Some(())
    }
}

/// A library's file is named as `require` knows it.
fn module_name(file: &str) -> &str {
    let in_standard = || Some(file.rsplit_once("/lib/ruby/")?.1.split_once('/')?.1);
    let in_gem = file.rsplit_once("/gems/").and_then(|(_, gem)| Some(gem.split_once("/lib/")?.1));
    in_gem.or_else(in_standard).unwrap_or_else(|| file.rsplit('/').next().unwrap_or(file))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn files_are_named_as_they_are_required() {
        let files = [
            "/v/gems/3.1.0/gems/rack-3.0/lib/rack/mock.rb",
            "/usr/lib/ruby/3.1.0/json/ext.rb",
            "/a/lib/b.rb",
        ];
        assert_eq!(files.map(module_name), ["rack/mock.rb", "json/ext.rb", "b.rb"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 32, ..Default::default() })]
        #[test]
        fn a_rank_counts_the_starts_so_far(starts in prop::collection::vec(any::<bool>(), 1..1200)) {
            let (mut words, mut counts) = ([0u64; 36], Vec::new());
            for (index, is_start) in starts.iter().enumerate() {
                let before = counts.last().copied().unwrap_or(0);
                counts.push(before + u64::from(*is_start));
                match index.checked_sub(54) {
                    None => words[index / 9] |= counts[index] << (index % 9 * 7),
                    Some(later) => {
                        let block = 6 + later / 512 * 10;
                        words[block] = if later % 512 == 0 { before } else { words[block] };
                        words[block + 2 + later % 512 / 64] |= u64::from(*is_start) << (later % 64);
                    }
                }
            }
            let table = words.map(u64::to_le_bytes).concat();
            prop_assert_eq!((0..starts.len()).map(|index| rank(&table, index) as u64).collect::<Vec<_>>(), counts);
        }
    }
}
