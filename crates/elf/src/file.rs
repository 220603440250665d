//! An ELF file in memory.

use std::fs::File;
use std::ops::Range;

use object::read::elf::{ElfFile, FileHeader, ProgramHeader};
use object::{Endianness, FileKind, Object, ObjectSection, ObjectSegment, elf};

use crate::{ElfAddr, FileOffset, Section, Segment};

#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("not a valid ELF file: {0}")]
    Malformed(#[from] object::Error),
    #[error("a section is damaged")]
    BadSection,
    #[error("a section of {0} bytes is too large to decompress")]
    TooLarge(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    Aarch64,
    /// 32-bit x86.
    X86,
    /// 32-bit Arm.
    Arm,
    Riscv64,
    Other,
}

impl Machine {
    /// Whether it is one of those whose runtimes' structures are known.
    pub fn is_64_bit(self) -> bool {
        matches!(self, Self::X86_64 | Self::Aarch64)
    }

    /// Where the code is that a function's symbol or pointer means. On Arm, the lowest bit marks Thumb code.
    pub fn code_address(self, pointer: u64) -> u64 {
        if self == Self::Arm { pointer & !1 } else { pointer }
    }
}

enum Bytes {
    Mapped(memmap2::Mmap),
    Held(Box<dyn AsRef<[u8]> + Send + Sync>),
}

impl Bytes {
    fn get(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Held(bytes) => (**bytes).as_ref(),
        }
    }
}

/// Only the program headers must be sound: they are all that a running program needs.
pub struct Elf {
    bytes: Bytes,
    pub machine: Machine,
    /// The instruction set of its code, as `uname -m` would name it.
    pub architecture: &'static str,
    /// Without the bit that marks Thumb code.
    pub entry: ElfAddr,
    /// Empty when there is none.
    pub build_id: Vec<u8>,
    pub segments: Vec<Segment>,
    /// From `PT_GNU_EH_FRAME`.
    pub eh_frame_hdr: Option<ElfAddr>,
    /// The address and size from `PT_ARM_EXIDX`.
    pub exidx: Option<(ElfAddr, u64)>,
}

impl Elf {
    pub fn open(file: &File) -> Result<Self, ElfError> {
        // SAFETY: the mapping is only read, as untrusted bytes. If the file is truncated
        // meanwhile, a read gives zeros after `survive_truncated_files`, and otherwise ends the process.
        Self::new(Bytes::Mapped(unsafe { memmap2::Mmap::map(file)? }))
    }

    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, ElfError> {
        Self::new(Bytes::Held(Box::new(bytes)))
    }

    fn new(bytes: Bytes) -> Result<Self, ElfError> {
        match FileKind::parse(bytes.get())? {
            FileKind::Elf32 => Self::parse::<elf::FileHeader32<Endianness>>(bytes),
            _ => Self::parse::<elf::FileHeader64<Endianness>>(bytes),
        }
    }

    fn parse<Header: FileHeader<Endian = Endianness>>(bytes: Bytes) -> Result<Self, ElfError> {
        let data = bytes.get();
        let header = Header::parse(data)?;
        let endian = header.endian()?;
        let (mut segments, mut eh_frame_hdr, mut exidx, mut build_id) = (Vec::new(), None, None, None);
        for program in header.program_headers(endian, data)? {
            let address = ElfAddr(program.p_vaddr(endian).into());
            match program.p_type(endian) {
                elf::PT_LOAD => segments.push(Segment {
                    offset: FileOffset(program.p_offset(endian).into()),
                    file_size: program.p_filesz(endian).into(),
                    address,
                    executable: program.p_flags(endian).contains(elf::PF_X),
                }),
                elf::PT_GNU_EH_FRAME => eh_frame_hdr = Some(address),
                elf::PT_ARM_EXIDX if header.e_machine(endian) == elf::EM_ARM => {
                    exidx = Some((address, program.p_filesz(endian).into()))
                }
                _ => {}
            }
            if let Ok(Some(mut notes)) = program.notes(endian, data) {
                while let Ok(Some(note)) = notes.next() {
                    if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID {
                        build_id = Some(note.desc());
                    }
                }
            }
        }
        // Kernel modules and some debug files have the note only as a section.
        let build_id = build_id.or_else(|| ElfFile::<Header>::parse(data).ok()?.build_id().ok()?);
        let build_id = build_id.filter(|id| id.len() <= 64).unwrap_or_default().to_vec();
        let machine = match header.e_machine(endian) {
            elf::EM_X86_64 if header.is_type_64() => Machine::X86_64,
            elf::EM_AARCH64 if header.is_type_64() => Machine::Aarch64,
            elf::EM_386 => Machine::X86,
            elf::EM_ARM if header.is_little_endian() => Machine::Arm,
            elf::EM_RISCV if header.is_type_64() => Machine::Riscv64,
            _ => Machine::Other,
        };
        let architecture = match header.e_machine(endian) {
            elf::EM_X86_64 => "x86_64",
            elf::EM_386 => "i686",
            elf::EM_AARCH64 => "aarch64",
            elf::EM_ARM if machine == Machine::Arm => "arm",
            elf::EM_RISCV if machine == Machine::Riscv64 => "riscv64",
            _ => "unknown",
        };
        let entry = ElfAddr(machine.code_address(header.e_entry(endian).into()));
        Ok(Self { bytes, machine, architecture, entry, build_id, segments, eh_frame_hdr, exidx })
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.get()
    }

    /// Takes the pages read so far out of this process's resident memory.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        if let Bytes::Mapped(map) = &self.bytes {
            // SAFETY: the mapping is shared and never written, so its pages come back unchanged.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }

    /// The file with its section headers and symbol tables.
    pub fn object(&self) -> Result<object::File<'_>, ElfError> {
        Ok(object::File::parse(self.bytes())?)
    }

    /// The addresses that it takes once it is loaded, with its zeroed data.
    pub fn extent(&self) -> Range<u64> {
        let loaded = self.object().into_iter().flat_map(|file| {
            Vec::from_iter(file.segments().map(|own| own.address()..own.address().saturating_add(own.size())))
        });
        loaded.reduce(|all, own| all.start.min(own.start)..all.end.max(own.end)).unwrap_or_default()
    }

    /// `None` if it is missing or has no bytes, as `.text` in a debug file.
    pub fn section(&self, name: &str) -> Option<Section> {
        let object = self.object().ok()?;
        let older_name = || object.section_by_name(&format!(".z{}", name.strip_prefix('.')?));
        let section = object.section_by_name(name).or_else(older_name)?;
        Section::new(section.address(), section.compressed_file_range().ok()?, self.bytes().len())
    }

    /// Where the bytes from `address` to the end of its segment lie in the file.
    pub fn range_from(&self, address: ElfAddr) -> Option<Range<usize>> {
        self.segments.iter().find_map(|segment| {
            let start = segment.offset_of(address)?.0;
            let end = segment.offset.0.saturating_add(segment.file_size).min(self.bytes().len() as u64);
            (start < end).then_some(start as usize..end as usize)
        })
    }

    /// The bytes from `address` to the end of its segment.
    pub fn bytes_from(&self, address: ElfAddr) -> Option<&[u8]> {
        self.range_from(address).map(|range| &self.bytes()[range])
    }
}
