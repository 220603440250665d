//! Lines and inlined calls from DWARF.
//!
//! Addresses come in sorted batches. Only the units that hold one are read, each once a batch,
//! and little is kept of them, so memory does not grow with the size of the debug data.

mod fields;
mod functions;
mod lines;
mod naming;
mod outlined;
mod sections;
mod variables;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farprof_elf::ElfError;
use farprof_log::Logged;
use farprof_wire::{AddressLines, SourceFrame, without_outlining};
use gimli::{Dwarf, DwoId, Unit, UnitOffset, UnitRef};
use rustc_hash::{FxHashMap, FxHashSet};

use self::functions::Call;
use self::lines::{Checksums, LineTable};
use self::naming::{FunctionNamer, Home};
use self::sections::Sections;
use crate::Places;
use crate::find::{self, Found};
use crate::intervals::{Interval, Intervals};

type Slice<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

/// The first units to be used are the likeliest to be hot, so their indexes are kept.
const KEPT_UNITS: usize = 48;
/// So are those of units this large, which would be slow to read every second.
const LARGE_UNIT_BYTES: usize = 4 << 20;
/// The file's pages leave resident memory after this much has been read.
const RELEASE_BYTES: usize = 8 << 20;

struct Files {
    main: Sections,
    shared: Option<Sections>,
    debug: Found,
    packages: std::cell::OnceCell<Vec<Sections>>,
    /// The module's path.
    path: String,
    places: Places,
}

struct UnitIndex<'a> {
    unit: Unit<Slice<'a>>,
    lines: Option<LineTable<'a>>,
    functions: Option<Intervals>,
}

struct Reader<'a> {
    files: &'a Files,
    dwarf: Rc<Dwarf<Slice<'a>>>,
    namer: FunctionNamer<'a>,
    /// The offsets of the units in `by_address`.
    offsets: Vec<usize>,
    by_address: Intervals,
    /// Whether `by_address` also has the units that `.debug_aranges` leaves out.
    has_all_units: bool,
    kept: FxHashMap<usize, UnitIndex<'a>>,
    unreleased_bytes: usize,
    checksums: Checksums,
    variables: variables::Index,
    problem: Option<String>,
}

self_cell::self_cell!(
    struct Opened {
        owner: Files,
        #[not_covariant]
        dependent: Reader,
    }
);

pub struct DebugData(Opened);

impl DebugData {
    pub fn open(
        debug: &Found,
        shared: Option<&Found>,
        path: &str,
        places: &Places,
    ) -> Result<Self, ElfError> {
        let open = |found: &Found| {
            let sections = Sections::open(&found.elf, false, places)?;
            places.memory.fetch_sub(sections.inflated_size, Relaxed);
            Ok::<_, ElfError>(sections)
        };
        let files = Files {
            main: open(debug)?,
            shared: shared.map(open).transpose()?,
            debug: debug.clone(),
            packages: Default::default(),
            path: path.to_owned(),
            places: places.clone(),
        };
        Ok(Self(Opened::new(files, |files| Reader::new(files))))
    }

    /// The frames of those of `addresses` that have any, in order. `addresses` is sorted.
    pub fn lines(&mut self, addresses: &[u64]) -> Vec<AddressLines> {
        self.0.with_dependent_mut(|_, reader| reader.lines(addresses))
    }

    /// The addresses in `function` at which a row of the line table starts.
    pub fn line_starts(&mut self, function: Range<u64>) -> Vec<u64> {
        self.0
            .with_dependent_mut(|_, reader| reader.line_starts(function).ok_or_log("read a line table"))
            .unwrap_or_default()
    }

    /// The field at an offset into the variable that starts at `address`, such as `.queue.head`.
    pub fn field_of_variable(&mut self, address: u64, offset: u64) -> Option<String> {
        self.0.with_dependent_mut(|_, reader| {
            let variable = reader.static_variable(address)?;
            fields::of_variable(&mut reader.namer, variable, offset)
        })
    }

