//! Gives the calling thread's stack a number that the collector knows.
//!
//! A stack that the thread has had lately is only recognised. Any other is walked, and sent as a
//! change to the last one.

mod memo;
mod readable;
mod walk;

use core::sync::atomic::Ordering::Acquire;

use farprof_shm::heap::kind;
use farprof_shm::{Patience, Shared, Writer};
use farprof_unwind::Cursor;

use self::memo::Memo;
use self::readable::Readable;
use self::walk::Walk;
use crate::code::{self, CachedCode};
use crate::os;
use crate::process::{Process, patience};

const FRAMES_A_RECORD: usize = 128;

/// An aligned word of the stack, as a walk found it.
#[derive(Clone, Copy)]
struct Read {
    /// With [`Self::UNSURE`] added if its page must be checked each time.
    address: u64,
    value: u64,
}

impl Read {
    /// A guess can lead off the top of a fiber's stack, to memory that may be unmapped at any time.
    const UNSURE: u64 = 1;

    /// Its value, if that is now another.
    ///
    /// # Safety
    /// All the reads that its walk made before it are unchanged.
    #[inline(always)]
    unsafe fn changed(&self) -> Option<u64> {
        if self.address & Self::UNSURE != 0 && !os::is_readable(self.address) {
            return Some(0);
        }
        // SAFETY: the word is in a live frame, or in a page that has just been checked.
        let word = unsafe { ((self.address & !Self::UNSURE) as *const usize).read_volatile() } as u64;
        Some(word).filter(|value| *value != self.value)
    }
}

/// All zeros is a thread that has sent nothing.
#[repr(C)]
pub struct Stack {
    readable: Readable,
    epoch: u64,
    /// Whether the collector has the last stack that was walked.
    is_sent: bool,
    memo: Memo,
    walk: Walk,
}

impl Stack {
    /// For a new thread, whose stack is elsewhere, and when code has been unloaded.
    #[cold]
    pub fn forget(&mut self) {
        (self.readable, self.epoch) = (Readable::default(), code::epoch());
        (self.is_sent, self.walk.is_reusable) = (false, false);
        self.memo.forget();
    }

    /// `None` if the collector could not be told. It is one function, so that all stacks start alike.
    #[inline(never)]
    pub fn number(&mut self, shared: &Shared, process: &Process, writer: &mut Writer) -> Option<usize> {
        let at = crate::arch::here();
        if self.epoch != code::epoch() || !process.is_described.load(Acquire) {
            self.forget();
        }
        self.readable.follow(at.sp);
        match self.memo.find(&at, self.readable.end()) {
            Ok(number) => Some(number),
            Err(number) => self.define(number, &at, shared, process, writer).then_some(number),
        }
    }

    #[inline(never)]
    fn define(
        &mut self,
        number: usize,
        at: &Cursor,
        shared: &Shared,
        process: &Process,
        writer: &mut Writer,
    ) -> bool {
        let (walk, readable, mut cached) = (&mut self.walk, &mut self.readable, CachedCode::default());
        walk.attempt(at, readable, &mut cached);
        if (cached.missed || !process.is_described.load(Acquire))
            && !code::with_all(shared, process, writer, |code| walk.attempt(at, readable, code))
        {
            return false;
        }
        let unchanged = self.walk.commit();
        self.memo.remove(number);
        self.is_sent = self.send(number, if self.is_sent { unchanged } else { 0 }, shared, writer);
        if let Some((fp, checks)) = self.walk.grounds().filter(|_| self.is_sent) {
            self.memo.insert(number, at.sp, fp, checks);
        }
        self.is_sent
    }

    #[inline]
    fn send(&self, number: usize, mut kept: usize, shared: &Shared, writer: &mut Writer) -> bool {
        let frames = self.walk.frames();
        loop {
            let piece = &frames[kept..frames.len().min(kept + FRAMES_A_RECORD)];
            let head = [number as u64, kept as u64, self.walk.end];
            let words = (0..head.len() + piece.len())
                .map(|index| head.get(index).copied().unwrap_or_else(|| piece[index - head.len()].address));
            let written = writer.write(kind::STACK, shared.now(), words, patience(Patience::Brief));
            kept += piece.len();
            if !written || kept == frames.len() {
                return written;
            }
        }
    }
}
