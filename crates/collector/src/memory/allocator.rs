//! What a program's files say about how it allocates.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use farprof_elf::{Elf, ElfAddr};
use farprof_log::Logged;
use farprof_sys::procfs;
use farprof_unwind::Arch;
use object::elf::{EF_ARM_ABI_FLOAT_SOFT, EM_ARM, FileHeader32};
use object::read::elf::FileHeader;
use object::{LittleEndian, Object, ObjectSymbol, SymbolKind};

use super::inline_calls::restricts_itself;
use crate::preloaded::libraries::{self, Library};

/// Where a function has the size of its block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    First,
    Second,
    Third,
    Product,
    /// The second argument. With a null first one, `realloc` goes on to `malloc`.
    Resize,
    /// The first argument in Go's own convention.
    Go,
}

/// Each allocator's entry points, the busiest first. The first that a file has is the one in use.
const FAMILIES: [(&str, &[(&str, Size)]); 5] = [
    ("Go's allocator", &[("runtime.mallocgc", Size::Go)]),
    (
        "mimalloc",
        &[("mi_malloc_aligned", Size::First), ("mi_malloc", Size::First), ("mi_zalloc_aligned", Size::First)],
    ),
    (
        "jemalloc",
        &[("_rjem_malloc", Size::First), ("_rjem_calloc", Size::Product), ("_rjem_realloc", Size::Resize)],
    ),
    ("tcmalloc", &[("tc_malloc", Size::First), ("tc_new", Size::First), ("tc_calloc", Size::Product)]),
    (
        MALLOC,
        &[
            ("malloc", Size::First),
            ("calloc", Size::Product),
            ("realloc", Size::Resize),
            ("posix_memalign", Size::Third),
            ("aligned_alloc", Size::Second),
        ],
    ),
];
const MALLOC: &str = "malloc";
/// The programs that no build of the shim suits.
pub const FOREIGN: &str = if farprof_sys::arch::arm::IS_RUN_HERE {
    "soft-float or for another architecture"
} else {
    "32-bit or for another architecture"
};

pub const INLINE_CALLS: &str =
    "the program can set a seccomp filter or lock its memory with an inline system call";

pub struct Allocator {
    pub name: &'static str,
    pub file: File,
    /// Each function's offset in the file.
    pub functions: Vec<(u64, Size)>,
}

impl Allocator {
    fn in_file(file: File, elf: &Elf) -> Option<Self> {
        let object = elf.object().ok()?;
        let is_wanted =
            |name: &&str| FAMILIES.iter().flat_map(|family| family.1).any(|entry| entry.0 == *name);
        let found: Vec<(&str, u64)> = (object.symbols().chain(object.dynamic_symbols()))
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
            .filter_map(|symbol| Some((symbol.name().ok().filter(is_wanted)?, symbol.address())))
            .collect();
        let offset_of = |name: &str| {
            let address = ElfAddr(found.iter().find(|symbol| symbol.0 == name)?.1);
            Some(elf.range_from(address)?.start as u64)
        };
        let (name, mut functions) = FAMILIES.iter().find_map(|(name, entries)| {
            let functions: Vec<_> =
                entries.iter().filter_map(|(name, size)| Some((offset_of(name)?, *size))).collect();
            (!functions.is_empty()).then_some((*name, functions))
        })?;
        // Two names can be one function.
        functions.dedup_by_key(|function| function.0);
        Some(Self { name, file, functions })
    }

    /// The program's own, or else that of a library. The C library's comes last, as for the loader.
    pub fn of_process(pid: u32) -> Option<Self> {
        let (task, maps) = (procfs::live_directory(pid), procfs::read_maps(pid).ok()?);
        let mut libraries: Vec<_> =
            procfs::parse_maps(&maps).filter(|map| map.executable && map.inode != 0).collect();
        libraries.retain(|map| !String::from_utf8_lossy(map.path).contains("/ld-2."));
        libraries.retain(|map| !String::from_utf8_lossy(map.path).contains("/ld-linux"));
        libraries.sort_by_key(|map| {
            ["/libc.", "/libc-"].iter().any(|name| String::from_utf8_lossy(map.path).contains(name))
        });
        let libraries = libraries.iter().map(|map| format!("{task}/map_files/{:x}-{:x}", map.start, map.end));
        [format!("{task}/exe")].into_iter().chain(libraries).find_map(|path| {
            if !Path::new(&path).is_file() {
                return None;
            }
            let file = File::open(&path).ok_or_log(format_args!("look for an allocator in {path}"))?;
            let elf = Elf::open(&file).ok().filter(is_native)?;
            Self::in_file(file, &elf)
        })
    }
}

fn is_native(elf: &Elf) -> bool {
    Arch::of(elf.machine) == Some(Arch::NATIVE)
}

