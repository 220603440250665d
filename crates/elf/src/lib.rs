//! ELF files: build-ids, sections, and file offsets as addresses.
//!
//! A file may hold anything. This crate knows nothing of processes.

mod address;
mod dynamic;
mod file;
mod go;
mod section;
mod stream;
mod truncation;
mod usdt;

pub use address::*;
pub use dynamic::{little_endian, unrelocate};
pub use file::*;
pub use go::*;
pub use section::*;
pub use stream::*;
pub use truncation::*;
pub use usdt::*;
