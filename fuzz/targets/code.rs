//! A function's machine code, as each reader of it takes it. The first byte picks the instruction set.
#![no_main]

use farprof_access::{Listing, Value};
use farprof_code::{Callee, Function, InstructionSet};
use farprof_elf::Elf;
use farprof_fuzz::{compiled, sow};
use farprof_unwind::Registers;

const START: u64 = 0x40_1000;
const SEED_BYTES: usize = 1 << 10;
const SETS: [(&str, &str); 5] = [
    ("x86_64", "gcc"),
    ("i686", "i686-linux-gnu-gcc"),
    ("aarch64", "aarch64-linux-gnu-gcc"),
    ("armv7l", "arm-linux-gnueabihf-gcc"),
    ("riscv64", "riscv64-linux-gnu-gcc"),
];

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    SETS.into_iter().zip(0..).flat_map(|((_, compiler), number)| {
        let elf =
            Elf::from_bytes(std::fs::read(compiled("hotspots/split.c", compiler, "-O3")).unwrap()).unwrap();
        let text = &elf.bytes()[elf.section(".text").unwrap().stored];
        Vec::from_iter(text.chunks(SEED_BYTES).map(|code| [&[number], code].concat()))
    })
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    let Some((&number, code)) = bytes.split_first() else { return };
    let set = InstructionSet::named(SETS[usize::from(number) % SETS.len()].0, None).unwrap();
    let callee = |address: u64| Callee { name: None, code: code.get(address.wrapping_sub(START) as usize..) };
    let Some(function) = Function::decode(set, START, code, callee) else { return };
    for (index, instruction) in function.instructions.iter().enumerate() {
        set.text(instruction, &code[(instruction.address - START) as usize..]);
        assert_eq!(function.instruction_at(instruction.address), Some(index));
        assert!(function.loops_around(function.block_of(index)).count() <= function.loops.len());
    }
    for index in 0..function.loops.len() {
        let extent = function.extent(index);
        assert!(function.own_instructions(index).chain(function.tests_of(index)).all(|own| extent.contains(&own)));
    }
    if set == InstructionSet::X86_64 {
        let (listing, mut registers) = (Listing::new(code), Registers::default());
        (0..17).for_each(|register| registers.set(register, Some(u64::MAX >> (3 * register))));
        for instruction in &function.instructions {
            let mut memory = |address: u64, _| Some(Value::exact(address.rotate_left(7)));
            listing.accesses(code, START, instruction.address, &registers, &mut memory);
        }
    }
});
