//! The files that the loader has laid out in this process, and what they import and export.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::slice;

use farprof_shm::loaded::Loaded;
use farprof_unwind::{Arch, Binary, Placed, Tables};
use linux_raw_sys::elf::{DT_RELA, DT_RELASZ, DT_STRTAB, DT_SYMTAB};
use linux_raw_sys::elf::{Elf_Phdr, Elf_Rela, Elf_Sym, PF_R, PF_W, PT_LOAD};

use crate::arch::IMPORT_RELOCATIONS;

const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
const PT_GNU_RELRO: u32 = 0x6474_e552;
const DT_PLTRELSZ: usize = 2;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const STT_FUNC: u8 = 2;

/// The start of `dl_phdr_info`. It is valid only while the file stays loaded.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Image {
    /// What to add to the file's addresses.
    pub bias: u64,
    path: *const c_char,
    segments: *const Elf_Phdr,
    segment_count: u16,
    /// How many files the process has loaded and unloaded so far.
    pub loads: u64,
    pub unloads: u64,
}

unsafe extern "C" {
    fn dl_iterate_phdr(visit: extern "C" fn(&Image, usize, *mut c_void) -> c_int, data: *mut c_void)
    -> c_int;
}

impl Image {
    /// Visits the files in the order of their loading, until `is_last`. None is unloaded meanwhile.
    pub fn each(mut is_last: &mut dyn FnMut(&Self) -> bool) {
        extern "C" fn one(image: &Image, _: usize, is_last: *mut c_void) -> c_int {
            // SAFETY: the loader passes our own pointer back.
            unsafe { (*is_last.cast::<&mut dyn FnMut(&Image) -> bool>())(image).into() }
        }
        // SAFETY: `is_last` outlives the call.
        unsafe { dl_iterate_phdr(one, (&raw mut is_last).cast()) };
    }

    pub fn holding(address: u64) -> Option<Self> {
        let mut found = None;
        Self::each(&mut |image| {
            found = image.has(address).then_some(*image);
            found.is_some()
        });
        found
    }

    fn all_segments(&self) -> &[Elf_Phdr] {
        // SAFETY: the loader has mapped them.
        unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) }
    }

    fn loaded(&self) -> Loaded<'_> {
        // SAFETY: an image is used only while its file is loaded.
        unsafe { Loaded::new(self.bias, self.all_segments()) }
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &Elf_Phdr> {
        self.all_segments().iter().filter(move |segment| segment.p_type == kind)
    }

    fn segment_at(&self, kind: u32, address: u64) -> Option<&Elf_Phdr> {
        let address = address.wrapping_sub(self.bias) as usize;
        self.segments(kind).find(|segment| address.wrapping_sub(segment.p_vaddr) < segment.p_memsz)
    }

    pub fn has(&self, address: u64) -> bool {
        self.segment_at(PT_LOAD, address).is_some()
    }

    pub fn is_writable(&self, address: u64) -> bool {
        self.segment_at(PT_LOAD, address).is_some_and(|segment| segment.p_flags & PF_W != 0)
            && self.segment_at(PT_GNU_RELRO, address).is_none()
    }

    /// Gives a function that looks up a dynamic symbol and its name by an index that the file has.
    fn symbols(&self) -> Option<impl Fn(usize) -> (&'static Elf_Sym, &'static CStr) + use<>> {
        let (symbols, names) =
            (self.loaded().table::<Elf_Sym>(DT_SYMTAB)?, self.loaded().table::<c_char>(DT_STRTAB)?);
        // SAFETY: the loader trusts the same tables.
        Some(move |index| unsafe {
            let symbol = &*symbols.add(index);
            (symbol, CStr::from_ptr(names.add(symbol.st_name as usize)))
        })
    }

    /// The address of a plain function that it exports. Those that we look for have one, whatever their version.
    pub fn function(&self, name: &CStr) -> Option<u64> {
        let symbol = self.loaded().symbol(name, |symbol, _| symbol.st_info & 15 == STT_FUNC)?;
        // SAFETY: the symbol is in the file's table.
        Some(self.bias.wrapping_add(unsafe { (*symbol).st_value } as u64))
    }

    /// Visits each name that it takes from another file, with the address of the slot that it calls through.
    pub fn each_import(&self, mut visit: impl FnMut(&CStr, u64)) {
        let Some(symbol_at) = self.symbols() else { return };
        // The many relocations that have no symbol come first.
        let tables = [
            (DT_RELA, DT_RELASZ, self.loaded().value(DT_RELACOUNT).unwrap_or(0)),
            (DT_JMPREL, DT_PLTRELSZ, 0),
        ];
        for (table, size, skipped) in tables {
            let Some((table, size)) = self.loaded().table::<Elf_Rela>(table).zip(self.loaded().value(size))
            else {
                continue;
            };
            // SAFETY: the loader has read the same table.
            let relocations = unsafe { slice::from_raw_parts(table, size / size_of::<Elf_Rela>()) };
            for relocation in relocations.iter().skip(skipped) {
                if IMPORT_RELOCATIONS.contains(&(relocation.r_info as u32)) && relocation.r_addend == 0 {
                    let (symbol, name) = symbol_at((relocation.r_info >> 32) as usize);
                    if symbol.st_shndx == 0 {
                        visit(name, self.bias.wrapping_add(relocation.r_offset as u64));
                    }
                }
            }
        }
    }
}

impl Binary for Image {
    fn tables(&self) -> Tables<'_> {
        let placed = |address: Option<u64>| {
            address
                .and_then(|address| Some(Placed { address, bytes: self.bytes_from(address)? }))
                .unwrap_or_default()
        };
        let eh_frame_hdr =
            placed(self.segments(PT_GNU_EH_FRAME).next().map(|segment| segment.p_vaddr as u64));
        let eh_frame = placed(eh_frame_hdr.search_table().map(|(address, _)| address));
        Tables { arch: Arch::NATIVE, eh_frame_hdr, eh_frame, debug_frame: &[], index: &[] }
    }

    fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        let start = address.wrapping_add(self.bias);
        let segment = self.segment_at(PT_LOAD, start).filter(|segment| segment.p_flags & PF_R != 0)?;
        // SAFETY: the loader has mapped the whole segment, readable.
        Some(unsafe {
            slice::from_raw_parts(start as *const u8, segment.p_vaddr + segment.p_memsz - address as usize)
        })
    }

    /// It is known only for the program, which is the one that matters.
    fn entry(&self) -> u64 {
        unsafe extern "C" {
            safe fn getauxval(kind: usize) -> u64;
        }
        const AT_ENTRY: usize = 9;
        Some(getauxval(AT_ENTRY)).filter(|entry| self.has(*entry)).map_or(0, |entry| entry - self.bias)
    }
}
