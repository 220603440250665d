//! The ITT functions that are recorded. Their signatures are those of `ittnotify.h`.

use core::ffi::{CStr, c_char, c_int, c_void};

use farprof_shm::itt::{MAX_DEPTH, Request, Span, kind, stamp};

use crate::names::{self, Domain, Handle};
use crate::thread::{Thread, now, with_thread};

/// `__itt_collection_scope_host`.
const HOST_SCOPE: c_int = 1;
/// `__itt_timestamp_none`.
const NO_TIME: u64 = u64::MAX;

/// `__itt_id`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Id([u64; 3]);

pub fn function(name: &[u8]) -> Option<*mut c_void> {
    Some(match name.strip_prefix(b"__itt_")? {
        b"domain_create" => domain_create as _,
        b"string_handle_create" => string_handle_create as _,
        b"task_begin" => task_begin as _,
        b"task_begin_fn" => task_begin_fn as _,
        b"task_end" => task_end as _,
        b"task_begin_overlapped" => task_begin_overlapped as _,
        b"task_end_overlapped" => task_end_overlapped as _,
        b"frame_begin_v3" => frame_begin as _,
        b"frame_end_v3" => frame_end as _,
        b"frame_submit_v3" => frame_submit as _,
        b"get_timestamp" => get_timestamp as _,
        b"event_create" => event_create as _,
        b"event_start" => event_start as _,
        b"event_end" => event_end as _,
        b"marker" => marker as _,
        b"thread_set_name" => thread_set_name as _,
        b"pause" => pause as _,
        b"resume" => resume as _,
        b"pause_scoped" => pause_scoped as _,
        b"resume_scoped" => resume_scoped as _,
        b"detach" => detach as _,
        _ => return crate::counters::function(name).or_else(|| crate::ignored::function(name)),
    })
}

unsafe extern "C" fn domain_create(name: *const c_char) -> Option<&'static Domain> {
    // SAFETY: a name ends with a zero.
    (!name.is_null()).then(|| names::at(names::intern(unsafe { CStr::from_ptr(name) }.to_bytes())))
}

unsafe extern "C" fn string_handle_create(name: *const c_char) -> Option<&'static Handle> {
    // SAFETY: the same.
    unsafe { domain_create(name) }.map(|domain| &domain.handle)
}

/// The macros of C test this themselves, but other languages' bindings do not.
#[inline]
fn enabled(domain: Option<&Domain>) -> Option<&Domain> {
    domain.filter(|domain| domain.is_enabled())
}

extern "C" fn task_begin(domain: Option<&Domain>, _: Id, _: Id, name: Option<&Handle>) {
    let Some(domain) = enabled(domain) else { return };
    with_thread(|thread| begin_nested(thread, name.unwrap_or(&domain.handle), Some(&domain.handle)));
}

#[inline]
pub fn begin_nested(thread: &mut Thread, name: &Handle, domain: Option<&Handle>) {
    if thread.depth < MAX_DEPTH {
        let name = name.id(thread);
        let domain = domain.map_or(0, |domain| domain.id(thread));
        thread.write(kind::BEGIN_NESTED, stamp(name, thread.depth), [now(), domain.into()]);
    }
    thread.depth = thread.depth.saturating_add(1);
}

/// The task takes its domain's name.
extern "C" fn task_begin_fn(domain: Option<&Domain>, id: Id, parent: Id, _: *const c_void) {
    task_begin(domain, id, parent, None);
}

extern "C" fn task_end(domain: Option<&Domain>) {
    let Some(_) = enabled(domain) else { return };
    with_thread(end_nested);
}

#[inline]
pub fn end_nested(thread: &mut Thread) {
    let Some(depth) = thread.depth.checked_sub(1) else { return };
    thread.depth = depth;
    if depth < MAX_DEPTH {
        thread.write(kind::END_NESTED, stamp(0, depth), [now()]);
    }
}

