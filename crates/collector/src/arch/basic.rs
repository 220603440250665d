//! 32-bit Arm and RISC-V, which have no code for patching or BPF.

use super::LegacyCall;

pub const HAS_PRECISE_SAMPLING: bool = false;
/// The DWARF numbers of the registers that hold a Go function's first argument, and the address of the
/// running goroutine, on RISC-V. No probe is set on 32-bit Arm.
pub const GO_FIRST_ARGUMENT: u16 = 10;
pub const GOROUTINE: u16 = 27;
pub const RELATIVE_RELOCATION: object::elf::RelocationType = object::elf::R_RISCV_RELATIVE;
/// RISC-V has none, and Arm's are in `farprof_sys::arch::arm`.
pub const LEGACY_CALLS: &[LegacyCall] = &[];

/// Return addresses have no signature, though Thumb's are odd.
pub fn code_mask() -> u64 {
    farprof_unwind::Walker::new(farprof_unwind::Arch::NATIVE, 0).code_mask
}
