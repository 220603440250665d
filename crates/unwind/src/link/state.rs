//! Registers and stack slots along one path, in terms of what the registers held where it began.

use super::decode::{Effect, Instruction, ZERO};
use crate::followed::Place;
use crate::{Arch, Binary, Followed};

/// A path through a function and two tail calls saves fewer.
const MAX_STORES: usize = 48;

/// `None` is not known.
type Value = Option<Place>;

pub struct State {
    arch: Arch,
    registers: [Value; ZERO as usize + 1],
    /// Addresses and values.
    stores: [(Value, Value); MAX_STORES],
    store_count: usize,
}

fn initial(register: u16) -> Place {
    Place::at(register, 0)
}

fn constant(value: Value) -> Option<i32> {
    value?.above(initial(ZERO.into()))
}

impl State {
    /// After a call, the link register says nothing of the caller.
    pub fn new(arch: Arch, follows_call: bool) -> Self {
        let is_lost = |number: u16| {
            follows_call && number == arch.return_address() || number == arch.program_counter() && number < 32
        };
        let registers =
            core::array::from_fn(|number| (!is_lost(number as u16)).then(|| initial(number as u16)));
        Self { arch, registers, stores: [(None, None); MAX_STORES], store_count: 0 }
    }

    pub fn get(&self, register: u16) -> Value {
        *self.registers.get(usize::from(register))?
    }

    pub fn constant(&self, register: u16) -> Option<i32> {
        constant(self.get(register))
    }

    fn set(&mut self, register: u8, value: Value) {
        // Where 32-bit Arm names pc as a result, it means that there is none.
        if register != ZERO && u16::from(register) != self.arch.program_counter() {
            self.registers[usize::from(register)] = value;
        }
    }

    fn load(&self, address: Value) -> Value {
        match self.stores[..self.store_count].iter().find(|store| store.0 == address) {
            Some(store) => store.1,
            None if constant(address).is_some() || self.height(address).is_some_and(|height| height < 0) => {
                None
            }
            None => address?.loaded(0),
        }
    }

    /// Keeps only what may be the saving of a register or of the stack pointer.
    fn store(&mut self, address: Value, register: u16) {
        let (value, sp) = (self.get(register), self.get(self.arch.stack_pointer()));
        let is_saved = self.arch.abi().callee_saved >> register & 1 == 1 && value.is_some();
        let is_on_stack = address.zip(sp).is_some_and(|(address, sp)| address.above(sp).is_some());
        let known = self.stores[..self.store_count].iter().position(|store| store.0 == address);
        // The last places are kept for the return address.
        let is_wanted = register == self.arch.return_address()
            || (is_saved || self.height(value).is_some()) && self.store_count + 8 < MAX_STORES;
        if let Some(index) = known.or((is_on_stack && is_wanted).then_some(self.store_count))
            && let Some(store) = self.stores.get_mut(index)
        {
            (*store, self.store_count) = ((address, value), self.store_count.max(index + 1));
        }
    }

    /// How far `value` is above the first stack pointer.
    fn height(&self, value: Value) -> Option<i32> {
        value?.above(initial(self.arch.stack_pointer()))
    }

    pub fn run(&mut self, instruction: &Instruction, binary: &dyn Binary) {
        self.apply(instruction.effect, binary);
        registers_in(instruction.clobbers).for_each(|register| self.set(register, None));
    }

