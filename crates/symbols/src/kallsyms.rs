//! The running kernel's symbols.
//!
//! The kernel is slow to print them, so the list is read only as far as addresses need. Its own
//! symbols come first and in order; those of modules and BPF programs follow in any order.
//! A copy of the whole list, kept from an earlier run, takes a tenth of that time.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use farprof_log::Logged;
use farprof_wire::{Symbol, link};
use serde::{Deserialize, Serialize};

use crate::running_build_id;
use crate::spelling::{alias_rank, plain_name};

/// The list has no sizes, and nothing marks the end of the last function of a module or BPF program.
const LAST_FUNCTION_BYTES: u64 = 32 << 10;
/// The smallest page. No two modules share one.
const PAGE_BYTES: u64 = 4 << 10;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Line {
    address: u64,
    /// Its place in `names`.
    name: u32,
    name_length: u16,
    /// Its place in `owners`, where zero is the kernel itself.
    owner: u16,
}

pub struct Kallsyms {
    file: BufReader<File>,
    /// Sorted. Those that are not code have no name, and only end the one before.
    lines: Vec<Line>,
    names: String,
    owners: Vec<Option<Arc<str>>>,
    is_whole: bool,
    /// The name and address of each loaded module, when they were last looked at.
    modules: Vec<(String, String)>,
    /// The kernel shows this user zeros in place of addresses.
    pub is_hidden: bool,
}

impl Kallsyms {
    pub fn new(file: File) -> Self {
        let file = BufReader::with_capacity(64 << 10, file);
        let mut this = Self {
            file,
            lines: Vec::new(),
            names: String::new(),
            owners: vec![None],
            is_whole: false,
            modules: Vec::new(),
            is_hidden: false,
        };
        this.rewind();
        this
    }

    fn rewind(&mut self) {
        self.is_whole = self.file.rewind().is_err();
        self.lines.clear();
        self.names.clear();
    }

    /// Takes the text of /proc/modules. If a module has come or gone, another may have taken its place.
    pub fn note_modules(&mut self, list: &str) {
        let module = |line: &str| {
            let mut words = line.split(' ');
            Some((words.next()?.to_owned(), words.nth(4)?.to_owned()))
        };
        let modules: Vec<_> = list.lines().filter_map(module).collect();
        if modules != self.modules {
            self.modules = modules;
            self.rewind();
        }
    }

    /// Saves later runs from reading the running kernel's list, with a file in `directory`.
    pub fn keep_copy_in(&mut self, directory: &Path) {
        // The file must not show this user what the kernel hides from them.
        let is_shown = File::open("/proc/kallsyms").is_ok_and(|own| Self::new(own).shows_addresses());
        let Some(mut key) = fs::read("/proc/sys/kernel/random/boot_id").ok().filter(|_| is_shown) else {
            return;
        };
        self.note_modules(&fs::read_to_string("/proc/modules").unwrap_or_default());
        for (name, address) in &self.modules {
            key.extend(
                name.bytes().chain(address.bytes()).chain(running_build_id(Some(name)).unwrap_or_default()),
            );
        }
        self.use_copy(&directory.join("kallsyms"), &key);
    }

    /// Takes the list from `copy` if that was made under the same `key`, which must change with the kernel and its
    /// modules. Otherwise it reads the whole list, and keeps it there.
    fn use_copy(&mut self, copy: &Path, key: &[u8]) {
        let load = || {
            let file = File::open(copy).ok()?;
            link::receive::<Vec<u8>>(&file).ok().filter(|stored| stored == key)?;
            link::receive(&file).ok()
        };
        if let Some(list) = load() {
            (self.lines, self.names, self.owners) = list;
            self.is_whole = true;
            return;
        }
        self.read_rest();
        // What is in brackets but no module, such as a BPF program, comes and goes.
        let lasts = |line: &&Line| match self.owners[usize::from(line.owner)].as_deref() {
            Some(owner) => self.modules.iter().any(|(name, _)| name == owner.trim_matches(['[', ']'])),
            None => true,
        };
        let store = || -> io::Result<()> {
            // Under this name, one that is abandoned is removed by a later run.
            let draft = copy.with_file_name(format!("upload-{}", std::process::id()));
            let file = File::create(&draft)?;
            let list = (Vec::from_iter(self.lines.iter().filter(lasts)), &self.names, &self.owners);
            let written = link::send(&file, &key).and_then(|()| link::send(&file, &list));
            written.and_then(|()| fs::rename(&draft, copy)).inspect_err(|_| drop(fs::remove_file(draft)))
        };
        if !self.is_hidden {
            store().ok_or_log(format_args!("keep the kernel's symbols in {}", copy.display()));
        }
    }

