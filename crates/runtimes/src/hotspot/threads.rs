//! Reads threads' whole names, of which the kernel has 15 bytes at most.
//!
//! A Java thread's name is a string on the Java heap, where the collector may move it at any time. So the
//! string must have the right class, and two reads must agree. The JVM's own threads have a C string.

use farprof_capture::{Walked, is_cut_name};
use farprof_sys::clock::SECOND;
use farprof_sys::procfs;
use rustc_hash::FxHashMap;

use super::cpu::CPU;
use super::method::Symbols;
use super::stream::Stream;
use super::structs::Structs;
use crate::cache::{Identity, Reading};
use crate::memory::{number_at, read_c_string, read_vec, read_word};

/// A thread may rename itself, or be renamed by another.
const REREAD_NS: u64 = SECOND;
/// How many of a thread's stacks are searched for its `Thread`.
const MAX_SEARCHES: u8 = 32;
/// The JVM's functions that start a thread are among its outermost frames, and hold its `Thread`.
const SEARCHED_FRAMES: usize = 7;
const SEARCHED_WORDS: usize = 256;
const MAX_NAME_BYTES: u64 = 512;
/// The one thread whose name is in the JVM's code, and not in its `Thread`.
const WATCHER: &str = "VM Periodic Task Thread";
/// Where a compact object header has its class.
const COMPACT_CLASS_SHIFT: u32 = 42;

/// A pointer of 32 bits is shifted and added to a base.
#[derive(Clone, Copy)]
struct Compression {
    base: u64,
    shift: u32,
}

impl Compression {
    fn of(structs: &Structs, owners: &[&str]) -> Option<Self> {
        let value = |field: &str, size| {
            owners.iter().find_map(|owner| structs.value(&format!("{owner}{field}"), size))
        };
        Some(Self { base: value("_base", 8)?, shift: value("_shift", 4).filter(|shift| *shift < 32)? as u32 })
    }

    fn expand(self, narrow: u64) -> u64 {
        self.base.wrapping_add(narrow << self.shift)
    }
}

/// How to read objects on the Java heap.
struct Heap {
    references: Option<Compression>,
    classes: Option<Compression>,
    has_compact_headers: bool,
    /// Generational ZGC keeps flags in a reference's low bits.
    has_coloured_references: bool,
    array_length: u64,
    array_data: u64,
    string_class: u64,
    thread_name: u64,
    string_value: u64,
    /// JDK 8 lacks it, and has an array of UTF-16 units.
    string_coder: Option<u64>,
}

/// The offset of a field in the objects of a class.
fn field_offset(structs: &Structs, version: u64, class: u64, name: &str) -> Option<u64> {
    let (pid, symbols) = (structs.pid(), Symbols::new(structs)?);
    let field = |names| read_word(pid, class.wrapping_add(structs.field(names)?));
    let pool = field("InstanceKlass::_constants")?;
    let is_wanted =
        |index| symbols.in_pool(pid, pool, index, &mut Identity::default()).is_some_and(|own| own == name);
    let array = |address: u64, size: u64| {
        read_vec(pid, address.wrapping_add(4), size * u64::from(read_word(pid, address)? as u32))
    };
    if let Some(fields) = field("InstanceKlass::_fields") {
        // Six numbers of two bytes each. The name is the second, and the last two have the offset above two flags.
        let count = field("InstanceKlass::_java_fields_count")? as u16;
        let fields = array(fields, 2)?;
        let found =
            fields.chunks_exact(12).take(count.into()).find(|field| is_wanted(number_at(field, 2, 2)))?;
        return Some(number_at(found, 8, 4) >> 2);
    }
    let bytes = array(field("InstanceKlass::_fieldinfo_stream")?, 1)?;
    let mut stream = Stream::new(&bytes, version);
    let (count, _injected) = (stream.unsigned()?, stream.unsigned()?);
    for _ in 0..count {
        let [name, _signature, offset, _access, flags] = std::array::from_fn(|_| stream.unsigned());
        if is_wanted(name?.into()) {
            return offset.map(u64::from);
        }
        // One more number each for an initial value, a generic signature and a contention group.
        for _ in 0..(flags? & 0b10101).count_ones() {
            stream.unsigned()?;
        }
    }
    None
}

