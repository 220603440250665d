//! Turns frames into functions, files and lines. A name is demangled when it is first needed.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};

use farprof_wire::{Frame, ModuleKind, ModuleNames, SourceFrame, Symbol};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::segment::Segment;
use crate::{Key, Profile, Value, function_name};

/// The outermost frame of every stack that is known not to reach its thread's first frame.
pub const CUT_STACK: &str = "[cut stack]";
/// The frame of CPU time that the kernel counted and no sample saw.
pub const UNSAMPLED: &str = "[unsampled]";
/// The only frame of a sample that has none.
pub(crate) const NO_STACK: &str = "[no stack]";

/// Stands for a name or path. Equal texts have equal ids.
pub(crate) type Text = NonZeroU32;

/// A frame, or a function inlined into one. What a query does not group by is left out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub function: Option<Text>,
    pub module: Option<Text>,
    pub kind: Option<ModuleKind>,
    pub file: Option<Text>,
    pub line: u32,
    /// An index into [`Profile::modules`], and an address there.
    pub address: Option<(u32, u64)>,
    pub inlined: bool,
    pub start_line: u32,
    pub unnamed: bool,
    pub block: Option<Text>,
    pub in_loop: Option<Text>,
}

/// A frame as readers see it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Place<'a> {
    pub function: &'a str,
    pub module: &'a str,
    /// Known along with the module. A loadable module has the kernel's, and a script its runtime's.
    #[serde(skip)]
    pub kind: Option<ModuleKind>,
    pub file: Option<&'a str>,
    /// Zero when it is not known.
    pub line: u32,
    /// An index into [`Profile::modules`], and an address there.
    pub address: Option<(u32, u64)>,
    /// Whether it was inlined into the frame before it. Known only along with the address.
    pub inlined: bool,
    /// Where the function is declared, or zero. Known only along with the address.
    #[serde(skip)]
    pub start_line: u32,
    #[serde(skip)]
    pub block: Option<&'a str>,
    #[serde(skip)]
    pub in_loop: Option<&'a str>,
}

impl Place<'_> {
    pub fn value(&self, key: &Key) -> Value {
        match key {
            Key::Function => self.function.into(),
            Key::Module => self.module.into(),
            Key::SourceFile => self.file.map_or(Value::Missing, Value::from),
            Key::SourceLine if self.line > 0 => Value::Number(self.line.into()),
            Key::Address => self.address.map_or(Value::Missing, |at| Value::Text(format!("{:#x}", at.1))),
            Key::Block => self.block.map_or(Value::Missing, Value::from),
            Key::Loop => self.in_loop.map_or(Value::Missing, Value::from),
            _ => Value::Missing,
        }
    }
}

#[derive(Default)]
struct NameTable {
    symbols: BTreeMap<u64, Symbol>,
    lines: FxHashMap<u64, Vec<SourceFrame>>,
}

impl NameTable {
    fn symbol(&self, address: u64) -> Option<&Symbol> {
        // Bare bounds can lie within a symbol that a later search named.
        let near = self.symbols.range(..=address).rev().take(4).map(|entry| entry.1);
        let mut holders = near.filter(|symbol| address - symbol.start < symbol.size.max(1));
        let innermost = holders.next()?;
        Some(
            std::iter::once(innermost)
                .chain(holders)
                .find(|symbol| symbol.name.is_some())
                .unwrap_or(innermost),
        )
    }
}

#[derive(Default)]
pub(crate) struct Names {
    tables: FxHashMap<(usize, Option<usize>), NameTable>,
    texts: boxcar::Vec<Arc<str>>,
    text_ids: Mutex<FxHashMap<Arc<str>, Text>>,
    functions: Mutex<FxHashMap<Arc<str>, Text>>,
}

/// The addresses of generated and interpreted code mean something only within their segment.
fn table_key(module: usize, kind: ModuleKind, segment: usize) -> (usize, Option<usize>) {
    (module, matches!(kind, ModuleKind::Jit | ModuleKind::Named).then_some(segment))
}

impl Names {
    pub fn add(&mut self, module: usize, kind: ModuleKind, segment: usize, names: ModuleNames) {
        let table = self.tables.entry(table_key(module, kind, segment)).or_default();
        for symbol in names.symbols {
            if symbol.name.is_some() || table.symbols.get(&symbol.start).is_none_or(|old| old.name.is_none())
            {
                table.symbols.insert(symbol.start, symbol);
            }
        }
        table.lines.extend(names.lines.into_iter().map(|entry| (entry.address, entry.frames)));
    }

    /// What is stored for an address: its function, and its lines.
    pub fn stored(
        &self,
        module: usize,
        kind: ModuleKind,
        segment: usize,
        address: u64,
    ) -> (Option<&Symbol>, &[SourceFrame]) {
        let Some(table) = self.tables.get(&table_key(module, kind, segment)) else { return (None, &[]) };
        (table.symbol(address), table.lines.get(&address).map_or(&[], Vec::as_slice))
    }

    pub fn has_symbol(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let symbols = self.tables.values().flat_map(|table| table.symbols.values());
        symbols.filter_map(|symbol| symbol.name.as_deref()).any(is_wanted)
    }

    /// Whether lines are stored for this very address of an ELF module, even if only to say that it has none.
    pub fn has_lines(&self, module: usize, address: u64) -> bool {
        self.tables.get(&(module, None)).is_some_and(|table| table.lines.contains_key(&address))
    }

    pub fn text(&self, text: Text) -> &str {
        &self.texts[text.get() as usize - 1]
    }

    pub fn intern(&self, text: &str) -> Text {
        let mut ids = self.text_ids.lock().expect("no panic holds this lock");
        ids.get(text).copied().unwrap_or_else(|| {
            let text = Arc::<str>::from(text);
            let id = Text::MIN.saturating_add(self.texts.push(text.clone()) as u32);
            ids.insert(text, id);
            id
        })
    }

