//! Tells an exec from a change of name, on kernels before 3.16 whose records do not.
//!
//! Both give a name record, but only an exec goes on to map a new vdso. By then the program and its
//! loader have been mapped too, so their records are kept, and applied again after the exec.

use farprof_capture::TaskEvent;
use farprof_capture::perf::{Body, Layout, Record};
use rustc_hash::FxHashMap;

use crate::sink::Sink;

/// More mappings than an exec makes before the vdso.
const MAX_RECORDS: usize = 12;

/// For each process, its last name record and the mappings since.
#[derive(Default)]
pub struct UnmarkedExecs(FxHashMap<u32, Vec<Vec<u8>>>);

impl UnmarkedExecs {
    /// Call it after applying `event`, which `bytes` encode.
    pub fn observe(&mut self, event: &TaskEvent, bytes: &[u8], layout: &Layout, sink: &mut Sink) {
        match *event {
            TaskEvent::Name { pid, tid, .. } if pid == tid => _ = self.0.insert(pid, vec![bytes.to_vec()]),
            TaskEvent::Exit { pid, tid } if pid == tid => _ = self.0.remove(&pid),
            TaskEvent::Map { pid, mapped } => {
                let Some(mut records) = self.0.remove(&pid) else { return };
                records.push(bytes.to_vec());
                if mapped.path == b"[vdso]" {
                    for record in records.iter().filter_map(|bytes| Record::parse(layout, bytes)) {
                        replay(record, sink);
                    }
                } else if records.len() < MAX_RECORDS {
                    self.0.insert(pid, records);
                }
            }
            _ => {}
        }
    }
}

fn replay(record: Record, sink: &mut Sink) {
    if let Body::Task(mut event) = record.body {
        if let TaskEvent::Name { exec, .. } = &mut event {
            *exec = true;
        }
        sink.processes().apply(&event);
    }
}
