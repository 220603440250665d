//! Notices programs that the kernel will not let a task's events follow. It takes the events off a
//! task whose exec makes it private, and reports that as an exit before the first mapping.

use farprof_capture::TaskEvent;
use rustc_hash::FxHashSet;

use crate::sink::Sink;

#[derive(Default)]
pub struct PrivateExecs {
    /// Processes that have begun an exec and mapped nothing yet.
    unmapped: FxHashSet<u32>,
}

impl PrivateExecs {
    pub fn observe(&mut self, event: &TaskEvent, sink: &mut Sink) {
        match *event {
            TaskEvent::Name { pid, exec: true, .. } => _ = self.unmapped.insert(pid),
            TaskEvent::Map { pid, .. } => _ = self.unmapped.remove(&pid),
            TaskEvent::Exit { pid, tid } if pid == tid && self.unmapped.remove(&pid) => {
                let name = sink.tasks().thread_name(tid).unwrap_or("a program");
                sink.warn(format!(
                    "The kernel stopped sampling {name} as it started, since it is setuid, has file capabilities or \
                     is not readable. Start it yourself, and attach with --pid and --sudo."
                ));
            }
            _ => {}
        }
    }
}
