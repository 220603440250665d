//! Keeps what has been read from a running process, and notices when its memory holds something else.
//!
//! A runtime frees code and its descriptions, and reuses their addresses. So each entry keeps the bytes
//! that identify it, and those are read again before a later sample may use it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use farprof_sys::clock::{MILLISECOND, SECOND};
use farprof_sys::memory::{read_process, read_process_parts};

use crate::schedule::PROMPT_NS;

/// What was just seen in use is not freed, replaced and run again within this time.
const TRUST_NS: u64 = 20 * MILLISECOND;
/// After an entry has been replaced so quickly that samples were in doubt, none is trusted for this long.
const CHURN_NS: u64 = 2 * SECOND;
/// An entry that was in use this shortly before a sample may have been the one that was sampled.
const DOUBT_NS: u64 = 100 * MILLISECOND;
/// Past this many entries, the cache starts afresh.
const MAX_ENTRIES: usize = 1 << 16;

/// The process to read, and the times of the sample and of the read.
#[derive(Clone, Copy)]
pub struct Reading {
    pub pid: u32,
    pub sampled_at: u64,
    pub now: u64,
}

/// The bytes that identify an entry, and where they are.
#[derive(Default)]
pub struct Identity {
    parts: Vec<(u64, usize)>,
    bytes: Vec<u8>,
}

impl Identity {
    pub fn add(&mut self, address: u64, bytes: &[u8]) {
        self.parts.push((address, bytes.len()));
        self.bytes.extend(bytes);
    }

    /// Memory that can no longer be read has not been reused.
    fn has_changed(&self, pid: u32) -> bool {
        let mut bytes = self.bytes.clone();
        if read_process_parts(pid, &self.parts, &mut bytes) < bytes.len() {
            // This way works in more sandboxes.
            let mut start = 0;
            for &(address, length) in &self.parts {
                _ = read_process(pid, address, &mut bytes[start..start + length]);
                start += length;
            }
        }
        bytes != self.bytes
    }
}

struct Entry<T> {
    /// `None` once it has been replaced.
    value: Option<Rc<T>>,
    end: u64,
    identity: Identity,
    checked_at: u64,
    /// Earlier samples may have been in something else, since its address keeps being reused.
    valid_from: u64,
}

pub enum Found<T> {
    Current(Rc<T>),
    /// It was replaced around the time of the sample.
    InDoubt,
    Nothing,
}

/// Entries cover ranges of addresses, which do not overlap.
pub struct Cache<T> {
    entries: BTreeMap<u64, Entry<T>>,
    churns_until: u64,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), churns_until: 0 }
    }
}

impl<T> Cache<T> {
    pub fn find(&mut self, address: u64, reading: Reading) -> Found<T> {
        let Reading { pid, sampled_at, now } = reading;
        let below = self.entries.range_mut(..=address).next_back();
        let Some((&start, entry)) = below.filter(|(_, entry)| address < entry.end) else {
            return Found::Nothing;
        };
        let age = sampled_at.saturating_sub(entry.checked_at);
        let trust = if sampled_at < self.churns_until { 0 } else { TRUST_NS };
        match &entry.value {
            Some(_) if sampled_at < entry.valid_from => return Found::InDoubt,
            Some(value) if age <= trust => return Found::Current(value.clone()),
            Some(value) if !entry.identity.has_changed(pid) => {
                entry.checked_at = now;
                return Found::Current(value.clone());
            }
            Some(_) if age < DOUBT_NS => {
                (entry.value, entry.checked_at, self.churns_until) = (None, now, now + CHURN_NS);
                return Found::InDoubt;
            }
            None if age == 0 => return Found::InDoubt,
            // It stays until its successor comes.
            None if age < DOUBT_NS => return Found::Nothing,
            _ => {}
        }
        self.entries.remove(&start);
        Found::Nothing
    }

    pub fn insert(&mut self, range: Range<u64>, value: T, identity: Identity, reading: Reading) -> Rc<T> {
        if self.entries.len() >= MAX_ENTRIES {
            self.entries.clear();
        }
        let mut valid_from = 0;
        while let Some((&start, old)) = self.entries.range(..range.end).next_back()
            && old.end > range.start
        {
            if reading.sampled_at < old.checked_at + DOUBT_NS && reading.sampled_at < self.churns_until {
                valid_from = reading.now.saturating_sub(PROMPT_NS);
            }
            self.entries.remove(&start);
        }
        let value = Rc::new(value);
        let entry = Entry {
            value: Some(value.clone()),
            end: range.end,
            identity,
            checked_at: reading.now,
            valid_from,
        };
        self.entries.insert(range.start, entry);
        value
    }

    /// After [`Self::insert`]: the new entry, unless the sample is too old for it.
    pub fn current(&mut self, address: u64, reading: Reading) -> Option<Rc<T>> {
        match self.find(address, reading) {
            Found::Current(value) => Some(value),
            Found::InDoubt | Found::Nothing => None,
        }
    }

    /// Whether entries have lately been replaced while in use. Only a prompt read can then name a new one's samples.
    pub fn churns(&self, reading: Reading) -> bool {
        reading.sampled_at < self.churns_until
    }

    /// The entry at `address`, which `read` makes if there is none.
    pub fn get(
        &mut self,
        address: u64,
        reading: Reading,
        read: impl FnOnce(&mut Identity) -> Option<T>,
    ) -> Option<Rc<T>> {
        match self.find(address, reading) {
            Found::Current(value) => Some(value),
            Found::InDoubt => None,
            Found::Nothing => {
                let mut identity = Identity::default();
                let value = read(&mut identity)?;
                self.insert(address..address.checked_add(1)?, value, identity, reading);
                self.current(address, reading)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;

    #[test]
    fn a_sample_between_two_users_of_an_address_gets_neither() {
        let (word, mut cache) = (AtomicU64::new(1), Cache::default());
        let address = word.as_ptr() as u64;
        let mut get = |sampled_at: u64, now: u64| {
            let (sampled_at, now) = (sampled_at * MILLISECOND, now * MILLISECOND);
            let read = |identity: &mut Identity| {
                let value = word.load(Ordering::SeqCst);
                identity.add(address, &value.to_le_bytes());
                Some(value)
            };
            cache.get(address, Reading { pid: std::process::id(), sampled_at, now }, read).map(|value| *value)
        };
        assert_eq!([get(0, 1), get(50, 51)], [Some(1); 2]);
        word.store(2, Ordering::SeqCst);
        assert_eq!([get(80, 90), get(89, 90), get(91, 92), get(92, 92)], [None, None, None, Some(2)]);
        // Nothing is taken on trust now.
        word.store(3, Ordering::SeqCst);
        assert_eq!([get(93, 94), get(95, 95)], [None, Some(3)]);
        word.store(4, Ordering::SeqCst);
        assert_eq!(get(5000, 5001), Some(4));
    }
}
