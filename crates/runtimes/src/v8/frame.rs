//! Finds the JavaScript that one native frame was running.
//!
//! V8's code keeps frame pointers. Below the saved one, a frame has either a marker of its type, or a context
//! and a closure. An interpreted or baseline frame then has its bytecode, and the former its place in that.
//!
//! Many built-ins make no frame. If one was interrupted, the frame pointer is its caller's, and the address
//! to return to is in the link register, or near the top of the stack.

use std::rc::Rc;

use farprof_capture::AddressSpace;
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_unwind::{Cursor, Memory, Registers};
use farprof_wire::ModuleId;

use super::code::{Code, Site, Tier};
use super::heap::small_integer;
use super::layout::{Layout, follows_dispatch};
use super::process::{JsFunction, Process};
use crate::aarch64::IS_NATIVE as IS_AARCH64;
use crate::names::Interner;

// Below the frame pointer.
const MARKER: u64 = 8;
const CLOSURE: u64 = 16;
const BYTECODE: u64 = 32;
const BYTECODE_PLACE: u64 = 40;
// By their DWARF numbers. The interpreter saves its place in the frame only before it calls something.
const PLACE_REGISTER: u16 = if IS_AARCH64 { 19 } else { 9 };
const BYTECODE_REGISTER: u16 = if IS_AARCH64 { 20 } else { 12 };
/// The ways in which `PushAllRegistersAndIterateStack` ends after its call, each with the bytes of its frame that lie
/// above its frame pointer. Every collection runs under it. It has no tables, and no call vouches for it.
const POP_ALL: &[(&[u8], i32)] = if IS_AARCH64 {
    // `add sp, sp, 80` and `ldp x29, x30, [sp], 16` in either order, then `ret`.
    &[
        (b"\xff\x43\x01\x91\xfd\x7b\xc1\xa8\xc0\x03\x5f\xd6", 16),
        (b"\xfd\x7b\xc1\xa8\xff\x43\x01\x91\xc0\x03\x5f\xd6", 96),
    ]
} else {
    // `add rsp, 48; pop rbp; ret`
    &[(b"\x48\x83\xc4\x30\x5d\xc3", 16)]
};
/// The same for the built-ins that C++ calls on aarch64, which first save all the registers that calls preserve.
const ENTRY_FRAME_BYTES: i32 = 160;
/// How many words a built-in with no frame may have pushed.
const PUSHED_WORDS: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Native,
    Builtin,
    /// Where the interpreter calls a bytecode's handler.
    Dispatch,
    Generated,
}

/// The code of one process.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    pub space: &'a AddressSpace,
    pub module: ModuleId,
    pub layout: &'a Layout,
}

impl Places<'_> {
    /// For V8's code that has no unwind tables: how many bytes of its frame lie above its frame pointer.
    pub fn above_frame_pointer(&self, address: u64) -> Option<i32> {
        let (module, at) = self.space.find(ProcessAddr(address))?;
        let Some(elf) = module.elf() else { return Some(16) };
        if module.id != self.module {
            return None;
        } else if self.layout.builtins.contains(&at.0) {
            let is_entry = self.layout.entries.iter().any(|entry| entry.contains(&at.0));
            return Some(if is_entry { ENTRY_FRAME_BYTES } else { 16 });
        }
        let code = elf.bytes_from(ElfAddr(at.0 + 1))?;
        POP_ALL.iter().find(|(end, _)| code.starts_with(end)).map(|(_, bytes)| *bytes)
    }

    /// `address` is within an instruction, as from [`Cursor::address`].
    pub fn of(&self, address: u64) -> Place {
        match self.space.find(ProcessAddr(address)).map(|(module, at)| (module.id, module.elf(), at.0)) {
            Some((_, None, _)) => Place::Generated,
            Some((module, Some(elf), at)) if module == self.module && self.layout.builtins.contains(&at) => {
                if follows_dispatch(elf, at + 1) {
                    Place::Dispatch
                } else {
                    Place::Builtin
                }
            }
            _ => Place::Native,
        }
    }
}

pub enum Found {
    /// One of V8's own frames.
    Nothing,
    Site(Rc<Site>),
    /// Generated code that is not JavaScript, with the name of its kind.
    Foreign(&'static str),
    Unknown,
}

impl From<Option<Rc<Site>>> for Found {
    fn from(site: Option<Rc<Site>>) -> Self {
        site.map_or(Self::Unknown, Self::Site)
    }
}

pub struct FrameReader<'a> {
    pub process: &'a mut Process,
    pub interner: &'a mut Interner,
    pub places: Places<'a>,
    pub stack: &'a mut dyn Memory,
    pub cursor: Cursor,
    /// If the thread was interrupted in this frame, or in a built-in that it called.
    pub registers: Option<&'a Registers>,
    /// The link register, if there is one and the thread was interrupted in this frame.
    pub link: Option<u64>,
}

