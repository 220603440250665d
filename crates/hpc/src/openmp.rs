//! Times OpenMP regions, and how unevenly their threads reach each barrier.
//!
//! The runtime is given a body of ours, which calls the program's. A *phase* is the time between two
//! barriers of a region, whose start and end count as barriers.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use farprof_shm::kernel::{self, monotonic as now};
use linux_raw_sys::general::{__NR_clock_gettime, CLOCK_THREAD_CPUTIME_ID};

use crate::hooks::{Call, Kind, Outcome, call_with};
use crate::lane::{self, Balance, Thread};

/// The variables that a region of LLVM's may share. One with more is not recorded.
const MAX_SHARED: usize = 126;
/// `__kmpc_fork_call` takes a location, a count and the body before those.
const FIRST_SHARED: usize = 3;
/// How often a long region reports its balance, so that a result which ends within it has that.
const REPORT_INTERVAL: u64 = 100_000_000;
/// Reading a thread's CPU clock is a system call, so phases shorter than this are taken to have run throughout.
const LONG_PHASE: u64 = 200_000;
/// A reading is used again unless it is this old, or the thread has waited for so long that it may have slept.
const OLD_READING: u64 = 2_000_000;
const LONG_WAIT: u64 = 50_000;

/// The sum and the highest of a figure of each thread.
#[derive(Default)]
struct Spread {
    sum: AtomicU64,
    highest: AtomicU64,
}

/// What the threads did in one phase. Each writes to it once, so it has a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Phase {
    threads: AtomicU64,
    arrival: Spread,
    cpu_time: Spread,
}

/// One run of a region. It is on the stack of the thread that forked it, its leader.
#[repr(C)]
struct Team {
    /// See [`Kind::GnuForkWithReductions`].
    reductions: usize,
    call: Call,
    leader: u32,
    depth: u32,
    began: u64,
    has_tasks: AtomicBool,
    size: AtomicU64,
    /// Only the leader writes these two.
    saving: AtomicU64,
    reported: AtomicU64,
    /// Threads fill one while the leader empties the other.
    phases: [Phase; 2],
}

/// A thread's part in a region. It is on that thread's stack.
pub struct Member {
    team: *const Team,
    phase: Cell<usize>,
    /// When it began or last went back to work, and how long it has worked and waited in this phase before that.
    resumed: Cell<u64>,
    worked: Cell<u64>,
    waited: Cell<u64>,
}

/// Tells how long a thread has been off its CPU.
pub struct CpuClock {
    read_at: Cell<u64>,
    cpu_time: Cell<u64>,
    idle_since: Cell<u64>,
}

impl CpuClock {
    /// Gives the time off the CPU since the last reading.
    fn read(&self, time: u64) -> u64 {
        let mut parts = [0_u64; 2];
        // SAFETY: that is the layout of a `timespec`.
        let _ = unsafe {
            kernel::call(__NR_clock_gettime, [CLOCK_THREAD_CPUTIME_ID as usize, parts.as_mut_ptr() as usize])
        };
        let cpu_time = parts[0] * 1_000_000_000 + parts[1];
        let ran = cpu_time.saturating_sub(self.cpu_time.replace(cpu_time));
        time.saturating_sub(self.read_at.replace(time)).saturating_sub(ran)
    }

    fn start(&self, time: u64) {
        let since = |earlier: &Cell<u64>| time.saturating_sub(earlier.get());
        if since(&self.idle_since) > LONG_WAIT || since(&self.read_at) > OLD_READING {
            self.read(time);
        }
    }

    /// Gives the CPU time since `started`.
    fn stop(&self, started: u64, time: u64) -> u64 {
        self.idle_since.set(time);
        let length = time.saturating_sub(started);
        if length > LONG_PHASE { length.saturating_sub(self.read(time)) } else { length }
    }
}

impl Spread {
    fn add(&self, value: u64) {
        self.sum.fetch_add(value, Relaxed);
        self.highest.fetch_max(value, Relaxed);
    }

    /// Empties it, and gives how far the highest was above the mean.
    fn take_excess(&self, threads: u64) -> u64 {
        self.highest.swap(0, Relaxed).saturating_sub(self.sum.swap(0, Relaxed) / threads.max(1))
    }
}

impl Team {
    /// The leader calls it once every thread has passed the phase's barrier.
    fn end_phase(&self, phase: &Phase) {
        let threads = phase.threads.swap(0, Relaxed);
        let size = self.size.fetch_max(threads, Relaxed).max(threads);
        // A thread that was kept from its CPU arrives late with no more work, and under a dynamic
        // schedule the others do more work and arrive with it. Neither is imbalance.
        let saving = phase.arrival.take_excess(threads).min(phase.cpu_time.take_excess(threads));
        self.saving.fetch_add(if threads == size { saving } else { 0 }, Relaxed);
    }

    fn take_balance(&self) -> Balance {
        let (threads, has_tasks) = (self.size.load(Relaxed), self.has_tasks.load(Relaxed));
        Balance { threads, saving: self.saving.swap(0, Relaxed), has_tasks }
    }

