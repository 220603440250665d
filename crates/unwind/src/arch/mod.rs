//! All that unwinding knows of each architecture: its calling convention, and a few instructions.
//!
//! The host has every architecture, since it unwinds recordings from other machines.

mod aarch64;
pub(crate) mod arm;
mod riscv64;
mod x86;
mod x86_64;
mod x86_encoding;

use gimli::Vendor;

pub use self::x86_encoding::X86Encoding;
use crate::{Binary, Memory, Rule, link};

/// How far past the setting of the frame pointer a prologue reaches.
const PROLOGUE_BYTES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
    /// 32-bit programs on an x86-64 kernel.
    X86,
    /// 32-bit Arm, on its own kernel or on aarch64's.
    Arm,
    Riscv64,
}

/// Registers are given by their DWARF numbers.
pub(crate) struct Abi {
    word_bytes: u64,
    stack_pointer: u16,
    frame_pointer: u16,
    program_counter: u16,
    return_address: u16,
    arguments: [u16; 3],
    return_address_bytes: i32,
    /// A mask of the registers that a call leaves alone.
    pub callee_saved: u64,
    /// Whether the frame record (the saved frame pointer and the return address) is always at the top
    /// of its frame, so that the caller's stack pointer follows from it.
    pub record_tops_frame: bool,
    /// The bits of a return address that are not its signature, in the usual size of address space.
    pub code_mask: u64,
    pub cfi_vendor: Vendor,
    /// The code of each system call that returns from a signal handler, and where the registers start in
    /// the kernel's frame for it.
    pub signal_returns: &'static [(&'static [u8], u64)],
    /// Their order there.
    pub signal_registers: &'static [u16],
    /// The code with which musl's `clone` calls a new thread's function, if it is to be recognised.
    pub musl_thread_call: Option<&'static [u8]>,
    /// The register that numbers a system call, and the number of the one that ends a thread.
    pub exit_call: (u16, i32),
}

pub(crate) enum Call {
    /// With the distance from the return address to the callee.
    Direct(i64),
    Indirect,
}

/// What the code at and before an address shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    /// In a stub, just before the frame pointer is pushed, or just after it is popped.
    NothingPushed,
    /// The frame pointer is pushed, but not yet set.
    OnePushed,
    /// A frame pointer is set somewhere since the last function that has tables.
    Framed,
    Frameless,
}

impl Arch {
    /// Those that a kernel can have.
    pub const ALL: [Self; 4] = [Self::X86_64, Self::Aarch64, Self::Riscv64, Self::Arm];

    /// The architecture that this code is built for. Only code for the target may use it.
    #[cfg(target_arch = "x86_64")]
    pub const NATIVE: Self = Self::X86_64;
    /// The architecture that this code is built for. Only code for the target may use it.
    #[cfg(target_arch = "aarch64")]
    pub const NATIVE: Self = Self::Aarch64;
    /// The architecture that this code is built for. Only code for the target may use it.
    #[cfg(target_arch = "arm")]
    pub const NATIVE: Self = Self::Arm;
    /// The architecture that this code is built for. Only code for the target may use it.
    #[cfg(target_arch = "riscv64")]
    pub const NATIVE: Self = Self::Riscv64;

    /// `None` for code that cannot be unwound.
    #[cfg(feature = "elf")]
    pub fn of(machine: farprof_elf::Machine) -> Option<Self> {
        match machine {
            farprof_elf::Machine::X86_64 => Some(Self::X86_64),
            farprof_elf::Machine::Aarch64 => Some(Self::Aarch64),
            farprof_elf::Machine::X86 => Some(Self::X86),
            farprof_elf::Machine::Arm => link::HAS_ARM.then_some(Self::Arm),
            farprof_elf::Machine::Riscv64 => link::HAS_RISCV64.then_some(Self::Riscv64),
            farprof_elf::Machine::Other => None,
        }
    }

