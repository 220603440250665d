//! Which architecture a recording is from, and how to unwind it.

use farprof_capture::perf::register_mask;
use farprof_unwind::{Arch, Walker};
use farprof_wire::MAX_STACK_FRAMES;

use super::events::Events;
use super::features::Features;

/// The sizes of user addresses that Linux can be built for on aarch64.
const AARCH64_ADDRESS_BITS: [u32; 6] = [36, 39, 42, 47, 48, 52];

/// What perf may call it.
fn names(arch: Arch) -> &'static [&'static str] {
    match arch {
        Arch::X86_64 => &["x86_64"],
        Arch::X86 => &[],
        Arch::Aarch64 => &["aarch64", "arm64"],
        Arch::Arm => &["arm", "armv6l", "armv7l", "armv8l"],
        Arch::Riscv64 => &["riscv64", "riscv"],
    }
}

/// A file that is cut off names no architecture, but each has its own set of registers.
pub fn architecture(features: &Features, events: &Events) -> Option<Arch> {
    let takes = |arch| {
        let mask = register_mask(arch);
        events.list.iter().any(|event| event.layout.sample_regs_user & (mask | !0xff_ffff) == mask)
    };
    let name = features.machine.architecture.as_str();
    Arch::ALL
        .into_iter()
        .find(|arch| if name.is_empty() { takes(*arch) } else { names(*arch).contains(&name) })
}

pub fn walker(arch: Option<Arch>, mapping_starts: impl Iterator<Item = u64>) -> Walker {
    match arch {
        // With no architecture no sample's registers are read, so the walker is never used.
        Some(Arch::X86_64 | Arch::X86) | None => Walker::new(Arch::X86_64, MAX_STACK_FRAMES),
        Some(arch @ (Arch::Arm | Arch::Riscv64)) => Walker::new(arch, MAX_STACK_FRAMES),
        Some(Arch::Aarch64) => {
            let usual = Walker::new(Arch::Aarch64, MAX_STACK_FRAMES);
            Walker { code_mask: aarch64_code_mask(mapping_starts).unwrap_or(usual.code_mask), ..usual }
        }
    }
}

/// A return address's signature takes the bits above the kernel's address size. perf does not record
/// that size, but the vdso and libraries are mapped near the top of it.
fn aarch64_code_mask(mapping_starts: impl Iterator<Item = u64>) -> Option<u64> {
    let masks = AARCH64_ADDRESS_BITS.map(|bits| (1 << bits) - 1);
    mapping_starts.filter_map(|start| masks.into_iter().find(|mask| start <= *mask)).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_start_above_the_highest_user_mapping() {
        let bits = |starts: &[u64]| aarch64_code_mask(starts.iter().copied()).map(u64::count_ones);
        assert_eq!(bits(&[0x40_0000, 0x7f_8a12_3000, 0xffff_ffc0_0800_0000]), Some(39));
        assert_eq!(bits(&[0xaaaa_d5e0_0000, 0xffff_9c41_0000]), Some(48));
        assert_eq!(bits(&[0xffff_9c41_0000, 0xf_ffff_9c41_0000]), Some(52));
        assert_eq!(bits(&[]), None);
    }
}
