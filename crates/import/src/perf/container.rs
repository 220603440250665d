//! The framing of perf.data, in its file and pipe forms, as perf's `perf.data-file-format.txt` has it.

use super::events::Events;
use super::features::Features;
use super::{array, first_record, u32_at, u64_at};
use crate::{Error, Result};

const PIPE_HEADER_BYTES: u64 = 16;
const SECTION_BYTES: usize = 16;
const FEATURE_BITS_AT: usize = 72;

/// Types from here up are perf's own, and not the kernel's.
const ATTR: u32 = 64;
const EVENT_TYPE: u32 = 65;
const TRACING_DATA: u32 = 66;
const BUILD_ID: u32 = 67;
const AUXTRACE: u32 = 71;
const EVENT_UPDATE: u32 = 78;
const FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;
/// Far above any type that exists, and below any four bytes of text.
const MAX_TYPE: u32 = 1 << 12;

#[derive(Default)]
pub struct Container<'a> {
    pub events: Events,
    pub features: Features<'a>,
    /// The kernel's records, in the order that they were written.
    pub records: Vec<&'a [u8]>,
    /// For each file, the pieces of its zstd stream.
    pub compressed: Vec<Vec<&'a [u8]>>,
    pub has_hardware_trace: bool,
    /// Where it first stopped making sense.
    pub cut: Option<String>,
}

/// What a section's offset and size, at `at`, point to.
fn section(bytes: &[u8], at: usize) -> Option<&[u8]> {
    let (offset, size) = (u64_at(bytes, at)?.try_into().ok()?, u64_at(bytes, at + 8)?.try_into().ok()?);
    bytes.get::<std::ops::RangeFrom<usize>>(offset..)?.get::<std::ops::RangeTo<usize>>(..size)
}

impl<'a> Container<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut container = Self::default();
        if u64_at(bytes, 8) == Some(PIPE_HEADER_BYTES) {
            container.add_records(&bytes[PIPE_HEADER_BYTES as usize..]);
        } else {
            container.read_file(bytes);
        }
        if container.events.list.is_empty() {
            let text =
                "it is cut off or damaged before its list of events\nCopy it again, or record it again.";
            return Err(Error::Unreadable(text.into()));
        }
        Ok(container)
    }

    fn read_file(&mut self, bytes: &'a [u8]) -> Option<()> {
        let entry_bytes = usize::try_from(u64_at(bytes, 16)?).ok().filter(|size| *size > SECTION_BYTES)?;
        // Sections that overlap could make a small file name any number of ids.
        let mut room = bytes.len();
        for entry in section(bytes, 24)?.chunks_exact(entry_bytes) {
            let at = entry.as_ptr().addr() - bytes.as_ptr().addr() + entry_bytes - SECTION_BYTES;
            let ids = section(bytes, at).unwrap_or_default();
            room = room.checked_sub(ids.len())?;
            self.events.add(&entry[..entry_bytes - SECTION_BYTES], ids);
        }
        let start = usize::try_from(u64_at(bytes, 40)?).ok()?;
        // perf writes the size last, so it is zero if perf was killed.
        let Some(data) = section(bytes, 40).filter(|data| !data.is_empty()) else {
            self.add_records(bytes.get(start..).unwrap_or_default());
            self.cut.get_or_insert_with(|| "before the end of its records".into());
            return None;
        };
        self.add_records(data);
        let bits = array::<32>(bytes, FEATURE_BITS_AT)?;
        let present = (0..256).filter(|bit| bits[bit / 8] & 1 << (bit % 8) != 0);
        for (index, feature) in present.enumerate() {
            match section(bytes, start + data.len() + index * SECTION_BYTES) {
                Some(body) => self.features.add(feature as u64, body),
                None => drop(self.cut.get_or_insert_with(|| "after its records".into())),
            }
        }
        Some(())
    }

    pub fn add_records(&mut self, mut bytes: &'a [u8]) {
        let mut pieces = Vec::new();
        while !bytes.is_empty() {
            let Some(length) = self.add_record(bytes, &mut pieces) else {
                // What perf printed may follow a pipe's last record.
                let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
                if bytes.len() < 8 || !bytes.iter().all(is_text) {
                    self.cut
                        .get_or_insert_with(|| format!("{} bytes from the end of its records", bytes.len()));
                }
                break;
            };
            bytes = &bytes[length..];
        }
        self.compressed.extend((!pieces.is_empty()).then_some(pieces));
    }

    /// Gives the length of the first record, with any payload that follows it.
    fn add_record(&mut self, bytes: &'a [u8], pieces: &mut Vec<&'a [u8]>) -> Option<usize> {
        let record = first_record(bytes)?;
        let (body, mut payload) = (record.get(8..)?, 0);
        match u32_at(record, 0)? {
            0 | MAX_TYPE.. => return None,
            ..ATTR => self.records.push(record),
            ATTR => {
                let (attr, ids) = body.split_at_checked(u32_at(body, 4)? as usize)?;
                self.events.add(attr, ids);
            }
            EVENT_TYPE => self.events.name_config(u64_at(body, 0)?, &body[8..]),
            EVENT_UPDATE => self.events.update(u64_at(body, 0)?, u64_at(body, 8)?, &body[16..]),
            TRACING_DATA => payload = u64::from(u32_at(body, 0)?),
            AUXTRACE => (payload, self.has_hardware_trace) = (u64_at(body, 0)?, true),
            BUILD_ID => drop(self.features.add_build_id(record)),
            FEATURE => self.features.add(u64_at(body, 0)?, &body[8..]),
            COMPRESSED => pieces.push(body),
            COMPRESSED2 => pieces.push(body.get(8..)?.get(..usize::try_from(u64_at(body, 0)?).ok()?)?),
            _ => {}
        }
        record.len().checked_add(payload.try_into().ok()?).filter(|length| *length <= bytes.len())
    }
}
