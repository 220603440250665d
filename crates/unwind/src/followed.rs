//! Leaves a frame by a rule that was worked out from its instructions.
//!
//! Such a rule can be wrong, so the word that it takes for a return address must follow a call.

use crate::guess::{Evidence, evidence};
use crate::{Arch, Code, Cursor, End, Memory, Registers, Rule};

/// A slot further above the stack pointer than this is garbage, and not a frame beyond the copy.
const MAX_FRAME_BYTES: u64 = 1 << 30;
/// How much more a loop may have taken from a realigned stack. OpenSSL's SHA-512 takes 1 KB.
const MAX_LOOP_BYTES: u64 = 1 << 10;
/// No real code rounds its stack pointer to more than a page or two.
const MAX_SLACK: u32 = 16 << 10;

/// Which way the instructions are followed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Way {
    /// It needs no function's start, but a way out.
    ToReturn,
    FromEntry,
}

/// A register plus an offset. Each load then takes the word at that address, and adds another offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    register: u16,
    loads: u8,
    offsets: [i32; Self::MAX_LOADS + 1],
}

impl Place {
    /// A register may be saved next to where a saved stack pointer points.
    pub const MAX_LOADS: usize = 2;
    /// In place of a register: the address of the return address.
    pub const RETURN_SLOT: u16 = u16::MAX;

    pub fn at(register: u16, offset: i32) -> Self {
        Self { register, loads: 0, offsets: [offset, 0, 0] }
    }

    pub fn loaded(mut self, offset: i32) -> Option<Self> {
        self.loads += 1;
        *self.offsets.get_mut(usize::from(self.loads))? = offset;
        Some(self)
    }

    pub fn plus(mut self, amount: i32) -> Self {
        let last = &mut self.offsets[usize::from(self.loads)];
        *last = last.wrapping_add(amount);
        self
    }

    /// How much greater it is than `other`, if that is known.
    pub fn above(self, other: Self) -> Option<i32> {
        let last = usize::from(self.loads);
        let difference = self.offsets[last].wrapping_sub(other.offsets[last]);
        (other.plus(difference) == self).then_some(difference)
    }

    /// The address of the word that it is, if it is one.
    pub fn source(self) -> Option<Self> {
        let loads = self.loads.checked_sub(1)?;
        (self.offsets[usize::from(self.loads)] == 0).then_some(Self { loads, ..self })
    }

    /// The register that it is, if it is one.
    pub fn register(self) -> Option<u16> {
        (self == Self::at(self.register, 0)).then_some(self.register)
    }
}

/// What the instructions say of the frame at one address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Followed {
    /// Where the call pushed its return address. Where it pushes none, the caller's stack pointer.
    pub(crate) return_slot: Place,
    /// The return address itself, where the call pushes none.
    link: Option<Place>,
    /// The caller's registers, by their DWARF numbers. With a `link`, those that calls preserve, in order.
    pub(crate) registers: [Option<Place>; 16],
    /// How much higher the return address may lie, since the stack pointer was rounded down.
    pub(crate) slack: u32,
    /// False if the path may have left its function.
    pub(crate) is_sure: bool,
    /// It is a trampoline that starts a fiber, and that nothing has called.
    pub(crate) is_outermost: bool,
}

impl Followed {
    pub(crate) fn new(return_slot: Place, is_sure: bool) -> Self {
        Self { return_slot, link: None, registers: [None; 16], slack: 0, is_sure, is_outermost: false }
    }

    pub(crate) fn linked(
        arch: Arch,
        sp: Place,
        link: Place,
        is_sure: bool,
        place_of: impl Fn(u16) -> Option<Place>,
    ) -> Self {
        let mut followed = Self { link: Some(link), ..Self::new(sp, is_sure) };
        for (place, register) in followed.registers.iter_mut().zip(arch.callee_saved()) {
            *place = place_of(register);
        }
        followed
    }

