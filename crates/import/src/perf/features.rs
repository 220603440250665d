//! What a perf.data says of its machine, its binaries and its clock.

use farprof_wire::Machine;
use rustc_hash::FxHashMap;

use super::{array, first_record, text, u32_at, u64_at};

const BUILD_IDS: u64 = 2;
const HOSTNAME: u64 = 3;
const OS_RELEASE: u64 = 4;
const ARCHITECTURE: u64 = 6;
const CPUS: u64 = 7;
const CPU_MODEL: u64 = 8;
const EVENT_NAMES: u64 = 12;
const CLOCK: u64 = 29;
const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
const MISC_GUEST: u16 = 4;

#[derive(Default)]
pub struct Features<'a> {
    pub machine: Machine,
    /// By path. Empty for a path that held several builds.
    pub build_ids: FxHashMap<&'a [u8], &'a [u8]>,
    /// In the order of the events.
    pub event_names: Vec<String>,
    /// One moment, on the wall clock and on the records' clock.
    pub clock: Option<(u64, u64)>,
}

/// A length, then that many bytes, padded with zeros.
fn string(bytes: &[u8]) -> Option<(String, &[u8])> {
    let (padded, rest) = bytes.get(4..)?.split_at_checked(u32_at(bytes, 0)? as usize)?;
    Some((String::from_utf8_lossy(text(padded)).into_owned(), rest))
}

impl<'a> Features<'a> {
    /// A feature that is malformed is left out, since the samples can do without any.
    pub fn add(&mut self, feature: u64, body: &'a [u8]) {
        let whole = || string(body).unwrap_or_default().0;
        match feature {
            BUILD_IDS => {
                let mut rest = body;
                while let Some(length) = self.add_build_id(rest) {
                    rest = &rest[length..];
                }
            }
            HOSTNAME => self.machine.hostname = whole(),
            OS_RELEASE => self.machine.kernel = whole(),
            ARCHITECTURE => self.machine.architecture = whole(),
            CPU_MODEL => self.machine.cpu_model = whole(),
            // Those that are online follow those that exist.
            CPUS => self.machine.cpus = u32_at(body, 4).unwrap_or(0),
            EVENT_NAMES => self.event_names = event_names(body).unwrap_or_default(),
            CLOCK => self.clock = u64_at(body, 8).zip(u64_at(body, 16)),
            _ => {}
        }
    }

    /// Gives the record's length.
    pub fn add_build_id(&mut self, bytes: &'a [u8]) -> Option<usize> {
        let record = first_record(bytes)?;
        let (misc, path) = (u16::from_le_bytes(array(record, 4)?), text(record.get(36..)?));
        let mut id = &record[12..32];
        if misc & MISC_BUILD_ID_SIZE != 0 {
            id = id.get(..record[32].into())?;
        } else {
            while let Some(shorter) = id.strip_suffix(&[0; 4]) {
                id = shorter;
            }
        }
        if misc & MISC_GUEST == 0 {
            let known = self.build_ids.entry(path).or_insert(id);
            if *known != id {
                *known = &[];
            }
        }
        Some(record.len())
    }
}

/// Two counts, then each event's attributes, number of ids, name and ids.
fn event_names(body: &[u8]) -> Option<Vec<String>> {
    let (attr_bytes, mut rest) = (u32_at(body, 4)? as usize, body.get(8..)?);
    let names = (0..u32_at(body, 0)?).map(|_| {
        let entry = rest.get(attr_bytes..)?;
        let (name, ids) = string(entry.get(4..)?)?;
        rest = ids.get(u32_at(entry, 0)? as usize * 8..)?;
        Some(name)
    });
    names.collect()
}
