//! Who held up the waits in a span's story.
//!
//! `blocking-time` is stored by what was waited for and by slot of time, and not by waiter. So a holder is
//! named only if it has most of that object's `blocking-time` around the wait.

use std::ops::Range;

use farprof_wire::ThreadId;
use farprof_wire::threading::{BLOCKING_SLOT, BLOCKING_TIME, LOCK_IN_PASSING, UNKNOWN_HOLDER, WAIT_OBJECT};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::stories::{FRAME_KEYS, SlowSpan, trimmed};
use crate::label;
use crate::waits::site_of;
use crate::weights::add;
use crate::{Error, Profile, Query, Result, ThreadInfo, WaitFrame};

/// Of the `blocking-time` around a wait: what one thread must have to be called its holder.
const LEAST_SHARE: f64 = 0.6;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct HeldUpBy<'a> {
    #[serde(flatten)]
    pub thread: ThreadInfo<'a>,
    /// Where it spent the most of that time. As in [`super::SlowCause`].
    pub stack: Vec<WaitFrame>,
    pub site: usize,
}

/// A step of a story, and the `blocking-time` around it by holder and by the id of the holder's site.
struct Wait {
    span: usize,
    step: usize,
    during: Range<u64>,
    times: FxHashMap<(ThreadId, usize), u64>,
    whole: u64,
}

impl Profile {
    pub(super) fn name_holders<'a>(&'a self, spans: &mut [SlowSpan<'a>], query: &Query) -> Result<()> {
        let mut waits = FxHashMap::<(usize, String), Vec<Wait>>::default();
        for (place, span) in spans.iter().enumerate() {
            for (step, own) in span.story.iter().enumerate() {
                let (Some(object), (begin, length)) = (&own.wait_object, own.longest) else { continue };
                let during = begin.saturating_sub(BLOCKING_SLOT.min(length))..begin.saturating_add(length);
                let wait = Wait { span: place, step, during, times: FxHashMap::default(), whole: 0 };
                waits.entry((span.owner.0, object.clone())).or_default().push(wait);
            }
        }
        if waits.is_empty() || self.metric(BLOCKING_TIME).is_none() {
            return Ok(());
        }
        let mut longest = 0;
        for alike in waits.values_mut() {
            alike.sort_by_key(|wait| wait.during.start);
            longest = alike.iter().map(|wait| wait.during.end - wait.during.start).fold(longest, u64::max);
        }
        let mut stacks = FxHashMap::default();
        let charges =
            Query { metrics: vec![BLOCKING_TIME.to_owned()], no_inline: query.no_inline, ..Query::default() };
        self.walk_samples(&charges, &FRAME_KEYS, |charge| {
            let alike = label(charge.labels, WAIT_OBJECT)
                .and_then(|object| waits.get_mut(&(charge.source, object.to_owned())));
            let function = charge.stack.place().function;
            let Some(alike) = alike.filter(|_| function != LOCK_IN_PASSING) else { return Ok(()) };
            let (begun, site) = (
                alike.partition_point(|wait| wait.during.start <= charge.time),
                site_of(charge.stack).1.id(),
            );
            let recent =
                alike[..begun].iter_mut().rev().take_while(|wait| charge.time - wait.during.start < longest);
            for wait in recent
                .filter(|wait| charge.time < wait.during.end && spans[wait.span].owner.1 != charge.thread_id)
            {
                add(&mut wait.whole, charge.values[0]);
                if function != UNKNOWN_HOLDER {
                    add(wait.times.entry((charge.thread_id, site)).or_default(), charge.values[0]);
                    stacks.entry(site).or_insert_with(|| trimmed(charge.stack));
                }
            }
            Ok::<_, Error>(())
        })?;

        for wait in waits.into_values().flatten() {
            let Some((&(thread, site), _)) = wait.times.iter().max_by_key(|(key, time)| (**time, **key))
            else {
                continue;
            };
            let own: f64 =
                wait.times.iter().filter(|(key, _)| key.0 == thread).map(|(_, time)| *time as f64).sum();
            if own >= LEAST_SHARE * wait.whole as f64 {
                let (span, (stack, site)) = (&mut spans[wait.span], stacks[&site].clone());
                span.story[wait.step].held_up_by =
                    Some(HeldUpBy { thread: self.sources[span.owner.0].thread(thread), stack, site });
            }
        }
        Ok(())
    }
}
