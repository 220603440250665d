//! Damaged code and tables give rules or none, but no panic.

use farprof_elf::{Elf, ElfAddr};
use farprof_unwind::{Arch, ElfTables, Way};

#[test]
fn any_bytes_can_be_followed() {
    let mut random = fastrand::Rng::with_seed(1);
    for (arch, flags) in [(Arch::Arm, "-O2 -funwind-tables"), (Arch::Riscv64, "-O2"), (Arch::Aarch64, "-O2")]
    {
        let sound = std::fs::read(crate::build(arch, flags)).unwrap();
        let text = Elf::from_bytes(sound.clone()).unwrap().section(".text").unwrap();
        for _ in 0..40 {
            let mut bytes = sound.clone();
            // The tables follow the code.
            let damaged = text.stored.start..text.stored.end + 600;
            (0..1 << random.u32(2..12)).for_each(|_| bytes[random.usize(damaged.clone())] = random.u8(..));
            let tables = ElfTables::new(Elf::from_bytes(bytes).unwrap().into()).unwrap();
            for _ in 0..40 {
                let address = ElfAddr(text.address.0 + random.u64(..text.size));
                tables.rule(address);
                tables.follow(address, random.bool(), Way::FromEntry);
                assert!(tables.likely_bounds(address).is_none_or(|bounds| bounds.contains(&address)));
            }
        }
    }
}
