//! Plans how to count a binary's calls: a jump at each function's entry leads to a trampoline,
//! which adds to a counter, runs the instructions that the jump replaced, and jumps back.
//!
//! It knows nothing of processes. Addresses are the file's own, unless a name says otherwise.
//!
//! Invariant: a trampoline leaves every register, the flags and the red zone as it found them, and
//! no return address points into it while the function runs.

mod arch;
mod instruction;
mod plan;
mod survey;
mod trampoline;

pub use arch::decode;
pub use instruction::{Flow, Instruction, Operand, jumps_to_start};
pub use plan::{Edit, Plan, Wanted};
pub use survey::{Symbols, starts_without_frame};
pub use trampoline::{Hook, Layout, Placement, Sharding};
