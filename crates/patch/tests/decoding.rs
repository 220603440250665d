//! The x86-64 decoder against a full one, on real code and on random bytes.

use std::fs::File;

use farprof_elf::{Elf, Machine};
use farprof_patch::{Flow, Operand, decode};
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use proptest::prelude::*;

const ADDRESS: u64 = 0x1000_0000;
/// Prefixes and escapes, which random bytes seldom start with.
const STARTS: &[&[u8]] = &[&[], &[0x0f], &[0x66], &[0x48], &[0x66, 0x0f], &[0xc5], &[0xc4], &[0x62]];

/// Gives the length of the instruction at the start of `code`, if there is one.
fn compare(code: &[u8]) -> Option<usize> {
    let full = Decoder::with_ip(64, code, ADDRESS, DecoderOptions::NONE).decode();
    let own = decode(Machine::X86_64, code, ADDRESS);
    // Only AMD has the first two, which no compiler emits. The last has a narrow form that none uses.
    if full.is_invalid() || matches!(full.mnemonic(), Mnemonic::Extrq | Mnemonic::Insertq | Mnemonic::Xbegin)
    {
        return None;
    }
    let context = || format!("{:02x?} as {own:?}", &code[..full.len()]);
    let own = own.unwrap_or_else(|| panic!("{}", context()));
    assert_eq!(own.length, full.len(), "{}", context());
    if let Flow::Branch(target) | Flow::Jump(target) | Flow::Call(target) = own.flow {
        assert_eq!(target, full.near_branch_target(), "{}", context());
    } else {
        assert_eq!(full.near_branch_target(), 0, "{}", context());
    }
    match own.operand {
        _ if !own.is_movable => {}
        Operand::Address(target) | Operand::Memory(target) => {
            assert_eq!(target, full.ip_rel_memory_address(), "{}", context());
        }
        _ => assert!(!full.is_ip_rel_memory_operand(), "{}", context()),
    }
    assert!(
        !(own.is_movable && full.mnemonic() == Mnemonic::Call && full.near_branch_target() == 0),
        "{}",
        context()
    );
    Some(full.len())
}

#[test]
fn the_c_library_decodes_as_with_a_full_decoder() {
    let elf = Elf::open(&File::open("/lib/x86_64-linux-gnu/libc.so.6").unwrap()).unwrap();
    let mut code = &elf.bytes()[elf.section(".text").unwrap().stored];
    let mut instructions = 0;
    while !code.is_empty() {
        code = &code[compare(code).unwrap_or(1)..];
        instructions += 1;
    }
    assert!(instructions > 100_000);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn any_instruction_decodes_as_with_a_full_decoder(
        start in prop::sample::select(STARTS),
        rest in any::<[u8; 15]>(),
    ) {
        let code = [start, &rest].concat();
        // Moves to and from control registers ignore ModRM's mode, and only a kernel has them.
        prop_assume!(!code.windows(2).any(|pair| matches!(pair, [0x0f, 0x20..=0x23])));
        compare(&code);
    }
}
