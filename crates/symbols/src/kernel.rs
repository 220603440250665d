//! The kernel as one module: names from kallsyms, and lines from vmlinux and `.ko` files.
//!
//! A function's name ties its running address to its address in the file. That needs no
//! knowledge of address randomisation, or of how the kernel lays out a module.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use farprof_log::Logged;
use farprof_wire::{AddressLines, Identity, SourceSpan, Symbol, SymbolLevel, SymbolStatus};
use rustc_hash::FxHashMap;

use crate::kallsyms::Kallsyms;
use crate::places::file_name;
use crate::{Depth, Lookup, ModuleSymbols, Places};

pub const HIDDEN_KERNEL_ADDRESSES: &str = "The kernel hides its addresses, so its functions have no names. \
    Add --sudo; if they stay hidden, run `sudo sysctl kernel.kptr_restrict=1` on the target.";

enum SymbolSource {
    Running(Kallsyms),
    /// The symbols in a result, by their start.
    Recorded(BTreeMap<u64, Symbol>),
}

/// The kernel's image, or one loadable module.
struct Part {
    identity: Identity,
    files: Option<ModuleSymbols>,
    /// Where the functions of each name lie in the file.
    starts: FxHashMap<Arc<str>, Vec<u64>>,
    /// From running addresses to the file's, for each section that has been met.
    shifts: Vec<u64>,
}

pub struct KernelSymbols {
    names: SymbolSource,
    release: String,
    places: Places,
    depth: Depth,
    parts: BTreeMap<Option<Arc<str>>, Part>,
}

impl KernelSymbols {
    /// This machine's kernel. `kallsyms` shows addresses by the rights of whoever opened it.
    pub fn running(kallsyms: File, places: &Places, depth: Depth) -> Self {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned();
        Self {
            names: SymbolSource::Running(Kallsyms::new(kallsyms)),
            release,
            places: places.clone(),
            depth,
            parts: BTreeMap::new(),
        }
    }

    /// See [`Kallsyms::keep_copy_in`].
    pub fn keep_copy_in(&mut self, directory: &Path) {
        if let SymbolSource::Running(kallsyms) = &mut self.names {
            kallsyms.keep_copy_in(directory);
        }
    }

    /// The kernel that a result describes. It knows only the symbols that it is told to remember.
    pub(crate) fn recorded(identities: Vec<Identity>, release: &str, places: &Places) -> Self {
        let (names, release) = (SymbolSource::Recorded(BTreeMap::new()), release.to_owned());
        let mut this =
            Self { names, release, places: places.clone(), depth: Depth::Lines, parts: BTreeMap::new() };
        identities.into_iter().for_each(|identity| this.open_part(identity));
        this
    }

    pub(crate) fn remember(&mut self, symbols: Vec<Symbol>) {
        if let SymbolSource::Recorded(known) = &mut self.names {
            *known = symbols.into_iter().map(|symbol| (symbol.start, symbol)).collect();
        }
    }

    fn open_part(&mut self, identity: Identity) {
        let files = (self.depth == Depth::Lines && !identity.build_id.is_empty()).then(|| {
            ModuleSymbols::of_build(identity.clone(), &self.paths(module_name(&identity)), &self.places)
        });
        let mut starts = FxHashMap::<_, Vec<_>>::default();
        for (name, start) in files
            .iter()
            .filter(|files| files.status().level == SymbolLevel::Lines)
            .flat_map(ModuleSymbols::all_symbols)
        {
            starts.entry(name).or_default().push(start);
        }
        self.parts.insert(
            identity.owner.as_deref().map(Arc::from),
            Part { identity, files, starts, shifts: Vec::new() },
        );
    }

    /// Where distributions put the file. Its debug file mirrors the path under /usr/lib/debug.
    fn paths(&self, module: Option<&str>) -> Vec<String> {
        let modules = format!("/lib/modules/{}", self.release);
        let Some(module) = module else {
            return vec![
                format!("/boot/vmlinux-{}", self.release),
                format!("{modules}/vmlinux"),
                format!("{modules}/build/vmlinux"),
            ];
        };
        let mut lists = self
            .places
            .roots
            .iter()
            .filter_map(|root| root.locate(&format!("{modules}/modules.dep"))?.open());
        let list = lists.next().and_then(|list| std::io::read_to_string(list).ok()).unwrap_or_default();
        let mut stems = list.lines().filter_map(|line| Some(line.split_once(':')?.0.rsplit_once(".ko")?.0));
        let listed = stems.find(|stem| file_name(stem).replace('-', "_") == module);
        let stem = listed.map_or(module.to_owned(), |stem| format!("{modules}/{stem}"));
        ["ko", "ko.xz", "ko.zst", "ko.gz"].map(|extension| format!("{stem}.{extension}")).into()
    }
}

fn module_name(identity: &Identity) -> Option<&str> {
    identity.owner.as_deref().map(|owner| owner.trim_matches(['[', ']']))
}

/// The build-id of the running kernel, or of one of its modules.
pub fn running_build_id(module: Option<&str>) -> Option<Vec<u8>> {
    const GNU_BUILD_ID: &[u8] = b"\x03\0\0\0GNU\0";
    let path = module.map_or("/sys/kernel/notes".to_owned(), |module| {
        format!("/sys/module/{module}/notes/.note.gnu.build-id")
    });
    let notes = fs::read(&path).ok_or_log(format_args!("read the build-id in {path:?}"))?;
    // A note is the lengths of its name and its value, its type, its name and its value.
    let at = (8..notes.len()).step_by(4).find(|at| notes[*at..].starts_with(GNU_BUILD_ID))?;
    notes[at + GNU_BUILD_ID.len()..].get(..notes[at - 4].into()).map(<[u8]>::to_vec)
}

