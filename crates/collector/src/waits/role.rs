//! Tells the waits that delay work from those of a thread that has none.
//!
//! The kind of a wait does not: a mutex and an empty queue are both futexes, and a server reads a socket
//! both for its next request and for its database's answer. So the callers decide, by their names and by
//! how they nest.

use std::hash::BuildHasher;

use farprof_capture::{AddressSpace, Unwound};
use farprof_symbols::SymbolTable;
use farprof_wire::{Frame, ModuleId, StackEnd};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::cause::{Blocked, BlockingCall, Cause, WaitKind};
use super::nesting::{Nesting, Place};
use super::owners::{Lock, Owner};
use crate::sink::Sink;

/// How many of a wait's innermost frames may name its purpose. Java's locks are about 10 deep.
const NAMING_FRAMES: usize = 14;
const MAX_FRAMES: usize = 1 << 16;
const MAX_TABLES: usize = 256;
/// The value that glibc and Rust wait on while a mutex is held and has waiters.
const CONTENDED: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Another thread holds what this one needs.
    Lock(Lock),
    /// It is in the middle of some work.
    Work,
    /// It has nothing to do.
    Idle,
    Unknown,
}

impl Role {
    /// As far as the kind alone tells.
    pub fn of_kind(kind: WaitKind) -> Self {
        match kind {
            WaitKind::Cpu | WaitKind::Disk => Self::Work,
            WaitKind::Lock | WaitKind::Other | WaitKind::Unknown => Self::Unknown,
            _ => Self::Idle,
        }
    }

    /// The value of the key `idle`.
    pub fn is_idle(self) -> Option<bool> {
        (self != Self::Unknown).then_some(self == Self::Idle)
    }
}

/// What a function's name says of a wait inside it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Lock(Owner),
    Work,
    /// It takes the thread's next piece of work, through whatever call.
    NextWork,
    /// It waits for a condition, and then takes a mutex again.
    Condition,
    /// Python's locks and conditions are all one semaphore, so only the Python caller tells them apart.
    PythonLock,
}

/// Parts of symbols, mangled or not, and of the names of a runtime's functions.
const PURPOSES: [(Purpose, &[&str]); 6] = [
    (
        Purpose::Lock(Owner::Mutex),
        &["pthread_mutex_lock", "pthread_mutex_timedlock", "pthread_mutex_clocklock"],
    ),
    (Purpose::Lock(Owner::Writer), &["pthread_rwlock_"]),
    (
        Purpose::Lock(Owner::Unrecorded),
        &[
            // Rust's standard library and parking_lot, Abseil, OpenMP, PostgreSQL and Java.
            "lock_contended",
            "read_contended",
            "write_contended",
            "lock_slow",
            "lock_exclusive_slow",
            "lock_shared_slow",
            "LockSlow",
            "GOMP_critical",
            "__kmpc_critical",
            "omp_set_lock",
            "LWLockAcquire",
            "ProcSleep",
            "ReentrantLock.lock",
            "ReadLock.lock",
            "WriteLock.lock",
        ],
    ),
    (Purpose::Work, &["pthread_barrier_wait", "GOMP_barrier", "__kmpc_barrier"]),
    (Purpose::NextWork, &["ThreadPoolExecutor.getTask", "ForkJoinPool.awaitWork", "secure_read"]),
    (Purpose::Condition, &["pthread_cond_"]),
];

/// The files of Python's library whose waits are for events and for work.
const PYTHON_EVENTS: [&str; 4] = ["threading.py", "queue.py", "concurrent/", "multiprocessing/"];

fn purpose_of_name(name: &str) -> Option<Purpose> {
    PURPOSES.iter().find(|(_, parts)| parts.iter().any(|part| name.contains(part))).map(|found| found.0)
}

#[derive(Default)]
pub struct Roles {
    purposes: FxHashMap<Frame, Option<Purpose>>,
    symbols: FxHashMap<ModuleId, Option<SymbolTable>>,
    nesting: Nesting,
}

