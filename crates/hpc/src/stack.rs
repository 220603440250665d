//! Tells the collector the stack of a call, unless it has been told lately.
//!
//! A known stack is recognised by the words that its walk rested on, which takes a few nanoseconds a frame.

use core::cell::Cell;
use core::mem::MaybeUninit;

use farprof_shm::hpc::MAX_FRAMES;
use farprof_shm::kernel;
use farprof_unwind::{Arch, Binary, Code, Cursor, End, Memory, Rule, Walker};

use crate::image::Image;
use crate::imports;

const PAGE: u64 = 4096;
/// Different callers can lead to one place with one stack pointer, so each set holds several stacks.
const SETS: usize = 128;
const WAYS: usize = 8;
/// A stack that rests on more words is walked each time.
const MAX_CHECKS: usize = 127;
const RULES: usize = 2048;
/// A stack pointer this far below the last is taken to be on the same stack.
const LARGEST_FRAME: u64 = 1 << 20;

/// The part of a thread's stack that is known to be readable.
pub struct Readable {
    start: Cell<u64>,
    end: Cell<u64>,
}

struct Known {
    pc: u64,
    sp: u64,
    /// Zero if the frame pointer's register held something else.
    fp: u64,
    hash: u64,
    length: usize,
    /// Addresses and their words, innermost first.
    checks: [(u64, u64); MAX_CHECKS],
}

/// All zeros is empty.
pub struct Stacks {
    unloads: u64,
    is_used: bool,
    oldest: [u8; SETS],
    rules: [(u64, MaybeUninit<Rule>); RULES],
    /// The words of a record.
    record: [u64; 2 + MAX_FRAMES],
    known: [[Known; WAYS]; SETS],
}

fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

impl Readable {
    fn follow(&self, sp: u64) {
        if sp >= self.end.get() || sp.saturating_add(LARGEST_FRAME) < self.start.get() {
            self.start.set(sp);
            self.end.set((sp + 1).next_multiple_of(PAGE));
        }
        self.start.update(|start| start.min(sp));
    }

    fn has(&self, address: u64) -> bool {
        (self.start.get()..self.end.get()).contains(&address)
    }

    /// A wrong rule can lead anywhere, so each page is tried first.
    fn reaches(&self, address: u64) -> bool {
        if address >= self.end.get() {
            if kernel::is_readable(address) != Some(true) {
                return false;
            }
            self.end.set((address + 1).next_multiple_of(PAGE));
        }
        self.has(address)
    }
}

/// Notes each word that a walk reads.
struct OwnMemory<'a> {
    readable: &'a Readable,
    reads: &'a mut [(u64, u64); MAX_CHECKS],
    count: usize,
}

impl Memory for OwnMemory<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        if !address.is_multiple_of(8) || !self.readable.reaches(address) {
            return None;
        }
        // SAFETY: the word is aligned and readable.
        let word = unsafe { (address as *const u64).read_volatile() };
        if let Some(read) = self.reads.get_mut(self.count) {
            *read = (address, word);
        }
        self.count += 1;
        Some(word)
    }
}

struct OwnCode<'a> {
    rules: &'a mut [(u64, MaybeUninit<Rule>); RULES],
    image: Option<Image>,
    lacks_rule: bool,
}

impl Code for OwnCode<'_> {
    type Place = ();

    fn locate(&mut self, address: u64) -> Option<((), Rule)> {
        let slot = mix(0, address) as usize % RULES;
        if self.lacks_rule || address == 0 {
            return None;
        }
        if self.rules[slot].0 != address {
            let (binary, own_address) = self.binary(address)?;
            let rule = Rule::at(binary, own_address);
            self.rules[slot] = (address, MaybeUninit::new(rule));
        }
        // SAFETY: an entry with an address has a rule.
        let rule = unsafe { self.rules[slot].1.assume_init() };
        // Guessing would read more of the program's memory than is safe from within it.
        self.lacks_rule = rule == Rule::Missing;
        Some(((), if self.lacks_rule { Rule::Root } else { rule }))
    }

    fn binary(&mut self, address: u64) -> Option<(&dyn Binary, u64)> {
        if self.image.is_none_or(|image| !image.has(address)) {
            self.image = Image::holding(address);
        }
        let image = self.image.as_ref()?;
        Some((image, address.wrapping_sub(image.bias)))
    }
}