impl Part {
    fn learn_shift(&mut self, symbol: &Symbol) -> Option<()> {
        let [start] = self.starts.get(symbol.name.as_ref()?)?[..] else { return None };
        let shift = start.wrapping_sub(symbol.start);
        (!self.shifts.contains(&shift)).then(|| self.shifts.push(shift))
    }

    /// Static functions can share a name, so only a shift that a unique name has shown is taken.
    fn shift(&self, symbol: &Symbol) -> Option<u64> {
        let mut shifts =
            self.starts.get(symbol.name.as_ref()?)?.iter().map(|start| start.wrapping_sub(symbol.start));
        shifts.find(|shift| self.shifts.contains(shift))
    }
}

impl Lookup for KernelSymbols {
    fn prepare(&mut self, addresses: &[u64]) {
        if let SymbolSource::Running(kallsyms) = &mut self.names {
            kallsyms.note_modules(&fs::read_to_string("/proc/modules").unwrap_or_default());
            kallsyms.prepare(addresses);
        }
    }

    fn function(&self, address: u64) -> Option<Range<u64>> {
        match &self.names {
            SymbolSource::Running(kallsyms) => kallsyms.function(address),
            SymbolSource::Recorded(_) => {
                self.symbol(address).map(|symbol| symbol.start..symbol.start.saturating_add(symbol.size))
            }
        }
    }

    fn symbol(&self, address: u64) -> Option<Symbol> {
        match &self.names {
            SymbolSource::Running(kallsyms) => kallsyms.symbol(address),
            SymbolSource::Recorded(symbols) => {
                let (_, symbol) = symbols.range(..=address).next_back()?;
                (address - symbol.start < symbol.size).then(|| symbol.clone())
            }
        }
    }

    fn lines(&mut self, mut addresses: &[u64]) -> Vec<AddressLines> {
        let mut functions = Vec::new();
        while let Some(first) = addresses.first() {
            let symbol = self.symbol(*first);
            let count = symbol
                .as_ref()
                .map_or(1, |symbol| addresses.partition_point(|at| at - symbol.start < symbol.size));
            let inside;
            (inside, addresses) = addresses.split_at(count);
            let Some(symbol) = symbol else { continue };
            if !self.parts.contains_key(&symbol.owner) && matches!(self.names, SymbolSource::Running(_)) {
                let mut identity =
                    Identity { owner: symbol.owner.as_deref().map(str::to_owned), ..Identity::default() };
                identity.build_id = running_build_id(module_name(&identity)).unwrap_or_default();
                self.open_part(identity);
            }
            self.parts.get_mut(&symbol.owner).and_then(|part| part.learn_shift(&symbol));
            functions.push((symbol, inside));
        }
        let mut lines = Vec::new();
        for (owner, part) in &mut self.parts {
            let shifted = functions.iter().filter(|(symbol, _)| symbol.owner == *owner).filter_map(
                |(symbol, inside)| {
                    let shift = part.shift(symbol)?;
                    Some(inside.iter().map(move |address| (address.wrapping_add(shift), *address)))
                },
            );
            let running: BTreeMap<_, _> = shifted.flatten().collect();
            let Some(files) = &mut part.files else { continue };
            let found = files.lines(&running.keys().copied().collect::<Vec<_>>());
            lines.extend(
                found.into_iter().map(|entry| AddressLines { address: running[&entry.address], ..entry }),
            );
        }
        lines.sort_unstable_by_key(|entry| entry.address);
        lines
    }

    fn describe_source(&self, span: &mut SourceSpan) {
        self.parts.values().flat_map(|part| &part.files).for_each(|files| files.describe_source(span));
    }

    fn release_pages(&self) {
        self.parts.values().flat_map(|part| &part.files).for_each(ModuleSymbols::release_pages);
    }

    fn identities(&self) -> Vec<Identity> {
        self.parts
            .values()
            .map(|part| part.identity.clone())
            .filter(|identity| !identity.build_id.is_empty())
            .collect()
    }

    fn status(&self) -> SymbolStatus {
        let mut status = SymbolStatus { level: SymbolLevel::Symbols, ..SymbolStatus::default() };
        match &self.names {
            SymbolSource::Running(kallsyms) if kallsyms.is_hidden => {
                return SymbolStatus {
                    advice: Some(HIDDEN_KERNEL_ADDRESSES.to_owned()),
                    ..SymbolStatus::default()
                };
            }
            SymbolSource::Running(_) => status.found.push(format!("{}/proc/kallsyms", self.places.side)),
            SymbolSource::Recorded(_) => status.level = SymbolLevel::None,
        }
        for (owner, part) in &self.parts {
            let Some(own) = part.files.as_ref().map(ModuleSymbols::status) else { continue };
            if own.level == SymbolLevel::Lines {
                status.level = own.level;
                status.found.extend(own.found);
            } else if owner.is_none() {
                status.searched = own.searched;
                status.advice = Some("For lines, install the kernel's debug package, or give vmlinux's directory with --search-dir.".to_owned());
            }
        }
        status
    }
}
