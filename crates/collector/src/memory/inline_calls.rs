//! Finds the system calls with which a program restricts itself past the C library, where the shim cannot see them.

use farprof_elf::{Elf, Machine};
use farprof_patch::{Flow, decode};
use memchr::memmem;

/// How many instructions may come between the loading of a call's number and the call.
const MAX_BETWEEN: usize = 12;
/// How far from there its first argument may be loaded.
const ARGUMENT_BYTES: usize = 48;

/// `mov` of a constant to the register of a call's number, or else of its first argument. Each of its forms.
fn loads(machine: Machine, is_number: bool, value: u32) -> Vec<Vec<u8>> {
    let register = if is_number { 8 } else { 0 };
    match machine {
        Machine::X86_64 => vec![[&[if is_number { 0xb8 } else { 0xbf }][..], &value.to_le_bytes()].concat()],
        Machine::Aarch64 => [0x5280_0000_u32, 0xd280_0000]
            .map(|form| (form | value << 5 | register).to_le_bytes().into())
            .into(),
        _ => Vec::new(),
    }
}

fn leads_to_system_call(machine: Machine, mut code: &[u8]) -> bool {
    let call: &[u8] = if machine == Machine::X86_64 { &[0x0f, 0x05] } else { &[1, 0, 0, 0xd4] };
    for _ in 0..=MAX_BETWEEN {
        match decode(machine, code, 0) {
            _ if code.starts_with(call) => return true,
            Some(instruction) if instruction.flow == Flow::Next => code = &code[instruction.length..],
            _ => break,
        }
    }
    false
}

fn makes_call(machine: Machine, code: &[u8], number: libc::c_long, argument: Option<u32>) -> bool {
    let has_argument = |at: usize, value| {
        let near = &code[at.saturating_sub(ARGUMENT_BYTES)..code.len().min(at + ARGUMENT_BYTES)];
        loads(machine, false, value).iter().any(|load| memmem::find(near, load).is_some())
    };
    loads(machine, true, number as u32).iter().any(|load| {
        memmem::find_iter(code, load).any(|at| {
            leads_to_system_call(machine, &code[at..]) && argument.is_none_or(|value| has_argument(at, value))
        })
    })
}

/// Whether a native program sets a seccomp filter or locks its memory in this way. It goes by constants in the
/// code, so it misses a call whose number is a variable.
pub fn restricts_itself(elf: &Elf) -> bool {
    let calls = [
        (libc::SYS_seccomp, None),
        (libc::SYS_prctl, Some(libc::PR_SET_SECCOMP as u32)),
        (libc::SYS_mlockall, None),
    ];
    elf.section(".text").is_some_and(|text| {
        let code = &elf.bytes()[text.stored];
        calls.into_iter().any(|(number, argument)| makes_call(elf.machine, code, number, argument))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_counts_only_if_it_reaches_a_call_with_the_argument() {
        let x86 = |between: &[u8]| [&[0xb8, 157, 0, 0, 0], between, &[0x0f, 0x05]].concat();
        let sets_filter = |machine, code: &[u8], number| makes_call(machine, code, number, Some(22));
        assert!(sets_filter(Machine::X86_64, &x86(&[0xbf, 22, 0, 0, 0, 0x31, 0xd2]), 157));
        assert!(!sets_filter(Machine::X86_64, &x86(&[0xbf, 15, 0, 0, 0]), 157));
        assert!(!sets_filter(Machine::X86_64, &x86(&[0xbf, 22, 0, 0, 0, 0xc3]), 157));
        let arm = [0xd280_02c0_u32, 0xd280_14e8, 0xd280_0041, 0xd400_0001].map(u32::to_le_bytes);
        assert!(sets_filter(Machine::Aarch64, arm.as_flattened(), 167));
    }
}
