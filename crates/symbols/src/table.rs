//! The functions in one ELF symbol table.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use farprof_elf::Elf;
use farprof_log::Logged;
use farprof_wire::without_outlining;
use object::read::elf::{ElfFile, FileHeader, SectionHeader, Sym};
use object::{Endianness, Object, ObjectSymbol, elf};

use crate::data::Variables;
use crate::folded;
use crate::intervals::{Interval, Intervals};
use crate::relocate::section_address;
use crate::spelling::{alias_rank, hides_name, plain_name};

/// Set in an interval's value, which is otherwise the offset of the symbol's name.
const LOCAL: u32 = 1 << 31;
const WEAK: u32 = 1 << 30;
/// A local symbol with no type, which may be a label within a function.
const BARE: u32 = 1 << 29;

pub struct SymbolTable {
    elf: Arc<Elf>,
    names: Range<usize>,
    sized: Intervals,
    /// Symbols with no size, as assembly often has. Each reaches to the end of its section.
    labels: Intervals,
    /// Whether every function is listed, and not only those that are exported.
    pub is_complete: bool,
    variables: OnceCell<Option<Variables>>,
}

/// A function's bounds. Its name is read only when it is wanted.
#[derive(Clone)]
pub struct Entry<'a> {
    pub range: Range<u64>,
    table: &'a SymbolTable,
    among: &'a Intervals,
    address: u64,
}

impl SymbolTable {
    /// Reads `.symtab` or `.dynsym`. `None` if it is missing or damaged.
    pub fn read(elf: &Arc<Elf>, kind: elf::SectionType) -> Option<Self> {
        let by_section = match elf.object() {
            Ok(object::File::Elf32(file)) => Self::index(elf, &file, kind),
            Ok(object::File::Elf64(file)) => Self::index(elf, &file, kind),
            _ => None,
        };
        by_section.or_else(|| (kind == elf::SHT_DYNSYM).then(|| Self::of_loaded_part(elf))?)
    }

