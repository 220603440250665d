//! Registers by their DWARF numbers, and where each architecture's signal frame keeps them.

use crate::Memory;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    /// The architecture that this code is built for.
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub const fn stack_pointer(self) -> u16 {
        match self {
            Self::X86_64 => 7,
            Self::Aarch64 => 31,
        }
    }

    pub const fn frame_pointer(self) -> u16 {
        match self {
            Self::X86_64 => 6,
            Self::Aarch64 => 29,
        }
    }

    pub const fn program_counter(self) -> u16 {
        match self {
            Self::X86_64 => 16,
            Self::Aarch64 => 32,
        }
    }

    /// The column of the return address: on aarch64, the link register.
    pub const fn return_address(self) -> u16 {
        match self {
            Self::X86_64 => 16,
            Self::Aarch64 => 30,
        }
    }

    /// A mask of the registers that a call leaves alone.
    pub(crate) const fn callee_saved(self) -> u64 {
        match self {
            Self::X86_64 => 1 << 3 | 1 << 6 | 0xf << 12,
            Self::Aarch64 => 0x7ff << 19,
        }
    }

    /// The code that makes the `rt_sigreturn` system call.
    pub(crate) const fn signal_return_code(self) -> &'static [u8] {
        match self {
            Self::X86_64 => &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05],
            Self::Aarch64 => &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4],
        }
    }
}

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

    pub(crate) fn keeping(mut self, mask: u64) -> Self {
        self.known &= mask;
        self
    }

    /// The registers that a signal interrupted, from the kernel's frame at `sp`.
    pub(crate) fn from_signal_frame(arch: Arch, sp: u64, memory: &mut impl Memory) -> Option<Self> {
        const X86_64_ORDER: [u16; 17] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];
        const AARCH64_ORDER: [u16; REGISTERS] = {
            let (mut order, mut index) = ([0; REGISTERS], 0);
            while index < REGISTERS {
                order[index] = index as u16;
                index += 1;
            }
            order
        };
        // The offset of the first register: in `ucontext`, which on aarch64 follows `siginfo`.
        let (first, order) = match arch {
            Arch::X86_64 => (40, &X86_64_ORDER[..]),
            Arch::Aarch64 => (312, &AARCH64_ORDER[..]),
        };
        let mut registers = Self::default();
        for (offset, register) in (first..).step_by(8).zip(order) {
            registers.set(*register, Some(memory.word(sp.wrapping_add(offset))?));
        }
        Some(registers)
    }
}
