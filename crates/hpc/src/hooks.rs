//! Which functions are redirected, and what their stubs do.
//!
//! All of those functions take only integers and pointers, and return one or nothing. So one stub
//! serves any of them, whatever a runtime's handles are.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicUsize};

use farprof_unwind::Cursor;

use crate::arch::{ARGUMENT_REGISTERS, STUB_BYTES, STUBS, farprof_hpc_stubs};
use crate::{imports, mpi, openmp};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A program looks a name up in each library that it loads, and by then that one is bound.
    Lookup,
    GnuFork,
    /// A fork whose runtime reads the first word of the body's argument.
    GnuForkWithReductions,
    LlvmFork,
    /// Each thread of the team calls it, and none returns before all have.
    Barrier,
    /// It may wait for the rest of the team or not, as the runtime chooses.
    Reduction,
    NewTask,
    Mpi,
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::Lookup,
        Self::GnuFork,
        Self::GnuForkWithReductions,
        Self::LlvmFork,
        Self::Barrier,
        Self::Reduction,
        Self::NewTask,
        Self::Mpi,
    ];

    pub fn of(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"dlsym" => Self::Lookup,
            b"GOMP_parallel_reductions" => Self::GnuForkWithReductions,
            // Before GCC 4.9 the program itself ran the body, between a start and an end.
            _ if name.starts_with(b"GOMP_parallel")
                && !name.ends_with(b"_start")
                && !name.ends_with(b"_end") =>
            {
                Self::GnuFork
            }
            b"__kmpc_fork_call" => Self::LlvmFork,
            b"GOMP_barrier"
            | b"GOMP_loop_end"
            | b"GOMP_sections_end"
            | b"GOMP_barrier_cancel"
            | b"GOMP_loop_end_cancel"
            | b"GOMP_sections_end_cancel"
            | b"__kmpc_barrier"
            | b"__kmpc_cancel_barrier"
            | b"__kmpc_copyprivate" => Self::Barrier,
            b"__kmpc_reduce" | b"__kmpc_reduce_nowait" | b"__kmpc_end_reduce" => Self::Reduction,
            b"GOMP_task" | b"GOMP_taskloop" | b"GOMP_taskloop_ull" | b"__kmpc_omp_task_alloc" => {
                Self::NewTask
            }
            _ if mpi::is_timed(name) => Self::Mpi,
            _ => return None,
        })
    }
}

struct Hook {
    function: AtomicUsize,
    kind: AtomicU8,
}

static HOOKS: [Hook; STUBS] =
    [const { Hook { function: AtomicUsize::new(0), kind: AtomicU8::new(0) } }; STUBS];

/// The address of a stub that stands for `function`. Only one thread may call it at a time.
pub fn stub_for(function: usize, kind: Kind) -> Option<usize> {
    let fits = |hook: &Hook| match hook.function.load(Relaxed) {
        0 => true,
        known => known == function && hook.kind.load(Relaxed) == kind as u8,
    };
    let index = HOOKS.iter().position(fits)?;
    HOOKS[index].kind.store(kind as u8, Relaxed);
    HOOKS[index].function.store(function, Release);
    Some(farprof_hpc_stubs.as_ptr() as usize + index * STUB_BYTES)
}

/// What a stub has pushed. The caller's other arguments follow it on the stack.
#[repr(C)]
pub struct Pushed {
    registers: [usize; ARGUMENT_REGISTERS],
    frame_pointer: u64,
    return_address: u64,
}

/// A call that is in progress.
#[derive(Clone, Copy)]
pub struct Call {
    pushed: *const Pushed,
    pub function: usize,
}

/// What a stub does last: it returns `result`, unless there is a function to jump to.
#[repr(C)]
pub struct Outcome {
    result: usize,
    jump: usize,
}

/// Calls a function with one argument for each index.
macro_rules! call_with {
    ($function:expr, $argument:expr, $($index:literal)*) => {
        core::mem::transmute::<usize, unsafe extern "C" fn($(call_with!(@word $index)),*) -> usize>($function)(
            $($argument($index)),*
        )
    };
    (@word $index:literal) => { usize };
}
pub(crate) use call_with;

impl Call {
    /// Past the last argument it gives a word of the callers' frames, of which there are enough.
    #[inline]
    pub fn argument(self, index: usize) -> usize {
        // SAFETY: the stub's frame and its callers' last as long as the call.
        unsafe {
            match index.checked_sub(ARGUMENT_REGISTERS) {
                None => (*self.pushed).registers[index],
                Some(slot) => self.pushed.add(1).cast::<usize>().add(slot).read_volatile(),
            }
        }
    }

    pub fn caller(self) -> Cursor {
        // SAFETY: the stub's frame lasts as long as the call.
        let (pushed, sp) = unsafe { (&*self.pushed, self.pushed.add(1) as u64) };
        let (pc, fp) = (pushed.return_address, Some(pushed.frame_pointer));
        Cursor { pc, sp, fp, sp_is_exact: true, interrupted: false }
    }

    /// Leaves the call to the function, with no frame of ours in between.
    pub fn pass_on(self) -> Outcome {
        Outcome { result: 0, jump: self.function }
    }

    /// Calls the function, with `first` in place of its first arguments.
    ///
    /// # Safety
    /// The function must accept those.
    #[inline]
    pub unsafe fn make(self, first: &[usize]) -> Outcome {
        let argument = |index: usize| first.get(index).copied().unwrap_or_else(|| self.argument(index));
        // SAFETY: none has more than `MPI_Rget_accumulate`, with 13, and each ignores those after its own.
        let result = unsafe { call_with!(self.function, argument, 0 1 2 3 4 5 6 7 8 9 10 11 12 13) };
        Outcome { result, jump: 0 }
    }
}

impl Outcome {
    pub const NOTHING: Self = Self { result: 0, jump: 0 };
}

/// # Safety
/// Only a stub may call it.
pub unsafe extern "C" fn handle(pushed: *const Pushed, within_stub: usize) -> Outcome {
    let hook = &HOOKS[(within_stub - farprof_hpc_stubs.as_ptr() as usize) / STUB_BYTES];
    let call = Call { pushed, function: hook.function.load(Acquire) };
    match Kind::ALL[usize::from(hook.kind.load(Relaxed))] {
        Kind::Lookup => {
            imports::redirect_new(false);
            // Its return address tells it where to search.
            call.pass_on()
        }
        kind @ (Kind::GnuFork | Kind::GnuForkWithReductions | Kind::LlvmFork) => openmp::fork(call, kind),
        kind @ (Kind::Barrier | Kind::Reduction) => openmp::wait(call, kind == Kind::Barrier),
        Kind::NewTask => openmp::new_task(call),
        Kind::Mpi => mpi::time(call),
    }
}
