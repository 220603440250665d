//! The names of one ELF module, from every file that has some.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use farprof_elf::{Elf, ElfAddr, ElfError, GoFrame, GoFunction, GoTable, Machine};
use farprof_log::info;
use farprof_unwind::ElfTables;
use farprof_wire::access::{Datum, LINE_SIZE};
use farprof_wire::{AddressLines, Identity, SourceFrame, SourceSpan, Symbol, SymbolLevel, SymbolStatus};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

use crate::calls::{Target, targets};
use crate::dwarf::DebugData;
use crate::find::{self, Found, Search};
use crate::places::Located;
use crate::plt::{Callee, Plt};
use crate::table::{Entry, SymbolTable};
use crate::{Depth, Lookup, Places, identify};

pub struct ModuleSymbols {
    identity: Identity,
    machine: Machine,
    /// A file with the module's code, which a debug file lacks.
    binary: Option<Arc<Elf>>,
    plt: Option<Plt>,
    unwind: OnceCell<Option<ElfTables>>,
    tables: Vec<SymbolTable>,
    debug: Option<DebugData>,
    /// Goes before the other tables, so that stripping a Go program changes no name.
    go: Option<GoTable>,
    reads_lines: bool,
    status: SymbolStatus,
    pub(crate) met_other_build: bool,
}