    /// The name of the structure that a register points to at an instruction, and its field at an offset.
    pub fn field_of_pointee(
        &mut self,
        instruction: u64,
        register: u8,
        offset: u64,
    ) -> Option<(String, String)> {
        self.0.with_dependent_mut(|_, reader| {
            let variables =
                reader.variables_in(register, instruction).ok_or_log("read a function's variables")?;
            variables
                .into_iter()
                .rev()
                .find_map(|variable| fields::of_pointee(&mut reader.namer, variable, offset))
        })
    }

    /// The MD5 of a source file that [`Self::lines`] has named.
    pub fn checksum(&self, path: &str) -> Option<[u8; 16]> {
        self.0.with_dependent(|_, reader| reader.checksums.get(path).copied())
    }

    /// When the program was written, or else its debug file.
    pub fn written(&self) -> Option<u64> {
        let files = self.0.borrow_owner();
        files.places.built.or_else(|| files.debug.place.written())
    }

    /// The first thing that was damaged or missing.
    pub fn problem(&self) -> Option<String> {
        self.0.with_dependent(|_, reader| reader.problem.clone())
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        let held: u64 = [&self.main].into_iter().chain(&self.shared).map(|file| file.inflated_size).sum();
        self.places.memory.fetch_add(held, Relaxed);
    }
}

impl<'a> Reader<'a> {
    fn new(files: &'a Files) -> Self {
        let mut dwarf = files.main.dwarf();
        if let Some(shared) = &files.shared {
            dwarf.set_sup(shared.dwarf());
        }
        let (mut offsets, mut ranges) = (Vec::new(), Vec::new());
        let mut headers = dwarf.debug_aranges.headers();
        while let Ok(Some(header)) =
            headers.next().logged(format_args!("read .debug_aranges of {}", files.path))
        {
            let mut entries = header.entries();
            while let Ok(Some(entry)) = entries.next() {
                ranges.extend(Interval::new(entry.range().begin..entry.range().end, offsets.len()));
            }
            offsets.push(header.debug_info_offset().0);
        }
        let dwarf = Rc::new(dwarf);
        Self {
            files,
            namer: FunctionNamer::new(files, dwarf.clone()),
            dwarf,
            offsets,
            by_address: Intervals::new(ranges),
            has_all_units: false,
            kept: FxHashMap::default(),
            unreleased_bytes: 0,
            checksums: Checksums::default(),
            variables: Default::default(),
            problem: None,
        }
    }

    /// Clang writes no `.debug_aranges`, and one program can mix compilers.
    fn index_other_units(&mut self) {
        self.has_all_units = true;
        let known: FxHashSet<_> = self.offsets.iter().copied().collect();
        let mut ranges: Vec<_> = self.by_address.before(u64::MAX).collect();
        for offset in self.files.main.units() {
            // The kernel maps the pages around each one that is touched.
            self.count_read(64 << 10);
            if known.contains(&offset) {
                continue;
            }
            let read = self.files.main.header(offset).and_then(|header| {
                let mut list = self.dwarf.unit_ranges(&self.dwarf.unit(header)?)?;
                while let Some(range) = list.next()? {
                    ranges.extend(Interval::new(range.begin..range.end, self.offsets.len()));
                }
                Ok(())
            });
            self.note_damage(read);
            self.offsets.push(offset);
        }
        self.by_address = Intervals::new(ranges);
    }

    fn note_damage(&mut self, read: gimli::Result<()>) {
        if let Err(error) = read {
            self.problem.get_or_insert_with(|| format!("Some of its debug data is damaged ({error})."));
        }
    }

    fn count_read(&mut self, bytes: usize) {
        self.unreleased_bytes += bytes;
        if self.unreleased_bytes >= RELEASE_BYTES {
            self.unreleased_bytes = 0;
            let others = self.files.shared.iter().chain(self.files.packages.get().into_iter().flatten());
            others.chain([&self.files.main]).for_each(|file| file.elf.release_pages());
        }
    }

