//! CUDA, through CUPTI. Its callbacks give each launch's stack, and its activity records the work on
//! the device. A correlation id joins the two, and all the work of a graph has its launch's.

mod cupti;

use core::ffi::{CStr, c_void};
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use farprof_shm::gpu::{Status, kind, task};
use farprof_shm::kernel::{self, monotonic};

use self::cupti::{Call, Cupti, Kernel, Transfer};
use crate::c;
use crate::report::{self, Text};

const ACTIVITIES: [u32; 4] = [cupti::CONCURRENT_KERNEL, cupti::MEMCPY, cupti::MEMCPY_PEER, cupti::MEMSET];
/// CUDA 13.5 has under 900 in either API.
const MAX_CALLBACKS: u32 = 2048;
/// About a thousand kernels. CUPTI holds a buffer back while any work in it is unfinished.
const BUFFER_BYTES: usize = 256 << 10;
const FLUSH_MICROSECONDS: u32 = 100_000;

/// Written once, before [`SUBSCRIBER`] and before CUPTI has any of our callbacks.
static mut CUPTI: MaybeUninit<Cupti> = MaybeUninit::uninit();
/// Zero unless we have CUPTI.
static SUBSCRIBER: AtomicUsize = AtomicUsize::new(0);
static PID: AtomicU32 = AtomicU32::new(0);
static IS_FLUSHING: AtomicBool = AtomicBool::new(false);
static PROGRAM_WANTS_CUPTI: AtomicBool = AtomicBool::new(false);
/// The correlation ids of the latest launches. A call of the runtime and the driver's call within it share one.
static LATEST: [AtomicU32; 256] = [const { AtomicU32::new(0) }; 256];

fn api() -> Cupti {
    // SAFETY: only what CUPTI calls, or what has seen a subscriber, comes here.
    unsafe { (&raw const CUPTI).read().assume_init() }
}

/// The driver calls it from `cuInit`, since `CUDA_INJECTION64_PATH` names this library.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> i32 {
    // A status of no loss shows whether anyone listens.
    if PID.swap(kernel::pid(), SeqCst) == 0 && report::connect() && report::status(Status::Dropped, 0) {
        let (status, detail) = match cupti::loaded() {
            _ if PROGRAM_WANTS_CUPTI.load(SeqCst) => (Status::OtherSubscriber, 0),
            Some(library) => start(library),
            None => start_any(),
        };
        report::status(status, detail.into());
    }
    1
}

fn start_any() -> (Status, u32) {
    let mut first = None;
    for library in cupti::installed() {
        match start(library) {
            outcome @ (Status::CudaStarted | Status::OtherSubscriber, _) => return outcome,
            failure => first = first.or(Some(failure)),
        }
    }
    first.unwrap_or((Status::NoCupti, 0))
}

fn start(library: *mut c_void) -> (Status, u32) {
    let version = match cupti::version(library) {
        Ok(version) => version,
        Err(error) => return (Status::CuptiFailed, error),
    };
    let Some(cupti) = Cupti::of(library).filter(|_| cupti::is_known(version)) else {
        return (Status::UnknownCupti, version);
    };
    let mut subscriber = 0;
    let succeed = |result| if result == 0 { Ok(()) } else { Err(result) };
    // SAFETY: no callback is enabled yet, and these calls follow CUPTI's headers.
    unsafe {
        match (cupti.subscribe)(&mut subscriber, on_call, 0) {
            0 => CUPTI = MaybeUninit::new(cupti),
            cupti::MULTIPLE_SUBSCRIBERS => return (Status::OtherSubscriber, 0),
            error => return (Status::CuptiFailed, error),
        }
        SUBSCRIBER.store(subscriber, Release);
        let started = succeed((cupti.register_clock)(clock))
            .and_then(|()| succeed((cupti.register_buffers)(give_buffer, take_buffer)))
            .and_then(|()| ACTIVITIES.into_iter().try_for_each(|kind| succeed((cupti.enable)(kind))));
        if let Err(error) = started {
            stop();
            return (Status::CuptiFailed, error);
        }
        // By name, so that a later release's new ways to launch are covered.
        for (domain, id) in [cupti::DRIVER_API, cupti::RUNTIME_API]
            .into_iter()
            .flat_map(|domain| (1..MAX_CALLBACKS).map(move |id| (domain, id)))
        {
            let mut name = core::ptr::null();
            if (cupti.callback_name)(domain, id, &mut name) == 0
                && !name.is_null()
                && role(CStr::from_ptr(name)).is_some()
            {
                (cupti.enable_callback)(1, subscriber, domain, id);
            }
        }
    }
    c::at_exit(at_exit);
    c::start_thread(flush_now_and_then);
    (Status::CudaStarted, version)
}

