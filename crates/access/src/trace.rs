//! Finds the accesses around a timer sample, and works out their addresses from its registers.
//!
//! An interrupt waits for the oldest instruction to finish, so a sample lands just after a slow access. The
//! registers are those from after it. One that it overwrote is worked out from the instructions before, and
//! failing that, the address is taken from the same instruction in the loop's next round.

use farprof_unwind::x86_effects::{Flow, X86_64_DWARF_NUMBERS, flow};
use farprof_unwind::{Registers, X86Encoding};

use crate::x86::{Assignment, DI, Operand, Place, SP, Step, Sum, Width};
use crate::{Access, Area};

/// How many instructions are read before a sample, after it, and in search of the next round.
const BEFORE: usize = 12;
const AFTER: usize = 6;
const ROUND: usize = 64;
/// Fewer equal loads in a row may follow a pointer to a pointer, into another object.
const UNROLLED_LINKS: usize = 4;
/// How many registers may be looked up for one address.
const LOOK_UPS: u32 = 64;
/// Where programs that are not position-independent start. A smaller part of a sum is an offset.
const LOWEST_POINTER: u64 = 0x40_0000;

/// An address that is not exact tells the object, and not the cache line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// A part of it is lost, such as an index.
    Near,
    /// It is whole, but from another moment than the sample's.
    Stale,
    Exact,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Value {
    pub number: u64,
    pub certainty: Certainty,
}

impl Value {
    pub fn exact(number: u64) -> Self {
        Self { number, certainty: Certainty::Exact }
    }

    pub fn near(number: u64) -> Self {
        Self { number, certainty: Certainty::Near }
    }

    pub fn is_exact(self) -> bool {
        self.certainty == Certainty::Exact
    }

    pub fn at_most(self, certainty: Certainty) -> Self {
        Self { certainty: self.certainty.min(certainty), ..self }
    }
}

/// Gives the word at an address, as it was at the sample. The flag allows a read of the live process.
pub type ReadMemory<'a> = &'a mut dyn FnMut(u64, bool) -> Option<Value>;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Accesses {
    /// The one that the sample's time belongs to.
    pub slow: Option<Access>,
    /// Those just before and after it whose addresses are exact. They show who else uses a line.
    pub others: Vec<Access>,
}

/// Where the instructions of some code start, and where it jumps. All are offsets into it.
pub struct Listing {
    starts: Vec<u32>,
    /// The target and the source of each direct jump, sorted.
    jumps: Vec<(u32, u32)>,
}

impl Listing {
    /// If `code` starts in the middle of an instruction, the first few are wrong. x86 then falls into step.
    pub fn new(code: &[u8]) -> Self {
        let (mut starts, mut jumps, mut at) = (Vec::new(), Vec::new(), 0);
        while at < code.len() {
            let Some(head) = X86Encoding::decode(&code[at..], true) else {
                at += 1;
                continue;
            };
            if let Flow::Branch(target) | Flow::Jump(target) = flow(&head, (at + head.length) as u64)
                && target < code.len() as u64
            {
                jumps.push((target as u32, at as u32));
            }
            starts.push(at as u32);
            at += head.length;
        }
        jumps.sort_unstable();
        Self { starts, jumps }
    }

    /// `code` is what it was made from, and lies at `start` in the process. `None` if no instruction starts at `pc`.
    pub fn accesses(
        &self,
        code: &[u8],
        start: u64,
        pc: u64,
        registers: &Registers,
        memory: ReadMemory,
    ) -> Option<Accesses> {
        self.starts.binary_search(&pc.checked_sub(start)?.try_into().ok()?).ok()?;
        let code = Code { listing: self, bytes: code, start };
        let mut steps = Vec::<Step>::new();
        while steps.len() < BEFORE
            && let Some(step) =
                code.step_before(steps.last().map_or(pc, |step| step.address), steps.is_empty())
        {
            steps.push(step);
        }
        steps.reverse();
        let sampled = steps.len();
        let straight = std::iter::successors(code.step(pc), |step| code.step(step.end));
        steps.extend(straight.take(AFTER).take_while(|step| step.flow == Flow::Next));
        Some(
            Trace { steps, sampled, registers, memory, look_ups: 0, may_read_live: false }
                .accesses(&code, pc),
        )
    }
}

struct Code<'a> {
    listing: &'a Listing,
    bytes: &'a [u8],
    start: u64,
}

