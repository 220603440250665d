//! Works out which data a sample touched, and which cache lines threads share. Recording and import both use it.
//!
//! | Module | Its job |
//! |---|---|
//! | `x86`, `trace` | From a timer sample's registers and the code around it, to an [`Access`] |
//! | `precise` | The same from what the processor says of an access |
//! | `spe` | Arm's packets, as such samples |
//! | `lines` | Which lines are hot, and which are shared |
//! | `labels` | From an access to the labels of its row |
//!
//! It reads no process: the caller supplies code and memory.

mod labels;
mod lines;
mod precise;
mod ranges;
mod spe;
mod trace;
mod x86;

pub use labels::{Block, Labeler, Touch};
pub use precise::source_labels;
pub use ranges::Ranges;
pub use spe::{SpeRecord, spe_records};
pub use trace::{Accesses, Certainty, Listing, ReadMemory, Value};

/// A load or a store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Access {
    /// Its address in the process.
    pub instruction: u64,
    pub area: Area,
    pub address: Option<Value>,
    pub bytes: u8,
    /// `None` if the processor does not say.
    pub writes: Option<bool>,
    /// If the address is one register and an offset: that register's DWARF number, and that offset.
    pub pointer: Option<(u8, u16)>,
}

/// What the instruction alone says of where its data is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Area {
    Any,
    Stack,
    ThreadLocal,
}

impl Access {
    pub fn exact_address(&self) -> Option<u64> {
        self.address.filter(|address| address.is_exact()).map(|address| address.number)
    }
}
