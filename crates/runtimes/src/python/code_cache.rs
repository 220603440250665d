//! The code objects of one process, read while it runs.
//!
//! Any address may be stale, and a code object's may have been reused, so each is checked before use.

use std::collections::BTreeMap;
use std::rc::Rc;

use farprof_cpython::Layout;
use rustc_hash::FxHashMap;

use super::code::{Code, Header};
use crate::memory::{PAGE, read, read_vec, word_at};

/// The offset of an object's type.
const TYPE: usize = 8;
const MAX_CODES: usize = 1 << 16;

pub struct CodeCache {
    pub layout: Layout,
    code_type: u64,
    /// Each with the `round` in which it was last checked. [`Self::expire`] starts a new round.
    by_address: FxHashMap<u64, (Rc<Code>, u64)>,
    by_bytecode: BTreeMap<u64, Rc<Code>>,
    round: u64,
    next_id: u64,
}

impl CodeCache {
    pub fn new(layout: Layout, code_type: u64) -> Self {
        let (by_address, by_bytecode) = Default::default();
        Self { layout, code_type, by_address, by_bytecode, round: 0, next_id: 1 }
    }

    /// Time has passed, so each must be checked again before it is used.
    pub fn expire(&mut self) {
        self.round += 1;
    }

    fn checked(&self, address: u64) -> Option<&Rc<Code>> {
        self.by_address.get(&address).filter(|(_, round)| *round == self.round).map(|(code, _)| code)
    }

    /// The code object that was last seen to have `pointer` in its bytecode.
    pub fn holding(&self, pointer: u64) -> Option<&Rc<Code>> {
        let (_, code) = self.by_bytecode.range(..=pointer).next_back()?;
        (pointer < code.bytecode.end).then_some(code)
    }

    /// Whether `code` is still at its address. If that can no longer be read, nothing has replaced it.
    pub fn is_current(&mut self, tid: u32, code: &Rc<Code>) -> bool {
        if self.checked(code.address).is_some_and(|known| Rc::ptr_eq(known, code)) {
            return true;
        }
        let Some(header) = read(tid, code.address) else { return true };
        let is_current =
            self.with_header(tid, code.address, &header).is_some_and(|now| Rc::ptr_eq(&now, code));
        if !is_current && self.holding(code.bytecode.start).is_some_and(|known| Rc::ptr_eq(known, code)) {
            self.by_bytecode.remove(&code.bytecode.start);
            self.by_address.remove(&code.address);
        }
        is_current
    }

    pub fn at(&mut self, tid: u32, address: u64) -> Option<Rc<Code>> {
        self.checked(address).cloned().or_else(|| self.with_header(tid, address, &read(tid, address)?))
    }

    fn known(&mut self, address: u64, fingerprint: u64) -> Option<Rc<Code>> {
        let (code, round) =
            self.by_address.get_mut(&address).filter(|known| known.0.fingerprint == fingerprint)?;
        *round = self.round;
        Some(code.clone())
    }

    pub fn with_fingerprint(&mut self, tid: u32, address: u64, fingerprint: u64) -> Option<Rc<Code>> {
        self.known(address, fingerprint).or_else(|| {
            self.with_header(tid, address, &read(tid, address)?)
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
        self.at(tid, (start + 8 * index as u64).checked_sub(TYPE as u64)?)
    }

    fn with_header(&mut self, tid: u32, address: u64, header: &Header) -> Option<Rc<Code>> {
        let (layout, field) = (self.layout, |offset| word_at(header, offset));
        if field(TYPE) != self.code_type {
            return None;
        }
        let fingerprint = layout.fingerprint(0, &mut |offset| Some(field(offset as usize)))?;
        if let Some(known) = self.known(address, fingerprint) {
            return Some(known);
        }

        let code = Rc::new(Code::read(tid, &layout, self.next_id, address, fingerprint, header)?);
        let start = code.bytecode.start;
        self.next_id += 1;
        if self.by_address.len() >= MAX_CODES {
            (self.by_address, self.by_bytecode) = Default::default();
        }
        while let Some((_, old)) = self.by_bytecode.range(..code.bytecode.end).next_back()
            && old.bytecode.end > start
        {
            let old = old.clone();
            self.by_address.remove(&old.address);
            self.by_bytecode.remove(&old.bytecode.start);
        }
        self.by_bytecode.insert(start, code.clone());
        self.by_address.insert(address, (code.clone(), self.round));
        Some(code)
    }
}
