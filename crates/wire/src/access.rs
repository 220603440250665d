//! The names that a result of `memory-access` gives its data, and how the names of data are stored.

use crate::{Frame, ModuleId, StackId};

pub const ACCESS_TIME: &str = "access-time";
/// The sampled accesses that have a [`SHARING`].
pub const SHARED_COUNT: &str = "shared-count";
/// The accesses that the processor sampled, and the sum of their latencies in cycles.
pub const ACCESS_COUNT: &str = "access-count";
pub const ACCESS_LATENCY: &str = "access-latency";

pub const DATA_OBJECT: &str = "data-object";
pub const DATA_FIELD: &str = "data-field";
pub const CACHE_LINE: &str = "cache-line";
/// The first and the last byte of the line that were touched, such as `8-15`.
pub const LINE_BYTES: &str = "line-bytes";
/// [`READ`] or [`WRITE`].
pub const ACCESS: &str = "access";
/// `false` or `true`, where another thread was using the line too.
pub const SHARING: &str = "sharing";
/// A result that has the first has them all, even if no sample does.
pub const KEYS: [&str; 6] = [DATA_OBJECT, DATA_FIELD, CACHE_LINE, LINE_BYTES, ACCESS, SHARING];
/// Only the processor knows these.
pub const MEMORY_LEVEL: &str = "memory-level";
pub const SNOOP: &str = "snoop";
pub const TLB: &str = "tlb";

pub const READ: &str = "read";
pub const WRITE: &str = "write";
pub const UNKNOWN: &str = "[unknown]";
pub const LINE_SIZE: u64 = 64;

/// The texts of the deferred labels of blocks, whose stacks allocated them.
pub const HEAP: &str = "heap";
pub const MMAP: &str = "mmap";

/// A label that readers name from a stack of its segment, since names come later than samples. Any stack
/// but a block's is one [`Datum`], and `text` is then the label if that gets no name.
pub fn deferred_label(stack: StackId, text: &str) -> String {
    format!("?{} {text}", stack.0)
}

pub fn parse_deferred(label: &str) -> Option<(StackId, &str)> {
    let (stack, text) = label.strip_prefix('?')?.split_once(' ')?;
    Some((StackId(stack.parse().ok()?), text))
}

/// Data of a module, as a frame that no sample has. It is named as code is, so `finalize` can do it later.
///
/// Its [`crate::AddressLines`] have two functions: a variable's symbol or a type's name, then what follows that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Datum {
    /// The variable at an address, and its field there: `stats` and `.hits`.
    Variable(u64),
    /// The variable at an address, and how far into it the cache line of that address starts.
    Line(u64),
    /// The structure that a register, by its DWARF number, points to at an instruction, and its field at an offset.
    Pointee { instruction: u64, register: u8, offset: u16 },
}

/// No code has an address whose top bits are 01. The next two tell the kinds apart.
const KIND_SHIFT: u32 = 60;
const REGISTER_SHIFT: u32 = 55;
const OFFSET_SHIFT: u32 = 39;

impl Datum {
    /// `None` if its address does not fit.
    pub fn frame(self, module: ModuleId) -> Option<Frame> {
        let address = match self {
            Self::Variable(address) => 4 << KIND_SHIFT | address,
            Self::Line(address) => 5 << KIND_SHIFT | address,
            Self::Pointee { instruction, register, offset } => {
                6 << KIND_SHIFT
                    | u64::from(register) << REGISTER_SHIFT
                    | u64::from(offset) << OFFSET_SHIFT
                    | instruction
            }
        };
        (Self::at(address) == Some(self)).then_some(Frame { module, address })
    }

    /// What the address of a frame stands for, unless that is code.
    pub fn at(address: u64) -> Option<Self> {
        let below = |shift: u32| address & ((1 << shift) - 1);
        Some(match address >> KIND_SHIFT {
            4 => Self::Variable(below(KIND_SHIFT)),
            5 => Self::Line(below(KIND_SHIFT)),
            6 => Self::Pointee {
                instruction: below(OFFSET_SHIFT),
                register: (below(KIND_SHIFT) >> REGISTER_SHIFT) as u8,
                offset: (address >> OFFSET_SHIFT) as u16,
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_never_taken_for_code_or_for_other_data() {
        let pointee = |instruction| Datum::Pointee { instruction, register: 15, offset: u16::MAX };
        for datum in [Datum::Variable(0x4040), Datum::Line(0x4040), pointee(0x7f_ffff_ffff)] {
            assert_eq!(Datum::at(datum.frame(ModuleId(1)).unwrap().address), Some(datum));
        }
        assert_eq!(pointee(1 << 40).frame(ModuleId(1)), None);
        assert_eq!([0x1000, 0xffff_ffff_8100_0000].map(Datum::at), [None; 2]);
        assert_eq!(parse_deferred(&deferred_label(StackId(9), "a b")), Some((StackId(9), "a b")));
    }
}
