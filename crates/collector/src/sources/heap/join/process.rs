//! A process that is to be joined, as its own memory describes it. Its files may have been replaced long ago.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use farprof_elf::Elf;
use farprof_shm::join::Request;
use farprof_sys::{errand, procfs};
use object::elf::{PT_DYNAMIC, PT_PHDR};

use crate::processes::files::rebuild_from_memory;

const HEADER_BYTES: u64 = 56;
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

fn auxiliary_value(vector: &[u8], key: u64) -> u64 {
    let mut entries = vector.as_chunks().0.iter().map(|entry| u128::from_le_bytes(*entry));
    entries.find(|entry| *entry as u64 == key).map_or(0, |entry| (entry >> 64) as u64)
}

fn word(memory: &File, address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    memory.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_le_bytes(bytes))
}

/// The address of the first `link_map`, if the loader is not at work on its list.
fn first_link(memory: &File, auxiliary: &[u8]) -> Option<u64> {
    let word = |address: u64, offset: u64| word(memory, address.wrapping_add(offset));
    let headers = auxiliary_value(auxiliary, libc::AT_PHDR);
    let address_of = |kind: object::elf::ProgramType| {
        let mut all = (0..auxiliary_value(auxiliary, libc::AT_PHNUM)).map(|index| index * HEADER_BYTES);
        word(
            headers,
            all.find(|offset| word(headers, *offset).is_some_and(|first| first as u32 == kind.0))? + 16,
        )
    };
    let dynamic = headers.wrapping_sub(address_of(PT_PHDR)?).wrapping_add(address_of(PT_DYNAMIC)?);
    let tags = (0..MAX_DYNAMIC_ENTRIES).map_while(|index| word(dynamic, 16 * index).filter(|tag| *tag != 0));
    let list = word(dynamic, 16 * tags.into_iter().position(|tag| tag == DT_DEBUG)? as u64 + 8)?;
    // The fields of `r_debug` are a version, the first link, a breakpoint and the state.
    (word(list, 24)? as u32 == 0).then(|| word(list, 8))?
}

/// The unused end of a page of code, if the stub fits there.
fn slack(elf: &Elf, bias: u64) -> Option<u64> {
    let page = rustix::param::page_size() as u64;
    elf.segments.iter().filter(|segment| segment.executable).find_map(|segment| {
        let end = bias.wrapping_add(segment.address.0).wrapping_add(segment.file_size);
        let start = end.checked_next_multiple_of(16)?;
        (start + errand::stub().len() as u64 <= end.checked_next_multiple_of(page)?).then_some(start)
    })
}

impl Process {
    /// `None` while its loader is at work, as when it has only just started.
    pub fn open(pid: u32) -> Result<Option<Self>> {
        let directory = procfs::live_directory(pid);
        let memory = File::options().read(true).write(true).open(format!("{directory}/mem"));
        let memory = memory.context("its memory cannot be opened")?;
        let auxiliary = auxiliary_of(&directory).context("its auxiliary vector cannot be read")?;
        let loader = auxiliary_value(&auxiliary, libc::AT_BASE);
        if loader == 0 {
            bail!("it is static, or was started by running the loader");
        }
        let Some(first) = first_link(&memory, &auxiliary) else { return Ok(None) };
        let maps = procfs::read_maps(pid).context("its mappings cannot be read")?;
        let mapping_at =
            |address| procfs::parse_maps(&maps).find(|map| (map.start..map.end).contains(&address));
        // A link starts with a file's bias, its path, its dynamic section and the next link.
        let links = std::iter::successors(Some(first), |link| word(&memory, link.wrapping_add(24)));
        let libc = links.take(MAX_DYNAMIC_ENTRIES as usize).find_map(|link| {
            let (bias, map) = (word(&memory, link)?, mapping_at(word(&memory, link.wrapping_add(16))?)?);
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
        let program = || mapping_at(auxiliary_value(&auxiliary, libc::AT_PHDR)).filter(|map| map.offset == 0);
        let stub = slack(&libc.elf, libc.bias)
            .or_else(|| slack_at(loader, Some(loader)))
            .or_else(|| slack_at(program()?.start, word(&memory, first)))
            .filter(|stub| mapping_at(*stub).is_some_and(|map| map.executable))
            .context("its code has no spare bytes")?;
        Ok(Some(Self { pid, memory, auxiliary, libc, stub }))
    }

    /// Works on code too, of which the process gets a copy of its own.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, address)
    }

    pub fn place_stub(&self) -> Result<()> {
        let mut found = vec![0; errand::stub().len()];
        // A thread may be running the one from an earlier join.
        if self.memory.read_exact_at(&mut found, self.stub).is_err() || found != errand::stub() {
            self.write(self.stub, errand::stub()).context("its code cannot be written")?;
        }
        Ok(())
    }

    /// Whether this thread of it still runs the same program. A child of `vfork` leaves its memory behind, alive.
    pub fn is_unchanged(&self, tid: u32) -> bool {
        auxiliary_of(&format!("/proc/{tid}")).is_ok_and(|now| now == self.auxiliary)
            && word(&self.memory, self.stub).is_some()
    }

    pub fn describe(&self, request: &Request, filters: &[AtomicU64]) {
        let store = |words: &[AtomicU64], values: &mut dyn Iterator<Item = u64>| {
            words.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        };
        let mut name = procfs::thread_name(self.pid, self.pid).unwrap_or_default().into_bytes();
        name.resize(16, 0);
        store(&request.process_name, &mut name.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)));
        let headers = [libc::AT_PHDR, libc::AT_PHNUM].map(|key| auxiliary_value(&self.auxiliary, key));
        store(&request.program_headers, &mut headers.into_iter());
        store(&request.filters, &mut filters.iter().map(|word| word.load(Relaxed)));
        request.filter_words.store(filters.len() as u64, Relaxed);
        request.page_bytes.store(rustix::param::page_size() as u64, Relaxed);
    }
}
