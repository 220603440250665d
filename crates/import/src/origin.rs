//! The machine that made a perf.data. It alone can vouch for a file whose build-id was not recorded.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::time::SystemTime;

/// What the kernel said of a mapped file. What it did not say is zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The major and minor number.
    pub device: (u32, u32),
    pub inode: u64,
    /// Tells apart the files that have had one inode.
    pub generation: u32,
}

pub trait Origin {
    /// The file at `path`, if it is the one that was mapped and has not changed since.
    fn file(&mut self, path: &str, stamp: Stamp) -> Option<File>;

    /// A list in the form of /proc/kallsyms, if the recorded kernel is still running.
    fn kallsyms(&mut self) -> Option<File>;

    /// The vdso of 64-bit processes, if the recorded kernel is still running.
    fn vdso(&mut self) -> Option<Vec<u8>> {
        None
    }
}

pub(crate) struct ThisMachine {
    has_its_name: bool,
    runs_its_kernel: bool,
    recorded: SystemTime,
}

impl ThisMachine {
    /// `None` if the recording names another machine. One that is cut off names none.
    pub fn if_it_made(
        machine: &farprof_wire::Machine,
        kernel_id: Option<&[u8]>,
        recorded: SystemTime,
    ) -> Option<Self> {
        let is_ours = |file: &str, text: &str| {
            fs::read_to_string(format!("/proc/sys/kernel/{file}")).is_ok_and(|ours| ours.trim_end() == text)
        };
        let has_its_name = is_ours("hostname", &machine.hostname);
        let runs_its_kernel = match kernel_id.zip(farprof_symbols::running_build_id(None)) {
            Some((recorded, running)) => recorded == running,
            None => is_ours("osrelease", &machine.kernel),
        };
        let this = Self { has_its_name, runs_its_kernel: has_its_name && runs_its_kernel, recorded };
        (has_its_name || machine.hostname.is_empty()).then_some(this)
    }
}

impl Origin for ThisMachine {
    #[cfg(target_os = "linux")]
    fn file(&mut self, path: &str, stamp: Stamp) -> Option<File> {
        use std::os::unix::fs::MetadataExt;

        use rustix::fs::{major, minor};
        use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

        const FS_IOC_GETVERSION: Opcode = opcode::read::<std::ffi::c_long>(b'v', 1);
        let about = fs::metadata(path).ok().filter(|about| about.is_file() && about.ino() == stamp.inode)?;
        let changed = std::time::Duration::new(about.ctime().try_into().ok()?, about.ctime_nsec() as u32);
        // On an overlay file system the two devices differ, so they count only in place of a name.
        let is_here = self.has_its_name || stamp.device == (major(about.dev()), minor(about.dev()));
        let file =
            (is_here && SystemTime::UNIX_EPOCH + changed <= self.recorded).then(|| File::open(path))?.ok()?;
        let mut now = 0;
        // SAFETY: for this request a file system writes at most a `long`.
        let asked = unsafe { ioctl(&file, Updater::<FS_IOC_GETVERSION, std::ffi::c_long>::new(&mut now)) };
        let is_reused = stamp.generation != 0 && asked.is_ok() && now as u32 != stamp.generation;
        (!is_reused).then_some(file)
    }

    #[cfg(not(target_os = "linux"))]
    fn file(&mut self, _: &str, _: Stamp) -> Option<File> {
        let _ = (self.has_its_name, self.recorded);
        None
    }

    fn kallsyms(&mut self) -> Option<File> {
        self.runs_its_kernel.then(|| File::open("/proc/kallsyms").ok())?
    }

    fn vdso(&mut self) -> Option<Vec<u8>> {
        let maps = self.runs_its_kernel.then(|| fs::read_to_string("/proc/self/maps").ok())??;
        let mut bounds = maps.lines().find(|line| line.ends_with(" [vdso]"))?.split(['-', ' ']);
        let mut next = || u64::from_str_radix(bounds.next()?, 16).ok();
        let (start, end, mut memory) = (next()?, next()?, File::open("/proc/self/mem").ok()?);
        let mut image = vec![0; (end - start) as usize];
        memory.seek(SeekFrom::Start(start)).and_then(|_| memory.read_exact(&mut image)).ok()?;
        Some(image)
    }
}
