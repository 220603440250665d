//! Finds the functions that the shim stands in front of.
//!
//! `dlsym` will not do: it allocates, sets `dlerror`, and on older systems lives in a library
//! that the program may lack.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ops::ControlFlow::{self, Break, Continue};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::elf::Elf_Phdr;

use crate::image::Image;
use crate::joined::{is_joined, loaded};
use crate::os;

/// The start of `dl_phdr_info`.
#[repr(C)]
struct Loaded {
    bias: usize,
    path: *const c_char,
    segments: *const Elf_Phdr,
    count: u16,
}

type Visit<'a> = &'a mut dyn FnMut(&Image, *const c_char) -> ControlFlow<()>;

unsafe extern "C" {
    fn dl_iterate_phdr(
        visit: extern "C" fn(&Loaded, usize, *mut c_void) -> c_int,
        data: *mut c_void,
    ) -> c_int;
}

/// Visits the loaded files and their paths, in the order that the loader searches them.
fn each_image(mut visit: Visit) {
    extern "C" fn one(loaded: &Loaded, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded file, and passes our own pointer back.
        unsafe {
            let segments = core::slice::from_raw_parts(loaded.segments, loaded.count.into());
            (*visit.cast::<Visit>())(
                &Image { bias: loaded.bias as u64, segments, entry: 0, indexed: None },
                loaded.path,
            )
            .is_break()
            .into()
        }
    }
    if is_joined() {
        let _ = loaded::initial().iter().try_for_each(|image| visit(image, c"".as_ptr()));
        return;
    }
    crate::sanitizer::restart_if_present();
    // SAFETY: `visit` outlives the call.
    unsafe { dl_iterate_phdr(one, (&raw mut visit).cast()) };
}

pub fn own_address() -> u64 {
    own_address as *const () as u64
}

/// The address of the program's own segment headers.
pub fn program_headers() -> u64 {
    let mut headers = 0;
    each_image(&mut |image, _| {
        headers = image.segments.as_ptr() as u64;
        Break(())
    });
    headers
}

pub fn own_image() -> Image {
    unsafe extern "C" {
        /// The linker puts it at the file's first byte.
        static __ehdr_start: u8;
    }
    // SAFETY: the shim is loaded there.
    unsafe { Image::at(&raw const __ehdr_start as u64) }
        .unwrap_or_else(|| os::die(b"farprof: the heap shim is damaged\n"))
}

pub fn own_path() -> *const c_char {
    let mut own = c"".as_ptr();
    each_image(&mut |image, path| {
        own = path;
        if image.segment_at(own_address()).is_some() { Break(()) } else { Continue(()) }
    });
    own
}

/// The first definition after the shim's, with its file. A shim that has joined comes before all.
pub fn after_shim(name: &CStr) -> Option<(usize, Image)> {
    let (mut passed, mut found) = (is_joined(), None);
    each_image(&mut |image, _| {
        found = passed.then(|| image.function(name)).flatten().map(|address| (address, *image));
        passed |= image.segment_at(own_address()).is_some();
        if found.is_some() { Break(()) } else { Continue(()) }
    });
    found
}

/// Whether the program's own definition takes precedence over the shim's.
pub fn is_overridden(name: &CStr) -> bool {
    let mut overridden = false;
    each_image(&mut |image, _| {
        let is_own = image.segment_at(own_address()).is_some();
        overridden = !is_own && image.function(name).is_some();
        if is_own || overridden || is_joined() { Break(()) } else { Continue(()) }
    });
    overridden
}

/// The function that one of the shim's replaces.
pub struct Next {
    pub name: &'static CStr,
    address: AtomicUsize,
}

impl Next {
    /// `name` ends with a zero byte.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { unreachable!() };
        Self { name, address: AtomicUsize::new(0) }
    }

    /// Call it at the start, since a search takes a lock of the loader, which a fork can orphan.
    pub fn look_up(&self) -> usize {
        let address = after_shim(self.name).map_or(0, |(address, _)| address);
        self.address.store(address, Relaxed);
        address
    }

    /// musl has only large files and limits, so it lacks the names that ask for those.
    fn plain_name(&self) -> Option<&'static CStr> {
        match self.name.to_bytes() {
            b"mmap64" => Some(c"mmap"),
            b"setrlimit64" => Some(c"setrlimit"),
            b"prlimit64" => Some(c"prlimit"),
            _ => None,
        }
    }

    /// Zero if [`Self::look_up`] found nothing.
    #[inline]
    pub fn known(&self) -> usize {
        self.address.load(Relaxed)
    }

    /// For a function that a program may ask for by name before it calls it, and so find the shim's.
    pub fn exists(&self) -> bool {
        self.known() != 0 || self.look_up() != 0
    }

    #[inline]
    pub fn get(&self) -> usize {
        match self.known() {
            0 => self.find(),
            address => address,
        }
    }

    #[cold]
    fn find(&self) -> usize {
        let Some((address, _)) = after_shim(self.name).or_else(|| after_shim(self.plain_name()?)) else {
            os::die(b"farprof: the program calls a function that none of its libraries has\n")
        };
        self.address.store(address, Relaxed);
        address
    }
}

/// Defines, for each function, one of the same name that calls the next definition. `ALL` lists them.
macro_rules! next_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        pub mod real {
            use super::*;

            pub static ALL: &[&$crate::next::Next] = &[$(&$name::NEXT),*];
            $(
                pub mod $name {
                    pub static NEXT: $crate::next::Next = $crate::next::Next::new(concat!(stringify!($name), "\0"));
                }

                #[inline(always)]
                pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                    type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
                    // SAFETY: this is the standard type of the function with that name.
                    unsafe { core::mem::transmute::<usize, Function>($name::NEXT.get())($($argument),*) }
                }
            )*
        }
    };
}
pub(crate) use next_functions;
