//! Each thread's record, and what it writes to its lane.
//!
//! A thread keeps one word of thread-local data, since glibc takes such data out of its stack. The
//! word points at its [`Thread`], except while it is inside the shim or the allocator. So what an
//! allocator does for itself, such as `mmap` or a nested `malloc`, is never counted.

use core::arch::global_asm;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence, fence};

use farprof_shm::heap::{Sampling, Totals, kind};
use farprof_shm::{Patience, Shared, Writer};

use crate::arch::{thread_pointer, thread_word_offset};
use crate::footprint::{self, Use};
use crate::joined::{self, is_joined};
use crate::next::Next;
use crate::process::{self, Joined, Process, patience};
use crate::sampler::{Choice, Sampler};
use crate::stack::Stack;
use crate::{aside, code, limits, marks, os, python};

/// What the word holds when it is no pointer.
const NEW: usize = 0;
pub const SILENT: usize = 1;
/// How many other threads a new one checks, to take over the record of one that has ended.
const THREADS_TO_CHECK: usize = 8;
/// With fewer records than this, the kernel is not asked which threads have ended.
const FEW_RECORDS: usize = 32;

static WIPED_RECORD: AtomicUsize = AtomicUsize::new(0);
pub static CPU_CLOCK: Next = Next::new("pthread_getcpuclockid\0");

// Stable Rust has no thread-local data without `std`.
global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".balign 8",
    // Except on x86-64, the thread pointer can point right at our data, and an offset of zero means that the shim has joined.
    ".fill {padding}, 8, 0",
    ".globl farprof_thread",
    ".hidden farprof_thread",
    ".type farprof_thread,%object",
    "farprof_thread: .zero 8",
    ".popsection",
    padding = const !cfg!(target_arch = "x86_64") as usize,
);

#[inline(always)]
fn thread_word() -> *mut usize {
    if is_joined() { joined::words::own() } else { thread_pointer().wrapping_add(thread_word_offset()) as _ }
}

#[inline(always)]
fn replace(word: *mut usize, new: usize) -> usize {
    // SAFETY: the word is this thread's. The accesses are volatile for the sake of signal handlers.
    unsafe {
        let old = word.read_volatile();
        word.write_volatile(new);
        old
    }
}

/// The right to use this thread's record. Calls made meanwhile go unrecorded.
pub struct Turn(usize, *mut usize);

impl Turn {
    #[inline(always)]
    pub fn take() -> Self {
        let word = thread_word();
        Self(replace(word, SILENT), word)
    }

    /// Counts a new block, and returns whether that is all that it needs.
    #[inline(always)]
    pub fn passes_over(&mut self, size: u64) -> bool {
        if self.0 <= SILENT {
            return false;
        }
        // SAFETY: any other value points at the thread's record, and the turn excludes other uses.
        let gate = unsafe { &mut (*(self.0 as *mut Thread)).gate };
        let passes = gate.sampler.passes(size);
        if passes {
            // SAFETY: nothing passes until the thread has a lane.
            count(unsafe { &*gate.totals }, size);
        }
        passes
    }

    /// Whether the shim or the allocator is not already at work on this thread.
    pub fn is_outermost(&self) -> bool {
        self.0 != SILENT || aside::is_aside()
    }

    /// `None` if this call is not to be recorded.
    #[inline(always)]
    pub fn with<T>(&mut self, work: impl FnOnce(&mut Thread) -> T) -> Option<T> {
        let result = self.with_record(work);
        joined::leave_if_over();
        result
    }

    #[inline(always)]
    fn with_record<T>(&mut self, work: impl FnOnce(&mut Thread) -> T) -> Option<T> {
        // SAFETY: any other value points at a record.
        if self.0 == NEW || self.0 != SILENT && unsafe { Thread::is_stale(self.0 as *const Thread) } {
            self.0 = Thread::acquire();
        }
        let thread = (self.0 > SILENT).then_some(self.0 as *mut Thread)?;
        // SAFETY: the record's first page is always there, and the rest until the shim steps aside.
        unsafe {
            (*thread).is_busy.store(true, Relaxed);
            order_busy_flag();
            let result =
                if !aside::is_aside() && (*thread).round == joined::round() && (*thread).shared.is_open() {
                    Some(work(&mut *thread))
                } else {
                    self.0 = without_record();
                    None
                };
            (*thread).is_busy.store(false, Release);
            order_busy_flag();
            result
        }
    }
}