impl Roles {
    /// Also corrects `cause`, where the callers know better. Call it for each thread's waits in their order.
    pub fn of(
        &mut self,
        tid: u32,
        blocked: &Blocked,
        cause: &mut Cause,
        stack: &Unwound,
        sink: &Sink,
    ) -> Role {
        use WaitKind::{Network, Pipe, Sleep};
        let is_futex = blocked.call == Some(BlockingCall::Futex);
        if is_futex && let Some(gil) = sink.runtimes().gil_wait(blocked.pid, tid, blocked.arguments[0]) {
            *cause = Cause { kind: WaitKind::Gil, object: Some(format!("GIL of pid {}", blocked.pid)) };
            let owner = if gil.address.is_some() { Owner::Gil } else { Owner::Unrecorded };
            return Role::Lock(Lock { pid: blocked.pid, address: gil.address.unwrap_or(0), owner });
        }
        if is_futex
            && cause.kind == WaitKind::Lock
            && let Some(wait) = sink.runtimes().wait(&stack.frames)
        {
            *cause = wait.into();
        }
        let kind = cause.kind;
        if matches!(kind, WaitKind::Cpu | WaitKind::Disk | WaitKind::Unknown | WaitKind::Stopped) {
            return Role::of_kind(kind);
        } else if kind == WaitKind::Lock && !is_futex {
            return Role::Work;
        }
        let mut purposes = stack
            .frames
            .iter()
            .take(NAMING_FRAMES)
            .filter_map(|frame| self.purpose(blocked.pid, *frame, sink));
        let first = purposes.next();
        // Most other locks are built on a condition.
        let purpose = if first == Some(Purpose::Condition) { purposes.next() } else { first };
        let lock = |owner| Role::Lock(Lock::of_futex(blocked, owner));
        match purpose {
            _ if kind == WaitKind::Join => return Role::Idle,
            _ if kind == WaitKind::Monitor => return lock(Owner::Unrecorded),
            Some(Purpose::Lock(owner)) if is_futex => return lock(owner),
            Some(Purpose::Lock(_)) => {
                *cause = WaitKind::Lock.into();
                return Role::Work;
            }
            Some(Purpose::Work) => return Role::Work,
            _ if is_futex && is_mutex_call(blocked.arguments) => {
                return lock(if first == Some(Purpose::Condition) {
                    Owner::Mutex
                } else {
                    Owner::Unrecorded
                });
            }
            Some(Purpose::PythonLock) if is_futex && first == purpose => return lock(Owner::Unrecorded),
            _ => {}
        }
        // The kernel also takes a stack when it preempts a thread, which is then in no blocking call.
        if stack.end != StackEnd::Complete || blocked.call.is_none() {
            return Role::Idle;
        }
        // The C library's own depth differs from call to call.
        let system = stack.frames.iter().take_while(|frame| frame.module == stack.frames[0].module).count();
        let depth = if system == stack.frames.len() { system } else { stack.frames.len() - system };
        let takes_work = kind == WaitKind::Poll || purpose == Some(Purpose::NextWork);
        let may_be_inner = !takes_work && matches!(kind, Sleep | Network | Pipe);
        let rank = if takes_work { 0 } else { 2 * depth + usize::from(may_be_inner) };
        let place = Place { rank, hash: FxBuildHasher.hash_one(&stack.frames), may_be_inner };
        if self.nesting.visit(tid, blocked.time, place) { Role::Work } else { Role::Idle }
    }

    fn purpose(&mut self, pid: u32, frame: Frame, sink: &Sink) -> Option<Purpose> {
        if let Some(known) = self.purposes.get(&frame) {
            return *known;
        } else if self.purposes.len() >= MAX_FRAMES || self.symbols.len() >= MAX_TABLES {
            (self.purposes, self.symbols) = Default::default();
        }
        let purpose = match sink.runtimes().name_of(frame) {
            Some(name) if name.file.as_ref().is_some_and(|file| is_python(file)) => {
                let file = name.owner.as_deref().unwrap_or_default();
                let is_event = PYTHON_EVENTS.iter().any(|events| file.starts_with(events));
                Some(if is_event && !name.function.ends_with("__enter__") {
                    Purpose::Condition
                } else {
                    Purpose::PythonLock
                })
            }
            Some(name) => purpose_of_name(&name.function),
            None => sink.tasks().space(pid).and_then(|space| self.purpose_of_symbol(space, frame)),
        };
        *self.purposes.entry(frame).or_insert(purpose)
    }

    fn purpose_of_symbol(&mut self, space: &AddressSpace, frame: Frame) -> Option<Purpose> {
        let (_, module, _) = space.modules().find(|(_, module, _)| module.id == frame.module)?;
        // Python's `SimpleQueue` has no Python frame of its own.
        if module.definition.path.contains("/_queue.") {
            return Some(Purpose::Condition);
        }
        let symbols = self.symbols.entry(module.id).or_insert_with(|| {
            [SHT_SYMTAB, SHT_DYNSYM].into_iter().find_map(|kind| SymbolTable::read(module.elf()?, kind))
        });
        purpose_of_name(&symbols.as_ref()?.function(frame.address)?.name()?)
    }
}

fn is_python(file: &str) -> bool {
    file.ends_with(".py") || ["<string>", "<stdin>"].contains(&file) || file.starts_with("<frozen ")
}

/// Whether a futex call is one that only a mutex makes. It is all there is to go by without symbols.
fn is_mutex_call([_, operation, value]: [u64; 3]) -> bool {
    match operation as i32 & libc::FUTEX_CMD_MASK {
        libc::FUTEX_WAIT => value as u32 == CONTENDED,
        operation => operation == libc::FUTEX_LOCK_PI,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mangled_names_show_their_purpose() {
        let rust = "_ZN3std3sys4sync5mutex5futex5Mutex14lock_contended17h0123456789abcdefE";
        assert_eq!(purpose_of_name(rust), Some(Purpose::Lock(Owner::Unrecorded)));
        assert_eq!(purpose_of_name("___pthread_mutex_lock"), Some(Purpose::Lock(Owner::Mutex)));
        assert_eq!(purpose_of_name("pthread_mutex_unlock"), None);
    }
}
