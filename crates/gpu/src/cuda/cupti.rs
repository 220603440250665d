//! Finds the target's own CUPTI. Its constants and layouts are those of NVIDIA's headers for CUDA 12
//! and 13, which `tests/fixtures/gpu/cupti.c` of the `farprof` crate holds them to.

use core::ffi::{CStr, c_char, c_void};

use crate::c::{self, RTLD_LAZY, RTLD_NOLOAD};
use crate::report::Text;

pub const NOT_INITIALIZED: u32 = 15;
pub const MULTIPLE_SUBSCRIBERS: u32 = 39;
pub const DRIVER_API: u32 = 1;
pub const RUNTIME_API: u32 = 2;
pub const API_ENTER: u32 = 0;
pub const FLUSH_FORCED: u32 = 1;

/// Kinds of activity.
pub const MEMCPY: u32 = 1;
pub const MEMSET: u32 = 2;
pub const CONCURRENT_KERNEL: u32 = 10;
pub const MEMCPY_PEER: u32 = 22;

/// `CUpti_CallbackData`.
#[repr(C)]
pub struct Call {
    pub site: u32,
    pub function: *const c_char,
    unused: [usize; 5],
    /// Keeps its value from the call's entry to its exit.
    pub scratch: *mut u64,
    pub correlation: u32,
}

/// The start of every version of `CUpti_ActivityKernel`.
#[repr(C)]
pub struct Kernel {
    unused: [u32; 4],
    pub start: u64,
    pub end: u64,
    completed: u64,
    pub device: u32,
    context: u32,
    pub stream: u32,
    sizes: [u32; 10],
    pub correlation: u32,
    grid: u64,
    pub name: *const c_char,
}

/// The start of every version of `CUpti_ActivityMemcpy`, `Memset` and `MemcpyPtoP`.
#[repr(C)]
pub struct Transfer {
    kind: u32,
    /// Of a copy.
    pub direction: u8,
    pub bytes: u64,
    pub start: u64,
    pub end: u64,
    pub device: u32,
    context: u32,
    pub stream: u32,
    /// The first is the correlation id. Between peers, four ids come before it.
    pub ids: [u32; 5],
}

pub type Subscriber = usize;
pub type Callback = unsafe extern "C" fn(usize, u32, u32, &Call);
pub type Requested = extern "C" fn(&mut *mut u8, &mut usize, &mut usize);
pub type Completed = unsafe extern "C" fn(usize, u32, *mut u8, usize, usize);

macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        #[derive(Clone, Copy)]
        pub struct Cupti {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> u32,)*
        }

        impl Cupti {
            pub fn of(library: *mut c_void) -> Option<Self> {
                // SAFETY: these are the functions' types.
                Some(unsafe { Self {
                    $($field: core::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) -> u32>(c::symbol(library, $name)?),)*
                } })
            }
        }
    };
}

functions! {
    subscribe = c"cuptiSubscribe"(&mut Subscriber, Callback, usize);
    unsubscribe = c"cuptiUnsubscribe"(Subscriber);
    callback_name = c"cuptiGetCallbackName"(u32, u32, &mut *const c_char);
    enable_callback = c"cuptiEnableCallback"(u32, Subscriber, u32, u32);
    register_clock = c"cuptiActivityRegisterTimestampCallback"(extern "C" fn() -> u64);
    register_buffers = c"cuptiActivityRegisterCallbacks"(Requested, Completed);
    enable = c"cuptiActivityEnable"(u32);
    disable = c"cuptiActivityDisable"(u32);
    flush = c"cuptiActivityFlushAll"(u32);
    next_record = c"cuptiActivityGetNextRecord"(*mut u8, usize, &mut *const u32);
    dropped = c"cuptiActivityGetNumDroppedRecords"(usize, u32, &mut usize);
}

/// Zero if it has no way to say. Release 13 gives an error if it cannot use the driver.
pub fn version(library: *mut c_void) -> Result<u32, u32> {
    let Some(get) = c::symbol(library, c"cuptiGetVersion") else { return Ok(0) };
    let mut version = 0;
    // SAFETY: that is the function's type in every release.
    match unsafe {
        core::mem::transmute::<*mut c_void, unsafe extern "C" fn(&mut u32) -> u32>(get)(&mut version)
    } {
        0 => Ok(version),
        error => Err(error),
    }
}

/// CUDA 12 counted versions one by one. Since 13 they spell the release.
pub fn is_known(version: u32) -> bool {
    matches!(version, 18..=28 | 130_000..=139_999)
}

/// The newest that is known comes first, since it fails cleanly on an older driver. The last two are
/// looked for only to say that they are not known.
const RELEASES: [&[u8]; 4] = [b"13", b"12", b"14", b"11"];

fn open(parts: &[&[u8]], flags: i32) -> Option<*mut c_void> {
    // SAFETY: the path ends with a zero.
    Some(unsafe { c::dlopen(Text::of(parts).as_ptr(), RTLD_LAZY | flags) })
        .filter(|library| !library.is_null())
}

/// The one that the program has loaded itself, as PyTorch does.
pub fn loaded() -> Option<*mut c_void> {
    RELEASES.iter().find_map(|release| open(&[b"libcupti.so.", release], RTLD_NOLOAD))
}

/// The directory of the program's CUDA runtime, with its last slash.
fn runtime_directory(release: &[u8]) -> Option<&'static [u8]> {
    let function = c::symbol(open(&[b"libcudart.so.", release], RTLD_NOLOAD)?, c"cudaFree")?;
    let mut about = [core::ptr::null(); 4];
    // SAFETY: the path lasts as long as the library, which we hold open.
    let path =
        unsafe { (c::dladdr(function, &mut about) != 0).then(|| CStr::from_ptr(about[0]).to_bytes())? };
    path.get(..=path.iter().rposition(|byte| *byte == b'/')?)
}

/// Each release's library: first the one that came with the program's runtime, then the toolkit's.
pub fn installed() -> impl Iterator<Item = *mut c_void> {
    let beside_runtime = RELEASES.into_iter().filter_map(|release| {
        let (directory, places): (_, [&[u8]; 3]) =
            (runtime_directory(release)?, [b"", b"../../cuda_cupti/lib/", b"../extras/CUPTI/lib64/"]);
        places.into_iter().find_map(|place| open(&[directory, place, b"libcupti.so.", release], 0))
    });
    let of_toolkit = RELEASES.into_iter().filter_map(|release| {
        let home = c::variable(c"CUDA_HOME").unwrap_or(b"/usr/local/cuda");
        let places: [[&[u8]; 2]; 3] = [[b"", b""], [home, b"/lib64/"], [home, b"/extras/CUPTI/lib64/"]];
        places.into_iter().find_map(|[home, place]| open(&[home, place, b"libcupti.so.", release], 0))
    });
    beside_runtime.chain(of_toolkit)
}
