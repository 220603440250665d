//! Counts a DPDK program's polls with a receive callback, which `rte_eth_rx_burst` runs after each one.
//!
//! Invariant: the program is never stopped, and works at every moment, also if we die. The callbacks are
//! put in the unused part of a port's array of callbacks. One byte of the pointer to that array then turns
//! them on and off, since only a write of one byte from outside is sure to be atomic.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use farprof_capture::AddressSpace;
use farprof_sys::procfs;
use farprof_wire::polls::LARGEST_BURST;
use object::{Object, ObjectSymbol};

use super::room::Room;
use crate::arch::POLL_CALLBACK;
use crate::sink::Sink;

/// One entry for each port, since DPDK 21.11: eight words for receiving, then eight for sending.
const TABLE: &[u8] = b"rte_eth_fp_ops";
const ENTRY_WORDS: usize = 16;
/// The word of an entry that points to the queues, until DPDK 23.07 and afterwards. That of the callbacks follows.
const QUEUES_WORDS: [usize; 2] = [3, 0];
const MAX_PORTS: usize = 1024;
const MAX_QUEUES: usize = 128;
/// A `struct rte_eth_rxtx_callback` has three words. The sum of packets follows, then a count for each size.
const PACKETS_OFFSET: u64 = 24;
const COUNTS_OFFSET: u64 = 32;
const SIZES: usize = LARGEST_BURST + 1;

/// What a queue's callback has counted. The counts wrap around.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Counts {
    pub packets: u64,
    pub polls: [u32; SIZES],
}

/// A port that has been started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Port {
    number: usize,
    /// Where the pointer to its callbacks is, and that pointer.
    pointer_at: u64,
    callbacks: u64,
    array_bytes: u64,
    queues: usize,
}

struct Hooked {
    port: Port,
    /// The pointer while the callbacks are on.
    moved: u64,
}

pub struct Queue {
    pub port: usize,
    pub number: usize,
    callback: u64,
}

pub struct Dpdk {
    memory: File,
    /// Each with its number of ports. A program may have a copy of its library's, which is then unused.
    tables: Vec<(u64, usize)>,
    room: Room,
    code: Option<u64>,
    hooked: Vec<Hooked>,
    /// Each keeps its callback while its port is stopped and started.
    pub queues: Vec<Queue>,
}

/// The same pointer with one byte changed, so that it leads `least` to `most` bytes further on.
fn moved_by_one_byte(pointer: u64, least: u64, most: u64) -> Option<u64> {
    let [low, next, ..] = pointer.to_le_bytes().map(u64::from);
    let steps = [(255 - next).min(most / 256) * 256, (255 - low).min(most) / 8 * 8];
    steps.into_iter().find(|step| *step >= least).map(|step| pointer + step)
}

impl Dpdk {
    /// `None` if it has no table of ports.
    pub fn open(pid: u32, sink: &mut Sink) -> Result<Option<Self>> {
        let text = procfs::read_maps(pid).context("its mappings cannot be read")?;
        let (maps, mut space): (Vec<_>, _) = (procfs::parse_maps(&text).collect(), AddressSpace::default());
        for map in maps.iter().filter(|map| map.executable && map.inode != 0) {
            sink.processes().map_into(&mut space, pid, map);
        }
        let mut tables = Vec::new();
        for (start, module, first) in space.modules() {
            let Some(object) = module.elf().and_then(|elf| elf.object().ok()) else { continue };
            let mut symbols = object.dynamic_symbols().chain(object.symbols());
            let table = symbols.find(|symbol| symbol.is_definition() && symbol.name_bytes() == Ok(TABLE));
            tables.extend(table.map(|table| {
                let ports = (table.size() as usize / (8 * ENTRY_WORDS)).min(MAX_PORTS);
                (table.address().wrapping_add(start.0).wrapping_sub(first.0), ports)
            }));
        }
        if tables.is_empty() {
            return Ok(None);
        }
        let directory = procfs::live_directory(pid);
        let memory = OpenOptions::new().read(true).write(true).open(format!("{directory}/mem"));
        let memory = memory.context("its memory cannot be written, which may take --sudo")?;
        let program = std::fs::read_link(format!("{directory}/exe")).unwrap_or_default();
        let room = Room::find(&space, &maps, program.as_os_str().as_bytes());
        Ok(Some(Self { memory, tables, room, code: None, hooked: Vec::new(), queues: Vec::new() }))
    }

    fn words(&self, address: u64, count: usize) -> io::Result<Vec<u64>> {
        let mut bytes = vec![0; 8 * count];
        self.memory.read_exact_at(&mut bytes, address)?;
        Ok(bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect())
    }

    fn write_words(&self, address: u64, words: &[u64]) -> io::Result<()> {
        self.memory
            .write_all_at(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>(), address)
    }

