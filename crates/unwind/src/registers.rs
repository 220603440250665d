//! Registers by their DWARF numbers.

use crate::{Arch, Memory};

const REGISTERS: usize = 33;

/// Each register is known or not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Registers {
    values: [u64; REGISTERS],
    known: u64,
}

impl Default for Registers {
    fn default() -> Self {
        Self { values: [0; REGISTERS], known: 0 }
    }
}

impl Registers {
    #[inline]
    pub fn get(&self, register: u16) -> Option<u64> {
        self.values.get(usize::from(register)).copied().filter(|_| self.known >> register & 1 == 1)
    }

    /// Ignores registers that unwinding never needs, such as vectors.
    #[inline]
    pub fn set(&mut self, register: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << register) | u64::from(value.is_some()) << register;
        }
    }

    /// Those of a 32-bit program, from the `holders` of [`Arch::narrow`].
    pub fn narrowed(&self, holders: &[u16]) -> Self {
        let mut narrow = Self::default();
        for (register, holder) in (0..).zip(holders) {
            narrow.set(register, self.get(*holder).map(|value| value & u64::from(u32::MAX)));
        }
        narrow
    }

    pub(crate) fn keeping(mut self, mask: u64) -> Self {
        self.known &= mask;
        self
    }

    /// The registers that a signal interrupted, from the kernel's frame, in which they start at `first`.
    pub(crate) fn from_signal_frame(arch: Arch, first: u64, memory: &mut impl Memory) -> Option<Self> {
        let mut registers = Self::default();
        for (offset, register) in (0..).step_by(arch.word_bytes() as usize).zip(arch.abi().signal_registers) {
            registers.set(*register, Some(arch.word(memory, first.wrapping_add(offset))?));
        }
        Some(registers)
    }
}
