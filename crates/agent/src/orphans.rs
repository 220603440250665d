//! Ends what a launched program has started, when the supervisor was killed and so cannot.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

use crate::supervisor::GRACE;

/// On a target the program leads a group. A local one shares farprof's, which has another id.
pub fn end_group(program: u32) {
    let Some(group) = Pid::from_raw(program as i32) else { return };
    // A stopped process would not act on the signal.
    let _ = [Signal::TERM, Signal::CONT].map(|signal| kill_process_group(group, signal));
    let asked = Instant::now();
    while test_kill_process_group(group).is_ok() {
        if asked.elapsed() >= GRACE {
            let _ = kill_process_group(group, Signal::KILL);
            return;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
