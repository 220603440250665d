//! Works out a frame's rule from its instructions, for code whose unwind tables are missing or wrong.
//!
//! It runs the code on symbols in place of values: from the address to a return, or from the function's
//! entry to the address. Any path will do, since a stack has one layout at each instruction. But a path
//! can also leave its function, after a call that never returns or a jump through a register. So paths
//! with few of those are tried first, and the rule says how sure it is.
//!
//! This is for x86. The architectures with a link register are in [`crate::link`].

mod functions;
mod state;
mod x86;

use std::collections::HashSet;

pub(crate) use self::functions::Functions;
use self::state::{Machine, SP, State};
use self::x86::Flow;
use crate::followed::{Followed, Place};
use crate::{Arch, Binary, X86Encoding, link};

/// For those who follow x86 instructions to other ends.
pub mod x86_effects {
    pub use super::state::X86_64_DWARF_NUMBERS;
    pub use super::x86::{Flow, flow, written};
}

/// A search gives up after so many. That is far more than the most unrolled function has.
const MAX_INSTRUCTIONS: usize = 40_000;
/// What it costs a path to pass a call, and to go where it may have left its function.
const CALL_COST: usize = 1;
const DOUBT_COST: usize = 8;
/// All paths that cost this much or more are equal.
const MAX_COST: usize = 3 * DOUBT_COST;
/// The stack pointer is a multiple of this at each call that a compiler makes.
const CALL_ALIGNMENT: i32 = 16;
/// A fiber's trampoline sets an argument or two, and makes its call within so many bytes.
const TRAMPOLINE_BYTES: u64 = 32;
/// A function that has a frame makes it within so many instructions.
const PROLOGUE_INSTRUCTIONS: usize = 32;

#[derive(Clone, Copy)]
struct Path {
    pc: u64,
    state: State,
    cost: usize,
    /// The stack pointer at the last call.
    at_call: Option<state::Value>,
    is_sure: bool,
}

struct Search<'a> {
    binary: &'a dyn Binary,
    is_64_bit: bool,
    machine: Machine,
    /// By their cost.
    pending: [Vec<Path>; MAX_COST + 1],
    seen: HashSet<u64>,
    instructions: usize,
}

impl<'a> Search<'a> {
    fn new(binary: &'a dyn Binary, rounds_down: bool) -> Option<Self> {
        let arch = binary.tables().arch;
        Some(Self {
            binary,
            is_64_bit: x86::is_64_bit(arch)?,
            machine: Machine::new(arch, rounds_down),
            pending: Default::default(),
            seen: HashSet::new(),
            instructions: 0,
        })
    }

    fn decode(&self, pc: u64) -> Option<X86Encoding> {
        X86Encoding::decode(self.binary.bytes_from(pc)?, self.is_64_bit)
    }

    fn add(&mut self, path: Path) {
        self.pending[path.cost.min(MAX_COST)].push(path);
    }

    fn add_doubtful(&mut self, path: Path) {
        self.add(Path { cost: path.cost + DOUBT_COST, is_sure: false, ..path });
    }

    /// Goes on from a return address. If the callee never returns, another function may follow it.
    fn add_after_call(&mut self, path: Path) {
        let path = Path { cost: path.cost + CALL_COST, at_call: Some(path.state.registers[SP]), ..path };
        match self.decode(path.pc) {
            _ if self.binary.tables().last_start(path.pc) == Some(path.pc) => {}
            Some(next) if x86::may_lie_between_functions(&next) => self.add_doubtful(path),
            _ => self.add(path),
        }
    }

    /// The next path that reaches `goal`, or with none, a return.
    fn next(&mut self, goal: Option<u64>) -> Option<Path> {
        loop {
            let mut path = self.pending.iter_mut().find_map(Vec::pop)?;
            if !self.seen.insert(path.pc) {
                continue;
            }
            let mut code = self.binary.bytes_from(path.pc).unwrap_or_default();
            loop {
                if goal == Some(path.pc) {
                    return Some(path);
                }
                self.instructions += 1;
                if self.instructions > MAX_INSTRUCTIONS {
                    return None;
                }
                let Some(instruction) = X86Encoding::decode(code, self.is_64_bit) else { break };
                code = &code[instruction.length..];
                path.pc = path.pc.wrapping_add(instruction.length as u64);
                match x86::flow(&instruction, path.pc) {
                    Flow::Next => {
                        x86::run(&instruction, &mut path.state, &mut self.machine);
                        continue;
                    }
                    Flow::Branch(target) => {
                        // The last to be added goes first. Forwards is the short way out.
                        let taken = Path { pc: target, ..path };
                        x86::pass_branch(&instruction, &mut path.state);
                        let order = if target > path.pc { [path, taken] } else { [taken, path] };
                        order.into_iter().for_each(|path| self.add(path));
                    }
                    Flow::Jump(target) => self.add(Path { pc: target, ..path }),
                    Flow::Call(_) if goal == Some(path.pc) => return Some(path),
                    Flow::Call(_) => self.add_after_call(path),
                    // It is a switch, whose cases follow, or a tail call. Then the next function is
                    // entered just as the callee would be.
                    Flow::IndirectJump if goal.is_some() || !path.state.has_just_popped => {
                        self.add_doubtful(path)
                    }
                    Flow::IndirectJump | Flow::Return if goal.is_none() => return Some(path),
                    Flow::IndirectJump | Flow::Return | Flow::Trap => {}
                }
                break;
            }
        }
    }
}

