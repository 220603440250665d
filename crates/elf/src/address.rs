//! One type for each address space, and the conversions between them.

/// An address in a running process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessAddr(pub u64);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

/// An address as the file's own symbols and debug data give it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddr(pub u64);

/// A `PT_LOAD` segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Segment {
    pub offset: FileOffset,
    pub file_size: u64,
    pub address: ElfAddr,
    pub executable: bool,
}

impl Segment {
    pub fn address_of(&self, offset: FileOffset) -> Option<ElfAddr> {
        let delta = offset.0.checked_sub(self.offset.0).filter(|&delta| delta < self.file_size)?;
        self.address.0.checked_add(delta).map(ElfAddr)
    }

    pub fn offset_of(&self, address: ElfAddr) -> Option<FileOffset> {
        let delta = address.0.checked_sub(self.address.0).filter(|&delta| delta < self.file_size)?;
        self.offset.0.checked_add(delta).map(FileOffset)
    }
}