/// The build of the heap shim that this file's loader takes.
pub fn shim_for(elf: &Elf) -> Option<Library> {
    let header = FileHeader32::<LittleEndian>::parse(elf.bytes()).ok();
    let Some(flags) = header
        .filter(|header| header.e_machine(LittleEndian) == EM_ARM)
        .map(|header| header.e_flags(LittleEndian))
    else {
        return is_native(elf).then_some(libraries::HEAP);
    };
    let shim = if is_native(elf) { libraries::HEAP } else { libraries::NARROW_HEAP };
    (flags.0 & EF_ARM_ABI_FLOAT_SOFT == 0 && shim.bytes().is_ok()).then_some(shim)
}

/// The same for a program, or a script's interpreter. Where none suits, the native one serves its children.
pub fn shim_for_program(path: &[u8]) -> Library {
    let of_file = || {
        let (mut file, mut start) = (File::open(OsStr::from_bytes(path)).ok()?, [0; 256]);
        let length = file.read_at(&mut start, 0).ok()?;
        if let Some(line) = start[..length].strip_prefix(b"#!") {
            file =
                File::open(OsStr::from_bytes(line.trim_ascii_start().split(u8::is_ascii_whitespace).next()?))
                    .ok()?;
        }
        shim_for(&Elf::open(&file).ok()?)
    };
    of_file().unwrap_or(libraries::HEAP)
}

/// Whether the program has or needs a sanitizer with an allocator of its own.
fn has_sanitizer(elf: &Elf) -> bool {
    const STARTERS: [&str; 5] = ["__asan_init", "__hwasan_init", "__lsan_init", "__msan_init", "__tsan_init"];
    elf.object().is_ok_and(|object| {
        let mut symbols = object.dynamic_symbols().chain(object.symbols());
        // A program can ask whether there is one by a weak reference.
        symbols.any(|symbol| !symbol.is_weak() && symbol.name().is_ok_and(|name| STARTERS.contains(&name)))
    })
}

/// Why the shim will miss a program's memory.
pub enum Blindness {
    Static,
    Foreign,
    SetId,
    Sanitizer,
    /// See [`restricts_itself`].
    InlineCalls,
    BuiltIn(&'static str),
}

impl Blindness {
    /// Looks at a program that is about to start, and gives the allocator to probe instead. A
    /// script has neither.
    pub fn of(path: &Path, uid: u32) -> Option<(Self, Option<Allocator>)> {
        let stat = path.metadata().ok()?;
        if stat.mode() & libc::S_ISUID != 0 && stat.uid() != uid
            || stat.mode() & libc::S_ISGID != 0 && uid != 0
        {
            return Some((Self::SetId, None));
        }
        Self::of_file(
            File::open(path).ok_or_log(format_args!("see whether the shim suits {}", path.display()))?,
        )
    }

    pub fn of_file(file: File) -> Option<(Self, Option<Allocator>)> {
        let elf = Elf::open(&file).ok()?;
        if shim_for(&elf).is_none() {
            return Some((Self::Foreign, None));
        }
        if has_sanitizer(&elf) {
            return Some((Self::Sanitizer, None));
        }
        // The C library of a static program has such calls, whether it makes them or not.
        if elf.section(".interp").is_some() && restricts_itself(&elf) {
            return Some((Self::InlineCalls, None));
        }
        // In a dynamic program, a plain `malloc` may well call the one that the shim sees.
        let allocator = Allocator::in_file(file, &elf);
        let cause = match &allocator {
            Some(allocator) if allocator.name != MALLOC => Self::BuiltIn(allocator.name),
            _ => elf.section(".interp").is_none().then_some(Self::Static)?,
        };
        Some((cause, allocator.filter(|_| is_native(&elf))))
    }

    pub fn explain(&self, program: &str) -> String {
        match self {
            Self::Static => format!(
                "{program} is linked statically, so the heap shim cannot load and its calls are not seen. Link it dynamically for peak-bytes and leaked-bytes."
            ),
            Self::Foreign => {
                format!("{program} is {FOREIGN}, so the heap shim cannot load and its calls are not seen.")
            }
            Self::SetId => format!(
                "{program} is setuid or setgid, so the loader ignores the heap shim and its calls are not seen. Run a copy without that bit."
            ),
            Self::Sanitizer => format!(
                "{program} has a sanitizer, which must have malloc to itself, so the heap shim stepped aside and its calls are not seen. Build it without one for peak-bytes and leaked-bytes."
            ),
            Self::InlineCalls => format!(
                "The heap shim stepped aside and the calls of {program} are not seen, since {INLINE_CALLS}. Make that call through the C library for peak-bytes and leaked-bytes."
            ),
            Self::BuiltIn(name) => format!(
                "{program} has {name} built in, so some memory is not seen: the heap shim has only what goes through malloc or mmap, and its totals are not the whole."
            ),
        }
    }
}
