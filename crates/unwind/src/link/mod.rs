//! Works out a frame from its instructions, where a call leaves its return address in a link register: on 32-bit
//! Arm, aarch64 and RISC-V.
//!
//! It has x86's two ways, but is surer of them: a call overwrites the link register, so a path that runs on from a call
//! that never returns has no address to return to. And it needs no heap, since most C for 32-bit Arm has no
//! tables and the heap shim must unwind it too.

pub mod decode;
pub(crate) mod exidx;
mod search;
mod state;
#[cfg(feature = "elf")]
pub mod sweep;

use self::decode::{Decoder, Effect, Flow, ZERO, mode};
use self::search::{Goal, Search};
use self::state::State;
use crate::{Arch, Binary, Followed, Placed, Rule, Way};

/// An agent carries only what its kernel can run. The libraries on aarch64 have tables to go by.
const IS_AARCH64_AGENT: bool = cfg!(all(target_arch = "aarch64", feature = "elf"));
pub(crate) const HAS_AARCH64: bool = cfg!(feature = "foreign") || IS_AARCH64_AGENT;
pub(crate) const HAS_ARM: bool = cfg!(any(feature = "foreign", target_arch = "arm")) || IS_AARCH64_AGENT;
pub(crate) const HAS_RISCV64: bool = cfg!(any(feature = "foreign", target_arch = "riscv64"));

/// How far back a function's prologue is looked for, and how many that do not lead to the address are passed.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
const MAX_PROLOGUES: usize = 4;
/// How far before the saving of the link register a prologue may start.
const PROLOGUE_BYTES: u64 = 24;
/// How far past a file's entry point its start-up code reaches.
const START_UP_BYTES: u64 = 160;
/// How far from its last call a loader jumps to the program.
const LOADER_EXIT_INSTRUCTIONS: usize = 16;

/// The code from up to `reach` bytes before `address` to the end of its segment.
fn around(binary: &dyn Binary, address: u64, reach: u64) -> Placed<'_> {
    let address = address & !1;
    let starts = (0..20).map(|halvings| address.saturating_sub(reach >> halvings & !3));
    let mut placed =
        starts.filter_map(|start| Some(Placed { address: start, bytes: binary.bytes_from(start)? }));
    placed
        .find(|placed| placed.bytes.len() as u64 > address - placed.address)
        .unwrap_or(Placed { address, bytes: &[] })
}

pub(crate) fn decoder(binary: &dyn Binary, arch: Arch, pc: u64) -> Decoder<'_> {
    Decoder::new(arch, binary.bytes_from(pc & !1).unwrap_or_default(), pc)
}

/// The address of an instruction, plus one if it is Thumb code.
fn with_mode(binary: &dyn Binary, arch: Arch, address: u64) -> u64 {
    match arch {
        Arch::Arm if HAS_ARM => mode::of(around(binary, address, 4 * mode::REACH_WORDS as u64), address & !1),
        _ => address & !1,
    }
}

/// The address and the target of the call that ends at `end`.
pub(crate) fn call_before(binary: &dyn Binary, arch: Arch, end: u64) -> Option<(u64, Option<u64>)> {
    let end = end & !1;
    let call_at = |back: &u64| {
        let (pc, instruction) = decoder(binary, arch, end.checked_sub(*back)?).next()?;
        let Flow::Call(target) = instruction.flow else { return None };
        // Arm's `nop`, for one, reads as a far call in Thumb.
        target.is_none_or(|target| binary.bytes_from(target).is_some()).then_some(())?;
        ((pc & !1).wrapping_add(instruction.length.into()) == end).then_some((pc, target))
    };
    match arch {
        Arch::Arm => match ([3, 1].iter().find_map(call_at), call_at(&4).filter(|_| end & 3 == 0)) {
            (Some(_), Some(arm)) if with_mode(binary, arch, arm.0) == arm.0 => Some(arm),
            (thumb, arm) => thumb.or(arm),
        },
        Arch::Riscv64 => [8, 4, 2].iter().find_map(call_at),
        _ => call_at(&4),
    }
}

/// Where a frame is in its code.
#[derive(Clone, Copy)]
pub(crate) struct Position<'a> {
    binary: &'a dyn Binary,
    arch: Arch,
    /// The instruction that is being run, and the one that runs next. They differ in a call.
    current: u64,
    next: u64,
}

impl<'a> Position<'a> {
    /// `None` for a return address that follows no call.
    pub fn new(binary: &'a dyn Binary, pc: u64, is_return_address: bool) -> Option<Self> {
        let arch = Some(binary.tables().arch).filter(|arch| arch.has_link_decoder())?;
        let current =
            if is_return_address { call_before(binary, arch, pc)?.0 } else { with_mode(binary, arch, pc) };
        Some(Self { binary, arch, current, next: pc & !1 | current & 1 })
    }

