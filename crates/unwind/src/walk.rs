//! Walks a stack from its innermost frame outwards.
//!
//! The common step tracks three registers. The rare frame that needs another has it recovered
//! by walking again with whole rows.

use crate::guess::{Evidence, evidence};
use crate::{
    Arch, Binary, Followed, Registers, Rule, Way, followed, general, guess, link, prologue, start_up,
};

const BOTH_WAYS: [Way; 2] = [Way::ToReturn, Way::FromEntry];

/// The executable memory of one process.
pub trait Code {
    /// What the caller wants to know of each frame.
    type Place: Copy;
    /// `None` outside executable memory. This is the hot path: cache [`Rule::at`].
    fn locate(&mut self, address: u64) -> Option<(Self::Place, Rule)>;
    /// The binary mapped at `address`, and the address within it.
    fn binary(&mut self, address: u64) -> Option<(&dyn Binary, u64)>;
    /// What the instructions say of a frame. Those who have a heap can work that out for x86 too, and cache it.
    fn followed(&mut self, at: &Cursor, way: Way) -> Option<Followed> {
        if !link::HAS_ARM && !link::HAS_RISCV64 {
            return None;
        }
        let (binary, address) = self.binary(at.address())?;
        link::Position::new(binary, address.wrapping_add((!at.interrupted).into()), !at.interrupted)?
            .follow(way)
    }
}

pub trait Memory {
    fn word(&mut self, address: u64) -> Option<u64>;
}

impl Memory for &mut (dyn Memory + '_) {
    fn word(&mut self, address: u64) -> Option<u64> {
        (**self).word(address)
    }
}

/// Stack bytes that were copied from `start` upwards.
#[derive(Debug, Clone, Copy, Default)]
pub struct StackCopy<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
}

impl Memory for StackCopy<'_> {
    #[inline]
    fn word(&mut self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.wrapping_sub(self.start)).ok()?;
        self.bytes.get(offset..)?.first_chunk().map(|word| u64::from_le_bytes(*word))
    }
}

/// Why a walk stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Complete,
    /// The last frame has no caller, though no table says so. So a fiber's first frame looks, with a null
    /// or planted return address. It is as sure as the rules that led there.
    Entry,
    /// [`Memory`] lacks a word that the last frame needs.
    OutOfStack,
    NoUnwindInfo,
    Unmapped,
    BadUnwindInfo,
    TooDeep,
}

impl End {
    /// Its place in `farprof_wire::StackEnd`, for a library that walks its own thread's stack.
    pub fn number(self) -> u64 {
        match self {
            Self::Complete | Self::Entry => 0,
            Self::NoUnwindInfo => 2,
            Self::Unmapped => 3,
            Self::BadUnwindInfo | Self::OutOfStack => 4,
            Self::TooDeep => 5,
        }
    }
}

/// A frame, with enough to go on from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cursor {
    pub pc: u64,
    pub sp: u64,
    pub fp: Option<u64>,
    /// Otherwise `sp` is only a lower bound.
    pub sp_is_exact: bool,
    /// `pc` is where the thread was stopped, by the sample or a signal, and no return address.
    pub interrupted: bool,
}

impl Cursor {
    fn of(arch: Arch, registers: &Registers, interrupted: bool) -> Option<Self> {
        Some(Self {
            pc: registers.get(arch.program_counter())?,
            sp: registers.get(arch.stack_pointer())?,
            fp: registers.get(arch.frame_pointer()),
            sp_is_exact: true,
            interrupted,
        })
    }

    fn registers(&self, arch: Arch) -> Registers {
        let mut registers = Registers::default();
        registers.set(arch.program_counter(), Some(self.pc));
        registers.set(arch.stack_pointer(), Some(self.sp).filter(|_| self.sp_is_exact));
        registers.set(arch.frame_pointer(), self.fp);
        registers
    }

