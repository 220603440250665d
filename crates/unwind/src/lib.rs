//! Turns registers, stack bytes and unwind tables into frames, and says why the stack ended.
//!
//! It opens nothing and reads no clock: the caller supplies the code ([`Code`]) and the stack
//! ([`Memory`]), and caches each address's [`Rule`].
//!
//! Invariant: a frame is reported only on evidence. Where there is none, the stack is cut.
#![cfg_attr(not(feature = "elf"), no_std)]

mod arch;
#[cfg(feature = "elf")]
mod elf_tables;
#[cfg(feature = "elf")]
mod follow;
mod followed;
mod general;
mod guess;
mod link;
mod prologue;
mod registers;
mod rule;
mod saved;
mod start_up;
mod tables;
mod walk;

pub use arch::{Arch, X86Encoding};
#[cfg(feature = "elf")]
pub use elf_tables::ElfTables;
#[cfg(feature = "elf")]
pub use follow::x86_effects;
pub use followed::{Followed, Way};
#[cfg(feature = "elf")]
pub use link::{decode as linked, sweep};
pub use registers::Registers;
pub use rule::Rule;
pub use saved::SavedRegisters;
pub use start_up::is_planted;
pub use tables::{Binary, IndexEntry, Placed, Tables};
pub use walk::{Code, Cursor, End, Memory, StackCopy, Walker};