    /// The same, from [`crate::Cursor::address`]. No instruction starts at an odd one.
    fn of(binary: &'a dyn Binary, address: u64) -> Option<Self> {
        Self::new(binary, address.wrapping_add(address & 1), address & 1 == 1)
    }

    fn is_in_call(&self) -> bool {
        self.current != self.next
    }

    pub fn follow(&self, way: Way) -> Option<Followed> {
        match way {
            Way::ToReturn if HAS_ARM && self.is_in_call() => {
                exidx::frame(self.binary, self.current & !1).or_else(|| self.search().find_return())
            }
            Way::ToReturn => self.search().find_return(),
            Way::FromEntry => self.after_prologue(),
        }
    }

    fn search(&self) -> Search<'a> {
        Search::new(self.binary, self.arch, self.next, self.is_in_call())
    }

    fn reached_from(&self, start: u64) -> Option<(State, bool)> {
        let start = start & !1 | self.current & 1;
        let (mut state, is_sure) =
            Search::new(self.binary, self.arch, start, false).reach(Goal::Instruction(self.current))?;
        if self.is_in_call() {
            state.run(&decoder(self.binary, self.arch, self.current).next()?.1, self.binary);
        }
        Some((state, is_sure))
    }

    pub fn after_entry(&self, entry: u64, is_entry_known: bool) -> Option<Followed> {
        let (state, is_sure) = self.reached_from(entry)?;
        // LLVM saves no link register in a function that never returns. Another path may have overwritten it.
        let loses_link = || {
            let mut search = Search::new(self.binary, self.arch, entry & !1 | self.current & 1, false);
            search.reach(Goal::AnyCall).is_some_and(|(state, _)| !state.has_kept_link())
        };
        state.entered(is_sure && is_entry_known).filter(|_| state.has_kept_link() || !loses_link())
    }

    /// A function that calls has saved its link register, so the nearest prologue that leads here is its own.
    fn after_prologue(&self) -> Option<Followed> {
        let (sp, link) = (self.arch.stack_pointer() as u8, self.arch.return_address() as u8);
        let code = around(self.binary, self.current, MAX_FUNCTION_BYTES);
        let step = if self.current & 1 == 1 || self.arch == Arch::Riscv64 { 2 } else { 4 };
        let before = |pc: u64, reach: u64| {
            (pc.saturating_sub(reach).max(code.address | pc & 1)..=pc).rev().step_by(step).skip(1)
        };
        let at = |pc: u64| Decoder::new(self.arch, code.bytes_from(pc & !1), pc);
        let is = |pc: u64, wanted: &dyn Fn(decode::Instruction) -> bool| {
            at(pc).next().is_some_and(|found| wanted(found.1))
                && (pc & 1 == 0 || mode::starts_thumb(code, pc))
        };
        let saves = before(self.current, MAX_FUNCTION_BYTES).filter(|pc| {
            is(*pc, &|found| found.transfers(link, false) && (self.arch != Arch::Arm || found.moves(sp) < 0))
        });
        saves.take(MAX_PROLOGUES).find_map(|save| {
            // Room for the frame, or for arguments that came in registers, may be made first.
            let leads_to_save = |start: u64| {
                at(start).take_while(|(_, found)| found.flow == Flow::Next).any(|(pc, _)| pc == save)
            };
            let reach = if self.arch == Arch::Arm { PROLOGUE_BYTES } else { 4 * PROLOGUE_BYTES };
            let is_data = |pc: u64| {
                self.arch == Arch::Arm && pc & 2 == 0 && mode::count_distances(code.bytes_from(pc & !1)) > 0
            };
            let earlier = before(save, reach)
                .take_while(|pc| !is_data(*pc))
                .filter(|pc| is(*pc, &|found| found.moves(sp) < 0) && leads_to_save(*pc));
            self.after_entry(earlier.last().unwrap_or(save), self.is_in_call())
        })
    }

    /// Whether it is in a thread's first frame: the code at the entry point, or the call in `clone` after which the
    /// thread exits.
    fn is_root(&self) -> bool {
        let entry = self.binary.entry() & !1;
        let is_near_entry = entry != 0 && self.current.wrapping_sub(entry) < START_UP_BYTES;
        if is_near_entry && self.reached_from(entry).is_some_and(|(state, _)| !state.has_kept_link()) {
            return true;
        }
        if self.arch == Arch::Riscv64 && self.is_in_call() && self.starts_program() {
            return true;
        }
        let (register, exit) = self.arch.abi().exit_call;
        let mut state = State::new(self.arch, true);
        let mut straight = decoder(self.binary, self.arch, self.next)
            .take(4)
            .take_while(|(_, found)| found.flow == Flow::Next);
        self.is_in_call()
            && straight.any(|(_, instruction)| {
                state.run(&instruction, self.binary);
                instruction.effect == Effect::SystemCall && state.constant(register) == Some(exit)
            })
    }

    /// Whether it goes on to take another stack and jump away, as a loader does last. musl's start-up code
    /// leaves the link register as it is, so the loader's last call seems to be the program's caller.
    fn starts_program(&self) -> bool {
        let sp = self.arch.stack_pointer() as u8;
        let mut has_new_stack = false;
        for (_, found) in decoder(self.binary, self.arch, self.next).take(LOADER_EXIT_INSTRUCTIONS) {
            if found.flow != Flow::Next {
                return has_new_stack && found.flow == Flow::Indirect;
            }
            has_new_stack = match found.effect {
                Effect::Add { to, from, amount: 0 } | Effect::Combine { to, left: from, right: ZERO, .. } => {
                    to == sp && from != sp
                }
                _ => false,
            };
        }
        false
    }
}

