//! Times the calls of MPI's C interface. Its Fortran and C++ bindings call that too.

use crate::hooks::{Call, Outcome};
use crate::lane::{self, Thread};

/// Timing these would cost more than they do. The first two return no integer.
const QUICK: [&[u8]; 13] = [
    b"Wtime",
    b"Wtick",
    b"Aint_",
    b"Comm_rank",
    b"Comm_size",
    b"Finalized",
    b"Get_address",
    b"Get_count",
    b"Initialized",
    b"Pcontrol",
    b"Status_",
    b"T_",
    b"Type_size",
];

pub fn is_timed(name: &[u8]) -> bool {
    let Some(rest) = name.strip_prefix(b"P").unwrap_or(name).strip_prefix(b"MPI_") else { return false };
    // Names in capitals are data, callbacks or Fortran's.
    rest.iter().any(u8::is_ascii_lowercase)
        && !QUICK.iter().any(|quick| rest.starts_with(quick))
        && !rest.ends_with(b"_f2c")
        && !rest.ends_with(b"_c2f")
}

pub fn time(call: Call) -> Outcome {
    let (thread, sp) = (Thread::current(), call.caller().sp);
    // An error handler can leave a call without returning, so a flag would not do.
    let is_nested = sp < thread.mpi_frame.get();
    if is_nested {
        return call.pass_on();
    }
    if thread.mpi_frame.take() != 0 {
        lane::leave(thread.depth.get().saturating_sub(1), None);
    }
    let Some(depth) = lane::enter(call, 0) else { return call.pass_on() };
    thread.mpi_frame.set(sp);
    // SAFETY: the arguments are the caller's own.
    let outcome = unsafe { call.make(&[]) };
    thread.mpi_frame.set(0);
    lane::leave(depth, None);
    outcome
}
