//! Percentiles of spans, and the causes of the slow ones.

use farprof_profile::{Key, Profile};
use farprof_testkit::{Recording, Taken};
use farprof_wire::latency::*;
use farprof_wire::{Metric, Series, Unit};
use proptest::prelude::*;

use crate::{assert_rows, open, query};

/// A stack, the kind of wait or else nothing, and nanoseconds.
type Part<'a> = (&'a str, Option<&'a str>, u64);

/// The spans come one after another, a second apart.
fn profile_of(spans: &[Vec<Part>]) -> Profile {
    let mut recording = Recording::on("h");
    let mut series = |name: &str, metrics| {
        recording.writer.add_series(Series { name: name.into(), metrics, spans: false })
    };
    let counts = series(SINGLE_SPANS, count_metrics());
    let times = series(SPAN_RUNNING, vec![Metric::new(SPAN_TIME, Unit::Nanoseconds)]);
    for (second, parts) in (0..).zip(spans) {
        let (mut time, length) = (second * 1_000_000_000, parts.iter().map(|part| part.2).sum());
        let class = length_class(length).to_string();
        let labels = [(SPAN, "function:handle"), (SPAN_LENGTH, &class)];
        recording.add_to(counts, &Taken { time, ..Taken::of("span") }, &labels, &[length, 1]);
        for &(stack, kind, nanoseconds) in parts {
            let labels: Vec<_> = labels.into_iter().chain(kind.map(|kind| ("wait-kind", kind))).collect();
            recording.add_to(times, &Taken { time, ..Taken::of(stack) }, &labels, &[nanoseconds]);
            time += nanoseconds;
        }
    }
    open(&mut recording)
}

#[test]
fn a_cause_is_what_the_slow_spans_have_beyond_the_usual_ones() {
    let parse = ("handle parse", None, 1_000_000);
    let leaves: Vec<String> = (0..20).map(|leaf| format!("handle sort step{leaf}")).collect();
    let mut spans = vec![vec![parse]; 198];
    spans.push(vec![parse, ("handle fetch libc.so.6!lock libc.so.6!futex", Some("lock"), 30_000_000)]);
    spans.push([parse].into_iter().chain(leaves.iter().map(|stack| (&**stack, None, 500_000))).collect());
    let profile = profile_of(&spans);

    let latencies = profile.latencies(&query("")).unwrap();
    let causes = profile.slow_causes(&query(""), &latencies).unwrap().concat();
    let found =
        causes.iter().map(|cause| (&*cause.state, &*cause.stack[cause.site].function, cause.extra_time));
    assert_eq!(Vec::from_iter(found), [("lock", "fetch", 30_000_000), ("running", "sort", 10_000_000)]);

    let (slowest, omitted) = profile.slowest_spans(&query("limit=1")).unwrap();
    let story = slowest[0].story.iter().map(|step| (step.offset, step.time, &*step.stack[0].function));
    assert_eq!(
        (Vec::from_iter(story), omitted),
        (vec![(0, 1_000_000, "parse"), (1_000_000, 30_000_000, "lock")], 1)
    );

    let by_slow = |options: &str| {
        profile.table_by(&query(&format!("metric=span-count {options}")), vec![Key::named(SLOW)])
    };
    assert_rows(&by_slow("").unwrap(), &[("true", 2, 2), ("false", 198, 198)]);
    assert_rows(
        &by_slow("slower-than=11.1ms filter=span=handle").unwrap(),
        &[("true", 1, 1), ("false", 199, 199)],
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn percentiles_are_within_a_hundredth(mut lengths in prop::collection::vec((1..9999_u64, 0..16_u32), 1..400)) {
        let length = |(digits, shift): (u64, u32)| digits << shift;
        let spans: Vec<_> = lengths.iter().map(|own| vec![("handle", None, length(*own))]).collect();
        let latency = profile_of(&spans).latencies(&query("")).unwrap().remove(0);
        lengths.sort_by_key(|own| length(*own));
        let at = |percent: usize| length(lengths[(lengths.len() * percent).div_ceil(100) - 1]);
        prop_assert_eq!((latency.count, latency.max), (lengths.len() as u64, Some(at(100))));
        for (found, percent) in [(latency.p50, 50), (latency.p90, 90), (latency.p99, 99)] {
            prop_assert!(found.unwrap().abs_diff(at(percent)) <= at(percent) / 100);
        }
    }
}