fn start_at(pc: u64) -> Path {
    Path { pc, state: State::initial(), cost: 0, at_call: None, is_sure: true }
}

/// Follows the code from `pc` to a return. `is_return_address` says that a call ends at `pc`.
pub(crate) fn to_return(binary: &dyn Binary, pc: u64, is_return_address: bool) -> Option<Followed> {
    let mut search = Search::new(binary, false)?;
    match is_return_address {
        true => search.add_after_call(start_at(pc)),
        false => search.add(start_at(pc)),
    }
    let mut unsure = None;
    while let Some(Path { state, at_call, is_sure, .. }) = search.next(None) {
        let (machine, sp) = (&search.machine, state.registers[SP]);
        // To return through a word that the code has stored is to jump.
        let Some(return_slot) = machine.place(sp).filter(|_| machine.stored(&state, sp).is_none()) else {
            continue;
        };
        // A path that runs from a call into the next function returns with the stack as it was at that
        // call. Assembly may do so rightly.
        let is_aligned = at_call.and_then(|at_call| sp.above(at_call)).is_none_or(|height| {
            height.wrapping_add(machine.word_bytes) % CALL_ALIGNMENT == 0 || height > 0 && search.is_64_bit
        });
        let mut followed = Followed::new(return_slot, is_sure && is_aligned);
        for (number, value) in machine.named_registers(&state) {
            followed.registers[usize::from(number)] = machine.place(value);
        }
        if followed.is_sure {
            return Some(followed);
        }
        unsure = unsure.or(Some(followed));
    }
    unsure
}

/// Follows the code from its function's `entry` to `pc`. `is_entry_known` is false if that is only likely.
pub(crate) fn from_entry(binary: &dyn Binary, entry: u64, pc: u64, is_entry_known: bool) -> Option<Followed> {
    let mut search = Search::new(binary, true)?;
    search.add(start_at(entry));
    let Path { state, is_sure, .. } = search.next(Some(pc))?;
    let (machine, initial) = (&search.machine, State::initial());
    let from_slot = |value: state::Value| value.above(initial.registers[SP]);

    let mut holders =
        machine.named_registers(&state).filter(|(number, _)| *number == machine.arch.frame_pointer());
    let exact = holders
        .find_map(|(number, value)| Some((number, from_slot(value)?)))
        .filter(|_| state.slack == 0 || state.is_framed);
    let (base, offset) =
        exact.or_else(|| Some((machine.arch.stack_pointer(), from_slot(state.registers[SP])?)))?;
    let mut followed = Followed::new(Place::at(base, offset.wrapping_neg()), is_sure && is_entry_known);
    followed.slack = if exact.is_some() { 0 } else { state.slack };
    for ((number, now), (_, first)) in machine.named_registers(&state).zip(machine.named_registers(&initial))
    {
        let slot = machine.first_slot_of(&state, first).and_then(from_slot);
        let saved = slot.map(|slot| Place::at(Place::RETURN_SLOT, slot).loaded(0));
        followed.registers[usize::from(number)] =
            if now == first { Some(Place::at(number, 0)) } else { saved.flatten() };
    }
    followed.is_outermost = from_slot(state.registers[SP]) == Some(0) && is_trampoline(&search, entry, pc);
    Some(followed)
}

/// Whether the code from `entry` soon calls through a pointer, returning to `pc`, and does not go on.
fn is_trampoline(search: &Search, entry: u64, pc: u64) -> bool {
    let flow_at = |at: u64| {
        search.decode(at).map(|found| (x86::flow(&found, at), at.wrapping_add(found.length as u64)))
    };
    let mut flows = std::iter::successors(flow_at(entry), |(_, end)| flow_at(*end));
    pc.wrapping_sub(entry) <= TRAMPOLINE_BYTES
        && flows.find(|(_, end)| *end >= pc) == Some((Flow::Call(None), pc))
        && flows
            .take(4)
            .find(|(flow, _)| *flow != Flow::Next)
            .is_some_and(|(flow, _)| matches!(flow, Flow::Trap | Flow::Call(_)))
}

/// Whether the function with this `code` soon moves the stack pointer.
pub(crate) fn has_prologue(arch: Arch, mut code: &[u8]) -> bool {
    let Some(is_64_bit) = x86::is_64_bit(arch) else {
        return arch == Arch::Aarch64
            && arch.has_link_decoder()
            && link::has_prologue(arch, code, PROLOGUE_INSTRUCTIONS);
    };
    let (mut state, mut machine) = (State::initial(), Machine::new(arch, false));
    for _ in 0..PROLOGUE_INSTRUCTIONS {
        let Some(instruction) = X86Encoding::decode(code, is_64_bit) else { break };
        code = &code[instruction.length..];
        if x86::flow(&instruction, 0) == Flow::Next {
            x86::run(&instruction, &mut state, &mut machine);
        }
        if state.registers[SP] != State::initial().registers[SP] {
            return true;
        }
    }
    false
}
