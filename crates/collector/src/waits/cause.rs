//! Says what a thread waits for, from its system call and the kernel functions that it is in.

use std::path::Path;

use farprof_capture::Tasks;
use farprof_runtimes::RuntimeWait;
use farprof_sys::arch::arm;
use farprof_unwind::Memory;

use super::descriptors::Descriptors;
use super::role::Roles;
use super::variables::Variables;
use crate::arch;
use farprof_sys::clock::RunClock;

/// `poll` or `select` on more than this is not looked into.
const MAX_POLLED: u64 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum WaitKind {
    /// A mutex, condition, semaphore or file lock.
    Lock,
    /// To enter a JVM's monitor, as `synchronized` does.
    Monitor,
    /// `Object.wait`.
    MonitorWait,
    /// `LockSupport.park`, which is under the locks and queues of `java.util.concurrent`.
    Park,
    /// Python's global interpreter lock.
    Gil,
    Sleep,
    Disk,
    Network,
    Pipe,
    Terminal,
    /// Any of several descriptors, or an event.
    Poll,
    /// The end of a thread or child process.
    Join,
    Signal,
    Stopped,
    Cpu,
    Other,
    Unknown,
}

impl WaitKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lock => "lock",
            Self::Monitor => "monitor",
            Self::MonitorWait => "monitor-wait",
            Self::Park => "park",
            Self::Gil => "gil",
            Self::Sleep => "sleep",
            Self::Disk => "disk",
            Self::Network => "network",
            Self::Pipe => "pipe",
            Self::Terminal => "terminal",
            Self::Poll => "poll",
            Self::Join => "join",
            Self::Signal => "signal",
            Self::Stopped => "stopped",
            Self::Cpu => "cpu",
            Self::Other => "other",
            Self::Unknown => "unknown",
        }
    }

    /// What being in this kernel function shows.
    pub fn of_kernel_function(name: &str) -> Option<Self> {
        const PREFIXES: [(WaitKind, &[&str]); 7] = [
            (
                WaitKind::Disk,
                &["io_schedule", "folio_wait", "wait_on_page", "jbd2_log_wait", "balance_dirty", "rpc_wait"],
            ),
            (
                WaitKind::Pipe,
                &["pipe_read", "pipe_write", "pipe_wait", "anon_pipe_", "fifo_open", "wait_for_partner"],
            ),
            (
                WaitKind::Network,
                &["sk_wait", "sk_stream_wait", "inet_", "unix_", "tcp_", "__skb_wait", "sock_"],
            ),
            (WaitKind::Terminal, &["n_tty_"]),
            (WaitKind::Lock, &["futex_wait", "rwsem_down", "__mutex_lock", "locks_lock", "fcntl_setlk"]),
            (WaitKind::Sleep, &["hrtimer_nanosleep"]),
            (WaitKind::Stopped, &["do_signal_stop", "ptrace_stop", "__refrigerator", "do_freezer_trap"]),
        ];
        let found =
            PREFIXES.iter().find(|(_, prefixes)| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        found.map(|(kind, _)| *kind)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Cause {
    pub kind: WaitKind,
    pub object: Option<String>,
}

/// The futex under such a wait is the waiting thread's own, so it names no object.
impl From<RuntimeWait> for Cause {
    fn from(wait: RuntimeWait) -> Self {
        Self::from(match wait {
            RuntimeWait::Monitor => WaitKind::Monitor,
            RuntimeWait::Notification => WaitKind::MonitorWait,
            RuntimeWait::Park => WaitKind::Park,
            RuntimeWait::Sleep => WaitKind::Sleep,
            RuntimeWait::Join => WaitKind::Join,
        })
    }
}

impl From<WaitKind> for Cause {
    fn from(kind: WaitKind) -> Self {
        Self { kind, object: None }
    }
}

/// A system call that can block, by what its arguments mean.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockingCall {
    Futex,
    /// The first argument is a descriptor.
    OnDescriptor,
    Poll,
    Select,
    Epoll,
    Plain(WaitKind),
}

macro_rules! calls {
    ($($call:expr => $($number:ident)*;)*) => {
        &[$($((libc::$number, stringify!($number), $call),)*)*]
    };
}

const CALLS: &[(libc::c_long, &str, BlockingCall)] = calls! {
    BlockingCall::Futex => SYS_futex;
    BlockingCall::OnDescriptor => SYS_read SYS_write SYS_readv SYS_writev SYS_pread64 SYS_pwrite64 SYS_preadv SYS_pwritev
        SYS_preadv2 SYS_pwritev2 SYS_fsync SYS_fdatasync SYS_fallocate SYS_ftruncate SYS_getdents64 SYS_accept
        SYS_accept4 SYS_connect SYS_recvfrom SYS_recvmsg SYS_recvmmsg SYS_sendto SYS_sendmsg SYS_sendmmsg;
    BlockingCall::Poll => SYS_ppoll;
    BlockingCall::Select => SYS_pselect6;
    BlockingCall::Epoll => SYS_epoll_pwait SYS_epoll_pwait2 SYS_io_uring_enter;
    BlockingCall::Plain(WaitKind::Sleep) => SYS_nanosleep SYS_clock_nanosleep;
    BlockingCall::Plain(WaitKind::Lock) => SYS_futex_waitv SYS_semop SYS_semtimedop SYS_flock SYS_fcntl;
    BlockingCall::Plain(WaitKind::Disk) => SYS_sync SYS_syncfs SYS_msync SYS_io_getevents;
    BlockingCall::Plain(WaitKind::Pipe) => SYS_msgrcv SYS_msgsnd SYS_mq_timedreceive SYS_mq_timedsend;
    BlockingCall::Plain(WaitKind::Join) => SYS_wait4 SYS_waitid SYS_clone SYS_clone3;
    BlockingCall::Plain(WaitKind::Signal) => SYS_rt_sigsuspend SYS_rt_sigtimedwait;
};

impl BlockingCall {
    /// `number` is that of a call which every architecture has.
    pub fn numbered(number: libc::c_long) -> Option<Self> {
        CALLS.iter().find(|call| call.0 == number).map(|call| call.2)
    }

    /// The call that a kernel function serves. A call's entry often jumps to a helper, and so
    /// leaves no frame of its own.
    pub fn of_kernel_function(name: &str) -> Option<Self> {
        const PREFIXES: [&str; 13] = [
            "__x64_sys_",
            "__riscv_sys_",
            "__arm64_sys_",
            "__arm64_compat_sys_",
            "__do_compat_sys_",
            "__do_sys_",
            "__se_sys_",
            "__sys_",
            "ksys_",
            "SyS_",
            "sys_",
            "do_sys_",
            "do_",
        ];
        let name = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix))?;
        let legacy = arch::LEGACY_CALLS.iter().find(|call| call.name == name).map(|call| call.successor);
        if let Some(number) = legacy.or_else(|| arm::common_call_named(name)) {
            return Self::numbered(number);
        }
        CALLS.iter().find(|call| call.1.strip_prefix("SYS_") == Some(name)).map(|call| call.2)
    }
}

