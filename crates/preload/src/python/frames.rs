//! Tells the collector which Python frames the calling thread has.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use farprof_cpython::Role;
use farprof_shm::heap::{MAX_FRAMES, kind};
use farprof_shm::{Patience, Shared, Writer};

use super::{IS_FOUND, Interpreter, UNMAPPINGS};
use crate::os::{self, PAGE};
use crate::process::patience;

const FRAMES_A_RECORD: usize = 64;
const TOLD_BITS: u32 = 10;
const KNOWN_PAGES: usize = 128;
/// How long the collector has to read the names of code that is about to be freed.
const PATIENCE: Duration = Duration::from_millis(50);
/// What a thread may spend on such waits, in all. One that runs out counts for a tenth of this.
const MAX_WAITS: u32 = 4000;

/// The words of each frame, as in [`kind::PYTHON`]. All zeros is a thread that has sent none.
pub struct Frames {
    sent: [[u64; 3]; MAX_FRAMES],
    sent_length: usize,
    walked: [[u64; 3]; MAX_FRAMES],
    /// The fingerprints of some code that the collector has been told of.
    told: [u64; 1 << TOLD_BITS],
    /// The last bytes of some pages that were found readable after that many unmappings. Each
    /// place holds two, or two busy pages that happen to share one would cost system calls on every walk.
    readable: [[u64; 2]; KNOWN_PAGES],
    unmappings: u32,
    waits: u32,
}

#[cold]
fn checked_page(address: u64) -> Option<u64> {
    (address.is_multiple_of(8) && os::is_readable(address)).then_some(address | (PAGE - 1))
}

/// The body of a module or a class is freed as soon as it has run, and its comprehensions with it. `code`
/// is that of a frame that was just walked.
fn runs_once(code: u64) -> bool {
    // SAFETY: the word is aligned and readable.
    let mut read =
        |address: u64| os::is_readable(address).then(|| unsafe { (address as *const u64).read_volatile() });
    super::as_reader(|python| python.layout.is_function(code & !7, &mut read)) == Some(false)
}

impl Frames {
    /// Returns whether the collector now has them.
    #[inline(always)]
    pub fn send(&mut self, shared: &Shared, writer: &mut Writer) -> bool {
        !IS_FOUND.load(Relaxed) && self.sent_length == 0 || self.send_changes(shared, writer)
    }

    #[inline(never)]
    fn send_changes(&mut self, shared: &Shared, writer: &mut Writer) -> bool {
        let length = super::as_reader(|python| self.walk(python)).unwrap_or(0);
        let walked = &mut self.walked[..length];
        walked.reverse();
        let mut kept =
            walked.iter().zip(&self.sent[..self.sent_length]).take_while(|(new, old)| new == old).count();
        while kept < length || kept < self.sent_length {
            let piece = &walked[kept..length.min(kept + FRAMES_A_RECORD)];
            let words = (0..3 * piece.len() + 1)
                .map(|index| index.checked_sub(1).map_or(kept as u64, |index| piece.as_flattened()[index]));
            if !writer.write(kind::PYTHON, shared.now(), words, patience(Patience::Brief)) {
                return false;
            }
            let (mut is_new, mut is_fleeting) = (false, false);
            for (depth, &[.., fingerprint]) in (kept..).zip(piece) {
                if core::mem::replace(&mut self.told[(fingerprint >> (64 - TOLD_BITS)) as usize], fingerprint)
                    != fingerprint
                {
                    is_new = true;
                    is_fleeting |=
                        walked[depth.saturating_sub(1)..=depth].iter().any(|frame| runs_once(frame[0]));
                }
            }
            // Its name must be read before it is freed.
            if is_fleeting && self.waits < MAX_WAITS {
                self.waits += if writer.wait_until_read(PATIENCE) { 1 } else { MAX_WAITS / 10 };
            } else if is_new {
                shared.ring_bell();
            }
            self.sent[kept..][..piece.len()].copy_from_slice(piece);
            kept += piece.len();
            self.sent_length = kept;
        }
        true
    }

    /// Fills `walked`, innermost first. A build may have a layout of its own, so each page is checked first.
    #[inline]
    fn walk(&mut self, python: &Interpreter) -> Option<usize> {
        let (layout, unmappings) = (&python.layout, UNMAPPINGS.load(Relaxed));
        ((python.is_finalizing)() == 0).then_some(())?;
        if core::mem::replace(&mut self.unmappings, unmappings) != unmappings {
            self.readable.fill([0; 2]);
        }
        let mut read = |address: u64| {
            let known = &mut self.readable[(address / PAGE) as usize % KNOWN_PAGES];
            // This also fails for an address that is not aligned.
            let wanted = (address ^ 7) | (PAGE - 8);
            if known[0] != wanted && known[1] != wanted {
                *known = [checked_page(address)?, known[0]];
            }
            // SAFETY: the word is aligned and readable.
            Some(unsafe { (address as *const u64).read_volatile() })
        };
        let (mut address, mut length) =
            (layout.innermost_frame((python.this_thread_state)(), &mut read)?, 0usize);
        for _ in 0..MAX_FRAMES {
            if address == 0 {
                return Some(length);
            }
            let frame = layout.frame(address, &mut read)?;
            if frame.role != Role::Marker {
                let fingerprint = layout.fingerprint(frame.code, &mut read)?;
                self.walked[length] =
                    [frame.code | u64::from(frame.role == Role::Entry), frame.instruction, fingerprint];
                length += 1;
            } else if let Some(callee) = self.walked[..length].last_mut() {
                callee[0] |= 1;
            }
            address = frame.previous;
        }
        None
    }
}
