//! What the loop asks of each source of data, and what a source can reach in return.
//!
//! No method may block: the loop does all the waiting. Times are those of [`Sink::now`], which
//! stays at zero until set-up is over.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use farprof_capture::perf::Record;
use farprof_wire::collector::{LoginUser, Plan, Subject, Usage};

use crate::perf::{EventId, Perf};
use crate::sink::Sink;

/// One way of getting data about the subject. An analysis is a list of them.
///
/// The loop calls the sources in the order of that list.
pub trait Source {
    /// Its part of the summary's line on the method. It may change during the run.
    fn method(&self) -> Option<MethodPart> {
        None
    }

    /// Variables that a launched program needs.
    fn environment(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// Starts on processes that already run, once their perf events are open. It is called once during
    /// set-up, with no pids for a launched program or the whole system, and then for each new member.
    fn attach(&mut self, _pids: &[u32], _cx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// The loop wakes when one of these is readable.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// The loop wakes at this time, at the latest.
    fn deadline(&self) -> u64 {
        u64::MAX
    }

    /// Takes a perf record of the subject. Every source gets every record, in time order, after
    /// the sink has applied it to its tasks and mappings.
    fn record(&mut self, _record: &Record, _event: Option<EventId>, _sink: &mut Sink) {}

    /// Does what is due. It is called each time that the loop wakes, after the new perf records.
    fn ready(&mut self, _is_readable: bool, _cx: &mut Context) {}

    /// Brings a thread's name and mappings up to date, for a source that stands in for the perf records
    /// of tasks. Returns whether the thread runs the subject's code.
    fn refresh_thread(&mut self, _tid: u32, _sink: &mut Sink) -> bool {
        true
    }

    /// Called just before the perf events stop or start. The end of the run counts as a pause.
    fn prepare_pause(&mut self, _paused: bool, _cx: &mut Context) {}

    /// Called once the perf events have stopped or started, and their records are in.
    fn set_paused(&mut self, _paused: bool, _cx: &mut Context) {}

    /// Writes what it has held back. It is called before each flush, about once a second.
    fn tick(&mut self, _cx: &mut Context) {}

    /// Whether the end of the run should wait a moment for it. The loop goes on calling [`Self::ready`].
    fn is_busy(&self) -> bool {
        false
    }

    /// Writes all that is left. The perf events have stopped, and their records are in.
    fn finish(&mut self, _end: End, _cx: &mut Context) {}
}

/// How the run ended.
#[derive(Debug, Clone, Copy)]
pub struct End {
    pub time: u64,
    /// The kernel's account of a launched program that has ended.
    pub usage: Option<Usage>,
}

impl End {
    pub fn cpu_ns(self) -> Option<u64> {
        self.usage.map(|usage| usage.cpu_ns())
    }
}

/// The first part names the whole method, and the descriptions are joined.
pub struct MethodPart {
    pub name: &'static str,
    pub description: String,
    /// The metric that it offers as the result's default.
    pub metric: Option<(Rank, String)>,
}

/// How good a default a metric is. The result gets the best on offer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// It has no stacks.
    Totals,
    /// It covers only windows of the run.
    Windows,
    /// It is known to miss most of what it should measure.
    Partial,
    /// It is whole, but another source may have the one that the analysis is about.
    Whole,
    /// It is what `threading` is about, but not the analyses that add to that.
    Waits,
    /// It is what the analysis is about.
    Main,
}

/// What sources are made from. They add their perf events to `perf`, which the loop then opens.
pub struct Setup<'a> {
    pub plan: &'a Plan,
    /// Whether to start paused. Set-up is no part of the run, so only a launched program, which
    /// waits for it, can start otherwise.
    pub paused: bool,
    pub subject: &'a Subject,
    pub user: LoginUser,
    pub sink: &'a mut Sink,
    pub perf: &'a mut Perf,
}

/// What a source can reach while the loop calls it.
pub struct Context<'a> {
    pub sink: &'a mut Sink,
    pub perf: &'a mut Perf,
    /// The sources before and after it in the list.
    others: [&'a mut [Box<dyn Source>]; 2],
    pause_requests: &'a mut Vec<bool>,
}

impl Context<'_> {
    /// Hands the perf records that are waiting to every source, `caller` included. Use it to hold
    /// a reading against the records up to that reading. Returns a time up to which all are in.
    pub fn drain(&mut self, caller: &mut dyn Source) -> u64 {
        let [earlier, later] = &mut self.others;
        self.perf.drain(self.sink, &mut |record, event, sink| {
            hand_out(earlier, record, event, sink);
            caller.record(record, event, sink);
            hand_out(later, record, event, sink);
        })
    }

    /// Calls [`Source::refresh_thread`] of the other sources.
    pub fn refresh_thread(&mut self, tid: u32) -> bool {
        let mut others = self.others.iter_mut().flat_map(|sources| sources.iter_mut());
        others.all(|source| source.refresh_thread(tid, self.sink))
    }

    /// Pauses or resumes the whole recording on the program's behalf, once this turn is over.
    pub fn request_pause(&mut self, paused: bool) {
        self.pause_requests.push(paused);
    }
}

#[inline]
fn hand_out(sources: &mut [Box<dyn Source>], record: &Record, event: Option<EventId>, sink: &mut Sink) {
    for source in sources {
        source.record(record, event, sink);
    }
}

/// The sources of one run, with what they share.
pub struct Sources {
    pub list: Vec<Box<dyn Source>>,
    pub sink: Sink,
    pub perf: Perf,
    pub pause_requests: Vec<bool>,
}

impl Sources {
    /// Calls `visit` with each source's place in the list, the source and its context.
    pub fn each(&mut self, mut visit: impl FnMut(usize, &mut dyn Source, &mut Context)) {
        let Self { list, sink, perf, pause_requests } = self;
        for place in 0..list.len() {
            let (earlier, rest) = list.split_at_mut(place);
            let (source, later) = rest.split_at_mut(1);
            visit(
                place,
                &mut *source[0],
                &mut Context { sink, perf, others: [earlier, later], pause_requests },
            );
        }
    }

    /// Hands the perf records that are waiting to every source.
    pub fn drain(&mut self) {
        let Self { list, sink, perf, .. } = self;
        perf.drain(sink, &mut |record, event, sink| hand_out(list, record, event, sink));
    }
}