enum Function<'a> {
    Go(GoFunction<'a>),
    Listed(Entry<'a>),
    Stub(Range<u64>),
    /// Known from the unwind tables or from its instructions, and perhaps named by a symbol with no size.
    Unwound(Range<u64>, Option<Entry<'a>>),
}

impl Function<'_> {
    fn range(&self) -> Range<u64> {
        let (Self::Go(GoFunction { range, .. })
        | Self::Listed(Entry { range, .. })
        | Self::Stub(range)
        | Self::Unwound(range, _)) = self;
        range.clone()
    }
}

impl ModuleSymbols {
    /// Names a module whose file is at hand. `path` is where the process saw it.
    pub fn of_file(binary: impl Into<Arc<Elf>>, path: &str, places: &Places, depth: Depth) -> Self {
        let binary = binary.into();
        let identity = identify(&binary, depth < Depth::Lines);
        let own = Found { elf: binary, place: Located::opened(path, places) };
        Self::open(identity, Some(own), &[path.to_owned()], places, depth)
    }

    /// Names a module from whatever is found of its build. It may have any of `paths`.
    pub fn of_build(identity: Identity, paths: &[String], places: &Places) -> Self {
        Self::open(identity, None, paths, places, Depth::Lines)
    }

    fn open(identity: Identity, own: Option<Found>, paths: &[String], places: &Places, depth: Depth) -> Self {
        let mut search = Search::new(places, &identity);
        search.found.extend(own);
        if depth > Depth::Bounds && !search.is_done() {
            search = search.run(paths);
        }
        let Search { found, searched, other_build, .. } = search;
        let has_code =
            |file: &&Found| file.elf.section(".text").is_some() || file.elf.section(".shstrtab").is_none();
        let binary = found.iter().find(has_code);
        let mut this = Self {
            identity,
            machine: found.first().map_or(Machine::Other, |file| file.elf.machine),
            binary: binary.map(|file| file.elf.clone()),
            plt: binary.map(|file| Plt::new(&file.elf)),
            unwind: OnceCell::new(),
            tables: Vec::new(),
            debug: None,
            go: binary.and_then(|file| GoTable::find(&file.elf)),
            reads_lines: depth == Depth::Lines,
            status: SymbolStatus::default(),
            met_other_build: other_build.is_some(),
        };
        if depth > Depth::Bounds {
            this.read_tables(&found, binary, places);
        }
        if let Some(file) = binary.filter(|_| this.go.is_some()) {
            let is_known = this.go.as_ref().is_some_and(GoTable::has_known_layout);
            let level = if this.reads_lines && is_known { SymbolLevel::Lines } else { SymbolLevel::Symbols };
            this.credit(file, level, places);
            if !is_known {
                this.status.advice = Some(
                    "Its release of Go is newer than farprof knows, so Go's own table gives no lines or inlined \
                     functions. Upgrade farprof."
                        .to_owned(),
                );
            }
        }
        let path = paths.first().map_or("", String::as_str);
        match found.last().filter(|file| file.has_dwarf()) {
            Some(file) if depth == Depth::Lines => this.read_debug_data(file, path, places),
            None if depth == Depth::Lines && this.go.is_none() => {
                let is_damaged = found.first().is_some_and(|file| file.elf.object().is_err());
                this.status.advice = advice(path, this.status.level, is_damaged, other_build)
            }
            _ => {}
        }
        if !searched.is_empty() {
            info!("{path}: looked for debug data in {}", searched.join(", "));
        }
        let SymbolStatus { level, found, advice, .. } = &this.status;
        info!("{path}: names at level {level:?} from {found:?}. {}", advice.as_deref().unwrap_or_default());
        if this.status.level < SymbolLevel::Lines {
            this.status.searched = searched;
        }
        this
    }

    fn credit(&mut self, file: &Found, level: SymbolLevel, places: &Places) {
        self.status.level = self.status.level.max(level);
        let shown = format!("{}{}", places.side, file.place.shown);
        if !self.status.found.contains(&shown) {
            self.status.found.push(shown);
        }
    }

    fn read_tables(&mut self, found: &[Found], binary: Option<&Found>, places: &Places) {
        // A debug file's table is the fullest.
        let full =
            found.iter().rev().find_map(|file| Some((file, SymbolTable::read(&file.elf, SHT_SYMTAB)?)));
        let mini = || {
            binary.and_then(|file| {
                Some((file, SymbolTable::read(&find::mini_debug_info(&file.elf, places)?, SHT_SYMTAB)?))
            })
        };
        let needs_exports = full.is_none();
        if let Some((file, table)) = full.or_else(mini) {
            self.tables.push(table);
            self.credit(file, SymbolLevel::Symbols, places);
        }
        if let Some(file) = binary.filter(|_| needs_exports)
            && let Some(table) = SymbolTable::read(&file.elf, SHT_DYNSYM)
        {
            self.tables.push(table);
            self.credit(file, SymbolLevel::Exports, places);
        }
    }

    fn read_debug_data(&mut self, file: &Found, path: &str, places: &Places) {
        let shared = find::shared_file(file, places).unwrap_or_else(|missing| {
            self.status.advice = Some(format!(
                "Some inlined functions have no names: {missing}, which its debug file shares with others, \
                 was not found. Give its directory with --search-dir."
            ));
            None
        });
        match DebugData::open(file, shared.as_ref(), path, places) {
            Ok(debug) => {
                self.debug = Some(debug);
                [file]
                    .into_iter()
                    .chain(&shared)
                    .for_each(|file| self.credit(file, SymbolLevel::Lines, places));
            }
            Err(ElfError::TooLarge(size)) => {
                self.status.advice = Some(format!(
                    "Its debug data takes {} MB once decompressed, which is over the memory limit, so only symbol \
                     tables were read. Copy {} to the host, and run `farprof finalize --search-dir DIR`.",
                    size >> 20,
                    file.place.shown
                ));
            }
            Err(error) => {
                self.status.advice =
                    Some(format!("Its debug data in {} cannot be read: {error}.", file.place.shown))
            }
        }
    }

    /// The symbols that are `wanted` and that calls enter by, with their addresses.
    pub fn entries(&self, wanted: impl Fn(&str) -> bool) -> Vec<(String, u64)> {
        self.tables.iter().flat_map(|table| table.entries(&wanted)).collect()
    }

    /// Every symbol's name and address.
    pub fn all_symbols(&self) -> impl Iterator<Item = (Arc<str>, u64)> {
        self.tables.iter().flat_map(SymbolTable::all)
    }

    fn listed(&self, address: u64) -> Option<Entry<'_>> {
        self.tables.iter().find_map(|table| table.function(address))
    }

    fn stub(&self, address: u64) -> Option<Range<u64>> {
        self.plt.as_ref()?.stub(address)
    }

    fn go_function(&self, address: u64) -> Option<GoFunction<'_>> {
        self.go.as_ref()?.function(address)
    }

    fn go_lines(&self, address: u64) -> Option<AddressLines> {
        let frame = |GoFrame { function, file, line, start_line }| SourceFrame {
            function: Some(text(function)),
            file: file.map(text),
            line,
            start_line,
            discriminator: 0,
        };
        Some(AddressLines {
            address,
            frames: self.go_function(address)?.frames(address)?.into_iter().map(frame).collect(),
        })
    }

    fn unwind_tables(&self) -> Option<&ElfTables> {
        self.unwind.get_or_init(|| ElfTables::new(self.binary.clone()?)).as_ref()
    }

    fn find(&self, address: u64) -> Option<Function<'_>> {
        if Datum::at(address).is_some() {
            return None;
        }
        let likely = || self.unwind_tables()?.likely_bounds(ElfAddr(address));
        self.stated(address).or_else(|| self.without_tables(address, likely()))
    }

    /// The function that a table gives bounds for. Finding any other means reading its instructions.
    fn stated(&self, address: u64) -> Option<Function<'_>> {
        if let Some(function) = self.go_function(address) {
            return Some(Function::Go(function));
        }
        if let Some(stub) = self.stub(address) {
            return Some(Function::Stub(stub));
        }
        if let Some(entry) = self.listed(address) {
            return Some(Function::Listed(entry));
        }
        let bounds = self.unwind_tables()?.function_bounds(ElfAddr(address))?;
        // The tables of a signal trampoline start a byte before it.
        let label = self.label_at(bounds.start.0).or_else(|| self.label_at(bounds.start.0 + 1));
        Some(Function::Unwound(bounds.start.0..bounds.end.0, label))
    }

    fn label_at(&self, start: u64) -> Option<Entry<'_>> {
        self.tables.iter().filter_map(|table| table.label(start)).find(|label| label.range.start == start)
    }

    /// A function that has no size in any table. `likely` are its bounds by its instructions.
    fn without_tables(&self, address: u64, likely: Option<Range<ElfAddr>>) -> Option<Function<'_>> {
        let likely = likely.map(|likely| {
            self.tables
                .iter()
                .fold(likely.start.0..likely.end.0, |bounds, table| table.narrow(bounds, address))
        });
        // Assembly has local labels within its functions too.
        let head = likely.as_ref().and_then(|likely| self.label_at(likely.start));
        // Among exports, the next symbol says nothing of where this one ends.
        let nearest =
            self.tables.iter().filter(|table| table.is_complete).find_map(|table| table.label(address));
        match nearest {
            Some(nearest) if head.is_none() => Some(Function::Listed(nearest)),
            _ => Some(Function::Unwound(likely?, head)),
        }
    }

    fn lines_of_code(&mut self, addresses: &[u64]) -> Vec<AddressLines> {
        if !self.reads_lines {
            return Vec::new();
        }
        let go_lines: Vec<_> = addresses.iter().filter_map(|address| self.go_lines(*address)).collect();
        // Looking for a stub, which no unit holds, would read every unit.
        let addresses: Vec<_> = addresses
            .iter()
            .copied()
            .filter(|address| self.stub(*address).is_none() && self.go_function(*address).is_none())
            .collect();
        let mut lines = self.debug.as_mut().map(|debug| debug.lines(&addresses)).unwrap_or_default();
        for entry in &mut lines {
            if let Some(Function::Listed(symbol) | Function::Unwound(_, Some(symbol))) =
                self.find(entry.address)
            {
                entry.frames[0].function.take_if(|written| !symbol.hides(written));
            }
        }
        lines.extend(go_lines);
        lines.sort_by_key(|entry| entry.address);
        lines
    }

    /// The two parts of the name of a [`Datum`].
    fn name_data(&mut self, address: u64) -> Option<AddressLines> {
        let variable_at = |address| self.tables.iter().find_map(|table| table.variable(address));
        let (name, rest) = match Datum::at(address)? {
            Datum::Variable(address) => {
                let Symbol { start, name, .. } = variable_at(address)?;
                let field =
                    self.debug.as_mut().and_then(|debug| debug.field_of_variable(start, address - start));
                (name?, field.unwrap_or_default())
            }
            Datum::Line(address) => {
                let (Symbol { start, name, .. }, line) =
                    (variable_at(address)?, address - address % LINE_SIZE);
                (name?, format!("{}{:#x}", if line < start { '-' } else { '+' }, line.abs_diff(start)))
            }
            Datum::Pointee { instruction, register, offset } => {
                let (name, field) =
                    self.debug.as_mut()?.field_of_pointee(instruction, register, offset.into())?;
                (name.into(), field)
            }
        };
        let frames =
            [name, rest.into()].map(|part| SourceFrame { function: Some(part), ..SourceFrame::default() });
        Some(AddressLines { address, frames: frames.into() })
    }

    fn symbol_of(&self, function: Function) -> Option<Symbol> {
        let range = function.range();
        let name = match function {
            Function::Go(function) => function.name().map(text),
            Function::Listed(entry) => entry.names(),
            Function::Unwound(_, label) => label.and_then(|label| label.name()),
            Function::Stub(range) => {
                let callee = self.plt.as_ref()?.slot_in(range).and_then(|slot| self.slot_name(slot));
                Some(callee.map_or("[plt]".into(), |callee| format!("{callee}@plt").into()))
            }
        };
        Some(Symbol { start: range.start, size: range.end - range.start, name, owner: None })
    }

    fn slot_name(&self, slot: u64) -> Option<Arc<str>> {
        match self.plt.as_ref()?.callee(slot)? {
            Callee::Named(name) => Some(name),
            Callee::At(address) => self.listed(address).filter(|entry| entry.range.start == address)?.name(),
        }
    }
}

