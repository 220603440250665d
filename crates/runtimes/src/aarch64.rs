//! The few aarch64 instructions that several runtimes look for.

use farprof_unwind::Arch;

/// Whether the code that is read is aarch64's. Otherwise it is x86-64's.
pub const IS_NATIVE: bool = matches!(Arch::NATIVE, Arch::Aarch64);
pub const LINK_REGISTER: u16 = 30;
pub const RETURN: u32 = 0xd65f_03c0;

pub fn instructions(code: &[u8]) -> impl DoubleEndedIterator<Item = u32> + ExactSizeIterator + Clone {
    code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}
