//! What it takes to leave the frame at one address, in a form small enough to cache.

use gimli::{CfaRule, Register, RegisterRule};

use crate::tables::Row;
use crate::{Arch, Binary, link, start_up};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rule {
    /// Nearly every frame. Slots are offsets from the CFA, which is the caller's stack pointer.
    /// A slot of zero means that the register still holds the caller's value.
    Simple { from_frame_pointer: bool, cfa_offset: i32, return_slot: i32, frame_pointer_slot: i32 },
    /// The thread's first frame.
    Root,
    /// The trampoline that a signal handler returns to.
    SignalReturn,
    /// The row needs other registers or expressions, so it is evaluated each time.
    General,
    /// The table may be wrong, so the instructions go first. [`Rule::at`] never gives this.
    Doubtful,
    /// No table covers the address.
    Missing,
}

impl Rule {
    /// `address` is as [`crate::Cursor::address`] gives it.
    pub fn at(binary: &dyn Binary, address: u64) -> Self {
        match Self::listed(binary, address) {
            rule if rule != Self::SignalReturn && binary.tables().arch.has_followed_rules() => {
                link::rule(binary, address, rule)
            }
            rule => rule,
        }
    }

    fn listed(binary: &dyn Binary, address: u64) -> Self {
        let tables = binary.tables();
        let function = tables.function(address);
        // Checked only here, since reading code costs a page fault.
        if tables.arch.has_followed_rules()
            || function.as_ref().is_none_or(|function| function.is_signal_trampoline())
        {
            let is_trampoline = |at| {
                binary.bytes_from(at).is_some_and(|code| {
                    tables.arch.abi().signal_returns.iter().any(|known| code.starts_with(known.0))
                })
            };
            if is_trampoline(address) || is_trampoline(address.wrapping_add(1)) {
                return Self::SignalReturn;
            }
        }
        match function {
            Some(function) if function.is_signal_trampoline() => Self::General,
            Some(function) => function
                .with_row(address, |row| Self::of_row(tables.arch, row, function.return_address_column()))
                .flatten()
                .unwrap_or(Self::General),
            None if !tables.arch.has_followed_rules() && start_up::is_root(binary, address) => Self::Root,
            None => Self::Missing,
        }
    }

    /// The rule of a plain row, with the addresses that the row covers.
    #[cfg(feature = "elf")]
    pub(crate) fn with_extent(binary: &dyn Binary, address: u64) -> Option<(Self, core::ops::Range<u64>)> {
        let tables = Some(binary.tables()).filter(|tables| !tables.arch.has_followed_rules())?;
        let function = tables.function(address).filter(|function| !function.is_signal_trampoline())?;
        function.with_row(address, |row| {
            let rule = Self::of_row(tables.arch, row, function.return_address_column())?;
            Some((rule, row.start_address()..row.end_address()))
        })?
    }

    fn of_row(arch: Arch, row: &Row, return_column: Register) -> Option<Self> {
        if row.register(return_column) == Some(RegisterRule::Undefined) {
            return Some(Self::Root);
        }
        let slot = |register| match row.register(Register(register)) {
            None | Some(RegisterRule::SameValue) => Some(0),
            Some(RegisterRule::Offset(offset)) => i32::try_from(offset).ok().filter(|offset| *offset != 0),
            Some(_) => None,
        };
        let CfaRule::RegisterAndOffset { register: Register(base), offset } = *row.cfa() else { return None };
        let plain = [arch.stack_pointer(), arch.frame_pointer()].contains(&base)
            && return_column.0 == arch.return_address()
            && matches!(
                row.register(Register(arch.stack_pointer())),
                None | Some(RegisterRule::ValOffset(0))
            );
        plain.then_some(Self::Simple {
            from_frame_pointer: base == arch.frame_pointer(),
            cfa_offset: offset.try_into().ok()?,
            return_slot: slot(arch.return_address()).filter(|slot| *slot != 0 || arch.has_link_register())?,
            frame_pointer_slot: slot(arch.frame_pointer())?,
        })
    }
}