/// The start or end of a span that need not nest. `owner` and `id` tell it from the others.
fn edge(kind: u8, span: Span, owner: &Handle, id: Id, name: Option<&Handle>, time: u64) {
    with_thread(|thread| {
        let owner = owner.id(thread);
        let mix = |key: u64, word: u64| (key.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let key = [owner.into()].into_iter().chain(id.0).fold(0, mix);
        let name = name.map_or(owner, |name| name.id(thread));
        let is_live = span != Span::Event && id.0[0] != NO_TIME;
        thread.write(kind, stamp(name, span as u32), [time, key, if is_live { owner.into() } else { 0 }]);
    });
}

fn edge_in(domain: Option<&Domain>, kind: u8, span: Span, id: Option<&Id>, name: Option<&Handle>, time: u64) {
    if let Some(domain) = enabled(domain) {
        edge(kind, span, &domain.handle, id.copied().unwrap_or_default(), name, time);
    }
}

extern "C" fn task_begin_overlapped(domain: Option<&Domain>, id: Id, _: Id, name: Option<&Handle>) {
    edge_in(domain, kind::BEGIN, Span::Task, Some(&id), name, now());
}

extern "C" fn task_end_overlapped(domain: Option<&Domain>, id: Id) {
    edge_in(domain, kind::END, Span::Task, Some(&id), None, now());
}

extern "C" fn frame_begin(domain: Option<&Domain>, id: Option<&Id>) {
    edge_in(domain, kind::BEGIN, Span::Frame, id, None, now());
}

extern "C" fn frame_end(domain: Option<&Domain>, id: Option<&Id>) {
    edge_in(domain, kind::END, Span::Frame, id, None, now());
}

extern "C" fn frame_submit(domain: Option<&Domain>, _: Option<&Id>, begin: u64, end: u64) {
    // An id that no open frame has.
    let id = Id([NO_TIME, begin, end]);
    edge_in(domain, kind::BEGIN, Span::Frame, Some(&id), None, begin);
    edge_in(domain, kind::END, Span::Frame, Some(&id), None, if end == NO_TIME { now() } else { end });
}

extern "C" fn get_timestamp() -> u64 {
    now()
}

unsafe extern "C" fn event_create(name: *const u8, length: c_int) -> c_int {
    let Some(length) = usize::try_from(length).ok().filter(|_| !name.is_null()) else { return 0 };
    // SAFETY: the name has that many bytes, or ends with a zero before.
    let name = unsafe {
        core::slice::from_raw_parts(name, (0..length).take_while(|at| *name.add(*at) != 0).count())
    };
    names::intern(name) as c_int + 1
}

fn event_edge(kind: u8, event: c_int) -> c_int {
    if event > 0 {
        edge(kind, Span::Event, &names::at(event as usize - 1).handle, Id::default(), None, now());
    }
    0
}

extern "C" fn event_start(event: c_int) -> c_int {
    event_edge(kind::BEGIN, event)
}

extern "C" fn event_end(event: c_int) -> c_int {
    event_edge(kind::END, event)
}

extern "C" fn marker(domain: Option<&Domain>, _: Id, name: Option<&Handle>, _scope: c_int) {
    let Some(domain) = enabled(domain) else { return };
    with_thread(|thread| {
        let name = name.unwrap_or(&domain.handle).id(thread);
        thread.write(kind::MARK, stamp(name, 0), [now()]);
    });
}

unsafe extern "C" fn thread_set_name(name: *const c_char) {
    // SAFETY: a name ends with a zero.
    let Some(name) = (unsafe { string_handle_create(name) }) else { return };
    with_thread(|thread| {
        let name = name.id(thread);
        thread.write(kind::THREAD_NAME, stamp(name, 0), []);
    });
}

extern "C" fn pause() {
    with_thread(|thread| thread.request(Request::Pause));
}

extern "C" fn resume() {
    with_thread(|thread| thread.request(Request::Resume));
}

extern "C" fn detach() {
    with_thread(|thread| thread.request(Request::Detach));
}

extern "C" fn pause_scoped(scope: c_int) {
    if scope & HOST_SCOPE != 0 {
        pause();
    }
}

extern "C" fn resume_scoped(scope: c_int) {
    if scope & HOST_SCOPE != 0 {
        resume();
    }
}