    pub fn apply(&mut self, effect: Effect, binary: &dyn Binary) {
        let get = |register: u8| self.get(register.into());
        let plus = |value: Value, amount: Option<i32>| Some(value?.plus(amount?));
        match effect {
            Effect::None | Effect::SystemCall => {}
            Effect::Add { to, from, amount } => self.set(to, plus(get(from), Some(amount))),
            Effect::Combine { to, left, right, subtracts: true } => {
                self.set(to, plus(get(left), constant(get(right)).map(i32::wrapping_neg)))
            }
            Effect::Combine { to, left, right, subtracts: false } => {
                self.set(to, plus(get(left), constant(get(right))).or(plus(get(right), constant(get(left)))))
            }
            Effect::SetTop { to, half } => self
                .set(to, plus(get(ZERO), constant(get(to)).map(|low| low & 0xffff | i32::from(half) << 16))),
            Effect::Literal { to, address, bytes } => {
                let word = binary.bytes_from(address).filter(|_| bytes >= 4).and_then(<[u8]>::first_chunk);
                self.set(to, plus(get(ZERO), word.map(|word| i32::from_le_bytes(*word))))
            }
            Effect::Transfer { loads, first, rest, base, offset, step } => {
                let (start, offsets) = (get(base), (offset..).step_by(self.arch.word_bytes() as usize));
                if step != 0 {
                    self.set(base, plus(start, Some(step)));
                }
                for (register, offset) in [first].into_iter().chain(registers_in(rest)).zip(offsets) {
                    let address = plus(start, Some(offset));
                    if !loads {
                        self.store(address, register.into());
                    } else if register != ZERO {
                        self.registers[usize::from(register)] = self.load(address);
                    }
                }
            }
        }
    }

    /// Whether the link register has been loaded from a slot that was then popped, as before a tail call.
    pub fn has_popped_link(&self) -> bool {
        let slot = self.get(self.arch.return_address()).and_then(Place::source);
        slot.zip(self.get(self.arch.stack_pointer())).and_then(|(slot, sp)| sp.above(slot)) > Some(0)
    }

    /// The frame where the path began, if the path now returns to the address in `register`.
    pub fn returning(&self, register: u16, is_sure: bool) -> Option<Followed> {
        let (sp, link) = (self.get(self.arch.stack_pointer())?, self.get(register)?);
        // `longjmp` returns to an address that is not in the frame.
        let is_plain = match link.source() {
            Some(slot) => sp.above(slot)? > 0,
            None => link.register().is_some_and(|register| register != ZERO.into()),
        };
        (is_plain && constant(Some(sp)).is_none() && self.height(Some(sp)).is_none_or(|height| height >= 0))
            .then(|| Followed::linked(self.arch, sp, link, is_sure, |register| self.get(register)))
    }

    /// Whether the first value of the link register is on the stack or in another register.
    pub fn has_kept_link(&self) -> bool {
        let (number, link) = (self.arch.return_address(), Some(initial(self.arch.return_address())));
        self.stores[..self.store_count].iter().any(|store| store.1 == link)
            || (0..32).any(|other| other != number && self.get(other) == link)
    }

    /// The frame where the path ends, if it began at the function's entry.
    pub fn entered(&self, is_sure: bool) -> Option<Followed> {
        let (sp, fp) = (self.arch.stack_pointer(), self.arch.frame_pointer());
        let from = |base: u16| Some(Place::at(base, self.height(self.get(base))?.wrapping_neg()));
        let mut bases = [sp, fp].into_iter().chain(self.arch.callee_saved());
        let (top, lowest) = (bases.find_map(from)?, self.height(self.get(sp)).unwrap_or(i32::MIN));
        // A slot goes first, since another path may have changed the register.
        let whereabouts = |register: u16| {
            let value = Some(initial(register));
            let mut slots = self.stores[..self.store_count].iter().filter(|store| store.1 == value);
            match slots.find_map(|store| self.height(store.0).filter(|height| *height >= lowest)) {
                Some(height) => top.plus(height).loaded(0),
                None => {
                    [register].into_iter().chain(0..32).find(|other| self.get(*other) == value).map(initial)
                }
            }
        };
        Some(Followed::linked(self.arch, top, whereabouts(self.arch.return_address())?, is_sure, whereabouts))
    }
}

fn registers_in(mut mask: u32) -> impl Iterator<Item = u8> {
    core::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as u8);
        mask &= mask.wrapping_sub(1);
        lowest
    })
}
