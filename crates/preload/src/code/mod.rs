//! The code of this process: where it is, and the rule for leaving each return address.
//!
//! It is learnt from the `maps` file. The loader's own list is behind a lock, which a thread that
//! allocates may already wait for, or a fork may have orphaned.
//!
//! Invariant: the collector is told of a mapping before any rule in it is cached.

use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use farprof_shm::heap::kind;
use farprof_shm::{Patience, Shared, Writer};
use farprof_unwind::{Binary, Code, Rule};

use crate::footprint::{self, Use};
use crate::image::{Image, Indexed};
use crate::os::{self, Workroom};
use crate::process::{HAS_OWN_MALLOC, Process, patience};
use crate::{allocate, aside, joined, next, python, seccomp};

mod index;
mod maps;
mod rules;

pub use maps::Mapping;
use maps::Maps;
use rules::Rules;

const MAX_INDEXES: usize = 1024;
const MAX_INITIAL: usize = 512;

static ROOM: Workroom = Workroom::new();
static STATE: AtomicPtr<State> = AtomicPtr::new(core::ptr::null_mut());
/// Counts the times that code was unloaded. What was learnt before then is void.
static EPOCH: AtomicU64 = AtomicU64::new(0);
static PROGRAM_HEADERS: AtomicU64 = AtomicU64::new(0);

/// Anyone may read the rules. All else needs the room.
#[repr(C)]
struct State {
    stack: [u8; Workroom::STACK_BYTES],
    rules: Rules,
    known: Known,
}

struct Known {
    /// The one in use, and the one before.
    maps: [Maps; 2],
    current: usize,
    /// Files without a search table, each by where its code starts.
    indexes: [MaybeUninit<(u64, Option<Indexed>)>; MAX_INDEXES],
    index_count: usize,
    /// Where the code starts of each file that was there at the start or before a seccomp filter, and has not been unloaded.
    initial: [u64; MAX_INITIAL],
}

pub fn start() -> bool {
    PROGRAM_HEADERS.store(next::program_headers(), Relaxed);
    let Some(state) = footprint::reserve(size_of::<State>(), Use::Guarded) else { return false };
    os::avoid_huge_pages(state, size_of::<State>());
    STATE.store(state as *mut State, Release);
    true
}

#[inline]
pub fn epoch() -> u64 {
    EPOCH.load(Acquire)
}

/// Call it only in a process that has joined.
#[inline]
pub fn rules() -> &'static Rules {
    // SAFETY: the state is set at the start, and stays while the shim records.
    unsafe { &(*STATE.load(Relaxed)).rules }
}

fn in_room(mut work: impl FnMut(&mut Known)) {
    let state = STATE.load(Acquire);
    if !state.is_null() {
        // SAFETY: the state starts with the room's stack, and the room guards `known`.
        unsafe { ROOM.run(state as usize, &mut || work(&mut (*state).known)) }
    }
}

pub fn recover_from_fork() {
    if ROOM.break_in() {
        in_room(Known::forget);
    }
}

pub fn check_for_unloads() {
    in_room(|known| {
        let mut has_unloaded = false;
        for mapping in known.maps[known.current].mappings().iter().filter(|mapping| !mapping.is_intact()) {
            known.initial.iter_mut().filter(|start| **start == mapping.start).for_each(|start| *start = 0);
            has_unloaded = true;
        }
        if has_unloaded {
            known.forget();
        }
    });
}

pub fn describe(shared: &Shared, process: &Process, writer: &mut Writer) {
    with_all(shared, process, writer, |_| {});
}

/// Learns of the code that has been loaded since the start, while that is still allowed.
pub fn describe_for_good(shared: &Shared, process: &Process, writer: &mut Writer) {
    with_all(shared, process, writer, |code| match code.reread() {
        true => code.note_initial_files(),
        false => process.is_described.store(false, Release),
    });
}

/// Runs `work` in the room, with all that can be found out. Returns whether the collector has been
/// told of every mapping.
#[cold]
pub fn with_all(
    shared: &Shared,
    process: &Process,
    writer: &mut Writer,
    mut work: impl FnMut(&mut AllCode),
) -> bool {
    let mut is_described = false;
    in_room(|known| {
        let mut code = AllCode { known, shared, process, writer, has_reread: false, checked: 0, image: None };
        if !process.is_described.load(Acquire) {
            code.describe_program();
        }
        work(&mut code);
        is_described = process.is_described.load(Relaxed);
    });
    is_described
}

impl Known {
    /// Only `dlclose` unloads what was there at the start, so that needs no check in between. A shim
    /// that has joined came too late to know what that was.
    fn is_lasting(&self, mapping: &Mapping) -> bool {
        !joined::is_joined() && self.initial.contains(&mapping.start)
    }

    fn image(&mut self, mapping: &Mapping) -> Option<Image> {
        // SAFETY: the mapping has been found intact, with its header.
        let image = unsafe { Image::at(mapping.header) }?;
        if image.tables().eh_frame_hdr.search_table().is_some() {
            return Some(image);
        }
        // SAFETY: that many have been written.
        let mut known = self.indexes[..self.index_count].iter().map(|entry| unsafe { entry.assume_init() });
        let indexed = known.find(|entry| entry.0 == mapping.start).or_else(|| {
            let slot = self.indexes.get_mut(self.index_count)?;
            self.index_count += 1;
            let indexed = index::build(image, mapping.header, self.maps[self.current].line(mapping));
            Some(*slot.write((mapping.start, indexed)))
        });
        Some(Image { indexed: indexed.and_then(|entry| entry.1), ..image })
    }

