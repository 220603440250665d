//! Registers and stack slots as symbols, in terms of what they held where a path began.

use crate::Arch;
use crate::followed::Place;

/// Registers go by the numbers that instructions give them.
pub const SP: usize = 4;
pub const BP: usize = 5;
const REGISTERS: usize = 16;
pub const X86_64_DWARF_NUMBERS: [u16; REGISTERS] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
/// Symbols below [`REGISTERS`] are registers, then come loads, and from here on results that are not known.
const FIRST_OPAQUE: u32 = 1 << 31;
/// This bounds the search for a slot. Real paths keep a few dozen words.
const MAX_STORES: usize = 1 << 10;

/// A symbol plus a constant.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Value {
    symbol: u32,
    offset: i32,
}

impl Value {
    pub fn plus(self, more: i64) -> Self {
        Self { offset: self.offset.wrapping_add(more as i32), ..self }
    }

    /// How much greater it is than `other`, if that is known.
    pub fn above(self, other: Self) -> Option<i32> {
        (self.symbol == other.symbol).then(|| self.offset.wrapping_sub(other.offset))
    }
}

/// What one path has done.
#[derive(Clone, Copy)]
pub struct State {
    pub registers: [Value; REGISTERS],
    /// One more than the index of its last store.
    last_store: usize,
    /// The register that the stack pointer has just been compared with.
    pub compared: Option<usize>,
    /// Whether the last thing done to the stack was to pop a register, as before a tail call.
    pub has_just_popped: bool,
    /// How much lower the stack pointer may be than it says, after it was rounded down.
    pub slack: u32,
    /// Whether the frame pointer was set before any rounding.
    pub is_framed: bool,
}

impl State {
    pub fn initial() -> Self {
        Self {
            registers: std::array::from_fn(|number| Value { symbol: number as u32, offset: 0 }),
            last_store: 0,
            compared: None,
            has_just_popped: false,
            slack: 0,
            is_framed: false,
        }
    }
}

struct Store {
    address: Value,
    value: Value,
    /// As [`State::last_store`].
    previous: usize,
    /// Whether the stack pointer had not been rounded yet.
    is_exact: bool,
}

/// What all the paths of a search share.
pub struct Machine {
    pub arch: Arch,
    pub word_bytes: i32,
    /// Whether to track a stack pointer that is rounded down by its [`State::slack`]. Otherwise it is opaque.
    pub rounds_down: bool,
    /// The address of each load.
    loads: Vec<Value>,
    stores: Vec<Store>,
    opaque: u32,
}

impl Machine {
    pub fn new(arch: Arch, rounds_down: bool) -> Self {
        let word_bytes = arch.word_bytes() as i32;
        Self { arch, word_bytes, rounds_down, loads: Vec::new(), stores: Vec::new(), opaque: FIRST_OPAQUE }
    }

    pub fn opaque(&mut self) -> Value {
        self.opaque += 1;
        Value { symbol: self.opaque, offset: 0 }
    }

    fn stores_of(&self, state: &State) -> impl Iterator<Item = &Store> {
        let at = |number: usize| self.stores.get(number.checked_sub(1)?);
        std::iter::successors(at(state.last_store), move |store| at(store.previous))
    }

    pub fn stored(&self, state: &State, address: Value) -> Option<Value> {
        self.stores_of(state).find(|store| store.address == address).map(|store| store.value)
    }

    /// Where a path first put `value`, if that place is known exactly.
    pub fn first_slot_of(&self, state: &State, value: Value) -> Option<Value> {
        self.stores_of(state)
            .filter(|store| store.value == value && store.is_exact)
            .last()
            .map(|store| store.address)
    }

    pub fn store(&mut self, state: &mut State, address: Value, value: Value) {
        if self.stores.len() < MAX_STORES {
            self.stores.push(Store {
                address,
                value,
                previous: state.last_store,
                is_exact: state.slack == 0,
            });
            state.last_store = self.stores.len();
        }
    }

    /// Whether a store of `value` could be the saving of a register or of the stack pointer. Other
    /// stores are not kept: no code overwrites a saved register with data before it restores it.
    pub fn is_worth_storing(&self, state: &State, value: Value) -> bool {
        value.symbol < FIRST_OPAQUE || value.symbol == state.registers[SP].symbol
    }

    pub fn load(&mut self, state: &State, address: Value) -> Value {
        match self.stored(state, address) {
            Some(value) => value,
            None if address.symbol >= FIRST_OPAQUE => self.opaque(),
            None => {
                self.loads.push(address);
                Value { symbol: (REGISTERS + self.loads.len() - 1) as u32, offset: 0 }
            }
        }
    }

    fn dwarf_number(&self, register: usize) -> u16 {
        if self.word_bytes == 8 { X86_64_DWARF_NUMBERS[register] } else { register as u16 }
    }

    /// Each register's DWARF number and value, but for the stack pointer.
    pub fn named_registers(&self, state: &State) -> impl Iterator<Item = (u16, Value)> {
        let count = 2 * self.word_bytes as usize;
        (0..count)
            .filter(|number| *number != SP)
            .map(|number| (self.dwarf_number(number), state.registers[number]))
    }

    /// How to compute `value` where the path began.
    pub fn place(&self, value: Value) -> Option<Place> {
        let mut chain = [value; Place::MAX_LOADS + 1];
        for depth in 0..chain.len() {
            let Value { symbol, offset } = chain[depth];
            let Some(load) = (symbol as usize).checked_sub(REGISTERS) else {
                let first = Place::at(self.dwarf_number(symbol as usize), offset);
                return chain[..depth]
                    .iter()
                    .rev()
                    .try_fold(first, |place, outer| place.loaded(outer.offset));
            };
            *chain.get_mut(depth + 1)? = *self.loads.get(load)?;
        }
        None
    }
}