extern "C" fn clock() -> u64 {
    monotonic()
}

#[derive(PartialEq, Eq)]
enum Role {
    Launch,
    Synchronize,
}

fn role(function: &CStr) -> Option<Role> {
    let name = function.to_bytes();
    let name = name.strip_prefix(b"cuda").or(name.strip_prefix(b"cu"))?;
    let starts = |starts: &[&[u8]]| starts.iter().any(|start| name.starts_with(start));
    if starts(&[b"Launch", b"GraphLaunch", b"Memcpy", b"Memset"]) {
        return (!starts(&[b"LaunchHostFunc"])).then_some(Role::Launch);
    }
    let waits: [&[u8]; 5] = [
        b"StreamSynchronize",
        b"EventSynchronize",
        b"CtxSynchronize",
        b"DeviceSynchronize",
        b"ThreadSynchronize",
    ];
    starts(&waits).then_some(Role::Synchronize)
}

unsafe extern "C" fn on_call(_: usize, _domain: u32, _id: u32, call: &Call) {
    // SAFETY: CUPTI gives a function's name, and a word of ours for the length of the call.
    let (role, scratch) = unsafe { (role(CStr::from_ptr(call.function)), call.scratch.as_mut()) };
    let is_new = || {
        LATEST[call.correlation as usize % LATEST.len()].swap(call.correlation, Relaxed) != call.correlation
    };
    match (role, scratch, call.site == cupti::API_ENTER) {
        (Some(Role::Launch), _, true) if is_new() => {
            let now = monotonic();
            report::write_with_stack(&[kind::LAUNCH, call.correlation.into(), now, now]);
        }
        (Some(Role::Synchronize), Some(begin), true) => *begin = monotonic(),
        (Some(Role::Synchronize), Some(begin), false) => {
            _ = report::write_with_stack(&[kind::SYNCHRONIZE, *begin, monotonic()])
        }
        _ => {}
    }
}

extern "C" fn give_buffer(buffer: &mut *mut u8, size: &mut usize, max_records: &mut usize) {
    *buffer = c::malloc(BUFFER_BYTES).cast();
    (*size, *max_records) = (if buffer.is_null() { 0 } else { BUFFER_BYTES }, 0);
}

unsafe extern "C" fn take_buffer(context: usize, stream: u32, buffer: *mut u8, _size: usize, used: usize) {
    let (mut record, mut dropped) = (core::ptr::null(), 0);
    // SAFETY: it is one of our buffers, and each record starts with its kind.
    unsafe {
        while used > 0 && (api().next_record)(buffer, used, &mut record) == 0 {
            match *record {
                cupti::CONCURRENT_KERNEL => {
                    let Kernel { start, end, device, stream, correlation, name, .. } =
                        *record.cast::<Kernel>();
                    let name = name.as_ref().map_or(0, |name| report::name(CStr::from_ptr(name).to_bytes()));
                    report::write(&[
                        kind::WORK,
                        correlation.into(),
                        queue(device, stream),
                        name,
                        0,
                        start,
                        end,
                    ]);
                }
                activity @ (cupti::MEMCPY | cupti::MEMCPY_PEER | cupti::MEMSET) => {
                    let Transfer { direction, bytes, start, end, device, stream, ids, .. } =
                        *record.cast::<Transfer>();
                    let name = report::name(
                        if activity == cupti::MEMSET { task::FILL } else { copy(direction) }.as_bytes(),
                    );
                    let correlation = ids[if activity == cupti::MEMCPY_PEER { 4 } else { 0 }];
                    report::write(&[
                        kind::WORK,
                        correlation.into(),
                        queue(device, stream),
                        name,
                        bytes,
                        start,
                        end,
                    ]);
                }
                _ => {}
            }
        }
        (api().dropped)(context, stream, &mut dropped);
        c::free(buffer.cast());
    }
    if dropped > 0 {
        report::status(Status::Dropped, dropped as u64);
    }
}

/// From `CUpti_ActivityMemcpyKind`, in which an array is memory on the device too.
fn copy(direction: u8) -> &'static str {
    match direction {
        1 | 3 => task::HOST_TO_DEVICE,
        2 | 4 => task::DEVICE_TO_HOST,
        5..=8 => task::DEVICE_TO_DEVICE,
        9 => task::HOST_TO_HOST,
        10 => task::PEER_TO_PEER,
        _ => task::COPY,
    }
}

