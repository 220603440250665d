//! The files that the loader has loaded, from the list that it keeps for debuggers.

use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use farprof_shm::join::{Answer, Request};
use farprof_shm::kernel;
use linux_raw_sys::elf::Elf_Dyn;
// 32-bit Arm's relocations have no addend.
#[cfg(target_arch = "arm")]
use linux_raw_sys::elf::{DT_REL as DT_RELA, DT_RELSZ as DT_RELASZ, Elf_Rel as Elf_Rela};
#[cfg(not(target_arch = "arm"))]
use linux_raw_sys::elf::{DT_RELA, DT_RELASZ, Elf_Rela};
use linux_raw_sys::general::{__NR_futex, FUTEX_WAKE_PRIVATE};

use crate::arch::{MUTEX_BYTES, POINTER_RELOCATIONS};
use crate::image::Image;
use crate::os;

const DT_PLTRELSZ: usize = 2;
const DT_DEBUG: usize = 21;
const DT_TEXTREL: usize = 22;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = if cfg!(target_arch = "arm") { 0x6fff_fffa } else { 0x6fff_fff9 };
const MAX_INITIAL: usize = 512;

/// `r_debug`.
#[repr(C)]
struct List {
    version: u32,
    first: *const Link,
    breakpoint: usize,
    /// Not zero while the list changes.
    state: AtomicU32,
    loader_bias: usize,
}

/// The start of `link_map`.
#[repr(C)]
pub struct Link {
    bias: usize,
    path: usize,
    dynamic: *const Elf_Dyn,
    next: AtomicPtr<Link>,
}

/// glibc's `pthread_mutex_t`.
#[repr(C)]
struct Mutex {
    /// 0 when free, 1 when held, 2 when someone may be waiting.
    lock: AtomicU32,
    /// Before 2.34, a process without libpthread changes only this.
    depth: AtomicU32,
    /// With 32-bit words, the count of users comes after the kind.
    owner_and_users: [u32; os::WORD / 4],
    kind: u32,
    users: [u32; 2 - os::WORD / 4],
    unused: [u32; MUTEX_BYTES / 4 - 5],
}

static LIST: AtomicPtr<List> = AtomicPtr::new(core::ptr::null_mut());
/// Null with musl, which unloads nothing.
static LOAD_LOCK: AtomicPtr<Mutex> = AtomicPtr::new(core::ptr::null_mut());
/// Written only before the count is set.
static mut INITIAL: [MaybeUninit<Image>; MAX_INITIAL] = [MaybeUninit::uninit(); MAX_INITIAL];
static INITIAL_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The files up to the C library and the loader, in the order that names are looked up. They stay loaded.
pub fn initial() -> &'static [Image] {
    // SAFETY: that many have been written.
    unsafe { core::slice::from_raw_parts((&raw const INITIAL).cast(), INITIAL_COUNT.load(Acquire)) }
}

/// # Safety
/// No link that is visited may be freed meanwhile.
unsafe fn links<'a>(list: &List) -> impl Iterator<Item = &'a Link> {
    let mut next = list.first;
    core::iter::from_fn(move || {
        // SAFETY: as the caller says.
        let link = unsafe { next.as_ref() }?;
        next = link.next.load(Acquire);
        Some(link)
    })
}

pub fn prepare(request: &Request) -> Result<(), Answer> {
    find_initial(request).ok_or(Answer::UnknownLoader)?;
    if initial().iter().any(|image| image.function(c"gnu_get_libc_version").is_some()) {
        LOAD_LOCK.store(find_load_lock().ok_or(Answer::UnknownLoader)?, SeqCst);
    }
    Ok(())
}

fn find_initial(request: &Request) -> Option<()> {
    let [headers, count] = request.program_headers.each_ref().map(|word| word.load(Relaxed));
    // SAFETY: the kernel gave the process these headers. The collector has seen the list complete.
    let (program, list) = unsafe {
        let program = Image::of_program(headers, count as usize)?;
        (program, &*(program.loaded().value(DT_DEBUG).filter(|list| *list != 0)? as *const List))
    };
    LIST.store(core::ptr::from_ref(list).cast_mut(), SeqCst);
    let (mut has_loader, mut has_libc) = (false, false);
    // SAFETY: it stops before the files that `dlopen` has added.
    for (index, link) in unsafe { links(list) }.enumerate().take(MAX_INITIAL) {
        let start = link.bias as u64;
        // SAFETY: the page can be read.
        let library = || os::is_readable(start).then(|| unsafe { Image::at(start) })?;
        let image = if index == 0 { program } else { library()? };
        (image.loaded().dynamic_section() == Some(link.dynamic)).then_some(())?;
        // SAFETY: the index is in bounds, and no one reads this entry yet.
        unsafe { (&raw mut INITIAL).cast::<Image>().add(index).write(image) };
        has_loader |= image.bias == list.loader_bias as u64;
        has_libc |= image.function(c"__libc_start_main").is_some();
        if has_loader && has_libc {
            INITIAL_COUNT.store(index + 1, Release);
            return Some(());
        }
    }
    None
}

