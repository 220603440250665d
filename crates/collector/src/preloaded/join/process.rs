//! A process that is to be joined, as its own memory describes it. Its files may have been replaced long ago.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use farprof_elf::{Elf, little_endian};
use farprof_shm::join::Request;
use farprof_sys::{errand, procfs};
use object::elf::{PT_DYNAMIC, PT_PHDR};

use crate::processes::files::rebuild_from_memory;

const DT_DEBUG: u64 = 21;
const MAX_DYNAMIC_ENTRIES: u64 = 4096;
/// How the C library's file is named. Debian's musl has the first.
const LIBC_NAMES: [&str; 3] = ["libc.so", "libc-2.", "ld-musl-"];

pub struct Process {
    pub pid: u32,
    /// It stays with the address space that it was opened on, so nothing is written after an exec.
    memory: File,
    auxiliary: Vec<u8>,
    pub libc: Library,
    /// Where [`errand::stub`] goes.
    pub stub: u64,
}

pub struct Library {
    pub elf: Elf,
    /// What to add to the file's addresses.
    pub bias: u64,
}

fn auxiliary_of(directory: &str) -> io::Result<Vec<u8>> {
    std::fs::read(format!("{directory}/auxv"))
}

/// Reads a process in words of its own size.
#[derive(Clone, Copy)]
struct Words<'a> {
    memory: &'a File,
    auxiliary: &'a [u8],
    bytes: usize,
}

impl Words<'_> {
    fn auxiliary_value(self, key: libc::c_ulong) -> u64 {
        let mut entries = self.auxiliary.chunks_exact(2 * self.bytes).map(|entry| entry.split_at(self.bytes));
        entries
            .find(|entry| little_endian(entry.0) as libc::c_ulong == key)
            .map_or(0, |entry| little_endian(entry.1))
    }

    /// The one that lies `index` words past `address`.
    fn at(self, address: u64, index: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.memory
            .read_exact_at(&mut bytes[..self.bytes], address.wrapping_add(index * self.bytes as u64))
            .ok()?;
        Some(u64::from_le_bytes(bytes))
    }

    /// The address of the first `link_map`, if the loader is not at work on its list.
    fn first_link(self) -> Option<u64> {
        let [headers, size, count] =
            [libc::AT_PHDR, libc::AT_PHENT, libc::AT_PHNUM].map(|key| self.auxiliary_value(key));
        let address_of = |kind: object::elf::ProgramType| {
            let mut all = (0..count).map(|index| headers.wrapping_add(index * size));
            self.at(all.find(|header| self.at(*header, 0).is_some_and(|first| first as u32 == kind.0))?, 2)
        };
        let dynamic = headers.wrapping_sub(address_of(PT_PHDR)?).wrapping_add(address_of(PT_DYNAMIC)?);
        let mut tags =
            (0..MAX_DYNAMIC_ENTRIES).map_while(|index| self.at(dynamic, 2 * index).filter(|tag| *tag != 0));
        let list = self.at(dynamic, 2 * tags.position(|tag| tag == DT_DEBUG)? as u64 + 1)?;
        // The fields of `r_debug` are a version, the first link, a breakpoint and the state.
        (self.at(list, 3)? as u32 == 0).then(|| self.at(list, 1))?
    }
}

/// The unused end of a page of code, if the stub fits there.
fn slack(elf: &Elf, bias: u64) -> Option<u64> {
    let page = rustix::param::page_size() as u64;
    elf.segments.iter().filter(|segment| segment.executable).find_map(|segment| {
        let end = bias.wrapping_add(segment.address.0).wrapping_add(segment.file_size);
        let start = end.checked_next_multiple_of(16)?;
        (start + errand::stub(elf.word_bytes()).len() as u64 <= end.checked_next_multiple_of(page)?)
            .then_some(start)
    })
}

