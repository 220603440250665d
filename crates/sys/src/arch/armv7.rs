//! 32-bit Arm. Nearly all of it is in [`arm`], since a 64-bit kernel has such threads too.

use super::arm;
pub use super::arm::{NUMBER, NUMBER as NUMBER_AT_STOP, PC, PC as PC_32_BIT, SP};
use crate::stop::{Stop, SystemCall};

pub const NAME: &str = "armv7";
pub const RESULT: usize = 0;
pub const ARGUMENTS: [usize; 6] = [0, 1, 2, 3, 4, 5];
/// The `bp_len` that the kernel requires of a breakpoint on an instruction.
pub const BREAKPOINT_BYTES: u64 = 4;
/// Whether an errand keeps the time that is left of a sleep.
pub const KEEPS_TIME_LEFT: bool = false;

/// The place of the register with this DWARF number.
pub fn place_of(number: u16) -> usize {
    number.into()
}

pub fn narrow_place_of(number: u16) -> Option<usize> {
    Some(place_of(number)).filter(|place| *place <= PC)
}

/// Whether a blocked thread at `pc` is in the call that /proc shows. This kernel shows the last one in any case.
pub fn is_in_shown_call(tid: u32, pc: u64) -> bool {
    arm::after_system_call(tid, pc).is_some()
}

impl Stop {
    pub fn is_in_system_call(&self) -> bool {
        arm::is_in_system_call(self)
    }

    pub(crate) fn restart_call(&self) -> Option<()> {
        self.make_call_anew()
    }

    pub(crate) fn confirm(&self, call: SystemCall) -> Option<SystemCall> {
        arm::confirm(self, call)
    }
}
