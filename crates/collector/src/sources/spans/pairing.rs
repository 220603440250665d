//! Pairs one thread's hits of one span's probes. It reads no file and no clock.
//!
//! Invariant: a span is a begin and the end of that very call. They pair by the stack pointer, so a
//! call that an exception or `longjmp` has left gives no span. Of nested calls only the outermost counts.

use std::ops::Range;

use farprof_unwind::Arch;

use super::sites::Role;

const PUSHED_BY_CALL: u64 = Arch::NATIVE.return_address_bytes() as u64;
/// Deeper calls are ignored, which changes no span.
const MAX_DEPTH: usize = 1024;
/// An open call with this many whole calls directly inside it is taken to have been left long ago.
const MAX_INNER: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub struct Hit {
    pub role: Role,
    pub time: u64,
    pub sp: u64,
}

struct Open {
    sp: u64,
    begin: u64,
    /// Calls that have ended inside it. They are the outermost if it turns out to have been left.
    inner: Vec<Range<u64>>,
}

#[derive(Default)]
pub struct Pairing {
    /// Outermost first.
    open: Vec<Open>,
    /// The spans that have ended, for the caller to take.
    pub ended: Vec<Range<u64>>,
    /// The starts of outermost calls that were left without an end, for the caller to take.
    pub abandoned: Vec<u64>,
    /// The stack pointer of the last span.
    last_sp: Option<u64>,
    is_in_use: bool,
}

impl Pairing {
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// When its outermost open call began.
    pub fn open_since(&self) -> Option<u64> {
        self.open.first().map(|open| open.begin)
    }

    /// Returns whether the hit ends a call whose begin was not seen, and which enclosed the spans so far.
    pub fn take(&mut self, Hit { role, time, sp }: Hit) -> bool {
        self.is_in_use = true;
        match role {
            Role::Entry { is_loop: true } if self.open.last().is_some_and(|open| open.sp == sp) => {}
            Role::Entry { .. } | Role::Call | Role::ProbeBegin => {
                let sp = if role == Role::Call { sp.wrapping_sub(PUSHED_BY_CALL) } else { sp };
                self.abandon_while(|open| open.sp <= sp);
                if self.open.len() < MAX_DEPTH {
                    self.open.push(Open { sp, begin: time, inner: Vec::new() });
                }
            }
            Role::Return { is_own } => {
                return !self.end_at(sp, time)
                    && is_own
                    && self.open.is_empty()
                    && self.last_sp.is_some_and(|last| last < sp);
            }
            Role::AfterCall => _ = self.end_at(sp.wrapping_sub(PUSHED_BY_CALL), time),
            // Probes in different functions have different stack pointers.
            Role::ProbeEnd if self.open.iter().any(|open| open.sp == sp) => _ = self.end_at(sp, time),
            Role::ProbeEnd => self.end_innermost(time),
        }
        false
    }

    fn end_at(&mut self, sp: u64, time: u64) -> bool {
        self.abandon_while(|open| open.sp < sp);
        let is_open = self.open.last().is_some_and(|open| open.sp == sp);
        if is_open {
            self.end_innermost(time);
        }
        is_open
    }

    fn end_innermost(&mut self, time: u64) {
        let Some(open) = self.open.pop() else { return };
        self.hand_out(std::iter::once(open.begin..time.max(open.begin)));
        if self.open.is_empty() {
            self.last_sp = Some(open.sp);
        }
        self.abandon_while(|open| open.inner.len() >= MAX_INNER);
    }

    fn hand_out(&mut self, calls: impl IntoIterator<Item = Range<u64>>) {
        self.open.last_mut().map_or(&mut self.ended, |outer| &mut outer.inner).extend(calls);
    }

    fn abandon_while(&mut self, is_left: impl Fn(&Open) -> bool) {
        while let Some(open) = self.open.pop_if(|open| is_left(open)) {
            self.abandoned.extend(self.open.is_empty().then_some(open.begin));
            self.hand_out(open.inner);
        }
    }

    /// The thread has ended, or runs another program.
    pub fn close(&mut self) {
        self.abandon_while(|_| true);
    }

    /// Hits are missing from here on, so nothing that is open can be trusted.
    pub fn forget(&mut self) {
        self.open.clear();
        self.last_sp = None;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ENTRY: Role = Role::Entry { is_loop: false };
    const RETURN: Role = Role::Return { is_own: true };

    /// A hit's time is its place in the list.
    fn spans(hits: &[(Role, u64)]) -> Vec<(u64, u64)> {
        let mut pairing = Pairing::default();
        for (time, &(role, sp)) in (0..).zip(hits) {
            pairing.take(Hit { role, time, sp });
        }
        pairing.close();
        pairing.ended.iter().map(|span| (span.start, span.end)).collect()
    }

    #[test]
    fn only_the_outermost_of_nested_calls_is_a_span() {
        assert_eq!(spans(&[(ENTRY, 900), (ENTRY, 800), (RETURN, 800), (RETURN, 900)]), [(0, 3)]);
    }

    #[test]
    fn a_call_that_was_left_hides_no_later_one() {
        assert_eq!(spans(&[(ENTRY, 900), (ENTRY, 900), (RETURN, 900)]), [(1, 2)]);
        assert_eq!(
            spans(&[(ENTRY, 900), (ENTRY, 700), (RETURN, 700), (ENTRY, 900), (RETURN, 900)]),
            [(1, 2), (3, 4)]
        );
        let probes = [(Role::ProbeBegin, 900), (Role::ProbeBegin, 900), (Role::ProbeEnd, 500)];
        assert_eq!(spans(&probes), [(1, 2)]);
    }

    #[test]
    fn a_loop_at_the_entry_is_one_call() {
        let entry = Role::Entry { is_loop: true };
        assert_eq!(spans(&[(entry, 900), (entry, 900), (RETURN, 900)]), [(0, 2)]);
    }

    #[test]
    fn an_end_without_a_begin_shows_that_earlier_spans_were_nested() {
        let mut pairing = Pairing::default();
        let hits = [(RETURN, 600), (ENTRY, 800), (RETURN, 800), (RETURN, 900)];
        assert_eq!(
            hits.map(|(role, sp)| pairing.take(Hit { role, time: 0, sp })),
            [false, false, false, true]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        /// A step calls with some frame size, returns, or unwinds some calls.
        #[test]
        fn every_span_is_a_whole_call_inside_no_other(steps in prop::collection::vec((0..5_u8, 1..4_usize), 0..200)) {
            let (mut stack, mut hits, mut calls) = (Vec::<(u64, u64)>::new(), Vec::new(), Vec::new());
            for (step, size) in steps {
                let time = hits.len() as u64;
                match (step, stack.last().copied()) {
                    (0 | 1, top) => {
                        let sp = top.map_or(1 << 20, |top| top.0) - 64 * size as u64;
                        stack.push((sp, time));
                        hits.push((ENTRY, sp));
                    }
                    (2 | 3, Some((sp, begin))) => {
                        stack.pop();
                        calls.push((begin, time));
                        hits.push((RETURN, sp));
                    }
                    _ => stack.truncate(stack.len().saturating_sub(size)),
                }
            }
            let is_nested = |call: &(u64, u64)| calls.iter().any(|outer| outer.0 < call.0 && call.1 < outer.1);
            let outermost: Vec<_> = calls.iter().copied().filter(|call| !is_nested(call)).collect();
            prop_assert_eq!(spans(&hits), outermost);
        }
    }
}
