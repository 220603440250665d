//! Keeps what has been read from a running process, and notices when its memory holds something else.
//!
//! A runtime frees code and its descriptions, and reuses their addresses. So each entry keeps the bytes
//! that identify it, and those are read again before a later sample may use it. That cannot show
//! what lay at an address before it was first read. Where the process counts its [`Frees`], that count does.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use farprof_sys::clock::{MILLISECOND, RunClock, SECOND};
use farprof_sys::memory::{read_process, read_process_parts};
use rustc_hash::FxHashMap;

use crate::memory::read_word;
use crate::schedule::PROMPT_NS;

/// What was just seen in use is not freed, replaced and run again within this time.
const TRUST_NS: u64 = 20 * MILLISECOND;
/// What has lasted is trusted for longer: for one part in `LASTED_PARTS` of its age, up to this.
const MAX_TRUST_NS: u64 = 250 * MILLISECOND;
const LASTED_PARTS: u64 = 8;
/// After an entry has been replaced so quickly that samples were in doubt, none is trusted for this long.
const CHURN_NS: u64 = 2 * SECOND;
/// An entry that was in use this shortly before a sample may have been the one that was sampled.
const DOUBT_NS: u64 = 100 * MILLISECOND;
/// An entry that has lasted this long is not one of those that keep being replaced.
const YOUNG_NS: u64 = 250 * MILLISECOND;
/// Past this many entries, the cache starts afresh.
const MAX_ENTRIES: usize = 1 << 16;

/// The process to read, and the times of the sample and of the read.
#[derive(Clone, Copy)]
pub struct Reading {
    pub pid: u32,
    pub sampled_at: u64,
    pub now: u64,
}

impl Reading {
    /// Whether the thread is stopped or blocked, so that its frames are as they were sampled.
    pub fn is_still(self) -> bool {
        self.sampled_at == self.now
    }
}

/// A count that the process raises before it frees any of the things that a cache holds.
#[derive(Clone, Copy)]
pub struct Frees {
    address: u64,
    clock: RunClock,
    count: u64,
    read_at: u64,
    /// When it was first seen to have its present value.
    since: u64,
}

impl Frees {
    pub fn at(pid: u32, address: u64, clock: RunClock) -> Option<Self> {
        Some(Self { address, clock, count: read_word(pid, address)?, read_at: 0, since: 0 })
    }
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
    range: Range<u64>,
    identity: Identity,
    read_at: u64,
    checked_at: u64,
    /// Earlier samples may have been in something else, since its address may have been reused.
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
    /// By their starts. A removed one is left with an empty range.
    entries: BTreeMap<u64, Rc<RefCell<Entry<T>>>>,
    /// The same, by each address that has been asked for. Every frame of every stack comes this way.
    asked: FxHashMap<u64, Rc<RefCell<Entry<T>>>>,
    churns_until: u64,
    frees: Option<Frees>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self::new(None)
    }
}

impl<T> Cache<T> {
    pub fn new(frees: Option<Frees>) -> Self {
        Self { entries: BTreeMap::new(), asked: FxHashMap::default(), churns_until: 0, frees }
    }

    /// The time since which nothing has been freed, by a read of the count that is later than `after`.
    fn quiet_since(&mut self, pid: u32, after: u64) -> u64 {
        let Some(frees) = &mut self.frees else { return 0 };
        if frees.read_at <= after {
            frees.read_at = frees.clock.now();
            if let Some(count) = read_word(pid, frees.address).filter(|count| *count != frees.count) {
                let now = frees.clock.now();
                if frees.since != 0 && now < frees.since + DOUBT_NS {
                    self.churns_until = now + CHURN_NS;
                }
                (frees.count, frees.since) = (count, now);
            }
        }
        frees.since
    }

