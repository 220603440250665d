//! The OpenCL layer. The loader sends every call through it, whatever the vendor's driver.
//!
//! It turns profiling on in each queue, and reads each command's times when its event completes.
//! All arguments of the calls that it wraps are integers or pointers, so they pass as words.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use farprof_shm::gpu::{MAX_NAME_BYTES, OPENCL_LAUNCH, Status, kind, task};
use farprof_shm::kernel::{self, monotonic};

use crate::{c, report};

/// Places in `cl_icd_dispatch`.
mod slot {
    pub const GET_DEVICE_INFO: usize = 3;
    pub const CREATE_QUEUE: usize = 9;
    pub const GET_IMAGE_INFO: usize = 21;
    pub const GET_KERNEL_INFO: usize = 39;
    pub const WAIT_FOR_EVENTS: usize = 41;
    pub const RETAIN_EVENT: usize = 43;
    pub const RELEASE_EVENT: usize = 44;
    pub const GET_EVENT_PROFILING_INFO: usize = 45;
    pub const FINISH: usize = 47;
    pub const SET_EVENT_CALLBACK: usize = 81;
    pub const CREATE_QUEUE_WITH_PROPERTIES: usize = 123;
    /// As of OpenCL 3.0.
    pub const COUNT: usize = 149;
}

const INVALID_VALUE: i32 = -30;
const LAYER_API_VERSION: u32 = 0x4240;
const DEVICE_NAME: usize = 0x102b;
const QUEUE_PROPERTIES: u64 = 0x1093;
const QUEUE_PROFILING_ENABLE: u64 = 1 << 1;
const IMAGE_ELEMENT_SIZE: usize = 0x1111;
const KERNEL_FUNCTION_NAME: usize = 0x1190;
/// When a command was queued, started and ended.
const PROFILING_TIMES: [usize; 3] = [0x1280, 0x1282, 0x1283];
const COMPLETE: usize = 0;
/// At exit, callbacks are waited for until none has come for this many milliseconds.
const PATIENCE: u32 = 50;

/// The functions of the next layer, and ours.
static NEXT: [AtomicUsize; slot::COUNT] = [const { AtomicUsize::new(0) }; slot::COUNT];
static OWN: [AtomicUsize; slot::COUNT] = [const { AtomicUsize::new(0) }; slot::COUNT];
static LAUNCHES: AtomicU64 = AtomicU64::new(0);
static OUTSTANDING: AtomicU64 = AtomicU64::new(0);
static HAS_QUEUE: AtomicBool = AtomicBool::new(false);
static PID: AtomicU32 = AtomicU32::new(0);

