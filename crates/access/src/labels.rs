//! Names the data of an access: its object, its field and its cache line.
//!
//! Invariant: a recording's labels hold no address of a process. A place within a large object is given only
//! where its line is hot or shared, which also bounds the number of labels.

use std::ops::Range;
use std::rc::Rc;

use farprof_capture::perf::Body;
use farprof_capture::{AddressSpace, LoadedModule, MappedFile, Moment, TaskEvent, Tasks};
use farprof_elf::ProcessAddr;
use farprof_symbols::Variables;
use farprof_wire::access::*;
use farprof_wire::{Frame, ModuleId, StackId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::lines::{Lines, Verdict};
use crate::{Access, Area, Ranges};

const STACK: &str = "[stack]";
const ANONYMOUS: &str = "[anonymous]";
/// In a variable up to this size, every access has its field looked up.
const SMALL_VARIABLE: u64 = 4096;
/// How many cold addresses of a module that has no symbols for them are kept, for `finalize` to name.
const MAX_UNLISTED: usize = 4096;
/// Past so many, lines get new numbers.
const MAX_NUMBERED_LINES: usize = 1 << 16;
/// A thread's stack lies just above a guard of at most this size, and its frames reach no further up than that.
const MAX_GUARD_BYTES: u64 = 64 << 10;
const MAX_FRAME_BYTES: u64 = 8 << 20;

/// A block of the heap, or a mapping that the program made itself.
pub struct Block {
    pub start: u64,
    /// [`HEAP`] or [`MMAP`].
    pub kind: &'static str,
    pub allocated_by: StackId,
}

/// An access, with what is known of its line.
pub struct Touch {
    pub access: Access,
    verdict: Verdict,
}

impl Touch {
    pub fn is_shared(&self) -> bool {
        self.verdict.is_truly_shared.is_some()
    }
}

#[derive(Clone)]
struct Region {
    /// A file's path, or a name in brackets.
    name: Rc<str>,
    /// The address that the file's first byte would have.
    file_start: Option<u64>,
}

#[derive(Default)]
struct Statics {
    extent: Range<u64>,
    variables: Vec<Variables>,
    unlisted: FxHashSet<u64>,
    /// For each hot line, the address whose variable it is named after, so that it has one name.
    first_touched: FxHashMap<u64, u64>,
}

#[derive(Default)]
pub struct Labeler {
    shows_addresses: bool,
    regions: FxHashMap<u32, Ranges<Region>>,
    statics: FxHashMap<ModuleId, Statics>,
    lines: Lines,
    numbers: FxHashMap<(u32, u64), u64>,
    last_number: u64,
}

impl Labeler {
    /// For an import, whose file has the addresses anyway: every line is named by its address, as perf does.
    pub fn with_addresses() -> Self {
        Self { shows_addresses: true, ..Self::default() }
    }

    /// Follows mappings, forks, execs and exits. `tasks` has had the record.
    pub fn observe(&mut self, body: &Body, tasks: &Tasks) {
        match *body {
            Body::DataMap(TaskEvent::Map { pid, mapped }) | Body::Task(TaskEvent::Map { pid, mapped }) => {
                self.map(pid, &mapped)
            }
            Body::Task(TaskEvent::Fork { pid, parent_pid, .. }) if pid != parent_pid => {
                self.regions.insert(pid, self.regions.get(&parent_pid).cloned().unwrap_or_default());
            }
            Body::Task(TaskEvent::Name { pid, exec: true, .. }) => _ = self.regions.remove(&pid),
            Body::Task(TaskEvent::Exit { pid, .. }) if !tasks.is_alive(pid) => _ = self.regions.remove(&pid),
            _ => {}
        }
    }

    pub fn map(&mut self, pid: u32, mapped: &MappedFile) {
        let (path, start) = (String::from_utf8_lossy(mapped.plain_path()), mapped.start.0);
        let is_file = path.starts_with('/') && !mapped.is_anonymous();
        let name = match &*path {
            path if path.starts_with("[stack") => STACK,
            path if is_file || path.starts_with('[') => path,
            _ => ANONYMOUS,
        };
        let region =
            Region { name: name.into(), file_start: is_file.then(|| start.wrapping_sub(mapped.offset.0)) };
        self.regions.entry(pid).or_default().set(start..start.saturating_add(mapped.length), Some(region));
    }

    /// For when records of mappings have been missed.
    pub fn forget_mappings(&mut self) {
        self.regions.clear();
    }

    pub fn is_mapped(&self, pid: u32, address: u64) -> bool {
        self.regions.get(&pid).is_some_and(|regions| regions.get(address).is_some())
    }

    /// Learns a thread's stack, which the kernel does not name. Goroutines' stacks lie in the heap, with no guard.
    pub fn note_stack_pointer(&mut self, pid: u32, sp: u64) -> Option<()> {
        let regions = self.regions.get_mut(&pid)?;
        let anonymous =
            |address| regions.get(address).filter(|found| &*found.1.name == ANONYMOUS).map(|found| found.0);
        let own = anonymous(sp)?;
        anonymous(own.start.checked_sub(1)?).filter(|guard| guard.end - guard.start <= MAX_GUARD_BYTES)?;
        let stack = own.start..own.end.min(sp.saturating_add(MAX_FRAME_BYTES));
        regions.set(stack, Some(Region { name: STACK.into(), file_start: None }));
        Some(())
    }

    /// Takes every access, in the order of their times.
    pub fn touch(&mut self, at: Moment, access: Access) -> Touch {
        let touch = |address| self.lines.touch(at, address, access.bytes, access.writes == Some(true));
        Touch { access, verdict: access.exact_address().map(touch).unwrap_or_default() }
    }

    /// `block` is the one at the access's address. `intern` gives the stack that is only a frame.
    pub fn labels(
        &mut self,
        pid: u32,
        space: &AddressSpace,
        Touch { access, verdict }: &Touch,
        block: Option<Block>,
        intern: &mut dyn FnMut(Frame) -> StackId,
    ) -> Vec<(String, String)> {
        let mut deferred = |module: &LoadedModule, datum: Datum, text: &str| {
            Some(deferred_label(intern(datum.frame(module.id)?), text))
        };
        let is_notable = verdict.is_hot || verdict.is_truly_shared.is_some() || self.shows_addresses;
        let notable = access.exact_address().filter(|_| is_notable);
        let line_start = notable.map(|address| address - address % LINE_SIZE);
        let address = access.address.map(|address| address.number);
        let mut line = line_start.filter(|_| self.shows_addresses).map(|start| format!("{start:#x}"));
        let mut field = None;
        let object;

        if access.area != Area::Any {
            object = Some(if access.area == Area::Stack { STACK } else { "[thread-local]" }.to_owned());
        } else if let Some((module, bias)) = address.and_then(|address| self.module_at(space, address)) {
            let name = module.definition.path.rsplit('/').next().unwrap_or_default();
            let (own, statics) =
                (address.unwrap_or(0).wrapping_sub(bias), self.statics.entry(module.id).or_default());
            let variable = statics.variables.iter().find_map(|variables| variables.holding(own));
            let is_kept = match &variable {
                _ if notable.is_some() => true,
                Some(variable) => variable.end - variable.start <= SMALL_VARIABLE,
                None => statics.unlisted.len() < MAX_UNLISTED || statics.unlisted.contains(&own),
            };
            statics.unlisted.extend((is_kept && variable.is_none()).then_some(own));
            // Without a symbol, the object is all of the module's data, and the field is an address in that.
            let all = format!("[data of {name}]");
            let start = variable.as_ref().map(|variable| variable.start).or(is_kept.then_some(own));
            object = start.and_then(|start| deferred(module, Datum::Variable(start), &all)).or(Some(all));
            if is_kept && access.exact_address().is_some() {
                let unnamed = if variable.is_none() { format!("{name}+{own:#x}") } else { String::new() };
                field = deferred(module, Datum::Variable(own), &unnamed);
            }
            if line.is_none() && notable.is_some() {
                let start = own - own % LINE_SIZE;
                let first = *statics.first_touched.entry(start).or_insert(own);
                line = deferred(module, Datum::Line(first), &format!("{name}+{start:#x}"));
            }
        } else if let Some(block) = &block {
            object = Some(deferred_label(block.allocated_by, block.kind));
        } else if let Some((_, region)) = address.and_then(|address| self.regions.get(&pid)?.get(address)) {
            object = Some(region.name.to_string());
            let offset = line_start.zip(region.file_start).map(|(line, file)| line.wrapping_sub(file));
            line = line.or(offset.map(|offset| format!("{}+{offset:#x}", region.name)));
        } else {
            let is_kernel = self.shows_addresses && address.is_some_and(|address| (address as i64) < 0);
            object = Some(if is_kernel { "[kernel]" } else { UNKNOWN }.to_owned());
        }

        let field = field.or_else(|| {
            let offset = notable.zip(block).map(|(address, block)| format!("+{:#x}", address - block.start));
            let pointee = access.pointer.and_then(|(register, displacement)| {
                let (module, instruction) = space.find(ProcessAddr(access.instruction))?;
                let datum = Datum::Pointee { instruction: instruction.0, register, offset: displacement };
                module.elf().and_then(|_| deferred(module, datum, offset.as_deref().unwrap_or_default()))
            });
            pointee.or(offset)
        });
        let bytes = notable.map(|address| address % LINE_SIZE);
        let values = [
            object,
            field,
            line.or_else(|| Some(self.number(pid, line_start?))),
            bytes.map(|first| format!("{first}-{}", (first + u64::from(access.bytes)).min(LINE_SIZE) - 1)),
            access.writes.map(|writes| if writes { WRITE } else { READ }.to_owned()),
            verdict.is_truly_shared.map(|is_true| is_true.to_string()),
        ];
        KEYS.into_iter().zip(values).filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
    }

    /// A line of the heap can hold several blocks, so it is named after none.
    fn number(&mut self, pid: u32, line: u64) -> String {
        if self.numbers.len() == MAX_NUMBERED_LINES {
            self.numbers.clear();
        }
        let number = self.numbers.entry((pid, line)).or_insert_with(|| {
            self.last_number += 1;
            self.last_number
        });
        format!("line {number}")
    }

    /// The module whose memory has `address`, and where that is loaded. Only code is in `space`, and data lies on
    /// both sides of it.
    fn module_at<'s>(&mut self, space: &'s AddressSpace, address: u64) -> Option<(&'s LoadedModule, u64)> {
        let below = space.modules().take_while(|piece| piece.0.0 <= address).last();
        let above = space.first_within(ProcessAddr(address)..ProcessAddr(u64::MAX));
        below.into_iter().chain(above).find_map(|(start, module, first)| {
            let (elf, bias) = (module.elf()?, start.0.wrapping_sub(first.0));
            let statics = self
                .statics
                .entry(module.id)
                .or_insert_with(|| Statics { extent: elf.extent(), ..Statics::default() });
            if !statics.extent.contains(&address.wrapping_sub(bias)) {
                return None;
            }
            if statics.variables.is_empty() {
                statics.variables.extend(
                    [false, true].into_iter().filter_map(|is_dynamic| Variables::read(elf, is_dynamic)),
                );
            }
            Some((&**module, bias))
        })
    }
}