/// What is known of a thread that has blocked.
pub struct Blocked {
    pub pid: u32,
    pub time: u64,
    pub call: Option<BlockingCall>,
    pub arguments: [u64; 3],
    /// What the kernel's side shows.
    pub hint: Option<WaitKind>,
}

/// A cause that was looked up after the thread blocked.
#[derive(Debug, Clone)]
pub struct LateCause {
    pub cause: Cause,
    /// If the wait had ended by this time, a descriptor may have been reused, and only this is sure.
    pub unless_ended_by: Option<(u64, Cause)>,
}

impl LateCause {
    pub fn for_wait_until(self, end: u64) -> Cause {
        self.unless_ended_by.filter(|(time, _)| end < *time).map_or(self.cause, |(_, sure)| sure)
    }
}

impl From<Cause> for LateCause {
    fn from(cause: Cause) -> Self {
        Self { cause, unless_ended_by: None }
    }
}

/// What has been looked up about the things that threads wait on.
pub struct Objects {
    descriptors: Descriptors,
    variables: Variables,
    pub roles: Roles,
}

impl Objects {
    pub fn new(clock: RunClock) -> Self {
        Self {
            descriptors: Descriptors::new(clock),
            variables: Variables::default(),
            roles: Roles::default(),
        }
    }
}

