//! The unwind tables of an ELF file.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use farprof_elf::{Elf, ElfAddr, GoTable};
use gimli::{BaseAddresses, UnwindSection};

use crate::arch::Call;
use crate::follow::{self, Functions};
use crate::link::Position;
use crate::tables::{Bytes, each_function};
use crate::{Arch, Binary, Followed, IndexEntry, Placed, Rule, Tables, Way};

const MAX_DEBUG_FRAME_BYTES: u64 = 64 << 20;

pub struct ElfTables {
    elf: Arc<Elf>,
    arch: Arch,
    eh_frame_hdr: (u64, Range<usize>),
    eh_frame: (u64, Range<usize>),
    debug_frame: Vec<u8>,
    index: Vec<IndexEntry>,
    go: Option<GoTable>,
    without_tables: Functions,
}

impl ElfTables {
    /// Cheap for a file with `.eh_frame_hdr` and no `.debug_frame`, as nearly all are. `None`
    /// for an architecture that cannot be unwound.
    pub fn new(elf: Arc<Elf>) -> Option<Self> {
        let arch = Arch::of(elf.machine)?;
        let place = |address: u64| Some((address, elf.range_from(ElfAddr(address))?));
        let eh_frame_hdr = elf.eh_frame_hdr.and_then(|address| place(address.0)).unwrap_or_default();
        let header = Placed { address: eh_frame_hdr.0, bytes: &elf.bytes()[eh_frame_hdr.1.clone()] };
        let searchable = header.search_table().and_then(|(address, _)| place(address));
        let has_search_table = searchable.is_some();
        let eh_frame = searchable
            .or_else(|| elf.section(".eh_frame").map(|section| (section.address.0, section.stored)))
            .unwrap_or_default();

        let (debug_frame, go) = (Self::debug_frame_of(&elf), GoTable::find(&elf));
        let mut tables = Self {
            elf,
            arch,
            eh_frame_hdr,
            eh_frame,
            debug_frame: Vec::new(),
            index: Vec::new(),
            go,
            without_tables: Functions::default(),
        };
        if !has_search_table {
            tables.index = tables.index_of(tables.tables().eh_frame(), &tables.tables().bases(), false);
        }
        tables.set_debug_frame(debug_frame.unwrap_or_default());
        Some(tables)
    }

    /// The `.debug_frame` of a binary or of its debug file.
    pub fn debug_frame_of(elf: &Elf) -> Option<Vec<u8>> {
        let section = elf.section(".debug_frame").filter(|section| section.size <= MAX_DEBUG_FRAME_BYTES)?;
        section.data(elf.bytes(), MAX_DEBUG_FRAME_BYTES).ok().map(Cow::into_owned)
    }

    /// Takes `.debug_frame` from elsewhere. Rules cached before this are out of date.
    pub fn set_debug_frame(&mut self, debug_frame: Vec<u8>) {
        self.debug_frame = debug_frame;
        let entries = self.index_of(self.tables().debug_frame(), &BaseAddresses::default(), true);
        self.index.retain(|entry| !entry.in_debug_frame);
        self.index.extend(entries);
        self.index.sort_unstable();
    }

    pub fn elf(&self) -> &Arc<Elf> {
        &self.elf
    }

    pub fn go(&self) -> Option<&GoTable> {
        self.go.as_ref()
    }

    fn code_before(&self, end: ElfAddr) -> Option<&[u8; 8]> {
        self.bytes_from(end.0.checked_sub(8)?)?.first_chunk()
    }

    /// What the instruction that ends at `end` calls, if that is a fixed address.
    pub fn direct_callee(&self, end: ElfAddr) -> Option<ElfAddr> {
        let Call::Direct(distance) = self.arch.call_before(self, end.0)? else { return None };
        Some(ElfAddr(end.0.wrapping_add_signed(distance)))
    }

    /// Where the instruction that ends at `end` always jumps, if that is a fixed address.
    pub fn direct_jump(&self, end: ElfAddr) -> Option<ElfAddr> {
        let distance = self.arch.jump_before(self.code_before(end)?)?;
        Some(ElfAddr(end.0.wrapping_add_signed(distance.into())))
    }

    /// Whether `address` is in a stub that leads to another file.
    pub fn is_stub(&self, address: ElfAddr) -> bool {
        self.bytes_from(address.0).is_some_and(|code| self.arch.is_stub(code))
    }

    pub fn function_bounds(&self, address: ElfAddr) -> Option<Range<ElfAddr>> {
        self.tables().function_bounds(address.0).map(|bounds| ElfAddr(bounds.start)..ElfAddr(bounds.end))
    }

    /// The likely bounds of a function that the tables lack, from its instructions and those that call it.
    pub fn likely_bounds(&self, address: ElfAddr) -> Option<Range<ElfAddr>> {
        let holds = |range: &Range<u64>| range.contains(&address.0);
        let text =
            self.elf.section(".text").map(|text| text.address.0..text.address.0.saturating_add(text.size));
        let segments = self.elf.segments.iter().filter(|segment| segment.executable);
        let segments =
            segments.map(|segment| segment.address.0..segment.address.0.saturating_add(segment.file_size));
        let bounds =
            self.without_tables.around(self, text.into_iter().chain(segments).find(holds)?, address.0)?;
        Some(ElfAddr(bounds.start)..ElfAddr(bounds.end))
    }

