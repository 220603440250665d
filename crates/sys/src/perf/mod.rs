//! Opens and controls perf events.

pub mod abi;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};

use farprof_log::Logged;

pub use self::abi::Attr;

/// What an event watches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Watch {
    ThisThread,
    Thread(u32),
    /// Whatever runs on the event's CPU.
    Everything,
    /// Whatever runs there of the control group whose directory is open as this descriptor.
    Group(RawFd),
}

/// What an event has counted, with all that inherited it. Zero where `read_format` lacks the field.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    pub value: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
    pub lost: u64,
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            value: self.value + other.value,
            enabled_ns: self.enabled_ns + other.enabled_ns,
            running_ns: self.running_ns + other.running_ns,
            lost: self.lost + other.lost,
        }
    }
}

#[derive(Debug)]
pub struct Event {
    file: File,
    read_format: u64,
}

/// For a file that stands in for an event, as the owner of a ring that is replayed.
impl From<File> for Event {
    fn from(file: File) -> Self {
        Self { file, read_format: 0 }
    }
}

fn checked(status: libc::c_int) -> io::Result<libc::c_int> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

fn perf_event_open(attr: &mut Attr, pid: i32, cpu: i32, leader: RawFd, flags: u32) -> io::Result<RawFd> {
    let (attr, flags) = (std::ptr::from_mut(attr), libc::c_ulong::from(flags));
    // SAFETY: `attr` is a whole structure, and the kernel checks the size that it states.
    checked(unsafe { libc::syscall(libc::SYS_perf_event_open, attr, pid, cpu, leader, flags) } as libc::c_int)
}

/// Whether perf_event_open exists and passes any seccomp filter. The kernel checks its flags before
/// any rights, so a call with unknown flags shows that.
pub fn reaches_kernel() -> bool {
    perf_event_open(&mut Attr::default(), 0, -1, -1, 1 << 30)
        .is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
}

impl Event {
    /// `cpu` is `None` for every CPU.
    pub fn open(attr: &Attr, watch: Watch, cpu: Option<u32>) -> io::Result<Self> {
        Self::open_in_group(attr, watch, cpu, None)
    }

    /// A group's events are on counters together, or not at all.
    pub fn open_in_group(
        attr: &Attr,
        watch: Watch,
        cpu: Option<u32>,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        let leader = leader.map_or(-1, |leader| leader.file.as_raw_fd());
        let mut attr = Attr { size: size_of::<Attr>() as u32, ..*attr };
        let (pid, flags) = match watch {
            Watch::ThisThread => (0, 0),
            Watch::Thread(tid) => (tid as i32, 0),
            Watch::Everything => (-1, 0),
            Watch::Group(directory) => (directory, abi::PERF_FLAG_PID_CGROUP),
        };
        let cpu = cpu.map_or(-1, |cpu| cpu as i32);
        let (kind, config) = (attr.type_, attr.config);
        let fd = perf_event_open(&mut attr, pid, cpu, leader, flags).logged(format_args!(
            "open perf event type {kind}, config {config:#x} on pid {pid}, CPU {cpu}"
        ))?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        // Kernels before 3.14 lack the flag that does this.
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)?;
        Ok(Self { file, read_format: attr.read_format })
    }

    /// Also reaches the events that were inherited from this one.
    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let request = if enabled { abi::PERF_EVENT_IOC_ENABLE } else { abi::PERF_EVENT_IOC_DISABLE };
        self.control(request, 0).logged("switch a perf event")
    }

    fn control(&self, request: u32, number: i32) -> io::Result<()> {
        // SAFETY: these requests take a number, not a pointer.
        checked(unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, number as libc::c_long) }).map(drop)
    }

    /// Whether each of its samples, and of those that inherit it, raises SIGIO in this process.
    pub fn set_signalling(&self, signals: bool) -> io::Result<()> {
        let (fd, flags) = (self.file.as_raw_fd(), if signals { libc::O_ASYNC } else { 0 });
        // SAFETY: neither request takes a pointer.
        unsafe {
            checked(libc::fcntl(fd, libc::F_SETOWN, std::process::id()))?;
            checked(libc::fcntl(fd, libc::F_SETFL, flags)).map(drop)
        }
    }

    /// Sends this event's records to a ring on the same CPU, with the same clock.
    pub fn write_to(&self, ring: &crate::ring::Ring) -> io::Result<()> {
        self.control(abi::PERF_EVENT_IOC_SET_OUTPUT, ring.as_fd().as_raw_fd())
    }

    /// The id that its records carry. Needs `PERF_FORMAT_ID`, which is older than the ioctl.
    pub fn id(&self) -> io::Result<u64> {
        self.read().map(|(_, id)| id)
    }

    pub fn counts(&self) -> io::Result<Counts> {
        self.read().map(|(counts, _)| counts)
    }

    fn read(&self) -> io::Result<(Counts, u64)> {
        let mut bytes = [0; 40];
        let length = (&self.file).read(&mut bytes).logged("read a perf event")?;
        let mut words = bytes[..length].as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
        let value = words.next().unwrap_or(0);
        let mut field =
            |bit: u32| if self.read_format & u64::from(bit) != 0 { words.next().unwrap_or(0) } else { 0 };
        let enabled_ns = field(abi::PERF_FORMAT_TOTAL_TIME_ENABLED);
        let running_ns = field(abi::PERF_FORMAT_TOTAL_TIME_RUNNING);
        let id = field(abi::PERF_FORMAT_ID);
        Ok((Counts { value, enabled_ns, running_ns, lost: field(abi::PERF_FORMAT_LOST) }, id))
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