impl Blocked {
    pub fn cause(&self, memory: &mut impl Memory, objects: &mut Objects, tasks: &Tasks) -> LateCause {
        let Objects { descriptors, variables, .. } = objects;
        const FUTEX_PRIVATE: u64 = libc::FUTEX_PRIVATE_FLAG as u64;
        let [first, second, third] = self.arguments;
        let named = |kind, object| Cause { kind, object: Some(object) };
        // Without perf events a new thread is not known at once.
        let is_thread = |tid| {
            tasks.thread_name(tid).is_some() || Path::new(&format!("/proc/{}/task/{tid}", self.pid)).exists()
        };
        let cause = match self.call {
            _ if self.hint == Some(WaitKind::Stopped) => WaitKind::Stopped.into(),
            // The C library joins a thread by waiting for the kernel to clear its id.
            Some(BlockingCall::Futex)
                if second & FUTEX_PRIVATE == 0 && third as u32 > 2 && is_thread(third as u32) =>
            {
                named(WaitKind::Join, format!("thread {}", third as u32))
            }
            Some(BlockingCall::Futex) => {
                let futex = format!("futex {first:#x} in pid {}", self.pid);
                let variable = tasks.space(self.pid).and_then(|space| variables.name(space, first));
                named(WaitKind::Lock, variable.map(|name| format!("{name} ({futex})")).unwrap_or(futex))
            }
            Some(BlockingCall::OnDescriptor) => {
                let sure = named(self.hint.unwrap_or(WaitKind::Other), self.descriptor_name(first as i32));
                return self.of_descriptors(&[first as i32], sure, descriptors);
            }
            Some(BlockingCall::Poll) if second as u32 == 0 => WaitKind::Sleep.into(),
            Some(BlockingCall::Select) if first as u32 == 0 => WaitKind::Sleep.into(),
            Some(BlockingCall::Poll) if second <= MAX_POLLED => {
                let entries =
                    (0..second).map(|index| Some(memory.word(first.checked_add(8 * index)?)? as i32));
                return self.of_polled(&entries.collect::<Option<Vec<_>>>().unwrap_or_default(), descriptors);
            }
            Some(BlockingCall::Select) if first as u32 <= u64::BITS => {
                let mut sets =
                    [second, third].into_iter().filter(|set| *set != 0).map(|set| memory.word(set));
                let bits = sets.try_fold(0, |all, set| Some(all | set?)).unwrap_or(0);
                let polled: Vec<i32> = (0..first as i32).filter(|number| bits >> number & 1 == 1).collect();
                return self
                    .of_polled(if polled.len() as u64 <= MAX_POLLED { &polled } else { &[] }, descriptors);
            }
            Some(BlockingCall::Poll | BlockingCall::Select) => WaitKind::Poll.into(),
            Some(BlockingCall::Epoll) => named(WaitKind::Poll, self.descriptor_name(first as i32)),
            Some(BlockingCall::Plain(kind)) => kind.into(),
            None => self.hint.unwrap_or(WaitKind::Other).into(),
        };
        cause.into()
    }

    fn descriptor_name(&self, descriptor: i32) -> String {
        format!("fd {descriptor} in pid {}", self.pid)
    }

    fn of_polled(&self, numbers: &[i32], descriptors: &mut Descriptors) -> LateCause {
        let mut late = self.of_descriptors(numbers, WaitKind::Poll.into(), descriptors);
        // Files are always ready, so it is something else that holds the thread.
        if matches!(late.cause.kind, WaitKind::Disk | WaitKind::Other) {
            late.cause.kind = WaitKind::Poll;
        }
        late
    }

