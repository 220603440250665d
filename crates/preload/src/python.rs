//! Tells the collector which Python frames the calling thread has.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use farprof_lanes::heap::{MAX_FRAMES, kind};
use farprof_lanes::python::{Layout, Role};
use farprof_lanes::{Patience, Shared, Writer};

use crate::next;
use crate::os::{self, PAGE};
use crate::process::patience;

const FRAMES_A_RECORD: usize = 64;
const TOLD_BITS: u32 = 10;

type ThisThreadState = extern "C" fn() -> u64;

static IS_FOUND: AtomicBool = AtomicBool::new(false);
static mut INTERPRETER: Option<(Layout, ThisThreadState)> = None;

/// Call it once, at the start. An interpreter that is loaded later is not found.
pub fn start() {
    let Some((this_thread_state, image)) = next::first(c"PyGILState_GetThisThreadState") else { return };
    // SAFETY: the symbol is a constant word.
    let version = image.function(c"Py_Version").map(|address| unsafe { (address as *const u32).read() });
    let Ok(layout) = Layout::of_build(version, |name| image.function(name).is_some()) else { return };
    // SAFETY: nothing reads it until the flag is set, and this is the function's type.
    unsafe {
        INTERPRETER = Some((layout, core::mem::transmute::<usize, ThisThreadState>(this_thread_state)))
    };
    IS_FOUND.store(true, Release);
}

/// The words of each frame, as in [`kind::PYTHON`]. All zeros is a thread that has sent none.
pub struct Frames {
    sent: [[u64; 3]; MAX_FRAMES],
    sent_length: usize,
    walked: [[u64; 3]; MAX_FRAMES],
    /// The fingerprints of some code that the collector has been told of.
    told: [u64; 1 << TOLD_BITS],
}

impl Frames {
    /// Returns whether the collector now has them.
    #[inline(always)]
    pub fn send(&mut self, shared: &Shared, writer: &mut Writer) -> bool {
        !IS_FOUND.load(Acquire) || self.send_changes(shared, writer)
    }

    #[inline(never)]
    fn send_changes(&mut self, shared: &Shared, writer: &mut Writer) -> bool {
        let length = self.walk().unwrap_or(0);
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
            for &[.., fingerprint] in piece {
                // Its name must be read before it is freed.
                if core::mem::replace(&mut self.told[(fingerprint >> (64 - TOLD_BITS)) as usize], fingerprint)
                    != fingerprint
                {
                    shared.ring_bell();
                }
            }
            self.sent[kept..][..piece.len()].copy_from_slice(piece);
            kept += piece.len();
            self.sent_length = kept;
        }
        true
    }

    /// Fills `walked`, innermost first. An interpreter that is ending frees the frames of threads
    /// that still run, so each page is checked first.
    fn walk(&mut self) -> Option<usize> {
        // SAFETY: it is never written again.
        let (layout, this_thread_state) = unsafe { INTERPRETER }?;
        let mut readable = [u64::MAX; 16];
        let mut read = |address: u64| {
            let known = &mut readable[(address / PAGE) as usize % 16];
            (address.is_multiple_of(8) && (*known == address / PAGE || os::is_readable(address))).then(|| {
                *known = address / PAGE;
                // SAFETY: the word is aligned and readable.
                unsafe { (address as *const u64).read_volatile() }
            })
        };
        let (mut address, mut length) = (layout.innermost_frame(this_thread_state(), &mut read)?, 0usize);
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
