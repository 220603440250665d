//! The code objects of one process, read while it runs.
//!
//! Any address may be stale, and a code object's may have been reused, so each is checked before use.

use std::collections::BTreeMap;
use std::rc::Rc;

use farprof_cpython::Layout;
use farprof_sys::clock::SECOND;
use farprof_sys::memory::read_process;
use rustc_hash::{FxHashMap, FxHashSet};

use super::code::{Code, Header};
use crate::memory::{PAGE, read_vec, read_word, word_at};

const MAX_CODES: usize = 1 << 16;
const SOUGHT_ROUNDS: u64 = 256;
const MAX_COPIES: u64 = 4096;
/// What is read of a code object that does not hold its bytecode.
const OLD_HEADER_BYTES: usize = 144;
/// A code object that has lasted this long is checked only once in `TRUST_NS`, until any such is replaced.
const LASTING_NS: u64 = SECOND / 2;
const TRUST_NS: u64 = SECOND / 20;

struct Known {
    code: Rc<Code>,
    read_at: u64,
    checked_at: u64,
}

pub struct CodeCache {
    pub layout: Layout,
    code_type: u64,
    by_address: FxHashMap<u64, Known>,
    /// By the start of its bytecode, and of each thread's copy of that in a free-threaded build.
    by_bytecode: BTreeMap<u64, Rc<Code>>,
    /// The pointers that were lately searched for. Most are no instructions, and come again and again.
    sought: FxHashSet<u64>,
    round: u64,
    /// The time of that round.
    now: u64,
    trusts: bool,
    next_id: u64,
}

impl CodeCache {
    pub fn new(layout: Layout, code_type: u64) -> Self {
        let (by_address, by_bytecode, sought) = Default::default();
        Self {
            layout,
            code_type,
            by_address,
            by_bytecode,
            sought,
            round: 0,
            now: 0,
            trusts: true,
            next_id: 1,
        }
    }

    /// Time has passed, so each that is not trusted must be checked again before it is used.
    pub fn expire(&mut self, now: u64) {
        (self.round, self.now) = (self.round + 1, now);
        if self.round.is_multiple_of(SOUGHT_ROUNDS) {
            self.sought.clear();
        }
    }

    /// Whether to search for the code that has this instruction, which takes several reads.
    pub fn is_worth_finding(&mut self, pointer: u64) -> bool {
        pointer >= PAGE && pointer.is_multiple_of(2) && self.sought.insert(pointer)
    }

    fn checked(&self, address: u64) -> Option<&Rc<Code>> {
        let Known { code, read_at, checked_at } = self.by_address.get(&address)?;
        let is_trusted = self.trusts && checked_at - read_at >= LASTING_NS;
        (self.now <= checked_at + if is_trusted { TRUST_NS } else { 0 }).then_some(code)
    }

    /// The code object that was last seen to have `pointer` in its bytecode, and the offset there.
    pub fn holding(&self, pointer: u64) -> Option<(&Rc<Code>, u64)> {
        let (start, code) = self.by_bytecode.range(..=pointer).next_back()?;
        (pointer - start < code.bytecode.end - code.bytecode.start).then_some((code, pointer - start))
    }

    /// Where a frame's `instruction` is in the bytecode of `code`, or in a thread's copy of it.
    pub fn offset_in(&mut self, tid: u32, code: &Rc<Code>, instruction: u64) -> Option<u32> {
        code.offset_of(instruction, &self.layout).or_else(|| {
            let in_copy = |codes: &Self| {
                Some(codes.holding(instruction).filter(|(own, _)| Rc::ptr_eq(own, code))?.1 as u32)
            };
            in_copy(self).or_else(|| self.learn_copies(tid, code).and_then(|()| in_copy(self)))
        })
    }

    fn learn_copies(&mut self, tid: u32, code: &Rc<Code>) -> Option<()> {
        let array = read_word(tid, code.address + self.layout.bytecode_copies? as u64)?;
        let starts = read_vec(tid, array.checked_add(8)?, 8 * read_word(tid, array)?.min(MAX_COPIES))?;
        for start in starts.chunks(8).map(|start| word_at(start, 0)).filter(|start| *start >= PAGE) {
            self.add_bytecode(start, code);
        }
        Some(())
    }