fn text(bytes: &[u8]) -> Arc<str> {
    String::from_utf8_lossy(bytes).into()
}

fn advice(path: &str, level: SymbolLevel, is_damaged: bool, other_build: Option<String>) -> Option<String> {
    if is_damaged && level < SymbolLevel::Symbols {
        let text = "Its file is damaged or cut short. Copy or build it again, or give a sound copy with --search-dir.";
        return Some(text.to_owned());
    }
    let lacks = if level < SymbolLevel::Symbols { "It is stripped" } else { "It has no line data" };
    let is_packaged = ["/usr/", "/lib", "/bin/", "/sbin/"].iter().any(|system| path.starts_with(system))
        && !path.starts_with("/usr/local/");
    let remedy = match is_packaged {
        true => {
            "Install its debug package on the target (NAME-dbgsym, -dbg or -debuginfo), or set DEBUGINFOD_URLS."
        }
        false => {
            "Build it with -g, or give its debug file's directory to `farprof finalize --search-dir DIR`."
        }
    };
    match other_build {
        Some(other) => {
            Some(format!("{lacks}, and {other} is of another build, so it was not used. {remedy}"))
        }
        None if path.starts_with('[') => None,
        None => Some(format!("{lacks}. {remedy}")),
    }
}

impl Lookup for ModuleSymbols {
    fn function(&self, address: u64) -> Option<Range<u64>> {
        Some(self.find(address)?.range())
    }

