//! A Java method's name, file and lines, from its `Method` in the JVM's metaspace.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use farprof_sys::memory::read_process;
use farprof_wire::Frame;

use super::stream::Stream;
use super::structs::Structs;
use crate::cache::{Cache, Frees, Identity, Reading};
use crate::function::Function;
use crate::memory::{number_at, read_vec, read_word, word_at};
use crate::names::{Interner, Name};

const HAS_LINES: u64 = 1;
/// In a line table: the next two steps are too large to share a byte.
const LONG_STEP: u8 = 0xff;
/// A method has under 64 kB of bytecode, and its line table is followed by others.
const MAX_TABLE_BYTES: u64 = 64 << 10;
const USUAL_SYMBOL_BYTES: usize = 128;
const MAX_SYMBOL_BYTES: u64 = 2 << 10;

/// Where a class keeps the index of its source file's name.
enum SourceIndex {
    InClass(u64),
    InPool(usize),
}

/// Reads the names in classes' constant pools.
pub struct Symbols {
    pool_size: u64,
    length: u64,
    body: u64,
}

impl Symbols {
    pub fn new(structs: &Structs) -> Option<Self> {
        Some(Self {
            pool_size: structs.size("ConstantPool")? as u64,
            length: structs.field("Symbol::_length")?,
            body: structs.field("Symbol::_body")?,
        })
    }

    fn text(&self, pid: u32, symbol: u64, identity: &mut Identity) -> Option<String> {
        let mut head = [0; USUAL_SYMBOL_BYTES];
        let copied = read_process(pid, symbol, &mut head).ok()?;
        let (length, body) = (number_at(&head, self.length as usize, 2), symbol.wrapping_add(self.body));
        let in_head =
            head[..copied].get(self.body as usize..(self.body + length) as usize).map(<[u8]>::to_vec);
        let bytes = in_head.or_else(|| read_vec(pid, body, length.min(MAX_SYMBOL_BYTES)))?;
        identity.add(body, &bytes);
        // Modified UTF-8 has no zero bytes, so this is no symbol.
        (!bytes.is_empty() && !bytes.contains(&0)).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn in_pool(&self, pid: u32, pool: u64, index: u64, identity: &mut Identity) -> Option<String> {
        let slot = pool.wrapping_add(self.pool_size + 8 * index);
        let symbol = read_word(pid, slot)?;
        identity.add(slot, &symbol.to_le_bytes());
        self.text(pid, symbol, identity)
    }
}

struct Layout {
    version: u64,
    symbols: Symbols,
    const_method: u64,
    // In `ConstMethod`, which the bytecode follows.
    header_size: u64,
    pool: usize,
    size_in_words: usize,
    flags: usize,
    code_size: usize,
    name_index: usize,
    // In `ConstantPool` and `Klass`.
    holder: usize,
    class_name: u64,
    source_index: SourceIndex,
}

struct Line {
    /// The index of its first bytecode.
    start: u32,
    number: u32,
    frame: Cell<Option<Frame>>,
}

pub struct Method {
    pub function: Function,
    /// Empty for a native method.
    pub bytecode: Range<u64>,
    /// By their starts.
    lines: Vec<Line>,
    /// Stands for the method as a whole.
    no_line: Line,
}

impl Method {
    /// `index` is that of a bytecode.
    pub fn frame(&self, index: Option<u32>, interner: &mut Interner) -> Frame {
        let before = index.map_or(0, |index| self.lines.partition_point(|line| line.start <= index));
        let line = self.lines[..before].last().unwrap_or(&self.no_line);
        let frame = line
            .frame
            .get()
            .unwrap_or_else(|| interner.frame(Name { line: line.number, ..self.function.name.clone() }));
        line.frame.set(Some(frame));
        frame
    }
}

pub struct Methods {
    layout: Layout,
    cache: Cache<Method>,
}

impl Methods {
    pub fn new(structs: &Structs, version: u64, unloads: Option<Frees>) -> Option<Self> {
        let in_class = structs.field("InstanceKlass::_source_file_name_index").map(SourceIndex::InClass);
        let in_pool = structs.offset("ConstantPool::_source_file_name_index").map(SourceIndex::InPool);
        let layout = Layout {
            version,
            symbols: Symbols::new(structs)?,
            const_method: structs.field("Method::_constMethod")?,
            header_size: structs.size("ConstMethod")? as u64,
            pool: structs.offset("ConstMethod::_constants")?,
            size_in_words: structs.offset("ConstMethod::_constMethod_size")?,
            flags: structs.offset("ConstMethod::_flags ConstMethod::_flags._flags")?,
            code_size: structs.offset("ConstMethod::_code_size")?,
            name_index: structs.offset("ConstMethod::_name_index")?,
            holder: structs.offset("ConstantPool::_pool_holder")?,
            class_name: structs.field("Klass::_name")?,
            source_index: in_class.or(in_pool)?,
        };
        Some(Self { layout, cache: Cache::new(unloads) })
    }

    pub fn churns(&self, reading: Reading) -> bool {
        self.cache.churns(reading)
    }