/// A shim that has joined leaves without the nap that otherwise lets a plain store be seen.
#[inline(always)]
fn order_busy_flag() {
    if is_joined() { fence(SeqCst) } else { compiler_fence(SeqCst) }
}

/// The word of a thread that cannot record. A shim that has left may join again.
#[inline(always)]
fn without_record() -> usize {
    if is_joined() { NEW } else { SILENT }
}

impl Drop for Turn {
    #[inline(always)]
    fn drop(&mut self) {
        replace(self.1, self.0);
    }
}

#[inline(always)]
pub fn with<T>(work: impl FnOnce(&mut Thread) -> T) -> Option<T> {
    Turn::take().with(work)
}

#[inline(always)]
pub fn unrecorded<T>(work: impl FnOnce() -> T) -> T {
    let _turn = Turn::take();
    work()
}

/// The records of this process. Only the first page of each may be used.
pub fn records() -> impl Iterator<Item = *mut Thread> {
    let first = process::current().map(|process| process.threads.load(SeqCst));
    // SAFETY: that page is never unmapped, and `next` never changes.
    core::iter::successors(first, |thread| (!thread.is_null()).then(|| unsafe { (**thread).next }))
        .take_while(|thread| !thread.is_null())
}

pub fn is_any_busy() -> bool {
    // SAFETY: the field is in the first page, and is meant for other threads.
    records().any(|thread| unsafe { (*thread).is_busy.load(SeqCst) })
}

pub fn any_totals() -> Option<&'static Totals> {
    // SAFETY: the pointer is set before the round, and leads into the segment's header, which stays.
    records()
        .find_map(|thread| unsafe { ((*thread).round == joined::round()).then(|| &*(*thread).gate.totals) })
}

/// Keeps a hook that is called after the shim has left from counting into a later collector's lanes.
pub fn close_gates() {
    // SAFETY: the gate is in the first page. Its owner at worst counts a few more calls.
    records().for_each(|thread| unsafe { (*thread).gate.sampler.close() });
}

pub fn rename(name: [u64; 2]) {
    with(|thread| {
        if thread.tid.load(Relaxed) == thread.process.pid.load(Relaxed) {
            process::set_name(name);
        }
        thread.introduce(name);
    });
}

/// The id of a thread's CPU clock holds that of the thread, and takes no system call to get.
pub fn own_tid() -> u32 {
    type CpuClock = extern "C" fn(usize, &mut i32) -> i32;
    // SAFETY: that is the function's type, and zero stands for none.
    let cpu_clock = unsafe { core::mem::transmute::<usize, Option<CpuClock>>(CPU_CLOCK.known()) };
    let mut clock = 0;
    match cpu_clock.map(|cpu_clock| cpu_clock(os::pthread_self(), &mut clock)) {
        Some(0) => !(clock >> 3) as u32,
        _ => os::tid(),
    }
}

/// For a forked child: the record is its parent's. Where the kernel has wiped it, it can be used again.
pub fn forget() {
    let old = replace(thread_word(), NEW);
    // SAFETY: the record's first page is always there.
    let is_wiped = old > SILENT && unsafe { (*(old as *const Thread)).gate.totals.is_null() };
    WIPED_RECORD.store(if is_wiped { old } else { 0 }, Relaxed);
}

#[inline(always)]
fn add(total: &AtomicU64, amount: u64) {
    total.store(total.load(Relaxed).wrapping_add(amount), Relaxed);
}

#[inline(always)]
fn count(totals: &Totals, size: u64) {
    add(&totals.bytes, size);
    add(&totals.calls, 1);
}

/// In exact mode every block is recorded, unless it is from before the join.
#[inline(always)]
fn uses_marks() -> bool {
    is_joined() || !process::is_exact()
}

