//! The slowest spans, each with what its thread did meanwhile.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use farprof_wire::latency::*;
use farprof_wire::threading::{WAIT_KIND, WAIT_OBJECT, WAKER};
use farprof_wire::{Field, TIME_STEP_NS, ThreadId};
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use super::RUNNING;
use super::slow::length_of;
use crate::label;
use crate::waits::site_of;
use crate::weights::add;
use crate::{Error, Key, Profile, Query, Result, SampleView, Stack, ThreadInfo, WaitFrame};

pub(super) const FRAME_KEYS: [Key; 4] = [Key::Function, Key::Module, Key::SourceFile, Key::SourceLine];

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct SlowSpan<'a> {
    pub span: String,
    /// In the profile's time.
    pub begin: u64,
    pub duration: u64,
    pub host: &'a str,
    #[serde(flatten)]
    pub thread: ThreadInfo<'a>,
    /// In the order in which they first came. Their times add up to the duration.
    pub story: Vec<StoryStep<'a>>,
    #[serde(skip)]
    pub(super) owner: (usize, ThreadId),
}

/// All of a span's time in one state and one stack of the program's own functions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct StoryStep<'a> {
    /// From the span's start to the first of it.
    pub offset: u64,
    pub time: u64,
    /// `running`, or a `wait-kind`.
    pub state: String,
    pub wait_object: Option<String>,
    pub waker: Option<String>,
    pub held_up_by: Option<super::HeldUpBy<'a>>,
    /// As in [`super::SlowCause`], of its longest part. Empty for running time that was too brief to sample.
    pub stack: Vec<WaitFrame>,
    pub site: usize,
    /// When its longest part began, and its length.
    #[serde(skip)]
    pub(super) longest: (u64, u64),
}

/// A stack from its outermost function of the system's or the language's, and the place of the next.
pub(super) fn trimmed(stack: Stack) -> (Vec<WaitFrame>, usize) {
    let site = site_of(stack).0;
    (stack.outwards().skip(site.saturating_sub(1)).map(|frame| frame.place().into()).collect(), site.min(1))
}

/// The place of each step of a story, by its state, its object and the functions from its site outwards.
type Steps = FxHashMap<u64, usize>;

impl SlowSpan<'_> {
    fn add(&mut self, part: &SampleView, steps: &mut Steps) {
        let [kind, object, waker] = [WAIT_KIND, WAIT_OBJECT, WAKER].map(|key| label(part.labels, key));
        let (state, offset, time) =
            (kind.unwrap_or(RUNNING), part.time.saturating_sub(self.begin), part.values[0]);
        let functions: Vec<_> =
            site_of(part.stack).1.outwards().map(|frame| frame.place().function).collect();
        let place = *steps.entry(FxBuildHasher.hash_one((state, object, functions))).or_insert_with(|| {
            let (state, wait_object) = (state.to_owned(), object.map(str::to_owned));
            self.story.push(StoryStep { offset, state, wait_object, ..StoryStep::default() });
            self.story.len() - 1
        });
        let step = &mut self.story[place];
        step.offset = step.offset.min(offset);
        add(&mut step.time, time);
        // Of a wait that was written in parts, only the last has the waker.
        if time > step.longest.1 || step.waker.is_none() {
            step.waker = waker.map(str::to_owned).or(step.waker.take());
        }
        if time > step.longest.1 {
            ((step.stack, step.site), step.longest) = (trimmed(part.stack), (part.time, time));
        }
    }

    fn finish(&mut self) {
        self.story.sort_by_key(|step| step.offset);
        let told = self.story.iter().fold(0_u64, |sum, step| sum.saturating_add(step.time));
        if let time @ 1.. = self.duration.saturating_sub(told) {
            self.story.push(StoryStep { time, state: RUNNING.to_owned(), ..StoryStep::default() });
        }
    }
}

impl Profile {
    /// The slow spans up to the query's limit, the longest first, and how many more have stories.
    pub fn slowest_spans(&self, query: &Query) -> Result<(Vec<SlowSpan<'_>>, usize)> {
        let counts = self.spans_query(query, SPAN_COUNT)?;
        let (selection, limit) = (self.select(&counts)?, query.row_limit());
        let keep_longest = |spans: &mut Vec<SlowSpan>| {
            spans.sort_by_key(|span| (Reverse(span.duration), span.begin, span.owner));
            spans.truncate(limit);
        };
        let (mut spans, mut all) = (Vec::new(), 0);
        for segment in &self.segments {
            let source = &self.sources[segment.source];
            selection.scan(segment, &segment.blocks, |batch| {
                if batch.series().name != SINGLE_SPANS {
                    return Ok(());
                }
                let fields = [Field::Labels, Field::Time, Field::Thread, Field::Value(0)];
                let columns =
                    fields.into_iter().map(|field| batch.column(field)).collect::<Result<Vec<_>>>()?;
                for row in 0..batch.len() {
                    let [labels, begin, thread, duration] =
                        std::array::from_fn(|field| columns[field].get(row));
                    let (labels, id) = (batch.labels(labels), ThreadId(thread as u32));
                    if let (Some(span), Some("true")) = (label(labels, SPAN), label(labels, SLOW)) {
                        let (host, thread, owner) =
                            (&*source.run.host, source.thread(id), (segment.source, id));
                        spans.push(SlowSpan {
                            span: span.to_owned(),
                            begin,
                            duration,
                            host,
                            thread,
                            story: Vec::new(),
                            owner,
                        });
                        all += 1;
                    }
                }
                if spans.len() > limit.saturating_mul(2) {
                    keep_longest(&mut spans);
                }
                Ok::<_, Error>(())
            })?;
        }
        keep_longest(&mut spans);
        if self.metric(SPAN_TIME).is_some() && !spans.is_empty() {
            self.tell_stories(&mut spans, query)?;
            self.name_holders(&mut spans, query)?;
        }
        spans.iter_mut().for_each(SlowSpan::finish);
        let omitted = all - spans.len();
        Ok((spans, omitted))
    }

    fn tell_stories(&self, spans: &mut [SlowSpan], query: &Query) -> Result<()> {
        let mut places = FxHashMap::<_, Vec<usize>>::default();
        for (place, span) in spans.iter().enumerate() {
            places.entry((span.owner, length_class(span.duration))).or_default().push(place);
        }
        for alike in places.values_mut() {
            alike.sort_by_key(|place| spans[*place].begin);
        }
        let mut steps = vec![Steps::default(); spans.len()];
        // A story is told whole, whatever picked its span.
        let (no_inline, slower_than) = (query.no_inline, query.slower_than);
        let mut parts =
            Query { metrics: vec![SPAN_TIME.to_owned()], no_inline, slower_than, ..Query::default() };
        parts.set("filter", "slow=true")?;
        self.walk_samples(&parts, &FRAME_KEYS, |part| {
            let key = length_of(part.labels).map(|length| ((part.source, part.thread_id), length));
            if let Some(alike) =
                key.and_then(|key| places.get(&key)).filter(|_| part.series.name != SPAN_SUMS)
            {
                let earlier =
                    alike[..alike.partition_point(|place| spans[*place].begin <= part.time)].iter().rev();
                let mut around = earlier.take_while(|place| {
                    part.time - spans[**place].begin <= spans[**place].duration.saturating_add(TIME_STEP_NS)
                });
                if let Some(&place) =
                    around.find(|place| Some(&*spans[**place].span) == label(part.labels, SPAN))
                {
                    spans[place].add(part, &mut steps[place]);
                }
            }
            Ok::<_, Error>(())
        })
    }
}
