//! Redirects the files' imports of OpenMP and MPI to stubs.
//!
//! Invariant: a stub calls the very function that the loader has bound the import to, or will.

use core::ffi::CStr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};

use farprof_shm::kernel;
use linux_raw_sys::general::{__NR_close, __NR_openat, __NR_pwrite64, AT_FDCWD, O_CLOEXEC, O_WRONLY};

use crate::hooks::{self, Kind};
use crate::image::Image;
use crate::lane;

static IS_BUSY: AtomicBool = AtomicBool::new(false);
/// The loader's counts as of the last pass, and how many files there were.
static LOADS: AtomicU64 = AtomicU64::new(0);
static UNLOADS: AtomicU64 = AtomicU64::new(0);
static FILES: AtomicU64 = AtomicU64::new(0);

/// How many files had been unloaded when new ones were last looked for.
pub fn unloads() -> u64 {
    UNLOADS.load(Relaxed)
}

/// Goes through the files that have been loaded since the last call.
pub fn redirect_new(is_start: bool) {
    let mut is_news = false;
    Image::each(&mut |first| {
        is_news = is_start || first.loads != LOADS.load(Relaxed);
        true
    });
    if !is_news || IS_BUSY.swap(true, Acquire) {
        return;
    }
    let (mut files, mut done, mut pass) = (0, 0, Pass { is_start, is_allowed: None, memory: None });
    Image::each(&mut |image| {
        if files == 0 {
            LOADS.store(image.loads, Relaxed);
            // New files are added at the end of the list, and any of the old ones may have left it.
            done = FILES
                .load(Relaxed)
                .saturating_sub(image.unloads.wrapping_sub(UNLOADS.swap(image.unloads, Relaxed)));
        }
        files += 1;
        if files > done {
            pass.redirect(image);
        }
        false
    });
    FILES.store(files, Relaxed);
    if let Some(file) = pass.memory {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { kernel::call(__NR_close, [file]) };
    }
    IS_BUSY.store(false, Release);
}

struct Pass {
    /// Whether every file is in the global scope, which the loader searches in order.
    is_start: bool,
    is_allowed: Option<bool>,
    /// `/proc/self/mem`, once it is open.
    memory: Option<usize>,
}

impl Pass {
    fn redirect(&mut self, image: &Image) {
        // A runtime's own calls are part of the program's.
        if [c"PMPI_Init", c"omp_get_level"].iter().any(|name| image.function(name).is_some()) {
            return;
        }
        image.each_import(|name, slot| {
            if let Some(kind) = Kind::of(name.to_bytes())
                && let Some(function) = self.function_of(image, name, slot, kind)
                && *self.is_allowed.get_or_insert_with(|| !lane::is_filtered())
                && (kind == Kind::Lookup || lane::connect())
                && let Some(stub) = hooks::stub_for(function as usize, kind)
            {
                self.store(image, slot, stub as u64);
            }
        });
    }

    /// `None` if it is not certain, as while another thread still loads the file.
    fn function_of(&self, importer: &Image, name: &CStr, slot: u64, kind: Kind) -> Option<u64> {
        // SAFETY: the slot is an aligned word of the file.
        let bound = unsafe { AtomicU64::from_ptr(slot as *mut u64) }.load(Relaxed);
        // Until its first call, a lazy import leads to its own file's PLT.
        let is_lazy = importer.has(bound);
        let (mut found, mut definitions) = (None, 0);
        Image::each(&mut |image| {
            if let Some(function) = image.function(name).filter(|function| is_lazy || *function == bound) {
                found = found.or(Some((function, *image)));
                definitions += 1;
            }
            false
        });
        let (function, image) = found.filter(|_| definitions == 1 || self.is_start)?;
        // Any other library's function of such a name could take floating-point arguments.
        (kind != Kind::Mpi || image.function(c"PMPI_Init").is_some()).then_some(function)
    }

    fn store(&mut self, image: &Image, slot: u64, stub: u64) {
        // SAFETY: the slot is an aligned word of the file, and the stub does all that its function does.
        unsafe {
            if image.is_writable(slot) {
                return AtomicU64::from_ptr(slot as *mut u64).store(stub, Release);
            }
            // Changing the page's protection and back could race with a loader that still writes to it.
            let opening =
                [AT_FDCWD as usize, c"/proc/self/mem".as_ptr() as usize, (O_WRONLY | O_CLOEXEC) as usize];
            self.memory = self.memory.or_else(|| kernel::call(__NR_openat, opening).ok());
            if let Some(file) = self.memory {
                let _ = kernel::call(__NR_pwrite64, [file, &raw const stub as usize, 8, slot as usize]);
            }
        }
    }
}
