//! USDT probes, which `<sys/sdt.h>` describes in notes.

use crate::{Elf, ElfAddr};

const NOTE_TYPE: u32 = 3;
const NOTE_NAME: &[u8] = b"stapsdt\0";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UsdtProbe<'a> {
    pub provider: &'a str,
    pub name: &'a str,
    /// Of its no-op.
    pub address: ElfAddr,
    /// A 16-bit count of tracers. While it is zero, the program may skip the probe.
    pub semaphore: Option<ElfAddr>,
}

impl Elf {
    /// Empty for a file that is not of a 64-bit, little-endian machine that we know.
    pub fn usdt_probes(&self) -> Vec<UsdtProbe<'_>> {
        let Some(section) = self.section(".note.stapsdt").filter(|_| self.machine.is_64_bit()) else {
            return Vec::new();
        };
        parse(&self.bytes()[section.stored], self.section(".stapsdt.base").map(|base| base.address))
    }
}

/// `base` is where `.stapsdt.base` is now. Prelinking moves it with the code, and leaves the notes alone.
fn parse(mut notes: &[u8], base: Option<ElfAddr>) -> Vec<UsdtProbe<'_>> {
    let mut probes = Vec::new();
    while let Some((kind, name, description)) = take_note(&mut notes) {
        if kind == NOTE_TYPE && name == NOTE_NAME {
            probes.extend(probe_of(description, base));
        }
    }
    probes
}

fn take_note<'a>(notes: &mut &'a [u8]) -> Option<(u32, &'a [u8], &'a [u8])> {
    let (header, _) = notes.split_off(..12)?.as_chunks::<4>();
    let [name_bytes, description_bytes, kind] = [0, 1, 2].map(|word| u32::from_le_bytes(header[word]));
    let mut padded = |bytes: u32| {
        let field = notes.split_off(..bytes as usize)?;
        notes.split_off(..(bytes.wrapping_neg() as usize % 4).min(notes.len()))?;
        Some(field)
    };
    Some((kind, padded(name_bytes)?, padded(description_bytes)?))
}

fn probe_of(mut description: &[u8], base: Option<ElfAddr>) -> Option<UsdtProbe<'_>> {
    let (words, _) = description.split_off(..24)?.as_chunks::<8>();
    let [address, linked_base, semaphore] = [0, 1, 2].map(|word| u64::from_le_bytes(words[word]));
    let moved_by = base.filter(|_| linked_base != 0).map_or(0, |base| base.0.wrapping_sub(linked_base));
    let mut texts = description.split(|byte| *byte == 0).map(str::from_utf8);
    Some(UsdtProbe {
        provider: texts.next()?.ok()?,
        name: texts.next()?.ok()?,
        address: ElfAddr(address.wrapping_add(moved_by)),
        semaphore: (semaphore != 0).then_some(ElfAddr(semaphore.wrapping_add(moved_by))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_move_with_their_base_and_a_cut_note_is_left_out() {
        let description =
            [[0x1000_u64, 0x2000, 0x3000].map(u64::to_le_bytes).as_flattened(), b"db\0go\0\0"].concat();
        let header = [8, description.len() as u32, NOTE_TYPE].map(u32::to_le_bytes);
        let notes = [header.as_flattened(), NOTE_NAME, &description, &[0]].concat().repeat(2);
        let probe = UsdtProbe {
            provider: "db",
            name: "go",
            address: ElfAddr(0x1010),
            semaphore: Some(ElfAddr(0x3010)),
        };
        for length in 0..=notes.len() {
            let whole = (length + 1) / (notes.len() / 2);
            assert_eq!(parse(&notes[..length], Some(ElfAddr(0x2010))), vec![probe.clone(); whole]);
        }
    }
}
