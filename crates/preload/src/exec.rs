//! Keeps the shim from the programs that could not load it.
//!
//! A loader that is told to preload a file that it cannot use says so on the program's stderr.
//! That would happen after a change of user or root directory, and in a 32-bit program. A program
//! with too little address space to record is spared the shim too.

use core::arch::naked_asm;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::slice;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{R_OK, X_OK};

use crate::next::{self, next_functions};
use crate::os::{self, File};
use crate::process::{self, environ};

type Text = *const c_char;
type List = *const Text;
type Opaque = *mut c_void;

const PRELOAD: &CStr = c"LD_PRELOAD";

static OWN_PATH: AtomicPtr<c_char> = AtomicPtr::new(null_mut());

next_functions! {
    fn execve(path: Text, arguments: List, variables: List) -> c_int;
    fn execv(path: Text, arguments: List) -> c_int;
    fn execvp(name: Text, arguments: List) -> c_int;
    fn execvpe(name: Text, arguments: List, variables: List) -> c_int;
    fn fexecve(file: c_int, arguments: List, variables: List) -> c_int;
    fn system(command: Text) -> c_int;
    fn popen(command: Text, mode: Text) -> Opaque;
    fn posix_spawn(pid: Opaque, path: Text, actions: Opaque, options: Opaque, arguments: List, variables: List) -> c_int;
    fn posix_spawnp(pid: Opaque, name: Text, actions: Opaque, options: Opaque, arguments: List, variables: List) -> c_int;
}

pub fn start() {
    OWN_PATH.store(next::own_path().cast_mut(), Relaxed);
}

/// # Safety
/// `list` is null, or strings followed by null.
unsafe fn strings<'a>(list: List) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: as the caller says.
    (0..).map_while(move |index| unsafe {
        (!list.is_null() && !(*list.add(index)).is_null()).then(|| CStr::from_ptr(*list.add(index)))
    })
}

fn value_of<'a>(entry: &'a CStr, name: &CStr) -> Option<&'a CStr> {
    CStr::from_bytes_with_nul(entry.to_bytes_with_nul().strip_prefix(name.to_bytes())?.strip_prefix(b"=")?)
        .ok()
}

/// # Safety
/// As for [`strings`].
pub unsafe fn variable<'a>(variables: List, name: &CStr) -> Option<&'a CStr> {
    // SAFETY: as the caller says.
    unsafe { strings(variables) }.find_map(|entry| value_of(entry, name))
}

/// Whether the file is a program of another word size or architecture.
fn is_foreign_file(file: &File) -> bool {
    const MACHINE: u8 = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
    file.read_at::<20>(0)
        .is_some_and(|header| header.starts_with(b"\x7fELF") && (header[4], header[18]) != (2, MACHINE))
}

fn is_foreign_descriptor(descriptor: c_int) -> bool {
    is_foreign_file(&File::borrowed(descriptor))
}

/// # Safety
/// `path` is null, or ends with a zero.
unsafe fn is_foreign(path: Text) -> bool {
    // SAFETY: as the caller says.
    !path.is_null() && File::open(unsafe { CStr::from_ptr(path) }).is_some_and(|file| is_foreign_file(&file))
}

/// As [`is_foreign`], for the program that a search of `PATH` finds.
#[inline(never)]
unsafe fn finds_foreign(name: Text) -> bool {
    // SAFETY: as the caller says.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    if name.to_bytes().contains(&b'/') {
        // SAFETY: it is a C string.
        return unsafe { is_foreign(name.as_ptr()) };
    }
    // SAFETY: it is the process's environment.
    let directories = unsafe { variable(environ, c"PATH") }.unwrap_or(c"/bin:/usr/bin");
    let mut buffer = [0; 512];
    let mut directories = directories.to_bytes().split(|byte| *byte == b':');
    let found = directories.find_map(|directory| {
        let path = directory.iter().chain(b"/").chain(name.to_bytes_with_nul());
        let length = buffer.iter_mut().zip(path).map(|(slot, byte)| *slot = *byte).count();
        let path = CStr::from_bytes_with_nul(&buffer[..length]).ok()?;
        // SAFETY: it is a C string.
        os::may_access(path.as_ptr(), X_OK).then(|| unsafe { is_foreign(path.as_ptr()) })
    });
    found == Some(true)
}