    #[inline]
    pub(crate) const fn abi(self) -> &'static Abi {
        match self {
            Self::X86_64 => &x86_64::ABI,
            Self::Aarch64 => &aarch64::ABI,
            Self::X86 => &x86::ABI,
            Self::Arm => &arm::ABI,
            Self::Riscv64 => &riscv64::ABI,
        }
    }

    /// The architecture of the 32-bit programs that its kernels run, if those can be unwound. With it comes,
    /// for each of their registers, the one that holds it.
    pub const fn narrow(self) -> Option<(Self, &'static [u16])> {
        match self {
            Self::X86_64 => Some((Self::X86, x86::WITHIN_X86_64)),
            Self::Aarch64 => Some((Self::Arm, arm::WITHIN_AARCH64)),
            Self::X86 | Self::Arm | Self::Riscv64 => None,
        }
    }

    /// Whether it has a link register, and this build can read its instructions.
    #[inline(always)]
    pub const fn has_link_decoder(self) -> bool {
        match self {
            Self::X86_64 | Self::X86 => false,
            Self::Aarch64 => link::HAS_AARCH64,
            Self::Arm => link::HAS_ARM,
            Self::Riscv64 => link::HAS_RISCV64,
        }
    }

    /// Whether [`Rule::at`] reads the instructions, because tables are so often missing or inexact.
    #[inline(always)]
    pub const fn has_followed_rules(self) -> bool {
        link::HAS_ARM && matches!(self, Self::Arm) || link::HAS_RISCV64 && matches!(self, Self::Riscv64)
    }

    /// The registers that a call leaves alone.
    pub(crate) fn callee_saved(self) -> impl Iterator<Item = u16> {
        (0..32).filter(move |number| self.abi().callee_saved >> number & 1 != 0)
    }

    /// The size of an address, and of a slot of the stack.
    #[inline]
    pub const fn word_bytes(self) -> u64 {
        self.abi().word_bytes
    }

    /// Reads a word of its own size.
    #[inline(always)]
    pub(crate) fn word(self, memory: &mut impl Memory, address: u64) -> Option<u64> {
        match memory.word(address) {
            word if self.word_bytes() == 8 => word,
            Some(two) => Some(two & u64::from(u32::MAX)),
            // It may be the last one of the stack.
            None => Some(memory.word(address.wrapping_sub(4))? >> 32),
        }
    }

    #[inline]
    pub const fn stack_pointer(self) -> u16 {
        self.abi().stack_pointer
    }

    #[inline]
    pub const fn frame_pointer(self) -> u16 {
        self.abi().frame_pointer
    }

    #[inline]
    pub const fn program_counter(self) -> u16 {
        self.abi().program_counter
    }

    /// The column of the return address: the link register, if there is one.
    #[inline]
    pub const fn return_address(self) -> u16 {
        self.abi().return_address
    }

    /// The registers of the first arguments of a C function, or of a system call.
    pub const fn arguments(self) -> [u16; 3] {
        self.abi().arguments
    }

    /// How much a call instruction pushes.
    pub const fn return_address_bytes(self) -> i32 {
        self.abi().return_address_bytes
    }

    pub(crate) const fn has_link_register(self) -> bool {
        self.return_address_bytes() == 0
    }

    /// The rule for a function that has done nothing since its entry but push `pushed` bytes.
    pub fn entry_rule(self, pushed: i32) -> Rule {
        let bytes = self.return_address_bytes();
        Rule::Simple {
            from_frame_pointer: false,
            cfa_offset: pushed + bytes,
            return_slot: -bytes,
            frame_pointer_slot: 0,
        }
    }

    /// The rule for a Go function whose stack pointer is `size` bytes below where it was on entry.
    #[cfg(feature = "elf")]
    pub(crate) fn go_rule(self, size: i32) -> Rule {
        let (cfa_offset, return_slot, frame_pointer_slot) = match self {
            Self::X86 => (size + 4, -4, 0),
            Self::X86_64 => (size + 8, -8, if size > 0 { -16 } else { 0 }),
            Self::Aarch64 | Self::Arm | Self::Riscv64 => (size, -size, 0),
        };
        Rule::Simple { from_frame_pointer: false, cfa_offset, return_slot, frame_pointer_slot }
    }

    /// The call instruction that ends at `end`, if any.
    pub(crate) fn call_before(self, binary: &dyn Binary, end: u64) -> Option<Call> {
        let bytes = || binary.bytes_from(end.checked_sub(8)?)?.first_chunk();
        match self {
            Self::X86_64 | Self::X86 => x86_64::call_before(bytes()?),
            Self::Aarch64 => aarch64::call_before(bytes()?),
            _ if !self.has_followed_rules() => None,
            Self::Arm | Self::Riscv64 => Some(match link::call_before(binary, self, end)?.1 {
                Some(target) => Call::Direct((target & !1).wrapping_sub(end) as i64),
                None => Call::Indirect,
            }),
        }
    }

    /// If `bytes` end with an unconditional jump to a fixed address, how far from their end it leads.
    #[cfg(feature = "elf")]
    pub(crate) fn jump_before(self, bytes: &[u8; 8]) -> Option<i32> {
        match self {
            Self::X86_64 | Self::X86 => x86_64::jump_before(bytes),
            Self::Aarch64 => aarch64::jump_before(bytes),
            Self::Arm | Self::Riscv64 => None,
        }
    }

    /// Whether `code` runs straight on to the jump that ends a PLT stub.
    pub(crate) fn is_stub(self, code: &[u8]) -> bool {
        match self {
            Self::X86_64 => x86_64::is_stub(code),
            Self::X86 => x86::is_stub(code),
            Self::Aarch64 => aarch64::is_stub(code),
            // `add ip, pc, #n`, and `auipc t3, n`.
            Self::Arm => matches!(code, [_, 0xc0..=0xcf, 0x8f, 0xe2, ..]),
            Self::Riscv64 => matches!(code, [0x17, upper, ..] if upper & 15 == 14),
        }
    }

    /// `here` is the code from an address on, and `before` is the code that leads up to it.
    pub(crate) fn shape(self, before: &[u8], here: &[u8]) -> Shape {
        match self {
            Self::X86_64 => x86_64::shape(before, here, x86_64::MOV_RBP_RSP),
            Self::X86 => x86_64::shape(before, here, x86::MOV_EBP_ESP),
            Self::Aarch64 => aarch64::shape(before, here),
            // Following its instructions has found whatever frame there is.
            Self::Arm | Self::Riscv64 => Shape::Frameless,
        }
    }

    /// How far the prologue of the function `body` moves the stack pointer below its frame record,
    /// besides the registers that it pushes. `None` if the frame's size is not fixed.
    pub(crate) fn below_record(self, body: &[u8]) -> Option<u64> {
        match self {
            Self::X86_64 => x86_64::below_record(body),
            Self::Aarch64 => aarch64::below_record(body),
            // The vDSO saves the frame pointer at each system call, so it is known.
            Self::X86 => None,
            // Their instructions are followed.
            Self::Arm | Self::Riscv64 => None,
        }
    }
}