    /// What the instructions say of the frame at `pc`. It takes up to a millisecond, so cache it.
    pub fn follow(&self, pc: ElfAddr, is_return_address: bool, way: Way) -> Option<Followed> {
        let address = ElfAddr(pc.0.wrapping_sub(is_return_address.into()));
        // Go's own table is right, but for the functions that switch stacks. No rule fits those.
        if self.go.as_ref().is_some_and(|go| go.function(address.0).is_some()) {
            return None;
        }
        if self.arch.has_link_decoder() {
            let position = Position::new(self, pc.0, is_return_address)?;
            let from =
                |bounds: Option<Range<ElfAddr>>, is_known| position.after_entry(bounds?.start.0, is_known);
            let (from_likely, usual) = (|| from(self.likely_bounds(address), false), || position.follow(way));
            return match way {
                Way::ToReturn => usual(),
                // A leaf may have no prologue, and the one before it is another function's.
                Way::FromEntry => {
                    from(self.function_bounds(address), true).or_else(|| match is_return_address {
                        true => usual().or_else(from_likely),
                        false => from_likely().or_else(usual),
                    })
                }
            };
        }
        match way {
            Way::ToReturn => follow::to_return(self, pc.0, is_return_address),
            Way::FromEntry => {
                let known = self.function_bounds(address);
                let is_known = known.is_some();
                follow::from_entry(
                    self,
                    known.or_else(|| self.likely_bounds(address))?.start.0,
                    pc.0,
                    is_known,
                )
            }
        }
    }

    /// The bounds of the function at `address`, if it makes a frame although its table says nothing. That
    /// is assembly with only `.cfi_startproc` and `.cfi_endproc`.
    pub fn with_bare_table(&self, address: ElfAddr) -> Option<Range<ElfAddr>> {
        let bounds = self.tables().function(address.0)?.bounds_if_bare()?;
        let code = self.bytes_from(bounds.start)?.get(..(bounds.end - bounds.start) as usize)?;
        follow::has_prologue(self.arch, code).then_some(ElfAddr(bounds.start)..ElfAddr(bounds.end))
    }

    /// What [`Self::rule`] gives, with all the addresses around that have it too. `None` in the rare cases.
    pub fn rule_with_extent(&self, address: ElfAddr) -> Option<(Rule, Range<ElfAddr>)> {
        let (rule, extent) = self.go.is_none().then(|| Rule::with_extent(self, address.0))??;
        Some((rule, ElfAddr(extent.start)..ElfAddr(extent.end)))
    }

    /// [`Rule::at`], but Go's own table goes first: it knows where a goroutine's stack ends.
    pub fn rule(&self, address: ElfAddr) -> Rule {
        let Some(function) = self.go.as_ref().and_then(|go| go.function(address.0)) else {
            return Rule::at(self, address.0);
        };
        let size = function.frame_size(address.0).filter(|size| *size < 1 << 30).map(|size| size as i32);
        match size {
            _ if function.precedes_switch_stub(address.0) => self.arch.entry_rule(0),
            _ if function.is_outermost() => Rule::Root,
            // These two leave a goroutine for the scheduler's own stack, and never return.
            _ if matches!(function.name(), Some(b"runtime.mcall" | b"runtime.morestack")) => Rule::Root,
            // For a call from C, the runtime makes the goroutine's stack look as if Go had made it.
            _ if function.switches_stacks() && function.name() != Some(b"runtime.cgocallback") => {
                Rule::Missing
            }
            None => Rule::Missing,
            Some(size) => self.arch.go_rule(size),
        }
    }

    fn index_of<'a, Section: UnwindSection<Bytes<'a>>>(
        &self,
        section: Section,
        bases: &BaseAddresses,
        in_debug_frame: bool,
    ) -> Vec<IndexEntry> {
        let mut index = Vec::new();
        each_function(section, bases, in_debug_frame, |entry| {
            index.extend(self.elf.range_from(ElfAddr(entry.start)).map(|_| entry));
        });
        index
    }
}

impl Binary for ElfTables {
    fn tables(&self) -> Tables<'_> {
        let placed = |(address, range): &(u64, Range<usize>)| Placed {
            address: *address,
            bytes: &self.elf.bytes()[range.clone()],
        };
        Tables {
            arch: self.arch,
            eh_frame_hdr: placed(&self.eh_frame_hdr),
            eh_frame: placed(&self.eh_frame),
            debug_frame: &self.debug_frame,
            index: &self.index,
        }
    }

    fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        self.elf.bytes_from(ElfAddr(address))
    }

    fn entry(&self) -> u64 {
        self.elf.entry.0
    }

    fn exidx(&self) -> Placed<'_> {
        let (address, size) = self.elf.exidx.unwrap_or_default();
        Placed {
            address: address.0,
            bytes: self
                .elf
                .bytes_from(address)
                .and_then(|bytes| bytes.get(..size as usize))
                .unwrap_or_default(),
        }
    }
}
