//! Tests of the sink, and the fake clock and link that the loop's tests use too.

use std::cell::Cell;
use std::io::PipeReader;

use farprof_capture::{Moment, Unwound};
use farprof_sys::clock::{MILLISECOND, Monotonic};
use farprof_wire::{Decoded, Field, LabelsId, Metric, SealedChunk, SegmentDecoder, StackEnd, Unit, link};
use proptest::prelude::*;

use super::*;

thread_local!(pub static NOW: Cell<u64> = const { Cell::new(0) });

/// The supervisor's end of a sink's output.
pub struct FakeLink {
    output: Output,
    pipe: PipeReader,
    seen: Received,
    decoders: BTreeMap<u32, SegmentDecoder>,
}

#[derive(Default)]
pub struct Received {
    pub records: Vec<Record>,
    pub messages: Vec<FromCollector>,
    /// The sum of each row's first value.
    pub weight: u64,
}

pub fn fake_sink(plan: &Plan) -> (Sink, FakeLink) {
    let (pipe, writer) = std::io::pipe().unwrap();
    let (output, _) = Output::start(writer).unwrap();
    let sink = Sink::new(
        plan,
        RunClock::driven_by(|| Monotonic(NOW.get())),
        SymbolizerHandle::idle(),
        output.clone(),
    );
    (sink, FakeLink { output, pipe, seen: Received::default(), decoders: BTreeMap::new() })
}

impl FakeLink {
    /// Queues more than the pipe holds, which stays there until [`Self::catch_up`].
    fn stall(&self) {
        self.output.send(FromCollector::Chunk(SealedChunk(vec![0; 3 << 20])));
    }

    /// Reads all that has been sent.
    pub fn catch_up(&mut self) -> &Received {
        self.output.send(FromCollector::Notice("caught up".into()));
        loop {
            match link::receive(&self.pipe).unwrap() {
                FromCollector::Notice(_) => return &self.seen,
                FromCollector::Chunk(chunk) if chunk.0.len() == 3 << 20 => {}
                FromCollector::Chunk(chunk) => self.decode(&chunk),
                message => self.seen.messages.push(message),
            }
        }
    }

    fn decode(&mut self, chunk: &SealedChunk) {
        let chunk = chunk.parse().unwrap();
        match self.decoders.entry(chunk.segment).or_default().decode(&chunk).unwrap() {
            Decoded::Records(records) => self.seen.records.extend(records),
            Decoded::Samples(block) => {
                let values = block.column(Field::Value(0)).unwrap();
                self.seen.weight += (0..block.samples).map(|row| values.get(row)).sum::<u64>();
            }
            _ => {}
        }
    }
}

impl Received {
    fn shed(&self) -> u64 {
        let count = |record: &Record| {
            if let Record::Loss { kind: LossKind::Shed, count, .. } = *record { count } else { 0 }
        };
        self.records.iter().map(count).sum()
    }
}

fn started(plan: &Plan) -> (Sink, FakeLink, SeriesId, Unwound) {
    let (mut sink, link) = fake_sink(plan);
    let metrics = vec![Metric::new("weight", Unit::Count)];
    let series = sink.add_series(Series { name: "rows".into(), metrics, spans: false });
    let stack = Unwound { frames: vec![sink.marker("[work]")], end: StackEnd::Unstated };
    sink.begin();
    (sink, link, series, stack)
}

fn at(sink: &Sink, tid: u32) -> Moment {
    Moment { time: sink.now(), pid: 1, tid, cpu: 0 }
}

#[test]
fn rows_are_shed_and_counted_only_while_the_link_is_stalled() {
    let (mut sink, mut link, series, stack) = started(&Plan::default());
    let write = |sink: &mut Sink| sink.write(Row::new(series, at(sink, 1), LabelsId(0), &[7]), &stack);
    write(&mut sink);
    link.stall();
    write(&mut sink);
    write(&mut sink);
    link.catch_up();
    write(&mut sink);
    sink.finish(0);
    let seen = link.catch_up();
    assert_eq!((seen.weight, seen.shed()), (28, 2));
    assert!(matches!(seen.records[..], [Record::Started { .. }, .., Record::End { .. }]));
}

#[test]
fn segments_end_on_their_schedule_however_late_a_flush_is() {
    let (mut sink, ..) = started(&Plan { segment_seconds: Some(2.5), ..Plan::default() });
    let mut flushes = Vec::new();
    while sink.segment() < 3 {
        NOW.set(sink.next_flush() + 10 * MILLISECOND);
        flushes.push(sink.now() / MILLISECOND);
        sink.flush();
    }
    assert_eq!(flushes, [10, 1020, 2030, 2510, 3520, 4530, 5010]);
}

#[test]
fn sources_that_ask_for_the_same_series_share_it() {
    let (mut sink, _, series, _) = started(&Plan::default());
    let named = |name: &str| Series {
        name: name.into(),
        metrics: vec![Metric::new("weight", Unit::Count)],
        spans: false,
    };
    assert_eq!(sink.add_series(named("rows")), series);
    assert_ne!(sink.add_series(named("others")), series);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn weight_is_conserved_through_stalls_thinning_and_segments(
        steps in prop::collection::vec((0..60u8, 1..5000u32, 1..1u64 << 32), 0..600),
    ) {
        let (mut sink, mut link, series, stack) = started(&Plan { segment_seconds: Some(3.0), ..Plan::default() });
        let mut given = 0;
        for (step, tid, weight) in steps {
            let began = sink.now();
            NOW.set(NOW.get() + 30 * MILLISECOND);
            let values = [weight];
            let row = Row::new(series, at(&sink, tid % 7 + 1), LabelsId(0), &values);
            match step {
                0 if !sink.is_congested() => link.stall(),
                0..3 => _ = link.catch_up(),
                3..6 => sink.flush(),
                6..20 => {
                    sink.write(Row { length: weight, ..row }, &stack);
                    given += weight;
                }
                _ => {
                    // The collector is busy all this time, so it thins.
                    sink.worked_since(began);
                    if let Some(kept) = sink.weigh(row) {
                        sink.write(Row { values: &[kept], ..row }, &stack);
                    }
                    given += weight;
                }
            }
        }
        sink.finish(0);
        prop_assert_eq!(link.catch_up().weight, given);
    }
}
