//! Shares out one thread's short waits, whose stacks were not taken, among those whose were.
//!
//! Invariant: the rows add up to exactly the time and count that went in.
//!
//! A wait that had one chance in `n` of being seen stands for `n` like it. What that does not
//! roughly account for keeps no stack.

use farprof_capture::Moment;

use super::cause::Kind;
use super::rows::{Detail, WaitRow};

/// The witnesses are believed for up to this many times the time that they should stand for.
const MAX_STRETCH: f64 = 4.0;

/// The unseen waits that began within a short while of `at`.
struct Slice {
    at: Moment,
    nanoseconds: u64,
    count: u64,
}

/// A short wait whose detail is known.
pub struct Witness {
    pub detail: Detail,
    pub length: u64,
    /// The chance that a look from outside had of finding it.
    pub chance_of_look: f64,
    /// Whether it has a row of its own, rather than being among the unseen.
    pub is_written: bool,
}

#[derive(Default)]
pub struct Pool {
    slices: Vec<Slice>,
    witnesses: Vec<Witness>,
    /// All waits since the pool was last shared out, and those that the kernel took a stack of.
    waits: u64,
    sampled: u64,
}

impl Pool {
    pub fn count(&mut self, is_sampled: bool) {
        self.waits += 1;
        self.sampled += u64::from(is_sampled);
    }

    pub fn add_unseen(&mut self, at: Moment, nanoseconds: u64, count: u64, slice_length: u64) {
        match self.slices.last_mut().filter(|slice| at.time < slice.at.time + slice_length) {
            Some(slice) => {
                slice.nanoseconds += nanoseconds;
                slice.count += count;
            }
            None => self.slices.push(Slice { at, nanoseconds, count }),
        }
    }

    pub fn add_witness(&mut self, witness: Witness) {
        self.witnesses.push(witness);
    }

    /// How many unseen waits each witness stands for.
    fn weights(&self) -> impl Iterator<Item = f64> {
        let sampled = self.sampled as f64 / self.waits.max(1) as f64;
        self.witnesses.iter().map(move |witness| {
            let chance = (sampled + (1.0 - sampled) * witness.chance_of_look).clamp(1e-9, 1.0);
            1.0 / chance - f64::from(u8::from(witness.is_written))
        })
    }

    /// Empties the pool. Waits that keep no stack get `kind`.
    pub fn share_out(&mut self, kind: Kind, rows: &mut Vec<WaitRow>) {
        let bare = Detail::bare(kind);
        let mut shares = self.shares(&bare).into_iter();
        let (mut detail, mut left, mut count) = (&bare, 0, 0);
        // Both are in order of time, so a slice mostly gets the witnesses from near it.
        for slice in &self.slices {
            let mut unshared = slice.nanoseconds;
            loop {
                if left == 0
                    && let Some(share) = shares.next()
                {
                    (detail, left, count) = share;
                }
                let nanoseconds = unshared.min(left);
                let counted = (u128::from(count) * u128::from(nanoseconds)).checked_div(left.into());
                let counted = counted.map_or(count, |counted| counted as u64);
                (unshared, left, count) = (unshared - nanoseconds, left - nanoseconds, count - counted);
                if nanoseconds > 0 || counted > 0 {
                    rows.push(WaitRow {
                        at: slice.at,
                        nanoseconds,
                        count: counted,
                        is_single: false,
                        detail: detail.clone(),
                    });
                }
                if unshared == 0 && (left > 0 || shares.len() == 0) {
                    break;
                }
            }
        }
        *self = Self::default();
    }

    /// Each detail with its time and count, in order. The last has no stack.
    fn shares<'a>(&'a self, bare: &'a Detail) -> Vec<(&'a Detail, u64, u64)> {
        let (time, count) =
            self.slices.iter().fold((0, 0), |sum, slice| (sum.0 + slice.nanoseconds, sum.1 + slice.count));
        let weighed = || self.witnesses.iter().zip(self.weights()).filter(|(_, weight)| *weight > 0.0);
        let time_weight: f64 = weighed().map(|(witness, weight)| weight * witness.length as f64).sum();
        let count_weight: f64 = weighed().map(|(_, weight)| weight).sum();
        let believed = (MAX_STRETCH * time_weight / time.max(1) as f64).min(1.0);

        let mut shares: Vec<(&Detail, u64, u64)> = Vec::new();
        let (mut time_so_far, mut count_so_far, mut given) = (0.0, 0.0, (0, 0));
        for (witness, weight) in weighed().filter(|_| time_weight > 0.0) {
            time_so_far += weight * witness.length as f64 / time_weight;
            count_so_far += weight / count_weight;
            let part = |whole: u64, so_far: f64| whole.min((whole as f64 * believed * so_far).round() as u64);
            let until = (part(time, time_so_far), part(count, count_so_far));
            let (time, count) = (until.0 - given.0, until.1 - given.1);
            match shares.last_mut().filter(|last| *last.0 == witness.detail) {
                Some(last) => *last = (last.0, last.1 + time, last.2 + count),
                None => shares.push((&witness.detail, time, count)),
            }
            given = until;
        }
        shares.push((bare, time - given.0, count - given.1));
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time_of(rows: &[WaitRow], kind: Kind) -> f64 {
        rows.iter().filter(|row| row.detail.cause.kind == kind).map(|row| row.nanoseconds as f64).sum()
    }

    #[test]
    fn shares_stay_right_however_the_witnesses_were_found() {
        const LOOK_INTERVAL: f64 = 2e6;
        let mut random = fastrand::Rng::with_seed(1);
        for sampled_share in [0.0, 0.02, 0.5] {
            let (mut pool, mut rows) = (Pool::default(), Vec::new());
            for index in 0..400_000 {
                let (kind, length) =
                    if index % 10 == 0 { (Kind::Sleep, 270_000) } else { (Kind::Lock, 10_000) };
                let at = Moment { time: index * 40_000, ..Moment::default() };
                let (is_sampled, chance_of_look) =
                    (random.f64() < sampled_share, length as f64 / LOOK_INTERVAL);
                pool.count(is_sampled);
                if is_sampled || random.f64() < chance_of_look {
                    pool.add_witness(Witness {
                        detail: Detail::bare(kind),
                        length,
                        chance_of_look,
                        is_written: true,
                    });
                    rows.push(WaitRow {
                        at,
                        nanoseconds: length,
                        count: 1,
                        is_single: true,
                        detail: Detail::bare(kind),
                    });
                } else {
                    pool.add_unseen(at, length, 1, 10_000_000);
                }
            }
            pool.share_out(Kind::Unknown, &mut rows);
            let (sleep, lock) = (time_of(&rows, Kind::Sleep), time_of(&rows, Kind::Lock));
            assert!(
                (sleep / 10.8e9 - 1.0).abs() < 0.05 && (lock / 3.6e9 - 1.0).abs() < 0.1,
                "{sleep} {lock}"
            );
            assert_eq!(rows.iter().map(|row| row.count).sum::<u64>(), 400_000);
        }
    }

    #[test]
    fn one_stray_witness_does_not_speak_for_a_long_time() {
        let (mut pool, mut rows) = (Pool::default(), Vec::new());
        pool.add_unseen(Moment::default(), 1_000_000, 500, 1);
        pool.add_witness(Witness {
            detail: Detail::bare(Kind::Disk),
            length: 500,
            chance_of_look: 0.5,
            is_written: true,
        });
        pool.share_out(Kind::Unknown, &mut rows);
        assert_eq!((time_of(&rows, Kind::Disk), time_of(&rows, Kind::Unknown)), (2000.0, 998_000.0));
    }
}