fn queue(device: u32, stream: u32) -> u64 {
    let key = report::mix(report::mix(PID.load(Relaxed).into(), device.into()), stream.into());
    report::once(key, || {
        // A process numbers only the devices that it may see, so two could give one number to different GPUs.
        let visible = c::variable(c"CUDA_VISIBLE_DEVICES")
            .and_then(|list| list.split(|byte| *byte == b',').nth(device as usize));
        let digits = [b'0' + (device / 10 % 10) as u8, b'0' + (device % 10) as u8];
        let name = Text::of(&[b"GPU ", visible.unwrap_or(&digits[usize::from(device < 10)..])]);
        report::write(&[kind::QUEUE, key, device.into(), report::name(name.bytes()), stream.into()])
    });
    key
}

/// CUPTI by itself hands over only full buffers, so a program that is killed would lose its last work.
extern "C" fn flush_now_and_then() -> usize {
    loop {
        c::usleep(FLUSH_MICROSECONDS);
        IS_FLUSHING.store(true, SeqCst);
        let is_ours = SUBSCRIBER.load(SeqCst) != 0;
        if is_ours {
            // SAFETY: CUPTI allows this from any thread.
            unsafe { (api().flush)(0) };
        }
        IS_FLUSHING.store(false, SeqCst);
        if !is_ours {
            return 0;
        }
    }
}

/// Takes what CUPTI holds, and ends our thread's use of it. Gives the subscriber, if we had one.
fn flush_for_good() -> Option<usize> {
    // A forked child has neither that thread nor CUPTI's.
    (PID.load(Acquire) == kernel::pid()).then_some(())?;
    let subscriber = Some(SUBSCRIBER.swap(0, SeqCst)).filter(|subscriber| *subscriber != 0)?;
    (0..1000).take_while(|_| IS_FLUSHING.load(SeqCst)).for_each(|_| _ = c::usleep(1000));
    // SAFETY: CUPTI's header asks for this at the end of a session.
    unsafe { (api().flush)(cupti::FLUSH_FORCED) };
    Some(subscriber)
}

extern "C" fn at_exit() {
    if flush_for_good().is_some() {
        report::status(Status::CudaFlushed, 0);
    }
}

/// Leaves CUPTI as if we had never had it. Returns whether we did.
fn stop() -> bool {
    let Some(subscriber) = flush_for_good() else { return false };
    // SAFETY: it is our subscriber. The last flush takes what came meanwhile, which is in our buffers.
    unsafe {
        ACTIVITIES.into_iter().for_each(|kind| _ = (api().disable)(kind));
        (api().flush)(cupti::FLUSH_FORCED);
        (api().unsubscribe)(subscriber);
    }
    true
}

/// CUPTI serves one client. So when the program starts a profiler of its own, we make way for it.
///
/// # Safety
/// `name` is a function of CUPTI's with these arguments, or fewer.
unsafe fn make_way(name: &CStr, arguments: [usize; 4]) -> u32 {
    PROGRAM_WANTS_CUPTI.store(true, SeqCst);
    if stop() {
        report::status(Status::OtherSubscriber, 0);
    }
    const RTLD_NEXT: *mut c_void = usize::MAX as _;
    let Some(function) = c::symbol(cupti::loaded().unwrap_or(RTLD_NEXT), name) else {
        return cupti::NOT_INITIALIZED;
    };
    let [a, b, c, d] = arguments;
    // SAFETY: as the caller says.
    unsafe {
        core::mem::transmute::<*mut c_void, unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(function)(
            a, b, c, d,
        )
    }
}

macro_rules! starters {
    ($($function:ident = $name:literal,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(a: usize, b: usize, c: usize, d: usize) -> u32 {
            // SAFETY: the program's own arguments. Registers that it did not set are passed on, and ignored.
            unsafe { make_way($name, [a, b, c, d]) }
        }
    )*};
}

starters! {
    cuptiSubscribe = c"cuptiSubscribe",
    cuptiSubscribe_v2 = c"cuptiSubscribe_v2",
    cuptiActivityRegisterCallbacks = c"cuptiActivityRegisterCallbacks",
    cuptiActivityRegisterCallbacks_v2 = c"cuptiActivityRegisterCallbacks_v2",
    cuptiActivityRegisterTimestampCallback = c"cuptiActivityRegisterTimestampCallback",
    cuptiActivityEnable = c"cuptiActivityEnable",
}