impl Known {
    fn is_at(&self, at: &Cursor) -> bool {
        // SAFETY: each word was readable when all those before it were as they still are.
        let holds =
            |&(address, word): &(u64, u64)| unsafe { (address as *const u64).read_volatile() } == word;
        (self.pc, self.sp) == (at.pc, at.sp)
            && (self.fp == 0 || at.fp == Some(self.fp))
            && self.checks[..self.length].iter().all(holds)
    }
}

impl Stacks {
    pub fn forget(&mut self) {
        // Untouched pages cost no memory.
        if core::mem::take(&mut self.is_used) {
            self.rules.iter_mut().filter(|rule| rule.0 != 0).for_each(|rule| rule.0 = 0);
            self.known
                .as_flattened_mut()
                .iter_mut()
                .filter(|known| known.pc != 0)
                .for_each(|known| known.pc = 0);
        }
    }

    /// `None` if the stack is new and `send` fails.
    #[inline]
    pub fn hash(
        &mut self,
        at: Cursor,
        readable: &Readable,
        send: impl FnOnce(&[u64]) -> bool,
    ) -> Option<u64> {
        if core::mem::replace(&mut self.unloads, imports::unloads()) != self.unloads {
            self.forget();
        }
        let set = mix(mix(0, at.pc), at.sp) as usize % SETS;
        if let Some(known) = self.known[set].iter().find(|known| known.is_at(&at)) {
            return Some(known.hash);
        }
        let way = usize::from(self.oldest[set]) % WAYS;
        self.oldest[set] = self.oldest[set].wrapping_add(1);
        let length = self.walk(at, readable, set, way);
        if !send(&self.record[..length]) {
            self.known[set][way].pc = 0;
            return None;
        }
        Some(self.record[0])
    }

    /// Fills the record and one of the known stacks, and gives the record's length.
    #[cold]
    fn walk(&mut self, mut at: Cursor, readable: &Readable, set: usize, way: usize) -> usize {
        let (known, record, mut length) = (&mut self.known[set][way], &mut self.record, 2);
        (self.is_used, known.pc, known.sp) = (true, at.pc, at.sp);
        readable.follow(at.sp);
        let walker = Walker::new(Arch::NATIVE, MAX_FRAMES);
        at.pc &= walker.code_mask;
        let mut code = OwnCode { rules: &mut self.rules, image: None, lacks_rule: false };
        let mut memory = OwnMemory { readable, reads: &mut known.checks, count: 0 };
        let end = walker.resume(at, &mut code, &mut memory, |(), cursor| {
            record[length] = cursor.address();
            length += 1;
        });
        let reads = memory.count;
        record[1] = if code.lacks_rule { End::NoUnwindInfo } else { end }.number();
        record[0] = record[1..length].iter().copied().fold(1, mix);

        // A saved register that holds no address of code or of the stack cannot have steered the walk.
        let frames = &record[2..length];
        let steers =
            |word: u64| readable.has(word) || frames.contains(&(word & walker.code_mask).wrapping_sub(1));
        (known.hash, known.length) = (record[0], 0);
        known.fp = at.fp.filter(|fp| readable.has(*fp)).unwrap_or(0);
        for index in 0..reads.min(MAX_CHECKS) {
            // Of a stack that was cut, the word that cut it counts too.
            if steers(known.checks[index].1) || end != End::Complete && index + 2 >= reads {
                known.checks[known.length] = known.checks[index];
                known.length += 1;
            }
        }
        if reads > MAX_CHECKS {
            known.pc = 0;
        }
        length
    }
}