impl FrameReader<'_> {
    /// Innermost first. There are two if a function was interrupted while it had no frame.
    pub fn read(&mut self, place: Place) -> [Found; 2] {
        let (layout, address) = (self.places.layout, self.cursor.address());
        let found = match (place, self.marker()) {
            (Place::Generated, Some(kind)) if kind == layout.wasm_frame => Found::Foreign("[WebAssembly]"),
            (Place::Generated, Some(kind)) if kind == layout.regexp_frame => {
                Found::Foreign("[regular expression]")
            }
            (Place::Generated, marker) if marker.is_none() || self.cursor.interrupted => {
                match self.process.code(address).filter(|code| !matches!(code.tier, Tier::Other)) {
                    Some(code) if self.is_framed(&code) => self.site_in(&code, address).into(),
                    Some(code) => return [self.site_in(&code, address).into(), self.owner(true)],
                    None => self.owner(self.cursor.interrupted),
                }
            }
            (Place::Dispatch, None) if !self.cursor.interrupted => self.interpreted().into(),
            _ => self.owner(true),
        };
        [found, Found::Nothing]
    }

    /// `None` if the frame has not grown that far.
    fn slot(&mut self, below: u64) -> Option<u64> {
        self.stack.word(self.cursor.fp?.checked_sub(below).filter(|address| *address >= self.cursor.sp)?)
    }

    fn marker(&mut self) -> Option<u64> {
        self.slot(MARKER).filter(|word| word & 1 == 0).map(|word| word >> 1)
    }

    /// The function of the frame's closure. The inner `None` is a built-in.
    fn function(&mut self) -> Option<Option<Rc<JsFunction>>> {
        let closure = self.slot(CLOSURE)?;
        Some(self.process.shared_of(closure)?.function.clone())
    }

    fn interpreted(&mut self) -> Option<Rc<Site>> {
        let (tagged, closure, layout) = (self.slot(BYTECODE)?, self.slot(CLOSURE), self.places.layout);
        let bytecode = self.process.bytecode(tagged, closure)?;
        let registers = self.registers.filter(|registers| registers.get(BYTECODE_REGISTER) == Some(tagged));
        let current = registers.and_then(|registers| registers.get(PLACE_REGISTER));
        let saved = self.slot(BYTECODE_PLACE).and_then(small_integer).map(u64::from);
        let offset = current.into_iter().chain(saved).find_map(|place| bytecode.offset_of(place, layout));
        bytecode.site(offset, layout, self.interner)
    }

    fn site_in(&mut self, code: &Code, address: u64) -> Option<Rc<Site>> {
        let (layout, time) = (self.places.layout, self.process.reading.sampled_at);
        match &code.tier {
            Tier::Baseline(tagged) => {
                if time < code.since.get() && self.slot(BYTECODE) != Some(*tagged) {
                    return None;
                }
                let closure = self.slot(CLOSURE);
                let bytecode = self.process.bytecode(*tagged, closure)?;
                code.baseline_site(address, &bytecode, layout, self.interner)
            }
            Tier::Optimised(outermost, _) => {
                // Code that was first read well after the sample may have replaced what was sampled.
                if time < code.since.get() {
                    self.function()?.filter(|function| Rc::ptr_eq(function, outermost))?;
                    code.since.set(time);
                }
                code.optimised_site(address, layout, self.interner)
            }
            Tier::Other => None,
        }
    }

    /// Whether the frame pointer is that of `code`, which is running in it.
    fn is_framed(&mut self, code: &Code) -> bool {
        if !self.cursor.interrupted {
            return true;
        }
        if self.cursor.pc - code.start < code.framed_from || self.marker().is_some() {
            return false;
        }
        // After its epilogue, a return address is on top of the stack. So may a stale one be before.
        let top = self.stack.word(self.cursor.sp).unwrap_or(0);
        let Tier::Optimised(outermost, _) = &code.tier else { return true };
        !IS_AARCH64 && self.places.of(top.wrapping_sub(1)) == Place::Native
            || self.function().is_none_or(|function| function.is_some_and(|own| Rc::ptr_eq(&own, outermost)))
    }

    /// What the frame belongs to, where the code at the cursor does not say. If that code `may_be_frameless`,
    /// the frame can be its caller's.
    fn owner(&mut self, may_be_frameless: bool) -> Found {
        if self.marker().is_some() || self.slot(CLOSURE).is_none() {
            return Found::Nothing;
        }
        let function = match self.function() {
            Some(None) => return Found::Nothing,
            function => function.flatten(),
        };
        if may_be_frameless {
            let mut slots = (self.cursor.sp..self.cursor.fp.unwrap_or(0) - CLOSURE).step_by(8);
            let mut link = self.link;
            // With no function to compare, only the likeliest place can be trusted.
            for _ in 0..if function.is_some() { PUSHED_WORDS } else { 1 } {
                let Some(word) = link.take().or_else(|| self.stack.word(slots.next()?)) else { break };
                if let Some(site) = self.returning_to(word, function.as_ref()) {
                    return Found::Site(site);
                }
            }
        }
        let Some(function) = function else { return Found::Unknown };
        // The interpreter also calls from other places than its dispatch, and may run from a copy.
        let has_bytecode = self.slot(CLOSURE).and_then(|closure| self.process.shared_of(closure)?.bytecode);
        if has_bytecode.is_some() && has_bytecode == self.slot(BYTECODE) {
            return self.interpreted().into();
        }
        may_be_frameless.then(|| Rc::new(Site::start_of(&function, self.interner))).into()
    }

    /// The site of the call that returns to `address`, if that is in `function`.
    fn returning_to(&mut self, address: u64, function: Option<&Rc<JsFunction>>) -> Option<Rc<Site>> {
        let call = address.wrapping_sub(1);
        let is_expected = |found| function.is_none_or(|function| Rc::ptr_eq(function, found));
        match self.places.of(call) {
            Place::Dispatch => {
                self.interpreted().filter(|site| function.is_none_or(|own| Rc::ptr_eq(own, &site.leaf)))
            }
            Place::Generated => {
                let code = self.process.code(call)?;
                let is_own = match &code.tier {
                    Tier::Baseline(bytecode) => self.slot(BYTECODE) == Some(*bytecode),
                    Tier::Optimised(outermost, _) => is_expected(outermost),
                    Tier::Other => false,
                };
                is_own.then(|| self.site_in(&code, call))?
            }
            Place::Native | Place::Builtin => None,
        }
    }
}
