//! NVTX's ranges as tasks, and its marks as marks. `NVTX_INJECTION64_PATH` names this library, and each
//! copy of NVTX in a process asks it to fill its tables. The layouts are those of `nvtxTypes.h`.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use farprof_shm::itt::{MAX_DEPTH, MAX_NAME_BYTES, Span, kind, stamp};

use crate::names::{self, Handle};
use crate::thread::{self, now, with_thread};

const CALLBACKS_TABLE: u32 = 1;
const CORE_MODULE: u32 = 1;
const DOMAIN_MODULE: u32 = 5;

static RANGES: AtomicU64 = AtomicU64::new(1);

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    /// Gives a module's list of function pointers' addresses, and the last index in it.
    table_of: extern "C" fn(u32, &mut *const *mut *const (), &mut u32) -> c_int,
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    unused: [u64; 4],
    message_type: u32,
    message: *const c_void,
}

/// The three ways in which a function takes its name.
trait Message {
    /// # Safety
    /// It is as NVTX's header says.
    unsafe fn name(self) -> &'static Handle;
}

fn intern(text: &[u8]) -> &'static Handle {
    &names::at(names::intern(if text.is_empty() { b"[unnamed]" } else { text })).handle
}

impl Message for *const c_char {
    unsafe fn name(self) -> &'static Handle {
        // SAFETY: a name ends with a zero.
        intern(if self.is_null() { &[] } else { unsafe { CStr::from_ptr(self) }.to_bytes() })
    }
}

impl Message for *const u32 {
    unsafe fn name(self) -> &'static Handle {
        let (mut text, mut length) = ([0; MAX_NAME_BYTES + 4], 0);
        // SAFETY: a wide name ends with a zero too.
        let at = |index| if self.is_null() { 0 } else { unsafe { *self.add(index) } };
        let points = (0..).map(at).take_while(|point| *point != 0);
        for character in points.filter_map(char::from_u32) {
            length += character.encode_utf8(&mut text[length..]).len();
            if length >= MAX_NAME_BYTES {
                break;
            }
        }
        intern(&text[..length])
    }
}

impl Message for Option<&Attributes> {
    unsafe fn name(self) -> &'static Handle {
        // SAFETY: the type says what the message is. A registered one is what `register` gave.
        unsafe {
            match self.map(|attributes| (attributes.message_type, attributes.message)) {
                Some((1, text)) => text.cast::<c_char>().name(),
                Some((2, text)) => text.cast::<u32>().name(),
                Some((3, handle)) if !handle.is_null() => &*handle.cast(),
                _ => intern(&[]),
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: extern "C" fn(u32) -> Option<&'static Callbacks>,
) -> c_int {
    type Plain = *const c_char;
    type Wide = *const u32;
    type Full<'a> = Option<&'a Attributes>;
    let core: &[*const ()] = &[
        mark::<Full> as _,
        mark::<Plain> as _,
        mark::<Wide> as _,
        start::<Full> as _,
        start::<Plain> as _,
        start::<Wide> as _,
        end as _,
        push::<Full> as _,
        push::<Plain> as _,
        push::<Wide> as _,
        pop as _,
    ];
    let with_domains: &[(usize, *const ())] = &[
        (1, mark_in as _),
        (2, start_in as _),
        (3, end_in as _),
        (4, push_in as _),
        (5, pop as _),
        (10, register::<Plain> as _),
        (11, register::<Wide> as _),
        (12, domain::<Plain> as _),
        (13, domain::<Wide> as _),
    ];
    // It succeeds even without a collector, since NVTX would otherwise unload us, and ITT may be using us.
    let Some(callbacks) = export_table(CALLBACKS_TABLE).filter(|_| thread::join_collector()) else {
        return 1;
    };
    let fill = |module, functions: &mut dyn Iterator<Item = (usize, *const ())>| {
        let (mut table, mut last) = (core::ptr::null(), 0);
        if (callbacks.table_of)(module, &mut table, &mut last) != 0 {
            for (index, function) in functions.filter(|(index, _)| *index <= last as usize) {
                // SAFETY: each entry up to the last is null, or the address of a function pointer.
                unsafe { (*table.add(index)).as_mut() }.into_iter().for_each(|slot| *slot = function);
            }
        }
    };
    fill(CORE_MODULE, &mut (1..).zip(core.iter().copied()));
    fill(DOMAIN_MODULE, &mut with_domains.iter().copied());
    1
}

fn write(kind: u8, number: u32, name: &Handle, key: u64) {
    with_thread(|thread| {
        let name = name.id(thread);
        thread.write(kind, stamp(name, number), [now(), key, 0]);
    });
}

unsafe extern "C" fn mark<M: Message>(message: M) {
    // SAFETY: the program's own argument.
    write(kind::MARK, 0, unsafe { message.name() }, 0);
}

unsafe extern "C" fn start<M: Message>(message: M) -> u64 {
    let id = RANGES.fetch_add(1, Relaxed);
    // SAFETY: the program's own argument.
    write(kind::BEGIN, Span::Task as u32, unsafe { message.name() }, id);
    id
}

extern "C" fn end(id: u64) {
    write(kind::END, Span::Task as u32, intern(&[]), id);
}

/// Ranges nest with ITT's tasks, and across domains. It gives the range's depth.
unsafe extern "C" fn push<M: Message>(message: M) -> c_int {
    // SAFETY: the program's own argument.
    let (name, mut depth) = (unsafe { message.name() }, 0);
    with_thread(|thread| {
        depth = thread.depth;
        crate::api::begin_nested(thread, name, None);
    });
    depth.min(MAX_DEPTH) as c_int
}

extern "C" fn pop() -> c_int {
    let mut depth = None;
    with_thread(|thread| {
        depth = thread.depth.checked_sub(1);
        crate::api::end_nested(thread);
    });
    depth.map_or(-1, |depth| depth.min(MAX_DEPTH) as c_int)
}

unsafe extern "C" fn mark_in(_domain: usize, attributes: Option<&Attributes>) {
    // SAFETY: the program's own argument.
    unsafe { mark(attributes) }
}

unsafe extern "C" fn start_in(_domain: usize, attributes: Option<&Attributes>) -> u64 {
    // SAFETY: the same.
    unsafe { start(attributes) }
}

extern "C" fn end_in(_domain: usize, id: u64) {
    end(id);
}

unsafe extern "C" fn push_in(_domain: usize, attributes: Option<&Attributes>) -> c_int {
    // SAFETY: the same.
    unsafe { push(attributes) }
}

unsafe extern "C" fn register<M: Message>(_domain: usize, text: M) -> &'static Handle {
    // SAFETY: the same.
    unsafe { text.name() }
}

unsafe extern "C" fn domain<M: Message>(name: M) -> &'static Handle {
    // SAFETY: the same.
    unsafe { name.name() }
}
