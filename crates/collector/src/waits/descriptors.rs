//! What a process's descriptors refer to, and since when that is known.

use std::fs;

use farprof_log::Logged;
use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};

use super::cause::WaitKind;
use farprof_sys::clock::RunClock;

const KEPT: usize = 4096;

#[derive(Clone)]
pub struct Opened {
    pub kind: WaitKind,
    pub name: String,
    pub first_seen: u64,
    last_seen: u64,
}

pub struct Descriptors {
    clock: RunClock,
    known: FxHashMap<(u32, i32), Opened>,
}

impl Descriptors {
    pub fn new(clock: RunClock) -> Self {
        Self { clock, known: FxHashMap::default() }
    }

    /// The descriptor as it was at `time` or later.
    pub fn find(&mut self, pid: u32, number: i32, time: u64) -> Option<Opened> {
        if self.known.len() > KEPT {
            self.known.clear();
        }
        let known = self.known.get(&(pid, number));
        if let Some(known) = known.filter(|known| known.last_seen >= time) {
            return Some(known.clone());
        }
        let link = format!("/proc/{pid}/fd/{number}");
        let name =
            fs::read_link(&link).ok_or_log(format_args!("read {link}"))?.to_string_lossy().into_owned();
        let now = self.clock.now();
        let opened = match known.filter(|known| known.name == name) {
            Some(known) => Opened { last_seen: now, ..known.clone() },
            None => Opened { kind: kind_of(&name, &link), name, first_seen: now, last_seen: now },
        };
        self.known.insert((pid, number), opened.clone());
        Some(opened)
    }
}

fn kind_of(name: &str, link: &str) -> WaitKind {
    const PREFIXES: [(&str, WaitKind); 8] = [
        ("socket:", WaitKind::Network),
        ("pipe:", WaitKind::Pipe),
        ("anon_inode:[timerfd", WaitKind::Sleep),
        ("anon_inode:[signalfd", WaitKind::Signal),
        ("anon_inode:", WaitKind::Poll),
        ("/dev/pts/", WaitKind::Terminal),
        ("/dev/ptmx", WaitKind::Terminal),
        ("/dev/tty", WaitKind::Terminal),
    ];
    if let Some((_, kind)) = PREFIXES.iter().find(|(prefix, _)| name.starts_with(prefix)) {
        return *kind;
    }
    // A plain `stat` would ask the file's server, which may be what the thread is waiting for.
    let status = rustix::fs::statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE);
    match status.map_or(FileType::RegularFile, |status| FileType::from_raw_mode(status.stx_mode.into())) {
        FileType::Fifo => WaitKind::Pipe,
        FileType::CharacterDevice => WaitKind::Other,
        _ => WaitKind::Disk,
    }
}