/// Calls the next layer. The result is a pointer, or an error code in its low half.
macro_rules! next {
    ($slot:expr $(, $argument:expr)*) => {{
        let function = NEXT[$slot].load(Relaxed);
        core::mem::transmute::<usize, unsafe extern "C" fn($(next!(@word $argument)),*) -> usize>(function)($($argument),*)
    }};
    (@word $argument:expr) => { usize };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clGetLayerInfo(
    name: u32,
    size: usize,
    value: *mut u32,
    size_out: Option<&mut usize>,
) -> i32 {
    if name != LAYER_API_VERSION || !value.is_null() && size < 4 {
        return INVALID_VALUE;
    }
    // SAFETY: it has room for four bytes.
    if let Some(value) = unsafe { value.as_mut() } {
        *value = 100;
    }
    size_out.into_iter().for_each(|size| *size = 4);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayer(
    length: u32,
    next: *const usize,
    length_out: &mut u32,
    own: &mut usize,
) -> i32 {
    // A process can hold two loaders, and the tables serve one.
    if (length as usize) < slot::COUNT
        || PID.swap(kernel::pid(), SeqCst) != 0
        || !report::connect()
        || !report::status(Status::OpenClStarted, 0)
    {
        return INVALID_VALUE;
    }
    for (index, entries) in NEXT.iter().zip(&OWN).enumerate() {
        // SAFETY: the loader's table is that long.
        let function = unsafe { next.add(index).read() };
        entries.0.store(function, Relaxed);
        entries.1.store(function, Relaxed);
    }
    let others = [
        (slot::CREATE_QUEUE, create_queue as *const ()),
        (slot::CREATE_QUEUE_WITH_PROPERTIES, create_queue_with_properties as _),
        (slot::FINISH, finish as _),
        (slot::WAIT_FOR_EVENTS, wait_for_events as _),
    ];
    for (index, function) in others.iter().chain(COMMANDS) {
        OWN[*index].store(*function as usize, Relaxed);
    }
    (*length_out, *own) = (slot::COUNT as u32, OWN.as_ptr() as usize);
    0
}

/// # Safety
/// `object` is valid, and `slot` has its `clGet...Info`.
unsafe fn info(slot: usize, object: usize, what: usize, value: &mut [u8]) -> Option<usize> {
    let mut size = 0_usize;
    // SAFETY: as the caller says.
    let error = unsafe {
        next!(slot, object, what, value.len(), value.as_mut_ptr() as usize, &raw mut size as usize)
    };
    (error as i32 == 0).then_some(size.min(value.len()))
}

/// # Safety
/// As for [`info`].
unsafe fn number(slot: usize, object: usize, what: usize) -> Option<u64> {
    let mut bytes = [0; 8];
    // SAFETY: as the caller says.
    unsafe { info(slot, object, what, &mut bytes) }.map(|_| u64::from_ne_bytes(bytes))
}

/// # Safety
/// As for [`info`].
unsafe fn name(slot: usize, object: usize, what: usize) -> u64 {
    let read = |room: &mut [u8]| {
        // SAFETY: as the caller says.
        unsafe { info(slot, object, what, room) }.map(|size| report::name(&room[..size.saturating_sub(1)]))
    };
    // SYCL's kernels have long mangled names, but clearing room for one would slow every launch.
    read(&mut [0; 128]).or_else(|| read_long(&read)).unwrap_or(0)
}

#[inline(never)]
fn read_long(read: &dyn Fn(&mut [u8]) -> Option<u64>) -> Option<u64> {
    read(&mut [0; MAX_NAME_BYTES])
}

fn defined(queue: usize, device: usize) -> usize {
    if queue != 0 {
        // SAFETY: the driver has just made a queue on it.
        let name = unsafe { name(slot::GET_DEVICE_INFO, device, DEVICE_NAME) };
        report::write(&[kind::QUEUE, queue as u64, device as u64, name]);
        if !HAS_QUEUE.swap(true, Relaxed) {
            c::at_exit(wait_for_callbacks);
        }
    }
    queue
}

unsafe extern "C" fn create_queue(context: usize, device: usize, flags: usize, error: usize) -> usize {
    // SAFETY: the program's own arguments. Every device must allow profiling.
    let queue =
        unsafe { next!(slot::CREATE_QUEUE, context, device, flags | QUEUE_PROFILING_ENABLE as usize, error) };
    defined(queue, device)
}

unsafe extern "C" fn create_queue_with_properties(
    context: usize,
    device: usize,
    given: *const u64,
    error: usize,
) -> usize {
    let (mut pairs, mut count) = ([[0; 2]; 16], 0);
    // SAFETY: the list has names and values, and ends with a zero.
    unsafe {
        while count < pairs.len() - 1 && !given.is_null() && *given.add(2 * count) != 0 {
            pairs[count] = *given.add(2 * count).cast();
            count += 1;
        }
        let place = pairs.iter().position(|pair| [0, QUEUE_PROPERTIES].contains(&pair[0])).unwrap_or(0);
        pairs[place] = [QUEUE_PROPERTIES, pairs[place][1] | QUEUE_PROFILING_ENABLE];
        let list = if count < pairs.len() - 1 { pairs.as_ptr().cast() } else { given };
        defined(next!(slot::CREATE_QUEUE_WITH_PROPERTIES, context, device, list as usize, error), device)
    }
}

#[inline]
fn synchronize(wait: impl FnOnce() -> usize) -> usize {
    let (begin, result) = (monotonic(), wait());
    report::write_with_stack(&[kind::SYNCHRONIZE, begin, monotonic()]);
    result
}

unsafe extern "C" fn finish(queue: usize) -> usize {
    // SAFETY: the program's own argument.
    synchronize(|| unsafe { next!(slot::FINISH, queue) })
}

unsafe extern "C" fn wait_for_events(count: usize, events: usize) -> usize {
    // SAFETY: the program's own arguments.
    synchronize(|| unsafe { next!(slot::WAIT_FOR_EVENTS, count, events) })
}

/// `enqueue` takes where to put the command's event. `describe` gives its name and bytes, and runs only
/// once the driver has accepted the arguments.
///
/// # Safety
/// `wanted` is null, or where the program wants the event.
#[inline]
unsafe fn command(
    queue: usize,
    wanted: usize,
    enqueue: impl FnOnce(usize) -> usize,
    describe: impl FnOnce() -> (u64, usize),
) -> usize {
    let (mut event, before) = (0_usize, monotonic());
    let result = enqueue(&raw mut event as usize);
    if event == 0 {
        return result;
    }
    let id = OPENCL_LAUNCH | LAUNCHES.fetch_add(1, Relaxed);
    let is_heard = report::write_with_stack(&[kind::LAUNCH, id, before, monotonic()]);
    // SAFETY: the event is valid until the reference that we hold is released. The block has four words.
    unsafe {
        if let Some(wanted) = (wanted as *mut usize).as_mut() {
            next!(slot::RETAIN_EVENT, event);
            *wanted = event;
        }
        let work = if is_heard {
            c::malloc(size_of::<[u64; 4]>()).cast::<[u64; 4]>()
        } else {
            core::ptr::null_mut()
        };
        if work.is_null() {
            next!(slot::RELEASE_EVENT, event);
            return result;
        }
        let (name, bytes) = describe();
        work.write([id, queue as u64, name, bytes as u64]);
        OUTSTANDING.fetch_add(1, Relaxed);
        if next!(slot::SET_EVENT_CALLBACK, event, COMPLETE, completed as *const () as usize, work as usize)
            as i32
            != 0
        {
            completed(event, INVALID_VALUE, work);
        }
    }
    result
}

unsafe extern "C" fn completed(event: usize, error: i32, work: *mut [u64; 4]) {
    // SAFETY: these are the event and the block that `command` left for it.
    unsafe {
        let [id, queue, name, bytes] = work.read();
        match PROFILING_TIMES
            .map(|what| number(slot::GET_EVENT_PROFILING_INFO, event, what).filter(|_| error == 0))
        {
            [Some(queued), Some(start), Some(end)] => {
                report::write(&[kind::WORK, id, queue, name, bytes, start, end, queued])
            }
            // The collector counts it, as work with no times.
            _ => report::write(&[kind::WORK, id, queue, name, bytes, 0, 0, 0]),
        };
        c::free(work.cast());
        next!(slot::RELEASE_EVENT, event);
    }
    OUTSTANDING.fetch_sub(1, Relaxed);
}

/// A driver may run an event's callbacks after it has let the program's last wait return.
extern "C" fn wait_for_callbacks() {
    let (mut fewest, mut naps) = (u64::MAX, 0);
    while let outstanding @ 1.. = OUTSTANDING.load(Relaxed)
        && naps < PATIENCE
        && PID.load(Relaxed) == kernel::pid()
    {
        naps += u32::from(outstanding >= fewest);
        fewest = fewest.min(outstanding);
        c::usleep(1000);
    }
}

/// # Safety
/// `region` points at three sizes.
unsafe fn volume(region: usize) -> usize {
    // SAFETY: as the caller says.
    unsafe { *(region as *const [usize; 3]) }.into_iter().fold(1, usize::saturating_mul)
}

/// # Safety
/// As for [`volume`], and the image is valid.
unsafe fn pixels(image: usize, region: usize) -> usize {
    // SAFETY: as the caller says.
    unsafe {
        volume(region)
            .saturating_mul(number(slot::GET_IMAGE_INFO, image, IMAGE_ELEMENT_SIZE).unwrap_or(0) as usize)
    }
}

fn moves(task: &str, bytes: usize) -> (u64, usize) {
    (report::name(task.as_bytes()), bytes)
}

/// Each has its slot, its arguments between the queue and the wait list, any after the event, and its work.
macro_rules! commands {
    ($($slot:literal ($($before:ident)*) $(+ $after:ident)? => $work:expr;)*) => {
        const COMMANDS: &[(usize, *const ())] = &[$(($slot, {
            unsafe extern "C" fn wrapper(queue: usize, $($before: usize,)* count: usize, waits: usize, event: usize $(, $after: usize)?) -> usize {
                // SAFETY: the program's own arguments, which the driver checks before `$work` uses them.
                unsafe { command(queue, event, |event| next!($slot, queue, $($before,)* count, waits, event $(, $after)?), || $work) }
            }
            wrapper as *const ()
        }),)*];
    };
}

commands! {
    // clEnqueueReadBuffer, WriteBuffer, CopyBuffer and FillBuffer
    48 (buffer blocks offset size host) => moves(task::DEVICE_TO_HOST, size);
    49 (buffer blocks offset size host) => moves(task::HOST_TO_DEVICE, size);
    50 (from to from_offset to_offset size) => moves(task::DEVICE_TO_DEVICE, size);
    102 (buffer pattern pattern_size offset size) => moves(task::FILL, size);
    // clEnqueueReadBufferRect, WriteBufferRect and CopyBufferRect
    86 (buffer blocks origin host_origin region row slice host_row host_slice host) => moves(task::DEVICE_TO_HOST, volume(region));
    87 (buffer blocks origin host_origin region row slice host_row host_slice host) => moves(task::HOST_TO_DEVICE, volume(region));
    88 (from to origin to_origin region row slice to_row to_slice) => moves(task::DEVICE_TO_DEVICE, volume(region));
    // clEnqueueReadImage, WriteImage, CopyImage, CopyImageToBuffer, CopyBufferToImage and FillImage
    51 (image blocks origin region row slice host) => moves(task::DEVICE_TO_HOST, pixels(image, region));
    52 (image blocks origin region row slice host) => moves(task::HOST_TO_DEVICE, pixels(image, region));
    53 (image to origin to_origin region) => moves(task::DEVICE_TO_DEVICE, pixels(image, region));
    54 (image to origin region to_offset) => moves(task::DEVICE_TO_DEVICE, pixels(image, region));
    55 (from image offset origin region) => moves(task::DEVICE_TO_DEVICE, pixels(image, region));
    103 (image color origin region) => moves(task::FILL, pixels(image, region));
    // clEnqueueMapBuffer, MapImage, UnmapMemObject and MigrateMemObjects
    56 (buffer blocks flags offset size) + error => moves(task::MAP, size);
    57 (image blocks flags origin region row slice) + error => moves(task::MAP, pixels(image, region));
    58 (object host) => moves(task::UNMAP, 0);
    104 (objects list flags) => moves(task::MIGRATE, 0);
    // clEnqueueNDRangeKernel, Task and NativeKernel
    59 (kernel dimensions offset global local) => (name(slot::GET_KERNEL_INFO, kernel, KERNEL_FUNCTION_NAME), 0);
    60 (kernel) => (name(slot::GET_KERNEL_INFO, kernel, KERNEL_FUNCTION_NAME), 0);
    61 (function arguments size objects list places) => moves(task::NATIVE_KERNEL, 0);
    // clEnqueueSVMMemcpy, SVMMemFill, SVMMap, SVMUnmap and SVMMigrateMem
    129 (blocks to from size) => moves(task::COPY, size);
    130 (to pattern pattern_size size) => moves(task::FILL, size);
    131 (blocks flags start size) => moves(task::MAP, size);
    132 (start) => moves(task::UNMAP, 0);
    139 (pointers list sizes flags) => moves(task::MIGRATE, 0);
}