/// The variables without the shim, if the next program must not get it.
///
/// # Safety
/// The variables are fit for `execve`.
unsafe fn without_shim(variables: List, is_foreign: impl FnOnce() -> bool) -> Option<List> {
    process::ensure_started();
    let own = OWN_PATH.load(Relaxed);
    // SAFETY: as the caller says. The loader keeps the shim's path.
    let (entries, preloads, own) = unsafe {
        if own.is_null() || os::may_access(own, R_OK) && !is_foreign() && process::next_program_has_room() {
            return None;
        }
        (strings(variables), variable(variables, PRELOAD)?.to_bytes(), CStr::from_ptr(own).to_bytes())
    };
    let paths = preloads.split(|byte| b": ".contains(byte));
    paths.clone().find(|path| *path == own)?;
    let others = paths.filter(|path| *path != own && !path.is_empty());
    let entry = (PRELOAD.to_bytes().iter().chain(b"="))
        .chain(others.clone().flat_map(|path| path.iter().chain(b":")));
    // This may be a child of `vfork`, which must not use the heap. The zeros end both parts.
    let (slots, length) = (entries.clone().count() + 1, entry.clone().count());
    let start = os::reserve(slots * size_of::<Text>() + length)? as *mut Text;
    // SAFETY: the memory is new, and long enough for both.
    let (list, text) = unsafe {
        (slice::from_raw_parts_mut(start, slots), slice::from_raw_parts_mut(start.add(slots).cast(), length))
    };
    text[..length - 1].iter_mut().zip(entry).for_each(|(slot, byte): (&mut u8, _)| *slot = *byte);
    let kept = entries.filter(|entry| value_of(entry, PRELOAD).is_none()).map(CStr::as_ptr);
    let new = others.take(1).map(|_| text.as_ptr().cast());
    list.iter_mut().zip(kept.chain(new)).for_each(|(slot, entry)| *slot = entry);
    Some(list.as_ptr())
}

/// Exports functions whose last argument is the environment.
macro_rules! starters {
    ($($name:ident($($argument:ident: $type:ty),*) checks $program:ident by $is_foreign:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type,)* variables: List) -> c_int {
            // SAFETY: the program's own arguments, or a sound copy.
            unsafe { real::$name($($argument,)* without_shim(variables, || $is_foreign($program)).unwrap_or(variables)) }
        }
    )*};
}

starters! {
    execve(path: Text, arguments: List) checks path by is_foreign;
    fexecve(file: c_int, arguments: List) checks file by is_foreign_descriptor;
    execvpe(name: Text, arguments: List) checks name by finds_foreign;
    posix_spawn(pid: Opaque, path: Text, actions: Opaque, options: Opaque, arguments: List) checks path by is_foreign;
    posix_spawnp(pid: Opaque, name: Text, actions: Opaque, options: Opaque, arguments: List) checks name by finds_foreign;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: Text, arguments: List) -> c_int {
    // SAFETY: the program's own arguments, or a sound copy.
    unsafe {
        match without_shim(environ, || is_foreign(path)) {
            Some(variables) => real::execve(path, arguments, variables),
            None => real::execv(path, arguments),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: Text, arguments: List) -> c_int {
    // SAFETY: the program's own arguments, or a sound copy.
    unsafe {
        match without_shim(environ, || finds_foreign(name)) {
            Some(variables) => real::execvpe(name, arguments, variables),
            None => real::execvp(name, arguments),
        }
    }
}

/// For the functions that start a shell with the process's own environment, by a way that the shim
/// cannot stand in.
fn leave_environment_if_unreadable() {
    // SAFETY: it is the process's environment, and the copy is never unmapped.
    unsafe { without_shim(environ, || false).inspect(|variables| environ = *variables) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: Text) -> c_int {
    leave_environment_if_unreadable();
    // SAFETY: the program's own argument.
    unsafe { real::system(command) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: Text, mode: Text) -> Opaque {
    leave_environment_if_unreadable();
    // SAFETY: the program's own arguments.
    unsafe { real::popen(command, mode) }
}

/// The environment follows the null that ends the arguments.
unsafe extern "C" fn execv_with_variables(path: Text, arguments: List) -> c_int {
    // SAFETY: that is the contract of `execle`.
    unsafe { execve(path, arguments, *arguments.add(strings(arguments).count() + 1).cast()) }
}

/// Exports functions that take any number of arguments, which stable Rust cannot define. Each stores
/// the registers just below the arguments on the stack, and so makes one list of them.
macro_rules! listing_starters {
    ($($name:ident = $with_list:ident,)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "pop r11", "push r9", "push r8", "push rcx", "push rdx", "push rsi", "mov rsi, rsp", "push r11",
                "call {}",
                "pop r11", "add rsp, 40", "push r11", "ret",
                sym $with_list,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x29, x30, [sp, #-80]!", "str x1, [sp, #24]", "stp x2, x3, [sp, #32]",
                "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]", "add x1, sp, #24",
                "bl {}",
                "ldp x29, x30, [sp], #80", "ret",
                sym $with_list,
            );
        }
    )*};
}

listing_starters! {
    execl = execv,
    execlp = execvp,
    execle = execv_with_variables,
}
