//! Finds a path through a function by its branches alone, and then runs that one path. So it needs no heap.

use core::ops::Range;

use super::decode::{ALWAYS, Decoder, Flow, mode};
use super::state::State;
use super::{HAS_ARM, around};
use crate::{Arch, Binary, Followed};

const MAX_RUNS: usize = 1024;
const MAX_INSTRUCTIONS: usize = 20_000;
/// What it costs a path to pass a call, and to go where it may have left its function.
const CALL_COST: u8 = 1;
const DOUBT_COST: u8 = 8;
/// One of a switch's first few cases nearly always leads to a return.
const FIRST_CASES: usize = 4;
/// The condition with which Arm code checks the index of a switch.
const ABOVE: u8 = 8;
/// How far back an instruction can be that reads a literal.
const LITERAL_REACH: u64 = 4096;

/// Instructions that run one after another, up to the first that may go elsewhere.
#[derive(Clone, Copy, Default)]
struct Run {
    start: u64,
    /// The run before it on the cheapest path, and the condition that held at that one's end.
    previous: u16,
    condition: u8,
    cost: u8,
    /// The link register holds what a call left there.
    has_lost_link: bool,
    /// It follows a call or a jump, and so may be data or another function.
    is_after_exit: bool,
    is_doubtful: bool,
    is_done: bool,
}

pub struct Search<'a> {
    binary: &'a dyn Binary,
    arch: Arch,
    runs: [Run; MAX_RUNS],
    count: usize,
    max_cost: u8,
    max_cases: usize,
    has_met_switch: bool,
    instructions: usize,
    /// No path leaves these addresses.
    pub bounds: Range<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Return,
    Instruction(u64),
    AnyCall,
}

impl<'a> Search<'a> {
    pub fn new(binary: &'a dyn Binary, arch: Arch, start: u64, follows_call: bool) -> Self {
        let mut runs = [Run::default(); MAX_RUNS];
        runs[0] = Run { start, has_lost_link: follows_call, is_after_exit: follows_call, ..Run::default() };
        Self {
            binary,
            arch,
            runs,
            count: 1,
            max_cost: u8::MAX,
            max_cases: FIRST_CASES,
            has_met_switch: false,
            instructions: 0,
            bounds: 0..u64::MAX,
        }
    }

    pub fn pass_no_call(&mut self) {
        self.max_cost = 0;
    }

    /// The frame at the start, by the first path that returns soundly.
    pub fn find_return(&mut self) -> Option<Followed> {
        self.first_return().or_else(|| {
            (self.has_met_switch && self.max_cost > 0).then_some(())?;
            (self.runs[0].is_done, self.count, self.instructions, self.max_cases) = (false, 1, 0, usize::MAX);
            self.first_return()
        })
    }

    fn first_return(&mut self) -> Option<Followed> {
        let link = self.arch.return_address();
        loop {
            let (index, flow, state) = self.next(Goal::Return)?;
            let is_sure = !self.runs[index].is_doubtful;
            let followed = match flow {
                Flow::Return(register) => state.returning(register.into(), is_sure),
                _ if state.has_popped_link() => state.returning(link, is_sure),
                _ => None,
            };
            if followed.is_some() {
                return followed;
            }
        }
    }

    /// The state just before the goal, and whether the path surely stayed in its function.
    pub fn reach(&mut self, goal: Goal) -> Option<(State, bool)> {
        self.next(goal).map(|(index, _, state)| (state, !self.runs[index].is_doubtful))
    }