impl Code<'_> {
    fn step(&self, address: u64) -> Option<Step> {
        Step::decode(self.bytes.get(usize::try_from(address.checked_sub(self.start)?).ok()?..)?, address)
    }

    /// The instruction that ran before the one at `address`. Where several can have, `may_guess` takes the
    /// likeliest: the end of a loop, or else the one that lies before it, since a jump is seldom slow.
    fn step_before(&self, address: u64, may_guess: bool) -> Option<Step> {
        let (Listing { starts, jumps }, offset) = (self.listing, (address - self.start) as u32);
        let step_at = |offset: u32| self.step(self.start.checked_add(offset.into())?);
        let previous = starts[..starts.partition_point(|start| *start < offset)].last();
        let previous = previous.and_then(|start| step_at(*start)).filter(|step| {
            step.end == address && matches!(step.flow, Flow::Next | Flow::Branch(_) | Flow::Call(_))
        });
        let jumps = &jumps[jumps.partition_point(|jump| jump.0 < offset)..];
        let step = match (&jumps[..jumps.partition_point(|jump| jump.0 == offset)], previous) {
            ([], previous) => previous,
            ([(_, only)], None) => step_at(*only),
            _ if !may_guess => None,
            (all, previous) => {
                all.iter().find(|jump| jump.1 >= offset).map_or(previous, |jump| step_at(jump.1))
            }
        };
        step.filter(|step| !matches!(step.flow, Flow::Call(_)))
    }

    /// The instructions from `pc` up to the one at `goal`, if the loop that they are in goes round.
    fn next_round(&self, mut pc: u64, goal: u64) -> Option<Vec<Step>> {
        let mut steps = Vec::new();
        while steps.len() < ROUND {
            let step = self.step(pc)?;
            steps.push(step);
            pc = match step.flow {
                _ if pc == goal => return Some(steps),
                Flow::Branch(target) if target <= goal && goal < pc => target,
                Flow::Jump(target) => target,
                Flow::Next | Flow::Branch(_) | Flow::Call(_) => step.end,
                Flow::IndirectJump | Flow::Return | Flow::Trap => return None,
            };
        }
        None
    }
}

/// Instructions in the order that they run.
struct Trace<'a, 'm> {
    steps: Vec<Step>,
    /// The place of the one that the sample came before.
    sampled: usize,
    registers: &'a Registers,
    memory: ReadMemory<'m>,
    look_ups: u32,
    may_read_live: bool,
}

impl Trace<'_, '_> {
    fn accesses(mut self, code: &Code, pc: u64) -> Accesses {
        let is_string = |step: &Step| step.operand.is_some_and(|operand| operand.place == Place::String);
        let place = match &self.steps[..self.sampled] {
            // It can be interrupted in the middle.
            _ if self.steps.get(self.sampled).is_some_and(is_string) => Some(self.sampled),
            [.., test, Step { flow: Flow::Branch(_), .. }] if test.fuses => Some(self.sampled - 2),
            // It waits for the stores before it.
            [earlier @ .., Step { is_fence: true, .. }] => earlier.iter().rposition(Step::stores),
            _ => self.sampled.checked_sub(1),
        };
        let mut slow = place.and_then(|place| self.access(place, true));
        let mut others = Vec::<Access>::new();
        for other in (0..self.steps.len()).filter(|other| Some(*other) != place) {
            let writes = self.steps[other].stores();
            let Some(access) = self.access(other, writes).filter(|own| own.exact_address().is_some()) else {
                continue;
            };
            // A load and a store of one place are one update.
            match slow.iter_mut().chain(&mut others).find(|known| known.address == access.address) {
                Some(known) => known.writes = known.writes.max(access.writes),
                None => others.push(access),
            }
        }
        if let Some((slow, place)) = slow.as_mut().zip(place)
            && slow.address.is_none()
            && slow.area == Area::Any
        {
            let next = self.next_link(place).or_else(|| {
                let round = code.next_round(pc, slow.instruction)?;
                self.steps.truncate(self.sampled);
                self.steps.extend(round);
                self.access(self.steps.len() - 1, true)?.address
            });
            slow.address = next.map(|address| Value::near(address.number));
        }
        Accesses { slow, others }
    }

    /// The next address of `p = p->next` where that is unrolled, perhaps too far for its loop to be followed.
    fn next_link(&mut self, place: usize) -> Option<Value> {
        let Step { operand, written, .. } = self.steps[place];
        let Place::At(sum @ Sum { base: Some(base), index: None, .. }) = operand?.place else { return None };
        let writers = Vec::from_iter(self.steps.iter().filter(|step| step.written == 1 << base));
        let is_chain = writers.len() >= UNROLLED_LINKS && writers.iter().all(|step| step.operand == operand);
        (is_chain && written == 1 << base).then(|| self.sum(sum, None, self.sampled))?
    }

