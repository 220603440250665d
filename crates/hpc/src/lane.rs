//! The process's lane to the collector, and what each thread remembers.
//!
//! The threads share one lane under a lock. Only those that fork or call MPI write often, and a
//! lane for each would need a destructor, which not every C library offers to a process without threads.

use core::cell::{Cell, UnsafeCell};
use core::ffi::{CStr, c_char};
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use farprof_shm::hpc::{MAX_DEPTH, VARIABLE, kind};
use farprof_shm::itt::stamp;
use farprof_shm::kernel::{self, monotonic as now};
use farprof_shm::{Address, HEADER_BYTES, Patience, Shared, Writer, status};
use linux_raw_sys::general::{__NR_madvise, __NR_sched_yield, MADV_NOHUGEPAGE, MADV_WIPEONFORK};

use crate::hooks::Call;
use crate::openmp::{CpuClock, Member};
use crate::stack::{Readable, Stacks};

/// The holder of the lock may have been preempted, so a thread yields after this many tries.
const SPINS: u32 = 200;

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
}

/// The parts of the segment's [`Address`], read at the start since a program may clear its environment.
static ADDRESS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
static SHARED: AtomicPtr<Shared> = AtomicPtr::new(core::ptr::null_mut());
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(core::ptr::null_mut());
/// On kernels before 4.14, only the pid shows a fork.
static SURVIVES_FORK: AtomicBool = AtomicBool::new(false);

/// A mapping of its own, which a forked child finds all zeros.
struct Process {
    /// Zero until `lane` is set.
    pid: AtomicU32,
    is_locked: AtomicBool,
    lane: UnsafeCell<MaybeUninit<Option<Writer>>>,
    stacks: UnsafeCell<Stacks>,
}

/// All zeros at first.
pub struct Thread {
    pid: Cell<u32>,
    tid: Cell<u32>,
    /// How many recorded regions and calls it has entered.
    pub depth: Cell<u32>,
    /// The leader and the depth that it last told the collector of.
    team: Cell<(u32, u32)>,
    /// The stack pointer of the caller of MPI, during the call.
    pub mpi_frame: Cell<u64>,
    pub member: Cell<*const Member>,
    pub cpu_clock: CpuClock,
    readable: Readable,
}

pub struct Balance {
    pub threads: u64,
    pub saving: u64,
    pub has_tasks: bool,
}

impl Thread {
    pub fn current() -> &'static Self {
        // SAFETY: the data is this thread's, and all zeros is valid. `Cell` keeps it from other threads.
        unsafe { &*(crate::arch::thread_data() as *const Self) }
    }

    /// Call it only once the process has written a record.
    pub fn tid(&self) -> u32 {
        // SAFETY: the mapping stays.
        let pid = unsafe { PROCESS.load(Acquire).as_ref() }.map_or(0, |process| process.pid.load(Relaxed));
        if self.pid.replace(pid) != pid {
            self.tid.set(kernel::tid());
            self.team.take();
        }
        self.tid.get()
    }
}

/// Returns whether the program was given a collector.
pub fn find_collector() -> bool {
    // SAFETY: both strings end with a zero.
    let text = unsafe { getenv(VARIABLE.as_ptr()).as_ref().map(|text| CStr::from_ptr(text)) };
    let Some(Address { id, token, filters }) = text.and_then(Address::parse) else { return false };
    ADDRESS
        .iter()
        .zip([id as u64, token, filters.into()])
        .for_each(|(part, value)| part.store(value, Relaxed));
    true
}

/// Whether a seccomp filter that the collector lacks might kill the program for our system calls.
pub fn is_filtered() -> bool {
    u64::from(status::seccomp_filters()) > ADDRESS[2].load(Relaxed)
}

/// Returns whether the collector is there. Only one thread may call it at a time.
pub fn connect() -> bool {
    if PROCESS.load(Acquire).is_null() {
        let [id, token, filters] = ADDRESS.each_ref().map(|part| part.load(Relaxed));
        let address = Address { id: id as usize, token, filters: filters as u32 };
        let Some(shared) = Shared::join(address, HEADER_BYTES) else { return false };
        let Some(start) = kernel::reserve(size_of::<Process>()) else { return false };
        // SAFETY: the mapping is new.
        let wiped = unsafe {
            kernel::advise(start, size_of::<Process>(), MADV_NOHUGEPAGE);
            kernel::call(__NR_madvise, [start, size_of::<Process>(), MADV_WIPEONFORK as usize])
        };
        SURVIVES_FORK.store(wiped.is_err(), Relaxed);
        SHARED.store((&raw const *shared).cast_mut(), Relaxed);
        PROCESS.store(start as *mut Process, Release);
    }
    true
}