    fn entry(&mut self, address: u64) -> Option<Rc<RefCell<Entry<T>>>> {
        let holds = |entry: &&Rc<RefCell<Entry<T>>>| entry.borrow().range.contains(&address);
        if let Some(entry) = self.asked.get(&address).filter(holds) {
            return Some(entry.clone());
        }
        let entry = self.entries.range(..=address).next_back().map(|(_, entry)| entry).filter(holds)?;
        if self.asked.len() >= MAX_ENTRIES {
            self.asked.clear();
        }
        self.asked.insert(address, entry.clone());
        Some(entry.clone())
    }

    fn remove(&mut self, entry: &mut Entry<T>) {
        self.entries.remove(&entry.range.start);
        (entry.range, entry.value) = (0..0, None);
    }

    pub fn find(&mut self, address: u64, reading: Reading) -> Found<T> {
        let Reading { pid, sampled_at, now } = reading;
        let quiet_since = self.quiet_since(pid, sampled_at);
        let Some(entry) = self.entry(address) else { return Found::Nothing };
        let entry = &mut *entry.borrow_mut();
        let (age, lasted) = (sampled_at.saturating_sub(entry.checked_at), entry.checked_at - entry.read_at);
        let churns = sampled_at < self.churns_until;
        let trust = if churns { 0 } else { (lasted / LASTED_PARTS).clamp(TRUST_NS, MAX_TRUST_NS) };
        match &entry.value {
            Some(_) if sampled_at < entry.valid_from => return Found::InDoubt,
            // The same thing may have been freed and made again, with another between.
            Some(_) if churns && sampled_at < quiet_since && now < entry.read_at + YOUNG_NS => {
                return Found::InDoubt;
            }
            Some(value) if age <= trust && entry.checked_at >= quiet_since => {
                return Found::Current(value.clone());
            }
            Some(value) if !entry.identity.has_changed(pid) => {
                entry.checked_at = entry.checked_at.max(now).max(quiet_since);
                return Found::Current(value.clone());
            }
            // Its successor is as sure as any new entry.
            Some(_) if quiet_since > entry.checked_at => {}
            Some(_) if age < DOUBT_NS + trust => {
                (entry.value, self.churns_until) = (None, now + CHURN_NS);
                entry.checked_at = entry.checked_at.max(now);
                return Found::InDoubt;
            }
            None if age == 0 => return Found::InDoubt,
            // It stays until its successor comes.
            None if age < DOUBT_NS => return Found::Nothing,
            _ => {}
        }
        self.remove(entry);
        Found::Nothing
    }

    pub fn insert(&mut self, range: Range<u64>, value: T, identity: Identity, reading: Reading) -> Rc<T> {
        if self.entries.len() >= MAX_ENTRIES {
            (self.entries, self.asked) = Default::default();
        }
        let quiet_since = self.quiet_since(reading.pid, u64::MAX);
        let mut valid_from = quiet_since;
        while let Some(old) = self.entries.range(..range.end).next_back().map(|(_, old)| old.clone())
            && old.borrow().range.end > range.start
        {
            let old = &mut *old.borrow_mut();
            if reading.sampled_at < old.checked_at + DOUBT_NS && reading.sampled_at < self.churns_until {
                valid_from = quiet_since.max(reading.now.saturating_sub(PROMPT_NS));
            }
            self.remove(old);
        }
        let (value, read_at, checked_at) = (Rc::new(value), reading.now, reading.now.max(quiet_since));
        let entry = Entry { value: Some(value.clone()), range, identity, read_at, checked_at, valid_from };
        self.entries.insert(entry.range.start, Rc::new(RefCell::new(entry)));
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

    #[test]
    fn what_is_first_read_after_a_free_says_nothing_of_earlier_samples() {
        let (count, pid, clock) = (AtomicU64::new(0), std::process::id(), RunClock::stopped());
        clock.start();
        let mut cache = Cache::new(Frees::at(pid, count.as_ptr() as u64, clock));
        let mut has = |address, sampled_at| {
            cache.get(address, Reading { pid, sampled_at, now: clock.now() }, |_| Some(())).is_some()
        };
        assert!(has(1, clock.now()));
        let before = clock.now();
        count.store(1, Ordering::SeqCst);
        assert_eq!([has(2, before), has(1, before), has(2, clock.now())], [false, true, true]);
    }
}