    fn symbol(&self, address: u64) -> Option<Symbol> {
        self.symbol_of(self.find(address)?)
    }

    fn lines(&mut self, addresses: &[u64]) -> Vec<AddressLines> {
        let (data, addresses): (Vec<u64>, Vec<u64>) =
            addresses.iter().partition(|at| Datum::at(**at).is_some());
        let mut lines = self.lines_of_code(&addresses);
        lines.extend(data.into_iter().filter_map(|address| self.name_data(address)));
        lines
    }

    fn line_starts(&mut self, function: Range<u64>) -> Vec<u64> {
        match self.go_function(function.start) {
            _ if !self.reads_lines => Vec::new(),
            Some(go) => go.line_starts(),
            None => self.debug.as_mut().map(|debug| debug.line_starts(function)).unwrap_or_default(),
        }
    }

    fn code(&self, function: Range<u64>) -> Option<&[u8]> {
        self.binary
            .as_ref()?
            .bytes_from(ElfAddr(function.start))?
            .get(..(function.end - function.start) as usize)
    }

    fn architecture(&self) -> Option<&'static str> {
        Some(self.binary.as_ref()?.architecture)
    }

    fn callees(&self, start: u64, code: &[u8]) -> Vec<Symbol> {
        // Most targets are bytes that only look like a call, so nothing is spent on code with no name.
        let callee = |target| match target {
            Target::Code(address) => {
                let function = self
                    .stated(address)
                    .or_else(|| self.label_at(address).and_then(|_| self.find(address)))?;
                (function.range().start == address).then(|| self.symbol_of(function))?
            }
            Target::Slot(slot) => {
                Some(Symbol { start: slot, size: 8, name: Some(self.slot_name(slot)?), owner: None })
            }
        };
        let variables = self.tables.iter().flat_map(|table| table.variables_of(start, code));
        targets(self.machine, start, code).into_iter().filter_map(callee).chain(variables).collect()
    }

    fn describe_source(&self, span: &mut SourceSpan) {
        if let Some(debug) = &self.debug {
            span.md5 = span.md5.or_else(|| debug.checksum(&span.path));
            span.built = debug.written();
        }
    }

    fn release_pages(&self) {
        self.tables.iter().for_each(SymbolTable::release_pages);
        self.binary.iter().for_each(|binary| binary.release_pages());
    }

    fn identities(&self) -> Vec<Identity> {
        vec![self.identity.clone()]
    }

    fn status(&self) -> SymbolStatus {
        let problem = || self.debug.as_ref()?.problem();
        SymbolStatus { advice: self.status.advice.clone().or_else(problem), ..self.status.clone() }
    }
}
