use farprof_capture::{Moment, Unwound};
use farprof_wire::SeriesId;
use proptest::prelude::*;

use super::*;

const PERIOD: u64 = 1000;

/// The count and length of each class, the time of each kind of part, and the released rows.
#[derive(Default)]
struct Totals {
    spans: BTreeMap<Class, (u64, u64)>,
    parts: BTreeMap<(Class, &'static str), u64>,
    released: Vec<Option<Class>>,
    /// The time and the length of each part.
    placed: Vec<(u64, u64)>,
}

impl Parts for Totals {
    fn spans(&mut self, class: Class, _: u64, nanoseconds: u64, count: u64, _: bool) {
        let sum = self.spans.entry(class).or_default();
        *sum = (sum.0 + count, sum.1 + nanoseconds);
    }

    fn part(&mut self, class: Class, time: u64, nanoseconds: u64, doing: Doing, _: bool) {
        self.placed.push((time, nanoseconds));
        let name = match doing {
            Doing::Seen(row) if row.is_wait => "wait",
            Doing::Seen(_) => "sampled",
            Doing::Like(_) => "like",
            Doing::Unsampled => "unsampled",
            _ => "bare",
        };
        *self.parts.entry((class, name)).or_default() += nanoseconds;
    }

    fn release(&mut self, _: HeldRow, class: Option<Class>) {
        self.released.push(class);
    }
}

impl Totals {
    fn of(&self, name: &str) -> u64 {
        self.parts.iter().filter(|(key, _)| key.1 == name).map(|(_, time)| time).sum()
    }
}

fn row(time: u64, nanoseconds: u64, is_wait: bool) -> HeldRow {
    HeldRow {
        series: SeriesId(0),
        at: Moment { time, ..Moment::default() },
        thread: ThreadId(0),
        labels: Default::default(),
        values: [nanoseconds, 1],
        stack: Unwound { frames: Vec::new(), end: StackEnd::Complete },
        is_wait,
    }
}

fn span(during: Range<u64>) -> Span {
    Span { kind: 0, during, is_goroutine: false }
}

#[test]
fn samples_do_not_stand_for_time_that_they_cannot_see() {
    let (mut timeline, mut totals) = (Timeline::default(), Totals::default());
    timeline.spans.push(span(0..30 * PERIOD));
    for time in [PERIOD, 2 * PERIOD, 40 * PERIOD] {
        timeline.hold(row(time, PERIOD, false));
    }
    timeline.settle(u64::MAX, u64::MAX, &[0], PERIOD, &mut totals);
    assert_eq!([totals.of("sampled"), totals.of("unsampled")], [2 * PERIOD, 28 * PERIOD]);
    assert_eq!(totals.released.iter().map(Option::is_some).collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn brief_spans_share_their_samples() {
    let (mut timeline, mut totals) = (Timeline::default(), Totals::default());
    timeline.spans.extend((0..1000).map(|index| span(index * 100..index * 100 + 40 + index % 20)));
    for index in 0..48 {
        timeline.hold(row(index * 2000 + 5, PERIOD, false));
    }
    timeline.settle(u64::MAX, u64::MAX, &[u64::MAX], PERIOD, &mut totals);
    assert_eq!([totals.of("sampled"), totals.of("unsampled")], [49_500, 0]);
}

#[test]
fn steady_spans_stay_where_they_were_in_time() {
    let (mut timeline, mut totals) = (Timeline::default(), Totals::default());
    let (step, tenth) = (400_000, 100_000_000);
    timeline.spans.extend((0..2500).map(|index| span(index * step..index * step + step / 2)));
    timeline.settle(u64::MAX, u64::MAX, &[u64::MAX], step, &mut totals);
    for index in 0..10 {
        let inside = totals.placed.iter().filter(|part| part.0 / tenth == index).map(|part| part.1);
        assert!(inside.sum::<u64>().abs_diff(tenth / 2) <= FULL_SUM, "{index}");
    }
}

#[test]
fn a_brief_wait_borrows_only_from_a_like_one_inside_a_span() {
    let (mut timeline, mut totals) = (Timeline::default(), Totals::default());
    timeline.spans.extend([span(1000..2000), span(3000..4000)]);
    // The first is an idle wait, and the second has a stack.
    for (time, nanoseconds, is_seen) in
        [(100, 300, true), (1100, 70, true), (3100, 80, false), (3300, 300, false)]
    {
        timeline.switch_out(time, false);
        timeline.switch_in(time + nanoseconds);
        if is_seen {
            timeline.hold(row(time, nanoseconds, true));
        }
    }
    timeline.settle(u64::MAX, u64::MAX, &[0], PERIOD, &mut totals);
    assert_eq!(["wait", "like", "bare"].map(|name| totals.of(name)), [70, 80, 300]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn the_parts_of_each_class_add_up_to_its_spans(
        steps in prop::collection::vec((0..7_u8, 2..4 * PERIOD), 0..200),
        single_from in 0..9 * PERIOD,
    ) {
        let (mut timeline, mut totals) = (Timeline::default(), Totals::default());
        let (mut time, mut open, mut rows, mut spans) = (0, None, 0, 0);
        let (mut waited, mut in_spans) = ([0; 2], [0; 2]);
        for (step, nanoseconds) in steps {
            match step {
                0 | 1 => match open.take() {
                    Some(begin) => {
                        timeline.spans.push(span(begin..time));
                        (spans, in_spans) = (spans + 1, [0, 1].map(|kind| in_spans[kind] + waited[kind]));
                    }
                    None => (open, waited) = (Some(time), [0; 2]),
                },
                2 | 3 => {
                    timeline.switch_out(time, false);
                    timeline.switch_in(time + nanoseconds);
                    waited[usize::from(step - 2)] += nanoseconds;
                    if step == 2 {
                        timeline.hold(row(time, nanoseconds, true));
                        rows += 1;
                    }
                }
                4 | 5 => {
                    timeline.hold(row(time, PERIOD, false));
                    rows += 1;
                }
                _ => timeline.settle(time, open.unwrap_or(time), &[single_from], PERIOD, &mut totals),
            }
            time += nanoseconds;
        }
        timeline.settle(u64::MAX, u64::MAX, &[single_from], PERIOD, &mut totals);
        for (class, (_, length)) in &totals.spans {
            let parts = totals.parts.iter().filter(|(key, _)| key.0 == *class);
            prop_assert_eq!(parts.map(|(_, time)| time).sum::<u64>(), *length);
        }
        prop_assert_eq!(totals.spans.values().map(|sum| sum.0).sum::<u64>(), spans);
        prop_assert_eq!([totals.of("wait"), totals.of("bare") + totals.of("like")], in_spans);
        prop_assert_eq!(totals.released.len(), rows);
    }
}
