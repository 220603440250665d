//! Code that was assembled by hand, and random bytes. Compilers' code is in the end-to-end tests.

use farprof_code::{Callee, Function, InstructionSet};

const ARM: InstructionSet = InstructionSet::Aarch64 { scalable_bits: 256 };
const RISCV: InstructionSet = InstructionSet::Riscv64 { scalable_bits: 128 };

fn decode(set: InstructionSet, code: &[u8], callee: &str) -> Function {
    Function::decode(set, 0x1000, code, |_| Callee { name: Some(callee.to_owned()), code: None }).unwrap()
}

fn texts(set: InstructionSet, code: &[u8]) -> Vec<(String, Option<u64>)> {
    let instructions = decode(set, code, "").instructions.into_iter();
    instructions.map(|one| (set.text(&one, &code[one.address as usize - 0x1000..]), one.referent)).collect()
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn calls_jumps_and_data_have_their_addresses() {
    let expect = |set, code: &[u8], expected: &[(&str, Option<u64>)]| {
        let expected = expected.iter().map(|(text, referent)| (text.to_string(), *referent));
        assert_eq!(texts(set, code), Vec::from_iter(expected));
    };
    expect(
        InstructionSet::X86_64,
        &[0xe8, 0xfb, 0x0f, 0, 0, 0xff, 0x15, 0xf5, 0x0f, 0, 0, 0x75, 0xf3],
        &[
            ("call 0x2000", Some(0x2000)),
            ("call qword ptr [0x2000]", Some(0x2000)),
            ("jne 0x1000", Some(0x1000)),
        ],
    );
    expect(
        InstructionSet::X86,
        &[0x40, 0xa1, 0x10, 0, 0, 0],
        &[("inc eax", None), ("mov eax, [0x10]", None)],
    );
    expect(
        ARM,
        &words(&[0x9400_0400, 0x54ff_ffe1, 0xb000_0000, 0xf940_0400, 0xf940_0400]),
        &[
            ("bl 0x2000", Some(0x2000)),
            ("b.ne 0x1000", Some(0x1000)),
            ("adrp x0, 0x2000", None),
            ("ldr x0, [x0, #0x8]", Some(0x2008)),
            ("ldr x0, [x0, #0x8]", None),
        ],
    );
}

fn listing(set: InstructionSet, code: &[u8]) -> String {
    Vec::from_iter(texts(set, code).into_iter().map(|both| both.0)).join("; ")
}

#[test]
fn thumb_code_is_read_around_its_table_and_literal() {
    let halves: [u16; 14] = [
        0x2801, 0xd807, 0xe8df, 0xf000, 0x0301, 0x4804, 0x4770, 0xbf08, 0x3001, 0xe7f5, 0xee30, 0x0b01,
        0x4770, 0xbf00,
    ];
    let code = [halves.map(u16::to_le_bytes).as_flattened(), &words(&[0x1234_5678])].concat();
    assert_eq!(
        listing(InstructionSet::Arm, &code),
        "cmp r0, #1; bhi 0x1014; tbb [pc, r0]; .short 0x0301; ldr r0, [pc, #16] @ 0x101c; bx lr; it eq; \
         addeq r0, #1; b 0x1000; vadd.f64 d0, d0, d1; bx lr; nop; .word 0x12345678"
    );
    let function = decode(InstructionSet::Arm, &code, "");
    let cases =
        function.blocks[function.block_of(2)].successors.iter().map(|case| function.address_of(*case));
    assert_eq!((Vec::from_iter(cases), function.loops.len()), (vec![0x100a, 0x100e], 1));
}

#[test]
fn arm_and_riscv_code_has_its_targets() {
    let arm =
        words(&[0xe92d_4010, 0x0e30_0b01, 0xf200_0d42, 0xe250_0001, 0x1aff_fffb, 0xeb00_03f9, 0xe8bd_8010]);
    assert_eq!(
        listing(InstructionSet::Arm, &arm),
        "push {r4, lr}; vaddeq.f64 d0, d0, d1; vadd.f32 q0, q0, q1; subs r0, r0, 0x1; bne 0x1004; bl 0x2000; \
         pop {r4, pc}"
    );
    let riscv = [0x7d, 0x15, 0x7d, 0xfd, 0x97, 0x10, 0, 0, 0xe7, 0x80, 0xc0, 0xff, 0x82, 0x80];
    assert_eq!(listing(RISCV, &riscv), "addi a0,a0,-1; bnez a0,0x1000; call 0x2000; ret");
}

#[test]
fn a_call_that_never_returns_closes_no_loop() {
    // start: jne fail; ret; fail: call 0x2000; jmp start
    let code = [0x75, 0x01, 0xc3, 0xe8, 0xf8, 0x0f, 0, 0, 0xeb, 0xf6];
    assert_eq!(decode(InstructionSet::X86_64, &code, "retry").loops.len(), 1);
    assert_eq!(decode(InstructionSet::X86_64, &code, "abort@plt").loops.len(), 0);
    // Without a name: ret, and ud2.
    let code = [0x75, 0x03, 0x74, 0x06, 0xc3, 0xe8, 0xf6, 0x0f, 0, 0, 0x31, 0xc0, 0xeb, 0xf2];
    for (callee, blocks) in [(&[0xc3][..], 4), (&[0x0f, 0x0b], 3)] {
        let function = Function::decode(InstructionSet::X86_64, 0x1000, &code, |_| Callee {
            name: None,
            code: Some(callee),
        });
        assert_eq!(function.unwrap().loops[0].blocks.len(), blocks);
    }
}

#[test]
fn any_bytes_are_covered_exactly_once() {
    let mut random = fastrand::Rng::with_seed(3);
    let code: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(100_000).collect();
    for set in [InstructionSet::X86_64, InstructionSet::X86, ARM, InstructionSet::Arm, RISCV] {
        let function = decode(set, &code, "");
        assert_eq!(function.instructions.last().unwrap().last(), 0x1000 + code.len() as u64 - 1);
        assert!(
            function
                .blocks
                .iter()
                .flat_map(|block| block.instructions.clone())
                .eq(0..function.instructions.len())
        );
        for index in 0..function.loops.len() {
            assert!(function.body_of(index).mix.instructions <= function.extent(index).len());
        }
    }
}