#[cold]
fn open_lane(shared: &'static Shared, pid: u32) -> Option<Writer> {
    let Some(mut writer) = Writer::new(shared, HEADER_BYTES, false) else {
        shared.threads_without_lane.fetch_add(1, Relaxed);
        return None;
    };
    write(&mut writer, kind::PROCESS, 0, &[pid.into(), kernel::pid_namespace(), kernel::clock_offset()]);
    shared.ring_bell();
    Some(writer)
}

/// `None` if the process has no lane, or the collector has gone.
#[inline]
fn with_lane<T>(work: impl FnOnce(&mut Writer, &mut Stacks) -> T) -> Option<T> {
    // SAFETY: both mappings stay.
    let (process, shared) = unsafe { (PROCESS.load(Acquire).as_ref()?, SHARED.load(Relaxed).as_ref()?) };
    if !shared.is_open() {
        return None;
    }
    if SURVIVES_FORK.load(Relaxed) && ![0, kernel::pid()].contains(&process.pid.load(Relaxed)) {
        // This is a new child, so it has no other thread.
        process.pid.store(0, Relaxed);
        process.is_locked.store(false, Relaxed);
    }
    let mut tries = 0_u32;
    while process.is_locked.load(Relaxed) || process.is_locked.swap(true, Acquire) {
        tries = tries.saturating_add(1);
        if tries > SPINS {
            // SAFETY: it takes no arguments.
            let _ = unsafe { kernel::call(__NR_sched_yield, []) };
        }
        core::hint::spin_loop();
    }
    // SAFETY: the lock keeps the borrows unique, and the lane is set along with the pid.
    let outcome = unsafe {
        let (lane, stacks) = (&mut *process.lane.get(), &mut *process.stacks.get());
        if process.pid.load(Relaxed) == 0 {
            let pid = kernel::pid();
            lane.write(open_lane(shared, pid));
            stacks.forget();
            process.pid.store(pid, Relaxed);
        }
        lane.assume_init_mut().as_mut().map(|writer| work(writer, stacks))
    };
    process.is_locked.store(false, Release);
    outcome
}

/// Counts the record if it is lost. What ends or describes a recorded span may use the lane's reserve.
#[inline]
fn write(writer: &mut Writer, kind: u8, stamp: u64, words: &[u64]) -> bool {
    let is_new = matches!(kind, kind::ENTER | kind::STACK);
    let patience = if is_new { Patience::Brief } else { Patience::BriefWithReserve };
    let is_written = writer.write(kind, stamp, words.iter().copied(), patience);
    if !is_written {
        writer.totals().lost_records.fetch_add(1, Relaxed);
    }
    is_written
}

/// Records the start of a call, with its `body` if it is a fork. Gives its depth, unless it is not recorded.
pub fn enter(call: Call, body: usize) -> Option<u32> {
    let thread = Thread::current();
    let depth = Some(thread.depth.get()).filter(|depth| *depth < MAX_DEPTH)?;
    with_lane(|writer, stacks| {
        let time = now();
        let stack =
            stacks.hash(call.caller(), &thread.readable, |words| write(writer, kind::STACK, 0, words))?;
        let words = [time, stack, call.function as u64, body as u64];
        write(writer, kind::ENTER, stamp(thread.tid(), depth), &words).then_some(())
    })??;
    thread.depth.set(depth + 1);
    Some(depth)
}

fn write_balance(writer: &mut Writer, depth: u32, Balance { threads, saving, has_tasks }: Balance) {
    write(
        writer,
        kind::TEAM,
        stamp(Thread::current().tid(), depth),
        &[now(), threads, saving, has_tasks.into()],
    );
}

pub fn report(depth: u32, balance: Balance) {
    with_lane(|writer, _| write_balance(writer, depth, balance));
}

pub fn leave(depth: u32, balance: Option<Balance>) {
    let thread = Thread::current();
    thread.depth.set(depth);
    with_lane(|writer, _| {
        if let Some(balance) = balance {
            write_balance(writer, depth, balance);
        }
        write(writer, kind::LEAVE, stamp(thread.tid(), depth), &[now()])
    });
}

/// Says whose team this thread is in since `time`, if that has changed.
pub fn join(leader: u32, depth: u32, time: u64) {
    let thread = Thread::current();
    let tell = |writer: &mut Writer, _: &mut Stacks| {
        write(writer, kind::JOIN, stamp(thread.tid(), depth), &[time, leader.into()])
    };
    if thread.team.get() != (leader, depth) && with_lane(tell) == Some(true) {
        thread.team.set((leader, depth));
    }
}