    /// Whatever was known to lie there has been freed.
    fn add_bytecode(&mut self, start: u64, code: &Rc<Code>) {
        let length = |code: &Code| code.bytecode.end - code.bytecode.start;
        while let Some((&old_start, old)) =
            self.by_bytecode.range(..start.saturating_add(length(code))).next_back()
            && old_start.saturating_add(length(old)) > start
        {
            if old_start == old.bytecode.start && !Rc::ptr_eq(old, code) {
                self.by_address.remove(&old.address);
            }
            self.by_bytecode.remove(&old_start);
        }
        self.by_bytecode.insert(start, code.clone());
    }

    fn header(&self, tid: u32, address: u64) -> Option<Header> {
        let (mut header, layout) = ([0; size_of::<Header>()], &self.layout);
        let length = if layout.is_inlined() { layout.bytecode } else { OLD_HEADER_BYTES };
        (address >= PAGE && read_process(tid, address, &mut header[..length]).ok()? == length)
            .then_some(header)
    }

    /// Whether `code` is still at its address. If that can no longer be read, nothing has replaced it.
    pub fn is_current(&mut self, tid: u32, code: &Rc<Code>) -> bool {
        if self.checked(code.address).is_some_and(|known| Rc::ptr_eq(known, code)) {
            return true;
        }
        let Some(header) = self.header(tid, code.address) else { return true };
        let is_current =
            self.with_header(tid, code.address, &header).is_some_and(|now| Rc::ptr_eq(&now, code));
        if !is_current {
            let is_own = |known: &Rc<Code>| Rc::ptr_eq(known, code);
            if self.by_bytecode.get(&code.bytecode.start).is_some_and(is_own) {
                self.by_bytecode.remove(&code.bytecode.start);
                self.by_address.remove(&code.address);
            }
            if self.layout.bytecode_copies.is_some() {
                self.by_bytecode.retain(|_, known| !is_own(known));
            }
        }
        is_current
    }

    pub fn at(&mut self, tid: u32, address: u64) -> Option<Rc<Code>> {
        self.checked(address).cloned().or_else(|| self.with_header(tid, address, &self.header(tid, address)?))
    }

    fn known(&mut self, address: u64, fingerprint: u64) -> Option<Rc<Code>> {
        let known = self.by_address.get_mut(&address)?;
        if known.code.fingerprint != fingerprint {
            self.trusts &=
                known.checked_at - known.read_at < LASTING_NS || self.now > known.checked_at + 4 * TRUST_NS;
            return None;
        }
        known.checked_at = self.now;
        Some(known.code.clone())
    }

    pub fn with_fingerprint(&mut self, tid: u32, address: u64, fingerprint: u64) -> Option<Rc<Code>> {
        self.known(address, fingerprint).or_else(|| {
            self.with_header(tid, address, &self.header(tid, address)?)
                .filter(|code| code.fingerprint == fingerprint)
        })
    }

    /// Learns the code object that lies around `pointer`, if it starts not long before.
    pub fn find_near(&mut self, tid: u32, pointer: u64) -> Option<Rc<Code>> {
        let end = pointer & !7;
        let starts = [end.checked_sub(PAGE)?, end & !(PAGE - 1)];
        let (start, bytes) =
            starts.into_iter().find_map(|start| Some((start, read_vec(tid, start, end - start)?)))?;
        let index =
            bytes.as_chunks().0.iter().rposition(|word| u64::from_le_bytes(*word) == self.code_type)?;
        self.at(tid, (start + 8 * index as u64).checked_sub(self.layout.object_type() as u64)?)
    }

    fn with_header(&mut self, tid: u32, address: u64, header: &Header) -> Option<Rc<Code>> {
        let (layout, field) = (self.layout, |offset| word_at(header, offset));
        if field(layout.object_type()) != self.code_type {
            return None;
        }
        let fingerprint = layout.fingerprint(0, &mut |offset| Some(field(offset as usize)))?;
        if let Some(known) = self.known(address, fingerprint) {
            return Some(known);
        }

        let code = Rc::new(Code::read(tid, &layout, self.next_id, address, fingerprint, header)?);
        self.next_id += 1;
        if self.by_address.len() >= MAX_CODES {
            (self.by_address, self.by_bytecode) = Default::default();
        }
        self.add_bytecode(code.bytecode.start, &code);
        self.by_address
            .insert(address, Known { code: code.clone(), read_at: self.now, checked_at: self.now });
        Some(code)
    }
}