impl Heap {
    fn new(structs: &Structs, version: u64) -> Option<Self> {
        let class = |name| read_word(structs.pid(), structs.known_class(name)?).filter(|class| *class != 0);
        let (string_class, thread_class) = (class("String")?, class("Thread")?);
        let names = [
            "UseCompressedOops",
            "UseCompressedClassPointers",
            "UseCompactObjectHeaders",
            "UseZGC",
            "ZGenerational",
        ];
        let [references, classes, compact, zgc, generational] = structs.flags(names)?;
        let compression = |is_on: Option<bool>, owners: &[&str]| match is_on? {
            true => Compression::of(structs, owners).map(Some),
            false => Some(None),
        };
        let references = compression(
            references,
            &["CompressedOops::", "CompressedOops::_narrow_oop.", "Universe::_narrow_oop."],
        )?;
        let owners = [
            "CompressedKlassPointers::",
            "CompressedKlassPointers::_narrow_klass.",
            "Universe::_narrow_klass.",
        ];
        let (classes, has_compact_headers) = (compression(classes, &owners)?, compact == Some(true));
        let array_length = match classes {
            _ if has_compact_headers => 8,
            Some(_) => 12,
            None => 16,
        };
        Some(Self {
            references,
            classes,
            has_compact_headers,
            has_coloured_references: zgc == Some(true) && generational.unwrap_or(version > 21),
            array_length,
            array_data: if version < 23 { (array_length + 4).next_multiple_of(8) } else { array_length + 4 },
            string_class,
            thread_name: field_offset(structs, version, thread_class, "name")?,
            string_value: field_offset(structs, version, string_class, "value")?,
            string_coder: field_offset(structs, version, string_class, "coder"),
        })
    }

    /// The object that a reference of 64 bits refers to.
    fn uncoloured(&self, word: u64) -> u64 {
        // One of four bits is set, and the address starts just above it.
        if self.has_coloured_references { word >> (13 + (word >> 12).trailing_zeros().min(3)) } else { word }
    }

    fn field(&self, pid: u32, object: u64, offset: u64) -> Option<u64> {
        let word = read_word(pid, object.wrapping_add(offset))?;
        Some(self.references.map_or(self.uncoloured(word), |narrow| narrow.expand(u64::from(word as u32))))
    }

    fn string(&self, pid: u32, string: u64) -> Option<String> {
        let class = match self.classes {
            Some(narrow) if self.has_compact_headers => {
                narrow.expand(read_word(pid, string)? >> COMPACT_CLASS_SHIFT)
            }
            Some(narrow) => narrow.expand(u64::from(read_word(pid, string.wrapping_add(8))? as u32)),
            None => read_word(pid, string.wrapping_add(8))?,
        };
        let array = self.field(pid, string, self.string_value).filter(|_| class == self.string_class)?;
        let length = u64::from(read_word(pid, array.wrapping_add(self.array_length))? as u32);
        let (size, is_latin1) = match self.string_coder {
            Some(coder) => (length, read_word(pid, string + coder)? as u8 == 0),
            None => (2 * length, false),
        };
        let bytes = read_vec(pid, array + self.array_data, size.min(MAX_NAME_BYTES))?;
        let units = bytes
            .chunks_exact(if is_latin1 { 1 } else { 2 })
            .map(|unit| number_at(unit, 0, unit.len()) as u16);
        Some(String::from_utf16_lossy(&units.collect::<Vec<_>>()))
    }
}

#[derive(Default)]
struct Thread {
    /// Its id in its own namespace, which is the one that the JVM has.
    own_tid: Option<u32>,
    address: Option<u64>,
    searches: u8,
    name: Option<String>,
    next_read: u64,
}

struct Layout {
    os_thread: u64,
    tid: u64,
    object: u64,
    /// Whether `object` holds a handle, which points to the reference.
    has_handle: bool,
    native_name: u64,
    /// `None` until the JVM has loaded its first classes.
    heap: Option<Heap>,
}

pub struct Threads {
    layout: Layout,
    threads: FxHashMap<u32, Thread>,
}

impl Threads {
    pub fn new(structs: &Structs, version: u64) -> Option<Self> {
        let layout = Layout {
            os_thread: structs.field("Thread::_osthread JavaThread::_osthread")?,
            tid: structs.field("OSThread::_thread_id")?,
            object: structs.field("JavaThread::_threadObj")?,
            has_handle: version >= 16,
            native_name: structs.field("NamedThread::_name")?,
            heap: Heap::new(structs, version),
        };
        Some(Self { layout, threads: FxHashMap::default() })
    }