    fn of_loaded_part(elf: &Arc<Elf>) -> Option<Self> {
        let ((symbols, names), endian) = (elf.loaded_symbols()?, object::LittleEndian);
        let functions = symbols.iter().filter(|symbol| {
            matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC)
                && !symbol.is_undefined(endian)
                && symbol.st_name(endian) < BARE
        });
        let sized = functions.filter_map(|symbol| {
            let start = symbol.st_value(endian);
            Interval::new(
                start..start.saturating_add(symbol.st_size(endian)),
                symbol.st_name(endian) as usize,
            )
        });
        let (sized, labels) = (Intervals::new(sized.collect()), Intervals::new(Vec::new()));
        Some(Self { elf: elf.clone(), names, sized, labels, is_complete: false, variables: OnceCell::new() })
    }

    pub fn release_pages(&self) {
        self.elf.release_pages();
    }

    fn index<Header: FileHeader<Endian = Endianness>>(
        elf: &Arc<Elf>,
        file: &ElfFile<'_, Header>,
        kind: elf::SectionType,
    ) -> Option<Self> {
        let (endian, sections) = (file.endian(), file.elf_section_table());
        let table = sections.symbols(endian, elf.bytes(), kind).ok_or_log("read a symbol table")?;
        let (start, size) = sections.section(table.string_section()).ok()?.file_range(endian)?;
        let names = start as usize..start.checked_add(size)? as usize;
        let strings = elf.bytes().get(names.clone())?;
        let is_relocatable = file.elf_header().e_type(endian) == elf::ET_REL;
        let (mut sized, mut labels) = (Vec::with_capacity(table.len()), Vec::new());
        for (index, symbol) in table.enumerate() {
            let (kind, name) = (symbol.st_type(), symbol.st_name(endian));
            if !matches!(kind, elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE)
                || name == 0
                || name >= BARE
            {
                continue;
            }
            let Ok(Some(index)) = table.symbol_section(endian, symbol, index) else { continue };
            let Ok(section) = sections.section(index) else { continue };
            if !section.sh_flags(endian).contains(elf::SHF_EXECINSTR) {
                continue;
            }
            let base = if is_relocatable { section_address(index) } else { 0 };
            let start = base.wrapping_add(elf.machine.code_address(symbol.st_value(endian).into()));
            let flags = match (symbol.is_local(), kind) {
                (true, elf::STT_NOTYPE) => LOCAL | BARE,
                (true, _) => LOCAL,
                (false, _) if symbol.is_weak() => WEAK,
                (false, _) => 0,
            };
            let value = (name | flags) as usize;
            match symbol.st_size(endian).into() {
                // ARM marks code and data with `$x` and `$d`; `.L` starts an assembler's label.
                0 if matches!(strings.get(name as usize), Some(b'$' | b'.')) => {}
                0 => {
                    let section_start = base.wrapping_add(section.sh_addr(endian).into());
                    let end = section_start.saturating_add(section.sh_size(endian).into());
                    labels.extend(Interval::new(start..end, value));
                }
                size => sized.extend(Interval::new(start..start.saturating_add(size), value)),
            }
        }
        sized.shrink_to_fit();
        (sized.len() + labels.len() > 0).then(|| Self {
            elf: elf.clone(),
            names,
            sized: Intervals::new(sized),
            labels: Intervals::new(labels),
            is_complete: kind == elf::SHT_SYMTAB,
            variables: OnceCell::new(),
        })
    }

    /// The function whose stated size covers `address`.
    pub fn function(&self, address: u64) -> Option<Entry<'_>> {
        let found = self.sized.holding(address).max_by_key(|found| found.size)?;
        Some(Entry { range: found.start..found.end(), table: self, among: &self.sized, address })
    }

    /// The symbol without a size that comes just before `address`, reaching to the next symbol.
    pub fn label(&self, address: u64) -> Option<Entry<'_>> {
        let label = self.labels.holding(address).next()?;
        let is_nearest =
            self.sized.before(address).next().is_none_or(|function| function.start < label.start);
        let next = [self.sized.after(address), self.labels.after(address)].into_iter().flatten();
        let end = next.map(|next| next.start).fold(label.end(), u64::min);
        is_nearest.then_some(Entry { range: label.start..end, table: self, among: &self.labels, address })
    }

    /// The part of `bounds` around `address` that reaches into no function with a size, and across no label that starts one.
    pub fn narrow(&self, bounds: Range<u64>, address: u64) -> Range<u64> {
        let labels = self.labels.before(bounds.end).take_while(|label| label.start > bounds.start);
        let starts = labels.filter(|label| label.value & BARE == 0).map(|label| label.start);
        let sized = [
            self.sized.before(address).next().map(|before| before.end()),
            self.sized.after(address).map(|after| after.start),
        ];
        starts.chain(sized.into_iter().flatten()).fold(bounds.clone(), |bounds, edge| match edge <= address {
            true => bounds.start.max(edge)..bounds.end,
            false => bounds.start..bounds.end.min(edge),
        })
    }

    /// Leaves out the pieces that a compiler split from a function, and the resolvers of indirect ones.
    pub fn entries(&self, wanted: impl Fn(&str) -> bool) -> Vec<(String, u64)> {
        let Ok(object::File::Elf64(file)) = self.elf.object() else { return Vec::new() };
        let is_piece = |name: &str| {
            name.split('.').skip(1).any(|word| matches!(word, "cold" | "warm" | "part" | "__part"))
                || without_outlining(name).is_some()
        };
        (if self.is_complete { file.symbols() } else { file.dynamic_symbols() })
            .filter(|symbol| symbol.elf_symbol().st_type() == elf::STT_FUNC && symbol.is_definition())
            .filter_map(|symbol| Some((symbol.name().ok()?, symbol.address())))
            .filter(|(name, _)| wanted(name) && !is_piece(name))
            .map(|(name, address)| (plain_name(name.as_bytes()).to_string(), address))
            .collect()
    }

    /// The variables that `code` at `start` may refer to.
    pub fn variables_of(&self, start: u64, code: &[u8]) -> Vec<farprof_wire::Symbol> {
        self.variables().map(|variables| variables.used_by(&self.elf, start, code)).unwrap_or_default()
    }

    pub fn variable(&self, address: u64) -> Option<farprof_wire::Symbol> {
        self.variables()?.symbol(&self.elf.object().ok()?, address)
    }

    fn variables(&self) -> Option<&Variables> {
        self.variables.get_or_init(|| Variables::read(&self.elf, !self.is_complete)).as_ref()
    }

    /// Every symbol's name and address.
    pub fn all(&self) -> impl Iterator<Item = (Arc<str>, u64)> {
        let all = self.sized.before(u64::MAX).chain(self.labels.before(u64::MAX));
        all.map(|symbol| (plain_name(self.spelling(symbol)), symbol.start))
    }

    fn spelling(&self, symbol: Interval) -> &[u8] {
        let rest =
            self.elf.bytes()[self.names.clone()].get((symbol.value & !(LOCAL | WEAK | BARE)) as usize..);
        let name = rest.and_then(|rest| std::ffi::CStr::from_bytes_until_nul(rest).ok());
        name.map_or(&[], |name| name.to_bytes())
    }
}

impl Entry<'_> {
    /// [`Self::name`], followed by the other functions that the linker gave the same code.
    pub fn names(&self) -> Option<Arc<str>> {
        let same = self.among.holding(self.address).filter(|other| other.end() == self.range.end);
        let symbols = same.map(|other| (self.table.spelling(other), other.value & WEAK != 0));
        Some(folded::join(self.name()?, symbols))
    }

    /// Whether debug data that calls this function `written` is nearer to the source than its symbol.
    pub fn hides(&self, written: &str) -> bool {
        let mut symbols = self.among.holding(self.address);
        symbols.next().is_some_and(|only| hides_name(self.table.spelling(only), written))
            && symbols.next().is_none()
    }

    pub fn name(&self) -> Option<Arc<str>> {
        let aliases = self.among.holding(self.address).map(|alias| (self.table.spelling(alias), alias.value));
        let best = aliases.min_by_key(|(name, value)| (alias_rank(name, value & LOCAL != 0), *name));
        best.filter(|(name, _)| !name.is_empty()).map(|(name, _)| plain_name(name))
    }
}
