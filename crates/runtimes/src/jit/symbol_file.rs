//! Reads the two kinds of file in which a runtime lists its JIT code, while they grow.
//!
//! A perf map has a line of text for each function: start, size and name. A jitdump has binary records,
//! which add times, source lines and unwind tables. Both are read as a series of [`Load`]s.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

/// No line or record is longer than this.
const READ_BYTES: u64 = 16 << 20;
/// This much of the last read is read again, to detect that the file has been rewritten.
const TAIL_BYTES: usize = 64;
const MAX_NAME_BYTES: usize = 1 << 10;

const DUMP_MAGIC: u64 = 0x4a69_5444;
const DUMP_HEADER_BYTES: usize = 40;
const RECORD_HEADER_BYTES: usize = 16;
const LOAD: u64 = 0;
const MOVE: u64 = 1;
const LINES: u64 = 2;
const UNWINDING: u64 = 4;
/// V8 fills a reserved field with this, and adds the size of an ELF header to its lines' addresses.
const V8_MARK: u64 = 0xdead_beef;
const V8_LINE_SHIFT: u64 = 0x40;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Function {
    pub name: Arc<str>,
    /// The offset at which each line starts, with its file.
    pub lines: Vec<(u64, u32, Arc<str>)>,
    /// Empty if the runtime gave none.
    pub eh_frame: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Origin {
    New(Function),
    MovedFrom(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Load {
    /// On the monotonic clock, if the file tells.
    pub time: Option<u64>,
    pub range: Range<u64>,
    pub origin: Origin,
}

pub enum Format {
    Map,
    Dump(Dump),
}

#[derive(Default)]
pub struct Dump {
    has_header: bool,
    is_timed: bool,
    line_shift: u64,
    /// The address of the next load, with its lines.
    lines: (u64, Vec<(u64, u32, Arc<str>)>),
    eh_frame: Vec<u8>,
}

pub struct SymbolFile {
    file: File,
    format: Format,
    position: u64,
    tail: Vec<u8>,
}

impl SymbolFile {
    pub fn new(file: File, format: Format) -> Self {
        Self { file, format, position: 0, tail: Vec::new() }
    }

    pub fn is_dump(&self) -> bool {
        matches!(self.format, Format::Dump(_))
    }

    /// Whatever has been written whole since the last call.
    pub fn read(&mut self) -> Vec<Load> {
        let mut loads = Vec::new();
        loop {
            let mut bytes = Vec::new();
            let start = self.file.seek(SeekFrom::Start(self.position - self.tail.len() as u64));
            if start.and_then(|_| (&self.file).take(READ_BYTES).read_to_end(&mut bytes)).is_err() {
                return loads;
            }
            let Some(new) = bytes.strip_prefix(&self.tail[..]) else {
                (self.position, self.tail) = Default::default();
                if let Format::Dump(dump) = &mut self.format {
                    *dump = Dump::default();
                }
                continue;
            };
            let used = self.format.parse(new, &mut loads);
            let end = self.tail.len() + used;
            self.position += used as u64;
            self.tail = bytes[end.saturating_sub(TAIL_BYTES)..end].to_vec();
            if used == 0 || (bytes.len() as u64) < READ_BYTES {
                return loads;
            }
        }
    }

    /// A map's last line, if it lacks a line end. Call it after the last [`Self::read`].
    pub fn unterminated_line(&mut self) -> Option<Load> {
        let mut line = Vec::new();
        if self.is_dump() {
            return None;
        }
        self.file.seek(SeekFrom::Start(self.position)).ok()?;
        let size = self.position + (&self.file).take(READ_BYTES).read_to_end(&mut line).ok()? as u64;
        // A buffered writer that was killed has left whole blocks, and perhaps half a name.
        if size.is_multiple_of(1024) {
            return None;
        }
        map_line(String::from_utf8_lossy(&line).lines().next()?)
    }
}

impl Format {
    /// Gives the number of bytes used. The rest is not yet written whole.
    fn parse(&mut self, bytes: &[u8], loads: &mut Vec<Load>) -> usize {
        let Self::Dump(dump) = self else {
            let end = bytes.iter().rposition(|byte| b"\n\r".contains(byte)).map_or(0, |last| last + 1);
            loads.extend(String::from_utf8_lossy(&bytes[..end]).split(['\n', '\r']).filter_map(map_line));
            return end;
        };
        let mut rest = bytes;
        while let Some(size) = dump.take(rest, loads) {
            rest = &rest[size..];
        }
        bytes.len() - rest.len()
    }
}

fn text(bytes: &[u8]) -> Arc<str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME_BYTES)]).into()
}

