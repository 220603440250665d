//! The counters by which a program knows that someone watches its USDT probes.
//!
//! Invariant: each one that was raised is lowered at the end, in forked children too. One that stays
//! raised, because we were killed, only makes the program work out the probe's arguments.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;

use farprof_elf::ProcessAddr;
use farprof_log::Logged;
use farprof_sys::{memory, procfs};

use crate::SECOND;
use crate::sink::Sink;

/// A counter that is not mapped this long after its code was, will not be.
const PATIENCE: u64 = SECOND;

#[derive(Clone, Copy)]
struct Semaphore {
    pid: u32,
    address: ProcessAddr,
    /// When it was raised, or else when it came to be wanted.
    since: u64,
    is_raised: bool,
}

#[derive(Default)]
pub struct Semaphores {
    all: Vec<Semaphore>,
    has_wanted: bool,
}

impl Semaphores {
    pub fn want(&mut self, pid: u32, address: ProcessAddr, since: u64) {
        if self.all.iter().all(|own| (own.pid, own.address) != (pid, address)) {
            self.all.push(Semaphore { pid, address, since, is_raised: false });
            self.has_wanted = true;
        }
    }

    pub fn fork(&mut self, parent: u32, child: u32, time: u64) {
        for own in self.all.iter().filter(|own| own.pid == parent).copied().collect::<Vec<_>>() {
            let is_raised = own.is_raised && own.since < time;
            self.all.push(Semaphore { pid: child, is_raised, ..own });
            self.has_wanted |= !is_raised;
        }
    }

    /// The process has ended, or runs another program.
    pub fn forget(&mut self, pid: u32) {
        self.all.retain(|own| own.pid != pid);
    }

    pub fn raise_wanted(&mut self, sink: &mut Sink) {
        if !std::mem::take(&mut self.has_wanted) {
            return;
        }
        self.all.retain_mut(|Semaphore { pid, address, since, is_raised }| {
            let outcome = match *is_raised {
                true => return true,
                false if is_mapped(*pid, *address) => add(*pid, *address, 1),
                false if sink.now() >= *since + PATIENCE => Err(io::ErrorKind::NotFound.into()),
                false => {
                    self.has_wanted = true;
                    return true;
                }
            };
            if let Some(error) = outcome.as_ref().err().filter(|_| crate::subject::is_running(*pid)) {
                sink.warn(format!(
                    "A process may have skipped its USDT probes, since their semaphore could not be written ({error}). Add --sudo."
                ));
            }
            (*since, *is_raised) = (sink.now(), outcome.is_ok());
            *is_raised
        });
    }

    pub fn lower_all(&mut self) {
        for Semaphore { pid, address, .. } in self.all.drain(..).filter(|own| own.is_raised) {
            add(pid, address, -1).ok_or_log(format_args!("lower a semaphore of pid {pid}"));
        }
    }
}

/// For a recording that fails.
impl Drop for Semaphores {
    fn drop(&mut self) {
        self.lower_all();
    }
}

/// Adds `change` to the counter, but not below zero.
fn add(pid: u32, address: ProcessAddr, change: i16) -> io::Result<()> {
    let mut count = [0; 2];
    memory::read_process(pid, address.0, &mut count)?;
    let count = u16::from_ne_bytes(count).saturating_add_signed(change);
    let memory = OpenOptions::new().write(true).open(format!("{}/mem", procfs::live_directory(pid)))?;
    memory.write_all_at(&count.to_ne_bytes(), address.0)
}

/// A loader maps a library's code before its data, and what is written in between would be lost.
fn is_mapped(pid: u32, address: ProcessAddr) -> bool {
    let maps = procfs::read_maps(pid).unwrap_or_default();
    procfs::parse_maps(&maps).any(|map| map.writable && (map.start..map.end).contains(&address.0))
}
