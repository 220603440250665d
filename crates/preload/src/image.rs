//! An ELF file as the loader has laid it out in this process.

use core::ffi::CStr;
use core::ops::Range;
use core::slice;

use farprof_shm::kernel;
use farprof_shm::loaded::Loaded;
use farprof_unwind::{Arch, Binary, IndexEntry, Placed, Tables};
use linux_raw_sys::elf::{DT_SYMTAB, Elf_Ehdr, Elf_Phdr, Elf_Sym, PF_R, PF_W, PF_X, PT_LOAD};
use linux_raw_sys::general::{__NR_mprotect, PROT_EXEC, PROT_READ, PROT_WRITE};

use crate::os;

/// How a file of our word size starts.
pub const NATIVE_ELF: &[u8] = if os::WORD == 8 { b"\x7fELF\x02" } else { b"\x7fELF\x01" };
const PT_PHDR: u32 = 6;
const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
#[cfg(target_arch = "arm")]
const PT_ARM_EXIDX: u32 = 0x7000_0001;
const STT_GNU_IFUNC: u8 = 10;

/// The address of a symbol that the program may lack, or zero. Stable Rust has no weak imports.
macro_rules! weak_symbol {
    ($name:literal) => {{
        let address: usize;
        // SAFETY: it reads the symbol's entry in the global offset table.
        #[allow(unused_unsafe)]
        unsafe {
            crate::arch::load_weak_symbol!($name, address);
        }
        address
    }};
}
pub(crate) use weak_symbol;

/// Calls the resolver of an indirect function. It is told of no feature of the CPU, and on RISC-V of no way to ask.
///
/// # Safety
/// `resolver` is the address of one.
#[inline(always)]
pub unsafe fn resolve(resolver: usize) -> usize {
    // SAFETY: as the caller says.
    unsafe { core::mem::transmute::<usize, extern "C" fn(usize, usize) -> usize>(resolver)(0, 0) }
}

/// It is valid only while the file stays loaded.
#[derive(Clone, Copy)]
pub struct Image {
    /// What to add to the file's addresses.
    pub bias: u64,
    pub segments: &'static [Elf_Phdr],
    pub entry: u64,
    pub indexed: Option<Indexed>,
}

/// An `.eh_frame` that has no search table of its own.
#[derive(Clone, Copy)]
pub struct Indexed {
    pub address: u64,
    pub size: usize,
    pub entries: &'static [IndexEntry],
}

impl Image {
    /// The file whose first byte is mapped at `start`.
    ///
    /// # Safety
    /// `start` is zero, or a page that can be read.
    pub unsafe fn at(start: u64) -> Option<Self> {
        // SAFETY: the page can be read, and the headers are checked to lie in it.
        unsafe {
            let header = (start as *const Elf_Ehdr).as_ref()?;
            let (offset, count) = (header.e_phoff, usize::from(header.e_phnum));
            let end = offset.checked_add(count * size_of::<Elf_Phdr>())?;
            if !header.e_ident.starts_with(NATIVE_ELF) || end > os::PAGE as usize || offset % os::WORD != 0 {
                return None;
            }
            let segments = slice::from_raw_parts((start as usize + offset) as *const Elf_Phdr, count);
            let first = segments.iter().find(|segment| segment.p_type == PT_LOAD)?;
            let bias = start.wrapping_sub(first.p_vaddr.wrapping_sub(first.p_offset) as u64);
            Some(Self { bias, segments, entry: header.e_entry as u64, indexed: None })
        }
    }

    /// The program, from its segment headers as the kernel gives them.
    ///
    /// # Safety
    /// There are `count` of them at `headers`.
    pub unsafe fn of_program(headers: u64, count: usize) -> Option<Self> {
        // SAFETY: as the caller says.
        let segments = unsafe { slice::from_raw_parts(headers as *const Elf_Phdr, count) };
        let unplaced = Self { bias: 0, segments, entry: 0, indexed: None };
        Some(Self { bias: headers.wrapping_sub(unplaced.segment(PT_PHDR)?), ..unplaced })
    }

    fn segment(&self, kind: u32) -> Option<u64> {
        self.segments.iter().find(|segment| segment.p_type == kind).map(|segment| segment.p_vaddr as u64)
    }

    /// The segment that holds this address of the process.
    pub fn segment_at(&self, address: u64) -> Option<&Elf_Phdr> {
        let address = address.wrapping_sub(self.bias) as usize;
        let mut loaded = self.segments.iter().filter(|segment| segment.p_type == PT_LOAD);
        loaded.find(|segment| address.wrapping_sub(segment.p_vaddr) < segment.p_filesz)
    }