/// All that a call needs when it is not sampled.
struct Gate {
    sampler: Sampler,
    totals: *const Totals,
}

#[repr(C)]
pub struct Thread {
    gate: Gate,
    /// The last block recorded, and the count of unrecorded calls at that time.
    last_block: (usize, u64),
    records: u64,
    shared: &'static Shared,
    process: &'static Process,
    writer: Writer,
    /// The [`joined::round`] that its lane is of.
    round: u32,
    /// Other threads read these four.
    is_busy: AtomicBool,
    /// Its owner's [`thread_pointer`].
    pointer: AtomicUsize,
    tid: AtomicU32,
    next: *mut Thread,
    stack: Stack,
    python: python::Frames,
}

impl Thread {
    /// Whether the record is a parent's, which a fork has wiped, or is from before this join or this thread.
    ///
    /// # Safety
    /// `thread` is a record.
    #[inline(always)]
    unsafe fn is_stale(thread: *const Self) -> bool {
        // SAFETY: these fields are in its first page.
        unsafe {
            (*thread).gate.totals.is_null()
                || is_joined()
                    && ((*thread).round != joined::round() || (*thread).tid.load(Relaxed) != own_tid())
        }
    }

    /// Gives the new value of the thread's word.
    #[cold]
    fn acquire() -> usize {
        if is_joined() {
            if aside::is_aside() {
                return NEW;
            }
            joined::notice_fork();
        }
        let word = aside::visit(Self::find_record).flatten().unwrap_or(without_record());
        limits::check_share();
        word
    }

    fn find_record() -> Option<usize> {
        let (shared, process) = match process::join() {
            Joined::Yes(shared, process) => (shared, process),
            Joined::NotYet => return Some(NEW),
            Joined::Never => return None,
        };
        // A child of `vfork` runs on its parent's memory, and so gets the parent's id here.
        let tid = own_tid();
        let thread = Self::take_over(process, tid).or_else(|| Self::create(shared, process, tid))?;
        // SAFETY: it is now this thread's alone, and whole once it has a lane of this round.
        let own = unsafe {
            if (*thread).round != joined::round() {
                Self::give_lane(thread, Self::take_lane(shared, process)?, shared, process);
            }
            &mut *thread
        };
        (own.records, own.last_block) = (0, (0, 0));
        own.stack.forget();
        own.introduce([0; 2]);
        Some(thread as usize)
    }

    /// No hook runs late enough at a thread's end, so its record is found abandoned instead.
    fn take_over(process: &Process, tid: u32) -> Option<*mut Self> {
        let claim = |other: *mut Self, old: u32| {
            // SAFETY: these fields are meant for other threads.
            let (owner, address) = unsafe { (&(*other).tid, &(*other).pointer) };
            owner.compare_exchange(old, tid, AcqRel, Relaxed).ok()?;
            address.store(thread_pointer(), Release);
            Some(other)
        };
        // The C library gives the stack of a thread that has ended, with its pointer, to a new one. A
        // thread also finds its own record from an earlier join.
        let are_few = || records().nth(FEW_RECORDS).is_none();
        let is_worth_looking = is_joined() || are_few();
        let same = records().take_while(|_| is_worth_looking).find_map(|other| {
            // SAFETY: as above.
            let (old, address) = unsafe { ((*other).tid.load(Acquire), (*other).pointer.load(Acquire)) };
            (address == thread_pointer() && (old == tid || are_few())).then(|| claim(other, old))?
        });
        if same.is_some() || are_few() {
            return same;
        }
        (0..THREADS_TO_CHECK).find_map(|_| {
            let other = Some(process.next_to_check.load(Acquire)).filter(|other| !other.is_null());
            let other = other.or(Some(process.threads.load(Acquire))).filter(|other| !other.is_null())?;
            // SAFETY: records are never unmapped, and these fields are meant for other threads.
            let (owner, next) = unsafe { (&(*other).tid, (*other).next) };
            process.next_to_check.store(next, Release);
            let old = owner.load(Acquire);
            os::has_ended(process.pid.load(Relaxed), old).then(|| claim(other, old))?
        })
    }

