//! All that the collector knows of the architecture that it is built for. Registers are in
//! `farprof_unwind::Arch` and `farprof_sys::arch`.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(not(full_port), path = "basic.rs")]
mod native;

pub use native::*;

/// Whether this, in a sample of a thread in a system call, stands where the call's first argument was.
pub fn hides_first_argument(register: u64) -> bool {
    cfg!(target_arch = "riscv64") && register as i64 == -i64::from(libc::ENOSYS)
}

/// Says that `feature` needs a full port: see `build.rs`.
pub fn lacks(feature: &str) -> String {
    format!("the agent for {} has no code for {feature}", farprof_sys::arch::NAME)
}

/// The doorbell's code starts with an entry for each hook, in their order, and then the gadget.
pub const DOORBELL_ENTRY_BYTES: u64 = 32;
pub const DOORBELL_GADGET: u64 = 4 * DOORBELL_ENTRY_BYTES;

/// A system call that newer architectures lack.
pub struct LegacyCall {
    pub number: libc::c_long,
    pub name: &'static str,
    /// The call that they have in its place.
    pub successor: libc::c_long,
}

/// The number of the call that every architecture has for what this one does.
pub fn common_call(number: libc::c_long) -> libc::c_long {
    LEGACY_CALLS.iter().find(|call| call.number == number).map_or(number, |call| call.successor)
}