    pub fn at(&mut self, address: u64, reading: Reading) -> Option<Rc<Method>> {
        if !address.is_multiple_of(8) {
            return None;
        }
        self.cache.get(address, reading, |identity| self.layout.read(reading.pid, address, identity))
    }
}

impl Layout {
    fn read(&self, pid: u32, address: u64, identity: &mut Identity) -> Option<Method> {
        let mut pointer = |address: u64| {
            let word = read_word(pid, address)?;
            identity.add(address, &word.to_le_bytes());
            Some(word)
        };
        let start = pointer(address.wrapping_add(self.const_method))?;
        let header = read_vec(pid, start, self.header_size)?;
        let pool = word_at(&header, self.pool);
        let pool_header = read_vec(pid, pool, self.symbols.pool_size)?;
        let class = word_at(&pool_header, self.holder);
        let class_name = pointer(class.wrapping_add(self.class_name))?;
        let class_name = self.symbols.text(pid, class_name, identity)?;
        let name = self.symbols.in_pool(pid, pool, number_at(&header, self.name_index, 2), identity)?;
        identity.add(start + self.pool as u64, &pool.to_le_bytes());
        identity.add(start + self.name_index as u64, header.get(self.name_index..self.name_index + 2)?);
        let source_index = match self.source_index {
            SourceIndex::InClass(offset) => number_at(&read_vec(pid, class.wrapping_add(offset), 2)?, 0, 2),
            SourceIndex::InPool(offset) => number_at(&pool_header, offset, 2),
        };
        let file = match source_index {
            0 => None,
            index => self.symbols.in_pool(pid, pool, index, &mut Identity::default()),
        };

        let code = start + self.header_size;
        let bytecode = code..code + number_at(&header, self.code_size, 2);
        let after_code = (start + 8 * number_at(&header, self.size_in_words, 4)).checked_sub(bytecode.end)?;
        let mut lines = Vec::new();
        if number_at(&header, self.flags, 2) & HAS_LINES != 0 {
            let table = read_vec(pid, bytecode.end, after_code.min(MAX_TABLE_BYTES))?;
            lines = lines_in(Stream::new(&table, self.version)).unwrap_or_default();
        }
        let no_line = Line { start: 0, number: 0, frame: Cell::default() };
        let numbers = || lines.iter().map(|line| line.number);
        // The table starts at the first statement, just below the declaration.
        let first_line = numbers().min().unwrap_or(0).saturating_sub(1);
        let name = Name { line: first_line, ..name_of(&class_name, &name, file) };
        let function = Function::new(name, numbers().max().unwrap_or(0).saturating_add(1));
        Some(Method { function, bytecode, lines, no_line })
    }
}

fn lines_in(mut table: Stream) -> Option<Vec<Line>> {
    let (mut lines, mut start, mut number) = (Vec::new(), 0_u32, 0_u32);
    loop {
        let steps = match table.byte()? {
            0 => break,
            LONG_STEP => (table.signed()?, table.signed()?),
            both => (i32::from(both >> 3), i32::from(both & 7)),
        };
        (start, number) = (start.wrapping_add_signed(steps.0), number.wrapping_add_signed(steps.1));
        lines.push(Line { start, number, frame: Cell::default() });
    }
    lines.sort_by_key(|line| line.start);
    Some(lines)
}

/// The JVM makes classes for lambdas and method handles, and numbers them differently in each run.
fn without_numbers(class: &str) -> &str {
    let class = ["+0x", "/0x"]
        .iter()
        .fold(class, |class, mark| class.split_once(mark).map_or(class, |parts| parts.0));
    class.find("$$Lambda").map_or(class, |start| &class[..start + "$$Lambda".len()])
}

/// `class` is spelled as in `java/util/HashMap`. Its package stands in for a module.
fn name_of(class: &str, method: &str, file: Option<String>) -> Name {
    let class = without_numbers(class);
    let package = class.rsplit_once('/').map(|(package, _)| package);
    Name {
        function: format!("{}.{method}", class.replace('/', ".")).into(),
        owner: Some(
            package.map_or("(default package)".to_owned(), |package| package.replace('/', ".")).into(),
        ),
        file: file.map(|file| package.map_or(file.clone(), |package| format!("{package}/{file}")).into()),
        line: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_same_in_every_run_and_version() {
        for class in ["a/B$$Lambda$12", "a/B$$Lambda$7/0x0000000840060840", "a/B$$Lambda+0x00007f3c14000a00"]
        {
            assert_eq!(&*name_of(class, "run", None).function, "a.B$$Lambda.run");
        }
        let name = name_of("java/util/HashMap$Node", "<init>", Some("HashMap.java".into()));
        assert_eq!(&*name.function, "java.util.HashMap$Node.<init>");
        assert_eq!(
            (name.owner, name.file),
            (Some("java.util".into()), Some("java/util/HashMap.java".into()))
        );
    }

    #[test]
    fn a_line_table_has_short_and_long_steps() {
        let table = [LONG_STEP, 0, 80, 4 << 3 | 1, LONG_STEP, 6, 3, 0];
        let lines = lines_in(Stream::new(&table, 17)).unwrap();
        let lines: Vec<_> = lines.iter().map(|line| (line.start, line.number)).collect();
        assert_eq!(lines, [(0, 40), (4, 41), (7, 39)]);
        assert!(lines_in(Stream::new(&table[..7], 17)).is_none());
    }
}