    fn take_lane(shared: &'static Shared, process: &Process) -> Option<Writer> {
        let is_first = !is_joined() && process.threads.load(Acquire).is_null();
        let writer = Writer::new(shared, process::SEGMENT_KEPT.load(Relaxed), is_first);
        if writer.is_none() {
            match crate::seccomp::may_refuse() {
                true => aside::step_for_refusal(),
                false => _ = shared.threads_without_lane.fetch_add(1, Relaxed),
            }
        }
        writer
    }

    /// # Safety
    /// The record is the caller's, and any earlier lane of it has been unmapped.
    unsafe fn give_lane(
        thread: *mut Self,
        writer: Writer,
        shared: &'static Shared,
        process: &'static Process,
    ) {
        footprint::add(writer.mapping(), Use::Guarded);
        let sampling = Sampling::from_word(shared.sampling.load(Relaxed));
        let seed = shared.token.load(Relaxed) ^ shared.stamp().wrapping_mul(0xd134_2543_de82_ef95);
        // SAFETY: zeros are valid for the fields that are not set here.
        unsafe {
            (*thread).gate.totals = writer.totals();
            (&raw mut (*thread).writer).write(writer);
            (&raw mut (*thread).shared).write(shared);
            (&raw mut (*thread).process).write(process);
            (&raw mut (*thread).gate.sampler).write(Sampler::new(sampling, seed, process));
            (*thread).round = joined::round();
        }
    }

    fn create(shared: &'static Shared, process: &'static Process, tid: u32) -> Option<*mut Self> {
        let writer = Self::take_lane(shared, process)?;
        let wiped = Some(WIPED_RECORD.swap(0, Relaxed)).filter(|record| *record != 0);
        let Some(thread) = wiped.or_else(|| os::reserve_until_fork(size_of::<Self>())) else {
            aside::step_for_refusal();
            return None;
        };
        let thread = thread as *mut Self;
        // SAFETY: the memory is ours.
        unsafe {
            Self::give_lane(thread, writer, shared, process);
            (*thread).tid = AtomicU32::new(tid);
            (*thread).pointer = AtomicUsize::new(thread_pointer());
            let _ = process.threads.fetch_update(SeqCst, Relaxed, |first| {
                (*thread).next = first;
                Some(thread)
            });
        }
        Some(thread)
    }

    /// An empty name leaves it to the collector to look one up.
    #[cold]
    fn introduce(&mut self, name: [u64; 2]) {
        let process = self.process;
        let words = [
            process.key.load(Relaxed),
            process.pid.load(Relaxed).into(),
            process.pid_namespace.load(Relaxed),
            self.tid.load(Relaxed).into(),
            process.name[0].load(Relaxed),
            process.name[1].load(Relaxed),
            name[0],
            name[1],
            process.repeat.load(Relaxed),
        ];
        self.write(kind::THREAD, words);
    }

    pub fn describe_program(&mut self) {
        code::describe(self.shared, self.process, &mut self.writer);
    }

    pub fn prepare_for_filter(&mut self) {
        code::describe_for_good(self.shared, self.process, &mut self.writer);
    }

    /// Writes a record that ends something, or says who is writing. Losing one would mislead.
    #[inline]
    pub fn write<const N: usize>(&mut self, kind: u8, words: [u64; N]) {
        self.write_at(self.shared.stamp(), kind, words);
    }

    #[inline]
    fn write_at<const N: usize>(&mut self, stamp: u64, kind: u8, words: [u64; N]) {
        if !self.writer.write(kind, stamp, words.into_iter(), patience(Patience::BriefWithReserve)) {
            add(&self.writer.totals().lost_records, 1);
        }
    }

