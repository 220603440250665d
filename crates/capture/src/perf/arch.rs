//! How perf numbers each architecture's registers.

use farprof_unwind::Arch;

/// Stands for a register that unwinding does not use.
const NONE: u16 = u16::MAX;
const X86_64_NUMBERS: [u16; 24] =
    [0, 3, 2, 1, 4, 5, 6, 7, 16, NONE, NONE, NONE, NONE, NONE, NONE, NONE, 8, 9, 10, 11, 12, 13, 14, 15];

/// The `sample_regs_user` that unwinding needs.
pub fn register_mask(arch: Arch) -> u64 {
    match arch {
        Arch::X86_64 => 0xff_01ff,
        Arch::X86 => 0x1ff,
        Arch::Aarch64 => (1 << 33) - 1,
        Arch::Arm => 0xffff,
        Arch::Riscv64 => 0xffff_ffff,
    }
}

/// DWARF's number for the register that has bit `index` of that mask.
#[inline]
pub fn dwarf_number(arch: Arch, index: u16) -> u16 {
    match arch {
        Arch::X86_64 => X86_64_NUMBERS.get(usize::from(index)).copied().unwrap_or(NONE),
        Arch::X86 => [0, 3, 1, 2, 6, 7, 5, 4, 8].get(usize::from(index)).copied().unwrap_or(NONE),
        // The program counter is where x0 would be.
        Arch::Riscv64 if index == 0 => arch.program_counter(),
        Arch::Aarch64 | Arch::Arm | Arch::Riscv64 => index,
    }
}