    /// A started port's two arrays of callbacks lie one after the other. A stopped one has one dummy for both.
    fn started_ports(&self) -> io::Result<Vec<Port>> {
        let mut ports = Vec::new();
        for &(table, count) in &self.tables {
            for (number, entry) in self.words(table, count * ENTRY_WORDS)?.chunks(ENTRY_WORDS).enumerate() {
                let array_bytes = |word: usize| entry[8 + word + 1].wrapping_sub(entry[word + 1]);
                let is_array = |word: &usize| {
                    array_bytes(*word).is_power_of_two() && (256..=1 << 19).contains(&array_bytes(*word))
                };
                let Some(word) = QUEUES_WORDS.into_iter().find(is_array) else { continue };
                let array_bytes = array_bytes(word);
                let Ok(queues) = self.words(entry[word], MAX_QUEUES.min(array_bytes as usize / 16)) else {
                    continue;
                };
                ports.push(Port {
                    number,
                    pointer_at: table + 8 * (number * ENTRY_WORDS + word + 1) as u64,
                    callbacks: entry[word + 1],
                    array_bytes,
                    queues: queues.iter().rposition(|queue| *queue != 0).map_or(0, |last| last + 1),
                });
            }
        }
        ports.retain(|port| port.queues > 0);
        Ok(ports)
    }

    /// Prepares the ports that have been started since the last call, and gives why some cannot be counted.
    /// The callbacks must be off. It fails once the process has ended or run another program.
    pub fn find_ports(&mut self) -> io::Result<Vec<String>> {
        let ports = self.started_ports()?;
        for stopped in self.hooked.extract_if(.., |hooked| !ports.contains(&hooked.port)).collect::<Vec<_>>()
        {
            self.unhook(&stopped)?;
        }
        let mut refusals = Vec::new();
        for port in ports {
            if self.hooked.iter().all(|hooked| hooked.port != port)
                && let Err(error) = self.hook(port)
            {
                refusals.push(format!("port {}: {error}", port.number));
            }
        }
        Ok(refusals)
    }

    fn has_no_callbacks(&self, address: u64, queues: usize) -> io::Result<bool> {
        Ok(self.words(address, queues)?.iter().all(|callback| *callback == 0))
    }

    fn hook(&mut self, port: Port) -> Result<()> {
        const NO_ROOM: &str = "the process has no spare bytes for the counters";
        let used = 8 * port.queues as u64;
        let moved = moved_by_one_byte(port.callbacks, used, port.array_bytes - used).context(NO_ROOM)?;
        anyhow::ensure!(
            self.has_no_callbacks(port.callbacks, port.queues)?,
            "it has receive callbacks of its own"
        );
        let code = POLL_CALLBACK.context("that works only on x86-64")?;
        self.code = self.code.or_else(|| self.room.place_code(&self.memory, code));
        let mut callbacks = Vec::new();
        for number in 0..port.queues {
            let known = self.queues.iter().find(|queue| (queue.port, queue.number) == (port.number, number));
            if let Some(queue) = known {
                callbacks.push(queue.callback);
                continue;
            }
            let callback =
                self.room.take_data(&self.memory, COUNTS_OFFSET + 4 * SIZES as u64).context(NO_ROOM)?;
            self.write_words(callback, &[0, self.code.context(NO_ROOM)?, callback + COUNTS_OFFSET])?;
            self.queues.push(Queue { port: port.number, number, callback });
            callbacks.push(callback);
        }
        self.write_words(moved, &callbacks)?;
        self.hooked.push(Hooked { port, moved });
        Ok(())
    }

    /// Clears the callbacks of a port that has stopped, since it may come back with more queues.
    fn unhook(&self, Hooked { port, moved }: &Hooked) -> io::Result<()> {
        self.write_words(*moved, &vec![0; port.queues])
    }

    /// Turns the callbacks on or off, for each port that is as it was.
    pub fn set_on(&self, is_on: bool) -> io::Result<()> {
        for &Hooked { port, moved } in &self.hooked {
            let (from, to) = if is_on { (port.callbacks, moved) } else { (moved, port.callbacks) };
            // While ours are on, the program's own would not run.
            if is_on && !self.has_no_callbacks(port.callbacks, port.queues)?
                || self.words(port.pointer_at, 1)? != [from]
            {
                continue;
            }
            let byte = u64::from((from ^ to).trailing_zeros() / 8);
            self.memory.write_all_at(&[(to >> (8 * byte)) as u8], port.pointer_at + byte)?;
        }
        Ok(())
    }

    pub fn counts(&self, queue: &Queue) -> io::Result<Counts> {
        let mut bytes = [0; 8 + 4 * SIZES];
        self.memory.read_exact_at(&mut bytes, queue.callback + PACKETS_OFFSET)?;
        let (halves, _) = bytes.as_chunks::<4>();
        let half = |index: usize| u32::from_le_bytes(halves[index]);
        let packets = u64::from(half(0)) | u64::from(half(1)) << 32;
        Ok(Counts { packets, polls: std::array::from_fn(|size| half(2 + size)) })
    }
}

/// For a recording that fails.
impl Drop for Dpdk {
    fn drop(&mut self) {
        // It fails only if the process has gone.
        let _ = self.set_on(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moved_pointer_differs_in_one_byte_and_stays_in_the_unused_part() {
        let mut refused = 0;
        for pointer in (0x7f00_0000..0x7f01_0000).step_by(8) {
            let Some(moved) = moved_by_one_byte(pointer, 32, 8160) else {
                refused += 1;
                continue;
            };
            assert_eq!((moved ^ pointer).to_le_bytes().iter().filter(|byte| **byte != 0).count(), 1);
            assert!((32..=8160).contains(&(moved - pointer)) && moved % 8 == 0);
        }
        assert_eq!(refused, 4);
    }
}
