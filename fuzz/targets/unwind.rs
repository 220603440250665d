//! An ELF file's unwind tables, and walks through them. The stack and registers precede the file.
#![no_main]

use farprof_elf::{Elf, ElfAddr};
use farprof_fuzz::{compiled, sow};
use farprof_unwind::*;

const STACK_WORDS: usize = 64;
const STACK_START: u64 = 0x7000_0000;

struct OneFile(ElfTables);

impl Code for OneFile {
    type Place = ();

    fn locate(&mut self, address: u64) -> Option<((), Rule)> {
        self.0.bytes_from(address).map(|_| ((), self.0.rule(ElfAddr(address))))
    }

    fn binary(&mut self, address: u64) -> Option<(&dyn Binary, u64)> {
        Some((&self.0, address))
    }

    fn followed(&mut self, at: &Cursor, way: Way) -> Option<Followed> {
        self.0.follow(ElfAddr(at.pc), !at.interrupted, way)
    }
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    [
        ("hotspots/awkward.c", "gcc", "-s"),
        ("stacks/assembly.c", "gcc", "-s"),
        ("hotspots/split.c", "i686-linux-gnu-gcc", "-s -fno-asynchronous-unwind-tables"),
        ("hotspots/arm.c", "aarch64-linux-gnu-gcc", "-s"),
        ("hotspots/split.c", "arm-linux-gnueabihf-gcc", "-s -mthumb"),
        ("hotspots/split.c", "arm-linux-gnueabihf-gcc", "-s -marm -funwind-tables"),
        ("hotspots/split.c", "riscv64-linux-gnu-gcc", "-s -fno-asynchronous-unwind-tables"),
        ("hotspots/split.c", "gcc", "-g1 -fno-asynchronous-unwind-tables"),
        ("hotspots/split.c", "gcc", "-s -fno-asynchronous-unwind-tables -fno-omit-frame-pointer"),
        ("hotspots/split.c", "musl-gcc", "-s -Wl,--no-eh-frame-hdr"),
    ]
    .into_iter()
    .map(|(file, compiler, flags)| {
        let program = std::fs::read(compiled(file, compiler, flags)).unwrap();
        let text = Elf::from_bytes(program.clone()).unwrap().section(".text").unwrap();
        // Addresses of code, among addresses on the stack.
        let words = (0..STACK_WORDS as u64).map(|index| match index % 3 {
            0 => STACK_START + 8 * index + 24,
            _ => text.address.0 + text.size * index / STACK_WORDS as u64,
        });
        words.flat_map(u64::to_le_bytes).chain(program).collect()
    })
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    let Some((stack, file)) = bytes.split_at_checked(8 * STACK_WORDS) else { return };
    let Some(tables) = Elf::from_bytes(file.to_vec()).ok().and_then(|elf| ElfTables::new(elf.into())) else {
        return;
    };
    let (arch, mut code) = (tables.tables().arch, OneFile(tables));
    let words: Vec<_> = stack.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let mut registers = Registers::default();
    (0..32).zip(&words).for_each(|(register, word)| registers.set(register, Some(*word)));
    registers.set(arch.stack_pointer(), Some(words[0]));
    // The low halves serve 32-bit code, and every other address is a return address.
    let mask = u64::MAX >> (64 - 8 * arch.word_bytes());
    for pc in words.iter().map(|word| word & mask) {
        code.0.rule(ElfAddr(pc | 1));
        code.0.function_bounds(ElfAddr(pc));
        code.0.likely_bounds(ElfAddr(pc));
        code.0.with_bare_table(ElfAddr(pc));
        SavedRegisters::at(&code.0, pc);
        registers.set(arch.program_counter(), Some(pc));
        let mut memory = StackCopy { start: words[0], bytes: stack };
        Walker::new(arch, 16).walk(&registers, &mut code, &mut memory, |_, _| {});
        let leaf = Cursor { pc, sp: words[0], fp: None, sp_is_exact: true, interrupted: true };
        Walker::new(arch, 16).past_lost_caller(&leaf, &mut code, &mut memory);
    }
});