/// Whether `address`, which no table covers, is in a call of a thread's first frame.
pub(crate) fn is_root(binary: &dyn Binary, address: u64) -> bool {
    Position::of(binary, address).is_some_and(|position| position.is_in_call() && position.is_root())
}

/// The rule at an `address` for which the tables give `listed`. Compilers for 32-bit Arm and RISC-V often describe no
/// epilogue, so the way to a near return goes first.
pub(crate) fn rule(binary: &dyn Binary, address: u64, listed: Rule) -> Rule {
    // A function that starts with a call has lost its link register, and so has no caller. RISC-V's fibers start so.
    let starts_with_call = || {
        let (call, bounds) = Position::of(binary, address).zip(binary.tables().function_bounds(address))?;
        Some(call.is_in_call() && call.current & !1 == bounds.start)
    };
    if listed == Rule::General && starts_with_call() == Some(true) {
        return Rule::Root;
    }
    if listed == Rule::Root || listed != Rule::Missing && address & 1 == 1 {
        return listed;
    }
    let Some(position) = Position::of(binary, address) else { return listed };
    let plain = |followed: Followed| followed.rule(position.arch).filter(|_| followed.is_sure);
    if listed != Rule::Missing {
        let mut search = position.search();
        search.pass_no_call();
        return search.find_return().and_then(plain).unwrap_or(listed);
    }
    if position.is_in_call() && position.is_root() {
        return Rule::Root;
    }
    match position.follow(Way::ToReturn).filter(|followed| followed.is_sure) {
        Some(followed) => plain(followed),
        None if position.is_in_call() => position.after_prologue().and_then(plain),
        None => position.is_root().then_some(Rule::Root),
    }
    .unwrap_or(Rule::Missing)
}

/// Whether the code at `pc` can be what a fiber's function returns to: it only sets arguments, and leaves.
pub(crate) fn is_fiber_exit(binary: &dyn Binary, arch: Arch, pc: u64) -> bool {
    let is_move = |found: &decode::Instruction| {
        found.flow == Flow::Next
            && found.clobbers == 0
            && matches!(found.effect, Effect::None | Effect::Add { amount: 0, .. } | Effect::Combine { .. })
    };
    let mut instructions = decoder(binary, arch, with_mode(binary, arch, pc)).take(4).map(|(_, found)| found);
    instructions.next().is_some_and(|first| is_move(&first))
        && instructions.find(|found| !is_move(found)).is_some_and(|found| match found.flow {
            Flow::Jump(target) | Flow::Call(Some(target)) => {
                (found.is_conditional() || found.flow != Flow::Jump(target))
                    && binary.bytes_from(target).is_some()
            }
            flow => flow == Flow::Call(None),
        })
}

/// The frame of the function at `entry` while it makes a call.
pub(crate) fn frame_in_calls(binary: &dyn Binary, arch: Arch, entry: u64) -> Option<Followed> {
    // A function that it jumps to has another frame, which counts only if it makes no call itself.
    let own = binary.tables().function_bounds(entry & !1);
    let (state, is_sure) = own.into_iter().chain(Some(0..u64::MAX)).find_map(|bounds| {
        let mut search = Search::new(binary, arch, entry, false);
        search.bounds = bounds;
        search.reach(Goal::AnyCall)
    })?;
    state.entered(is_sure).filter(|_| is_sure)
}

/// Whether the function at `entry` soon moves the stack pointer.
#[cfg(feature = "elf")]
pub(crate) fn has_prologue(arch: Arch, code: &[u8], instructions: usize) -> bool {
    Decoder::new(arch, code, 0)
        .take(instructions)
        .any(|(_, found)| found.moves(arch.stack_pointer() as u8) < 0)
}