    pub fn place(&self, location: &Location) -> Place<'_> {
        Place {
            function: location.function.map_or("", |text| self.text(text)),
            module: location.module.map_or("", |text| self.text(text)),
            kind: location.kind,
            file: location.file.map(|text| self.text(text)),
            line: location.line,
            address: location.address,
            inlined: location.inlined,
            start_line: location.start_line,
            block: location.block.map(|text| self.text(text)),
            in_loop: location.in_loop.map(|text| self.text(text)),
        }
    }

    pub fn marker(&self, name: &str) -> Location {
        let name = Some(self.intern(name));
        Location { function: name, module: name, ..Location::default() }
    }

    fn function(&self, symbol: &Arc<str>) -> Text {
        let functions = || self.functions.lock().expect("no panic holds this lock");
        let known = functions().get(symbol).copied();
        known.unwrap_or_else(|| {
            let name = self.intern(&function_name(symbol));
            functions().insert(symbol.clone(), name);
            name
        })
    }
}

/// Frames with the same key have the same names, whatever their segments.
pub(crate) type FrameKey = (Option<(usize, Option<usize>)>, u64);

impl Profile {
    pub(crate) fn frame_key(&self, segment: &Segment, frame: Frame) -> FrameKey {
        let module = self.parts[segment.part].modules.get(&frame.module);
        (module.map(|&index| table_key(index, self.modules[index].module.kind, segment.index)), frame.address)
    }

    /// The symbol and the frames that are stored for an address in an ELF file of [`Profile::modules`].
    pub fn stored_names(&self, module: usize, address: u64) -> (Option<&Symbol>, &[SourceFrame]) {
        self.names.stored(module, ModuleKind::Elf, 0, address)
    }

    /// The name of the function, GOT slot or variable there, with the offset into it unless that is zero.
    pub fn symbol_at(&self, module: usize, address: u64) -> Option<String> {
        let symbol = self.stored_names(module, address).0?;
        let name = function_name(symbol.name.as_deref()?);
        Some(if symbol.start == address { name } else { format!("{name}+{:#x}", address - symbol.start) })
    }
}

/// Which of the functions at an address are wanted.
#[derive(Clone, Copy)]
pub(crate) enum Inlined {
    All,
    Innermost,
    None,
}

/// Names frames for one thread. It remembers texts by where they are stored, to spare hashing them.
pub(crate) struct Locator<'a> {
    pub merge_unnamed: bool,
    profile: &'a Profile,
    functions: FxHashMap<usize, Text>,
    texts: FxHashMap<usize, Text>,
}

impl<'a> Locator<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        Self { merge_unnamed: false, profile, functions: FxHashMap::default(), texts: FxHashMap::default() }
    }

    fn text(&mut self, text: &'a str) -> Text {
        *self.texts.entry(text.as_ptr().addr()).or_insert_with(|| self.profile.names.intern(text))
    }

    /// Gives at least one location, outermost first.
    pub fn locate(
        &mut self,
        segment: &Segment,
        frame: Frame,
        inlined: Inlined,
        mut give: impl FnMut(Location),
    ) {
        match self.profile.parts[segment.part].modules.get(&frame.module) {
            Some(&index) => self.locate_in(index, segment.index, frame.address, inlined, give),
            None => give(self.profile.names.marker("[unknown]")),
        }
    }

    /// The same for an address in one of [`Profile::modules`].
    pub fn locate_in(
        &mut self,
        index: usize,
        segment: usize,
        address: u64,
        inlined: Inlined,
        mut give: impl FnMut(Location),
    ) {
        let (profile, names) = (self.profile, &self.profile.names);
        let module = &profile.modules[index];
        if module.module.kind == ModuleKind::Marker {
            return give(names.marker(&module.name));
        }
        let (symbol, lines) = names.stored(index, module.module.kind, segment, address);
        // A runtime's own names are not symbols: `Cache.cold` is a method, and no part of a function.
        let is_plain = module.module.kind == ModuleKind::Named
            && module.name.starts_with('[')
            && symbol.is_some_and(|symbol| symbol.owner.is_some());
        let kind = Some(module.module.kind);
        let module = symbol.and_then(|symbol| symbol.owner.as_deref()).unwrap_or(&module.name);
        let depths = match (inlined, lines.len().max(1)) {
            (Inlined::All, depth) => 0..depth,
            (Inlined::Innermost, depth) => depth - 1..depth,
            (Inlined::None, _) => 0..1,
        };
        for depth in depths {
            let source = lines.get(depth);
            let name = source.and_then(|source| source.function.as_ref());
            let name = name.or(symbol.filter(|_| depth == 0).and_then(|symbol| symbol.name.as_ref()));
            let function = match name {
                Some(name) if is_plain => self.text(name),
                Some(name) => {
                    *self.functions.entry(name.as_ptr().addr()).or_insert_with(|| names.function(name))
                }
                None if self.merge_unnamed => names.intern(&format!("{module}+?")),
                None => {
                    let start = symbol.filter(|_| depth == 0).map_or(address, |symbol| symbol.start);
                    names.intern(&format!("{module}+{start:#x}"))
                }
            };
            give(Location {
                function: Some(function),
                module: Some(self.text(module)),
                kind,
                file: source.and_then(|source| source.file.as_deref()).map(|file| self.text(file)),
                line: source.map_or(0, |source| source.line),
                address: Some((index as u32, address)),
                inlined: depth > 0,
                start_line: source.map_or(0, |source| source.start_line),
                unnamed: name.is_none(),
                ..Location::default()
            });
        }
    }
}
