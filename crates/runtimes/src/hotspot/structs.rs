//! Reads the tables in which HotSpot describes its own structures for debuggers: `gHotSpotVMStructs` and
//! `gHotSpotVMTypes`.

use std::ffi::CStr;

use farprof_elf::{Elf, ElfAddr};
use farprof_sys::memory::read_process;
use rustc_hash::FxHashMap;

use crate::memory::{number_at, read_c_string, read_vec, read_word, word_at};

pub const FIELDS: &str = "gHotSpotVMStructs";
/// JDK 8 has the most, with about 800 entries of 48 bytes.
const MAX_TABLE_BYTES: usize = 256 << 10;
const MAX_FLAGS: u64 = 1 << 13;

/// `libjvm.so` in one process. The tables' pointers are read from there, and their strings from the file.
pub struct Library<'a> {
    pub pid: u32,
    pub elf: &'a Elf,
    /// What to add to an address in the file to get the process's.
    pub bias: u64,
}

impl<'a> Library<'a> {
    fn exported(&self, name: &str) -> Option<u64> {
        read_word(self.pid, self.elf.export(name)?.start.0.wrapping_add(self.bias))
    }

    fn text(&self, address: u64) -> Option<&'a str> {
        let bytes = self.elf.bytes_from(ElfAddr(address.checked_sub(self.bias)?))?;
        CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
    }

    /// The words of some `columns` in each entry. The first column is null after the last entry.
    fn table<const N: usize>(&self, table: &str, entry: &str, columns: [&str; N]) -> Option<Vec<[u64; N]>> {
        let mut offsets = [0; N];
        for (offset, column) in offsets.iter_mut().zip(columns) {
            *offset = self.exported(&format!("{entry}{column}Offset"))? as usize;
        }
        let stride = self.exported(&format!("{entry}ArrayStride")).filter(|stride| *stride > 0)?;
        let mut bytes = vec![0; MAX_TABLE_BYTES];
        let length = read_process(self.pid, self.exported(table)?, &mut bytes).ok()?;
        let rows = bytes[..length].chunks_exact(stride as usize);
        Some(
            rows.map(|row| offsets.map(|offset| word_at(row, offset)))
                .take_while(|row| row[0] != 0)
                .collect(),
        )
    }
}

pub struct Structs<'a> {
    library: Library<'a>,
    /// By type and field: an offset, or the address of a static field.
    fields: FxHashMap<(&'a str, &'a str), u64>,
    sizes: FxHashMap<&'a str, u64>,
}

impl<'a> Structs<'a> {
    pub fn read(library: Library<'a>) -> Option<Self> {
        let columns = ["TypeName", "FieldName", "IsStatic", "Offset", "Address"];
        let fields = library.table(FIELDS, "gHotSpotVMStructEntry", columns)?.into_iter();
        let fields = fields.filter_map(|[owner, name, is_static, offset, address]| {
            Some((
                (library.text(owner)?, library.text(name)?),
                if is_static as u32 == 0 { offset } else { address },
            ))
        });
        let sizes =
            library.table("gHotSpotVMTypes", "gHotSpotVMTypeEntry", ["TypeName", "Size"])?.into_iter();
        let sizes = sizes.filter_map(|[name, size]| Some((library.text(name)?, size)));
        let (fields, sizes) = (fields.collect(), sizes.collect());
        Some(Self { library, fields, sizes })
    }

    pub fn pid(&self) -> u32 {
        self.library.pid
    }

    /// `names` has each name that the field has had, as `Type::field`, with spaces between them.
    pub fn field(&self, names: &str) -> Option<u64> {
        names.split(' ').find_map(|name| self.fields.get(&name.rsplit_once("::")?).copied())
    }

    pub fn offset(&self, names: &str) -> Option<usize> {
        self.field(names).filter(|offset| *offset < 1 << 16).map(|offset| offset as usize)
    }

    pub fn size(&self, name: &str) -> Option<usize> {
        self.sizes.get(name).filter(|size| **size < 1 << 16).map(|size| *size as usize)
    }

    /// The value of a static field of `size` bytes.
    pub fn value(&self, names: &str, size: usize) -> Option<u64> {
        Some(number_at(&read_vec(self.pid(), self.field(names)?, size as u64)?, 0, size))
    }

    /// As `java -version` spells the VM's.
    pub fn release(&self) -> Option<String> {
        read_c_string::<128>(self.pid(), self.value("Abstract_VM_Version::_s_vm_release", 8)?)
    }

    /// The JDK's feature version. JDK 8 calls its VM version 25, so the VM's own counts only as a last resort.
    pub fn version(&self) -> Option<u64> {
        let jdk = self.value("JDK_Version::_current", 1);
        jdk.or_else(|| self.value("Abstract_VM_Version::_vm_major_version", 4))
            .filter(|version| *version != 0)
    }

    /// The address of the pointer to a class of `java.lang`.
    pub fn known_class(&self, name: &str) -> Option<u64> {
        let index = format!("::{name}_klass_knum");
        self.fields.iter().find(|((_, field), _)| field.contains(&index)).map(|(_, address)| *address)
    }

    /// The address of one of the counters that `jstat` shows. There are none with `-XX:-UsePerfData`.
    pub fn counter(&self, name: &str) -> Option<u64> {
        let start = self.value("PerfMemory::_start", 8)?;
        let bytes = read_vec(self.pid(), start, self.value("PerfMemory::_top", 8)?.checked_sub(start)?)?;
        let field = |at: usize, name| Some(number_at(&bytes, at + self.offset(name)?, 4) as usize);
        let mut entry = field(0, "PerfDataPrologue::entry_offset")?;
        loop {
            let own = bytes.get(entry + field(entry, "PerfDataEntry::name_offset")?..)?;
            if own.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0)) {
                return Some(start + (entry + field(entry, "PerfDataEntry::data_offset")?) as u64);
            }
            entry += field(entry, "PerfDataEntry::entry_length").filter(|length| *length > 0)?;
        }
    }

    /// Whether each of these `-XX` flags is on. `None` for one that this version lacks.
    pub fn flags<const N: usize>(&self, names: [&str; N]) -> Option<[Option<bool>; N]> {
        let size = self.size("JVMFlag").or(self.size("Flag")).filter(|size| *size > 0)?;
        let count = self.value("JVMFlag::numFlags Flag::numFlags", 8)?.min(MAX_FLAGS);
        let table = read_vec(self.pid(), self.value("JVMFlag::flags Flag::flags", 8)?, count * size as u64)?;
        let (name, value) =
            (self.offset("JVMFlag::_name Flag::_name")?, self.offset("JVMFlag::_addr Flag::_addr")?);
        Some(names.map(|wanted| {
            let flag =
                table.chunks(size).find(|flag| self.library.text(word_at(flag, name)) == Some(wanted))?;
            Some(read_vec(self.pid(), word_at(flag, value), 1)? == [1])
        }))
    }
}