    fn access(&mut self, place: usize, may_read_live: bool) -> Option<Access> {
        let (step, operand) = (self.steps[place], self.steps[place].operand?);
        (self.look_ups, self.may_read_live) = (0, may_read_live);
        let (area, address, pointer) = match operand.place {
            Place::Stack => (Area::Stack, None, None),
            Place::ThreadLocal => (Area::ThreadLocal, None, None),
            Place::String => {
                let next = self.register(DI, self.sampled);
                let back = u64::from(place < self.sampled);
                (Area::Any, next.map(|next| Value::near(next.number.wrapping_sub(back))), None)
            }
            Place::At(sum) => {
                let base = sum.base.filter(|base| *base != SP && sum.index.is_none());
                let pointer =
                    base.map(|base| X86_64_DWARF_NUMBERS[base] as u8).zip(sum.constant.try_into().ok());
                (
                    if sum.base == Some(SP) { Area::Stack } else { Area::Any },
                    self.sum(sum, None, place),
                    pointer,
                )
            }
        };
        let (bytes, writes) = (operand.bytes, Some(operand.writes));
        Some(Access { instruction: step.address, area, address, bytes, writes, pointer })
    }

    /// Its value before the step at `place`.
    fn register(&mut self, register: usize, place: usize) -> Option<Value> {
        let number = *X86_64_DWARF_NUMBERS.get(register)?;
        let writes = |step: &Step| step.written >> register & 1 == 1;
        if !self.between(place).iter().any(writes) {
            return self.registers.get(number).map(Value::exact);
        }
        self.look_ups += 1;
        let place = self.steps[..place].iter().rposition(writes).filter(|_| self.look_ups <= LOOK_UPS)?;
        let Step { assignment, operand, .. } = self.steps[place];
        let Assignment { sum, width, .. } = assignment.filter(|own| own.register == register)?;
        let value = self.sum(sum, operand, place)?;
        match width {
            Width::Whole => Some(value),
            // Half a word is an index, and one that is only near is of no use.
            _ if !value.is_exact() => None,
            Width::Unsigned => Some(Value::exact((value.number as u32).into())),
            Width::Signed => Some(Value::exact(value.number as i32 as u64)),
        }
    }

    /// The steps between the sample and the one at `place`.
    fn between(&self, place: usize) -> &[Step] {
        &self.steps[place.min(self.sampled)..place.max(self.sampled)]
    }

    /// Where a term is lost, the others still tell the object if one of them is the pointer.
    fn sum(&mut self, sum: Sum, loaded: Option<Operand>, place: usize) -> Option<Value> {
        let scaled = |value: Value, scale: u64| {
            (value.is_exact() || scale == 1)
                .then_some(Value { number: value.number.wrapping_mul(scale), ..value })
        };
        let terms = [
            sum.base.map(|base| self.register(base, place)),
            sum.index.map(|(index, scale)| scaled(self.register(index, place)?, scale)),
            loaded.map(|operand| self.load(operand, place)),
        ];
        let known = terms.iter().flatten().flatten().fold(Value::exact(0), |all, term| Value {
            number: all.number.wrapping_add(term.number),
            certainty: all.certainty.min(term.certainty),
        });
        if !terms.contains(&Some(None)) {
            return Some(Value { number: known.number.wrapping_add(sum.constant), ..known });
        }
        // A negative constant corrects the index, as where an array counts from one.
        let number = known.number.wrapping_add((sum.constant as i64).max(0) as u64);
        (number >= LOWEST_POINTER).then_some(Value::near(number))
    }

    fn load(&mut self, operand: Operand, place: usize) -> Option<Value> {
        let Place::At(sum) = operand.place else { return None };
        let address = self.sum(sum, None, place).filter(|address| address.certainty > Certainty::Near)?;
        let value = (self.memory)(address.number, self.may_read_live)?.at_most(address.certainty);
        let changes = |step: &Step| step.operand.is_some_and(|own| own.writes && own.place == operand.place);
        Some(if self.between(place).iter().any(changes) { value.at_most(Certainty::Stale) } else { value })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: u64 = 0x5555_0000_1000;
    /// What each register holds, by its DWARF number.
    const RAX: u64 = 0x7000_0000_0000;
    const RDI: u64 = RAX + (5 << 32);
    const RBP: u64 = RAX + (6 << 32);
    /// What all memory holds.
    const STORED: u64 = 0x6000_0000_0000;

    fn accesses(code: &[u8], offset: u64) -> Option<Accesses> {
        let mut registers = Registers::default();
        (0..16).for_each(|number| registers.set(number, Some(RAX + (u64::from(number) << 32))));
        Listing::new(code)
            .accesses(code, START, START + offset, &registers, &mut |_, _| Some(Value::exact(STORED)))
    }

    /// `|` marks the sample.
    fn around(hex: &str) -> Accesses {
        let bytes = |hex: &str| {
            Vec::from_iter(hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()))
        };
        let (before, after) = hex.split_once('|').unwrap();
        accesses(&[bytes(before), bytes(after)].concat(), bytes(before).len() as u64).unwrap()
    }