fn map_line(line: &str) -> Option<Load> {
    let mut rest = line.trim_start_matches('\u{feff}').trim();
    let mut hex = || {
        let (number, after) = rest.split_once([' ', '\t'])?;
        rest = after.trim_start();
        u64::from_str_radix(number.trim_start_matches("0x").trim_start_matches("0X"), 16).ok()
    };
    let (start, size) = (hex()?, hex()?);
    let origin = Origin::New(Function { name: text(rest.as_bytes()), ..Function::default() });
    Some(Load { time: None, range: start..start.checked_add(size)?, origin })
}

fn number(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    Some(bytes.get(offset..offset + size)?.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
}

/// The text up to a zero byte, and what follows that.
fn split_text(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|byte| *byte == 0)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

impl Dump {
    /// Takes the header or one record, and gives its size.
    fn take(&mut self, bytes: &[u8], loads: &mut Vec<Load>) -> Option<usize> {
        if !self.has_header {
            let size = number(bytes, 8, 4)? as usize;
            if number(bytes, 0, 4)? != DUMP_MAGIC || !(DUMP_HEADER_BYTES..=bytes.len()).contains(&size) {
                return None;
            }
            // The one flag says that times are a CPU counter's.
            (self.has_header, self.is_timed) = (true, number(bytes, 32, 8)? & 1 == 0);
            self.line_shift = if number(bytes, 16, 4)? == V8_MARK { V8_LINE_SHIFT } else { 0 };
            return Some(size);
        }
        let record = bytes
            .get(..number(bytes, 4, 4)? as usize)
            .filter(|record| record.len() >= RECORD_HEADER_BYTES)?;
        loads.extend(self.load(record));
        Some(record.len())
    }

    /// `None` unless the entries fill the record. V8 writes some scripts' names as the wrong bytes, and a
    /// zero among those puts every later entry out of step.
    fn lines_in(&self, record: &[u8]) -> Option<Vec<(u64, u32, Arc<str>)>> {
        let (start, count, mut rest) = (number(record, 16, 8)?, number(record, 24, 8)?, record.get(32..)?);
        let mut lines: Vec<(u64, u32, Arc<str>)> = Vec::new();
        for _ in 0..count {
            let (file, after) = split_text(rest.get(16..)?)?;
            if file.is_empty() || file.iter().any(u8::is_ascii_control) {
                return None;
            }
            // A name of one byte with all bits set stands for the name before.
            let same =
                lines.last().map(|last| &last.2).filter(|last| last.as_bytes() == file || file == [0xff]);
            let offset = number(rest, 0, 8)?.checked_sub(start)?.saturating_sub(self.line_shift);
            lines.push((offset, number(rest, 8, 4)? as u32, same.cloned().unwrap_or_else(|| text(file))));
            rest = after;
        }
        rest.iter().all(|padding| *padding == 0).then_some(lines)
    }

    fn load(&mut self, record: &[u8]) -> Option<Load> {
        let word = |offset| number(record, offset, 8);
        let (start, size, origin) = match number(record, 0, 4)? {
            LOAD => {
                let (start, (owner, lines)) = (word(32)?, std::mem::take(&mut self.lines));
                let name = text(split_text(record.get(56..)?)?.0);
                let size = word(40)?;
                let are_own = owner == start && lines.iter().all(|(offset, ..)| *offset <= size);
                let lines = if are_own { lines } else { Vec::new() };
                (
                    start,
                    size,
                    Origin::New(Function { name, lines, eh_frame: std::mem::take(&mut self.eh_frame) }),
                )
            }
            MOVE => (word(40)?, word(48)?, Origin::MovedFrom(word(32)?)),
            LINES => {
                self.lines = (word(16)?, self.lines_in(record).unwrap_or_default());
                return None;
            }
            UNWINDING => {
                // A search table follows it.
                let size = word(16)?.checked_sub(word(24)?)?;
                self.eh_frame = record.get(40..)?.get(..size as usize)?.to_vec();
                return None;
            }
            _ => return None,
        };
        Some(Load { time: word(8).filter(|_| self.is_timed), range: start..start.checked_add(size)?, origin })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn names(symbols: &mut SymbolFile) -> Vec<(Range<u64>, String)> {
        let name = |load: Load| match load.origin {
            Origin::New(function) => (load.range, function.name.to_string()),
            Origin::MovedFrom(_) => unreachable!("a map has no moves"),
        };
        symbols.read().into_iter().map(name).collect()
    }

    #[test]
    fn a_map_may_be_untidy_half_written_or_written_anew() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut symbols = SymbolFile::new(file.reopen().unwrap(), Format::Map);
        let first = "\u{feff}0x10 0X0A void a; b()\r\n\nnonsense\n20 1 hal";
        std::fs::write(&file, first).unwrap();
        assert_eq!(names(&mut symbols), [(16..26, "void a; b()".into())]);
        assert_eq!(symbols.unterminated_line().unwrap().range, 32..33);
        std::fs::write(&file, first.to_owned() + &"l".repeat(4096 - first.len())).unwrap();
        assert_eq!(symbols.unterminated_line(), None);
        std::fs::write(&file, format!("{first}f\r")).unwrap();
        assert_eq!(names(&mut symbols), [(32..33, "half".into())]);
        std::fs::write(&file, format!("30 1 {}\n", "n".repeat(99))).unwrap();
        assert_eq!(names(&mut symbols), [(48..49, "n".repeat(99))]);
    }

    #[test]
    fn lines_are_kept_only_if_their_record_is_sound() {
        let lines_with = |file: &[u8]| {
            let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
            let entry = |address, line| [&words(&[address, line]), file, b"\0"].concat();
            let lines =
                [words(&[LINES, 0, 0x1000, 2]), entry(0x1000, 7), entry(0x1010, 9), vec![0; 3]].concat();
            let code = [&words(&[LOAD, 0, 0, 0x1000, 0x1000, 0x20, 0])[..], b"f\0"].concat();
            let mut dump = Dump::default();
            assert_eq!(dump.load(&lines), None);
            let Some(Load { origin: Origin::New(function), .. }) = dump.load(&code) else {
                panic!("no function")
            };
            function.lines
        };
        assert_eq!(lines_with(b"a.js"), [(0, 7, "a.js".into()), (16, 9, "a.js".into())]);
        for file in [&b"a\0"[..], b"a\0.\0j\0s\0", b"\0\0\0\0", b"ab\0cdefghijklmnopqrstuvwxyz", b"\x01\x02"]
        {
            assert_eq!(lines_with(file), [], "{file:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_whole_records_of_a_dump_are_stepped_over(records in prop::collection::vec((0..5u32, prop::collection::vec(0..3u8, 8..120)), 0..9)) {
            let record = |(kind, body): &(u32, Vec<u8>)| [&kind.to_le_bytes()[..], &(body.len() as u32 + 8).to_le_bytes(), body].concat();
            let bytes: Vec<u8> = records.iter().flat_map(record).collect();
            let mut format = Format::Dump(Dump { has_header: true, ..Dump::default() });
            prop_assert_eq!(format.parse(&bytes, &mut Vec::new()), bytes.len());
        }
    }
}
