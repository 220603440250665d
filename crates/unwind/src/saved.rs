//! Where a frame keeps its caller's registers, for those who need more than a walk tracks.

use gimli::{Register, RegisterRule};

use crate::{Arch, Binary};

/// For each register that calls preserve, its offset from the CFA. Zero if it is not saved.
#[derive(Debug, Clone, Copy)]
pub struct SavedRegisters([i32; 12]);

impl SavedRegisters {
    pub fn at(binary: &dyn Binary, address: u64) -> Option<Self> {
        let tables = binary.tables();
        tables.function(address)?.with_row(address, |row| {
            let mut slots = [0; 12];
            for (slot, number) in slots.iter_mut().zip(tables.arch.callee_saved()) {
                *slot = match row.register(Register(number)) {
                    None | Some(RegisterRule::SameValue) => 0,
                    Some(RegisterRule::Offset(offset)) => offset.try_into().ok()?,
                    Some(_) => return None,
                };
            }
            Some(Self(slots))
        })?
    }

    /// Each register's DWARF number, with its slot unless it still holds the caller's value.
    pub fn slots(self, arch: Arch) -> impl Iterator<Item = (usize, Option<i64>)> {
        arch.callee_saved()
            .zip(self.0)
            .map(|(number, slot)| (number.into(), (slot != 0).then_some(slot.into())))
    }
}