    /// Runs one thread's part.
    #[inline(always)]
    fn run(&self, body: impl FnOnce()) {
        let (thread, time) = (Thread::current(), now());
        if thread.tid() != self.leader {
            lane::join(self.leader, self.depth, self.began);
        }
        thread.cpu_clock.start(time);
        let (phase, worked, waited) = Default::default();
        let member = Member { team: self, phase, resumed: Cell::new(time), worked, waited };
        let outer = thread.member.replace(&member);
        body();
        thread.member.set(outer);
        member.arrive(self, member.pause(thread));
    }
}

impl Member {
    fn current() -> Option<(&'static Self, &'static Team)> {
        // SAFETY: it is set only while the member and its team are in outer frames.
        unsafe { Thread::current().member.get().as_ref().map(|member| (member, &*member.team)) }
    }

    /// Stops counting work, and gives the time.
    fn pause(&self, thread: &Thread) -> u64 {
        let time = now();
        self.worked.update(|worked| worked + thread.cpu_clock.stop(self.resumed.get(), time));
        time
    }

    fn arrive<'a>(&self, team: &'a Team, time: u64) -> &'a Phase {
        let phase = &team.phases[self.phase.replace(1 - self.phase.get())];
        phase.threads.fetch_add(1, Relaxed);
        phase.arrival.add(time.saturating_sub(team.began + self.waited.take()));
        phase.cpu_time.add(self.worked.take());
        phase
    }
}

extern "C" fn gnu_body(team: &Team) {
    // SAFETY: a fork's first arguments are the body and the body's argument.
    team.run(|| _ = unsafe { call_with!(team.call.argument(0), |_| team.call.argument(1), 0) });
}

extern "C" fn llvm_body(thread_id: usize, bound_id: usize, team: &Team) {
    let (body, shared) = (team.call.argument(2), team.call.argument(1) as u32 as usize);
    let argument = |index: usize| match index.checked_sub(2) {
        None => [thread_id, bound_id][index],
        Some(variable) if variable < shared => team.call.argument(FIRST_SHARED + variable),
        Some(_) => 0,
    };
    // SAFETY: a body takes two ids and a word for each shared variable, and ignores the rest.
    team.run(|| unsafe {
        if shared <= 14 {
            call_with!(body, argument, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        } else {
            call_with_many(body, &argument);
        }
    });
}

/// # Safety
/// `function` must take up to [`MAX_SHARED`] words, and two more.
#[inline(never)]
unsafe fn call_with_many(function: usize, argument: &dyn Fn(usize) -> usize) {
    // SAFETY: as the caller says.
    unsafe {
        call_with!(function, argument,
            0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
            32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
            64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95
            96 97 98 99 100 101 102 103 104 105 106 107 108 109 110 111 112 113 114 115 116 117 118 119
            120 121 122 123 124 125 126 127);
    }
}

pub fn fork(call: Call, kind: Kind) -> Outcome {
    let is_llvm = kind == Kind::LlvmFork;
    if is_llvm && call.argument(1) as u32 as usize > MAX_SHARED {
        return call.pass_on();
    }
    let Some(depth) = lane::enter(call, call.argument(if is_llvm { 2 } else { 0 })) else {
        return call.pass_on();
    };
    let (began, (has_tasks, size, saving, phases)) = (now(), Default::default());
    let team = Team {
        reductions: match kind {
            // SAFETY: the runtime would read the same word.
            Kind::GnuForkWithReductions => unsafe { *(call.argument(1) as *const usize) },
            _ => 0,
        },
        call,
        leader: Thread::current().tid(),
        depth,
        began,
        has_tasks,
        size,
        saving,
        reported: began.into(),
        phases,
    };
    // SAFETY: each body is of the type that its runtime expects, and has returned in every thread
    // by the time that the fork does.
    let outcome = unsafe {
        if is_llvm {
            type Fork = unsafe extern "C" fn(usize, u32, extern "C" fn(usize, usize, &Team), ...);
            core::mem::transmute::<usize, Fork>(call.function)(
                call.argument(0),
                1,
                llvm_body,
                &raw const team,
            );
            Outcome::NOTHING
        } else {
            call.make(&[gnu_body as *const () as usize, &raw const team as usize])
        }
    };
    team.phases.iter().for_each(|phase| team.end_phase(phase));
    lane::leave(depth, Some(team.take_balance()));
    outcome
}

pub fn wait(call: Call, is_barrier: bool) -> Outcome {
    let Some((member, team)) = Member::current() else { return call.pass_on() };
    let thread = Thread::current();
    let arrived = member.pause(thread);
    let phase = is_barrier.then(|| member.arrive(team, arrived));
    // SAFETY: the arguments are the caller's own.
    let outcome = unsafe { call.make(&[]) };
    let time = now();
    match phase {
        Some(phase) if thread.tid() == team.leader => {
            team.end_phase(phase);
            if time.saturating_sub(team.reported.load(Relaxed)) > REPORT_INTERVAL {
                team.reported.store(time, Relaxed);
                lane::report(team.depth, team.take_balance());
            }
        }
        Some(_) => {}
        None => member.waited.update(|waited| waited + time.saturating_sub(arrived)),
    }
    thread.cpu_clock.start(time);
    member.resumed.set(time);
    outcome
}

/// Threads run tasks while they wait at a barrier, so their arrival there says nothing of balance.
pub fn new_task(call: Call) -> Outcome {
    if let Some((_, team)) = Member::current().filter(|(_, team)| !team.has_tasks.load(Relaxed)) {
        team.has_tasks.store(true, Relaxed);
    }
    call.pass_on()
}
