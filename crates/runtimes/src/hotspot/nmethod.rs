//! A compiled method, which HotSpot calls an nmethod, and what is inlined at each place in it.
//!
//! The compilers describe each call and each safepoint with a `PcDesc`. That leads to a chain of scopes,
//! innermost first, each with a method and a bytecode index.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use farprof_patch::{Flow, decode};
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::cpu::{AROUND_BYTES, CPU, FrameState};
use super::method::{Method, Methods};
use super::stream::Stream;
use super::structs::Structs;
use crate::cache::{Identity, Reading};
use crate::memory::{number_at, read, read_vec, word_at};
use crate::names::Interner;

/// Far more than the compilers inline.
const MAX_SCOPES: usize = 256;
/// Three numbers of at most five bytes.
const SCOPE_BYTES: usize = 15;
/// How far the code is followed from a sample to the next described place.
const MAX_JUMPS: usize = 4;
const MAX_RUN_BYTES: u64 = 1024;

/// How to compute an address from the fields of a code blob's header.
#[derive(Clone, Copy)]
pub struct Place {
    /// The field with the pointer that it counts from. Otherwise it counts from the header.
    base: Option<usize>,
    /// The field with the distance from there.
    distance: Option<usize>,
}

impl Place {
    /// Takes the first of `ways` that this version has. Each is a pointer's name, a distance's, or `POINTER+DISTANCE`.
    pub fn of(structs: &Structs, ways: &[&str]) -> Option<Self> {
        ways.iter().find_map(|way| match way.split_once('+') {
            Some((base, distance)) => {
                Some(Self { base: Some(structs.offset(base)?), distance: Some(structs.offset(distance)?) })
            }
            None if way.ends_with("_offset") => {
                Some(Self { base: None, distance: Some(structs.offset(way)?) })
            }
            None => Some(Self { base: Some(structs.offset(way)?), distance: None }),
        })
    }

    pub fn address(self, start: u64, header: &[u8]) -> u64 {
        let distance = self.distance.map_or(0, |field| number_at(header, field, 4) as i32);
        self.base.map_or(start, |field| word_at(header, field)).wrapping_add_signed(distance.into())
    }
}

pub struct Layout {
    version: u64,
    /// Whether the compilers describe all their code, and not only its calls and safepoints.
    describes_all: bool,
    pub size: usize,
    compile_id: usize,
    method: usize,
    original_pc: usize,
    stubs: Place,
    descriptions: [Place; 2],
    scopes: Place,
    metadata: Place,
    description_size: usize,
    description_pc: usize,
    description_scope: usize,
}

impl Layout {
    pub fn new(structs: &Structs, version: u64) -> Option<Self> {
        // Late versions keep these tables outside the code cache.
        const SCOPES_OUTSIDE: &str = "nmethod::_immutable_data+nmethod::_scopes_data_offset";
        let place = |ways: &[&str]| Place::of(structs, ways);
        Some(Self {
            version,
            describes_all: structs.flags(["DebugNonSafepoints"])? == [Some(true)],
            size: structs.size("nmethod")?,
            compile_id: structs.offset("nmethod::_compile_id")?,
            method: structs.offset("nmethod::_method CompiledMethod::_method")?,
            original_pc: structs.offset("nmethod::_orig_pc_offset")?,
            stubs: place(&["nmethod::_stub_offset"])?,
            descriptions: [
                place(&[
                    "nmethod::_immutable_data+nmethod::_scopes_pcs_offset",
                    "nmethod::_scopes_pcs_offset",
                ])?,
                place(&[SCOPES_OUTSIDE, "nmethod::_dependencies_offset"])?,
            ],
            scopes: place(&[
                SCOPES_OUTSIDE,
                "CompiledMethod::_scopes_data_begin",
                "nmethod::_scopes_data_offset",
            ])?,
            metadata: place(&[
                "CodeBlob::_mutable_data+CodeBlob::_relocation_size",
                "nmethod::_metadata_offset",
            ])?,
            description_size: structs.size("PcDesc").filter(|size| *size > 0)?,
            description_pc: structs.offset("PcDesc::_pc_offset")?,
            description_scope: structs.offset("PcDesc::_scope_decode_offset")?,
        })
    }

    /// `code` is where its instructions start, and its frame is whole from `framed` on.
    pub fn read(
        &self,
        pid: u32,
        start: u64,
        header: &[u8],
        [code, framed]: [u64; 2],
        identity: &mut Identity,
    ) -> Option<Nmethod> {
        identity.add(start + self.compile_id as u64, header.get(self.compile_id..self.compile_id + 4)?);
        let [first, end] = self.descriptions.map(|place| place.address(start, header));
        let table = if first == end { Vec::new() } else { read_vec(pid, first, end.checked_sub(first)?)? };
        let descriptions = table.chunks_exact(self.description_size).map(|entry| {
            (
                number_at(entry, self.description_pc, 4) as i32,
                number_at(entry, self.description_scope, 4) as u32,
            )
        });
        Some(Nmethod {
            version: self.version,
            describes_all: self.describes_all,
            method: word_at(header, self.method),
            code: code..self.stubs.address(start, header),
            framed,
            original_pc_slot: number_at(header, self.original_pc, 4),
            // Those with no scope mark the ends of the table.
            descriptions: descriptions.filter(|(_, scope)| *scope != 0).collect(),
            scopes_start: self.scopes.address(start, header),
            metadata: self.metadata.address(start, header),
            scopes: RefCell::default(),
            stops: RefCell::default(),
            prologue: OnceCell::new(),
        })
    }
}

