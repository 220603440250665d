//! Which cache lines are hot, and which are shared.
//!
//! A thread shares a line if, between two of its own sampled accesses, another thread was sampled there, and one
//! of the two wrote. So data that is handed over once, or that is only read, is not shared.

use farprof_capture::Moment;
use farprof_wire::access::LINE_SIZE;
use rustc_hash::FxHashMap;

/// What is known of a line fades after one to two of these.
const SWEEP_INTERVAL: u64 = 1_000_000_000;
/// The samples that make a line hot. At 1 kHz that takes about half a percent of a thread's time.
const HOT_SAMPLES: u32 = 8;
/// A thread's samples count as shared for so many after another's, which may come more seldom.
const SHARED_SAMPLES: u8 = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Verdict {
    pub is_hot: bool,
    /// If it is shared: whether the threads touch the same bytes.
    pub is_truly_shared: Option<bool>,
}

#[derive(Default)]
struct User {
    tid: u32,
    touched_at: u64,
    wrote_at: Option<u64>,
    /// A bit for each byte, since the last sweep and in the interval before.
    touched: [u64; 2],
    written: [u64; 2],
    shared_samples_left: u8,
}

#[derive(Default)]
struct Line {
    samples: u32,
    users: Vec<User>,
}

#[derive(Default)]
pub struct Lines {
    /// By the pid and the address.
    lines: FxHashMap<(u32, u64), Line>,
    next_sweep: u64,
}

impl Lines {
    /// Takes accesses in the order of their times. One that reaches into the next line counts for its first.
    pub fn touch(&mut self, at: Moment, address: u64, bytes: u8, writes: bool) -> Verdict {
        if at.time >= self.next_sweep {
            self.sweep();
            self.next_sweep = at.time.saturating_add(SWEEP_INTERVAL);
        }
        let Line { samples, users } = self.lines.entry((at.pid, address - address % LINE_SIZE)).or_default();
        let known = users.iter().position(|user| user.tid == at.tid).map(|place| users.swap_remove(place));
        let last = known.as_ref().map(|own| own.touched_at);
        let mut own = known.unwrap_or(User { tid: at.tid, ..User::default() });
        if last != Some(at.time) {
            *samples += 1;
            own.shared_samples_left = own.shared_samples_left.saturating_sub(1);
        }
        let conflicts = |other: &User| {
            last.is_some_and(|last| other.touched_at >= last)
                && (writes || own.wrote_at == last || other.wrote_at >= last)
        };
        if users.iter().any(conflicts) {
            own.shared_samples_left = SHARED_SAMPLES;
        }
        let mask = u64::MAX >> (LINE_SIZE - u64::from(bytes).clamp(1, LINE_SIZE)) << (address % LINE_SIZE);
        let overlaps = |other: &User| {
            let [now, before] = if writes { other.touched } else { other.written };
            (now | before) & mask != 0
        };
        let is_truly_shared = (own.shared_samples_left > 0).then(|| users.iter().any(overlaps));
        (own.touched_at, own.touched[0]) = (at.time, own.touched[0] | mask);
        if writes {
            (own.wrote_at, own.written[0]) = (Some(at.time), own.written[0] | mask);
        }
        users.push(own);
        Verdict { is_hot: *samples >= HOT_SAMPLES, is_truly_shared }
    }

    fn sweep(&mut self) {
        self.lines.retain(|_, line| {
            line.samples /= 2;
            line.users.retain_mut(|user| {
                (user.touched, user.written) = ([0, user.touched[0]], [0, user.written[0]]);
                user.touched[1] != 0
            });
            !line.users.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each access is a thread, an offset, and whether it writes. Counts those that are shared falsely, and truly.
    fn shared(accesses: impl Iterator<Item = (u32, u64, bool)>) -> [usize; 2] {
        let mut lines = Lines::default();
        let verdicts = Vec::from_iter((0..).zip(accesses).map(|(step, (tid, offset, writes))| {
            lines.touch(Moment { time: step * 1_000_000, pid: 1, tid, cpu: tid }, 0x1000 + offset, 8, writes)
        }));
        [false, true]
            .map(|kind| verdicts.iter().filter(|verdict| verdict.is_truly_shared == Some(kind)).count())
    }

    fn in_turn(first: (u64, bool), second: (u64, bool)) -> impl Iterator<Item = (u32, u64, bool)> {
        [(1, first.0, first.1), (2, second.0, second.1)].into_iter().cycle().take(5000)
    }

    #[test]
    fn sharing_is_false_or_true_by_the_bytes() {
        assert_eq!(shared(in_turn((0, true), (8, true))), [4998, 0]);
        assert_eq!(shared(in_turn((0, true), (56, false))), [4998, 0]);
        assert_eq!(shared(in_turn((0, true), (4, true))), [0, 4998]);
        assert_eq!(shared(in_turn((0, false), (0, true))), [0, 4998]);
    }

    #[test]
    fn padding_reading_and_handing_over_are_no_sharing() {
        assert_eq!(shared(in_turn((56, true), (64, true))), [0, 0]);
        assert_eq!(shared((0..5000).map(|step| (step / 100, 0, true))), [0, 0]);
        let filled_then_read =
            [(1, 0, true), (1, 0, false)].into_iter().chain(in_turn((0, false), (0, false)));
        assert_eq!(shared(filled_then_read), [0, 0]);
    }
}
