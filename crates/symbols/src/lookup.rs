//! What naming needs from a module, be it an ELF file or the kernel.

use std::ops::Range;

use farprof_wire::{AddressLines, Identity, SourceSpan, Symbol, SymbolStatus};

/// How much of a module's data to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Depth {
    /// Only where functions start and end.
    Bounds,
    Symbols,
    Lines,
}

pub trait Lookup {
    /// Called with each sorted batch of addresses, before they are looked up.
    fn prepare(&mut self, _addresses: &[u64]) {}

    /// The bounds of the function that holds `address`. Cheaper than [`Self::symbol`].
    fn function(&self, address: u64) -> Option<Range<u64>>;

    fn symbol(&self, address: u64) -> Option<Symbol>;

    /// The frames of those of `addresses` that have any. Both are sorted.
    fn lines(&mut self, addresses: &[u64]) -> Vec<AddressLines>;

    fn code(&self, _function: Range<u64>) -> Option<&[u8]> {
        None
    }

    /// The instruction set of [`Self::code`].
    fn architecture(&self) -> Option<&'static str> {
        None
    }

    /// The addresses in `function` at which its frames may change, in any order. Empty if unknown.
    fn line_starts(&mut self, _function: Range<u64>) -> Vec<u64> {
        Vec::new()
    }

    /// The functions that `code` at `start` calls, the GOT slots that it calls through, and its variables.
    fn callees(&self, _start: u64, _code: &[u8]) -> Vec<Symbol> {
        Vec::new()
    }

    /// Adds what is known of the version of a source file that was compiled.
    fn describe_source(&self, span: &mut SourceSpan);

    /// Takes the pages of its files out of this process's resident memory.
    fn release_pages(&self);

    fn identities(&self) -> Vec<Identity>;

    fn status(&self) -> SymbolStatus;
}
