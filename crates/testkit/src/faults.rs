//! Finds and kills the processes of a test's own host or target, and fills their disks.

use std::fs::{self, File};
use std::path::Path;

use rustix::fs::FallocateFlags;
use rustix::process::{Pid, Signal};

#[derive(Debug)]
pub struct Process {
    pid: i32,
    pub name: String,
    /// Its command line.
    pub words: Vec<String>,
}

impl Process {
    /// The live ones whose `link` in /proc leads to `place`.
    pub(crate) fn all_with(link: &str, place: &Path) -> Vec<Self> {
        let read = |entry: fs::DirEntry| {
            let (pid, directory) = (entry.file_name().to_str()?.parse().ok()?, entry.path());
            fs::read_link(directory.join(link)).ok().filter(|own| own == place)?;
            let [name, line] = ["comm", "cmdline"].map(|file| fs::read_to_string(directory.join(file)).ok());
            let words = line?.split_terminator('\0').map(String::from).collect();
            Some(Self { pid, name: name?.trim_end().into(), words })
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(read).collect()
    }

    pub fn id(&self) -> u32 {
        self.pid as u32
    }

    /// It may have ended already.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    pub fn set_stopped(&self, stopped: bool) {
        self.signal(if stopped { Signal::STOP } else { Signal::CONT });
    }

    fn signal(&self, signal: Signal) {
        let _ = rustix::process::kill_process(Pid::from_raw(self.pid).unwrap(), signal);
    }
}

/// Takes all but `spare_bytes` of the small tmpfs that holds `directory`.
pub fn fill_disk(directory: &Path, spare_bytes: u64) {
    let filler = File::create(directory.join("filler")).unwrap();
    // Others may be writing too.
    crate::wait_until("the disk to be full", || {
        let disk = rustix::fs::fstatvfs(&filler).unwrap();
        assert!(disk.f_blocks * disk.f_frsize < 1 << 30, "{} is no small disk", directory.display());
        let room = (disk.f_bavail * disk.f_frsize).saturating_sub(spare_bytes);
        room == 0 || rustix::fs::fallocate(&filler, FallocateFlags::empty(), 0, room).is_ok()
    });
}