    pub fn loaded(&self) -> Loaded<'static> {
        // SAFETY: an image is used only while its file is loaded.
        unsafe { Loaded::new(self.bias, self.segments) }
    }

    /// All the pages that it takes.
    pub fn extent(&self) -> Range<usize> {
        let loaded = self.segments.iter().filter(|segment| segment.p_type == PT_LOAD);
        let end = loaded.map(|segment| segment.p_vaddr + segment.p_memsz).max().unwrap_or(0);
        self.bias as usize..(self.bias as usize + end).next_multiple_of(os::PAGE as usize)
    }

    /// The default version of an exported symbol.
    fn symbol(&self, name: &CStr) -> Option<*const Elf_Sym> {
        self.loaded().symbol(name, |_, is_default| is_default)
    }

    pub fn function(&self, name: &CStr) -> Option<usize> {
        let symbol = self.symbol(name)?;
        // SAFETY: the symbol is in the file's table. A resolver may be called at any time.
        unsafe {
            let address = (self.bias as usize).wrapping_add((*symbol).st_value);
            Some(match (*symbol).st_info & 15 {
                STT_GNU_IFUNC => resolve(address),
                _ => address,
            })
        }
    }

    /// Where an exported variable is.
    pub fn object(&self, name: &CStr) -> Option<Range<usize>> {
        // SAFETY: the symbol is in the file's table.
        let symbol = unsafe { &*self.symbol(name)? };
        let start = (self.bias as usize).wrapping_add(symbol.st_value);
        Some(start..start + symbol.st_size)
    }

    /// Makes later lookups of each name find that address, or pass this file by. Returns whether it could.
    pub fn change_symbols<'a>(&self, changes: impl Iterator<Item = (&'a CStr, Option<usize>)>) -> bool {
        let table = self.loaded().table::<Elf_Sym>(DT_SYMTAB);
        let Some(segment) = table.and_then(|table| self.segment_at(table as u64)) else { return false };
        let start = (self.bias as usize).wrapping_add(segment.p_vaddr);
        let pages = start / os::PAGE as usize * os::PAGE as usize..start + segment.p_memsz;
        let bit = |flag, protection| if segment.p_flags & flag != 0 { protection } else { 0 };
        let protection = PROT_READ | bit(PF_W, PROT_WRITE) | bit(PF_X, PROT_EXEC);
        // SAFETY: the segment keeps all the rights that it had. Other threads read a value whole.
        unsafe {
            let protect =
                |how: u32| kernel::call(__NR_mprotect, [pages.start, pages.len(), how as usize]).is_ok();
            if !protect(protection | PROT_WRITE) {
                return false;
            }
            for (name, address) in changes {
                if let Some(symbol) =
                    self.symbol(name).filter(|symbol| (**symbol).st_info & 15 != STT_GNU_IFUNC)
                {
                    // The loaders skip a symbol whose value is zero.
                    let value = address.map_or(0, |address| address.wrapping_sub(self.bias as usize));
                    (&raw mut (*symbol.cast_mut()).st_value).write_volatile(value);
                }
            }
            protect(protection);
        }
        true
    }

    fn placed(&self, address: Option<u64>) -> Placed<'_> {
        address
            .and_then(|address| Some(Placed { address, bytes: self.bytes_from(address)? }))
            .unwrap_or_default()
    }
}

impl Binary for Image {
    fn tables(&self) -> Tables<'_> {
        let eh_frame_hdr = self.placed(self.segment(PT_GNU_EH_FRAME));
        let eh_frame = self.placed(eh_frame_hdr.search_table().map(|(address, _)| address));
        let (eh_frame, index) =
            self.indexed.map_or((eh_frame, &[][..]), |Indexed { address, size, entries }| {
                let bytes = self.bytes_from(address).and_then(|bytes| bytes.get(..size)).unwrap_or_default();
                (Placed { address, bytes }, entries)
            });
        Tables { arch: Arch::NATIVE, eh_frame_hdr, eh_frame, debug_frame: &[], index }
    }

    #[cfg(target_arch = "arm")]
    fn exidx(&self) -> Placed<'_> {
        let Some(table) = self.segments.iter().find(|segment| segment.p_type == PT_ARM_EXIDX) else {
            return Placed::default();
        };
        let Placed { address, bytes } = self.placed(Some(table.p_vaddr as u64));
        Placed { address, bytes: bytes.get(..table.p_memsz).unwrap_or_default() }
    }

    fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        let start = address.wrapping_add(self.bias);
        let segment = self.segment_at(start).filter(|segment| segment.p_flags & PF_R != 0)?;
        let length = segment.p_filesz - (address as usize - segment.p_vaddr);
        // SAFETY: the loader has mapped the whole segment, readable.
        Some(unsafe { slice::from_raw_parts(start as *const u8, length) })
    }

    fn entry(&self) -> u64 {
        self.entry
    }
}