    /// Writes a record with the caller's stack. Returns whether it did. New blocks need no order
    /// among themselves, so the cheaper stamp will do.
    #[inline(always)]
    fn write_with_stack<const N: usize>(&mut self, kind: u8, words: [u64; N]) -> bool {
        self.records += 1;
        // Threads are often named after their first allocation.
        if self.records.is_power_of_two() {
            self.introduce([0; 2]);
        }
        if self.shared.has_tasks.load(Relaxed) != 0 {
            self.write_at(self.shared.now(), kind::TIME, [os::monotonic()]);
        }
        let written = self.stack.number(self.shared, self.process, &mut self.writer).is_some_and(|stack| {
            let words = (0..N + 1).map(|index| words.get(index).copied().unwrap_or(stack as u64));
            self.python.send(self.shared, &mut self.writer)
                && self.writer.write(kind, self.shared.now(), words, patience(Patience::Brief))
        });
        if !written {
            add(&self.writer.totals().lost_records, 1);
        }
        written
    }

    /// Its stamp is unique, since another thread may write the record that refers to it.
    pub fn write_for_guest(&mut self, words: &[u64], has_stack: bool) -> bool {
        let stack = has_stack.then(|| {
            let number = self.stack.number(self.shared, self.process, &mut self.writer)?;
            self.python.send(self.shared, &mut self.writer).then_some(number as u64)
        });
        let all = (0..words.len() + usize::from(has_stack))
            .map(|index| words.get(index).copied().or(stack.flatten()).unwrap_or(0));
        let written =
            stack != Some(None) && self.writer.write(kind::GUEST, self.shared.stamp(), all, Patience::Brief);
        add(&self.writer.totals().lost_records, u64::from(!written));
        written
    }

    fn is_paused(&self) -> bool {
        self.shared.paused.load(Relaxed) != 0
    }

    /// Takes an anonymous mapping.
    #[inline(always)]
    pub fn mapped(&mut self, kind: u8, start: usize, length: u64) {
        // Whether a mapping that has moved was anonymous, only the collector knows.
        if !self.is_paused() && !self.write_with_stack(kind, [start as u64, length]) && kind == kind::MAP {
            add(&self.writer.totals().lost_bytes, length);
            add(&self.writer.totals().lost_calls, 1);
        }
    }

    /// Takes a block that did not pass the gate.
    #[inline(always)]
    pub fn allocated(&mut self, block: usize, size: u64) {
        let (is_paused, totals) = (self.is_paused(), self.writer.totals());
        let interval = match self.gate.sampler.choose(size, is_paused, self.process) {
            Choice::Passed => return count(totals, size),
            Choice::Sampled(interval) => {
                count(totals, size);
                interval
            }
            Choice::Certain => 0,
        };
        if is_paused {
            return;
        }
        if self.mark(block) && self.write_with_stack(kind::ALLOCATE, [block as u64, size, interval]) {
            self.last_block = (block, totals.calls.load(Relaxed));
        } else if interval == 0 {
            add(&totals.lost_bytes, size);
            add(&totals.lost_calls, 1);
        }
    }

    #[inline]
    fn mark(&self, block: usize) -> bool {
        let is_marked = !uses_marks() || marks::set(block);
        if !is_marked {
            aside::step_for_refusal();
        }
        is_marked
    }

    /// Call it before the allocator has the block back, so that its next owner's record comes later.
    /// Returns whether the block had been recorded.
    #[inline]
    pub fn freed(&mut self, block: usize) -> bool {
        if uses_marks() && !marks::clear(block) {
            return false;
        }
        let at_once = self.last_block == (block, self.writer.totals().calls.load(Relaxed));
        // A thread that starts after this check takes a later stamp before it writes anything.
        let now = self.shared.now();
        let is_alone = self.next.is_null() && core::ptr::eq(self.process.threads.load(SeqCst), self);
        let stamp = if is_alone { now } else { self.shared.stamp() };
        self.write_at(stamp, if at_once { kind::FREE_AT_ONCE } else { kind::FREE }, [block as u64]);
        true
    }

    /// Takes an address that the allocator has just given out.
    pub fn reused(&mut self, block: usize) {
        if marks::clear(block) {
            self.write(kind::FREED_UNSEEN, [block as u64]);
        }
    }

    /// Takes back the last [`Self::freed`].
    pub fn kept(&mut self, block: usize) {
        self.mark(block);
        self.write(kind::KEEP, [block as u64]);
    }
}
