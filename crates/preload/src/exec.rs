//! Keeps the shim from the programs that could not load it.
//!
//! A loader that is told to preload a file that it cannot use says so on the program's stderr.
//! That would happen after a change of user or root directory, and in a 32-bit program.

use core::arch::naked_asm;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::slice;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{R_OK, X_OK};

use crate::next::{self, Next, next_functions};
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
fn is_foreign(path: &CStr) -> bool {
    const MACHINE: u8 = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
    let mut header = [0; 20];
    File::open(path).map(|file| file.read(&mut header));
    header.starts_with(b"\x7fELF") && (header[4], header[18]) != (2, MACHINE)
}

/// As [`is_foreign`], for the program that a search of `PATH` finds.
#[inline(never)]
fn finds_foreign(name: &CStr) -> bool {
    if name.to_bytes().contains(&b'/') {
        return is_foreign(name);
    }
    // SAFETY: it is the process's environment.
    let directories = unsafe { variable(environ, c"PATH") }.unwrap_or(c"/bin:/usr/bin");
    let mut buffer = [0; 512];
    let mut directories = directories.to_bytes().split(|byte| *byte == b':');
    let found = directories.find_map(|directory| {
        let path = directory.iter().chain(b"/").chain(name.to_bytes_with_nul());
        let length = buffer.iter_mut().zip(path).map(|(slot, byte)| *slot = *byte).count();
        let path = CStr::from_bytes_with_nul(&buffer[..length]).ok()?;
        os::may_access(path.as_ptr(), X_OK).then(|| is_foreign(path))
    });
    found == Some(true)
}

/// The variables without the shim, if the program that `is_foreign` judges must not get it.
///
/// # Safety
/// The arguments are fit for `execve`.
unsafe fn without_shim(program: Text, variables: List, is_foreign: fn(&CStr) -> bool) -> Option<List> {
    process::ensure_started();
    let own = OWN_PATH.load(Relaxed);
    // SAFETY: as the caller says. The loader keeps the shim's path.
    let (entries, preloads, own) = unsafe {
        if own.is_null()
            || program.is_null()
            || os::may_access(own, R_OK) && !is_foreign(CStr::from_ptr(program))
        {
            return None;
        }
        (strings(variables), variable(variables, PRELOAD)?.to_bytes(), CStr::from_ptr(own).to_bytes())
    };
    let others = preloads.split(|byte| b": ".contains(byte)).filter(|path| *path != own && !path.is_empty());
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
            unsafe { real::$name($($argument,)* without_shim($program, variables, $is_foreign).unwrap_or(variables)) }
        }
    )*};
}

starters! {
    execve(path: Text, arguments: List) checks path by is_foreign;
    execvpe(name: Text, arguments: List) checks name by finds_foreign;
    posix_spawn(pid: Opaque, path: Text, actions: Opaque, options: Opaque, arguments: List) checks path by is_foreign;
    posix_spawnp(pid: Opaque, name: Text, actions: Opaque, options: Opaque, arguments: List) checks name by finds_foreign;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: Text, arguments: List) -> c_int {
    // SAFETY: the program's own arguments, or a sound copy.
    unsafe {
        match without_shim(path, environ, is_foreign) {
            Some(variables) => real::execve(path, arguments, variables),
            None => real::execv(path, arguments),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: Text, arguments: List) -> c_int {
    // SAFETY: the program's own arguments, or a sound copy.
    unsafe {
        match without_shim(name, environ, finds_foreign) {
            Some(variables) => real::execvpe(name, arguments, variables),
            None => real::execvp(name, arguments),
        }
    }
}

/// Exports functions that start a program with the process's own environment, by a way that the
/// shim cannot stand in. Each takes the shim out of that environment if it can no longer be read,
/// then jumps to the real function, since some take any number of arguments.
macro_rules! indirect_starters {
    ($($name:ident),*) => {
        pub static INDIRECT: &[&Next] = &[$(&$name::NEXT),*];
        $(mod $name {
            use super::*;

            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            extern "C" fn prepare() -> usize {
                // SAFETY: it is the process's environment, and the copy is never unmapped.
                unsafe { without_shim(c"".as_ptr(), environ, |_| false).inspect(|variables| environ = *variables) };
                NEXT.get()
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                naked_asm!(
                    "push rdi", "push rsi", "push rdx", "push rcx", "push r8", "push r9", "push rax",
                    "call {}", "mov r11, rax",
                    "pop rax", "pop r9", "pop r8", "pop rcx", "pop rdx", "pop rsi", "pop rdi",
                    "jmp r11",
                    sym prepare,
                );
                #[cfg(target_arch = "aarch64")]
                naked_asm!(
                    "stp x29, x30, [sp, #-80]!", "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]",
                    "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
                    "bl {}", "mov x16, x0",
                    "ldp x6, x7, [sp, #64]", "ldp x4, x5, [sp, #48]",
                    "ldp x2, x3, [sp, #32]", "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #80",
                    "br x16",
                    sym prepare,
                );
            }
        })*
    };
}

indirect_starters!(execl, execlp, system, popen);