/// glibc holds `_dl_load_lock` all through `dlopen` and `dlclose`. Its place in `_rtld_global` differs between
/// versions, but it always follows the number of namespaces, and comes before a second recursive mutex.
fn find_load_lock() -> Option<*mut Mutex> {
    #[repr(C)]
    struct Neighbourhood {
        namespaces: usize,
        locks: [Mutex; 2],
    }
    const RECURSIVE: u32 = 1;
    let state = initial().iter().find_map(|image| image.object(c"_rtld_global"))?;
    let places = (state.start..state.end.saturating_sub(size_of::<Neighbourhood>())).step_by(os::WORD);
    // SAFETY: each lies within the loader's variable, and any bits are valid.
    let mut found = places.map(|place| unsafe { &*(place as *const Neighbourhood) }).filter(|near| {
        (1..=16).contains(&near.namespaces)
            && near
                .locks
                .iter()
                .all(|lock| lock.kind == RECURSIVE && lock.unused.iter().all(|word| *word == 0))
    });
    let lock = &found.next()?.locks[0];
    found.next().is_none().then(|| core::ptr::from_ref(lock).cast_mut())
}

/// While it lives, the files that it lists are whole, and stay.
pub struct Loader {
    lock: Option<&'static Mutex>,
    list: &'static List,
    files: usize,
}

impl Loader {
    /// `None` while a file is being loaded or unloaded, which this very thread may be doing.
    pub fn hold() -> Option<Self> {
        // SAFETY: both are the loader's own variables.
        let (lock, list) = unsafe { (LOAD_LOCK.load(SeqCst).as_ref(), LIST.load(SeqCst).as_ref()?) };
        if let Some(mutex) = lock {
            mutex.lock.compare_exchange(0, 1, Acquire, Relaxed).ok()?;
        }
        let mut held = Self { lock, list, files: 0 };
        let is_settled =
            || list.state.load(SeqCst) == 0 && lock.is_none_or(|lock| lock.depth.load(SeqCst) == 0);
        is_settled().then_some(())?;
        // SAFETY: musl frees only a link that it has failed to load, and the count is checked after it is taken.
        held.files = unsafe { links(list) }.count();
        is_settled().then_some(held)
    }

    pub fn files(&self) -> impl Iterator<Item = &Link> {
        // SAFETY: these were loaded whole when they were counted.
        unsafe { links(self.list) }.take(self.files)
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        if let Some(mutex) = self.lock.filter(|mutex| mutex.lock.swap(0, Release) > 1) {
            // SAFETY: it touches no memory. The loader's own unlocking makes the same call.
            let _ = unsafe {
                kernel::call_ungated(
                    __NR_futex,
                    [mutex.lock.as_ptr() as usize, FUTEX_WAKE_PRIVATE as usize, 1],
                )
            };
        }
    }
}

impl Link {
    fn value(&self, tag: usize) -> Option<usize> {
        // SAFETY: the file is loaded.
        unsafe { farprof_shm::loaded::dynamic_value(self.dynamic, tag) }
    }

    /// Whether some of [`Self::slots`] may lie in its code.
    pub fn has_text_relocations(&self) -> bool {
        self.value(DT_TEXTREL).is_some()
    }

    fn relocations(&self, table: usize, size: usize) -> &[Elf_Rela] {
        let (Some(table), Some(size)) = (self.value(table), self.value(size)) else { return &[] };
        // glibc has added the bias already. musl has not.
        let table = if table < self.bias { table + self.bias } else { table };
        // SAFETY: the loader has read the same table.
        unsafe { core::slice::from_raw_parts(table as *const Elf_Rela, size / size_of::<Elf_Rela>()) }
    }

    /// The words in which the loader has put the address of a symbol.
    pub fn slots(&self) -> impl Iterator<Item = &AtomicUsize> {
        // Most relocations name no symbol, and those come first.
        let data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(self.value(DT_RELACOUNT).unwrap_or(0));
        data.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ))
            .filter(|relocation| POINTER_RELOCATIONS.contains(&relocation.type_()))
            .map(|relocation| self.bias.wrapping_add(relocation.r_offset))
            .filter(|address| address.is_multiple_of(size_of::<usize>()))
            // SAFETY: the loader has written there, and the word is aligned.
            .map(|address| unsafe { &*(address as *const AtomicUsize) })
    }
}