    fn decoder(&self, index: usize) -> Decoder<'a> {
        let start = self.runs[index].start;
        match index {
            0 if start & 1 == 1 => Decoder::within(self.arch, around(self.binary, start, 64), start),
            _ => Decoder::new(self.arch, self.binary.bytes_from(start & !1).unwrap_or_default(), start),
        }
    }

    fn add(&mut self, run: Run) {
        let is_same = |other: &Run| (other.start, other.has_lost_link) == (run.start, run.has_lost_link);
        match self.runs[..self.count].iter().position(is_same) {
            _ if run.cost > self.max_cost => {}
            Some(index) if !self.runs[index].is_done && run.cost < self.runs[index].cost => {
                self.runs[index] = run
            }
            None if self.count < MAX_RUNS => (self.runs[self.count], self.count) = (run, self.count + 1),
            _ => {}
        }
    }

    /// Whether what lies at `start` is known to be data, or another function.
    fn is_barred(&self, start: u64) -> bool {
        if self.binary.tables().last_start(start & !1) == Some(start & !1) {
            return true;
        }
        if !HAS_ARM || self.arch != Arch::Arm {
            return false;
        }
        // Literals are aligned with a `nop`, and those of eight bytes with a wide one too.
        let (mut address, code) = (start & !1, self.binary.bytes_from(start & !1).unwrap_or_default());
        let rest = code.strip_prefix(&[0, 0xbf]).or(code.strip_prefix(&[0xc0, 0x46])).unwrap_or(code);
        address = address.wrapping_add((code.len() - rest.len()) as u64);
        let before = || around(self.binary, address, LITERAL_REACH).bytes_before(address);
        rest.starts_with(&[0xaf, 0xf3, 0, 0x80])
            || address & 3 == 0
                && (mode::count_distances(rest) == 2 || mode::is_literal(before(), address, start & 1 == 1))
    }

    /// The next run that reaches `goal`, with the flow and the state there.
    fn next(&mut self, goal: Goal) -> Option<(usize, Flow, State)> {
        let link = self.arch.return_address() as u8;
        loop {
            // Among equals, the nearest to the goal goes first, or else the last to be added.
            let rank = |run: &Run| match goal {
                Goal::Instruction(goal) => (run.cost, run.start.abs_diff(goal)),
                _ => (run.cost, 0),
            };
            let pending = self.runs[..self.count].iter().enumerate().rev().filter(|(_, run)| !run.is_done);
            let index = pending.min_by_key(|(_, run)| rank(run))?.0;
            self.runs[index].is_done = true;
            let (mut run, mut decoder) = (self.runs[index], self.decoder(index));
            if !self.bounds.contains(&run.start) || run.is_after_exit && self.is_barred(run.start) {
                continue;
            }
            while let Some((pc, instruction)) = decoder.next() {
                let (flow, condition) = (instruction.flow, instruction.condition);
                if goal == Goal::Instruction(pc) || goal == Goal::AnyCall && matches!(flow, Flow::Call(_)) {
                    return Some((index, flow, self.run_to(index, pc, ALWAYS)));
                }
                self.instructions += 1;
                if self.instructions > MAX_INSTRUCTIONS {
                    return None;
                }
                // To use what a call left there is to have run into another function.
                if run.has_lost_link && (instruction.transfers(link, false) || flow == Flow::Return(link)) {
                    break;
                }
                run.has_lost_link &= !instruction.writes(link);
                if flow == Flow::Next {
                    continue;
                }
                let next =
                    Run { previous: index as u16, condition, is_after_exit: false, is_done: false, ..run };
                let after = |cost: u8| Run {
                    start: decoder.pc,
                    cost: run.cost.saturating_add(cost),
                    is_after_exit: true,
                    ..next
                };
                // If a switch has no default case, the check of its index may lead anywhere.
                let guards_switch = HAS_ARM
                    && condition == ABOVE
                    && decoder.clone().take(4).any(|(_, found)| matches!(found.flow, Flow::Switch(_)));
                let taken =
                    Run { cost: run.cost.saturating_add(if guards_switch { DOUBT_COST } else { 0 }), ..next };
                // Forwards is the short way out.
                let is_backwards = matches!(flow, Flow::Jump(target) if target < pc);
                if let (Flow::Jump(start), true) = (flow, is_backwards) {
                    self.add(Run { start, ..taken });
                }
                if instruction.is_conditional() {
                    self.add(Run { start: decoder.pc, condition: condition ^ 1, ..next });
                }
                match flow {
                    Flow::Jump(start) if !is_backwards => self.add(Run { start, ..taken }),
                    Flow::Call(_) if !instruction.is_conditional() => {
                        self.add(Run { has_lost_link: true, ..after(CALL_COST) })
                    }
                    Flow::Switch(table) => {
                        let code = around(self.binary, decoder.pc, 64);
                        let wanted = if goal == Goal::Return { self.max_cases } else { usize::MAX };
                        self.has_met_switch = true;
                        for (start, _) in table.cases(code, decoder.pc, 2).take(wanted) {
                            self.add(Run { start, ..next });
                        }
                    }
                    // The cases of a switch follow it. After a tail call, the next function is entered just as the
                    // callee would be.
                    Flow::Indirect => self.add(Run { is_doubtful: true, ..after(DOUBT_COST) }),
                    _ => {}
                }
                if goal == Goal::Return && matches!(flow, Flow::Return(_) | Flow::Indirect) {
                    return Some((index, flow, self.run_to(index, decoder.pc, condition)));
                }
                break;
            }
        }
    }

    /// Runs the path that ends at `end` in the run `last`, where `condition` holds.
    fn run_to(&self, last: usize, end: u64, condition: u8) -> State {
        let (mut path, mut length, mut index) = ([0u16; MAX_RUNS], 1, last);
        while index != 0 && length < MAX_RUNS {
            (path[length], length, index) = (index as u16, length + 1, self.runs[index].previous.into());
        }
        let (mut state, mut index) = (State::new(self.arch, self.runs[0].has_lost_link), 0);
        for step in (0..length).rev() {
            let next = usize::from(path[step]);
            let holds = if step == 0 { condition } else { self.runs[next].condition };
            for (_, instruction) in self.decoder(index).take_while(|(pc, _)| step > 0 || *pc != end) {
                // Whatever else is conditional is taken not to run.
                if [ALWAYS, holds].contains(&instruction.condition) {
                    state.run(&instruction, self.binary);
                }
                if instruction.flow != Flow::Next {
                    break;
                }
            }
            index = next;
        }
        state
    }
}
