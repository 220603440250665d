//! Perf events that fire when a thread reaches an instruction.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::perf::{Attr, Event, Watch, abi};
use crate::{arch, procfs};

const UPROBE_PMU: &str = "/sys/bus/event_source/devices/uprobe";

/// Turns `attr` into a hardware breakpoint. It needs no rights, and changes no code. A thread has
/// only a few, and one more gives `ENOSPC`. The address means nothing after an exec.
pub fn breakpoint(mut attr: Attr, address: u64) -> Attr {
    (attr.type_, attr.config, attr.bp_type) = (abi::PERF_TYPE_BREAKPOINT, 0, abi::HW_BREAKPOINT_X);
    (attr.config1, attr.config2) = (address, arch::BREAKPOINT_BYTES);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

/// An instruction in a file. The kernel writes a trap over it, so it must be where one starts.
pub struct Uprobe {
    path: CString,
    offset: u64,
    /// Fires when the function that starts there returns.
    pub on_return: bool,
}

impl Uprobe {
    /// Whether the kernel offers them as perf events, which takes Linux 4.17.
    pub fn is_supported() -> bool {
        Path::new(UPROBE_PMU).exists()
    }

    pub fn new(path: &Path, offset: u64) -> io::Result<Self> {
        Ok(Self { path: CString::new(path.as_os_str().as_bytes())?, offset, on_return: false })
    }

    /// In the very file that a process has mapped at `address`, whatever has become of its path.
    pub fn in_process(pid: u32, address: u64) -> io::Result<Self> {
        let maps = procfs::read_maps(pid)?;
        let map = procfs::parse_maps(&maps).find(|map| (map.start..map.end).contains(&address));
        let map = map.ok_or(io::ErrorKind::NotFound)?;
        let path = format!("{}/map_files/{:x}-{:x}", procfs::live_directory(pid), map.start, map.end);
        Self::new(path.as_ref(), address - map.start + map.offset)
    }

    /// Needs root. The event is never inherited: the kernel would look for its path in the memory
    /// of the task that forks, and fail that fork. Closing it takes tens of milliseconds.
    pub fn open(&self, mut attr: Attr, watch: Watch, cpu: Option<u32>) -> io::Result<Event> {
        // That kernel takes all code for Arm's, and would write its trap over two Thumb instructions.
        if cfg!(target_arch = "arm") {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "they are not safe on 32-bit Arm"));
        }
        let kind = procfs::read_text(format!("{UPROBE_PMU}/type")).and_then(|kind| kind.parse().ok());
        attr.type_ = kind.ok_or(io::ErrorKind::Unsupported)?;
        (attr.config, attr.config1, attr.config2) =
            (self.on_return.into(), self.path.as_ptr() as u64, self.offset);
        attr.set_inherit(0);
        Event::open(&attr, watch, cpu)
    }
}