    fn forget(&mut self) {
        self.index_count = 0;
        rules().clear();
        self.maps[self.current].clear();
        EPOCH.fetch_add(1, Release);
    }
}

/// Has only the cached rules, and of those only the ones that need little stack.
#[derive(Default)]
pub struct CachedCode {
    pub missed: bool,
}

impl Code for CachedCode {
    type Place = Rule;

    #[inline(always)]
    fn locate(&mut self, address: u64) -> Option<(Rule, Rule)> {
        match rules().get(address) {
            Some(Some(rule @ (Rule::Simple { .. } | Rule::Root))) => Some((rule, rule)),
            found => {
                self.missed = found != Some(None);
                None
            }
        }
    }

    fn binary(&mut self, _: u64) -> Option<(&dyn Binary, u64)> {
        None
    }
}

/// Finds the rules that are not cached yet.
pub struct AllCode<'a> {
    known: &'a mut Known,
    shared: &'a Shared,
    process: &'a Process,
    writer: &'a mut Writer,
    has_reread: bool,
    /// The start of the last mapping that was found intact.
    checked: u64,
    image: Option<Image>,
}

impl AllCode<'_> {
    fn describe_program(&mut self) {
        let allocator = allocate::real::malloc::NEXT.known() as u64;
        let words = [next::own_address(), allocator, HAS_OWN_MALLOC.load(Relaxed).into()];
        // A forked child tells what its parent knew, since it may no longer be able to read the file.
        let maps = &self.known.maps[self.known.current];
        let is_told =
            maps.mappings().iter().all(|mapping| send_line(self.shared, self.writer, maps.line(mapping)))
                && (!maps.mappings().is_empty() || self.reread())
                && self.writer.write(
                    kind::PROGRAM,
                    self.shared.stamp(),
                    words.into_iter(),
                    patience(Patience::Brief),
                );
        self.process.is_described.store(is_told, Release);
        if self.known.initial == [0; MAX_INITIAL] {
            self.note_initial_files();
        }
    }

    /// Does now what would take system calls once the program runs.
    fn note_initial_files(&mut self) {
        let mappings = self.known.maps[self.known.current].mappings();
        let files = mappings.iter().filter(|mapping| mapping.header != 0);
        self.known.initial.iter_mut().zip(files).for_each(|(start, mapping)| *start = mapping.start);
        if let Some(program) =
            mappings.iter().find(|mapping| mapping.has(PROGRAM_HEADERS.load(Relaxed))).copied()
        {
            self.known.image(&program);
        }
    }

    /// Returns whether the collector was told of all that is new.
    fn reread(&mut self) -> bool {
        self.has_reread = true;
        let [first, second] = &mut self.known.maps;
        let (old, new) = if self.known.current == 0 { (first, second) } else { (second, first) };
        if !new.read() {
            if seccomp::may_refuse() {
                aside::step_for_refusal();
            }
            return true;
        }
        self.known.current ^= 1;
        let is_new = |mapping: &&Mapping| {
            old.find(mapping.start).is_none_or(|known| old.line(known) != new.line(mapping))
        };
        new.mappings()
            .iter()
            .filter(is_new)
            .all(|mapping| send_line(self.shared, self.writer, new.line(mapping)))
    }

    fn find(&mut self, address: u64) -> Option<Mapping> {
        let look = |known: &Known| known.maps[known.current].find(address).copied();
        match look(self.known) {
            Some(mapping) if self.known.is_lasting(&mapping) => return Some(mapping),
            Some(mapping) if self.checked == mapping.start || mapping.is_intact() => {
                self.checked = mapping.start;
                return Some(mapping);
            }
            // The C library unloads some modules by itself.
            Some(_) => self.known.forget(),
            None if self.has_reread => return None,
            None => {}
        }
        if !self.reread() {
            self.process.is_described.store(false, Release);
        }
        look(self.known)
    }
}

impl Code for AllCode<'_> {
    type Place = Rule;

    fn locate(&mut self, address: u64) -> Option<(Rule, Rule)> {
        let rule = rules().get(address).unwrap_or_else(|| {
            let rule = self.find(address).map(|mapping| {
                let Some(image) = self.known.image(&mapping) else { return Rule::Missing };
                // Code that is on a stack has been relocated, which a file that is only mapped may not be.
                if self.known.maps[self.known.current].is_first_use(address) {
                    python::adopt(&image, mapping);
                }
                Rule::at(&image, address.wrapping_sub(image.bias))
            });
            if !rules().insert(address, rule) {
                rules().grow();
            }
            rule
        })?;
        Some((rule, rule))
    }

    fn binary(&mut self, address: u64) -> Option<(&dyn Binary, u64)> {
        self.locate(address)?;
        let image = self.find(address).and_then(|mapping| self.known.image(&mapping))?;
        Some((self.image.insert(image), address.wrapping_sub(image.bias)))
    }
}

fn send_line(shared: &Shared, writer: &mut Writer, line: &[u8]) -> bool {
    line.chunks(1024).all(|piece| {
        let words =
            piece.chunks(8).map(|bytes| bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)));
        writer.write(kind::MAPPING, shared.stamp(), words, patience(Patience::Brief))
    })
}
