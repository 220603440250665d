//! Divides one thread's spans into waits and running time. It reads no file and no clock.
//!
//! Invariant: the parts add up to exactly the spans' lengths. A part has only a stack that the thread
//! had inside that span, or inside one of its kind and of about its length.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use farprof_wire::latency::length_class;
use farprof_wire::threading::WAIT_KIND;
use farprof_wire::{StackEnd, ThreadId};

use crate::sink::HeldRow;
use crate::waits::cause::WaitKind;
use crate::waits::inspection::INSPECTION_INTERVAL;

/// A span that runs for this many sampling periods has samples enough of its own.
const OWN_SAMPLES: u64 = 2;
/// How many standard deviations of running time the samples may stand for beyond their own weight. The
/// rest is time that they cannot see, such as the kernel's for an ordinary user.
const STRETCH: f64 = 1.5;
/// A blocked thread is looked at every 2 ms or so, so a brief wait that was seen stands for about that much
/// time in others. This leaves room for chance, and for looks that come late.
const MOST_LENT: u64 = 4 * INSPECTION_INTERVAL;
/// How many of the like waits on either side are asked.
const NEAREST_LENDERS: usize = 4;
/// A sum has one time for all its spans, so a larger one would stand out in a timeline.
const FULL_SUM: u64 = 2 * crate::MILLISECOND;

#[derive(Debug, Clone)]
pub struct Span {
    /// An index into the plan's spans.
    pub kind: usize,
    pub during: Range<u64>,
    /// Its thread may have done other work meanwhile.
    pub is_goroutine: bool,
}

/// Spans of one kind and length.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub kind: usize,
    pub length: u64,
}