    pub fn read_rest(&mut self) {
        if !self.is_whole {
            self.prepare(&[0]);
        }
    }

    /// Reads what is needed to name `addresses`, which are sorted.
    pub fn prepare(&mut self, addresses: &[u64]) {
        let (Some(lowest), Some(highest)) = (addresses.first(), addresses.last()) else { return };
        // Code that was loaded since the last reading lies where no function is known to end.
        if self.is_whole
            && !self.is_hidden
            && addresses.iter().any(|address| self.find(*address).is_none_or(|found| !found.2))
        {
            self.rewind();
        }
        let is_covered = |lines: &[Line]| {
            lines.first().is_some_and(|first| first.address <= *lowest)
                && lines.last().is_some_and(|last| last.owner == 0 && last.address > *highest)
        };
        let mut text = Vec::new();
        while !self.is_whole && !is_covered(&self.lines) {
            self.read_line(&mut text);
        }
        self.lines.sort_by_key(|line| line.address);
    }

    fn read_line(&mut self, text: &mut Vec<u8>) {
        text.clear();
        self.is_whole = self.is_hidden || !matches!(self.file.read_until(b'\n', text), Ok(1..));
        self.add(text);
    }

    fn shows_addresses(&mut self) -> bool {
        while !self.is_whole && self.lines.is_empty() {
            self.read_line(&mut Vec::new());
        }
        !self.is_hidden
    }

    fn add(&mut self, text: &[u8]) -> Option<()> {
        let mut words = str::from_utf8(text).ok()?.split_ascii_whitespace();
        let address = u64::from_str_radix(words.next()?, 16).ok()?;
        let (is_code, name) = (matches!(words.next()?, "t" | "T" | "w" | "W"), words.next()?);
        self.is_hidden |= is_code && address == 0;
        let owner = words.next();
        // Per-CPU variables come first, with offsets for addresses. `$x` marks ARM code.
        if address == 0 || self.lines.is_empty() && !is_code || name.starts_with(['$', '.']) {
            return None;
        }
        let known = self.owners.iter().rposition(|known| known.as_deref() == owner);
        let owner = known.unwrap_or_else(|| {
            self.owners.push(owner.map(Arc::from));
            self.owners.len() - 1
        });
        let name = if is_code { name } else { "" };
        let (name_length, owner) = (name.len().try_into().ok()?, owner.try_into().ok()?);
        self.lines.push(Line { address, name: self.names.len() as u32, name_length, owner });
        self.names.push_str(name);
        Some(())
    }

    /// The symbols at the start of the function, its bounds, and whether its end is certain.
    fn find(&self, address: u64) -> Option<(&[Line], Range<u64>, bool)> {
        let (before, after) = self.lines.split_at(self.lines.partition_point(|line| line.address <= address));
        let aliases = before.chunk_by(|a, b| a.address == b.address).next_back()?;
        let line = aliases.iter().find(|line| line.name_length > 0)?;
        let next = after.first();
        // Each BPF program is allocated by itself.
        let is_bounded = next.is_some_and(|next| next.owner == line.owner)
            && self.owners[usize::from(line.owner)].as_deref() != Some("[bpf]");
        let limit = match self.owners[usize::from(line.owner)].as_deref() {
            _ if is_bounded => u64::MAX,
            None | Some("[bpf]") => line.address.saturating_add(LAST_FUNCTION_BYTES),
            // The next page may be that of a module that has been unloaded.
            Some(_) => (line.address | (PAGE_BYTES - 1)).saturating_add(1),
        };
        let range = line.address..next.map_or(limit, |next| next.address.min(limit));
        range.contains(&address).then_some((aliases, range, is_bounded))
    }

    pub fn function(&self, address: u64) -> Option<Range<u64>> {
        self.find(address).map(|(_, range, _)| range)
    }