    fn lines(&mut self, addresses: &[u64]) -> Vec<AddressLines> {
        if !self.has_all_units && addresses.iter().any(|address| self.by_address.find(*address).is_none()) {
            self.index_other_units();
        }
        let mut found = Vec::with_capacity(addresses.len());
        for (unit, members) in self.by_address.group(addresses) {
            let members: Vec<_> = members.into_iter().map(|member| addresses[member]).collect();
            let read = self.read_unit(self.offsets[unit], &members, &mut found);
            self.note_damage(read);
        }
        found.sort_unstable_by_key(|entry| entry.address);
        found
    }

    fn take_unit(&mut self, offset: usize) -> gimli::Result<UnitIndex<'a>> {
        if let Some(index) = self.kept.remove(&offset) {
            return Ok(index);
        }
        let mut unit = self.dwarf.unit(self.files.main.header(offset)?)?;
        let lines = unit.line_program.take().map(LineTable::read).transpose()?;
        Ok(UnitIndex { unit, lines, functions: None })
    }

    /// The unit is kept, since its lines are asked for next.
    fn line_starts(&mut self, function: Range<u64>) -> gimli::Result<Vec<u64>> {
        let Some(unit) = self.by_address.find(function.start) else { return Ok(Vec::new()) };
        let index = self.take_unit(self.offsets[unit])?;
        let starts = index.lines.as_ref().map_or(Ok(Vec::new()), |lines| lines.row_addresses(function));
        self.kept.insert(self.offsets[unit], index);
        starts
    }

    fn read_unit(
        &mut self,
        offset: usize,
        addresses: &[u64],
        found: &mut Vec<AddressLines>,
    ) -> gimli::Result<()> {
        let mut index = self.take_unit(offset)?;
        let dwarf = self.dwarf.clone();
        let UnitIndex { unit, lines, functions } = &mut index;
        let unit = unit.unit_ref(&dwarf);
        let mut size = unit.header.length_including_self();
        let mut chains = None;
        if let Some(id) = unit.dwo_id {
            chains = self.with_split_unit(unit, id, |reader, split| {
                size += split.header.length_including_self();
                reader.named_chains(Home::Split, split, functions, addresses)
            });
        }
        let chains = chains.unwrap_or_else(|| self.named_chains(Home::Main, unit, functions, addresses))?;
        let positions = match lines {
            Some(lines) => lines.positions(addresses)?,
            None => vec![Default::default(); addresses.len()],
        };
        for ((address, mut chain), position) in addresses.iter().zip(chains).zip(positions) {
            if chain.is_empty() && position.file.is_some() {
                chain.push((Default::default(), position));
            }
            // Each function is at the place where it calls the next.
            let places = chain.iter().skip(1).map(|(_, site)| *site).chain([position]);
            let frames = chain.iter().zip(places).map(|(((function, start_line), _), place)| SourceFrame {
                function: function.clone(),
                file: place.file.and_then(|file| lines.as_mut()?.path(file, unit, &mut self.checksums)),
                line: place.line,
                start_line: *start_line,
                discriminator: place.discriminator,
            });
            let frames: Vec<_> = frames.collect();
            found.extend((!frames.is_empty()).then_some(AddressLines { address: *address, frames }));
        }
        if self.kept.len() < KEPT_UNITS || size >= LARGE_UNIT_BYTES {
            self.kept.insert(offset, index);
        }
        self.count_read(size);
        Ok(())
    }

    fn named_chains(
        &mut self,
        home: Home,
        unit: UnitRef<'_, Slice<'_>>,
        index: &mut Option<Intervals>,
        addresses: &[u64],
    ) -> gimli::Result<Vec<NamedChain>> {
        let index = match index {
            Some(index) => index,
            None => index.insert(functions::index(unit)?),
        };
        let mut named = vec![Vec::new(); addresses.len()];
        let mut names = FxHashMap::default();
        for (function, members) in index.group(addresses) {
            let inside: Vec<_> = members.iter().map(|member| addresses[*member]).collect();
            for (member, chain) in
                members.into_iter().zip(functions::chains(unit, UnitOffset(function), &inside)?)
            {
                let mut caller_is_outlined = false;
                for Call { entry, site } in chain {
                    let (name, is_outlined) =
                        names.entry(entry).or_insert_with(|| self.name_of(home, unit, entry)).clone();
                    // Clang makes two functions of one body, and inlines one in the other.
                    if !(std::mem::replace(&mut caller_is_outlined, is_outlined) && is_outlined) {
                        named[member].push((name, site));
                    }
                }
            }
        }
        Ok(named)
    }

    /// A function's name and first line, and whether it is the body of an OpenMP construct.
    fn name_of(
        &mut self,
        home: Home,
        unit: UnitRef<'_, Slice<'_>>,
        entry: UnitOffset,
    ) -> ((Option<Arc<str>>, u32), bool) {
        let name = self.namer.name(home, unit, entry);
        let Some(stem) = name.0.as_deref().and_then(without_outlining) else { return (name, false) };
        let host = outlined::host(unit, entry, stem).and_then(|host| self.namer.name(home, unit, host).0);
        ((host.or(name.0), name.1), true)
    }

    /// Finds the rest of a skeleton unit, in a package or a `.dwo` file.
    fn with_split_unit<T>(
        &mut self,
        skeleton: UnitRef<'_, Slice<'a>>,
        id: DwoId,
        read: impl FnOnce(&mut Self, UnitRef<'_, Slice<'_>>) -> T,
    ) -> Option<T> {
        let Files { debug, packages, path, places, .. } = self.files;
        let open = |found: Found| {
            Sections::open(&found.elf, true, places)
                .ok_or_log(format_args!("read the DWARF in {}", found.place.shown))
        };
        for package in packages
            .get_or_init(|| find::packages(path, debug, places).into_iter().filter_map(open).collect())
        {
            if let Ok(Some(dwarf)) = package.package().and_then(|package| package.find_cu(id, skeleton.dwarf))
                && let Ok(Some(header)) = dwarf.units().next()
                && let Some(unit) = split_unit(&dwarf, header, &skeleton)
            {
                return Some(read(self, unit.unit_ref(&dwarf)));
            }
        }
        let name = lines::join([skeleton.comp_dir, skeleton.attr_string(skeleton.dwo_name().ok()??).ok()]);
        for place in find::split_files(&name, path, places) {
            let Some(sections) = Found::open(place, places).and_then(open) else { continue };
            let mut dwarf = sections.dwarf();
            dwarf.make_dwo(skeleton.dwarf);
            let found = sections
                .units()
                .find_map(|offset| split_unit(&dwarf, sections.header(offset).ok()?, &skeleton));
            if let Some(unit) = found {
                return Some(read(self, unit.unit_ref(&dwarf)));
            }
        }
        self.problem.get_or_insert_with(|| {
            format!("Inlined functions are missing: {name} was not found. Give its directory, or a .dwp file's, with --search-dir.")
        });
        None
    }
}

fn split_unit<'a>(
    dwarf: &Dwarf<Slice<'a>>,
    header: gimli::UnitHeader<Slice<'a>>,
    skeleton: &Unit<Slice<'a>>,
) -> Option<Unit<Slice<'a>>> {
    let mut unit = dwarf.unit(header).ok().filter(|unit| unit.dwo_id == skeleton.dwo_id)?;
    unit.copy_relocated_attributes(skeleton);
    Some(unit)
}

/// Each function's name and first line, and the place where the one before calls it.
type NamedChain = Vec<((Option<Arc<str>>, u32), lines::Position)>;