    /// The same as a [`Rule::Simple`], if it has a link register and needs no more.
    pub fn rule(&self, arch: Arch) -> Option<Rule> {
        let (top, fp) = (self.return_slot, arch.frame_pointer());
        let slot = |place: Place, register: u16| match place.source() {
            Some(slot) => slot.above(top).filter(|slot| *slot < 0),
            None => (place.register() == Some(register)).then_some(0),
        };
        let from_sp = top.above(Place::at(arch.stack_pointer(), 0));
        Some(Rule::Simple {
            from_frame_pointer: from_sp.is_none(),
            cfa_offset: from_sp.or(top.above(Place::at(fp, 0)))?,
            return_slot: slot(self.link?, arch.return_address())?,
            frame_pointer_slot: slot(
                self.registers[arch.callee_saved().position(|other| other == fp)?]?,
                fp,
            )?,
        })
    }

    pub fn is_sure(&self) -> bool {
        self.is_sure
    }

    pub fn is_outermost(&self) -> bool {
        self.is_outermost
    }

    /// Whether the instructions surely say the same as a table's `rule`. `None` if they are not sure.
    pub fn confirms(&self, arch: Arch, rule: Rule) -> Option<bool> {
        if arch.has_link_decoder() {
            let (Rule::Simple { from_frame_pointer, cfa_offset, .. }, Some(own)) = (rule, self.rule(arch))
            else {
                return None;
            };
            // A table may name a slot as soon as it is stored and long after it is loaded, so only the size must agree.
            let Rule::Simple { from_frame_pointer: own_base, cfa_offset: own_offset, .. } = own else {
                return None;
            };
            return (self.is_sure && own_base == from_frame_pointer).then_some(own_offset == cfa_offset);
        }
        let Rule::Simple { from_frame_pointer, cfa_offset, return_slot, frame_pointer_slot } = rule else {
            return self.is_sure.then_some(false);
        };
        let (sp, fp) = (arch.stack_pointer(), arch.frame_pointer());
        let from_cfa =
            |slot: i32| Place::at(if from_frame_pointer { fp } else { sp }, cfa_offset.wrapping_add(slot));
        let is_in_register =
            frame_pointer_slot == 0 || !from_frame_pointer && cfa_offset.wrapping_add(frame_pointer_slot) < 0;
        let saved =
            if is_in_register { Some(Place::at(fp, 0)) } else { from_cfa(frame_pointer_slot).loaded(0) };
        self.is_sure
            .then(|| self.return_slot == from_cfa(return_slot) && self.registers[usize::from(fp)] == saved)
    }
}

/// A frame that is being left.
pub(crate) struct Frame<'a, C, M> {
    pub arch: Arch,
    pub code_mask: u64,
    pub at: &'a Cursor,
    pub registers: &'a Registers,
    pub code: &'a mut C,
    pub memory: &'a mut M,
}

