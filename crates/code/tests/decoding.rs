//! Code that was assembled by hand, and random bytes. Compilers' code is in the end-to-end tests.

use farprof_code::{Callee, Function, InstructionSet};

const ARM: InstructionSet = InstructionSet::Aarch64 { scalable_bits: 256 };

fn decode(set: InstructionSet, code: &[u8], callee: &str) -> Function {
    Function::decode(set, 0x1000, code, |_| Callee { name: Some(callee.to_owned()), code: None }).unwrap()
}

fn texts(set: InstructionSet, code: &[u8]) -> Vec<(String, Option<u64>)> {
    let instructions = decode(set, code, "").instructions.into_iter();
    instructions
        .map(|one| (set.text(one.address, &code[one.address as usize - 0x1000..]), one.referent))
        .collect()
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
    for set in [InstructionSet::X86_64, InstructionSet::X86, ARM] {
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
