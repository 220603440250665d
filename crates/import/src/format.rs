//! Tells the formats apart, and bounds how large each may be.

use farprof_wire::FormatError;

use crate::{Error, Result, folded, perf};

/// A profile is decoded whole, and then takes several times its size.
pub const MAX_PPROF_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Gzip,
    Perf,
    Result,
    Folded,
    /// It has no mark, so it stands for all else.
    Pprof,
}

impl Format {
    /// How much of a file's start tells its format.
    pub const TELLING_BYTES: u64 = 64;

    pub fn of(start: &[u8]) -> Self {
        let start = start.get(..Self::TELLING_BYTES as usize).unwrap_or(start);
        match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            _ if perf::has_magic(start) => Self::Perf,
            _ if !matches!(farprof_wire::chunks(start), Err(FormatError::NotAResult)) => Self::Result,
            _ if folded::is_text(start) => Self::Folded,
            _ => Self::Pprof,
        }
    }

    pub fn check_size(self, bytes: u64) -> Result<()> {
        if self == Self::Pprof && bytes > MAX_PPROF_BYTES {
            return Err(Error::Unreadable(format!(
                "it is not perf.data or folded text, and is over the limit of {} MiB for pprof\n\
                 Check that it is a profile. `pprof -proto -focus=REGEX` makes a smaller one.",
                MAX_PPROF_BYTES >> 20
            )));
        }
        Ok(())
    }

    /// The allowance for gzip data of this format.
    pub fn expansion(self) -> Expansion {
        match self {
            // Copies of mostly empty stacks, which compress best, stay well under this.
            Self::Perf => Expansion { free_bytes: 256 << 20, times: 900 },
            Self::Folded => Expansion { free_bytes: 64 << 20, times: 900 },
            Self::Pprof | Self::Gzip | Self::Result => Expansion { free_bytes: 16 << 20, times: 300 },
        }
    }
}

/// How far compressed data may grow, once it is past a size that does no harm.
pub struct Expansion {
    pub free_bytes: u64,
    pub times: u64,
}

impl Expansion {
    /// `packed` is what has been read so far, so that the largest bomb is refused as soon as the smallest.
    pub fn check(&self, packed: usize, unpacked: u64) -> Result<()> {
        if unpacked > self.free_bytes.max(packed as u64 * self.times) {
            return Err(Error::Unreadable(format!(
                "it unpacks to over {} times its size, which is the limit\n\
                 If it is a real profile, import it without compression.",
                self.times
            )));
        }
        Ok(())
    }
}