/// What a span's thread was doing.
#[derive(Debug, Clone, Copy)]
pub enum Doing<'a> {
    Seen(&'a HeldRow),
    /// A brief wait that has no stack of its own, with a like one that has.
    Like(&'a HeldRow),
    Unsampled,
    /// A wait with no stack.
    Blocked,
    Runnable,
    Goroutine,
    /// The span went on for so long that its start was forgotten.
    Forgotten,
}

/// Takes what [`Timeline::settle`] works out.
pub trait Parts {
    /// `is_single` says that this is one span, whose parts follow at their own times where they can.
    fn spans(&mut self, class: Class, time: u64, nanoseconds: u64, count: u64, is_single: bool);
    fn part(&mut self, class: Class, time: u64, nanoseconds: u64, doing: Doing, is_summed: bool);
    /// A row that is no longer needed, with the innermost span that it was in.
    fn release(&mut self, row: HeldRow, class: Option<Class>);
}

struct Off {
    during: Range<u64>,
    is_runnable: bool,
}

struct Kept {
    row: HeldRow,
    class: Option<Class>,
}

/// What some spans of one class add up to, where they have no rows of their own.
#[derive(Default)]
struct Sum {
    /// The start of one of them, picked at random, and how many it was picked from.
    time: u64,
    picked_from: u64,
    /// The length of those, whether or not they have rows of their own.
    covered: u64,
    count: u64,
    length: u64,
    running: u64,
    blocked: u64,
    runnable: u64,
    goroutine: u64,
    /// Indices of the samples in them.
    samples: Vec<usize>,
    /// The time of brief waits, by the index of the wait that each is like.
    borrowed: BTreeMap<usize, u64>,
}

/// The waits in spans that have a stack, by the kind of span and the octave of their length. Each is an
/// index, with how much time it may still stand for. They are in order of time.
type Lenders = BTreeMap<(usize, u32), Vec<(usize, u64)>>;

/// What spans are divided by.
struct Terms {
    period: u64,
    lenders: Lenders,
}

#[derive(Default)]
pub struct Timeline {
    pub thread: Option<ThreadId>,
    /// When it last came on a CPU or left one, and for the latter whether it stayed runnable.
    switched: Option<(u64, Option<bool>)>,
    offs: VecDeque<Off>,
    waits: Vec<Kept>,
    samples: Vec<Kept>,
    pub spans: Vec<Span>,
    /// Nothing is known of earlier times.
    known_since: u64,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end).max(a.start.max(b.start))
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Kept {
    fn during(&self) -> Range<u64> {
        self.row.at.time..self.row.at.time + if self.row.is_wait { self.row.values[0] } else { 0 }
    }

    fn claim(&mut self, class: Class) {
        self.class = self.class.filter(|inner| inner.length <= class.length).or(Some(class));
    }
}

impl Timeline {
    pub fn switch_in(&mut self, time: u64) {
        if let Some((since, Some(is_runnable))) = self.switched.replace((time, None)) {
            self.offs.push_back(Off { during: since..time.max(since), is_runnable });
        }
    }

    pub fn switch_out(&mut self, time: u64, is_runnable: bool) {
        self.switched = Some((time, Some(is_runnable)));
    }

    /// For a thread that is seen to run, and may have had no switch yet.
    pub fn assume_running(&mut self) {
        self.switched.get_or_insert((0, None));
    }

    /// Switches are missing from here on.
    pub fn lose_track(&mut self) {
        self.switched = None;
    }

    /// Whether it is running, and whether it waits for a CPU.
    pub fn activity(&self) -> [bool; 2] {
        [matches!(self.switched, Some((_, None))), matches!(self.switched, Some((_, Some(true))))]
    }

    pub fn hold(&mut self, row: HeldRow) {
        self.thread.get_or_insert(row.thread);
        if row.is_wait { &mut self.waits } else { &mut self.samples }.push(Kept { row, class: None });
    }

    pub fn held_rows(&self) -> usize {
        self.waits.len() + self.samples.len()
    }

    pub fn held_switches(&self) -> usize {
        self.offs.len()
    }

    /// Divides the spans that ended by `until`, and lets go of all that ended before `keep_from`, unless a
    /// later span needs it. A span of at least `single_from` for its kind gets a row of its own.
    pub fn settle(
        &mut self,
        until: u64,
        keep_from: u64,
        single_from: &[u64],
        period: u64,
        out: &mut impl Parts,
    ) {
        self.waits.sort_by_key(|wait| wait.row.at.time);
        self.samples.sort_by_key(|sample| sample.row.at.time);
        let mut sums = BTreeMap::<Class, Sum>::new();
        let mut full = Vec::new();
        let spans: Vec<_> = self.spans.extract_if(.., |span| span.during.end <= until).collect();
        let mut terms = Terms { period, lenders: self.lenders(&spans) };
        for span in spans {
            let class = Class { kind: span.kind, length: length_class(length(&span.during)) };
            let is_single = length(&span.during) >= single_from[span.kind];
            let sum = sums.entry(class).or_default();
            self.divide(&span, class, is_single, &mut terms, sum, out);
            if sum.covered >= FULL_SUM {
                full.extend(sums.remove_entry(&class));
            }
        }
        full.extend(sums);
        self.write_sums(full, out);

        let keep_from = self.spans.iter().map(|span| span.during.start).fold(keep_from, u64::min);
        self.known_since = self.known_since.max(keep_from);
        self.offs.drain(..self.offs.partition_point(|off| off.during.end <= keep_from));
        for rows in [&mut self.waits, &mut self.samples] {
            let done = rows.iter().take_while(|kept| kept.during().end < keep_from).count();
            for Kept { row, class } in rows.drain(..done) {
                out.release(row, class);
            }
        }
    }

    fn lenders(&self, spans: &[Span]) -> Lenders {
        let mut lenders = Lenders::new();
        for Span { kind, during, .. } in spans.iter().filter(|span| !span.is_goroutine) {
            let first = self.waits.partition_point(|wait| wait.row.at.time < during.start);
            let inside = self.waits[first..].iter().take_while(|wait| wait.during().end <= during.end);
            for (index, Kept { row, .. }) in (first..).zip(inside) {
                let is_for_cpu =
                    row.labels.iter().any(|(key, kind)| key == WAIT_KIND && kind == WaitKind::Cpu.name());
                if !is_for_cpu && row.stack.end != StackEnd::Unstated {
                    lenders
                        .entry((*kind, row.values[0].max(1).ilog2()))
                        .or_default()
                        .push((index, MOST_LENT));
                }
            }
        }
        lenders.values_mut().for_each(|alike| alike.sort_unstable());
        lenders
    }

    /// The index of the wait that is nearest in time, among those like `wait` that can stand for it.
    fn borrow(&self, kind: usize, wait: &Range<u64>, lenders: &mut Lenders) -> Option<usize> {
        let alike = lenders.get_mut(&(kind, length(wait).max(1).ilog2()))?;
        let time_of = |index: usize| self.waits[index].row.at.time;
        let next = alike.partition_point(|(index, _)| time_of(*index) < wait.start);
        let near = alike[next.saturating_sub(NEAREST_LENDERS)..].iter_mut().take(2 * NEAREST_LENDERS);
        let (index, left) = near
            .filter(|lender| lender.1 >= length(wait))
            .min_by_key(|lender| time_of(lender.0).abs_diff(wait.start))?;
        *left -= length(wait);
        Some(*index)
    }

    fn divide(
        &mut self,
        span: &Span,
        class: Class,
        is_single: bool,
        terms: &mut Terms,
        sum: &mut Sum,
        out: &mut impl Parts,
    ) {
        let (begin, whole) = (span.during.start, length(&span.during));
        (sum.picked_from, sum.covered) = (sum.picked_from + 1, sum.covered + whole);
        if fastrand::u64(..sum.picked_from) == 0 {
            sum.time = begin;
        }
        if is_single {
            out.spans(class, begin, whole, 1, true);
        } else {
            (sum.count, sum.length) = (sum.count + 1, sum.length + whole);
        }
        if span.is_goroutine && is_single {
            return out.part(class, begin, whole, Doing::Goroutine, false);
        } else if span.is_goroutine {
            return sum.goroutine += whole;
        }
        let known = overlap(&span.during, &(self.known_since.min(span.during.end)..u64::MAX));
        if known.start > begin {
            out.part(class, begin, known.start - begin, Doing::Forgotten, false);
        }

        let mut running = length(&known);
        let mut take = |part: &Range<u64>| {
            let taken = length(part).min(running);
            running -= taken;
            taken
        };
        let first = self.waits.partition_point(|wait| wait.during().end <= known.start);
        for wait in self.waits[first..].iter_mut().take_while(|wait| wait.row.at.time < known.end) {
            let inside = overlap(&wait.during(), &known);
            // A wait that only touches the span is one that a clock's error has moved there.
            if 2 * length(&inside) > wait.row.values[0].min(length(&known)) {
                wait.claim(class);
                out.part(class, inside.start, take(&inside), Doing::Seen(&wait.row), false);
            }
        }
        let first_off = self.offs.partition_point(|off| off.during.end <= known.start);
        for off in self.offs.range(first_off..).take_while(|off| off.during.start < known.end) {
            let (inside, middle) = (overlap(&off.during, &known), off.during.start.midpoint(off.during.end));
            let next = self.waits.partition_point(|wait| wait.during().end <= off.during.start);
            if self.waits.get(next).is_some_and(|wait| wait.row.at.time <= middle) {
                continue;
            }
            let like =
                if off.is_runnable { None } else { self.borrow(span.kind, &off.during, &mut terms.lenders) };
            let (doing, summed) = match like {
                Some(index) => (Doing::Like(&self.waits[index].row), sum.borrowed.entry(index).or_default()),
                None if off.is_runnable => (Doing::Runnable, &mut sum.runnable),
                None => (Doing::Blocked, &mut sum.blocked),
            };
            if is_single {
                out.part(class, inside.start, take(&inside), doing, false);
            } else {
                *summed += take(&inside);
            }
        }

        let place = |time| self.samples.partition_point(|sample| sample.row.at.time < time);
        let inside = place(known.start)..place(known.end);
        for sample in &mut self.samples[inside.clone()] {
            sample.claim(class);
        }
        if running < OWN_SAMPLES * terms.period {
            sum.running += running;
            return sum.samples.extend(inside);
        }
        // One stretch of running has as many samples as periods, to within one.
        let shares = self.shares(inside.clone(), running, 1.0);
        for (sample, share) in self.samples[inside].iter().zip(&shares) {
            out.part(class, sample.row.at.time, *share, Doing::Seen(&sample.row), false);
        }
        out.part(class, known.start, running - shares.iter().sum::<u64>(), Doing::Unsampled, false);
    }

    /// How much of `running` each sample stands for, if their number has this standard deviation.
    fn shares(&self, samples: impl Iterator<Item = usize>, running: u64, deviation: f64) -> Vec<u64> {
        let weights: Vec<u64> = samples.map(|index| self.samples[index].row.values[0]).collect();
        let seen: u64 = weights.iter().sum();
        let most = seen + (STRETCH * deviation * seen as f64 / weights.len().max(1) as f64) as u64;
        let (mut left, mut weight_left) = (if running <= most { running } else { seen }, seen);
        let share = |weight: u64| {
            let share = (u128::from(left) * u128::from(weight) / u128::from(weight_left.max(1))) as u64;
            (left, weight_left) = (left - share, weight_left - weight);
            share
        };
        weights.into_iter().map(share).collect()
    }

    /// Brief spans have a sample only now and then, so those within a factor of two in length share theirs.
    fn write_sums(&self, mut sums: Vec<(Class, Sum)>, out: &mut impl Parts) {
        let octave = |(class, _): &(Class, Sum)| (class.kind, class.length.max(1).ilog2());
        sums.sort_by_key(|sum| (octave(sum), sum.1.time));
        for alike in sums.chunk_by(|a, b| octave(a) == octave(b)) {
            let samples: Vec<usize> = alike.iter().flat_map(|(_, sum)| &sum.samples).copied().collect();
            let running: u64 = alike.iter().map(|(_, sum)| sum.running).sum();
            let shares = self.shares(samples.iter().copied(), running, (samples.len() as f64).sqrt());
            let (mut seen_left, mut running_left) = (shares.iter().sum::<u64>(), running);
            let mut shares: VecDeque<_> = samples.into_iter().zip(shares).collect();
            for (class, sum) in alike {
                let mut part = |nanoseconds, doing| out.part(*class, sum.time, nanoseconds, doing, true);
                let seen = (u128::from(seen_left) * u128::from(sum.running) / u128::from(running_left.max(1)))
                    as u64;
                (seen_left, running_left) = (seen_left - seen, running_left - sum.running);
                let mut wanted = seen;
                while let Some((sample, share)) = shares.front_mut().filter(|_| wanted > 0) {
                    let dealt = wanted.min(*share);
                    part(dealt, Doing::Seen(&self.samples[*sample].row));
                    (wanted, *share) = (wanted - dealt, *share - dealt);
                    if *share == 0 {
                        shares.pop_front();
                    }
                }
                part(sum.running - seen, Doing::Unsampled);
                for (wait, nanoseconds) in &sum.borrowed {
                    part(*nanoseconds, Doing::Like(&self.waits[*wait].row));
                }
                part(sum.blocked, Doing::Blocked);
                part(sum.runnable, Doing::Runnable);
                part(sum.goroutine, Doing::Goroutine);
                if sum.count > 0 {
                    out.spans(*class, sum.time, sum.length, sum.count, false);
                }
            }
        }
    }
}
