//! Takes the shim out of a program that has a sanitizer.
//!
//! A sanitizer must be first in line for `malloc` and `new`: it checks which of them made a block,
//! and its reports and suppressions go by their caller. It also replaces functions that the shim
//! calls, with ones that crash until it has started. The loader has bound everything by the time
//! the shim can tell, so the program is started again without it, before any of its own code runs.

use core::ffi::c_char;

use farprof_shm::heap::{Aside, VARIABLE};
use farprof_shm::{Address, HEADER_BYTES, Shared, kernel, status};
use linux_raw_sys::auxvec::{AT_BASE, AT_NULL};
use linux_raw_sys::general::{__NR_execve, __NR_readlinkat, AT_FDCWD};

use crate::environment::{self, List};
use crate::image::weak_symbol;

/// Each sanitizer that has an allocator exports this, and UBSan does not.
pub fn is_present() -> bool {
    weak_symbol!("__sanitizer_get_allocated_size") != 0
}

/// Returns if there is no sanitizer, or the program cannot be started again.
#[inline]
pub fn restart_if_present() {
    if is_present() && !crate::process::is_constructed() {
        restart();
    }
}

#[cold]
#[inline(never)]
fn restart() -> Option<()> {
    // The C library has not set `environ` yet. The kernel's lists follow one another on the stack.
    // SAFETY: the loader's variable points at the count of arguments, and each list ends with null.
    unsafe {
        let count = *(weak_symbol!("__libc_stack_end") as *const *const usize).as_ref()?;
        let arguments: List = count.add(1).cast();
        let variables = arguments.add(*count + 1);
        let address = Address::parse(environment::variable(variables, VARIABLE)?)?;
        (status::seccomp_filters() <= address.filters).then_some(())?;
        // A loader that was run by name has taken its own arguments away.
        let mut auxiliary = variables.add(environment::strings(variables).count() + 1).cast::<[usize; 2]>();
        while ![AT_BASE, AT_NULL].contains(&((*auxiliary)[0] as u32)) {
            auxiliary = auxiliary.add(1);
        }
        ((*auxiliary)[1] != 0).then_some(())?;
        if let Some(shared) = Shared::join(address, HEADER_BYTES) {
            shared.absent.fetch_or(Aside::Sanitizer as u32, core::sync::atomic::Ordering::Relaxed);
        }
        // The link's own name would become the process's, so it is only for a file that has gone.
        let (link, mut path) = (c"/proc/self/exe".as_ptr(), [0 as c_char; 4096]);
        let _ = kernel::call(
            __NR_readlinkat,
            [AT_FDCWD as usize, link as usize, path.as_mut_ptr() as usize, path.len() - 1],
        );
        environment::without_shim(variables, |others| {
            for path in [path.as_ptr(), link].into_iter().filter(|_| others != variables) {
                let _ = kernel::call(__NR_execve, [path as usize, arguments as usize, others as usize]);
            }
        });
    }
    None
}

/// AddressSanitizer calls it as it starts. Where the shim has to stay, it would refuse to run behind it.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    restart_if_present();
    c"verify_asan_link_order=0".as_ptr()
}
