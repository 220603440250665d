//! Bounds a recording's notes, and counts the ones that it leaves out.
//!
//! Each place in the code has a limit of its own, so a flood of one kind cannot hide another.

use std::collections::{BTreeMap, HashSet};
use std::hash::BuildHasher;
use std::panic::Location;

use farprof_log::info;
use farprof_wire::{Doubt, Note};
use rustc_hash::FxBuildHasher;

const MAX_OF_A_KIND: usize = 32;
/// Past this many, a note that comes again is counted again.
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Default)]
struct CallSite {
    shown: usize,
    left_out: u64,
    /// How many of the notes that were left out have been reported so far.
    announced: u64,
    /// An example of the notes that were left out. It is a warning if any of them is.
    example: Option<Note>,
}

#[derive(Default)]
pub struct Notes {
    kinds: BTreeMap<&'static Location<'static>, CallSite>,
    /// Hashes of the texts.
    seen: HashSet<u64>,
    unsent: Vec<Note>,
}

impl Notes {
    /// Keeps a note for [`Self::take`], if it is new and there is room for it.
    #[track_caller]
    pub fn add(&mut self, note: Note) {
        let admitted = self.admit(note, Location::caller());
        self.unsent.extend(admitted);
    }

    pub fn take(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.unsent)
    }

    /// Gives the note back if it is new and there is room for it.
    fn admit(&mut self, note: Note, origin: &'static Location<'static>) -> Option<Note> {
        let (hash, kind) = (FxBuildHasher.hash_one(&note.text), self.kinds.entry(origin).or_default());
        if self.seen.contains(&hash) {
            return None;
        }
        if kind.shown < MAX_OF_A_KIND || self.seen.len() < MAX_REMEMBERED {
            self.seen.insert(hash);
        }
        if kind.shown < MAX_OF_A_KIND {
            info!("note: {}", note.text);
            kind.shown += 1;
            return Some(note);
        }
        kind.left_out += 1;
        if kind.example.as_ref().is_none_or(|example| !example.limits_trust()) || note.doubt == Doubt::Totals
        {
            kind.example = Some(note);
        }
        None
    }

    /// Says how many notes were left out. Before the end it does so only when their number has
    /// grown tenfold, since a recording can run for months.
    pub fn counts(&mut self, is_end: bool) -> Vec<Note> {
        let mut counts = Vec::new();
        for kind in self.kinds.values_mut() {
            let is_due = kind.left_out > if is_end { kind.announced } else { 10 * kind.announced };
            if let Some(example) = kind.example.as_ref().filter(|_| is_due) {
                let count = kind.left_out - std::mem::replace(&mut kind.announced, kind.left_out);
                let text = match count {
                    1 => example.text.clone(),
                    _ => format!("{} That also holds for {} more, not listed.", example.text, count - 1),
                };
                counts.push(Note { text, ..*example });
            }
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_kind_is_counted_and_hides_no_other() {
        let (mut notes, flooded, other) = (Notes::default(), Location::caller(), Location::caller());
        let note = |number: u32| Note {
            doubt: if number == 35 { Doubt::Totals } else { Doubt::Nothing },
            text: format!("Program {number}."),
        };
        let twice = (0..41).chain(0..41);
        assert_eq!(twice.filter_map(|number| notes.admit(note(number), flooded)).count(), 32);
        assert_eq!(notes.admit(note(99), other), Some(note(99)));
        let text = "Program 35. That also holds for 8 more, not listed.".to_owned();
        assert_eq!(notes.counts(true), [Note { doubt: Doubt::Totals, text }]);
        assert_eq!(notes.counts(true), []);
    }
}