    pub fn symbol(&self, address: u64) -> Option<Symbol> {
        let (aliases, range, _) = self.find(address)?;
        let name = |line: &Line| {
            let from_start = self.names.as_bytes().get(line.name as usize..);
            from_start.and_then(|rest| rest.get(..line.name_length.into())).unwrap_or_default()
        };
        // The linker's marks, such as `_stext` and `__sched_text_start`, share functions' addresses.
        let is_mark = |name: &[u8]| {
            name.is_empty()
                || name.ends_with(b"text")
                || name.ends_with(b"text_start")
                || name.ends_with(b"text_end")
        };
        let best = aliases.iter().min_by_key(|line| alias_rank(name(line), is_mark(name(line))))?;
        let owner = self.owners[usize::from(best.owner)].clone();
        Some(Symbol {
            start: range.start,
            size: range.end - range.start,
            name: Some(plain_name(name(best))),
            owner,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const LIST: &str = "\
0000000000001000 A per_cpu_thing
ffffffff81000000 T _stext
ffffffff81000000 T __startup
ffffffff81000100 t do_read.isra.0
ffffffff81000200 D jiffies
ffffffffc0002000 t crypt_last\t[aes]
ffffffffc0001000 t crypt_first\t[aes]
ffffffffc0100000 t bpf_prog_6deef7357e7b4530_filter\t[bpf]
";

    fn name(list: &mut Kallsyms, address: u64) -> Option<String> {
        list.prepare(&[address]);
        let symbol = list.symbol(address)?;
        Some(format!("{}{}", symbol.name?, symbol.owner.as_deref().unwrap_or("")))
    }

    fn saved(text: &str) -> (tempfile::NamedTempFile, Kallsyms) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        let list = Kallsyms::new(file.reopen().unwrap());
        (file, list)
    }

    #[test]
    fn names_the_kernel_its_modules_and_programs_loaded_later() {
        let (mut file, mut list) = saved(LIST);
        assert_eq!(name(&mut list, 0xffffffff81000010).unwrap(), "__startup");
        assert!(!list.is_whole);
        assert_eq!(name(&mut list, 0xffffffff810001ff).unwrap(), "do_read");
        assert_eq!(name(&mut list, 0xffffffff81000200), None);
        assert_eq!(name(&mut list, 0xffffffffc0001fff).unwrap(), "crypt_first[aes]");
        assert_eq!(name(&mut list, 0xffffffffc0080000), None);
        assert_eq!(name(&mut list, 0xffffffffc0100010).unwrap(), "bpf_prog_6deef7357e7b4530_filter[bpf]");
        file.write_all(b"ffffffffc0100400 t bpf_prog_1_later\t[bpf]\n").unwrap();
        assert_eq!(name(&mut list, 0xffffffffc0100410).unwrap(), "bpf_prog_1_later[bpf]");
    }

    #[test]
    fn an_unloaded_modules_code_does_not_count_for_the_module_before_it() {
        let (_file, mut list) = saved(LIST);
        assert_eq!(name(&mut list, 0xffffffffc0002ff0).unwrap(), "crypt_last[aes]");
        assert_eq!(name(&mut list, 0xffffffffc0004010), None);
    }

    #[test]
    fn a_module_that_takes_anothers_place_has_its_own_names() {
        let (file, mut list) = saved(LIST);
        list.note_modules("aes 16384 0 - Live 0xffffffffc0001000\n");
        assert_eq!(name(&mut list, 0xffffffffc0001010).unwrap(), "crypt_first[aes]");
        std::fs::write(file.path(), LIST.replace("crypt", "pack").replace("aes", "lzo")).unwrap();
        list.note_modules("aes 16384 7 xts, Live 0xffffffffc0001000\n");
        assert!(list.is_whole);
        list.note_modules("lzo 16384 0 - Live 0xffffffffc0001000\n");
        assert_eq!(name(&mut list, 0xffffffffc0001020).unwrap(), "pack_first[lzo]");
    }

    #[test]
    fn a_copy_serves_only_its_own_key_and_has_no_bpf_programs() {
        let directory = tempfile::tempdir().unwrap();
        let with_copy = |text: &str, key: &[u8]| {
            let (file, mut list) = saved(text);
            list.note_modules("aes 16384 0 - Live 0xffffffffc0001000\n");
            list.use_copy(&directory.path().join("copy"), key);
            let addresses = [0xffffffff810001ff, 0xffffffffc0001010, 0xffffffffc0100010];
            let names = addresses.map(|address| name(&mut list, address).unwrap());
            drop(file);
            names
        };
        let changed = LIST.replace("do_read", "other").replace("_first", "_new").replace("_filter", "_next");
        with_copy(LIST, b"boot");
        assert_eq!(
            with_copy(&changed, b"boot"),
            ["do_read", "crypt_first[aes]", "bpf_prog_6deef7357e7b4530_next[bpf]"]
        );
        assert_eq!(with_copy(&changed, b"next boot")[..2], ["other", "crypt_new[aes]"]);
    }

    #[test]
    fn zeros_name_nothing() {
        let (_file, mut list) = saved("0000000000000000 T _stext\n0000000000000000 t do_read\n");
        assert_eq!(name(&mut list, 0xffffffff81000010), None);
        assert!(list.is_hidden && !list.shows_addresses() && saved(LIST).1.shows_addresses());
    }
}
