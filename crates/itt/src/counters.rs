//! ITT's counters. The collector keeps their values, so a change is one record.

use core::ffi::{CStr, c_char, c_int, c_void};

use farprof_shm::itt::{MAX_NAME_BYTES, kind, stamp};

use crate::names::{self, Domain, Handle};
use crate::thread::{now, with_thread};

/// `__itt_metadata_u64`.
const DEFAULT_TYPE: c_int = 1;

/// The start of `__itt_counter_info_t`. The stub makes these itself, before it has loaded us.
#[repr(C)]
struct StubCounter {
    name: *const c_char,
    wide_name: usize,
    domain: *const c_char,
    wide_domain: usize,
    value_type: c_int,
}

/// `__itt_counter`: the address of a [`StubCounter`], or else an odd number with a name's slot and a type.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Counter(usize);

pub fn function(name: &[u8]) -> Option<*mut c_void> {
    Some(match name.strip_prefix(b"__itt_counter_")? {
        b"create" => create as _,
        b"create_typed" => create_typed as _,
        b"create_v3" => create_in as _,
        b"inc" => step::<1> as _,
        b"dec" => step::<-1> as _,
        b"inc_delta" => add::<1> as _,
        b"dec_delta" => add::<-1> as _,
        b"inc_v3" => step_named::<1> as _,
        b"dec_v3" => step_named::<-1> as _,
        b"inc_delta_v3" => add_named::<1> as _,
        b"dec_delta_v3" => add_named::<-1> as _,
        b"set_value" | b"set_value_v3" => set as _,
        b"set_value_ex" => set_with_clock as _,
        _ => return None,
    })
}

/// # Safety
/// `text` is null, or ends with a zero.
unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: as the caller says.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

impl Counter {
    /// It is called `DOMAIN.NAME`.
    fn new(domain: &[u8], name: &[u8], value_type: c_int) -> Self {
        let (mut text, dot) = ([0; MAX_NAME_BYTES], if domain.is_empty() { &b""[..] } else { b"." });
        let length =
            text.iter_mut().zip(domain.iter().chain(dot).chain(name)).map(|(to, byte)| *to = *byte).count();
        Self(names::intern(&text[..length]) << 8 | (value_type as usize & 15) << 1 | 1)
    }

    /// Its name and its type.
    fn parts(self) -> Option<(&'static Handle, usize)> {
        let own = match self.0 & 1 {
            1 => self,
            // SAFETY: the stub never frees its counters while they are in use.
            _ => unsafe {
                let made = (self.0 as *const StubCounter).as_ref()?;
                Self::new(bytes(made.domain), bytes(made.name), made.value_type)
            },
        };
        Some((&names::at(own.0 >> 8).handle, own.0 >> 1 & 15))
    }
}

fn write(name: &Handle, is_change: bool, value: f64) {
    with_thread(|thread| {
        let name = name.id(thread);
        thread.write(kind::COUNTER, stamp(name, is_change.into()), [now(), value.to_bits()]);
    });
}

unsafe extern "C" fn create(name: *const c_char, domain: *const c_char) -> Counter {
    // SAFETY: the caller's promise is the same.
    unsafe { create_typed(name, domain, DEFAULT_TYPE) }
}

unsafe extern "C" fn create_typed(name: *const c_char, domain: *const c_char, value_type: c_int) -> Counter {
    // SAFETY: a name ends with a zero.
    unsafe { Counter::new(bytes(domain), bytes(name), value_type) }
}

unsafe extern "C" fn create_in(domain: Option<&Domain>, name: *const c_char, value_type: c_int) -> Counter {
    // SAFETY: a name ends with a zero.
    Counter::new(domain.map_or(&[], |domain| domain.handle.bytes()), unsafe { bytes(name) }, value_type)
}

extern "C" fn step<const SIGN: i8>(counter: Counter) {
    add::<SIGN>(counter, 1);
}

extern "C" fn add<const SIGN: i8>(counter: Counter, amount: u64) {
    if let Some((name, _)) = counter.parts() {
        write(name, true, f64::from(SIGN) * amount as f64);
    }
}

extern "C" fn step_named<const SIGN: i8>(domain: Option<&Domain>, name: Option<&Handle>) {
    add_named::<SIGN>(domain, name, 1);
}

extern "C" fn add_named<const SIGN: i8>(domain: Option<&Domain>, name: Option<&Handle>, amount: u64) {
    if let Some((domain, name)) = domain.filter(|domain| domain.is_enabled()).zip(name) {
        add::<SIGN>(Counter::new(domain.handle.bytes(), name.bytes(), DEFAULT_TYPE), amount);
    }
}

unsafe extern "C" fn set(counter: Counter, value: *const c_void) {
    let Some((name, value_type)) = counter.parts().filter(|_| !value.is_null()) else { return };
    // SAFETY: the value is of the counter's type, which is an `__itt_metadata_type`.
    let value = unsafe {
        match value_type {
            1 => value.cast::<u64>().read_unaligned() as f64,
            2 => value.cast::<i64>().read_unaligned() as f64,
            3 => value.cast::<u32>().read_unaligned().into(),
            4 => value.cast::<i32>().read_unaligned().into(),
            5 => value.cast::<u16>().read_unaligned().into(),
            6 => value.cast::<i16>().read_unaligned().into(),
            7 => value.cast::<f32>().read_unaligned().into(),
            8 => value.cast::<f64>().read_unaligned(),
            _ => return,
        }
    };
    write(name, false, value);
}

/// The value counts from now, since the program's own clocks are not known.
unsafe extern "C" fn set_with_clock(counter: Counter, _clock: usize, _time: u64, value: *const c_void) {
    // SAFETY: the caller's promise is the same.
    unsafe { set(counter, value) }
}