    /// An address within the instruction being run. A return address may be in the next function.
    #[inline]
    pub fn address(&self) -> u64 {
        self.pc.wrapping_sub(u64::from(!self.interrupted))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Walker {
    pub arch: Arch,
    /// The bits of a return address that are not its signature.
    pub code_mask: u64,
    pub max_frames: usize,
}

/// The innermost frame so far whose registers are all known, as far as they can be.
#[derive(Clone, Copy)]
struct Checkpoint {
    at: Cursor,
    registers: Registers,
    depth: usize,
}

impl Walker {
    pub fn new(arch: Arch, max_frames: usize) -> Self {
        Self { arch, code_mask: arch.abi().code_mask, max_frames }
    }

    /// Visits each frame of a thread that was stopped with `registers`.
    pub fn walk<C: Code>(
        &self,
        registers: &Registers,
        code: &mut C,
        memory: &mut impl Memory,
        visit: impl FnMut(C::Place, &Cursor),
    ) -> End {
        let Some(at) = Cursor::of(self.arch, registers, true) else { return End::BadUnwindInfo };
        self.walk_from(Checkpoint { at, registers: *registers, depth: 0 }, code, memory, visit)
    }

    /// Visits the frame at `at`, then its callers.
    pub fn resume<C: Code>(
        &self,
        at: Cursor,
        code: &mut C,
        memory: &mut impl Memory,
        visit: impl FnMut(C::Place, &Cursor),
    ) -> End {
        self.walk_from(Checkpoint { at, registers: at.registers(self.arch), depth: 0 }, code, memory, visit)
    }

    fn walk_from<C: Code>(
        &self,
        mut checkpoint: Checkpoint,
        code: &mut C,
        memory: &mut impl Memory,
        mut visit: impl FnMut(C::Place, &Cursor),
    ) -> End {
        let mut at = checkpoint.at;
        // How the last frame was left. A walk may be resumed from anywhere.
        let (mut guessed, mut is_checked) = (false, false);
        for depth in 0..self.max_frames {
            let Some((mut place, rule)) = code.locate(at.address()) else { return End::Unmapped };
            let is_planted = rule == Rule::Missing
                && is_checked
                && !at.interrupted
                && start_up::is_planted(self.arch, at.pc, code);
            // Most rules there come from instructions, and a wrong one must show no caller.
            if self.arch.has_followed_rules()
                && rule == Rule::Missing
                && !(is_planted || at.interrupted)
                && evidence(self.arch, &{ at }, at.pc, code) == Evidence::NotACall
            {
                return End::BadUnwindInfo;
            }
            if rule == Rule::SignalReturn || is_planted {
                // Nothing called this code: its "return address" is its first instruction.
                place = code.locate(at.pc).map_or(place, |(place, _)| place);
            }
            visit(place, &at);
            let link =
                if at.interrupted { checkpoint.registers.get(self.arch.return_address()) } else { None };
            let was_guessed = core::mem::take(&mut guessed);
            // The rare steps get a copy of `at`, so that it can stay in registers.
            let caller = match rule {
                Rule::Simple { from_frame_pointer: true, .. }
                    if at.fp.is_none() && self.arch.has_followed_rules() =>
                {
                    self.followed_step(&[Way::FromEntry], &{ at }, depth, &mut checkpoint, code, memory)
                }
                Rule::Simple { from_frame_pointer: true, .. } if at.fp.is_none() && at.sp_is_exact => {
                    let fp = prologue::frame_pointer(self, &{ at }, code, memory);
                    self.simple_step(rule, &Cursor { fp, ..at }, link, memory)
                }
                Rule::Simple { .. } => self.simple_step(rule, &at, link, memory),
                Rule::Root => return End::Complete,
                Rule::Missing | Rule::Doubtful => {
                    let ways: &[Way] = if is_planted { &[Way::ToReturn] } else { &BOTH_WAYS };
                    match self.followed_step(ways, &{ at }, depth, &mut checkpoint, code, memory) {
                        Ok(caller) => Ok(caller),
                        Err(End::Entry) => return End::Entry,
                        Err(_) if is_planted => return End::Entry,
                        Err(End::OutOfStack) => return End::OutOfStack,
                        Err(_) if rule == Rule::Doubtful => {
                            self.checked_step(&{ at }, depth, &mut checkpoint, code, memory)
                        }
                        // A chain of frame pointers ends with a null one.
                        Err(End::NoUnwindInfo) if was_guessed && at.fp == Some(0) => return End::Complete,
                        Err(end) => {
                            guessed = true;
                            // Where the instructions are sure, a frame pointer that they do not use is another frame's.
                            let guess = match end {
                                _ if end == End::NoUnwindInfo || !at.sp_is_exact => {
                                    guess::step(self, &{ at }, link, code, memory)
                                }
                                _ => Err(End::NoUnwindInfo),
                            };
                            guess.or_else(|end| {
                                start_up::root_caller(self.arch, &{ at }, code, memory).ok_or(end)
                            })
                        }
                    }
                }
                Rule::SignalReturn | Rule::General => {
                    self.whole_step(rule, &{ at }, depth, &checkpoint, code, memory).map(|next| {
                        checkpoint = next;
                        checkpoint.at
                    })
                }
            };
            is_checked = !guessed;
            at = match caller {
                Ok(caller) if caller.pc == 0 => return End::Entry,
                // Only a leaf can share its caller's stack pointer. Whole rows may switch stacks.
                Ok(caller) if caller.sp > at.sp || caller.sp == at.sp && at.interrupted => caller,
                Ok(caller) if checkpoint.depth > depth && caller != at => caller,
                Ok(_) => return End::BadUnwindInfo,
                Err(end) => return end,
            };
        }
        End::TooDeep
    }

    #[inline(always)]
    fn simple_step(
        &self,
        rule: Rule,
        at: &Cursor,
        link: Option<u64>,
        memory: &mut impl Memory,
    ) -> Result<Cursor, End> {
        let Rule::Simple { from_frame_pointer, cfa_offset, return_slot, frame_pointer_slot } = rule else {
            return Err(End::BadUnwindInfo);
        };
        let cfa = match at.fp {
            Some(fp) if from_frame_pointer => fp.wrapping_add_signed(cfa_offset.into()),
            _ if at.sp_is_exact && !from_frame_pointer => at.sp.wrapping_add_signed(cfa_offset.into()),
            // The frame pointer points at the slot that holds its old value.
            Some(fp) if frame_pointer_slot != 0 => fp.wrapping_add_signed(-i64::from(frame_pointer_slot)),
            _ => return Err(End::BadUnwindInfo),
        };
        if cfa < at.sp {
            return Err(End::BadUnwindInfo);
        }
        let pc = match return_slot {
            0 => link.ok_or(End::BadUnwindInfo)?,
            slot => self.arch.word(memory, cfa.wrapping_add_signed(slot.into())).ok_or(End::OutOfStack)?,
        };
        let slot = cfa.wrapping_add_signed(frame_pointer_slot.into());
        // A slot below the stack pointer has been popped, though the row still names it.
        let fp = if frame_pointer_slot == 0 || slot < at.sp { at.fp } else { self.arch.word(memory, slot) };
        Ok(Cursor { pc: pc & self.code_mask, sp: cfa, fp, sp_is_exact: true, interrupted: false })
    }

    /// Leaves a frame by its instructions.
    #[cold]
    fn followed_step(
        &self,
        ways: &[Way],
        at: &Cursor,
        depth: usize,
        checkpoint: &mut Checkpoint,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Result<Cursor, End> {
        // Generated code comes here for each of its frames.
        if code.binary(at.address()).is_none() {
            return Err(End::NoUnwindInfo);
        }
        if checkpoint.depth < depth {
            let partial = Checkpoint { at: *at, registers: at.registers(self.arch), depth };
            match self.follow_from(&ways[..1], &partial, code, memory) {
                Err(End::BadUnwindInfo) => {}
                Err(End::NoUnwindInfo) => return Ok(self.follow_from(ways, &partial, code, memory)?.at),
                stepped => return Ok(stepped?.at),
            }
            *checkpoint = self
                .replay(checkpoint, depth, code, memory)
                .ok()
                .filter(|again| again.at.sp == at.sp)
                .unwrap_or(partial);
        }
        *checkpoint = self.follow_from(ways, checkpoint, code, memory)?;
        Ok(checkpoint.at)
    }

    fn follow_from(
        &self,
        ways: &[Way],
        from: &Checkpoint,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Result<Checkpoint, End> {
        let Self { arch, code_mask, .. } = *self;
        let mut frame =
            followed::Frame { arch, code_mask, at: &from.at, registers: &from.registers, code, memory };
        let registers = frame.caller(ways)?;
        let at = Cursor::of(self.arch, &registers, false).ok_or(End::BadUnwindInfo)?;
        Ok(Checkpoint { at, registers, depth: from.depth + 1 })
    }

    /// Leaves a frame by a table that may be wrong.
    #[cold]
    fn checked_step(
        &self,
        at: &Cursor,
        depth: usize,
        checkpoint: &mut Checkpoint,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Result<Cursor, End> {
        let next = self.whole_step(Rule::General, at, depth, checkpoint, code, memory)?;
        let is_refuted = code.followed(at, Way::ToReturn).is_some_and(|followed| followed.is_sure);
        let needed = if is_refuted { Evidence::Possible } else { Evidence::CallsAnother };
        if !next.at.interrupted && evidence(self.arch, at, next.at.pc, code) < needed {
            return Err(End::BadUnwindInfo);
        }
        *checkpoint = next;
        Ok(checkpoint.at)
    }

    /// Walks from `from` to the frame at `depth` again, with all registers.
    fn replay(
        &self,
        from: &Checkpoint,
        depth: usize,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Result<Checkpoint, End> {
        let mut again = *from;
        while again.depth < depth {
            again = match code.locate(again.at.address()).ok_or(End::BadUnwindInfo)?.1 {
                Rule::Missing => self.follow_from(&BOTH_WAYS, &again, code, memory),
                Rule::Doubtful => self
                    .follow_from(&BOTH_WAYS, &again, code, memory)
                    .or_else(|_| self.row_step(&again, code, memory)),
                // The rule came from the instructions if there is no table, and may have in the innermost frame.
                Rule::Simple { .. } if self.arch.has_followed_rules() => match again.at.interrupted {
                    true => self
                        .follow_from(&BOTH_WAYS, &again, code, memory)
                        .or_else(|_| self.row_step(&again, code, memory)),
                    false => self
                        .row_step(&again, code, memory)
                        .or_else(|_| self.follow_from(&BOTH_WAYS, &again, code, memory)),
                },
                _ => self.row_step(&again, code, memory),
            }
            .map_err(|end| if end == End::OutOfStack { end } else { End::BadUnwindInfo })?;
        }
        Ok(again)
    }

    #[cold]
    fn whole_step(
        &self,
        rule: Rule,
        at: &Cursor,
        depth: usize,
        checkpoint: &Checkpoint,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Result<Checkpoint, End> {
        if rule == Rule::SignalReturn {
            let sp = match at.fp {
                // The kernel puts a frame record just above the signal frame, which is this long
                // unless it has extra context.
                Some(fp) if !at.sp_is_exact => fp.wrapping_sub(4688),
                _ => at.sp,
            };
            let kinds = self.arch.abi().signal_returns;
            let is_ours = |kind: &&(&[u8], u64)| {
                code.binary(at.pc)
                    .and_then(|(binary, pc)| binary.bytes_from(pc))
                    .is_some_and(|here| here.starts_with(kind.0))
            };
            let first = sp.wrapping_add(kinds[1..].iter().find(is_ours).unwrap_or(&kinds[0]).1);
            let registers = Registers::from_signal_frame(self.arch, first, memory).ok_or(End::OutOfStack)?;
            let at =
                Cursor::of(self.arch, &registers, true).filter(|at| at.pc != 0).ok_or(End::BadUnwindInfo)?;
            return Ok(Checkpoint { at, registers, depth: depth + 1 });
        }
        if checkpoint.depth == depth {
            return self.row_step(checkpoint, code, memory);
        }
        match self.row_step(&Checkpoint { at: *at, registers: at.registers(self.arch), depth }, code, memory)
        {
            Err(End::BadUnwindInfo) => {
                self.row_step(&self.replay(checkpoint, depth, code, memory)?, code, memory)
            }
            // It lacks the other registers, so a later frame that needs one will cut the stack.
            stepped => stepped,
        }
    }

    fn row_step(
        &self,
        from: &Checkpoint,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Result<Checkpoint, End> {
        let (binary, address) = code.binary(from.at.address()).ok_or(End::BadUnwindInfo)?;
        let function = binary.tables().function(address).ok_or(End::BadUnwindInfo)?;
        let registers = general::step(self.arch, &function, address, &from.registers, memory)?;
        let mut at =
            Cursor::of(self.arch, &registers, function.is_signal_trampoline()).ok_or(End::BadUnwindInfo)?;
        at.pc &= self.code_mask;
        Ok(Checkpoint { at, registers, depth: from.depth + 1 })
    }
}
