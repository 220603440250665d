//! Learns which sleeps and reads lie inside a piece of work: those from which a thread returns to wait
//! further out, as a handler returns to its server's loop.

use rustc_hash::FxHashMap;

const MAX_REMEMBERED: usize = 1 << 16;
/// How many of a thread's latest places are kept, to see if it returns from them.
const RECENT_PLACES: usize = 8;
/// A place that takes this many times as long as the waits further out is itself where the thread idles.
const MAX_INNER_TO_OUTER: u64 = 4;

/// A stack at which threads wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// Lower is further out.
    pub rank: usize,
    pub hash: u64,
    pub may_be_inner: bool,
}

#[derive(Default)]
struct Visits {
    /// With the time that it began.
    last: Option<(Place, u64)>,
    recent: Vec<Place>,
}

/// The time from each wait until the thread's next: at one place, and at those that it then returned to.
#[derive(Default)]
struct Stays {
    own: u64,
    outer: u64,
}

#[derive(Default)]
pub struct Nesting {
    threads: FxHashMap<u32, Visits>,
    places: FxHashMap<u64, Stays>,
}

impl Nesting {
    /// Gives whether the place is known to be inside work.
    pub fn visit(&mut self, tid: u32, time: u64, place: Place) -> bool {
        if self.threads.len() + self.places.len() > MAX_REMEMBERED {
            *self = Self::default();
        }
        let Visits { last, recent } = self.threads.entry(tid).or_default();
        if let Some((last, began)) = last.replace((place, time)) {
            let stay = time.saturating_sub(began);
            for left in recent.extract_if(.., |left| left.rank > last.rank) {
                self.places.entry(left.hash).or_default().outer += stay;
            }
            if last.may_be_inner {
                self.places.entry(last.hash).or_default().own += stay;
                recent.retain(|other| *other != last);
                recent.truncate(RECENT_PLACES - 1);
                recent.insert(0, last);
            }
        }
        self.places.get(&place.hash).is_some_and(|stays| stays.outer * MAX_INNER_TO_OUTER > stays.own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTER: Place = Place { rank: 3, hash: 1, may_be_inner: true };
    const INNER: Place = Place { rank: 7, hash: 2, may_be_inner: true };

    /// Each stay is a place and its length.
    fn verdicts<const N: usize>(stays: [(Place, u64); N]) -> [bool; N] {
        let (mut nesting, mut time) = (Nesting::default(), 0);
        stays.map(|(place, length)| {
            time += length;
            nesting.visit(1, time - length, place)
        })
    }

    #[test]
    fn a_wait_is_inside_work_once_its_thread_has_returned_to_one_further_out() {
        let found = verdicts([OUTER, INNER, INNER, OUTER, INNER, OUTER].map(|place| (place, 10)));
        assert_eq!(found, [false, false, false, false, true, false]);
    }

    #[test]
    fn a_brief_wait_further_out_proves_nothing() {
        assert_eq!(verdicts([(INNER, 100), (OUTER, 1), (INNER, 100), (OUTER, 1), (INNER, 100)]), [false; 5]);
    }

    #[test]
    fn a_wait_for_a_condition_stays_idle_however_deep() {
        let condition = Place { may_be_inner: false, ..INNER };
        assert_eq!(verdicts([condition, OUTER, condition, OUTER].map(|place| (place, 10))), [false; 4]);
    }
}