/// One method in a chain of inlined calls.
pub struct Scope {
    pub method: Rc<Method>,
    pub frame: Frame,
    pub caller: Option<Rc<Scope>>,
}

pub struct Nmethod {
    version: u64,
    describes_all: bool,
    pub method: u64,
    /// Its body. Small stubs follow, which have no frame.
    pub code: Range<u64>,
    pub framed: u64,
    /// Where in its frame the JVM keeps the return address that it has overwritten, to deoptimize the frame.
    pub original_pc_slot: u64,
    /// By their offsets in `code`, each with the offset of its scope.
    descriptions: Vec<(i32, u32)>,
    scopes_start: u64,
    metadata: u64,
    scopes: RefCell<FxHashMap<u32, Rc<Scope>>>,
    stops: RefCell<FxHashMap<u64, (FrameState, u64)>>,
    prologue: OnceCell<Option<Vec<u8>>>,
}

impl Nmethod {
    fn description_after(&self, address: u64) -> Option<(i32, u32)> {
        let offset = i32::try_from(address.checked_sub(self.code.start)?).ok()?;
        self.descriptions.get(self.descriptions.partition_point(|(own, _)| *own <= offset)).copied()
    }

    /// Whether it only wraps a native method, and so has no scopes.
    pub fn is_wrapper(&self) -> bool {
        self.descriptions.is_empty()
    }

    /// Whether a call or a safepoint is described at exactly `pc`.
    pub fn describes(&self, pc: u64) -> bool {
        self.description_after(pc.wrapping_sub(1))
            .is_some_and(|(offset, _)| self.code.start + offset as u64 == pc)
    }

    /// The scope of the first described place after `address`, which is the JVM's own rule.
    pub fn scope_at(
        &self,
        address: u64,
        reading: Reading,
        methods: &mut Methods,
        interner: &mut Interner,
    ) -> Option<Rc<Scope>> {
        let (mut offset, mut scopes) = (self.description_after(address)?.1, self.scopes.borrow_mut());
        let mut unread = Vec::new();
        while offset != 0 && !scopes.contains_key(&offset) {
            let bytes = read::<SCOPE_BYTES>(reading.pid, self.scopes_start.wrapping_add(offset.into()))?;
            let mut stream = Stream::new(&bytes, self.version);
            let (caller, method, index) = (stream.unsigned()?, stream.unsigned()?, stream.unsigned()?);
            // Both indexes are stored with one added.
            let method = self.metadata.wrapping_add(8 * u64::from(method.checked_sub(1)?));
            let method = u64::from_le_bytes(read(reading.pid, method)?);
            if unread.len() == MAX_SCOPES || caller == 0 && method != self.method {
                return None;
            }
            unread.push((offset, index.saturating_sub(1), methods.at(method, reading)?));
            offset = caller;
        }
        let mut scope = scopes.get(&offset).cloned();
        for (offset, index, method) in unread.into_iter().rev() {
            let inner = Rc::new(Scope { frame: method.frame(Some(index), interner), method, caller: scope });
            scopes.insert(offset, inner.clone());
            scope = Some(inner);
        }
        scope
    }

    /// For a thread that was stopped at `pc`: how much of the frame there is, and the address to take its scope from.
    pub fn stop_at(&self, pid: u32, pc: u64, frame_bytes: u64) -> (FrameState, u64) {
        if frame_bytes == 0 || pc >= self.code.end {
            return (FrameState::Pushed(0), pc);
        }
        *self.stops.borrow_mut().entry(pc).or_insert_with(|| {
            if pc < self.framed {
                let prologue = || read_vec(pid, self.code.start, self.framed - self.code.start);
                let prologue = self.prologue.get_or_init(prologue).as_deref().unwrap_or_default();
                let offset = pc.saturating_sub(self.code.start) as usize;
                return ((CPU.state_in_prologue)(prologue, offset, frame_bytes), pc);
            }
            let code = read(pid, pc - AROUND_BYTES as u64);
            let state = code.map_or(FrameState::Whole, |code| (CPU.state_in_body)(&code));
            let onward = (state == FrameState::Whole && !self.describes_all).then(|| self.onward(pid, pc));
            (state, onward.flatten().unwrap_or(pc))
        })
    }

    /// The described place that comes next in memory may not be the one that runs next. At the end of an inlined
    /// loop, it lies outside the loop. This follows jumps and loops to the stretch of code that leads to that one.
    fn onward(&self, pid: u32, pc: u64) -> Option<u64> {
        let described_after = |address| Some(self.code.start + self.description_after(address)?.0 as u64);
        let mut start = pc;
        'stretch: for _ in 0..MAX_JUMPS {
            let length = described_after(start).unwrap_or(self.code.end).saturating_sub(start);
            let (code, mut offset) = (read_vec(pid, start, length.min(MAX_RUN_BYTES))?, 0);
            while let Some(instruction) = decode(CPU.machine, code.get(offset..)?, start + offset as u64) {
                match instruction.flow {
                    Flow::Jump(target) if self.code.contains(&target) => {
                        start = target;
                        continue 'stretch;
                    }
                    Flow::Branch(top) if described_after(top).is_some_and(|place| place <= start) => {
                        return Some(top);
                    }
                    Flow::End | Flow::Jump(_) | Flow::IndirectJump => break,
                    _ => offset += instruction.length,
                }
            }
            return Some(start);
        }
        None
    }
}