impl Process {
    /// `None` while its loader is at work, as when it has only just started.
    pub fn open(pid: u32) -> Result<Option<Self>> {
        let directory = procfs::live_directory(pid);
        let memory = File::options().read(true).write(true).open(format!("{directory}/mem"));
        let memory = memory.context("its memory cannot be opened")?;
        let auxiliary = auxiliary_of(&directory).context("its auxiliary vector cannot be read")?;
        let program = File::open(format!("{directory}/exe")).ok().and_then(|file| Elf::open(&file).ok());
        let bytes = program.context("its program cannot be read")?.word_bytes();
        let words = Words { memory: &memory, auxiliary: &auxiliary, bytes };
        let loader = words.auxiliary_value(libc::AT_BASE);
        if loader == 0 {
            bail!("it is static, or was started by running the loader");
        }
        let Some(first) = words.first_link() else { return Ok(None) };
        let maps = procfs::read_maps(pid).context("its mappings cannot be read")?;
        let mapping_at =
            |address| procfs::parse_maps(&maps).find(|map| (map.start..map.end).contains(&address));
        // A link starts with a file's bias, its path, its dynamic section and the next link.
        let links = std::iter::successors(Some(first), |link| words.at(*link, 3));
        let libc = links.take(MAX_DYNAMIC_ENTRIES as usize).find_map(|link| {
            let (bias, map) = (words.at(link, 0)?, mapping_at(words.at(link, 2)?)?);
            let name = map.path.rsplit(|byte| *byte == b'/').next()?;
            LIBC_NAMES.iter().any(|start| name.starts_with(start.as_bytes())).then_some(())?;
            Some(Library { elf: Elf::from_bytes(rebuild_from_memory(pid, &maps, &map)?).ok()?, bias })
        });
        let libc = libc.context("its C library is neither glibc nor musl")?;
        let slack_at = |start: u64, bias: Option<u64>| {
            let mut headers = vec![0; 4096];
            memory.read_exact_at(&mut headers, start).ok()?;
            slack(&Elf::from_bytes(headers).ok()?, bias?)
        };
        let program = || mapping_at(words.auxiliary_value(libc::AT_PHDR)).filter(|map| map.offset == 0);
        let stub = slack(&libc.elf, libc.bias)
            .or_else(|| slack_at(loader, Some(loader)))
            .or_else(|| slack_at(program()?.start, words.at(first, 0)))
            .filter(|stub| mapping_at(*stub).is_some_and(|map| map.executable))
            .context("its code has no spare bytes")?;
        Ok(Some(Self { pid, memory, auxiliary, libc, stub }))
    }

    fn words(&self) -> Words<'_> {
        Words { memory: &self.memory, auxiliary: &self.auxiliary, bytes: self.libc.elf.word_bytes() }
    }

    /// Works on code too, of which the process gets a copy of its own.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, address)
    }

    pub fn place_stub(&self) -> Result<()> {
        let stub = errand::stub(self.words().bytes);
        let mut found = vec![0; stub.len()];
        // A thread may be running the one from an earlier join.
        if self.memory.read_exact_at(&mut found, self.stub).is_err() || found != stub {
            self.write(self.stub, stub).context("its code cannot be written")?;
        }
        Ok(())
    }

    /// Whether this thread of it still runs the same program. A child of `vfork` leaves its memory behind, alive.
    pub fn is_unchanged(&self, tid: u32) -> bool {
        auxiliary_of(&format!("/proc/{tid}")).is_ok_and(|now| now == self.auxiliary)
            && self.words().at(self.stub, 0).is_some()
    }

    pub fn describe(&self, request: &Request, filters: &[AtomicU64]) {
        let store = |words: &[AtomicU64], values: &mut dyn Iterator<Item = u64>| {
            words.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        };
        let mut name = procfs::thread_name(self.pid, self.pid).unwrap_or_default().into_bytes();
        name.resize(16, 0);
        store(&request.process_name, &mut name.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)));
        let headers = [libc::AT_PHDR, libc::AT_PHNUM].map(|key| self.words().auxiliary_value(key));
        store(&request.program_headers, &mut headers.into_iter());
        store(&request.filters, &mut filters.iter().map(|word| word.load(Relaxed)));
        request.filter_words.store(filters.len() as u64, Relaxed);
        request.page_bytes.store(rustix::param::page_size() as u64, Relaxed);
    }
}