    pub fn knows_heap(&self) -> bool {
        self.layout.heap.is_some()
    }

    /// For a thread that has ended, or that the kernel has a new name for.
    pub fn forget(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    /// The name of the thread that was `walked`, if it is news. `shown` is its `JavaThread`, if its stack has that.
    pub fn new_name(&mut self, walked: &mut Walked, shown: Option<u64>, reading: Reading) -> Option<String> {
        let (layout, pid, tid) = (&self.layout, reading.pid, walked.at.tid);
        let thread = self.threads.entry(tid).or_default();
        if reading.now < thread.next_read {
            return None;
        }
        let own_tid = *thread.own_tid.get_or_insert_with(|| {
            let status = procfs::status(tid);
            let ids = procfs::field(&status, "NSpid").unwrap_or_default();
            ids.split_ascii_whitespace().last().and_then(|id| id.parse().ok()).unwrap_or(tid)
        });
        let is_own = |address: &u64| layout.tid_of(pid, *address) == Some(own_tid);
        thread.address = thread.address.filter(is_own).or_else(|| {
            let hints = [shown, walked.registers.get(CPU.thread)].into_iter().flatten();
            hints.chain(outer_words(walked).filter(|_| thread.searches < MAX_SEARCHES)).find(is_own)
        });
        let is_watcher = || procfs::thread_name(pid, tid).is_some_and(|name| is_cut_name(&name, WATCHER));
        let name = thread.address.and_then(|address| {
            layout.name(pid, address).or_else(|| is_watcher().then(|| WATCHER.to_owned()))
        });
        thread.searches = thread.searches.saturating_add(name.is_none().into());
        if name.is_some() || thread.searches >= MAX_SEARCHES {
            thread.next_read = reading.now + REREAD_NS;
        }
        // The launcher's `main` thread attaches itself again under this name, only to wait for the others.
        let is_news =
            |name: &String| thread.name.as_ref().is_none_or(|old| old != name && name != "DestroyJavaVM");
        let name = name.filter(is_news)?;
        Some(thread.name.insert(name).clone())
    }
}

fn outer_words<'a>(walked: &'a mut Walked) -> impl Iterator<Item = u64> + 'a {
    let outer = &walked.cursors[walked.cursors.len().saturating_sub(SEARCHED_FRAMES)..];
    let range = outer.first().zip(outer.last()).map_or(0..0, |(inner, outer)| inner.sp..outer.sp);
    let slots = (0..range.end.saturating_sub(range.start) / 8).map(move |index| range.end - 8 * (index + 1));
    let memory: &'a mut dyn farprof_unwind::Memory = walked.memory;
    slots.take(SEARCHED_WORDS).filter_map(move |slot| memory.word(slot))
}

impl Layout {
    fn tid_of(&self, pid: u32, thread: u64) -> Option<u32> {
        if thread < 1 << 16 || !thread.is_multiple_of(8) {
            return None;
        }
        let os_thread = read_word(pid, thread.checked_add(self.os_thread)?)?;
        Some(read_word(pid, os_thread.checked_add(self.tid)?)? as u32)
    }

    fn java_name(&self, pid: u32, thread: u64) -> Option<String> {
        let (heap, word) = (self.heap.as_ref()?, read_word(pid, thread + self.object)?);
        let object = if self.has_handle { heap.uncoloured(read_word(pid, word)?) } else { word };
        heap.string(pid, heap.field(pid, object, heap.thread_name)?)
    }

    fn name(&self, pid: u32, thread: u64) -> Option<String> {
        let name = match self.java_name(pid, thread) {
            Some(name) => Some(name).filter(|name| self.java_name(pid, thread).as_ref() == Some(name)),
            // Other kinds of thread have something else at this offset.
            None => read_c_string::<128>(pid, read_word(pid, thread + self.native_name)?).filter(|name| {
                let is_text = name.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
                is_text && name.len() >= 8 && name.starts_with(|first: char| first.is_ascii_uppercase())
            }),
        };
        name.filter(|name| !name.is_empty() && !name.contains('\0'))
    }
}
