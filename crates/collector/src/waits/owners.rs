//! Reads which thread holds a lock, where the lock records it. That takes only the rights of a debugger.

use farprof_sys::memory::read_process;
use farprof_sys::procfs;
use rustc_hash::FxHashMap;

use super::cause::Blocked;
use crate::sink::Sink;

/// Where a lock keeps its holder's thread id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Owner {
    /// glibc's `pthread_mutex_t`, in `__owner`.
    Mutex,
    /// glibc's `pthread_rwlock_t`, in `__cur_writer`. Readers are only counted.
    Writer,
    /// CPython's global lock.
    Gil,
    Unrecorded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lock {
    /// Zero if processes may share it.
    pub pid: u32,
    pub address: u64,
    pub owner: Owner,
}

/// What a reading of a lock shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Held {
    By(u32),
    /// It has been released, and a waiter that was woken has yet to take it.
    InPassing,
}

impl Lock {
    pub fn of_futex(blocked: &Blocked, owner: Owner) -> Self {
        let [futex, operation, _] = blocked.arguments;
        let is_private = operation & libc::FUTEX_PRIVATE_FLAG as u64 != 0;
        // Readers and writers wait on the third and the fourth `int` of a read-write lock.
        let address = if owner == Owner::Writer { (futex & !7).wrapping_sub(8) } else { futex };
        Self { pid: if is_private { blocked.pid } else { 0 }, address, owner }
    }
}

/// For each process in a container, its threads by the ids that they have there.
#[derive(Default)]
pub struct Owners(FxHashMap<u32, Option<FxHashMap<u32, u32>>>);

/// A task's id in each pid namespace that it is in, the innermost last.
fn namespace_ids(tid: u32) -> Vec<u32> {
    let status = procfs::status(tid);
    procfs::field(&status, "NSpid").unwrap_or_default().split_whitespace().flat_map(str::parse).collect()
}

impl Owners {
    /// `pid` and `tid` are those of a thread that waits for the lock.
    pub fn read(&mut self, lock: Lock, pid: u32, tid: u32, sink: &Sink) -> Option<Held> {
        if lock.owner == Owner::Gil {
            let holder = sink.runtimes().gil_holder(pid, tid, lock.address)?;
            return (holder != Some(tid)).then_some(holder.map_or(Held::InPassing, Held::By));
        }
        let mut bytes = [0; 28];
        read_process(tid, lock.address, &mut bytes).ok().filter(|length| *length == bytes.len())?;
        let int = |index: usize| u32::from_ne_bytes(bytes.as_chunks().0[index]);
        let owner = match lock.owner {
            // A release wakes a waiter and clears the mark of contention, which that waiter puts back.
            Owner::Mutex if int(0) <= 1 => return Some(Held::InPassing),
            Owner::Mutex => int(2),
            Owner::Writer => int(6),
            Owner::Gil | Owner::Unrecorded => return None,
        };
        let owner = self.outer_id(pid, owner)?;
        (owner != tid && sink.tasks().thread_name(owner).is_some()).then_some(Held::By(owner))
    }

    fn outer_id(&mut self, pid: u32, inner: u32) -> Option<u32> {
        let threads = self.0.entry(pid).or_insert_with(|| {
            let by_inner_id = |tid| Some((*namespace_ids(tid).last()?, tid));
            (namespace_ids(pid).len() > 1)
                .then(|| procfs::threads(pid).into_iter().filter_map(by_inner_id).collect())
        });
        threads.as_ref().map_or(Some(inner), |threads| threads.get(&inner).copied())
    }

    /// Threads come and go, so call it about once a second.
    pub fn forget_threads(&mut self) {
        self.0.clear();
    }
}