    /// Several descriptors give a kind only if they agree.
    fn of_descriptors(&self, numbers: &[i32], sure: Cause, descriptors: &mut Descriptors) -> LateCause {
        let opened = numbers
            .iter()
            .filter(|number| **number >= 0)
            .map(|number| descriptors.find(self.pid, *number, self.time));
        let opened: Vec<_> = opened.collect::<Option<_>>().unwrap_or_default();
        match opened.split_first() {
            Some((first, others)) if others.iter().all(|other| other.kind == first.kind) => {
                let known_since = opened.iter().map(|opened| opened.first_seen).max();
                LateCause {
                    cause: Cause { kind: first.kind, object: others.is_empty().then(|| first.name.clone()) },
                    unless_ended_by: known_since
                        .filter(|since| *since > self.time)
                        .map(|since| (since, sure)),
                }
            }
            _ => sure.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use farprof_unwind::StackCopy;

    use super::*;

    fn cause_of(call: BlockingCall, arguments: [u64; 3], bytes: &[u8]) -> LateCause {
        let blocked = Blocked { pid: std::process::id(), time: 0, call: Some(call), arguments, hint: None };
        let mut tasks = Tasks::default();
        tasks.thread_id(77, 77, &mut Default::default());
        let clock = RunClock::stopped();
        clock.start();
        blocked.cause(&mut StackCopy { start: 0x100, bytes }, &mut Objects::new(clock), &tasks)
    }

    #[test]
    fn a_call_is_known_by_its_number_its_entry_or_its_helper() {
        assert_eq!(BlockingCall::numbered(libc::SYS_futex), Some(BlockingCall::Futex));
        assert_eq!(BlockingCall::of_kernel_function("__arm64_sys_ppoll"), Some(BlockingCall::Poll));
        assert_eq!(BlockingCall::of_kernel_function("ksys_read"), Some(BlockingCall::OnDescriptor));
        assert_eq!(BlockingCall::of_kernel_function("do_syscall_64"), None);
    }

    #[test]
    fn a_descriptor_is_named_only_if_the_wait_outlasted_the_look_up() {
        let (reader, _writer) = std::io::pipe().unwrap();
        let late = cause_of(BlockingCall::OnDescriptor, [reader.as_raw_fd() as u64, 0, 0], &[]);
        let (long, short) = (late.clone().for_wait_until(u64::MAX), late.for_wait_until(1));
        assert_eq!((long.kind, short.kind), (WaitKind::Pipe, WaitKind::Other));
        assert!(long.object.unwrap().starts_with("pipe:[") && short.object.unwrap().starts_with("fd "));
    }

    #[test]
    fn poll_and_select_take_the_kind_that_their_descriptors_share() {
        let ((near, far), (reader, _writer)) = (UnixStream::pair().unwrap(), std::io::pipe().unwrap());
        let entries = [near.as_raw_fd(), 1, far.as_raw_fd(), 1, reader.as_raw_fd(), 1].map(i32::to_le_bytes);
        let kind = |count| cause_of(BlockingCall::Poll, [0x100, count, 0], entries.as_flattened()).cause.kind;
        assert_eq!(
            [0, 2, 3, 4].map(kind),
            [WaitKind::Sleep, WaitKind::Network, WaitKind::Poll, WaitKind::Poll]
        );
        let set = (1_u64 << near.as_raw_fd()).to_le_bytes();
        assert_eq!(cause_of(BlockingCall::Select, [64, 0x100, 0], &set).cause.kind, WaitKind::Network);
    }

    #[test]
    fn a_shared_futex_that_holds_a_thread_id_is_a_join() {
        let kind = |operation, value| cause_of(BlockingCall::Futex, [8, operation, value], &[]).cause.kind;
        assert_eq!(
            [kind(9, 77), kind(137, 77), kind(9, 78)],
            [WaitKind::Join, WaitKind::Lock, WaitKind::Lock]
        );
    }
}