impl<C: Code, M: Memory> Frame<'_, C, M> {
    /// The caller's registers. [`End::NoUnwindInfo`] means that the instructions say nothing sure, and
    /// [`End::BadUnwindInfo`] that what they say needs a register that is not known, or is wrong.
    pub fn caller(&mut self, ways: &[Way]) -> Result<Registers, End> {
        let (mut end, mut unsure) = (End::NoUnwindInfo, None);
        for way in ways {
            let Some(followed) = self.code.followed(self.at, *way) else { continue };
            if followed.is_outermost && end == End::NoUnwindInfo {
                return Err(End::Entry);
            }
            // A stale link register would pass any check, so a guess at a leaf's entry must come last.
            let has_link = self.arch.has_link_decoder() && self.at.interrupted;
            if *way == Way::ToReturn && !followed.is_sure && !has_link {
                unsure = Some(followed);
                continue;
            }
            match self.step(&followed) {
                Ok(caller) => return Ok(caller),
                // A frame that is known to go beyond the copy has no caller within it.
                Err(End::OutOfStack) if followed.is_sure => return Err(End::OutOfStack),
                Err(own) if end == End::NoUnwindInfo && (followed.is_sure || own == End::OutOfStack) => {
                    end = own
                }
                Err(_) => {}
            }
        }
        unsure.map_or(Err(end), |unsure| {
            self.step(&unsure).map_err(|own| if own == End::OutOfStack { own } else { end })
        })
    }

    fn word(&mut self, address: u64) -> Result<u64, End> {
        if address.wrapping_sub(self.at.sp) >= MAX_FRAME_BYTES {
            // Below the stack pointer only a thread that holds still can be read.
            let is_in_red_zone = self.at.interrupted && self.at.sp.wrapping_sub(address) <= 128;
            return is_in_red_zone
                .then(|| self.arch.word(self.memory, address))
                .flatten()
                .ok_or(End::BadUnwindInfo);
        }
        self.arch.word(self.memory, address).ok_or(End::OutOfStack)
    }

    fn value(&mut self, place: Place, return_slot: Option<u64>) -> Result<u64, End> {
        let base = if place.register == Place::RETURN_SLOT {
            return_slot
        } else {
            self.registers.get(place.register)
        };
        let first = base.ok_or(End::BadUnwindInfo)?.wrapping_add_signed(place.offsets[0].into());
        let mut offsets = place.offsets[1..].iter().take(place.loads.into());
        offsets
            .try_fold(first, |address, offset| Ok(self.word(address)?.wrapping_add_signed((*offset).into())))
    }

    fn evidence_at(&mut self, slot: u64) -> Result<Evidence, End> {
        let pc = self.word(slot)?;
        Ok(evidence(self.arch, self.at, pc, self.code))
    }

    fn step(&mut self, followed: &Followed) -> Result<Registers, End> {
        let mut slot = self.value(followed.return_slot, None)?;
        if followed.slack > 0 {
            slot = self.find_slot(slot, followed.slack.min(MAX_SLACK).into())?;
        }
        let link = followed.link.filter(|_| self.arch.has_link_decoder());
        let pc = match link {
            Some(link) => self.value(link, None)? & self.code_mask,
            None => self.word(slot)?,
        };
        let found = evidence(self.arch, self.at, pc, self.code);
        let is_sound = match followed.is_sure {
            true => {
                found > Evidence::NotACall || pc == 0 || crate::start_up::is_planted(self.arch, pc, self.code)
            }
            false => {
                found >= Evidence::Possible
                    || self.arch.has_followed_rules() && crate::start_up::is_planted(self.arch, pc, self.code)
            }
        };
        if !is_sound || slot < self.at.sp {
            return Err(End::BadUnwindInfo);
        }
        let mut caller = Registers::default();
        let mut numbers = 0xffff_u64;
        if link.is_some() {
            // Assembly keeps its return address in a scratch register, across calls to its own helpers.
            caller = self.registers.keeping(!(1 << self.arch.return_address()));
            numbers = self.arch.abi().callee_saved;
        }
        for (number, place) in (0..32).filter(|number| numbers >> number & 1 == 1).zip(followed.registers) {
            caller.set(number, place.and_then(|place| self.value(place, Some(slot)).ok()));
        }
        let sp = slot.wrapping_add_signed(self.arch.return_address_bytes().into());
        caller.set(self.arch.stack_pointer(), Some(sp));
        caller.set(self.arch.program_counter(), Some(pc));
        Ok(caller)
    }

    /// The return address of a frame that was realigned, and whose old stack pointer is out of reach: in
    /// the red zone, say. It lies up to `slack` bytes above `lowest`, among stale ones.
    fn find_slot(&mut self, lowest: u64, slack: u64) -> Result<u64, End> {
        let step = self.arch.word_bytes() as usize;
        let highest = lowest.saturating_add(slack);
        // Such a frame often keeps a second copy of the old stack pointer.
        let places =
            (self.at.sp..lowest.saturating_add(MAX_LOOP_BYTES)).step_by(step).take(MAX_SLACK as usize);
        for place in places {
            let Ok(slot) = self.word(place) else { break };
            if (lowest.max(place)..=highest.saturating_add(MAX_LOOP_BYTES)).contains(&slot)
                && self.evidence_at(slot).is_ok_and(|found| found > Evidence::NotACall)
            {
                return Ok(slot);
            }
        }
        // Otherwise only one word there may be the return address of a call to this function.
        let (mut best, mut ties) = ((Evidence::CallsAnother, 0), 0);
        for slot in (lowest..=highest).step_by(step) {
            let found = self.evidence_at(slot)?;
            ties = if found > best.0 { 1 } else { ties + u32::from(found == best.0) };
            best = best.max((found, slot));
        }
        if ties == 1 && best.0 > Evidence::CallsAnother { Ok(best.1) } else { Err(End::BadUnwindInfo) }
    }
}