    #[test]
    fn the_address_is_exact_near_or_unknown_as_the_registers_allow() {
        for (assembly, hex, expected) in [
            ("mov 8(%rdi),%rax", "48 8b 47 08 | c3", Some(Value::exact(RDI + 8))),
            ("mov 16(%rip),%rax", "48 8b 05 10 00 00 00 | c3", Some(Value::exact(START + 23))),
            ("lea 8(%rdi),%rax; mov (%rax),%rax", "48 8d 47 08 48 8b 00 | c3", Some(Value::exact(RDI + 8))),
            ("mov -8(%rbp),%rax; mov (%rax),%rax", "48 8b 45 f8 48 8b 00 | c3", Some(Value::exact(STORED))),
            ("cmp %rax,(%rdi); je", "48 39 07 74 01 | c3 c3", Some(Value::exact(RDI))),
            ("1: cmp %rax,(%rdi); jne 1b", "48 8b 00 | 48 39 07 75 fb c3", Some(Value::exact(RDI))),
            ("mov -4(%rdi,%rax,4),%eax", "8b 44 87 fc | c3", Some(Value::near(RDI))),
            ("1: mov 8(%rdi),%rdi; jne 1b", "48 8b 7f 08 | 75 fa c3", Some(Value::near(RDI + 8))),
            (
                "mov %rax,(%rdi); lock addl $0,-64(%rsp)",
                "48 89 07 f0 83 44 24 c0 00 | c3",
                Some(Value::exact(RDI)),
            ),
            ("4 x mov (%rdi),%rdi", "48 8b 3f 48 8b 3f | 48 8b 3f 48 8b 3f c3", Some(Value::near(RDI))),
            (
                "nop; 1: 2 x mov (%rdi),%rdi; jne 1b",
                "90 48 8b 3f 48 8b 3f | 75 f8 c3",
                Some(Value::near(STORED)),
            ),
            ("rep stosb", "48 8b 00 | f3 aa c3", Some(Value::near(RDI))),
            // What it loaded may point anywhere.
            ("2 x mov (%rdi),%rdi", "48 8b 3f | 48 8b 3f c3", None),
            ("mov (%rdi),%rdi", "48 8b 3f | c3", None),
            ("1: xor %rsi,%rdi; mov (%rdi),%rdi; jne 1b", "48 31 f7 48 8b 3f | 75 f8 c3", None),
            ("lea (%rdi),%rax; 1: mov (%rax),%rax; ret; jmp 1b", "48 8d 07 48 8b 00 | c3 eb fa", None),
        ] {
            assert_eq!(around(hex).slow.unwrap().address, expected, "{assembly}");
        }
    }

    #[test]
    fn time_after_arithmetic_or_a_call_or_at_the_head_of_a_loop_is_no_access() {
        for hex in ["48 8b 07 48 f7 f9 | c3", "ff 17 | c3", "48 8b 07 | 48 ff c8 75 fb c3", "48 8d 07 | c3"] {
            assert_eq!(around(hex).slow, None, "{hex}");
        }
    }

    #[test]
    fn a_load_that_is_stored_again_is_a_write_and_its_neighbours_are_listed() {
        // mov (%rdi),%rax; inc %rax; mov %rax,(%rdi); mov %eax,4(%rbp)
        let Accesses { slow, others } = around("48 8b 07 | 48 ff c0 48 89 07 89 45 04 c3");
        assert_eq!(slow.map(|slow| (slow.writes, slow.pointer)), Some((Some(true), Some((5, 0)))));
        let others = Vec::from_iter(others.iter().map(|other| (other.exact_address(), other.bytes)));
        assert_eq!(others, [(Some(RBP + 4), 4)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_bytes_give_accesses_that_lie_in_them(code in prop::collection::vec(any::<u8>(), 0..64), offset in 0..64u64) {
            let Accesses { slow, others } = accesses(&code, offset).unwrap_or_default();
            for access in others.into_iter().chain(slow) {
                prop_assert!(access.instruction - START < code.len() as u64);
            }
        }
    }
}
