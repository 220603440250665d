//! `io`: the bytes, calls and time of each file, socket and pipe.
//!
//! | File | Has |
//! |---|---|
//! | `bpf/` | The best method, which counts in the kernel and needs rights |
//! | `traced/` | The method for an ordinary user, which stops the program at each system call |
//! | `faults.rs` | Faults on mapped files, for both |
//! | `calls.rs`, `objects.rs` | Which calls move data, and the names of what they act on |
//! | `sites.rs`, `rows.rs` | Stacks for calls that were only counted, and the rows |

mod bpf;
mod calls;
mod faults;
mod objects;
mod rows;
mod sites;
mod traced;

use std::rc::Rc;

use farprof_capture::perf::{PerfSample, SampleScratch};
use farprof_capture::{Moment, Unwound};
use farprof_unwind::Arch;

pub use self::bpf::CountedIo;
pub use self::traced::TracedIo;
use crate::MILLISECOND;
use crate::sink::Sink;

/// What was only counted is written this often, which bounds the error of its times.
const ROUND: u64 = 100 * MILLISECOND;

/// The stack that asked. The kernel's frames would be those of the tracing itself.
fn user_stack(sample: &PerfSample, at: Moment, scratch: &mut SampleScratch, sink: &mut Sink) -> Rc<Unwound> {
    let mut stack_sample = sample.stack_sample(at, Some(Arch::NATIVE), scratch);
    stack_sample.kernel = &[];
    Rc::new(sink.unwind(&stack_sample).clone())
}
