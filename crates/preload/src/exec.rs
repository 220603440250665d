//! Keeps the shim from the programs that could not load it.
//!
//! A loader that is told to preload a file that it cannot use says so on the program's stderr.
//! That would happen after a change of user or root directory, and in a program of another word size. A program
//! with too little address space to record, or with a seccomp filter, is spared the shim too.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use farprof_shm::heap::Aside;
use farprof_shm::kernel;
use linux_raw_sys::elf::Elf_Ehdr;
use linux_raw_sys::general::{__NR_execveat, AT_FDCWD, R_OK, X_OK};

use crate::arch::{ELF_FLAGS, ELF_MACHINE};
use crate::environment::{self, List, Text, strings, variable};
use crate::image::NATIVE_ELF;
use crate::next::{self, next_functions};
use crate::os::{self, File};
use crate::process::{self, environ};
use crate::{limits, seccomp, settings};

type Opaque = *mut c_void;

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

/// Whether the file is a program of another word size, architecture or calling convention.
fn is_foreign_file(file: &File) -> bool {
    file.read_at::<{ size_of::<Elf_Ehdr>() }>(0).is_some_and(|bytes| {
        // SAFETY: any bytes of that length are a header.
        let header = unsafe { bytes.as_ptr().cast::<Elf_Ehdr>().read_unaligned() };
        let is_native = bytes.starts_with(NATIVE_ELF)
            && header.e_machine == ELF_MACHINE.into()
            && header.e_flags & ELF_FLAGS.0 == ELF_FLAGS.1;
        bytes.starts_with(b"\x7fELF") && !is_native
    })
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

/// Whether the next program must not get the shim.
///
/// # Safety
/// The variables are fit for `execve`.
unsafe fn must_spare(variables: List, is_foreign: impl FnOnce() -> bool) -> bool {
    process::ensure_started();
    let own = OWN_PATH.load(Relaxed);
    // SAFETY: as the caller says.
    if own.is_null() || !unsafe { environment::has_shim(variables) } {
        return false;
    }
    // The filter comes first, since the other checks make system calls that it might forbid.
    let reason = if seccomp::would_be_inherited() {
        Aside::Filter
    } else if !limits::has_room_to_start() {
        Aside::Limit
    } else {
        return !os::may_access(own, R_OK) || is_foreign();
    };
    process::report_absence(reason);
    true
}

/// Calls `start` with the variables that the next program is to have.
///
/// # Safety
/// As for [`must_spare`].
unsafe fn start_with<T>(
    variables: List,
    is_foreign: impl FnOnce() -> bool,
    start: impl FnOnce(List) -> T,
) -> T {
    // SAFETY: as the caller says.
    unsafe {
        if must_spare(variables, is_foreign) {
            environment::without_shim(variables, start)
        } else {
            start(variables)
        }
    }
}

/// As [`start_with`], for a program that is named as for `execveat`.
///
/// # Safety
/// The path and the variables are fit for that.
pub unsafe fn start_at<T>(directory: c_int, path: Text, variables: List, start: impl FnOnce(List) -> T) -> T {
    // SAFETY: as the caller says.
    unsafe {
        let is_foreign = || match path.as_ref().map(|path| CStr::from_ptr(path)) {
            Some(path) if !path.is_empty() => {
                File::open_at(directory, path).is_some_and(|file| is_foreign_file(&file))
            }
            _ => directory != AT_FDCWD && is_foreign_descriptor(directory),
        };
        start_with(variables, is_foreign, start)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execveat(
    directory: c_int,
    path: Text,
    arguments: List,
    variables: List,
    flags: c_int,
) -> c_int {
    let (number, first, second, third) =
        (__NR_execveat as usize, directory as usize, path as usize, arguments as usize);
    // SAFETY: the program's own arguments, or a sound copy. Before glibc 2.34 there is only the system call.
    unsafe {
        start_at(directory, path, variables, |list| {
            settings::real::syscall(number, first, second, third, list as usize, flags as usize, 0) as c_int
        })
    }
}

/// Exports functions whose last argument is the environment.
macro_rules! starters {
    ($($name:ident($($argument:ident: $type:ty),*) checks $program:ident by $is_foreign:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type,)* variables: List) -> c_int {
            // SAFETY: the program's own arguments, or a sound copy.
            unsafe { start_with(variables, || $is_foreign($program), |list| real::$name($($argument,)* list)) }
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
        match must_spare(environ, || is_foreign(path)) {
            true => environment::without_shim(environ, |list| real::execve(path, arguments, list)),
            false => real::execv(path, arguments),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: Text, arguments: List) -> c_int {
    // SAFETY: the program's own arguments, or a sound copy.
    unsafe {
        match must_spare(environ, || finds_foreign(name)) {
            true => environment::without_shim(environ, |list| real::execvpe(name, arguments, list)),
            false => real::execvp(name, arguments),
        }
    }
}

/// For the functions that start a shell with the process's own environment, by a way that the shim
/// cannot stand in.
fn leave_environment_if_unreadable() {
    // SAFETY: it is the process's environment, and the copy is never unmapped.
    unsafe {
        if must_spare(environ, || false)
            && let Some(copy) =
                environment::copy_without_shim(environ, |words| kernel::reserve(os::WORD * words))
        {
            environ = copy;
        }
    }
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

/// Exports functions that take any number of arguments, which stable Rust cannot define.
macro_rules! listing_starters {
    ($($name:ident = $with_list:ident,)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            crate::arch::call_with_argument_list!($with_list)
        }
    )*};
}

listing_starters! {
    execl = execv,
    execlp = execvp,
    execle = execv_with_variables,
}
