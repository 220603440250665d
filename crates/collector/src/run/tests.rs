//! The loop with fake sources, on a clock that moves only while the loop waits.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use farprof_sys::clock::MILLISECOND;
use farprof_wire::doctor::{Cause, Obstacle};
use rustix::event::Timespec;

use super::*;
use crate::output::Output;
use crate::perf::{Perf, PerfRefused};
use crate::preloaded::Waker;
use crate::sink::tests::{FakeLink, NOW, fake_sink};
use crate::source::{Context, MethodPart, Rank, Source};

/// What a source was called for, with the time in milliseconds.
type Log = Rc<RefCell<Vec<String>>>;

enum Act {
    Send(ToCollector),
    RequestPause(bool),
    Wake(Waker),
    CloseControl,
}

/// Does each act at its time, in milliseconds, and logs the loop's calls if it has a name.
#[derive(Default)]
struct Fake {
    name: &'static str,
    log: Log,
    acts: Vec<(u64, Act)>,
    control: Option<File>,
    waker: Option<Waker>,
    /// The rank of its metric, from this time on.
    offer: Option<(u64, Rank)>,
    busy_until: u64,
}

impl Fake {
    fn log(&self, call: &str) {
        if !self.name.is_empty() {
            self.log.borrow_mut().push(format!("{} {call} {}", self.name, NOW.get() / MILLISECOND));
        }
    }
}

impl Source for Fake {
    fn method(&self) -> Option<MethodPart> {
        let (since, rank) = self.offer?;
        let metric = (NOW.get() >= since * MILLISECOND).then(|| (rank, format!("{}-metric", self.name)));
        Some(MethodPart { name: self.name, description: self.name.into(), metric })
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.waker.iter().map(AsFd::as_fd).collect()
    }

    fn deadline(&self) -> u64 {
        self.acts.first().map_or(u64::MAX, |(time, _)| time * MILLISECOND)
    }

    fn ready(&mut self, is_readable: bool, cx: &mut Context) {
        if is_readable {
            self.waker.as_ref().unwrap().clear();
            self.log("readable");
        }
        while self.deadline() <= cx.sink.now() {
            match self.acts.remove(0).1 {
                Act::Send(message) => link::send(self.control.as_ref().unwrap(), &message).unwrap(),
                Act::RequestPause(paused) => cx.request_pause(paused),
                Act::Wake(waker) => waker.wake(),
                Act::CloseControl => self.control = None,
            }
        }
    }

    fn prepare_pause(&mut self, paused: bool, _cx: &mut Context) {
        self.log(if paused { "prepares to pause" } else { "prepares to resume" });
    }

    fn set_paused(&mut self, paused: bool, _cx: &mut Context) {
        self.log(if paused { "pauses" } else { "resumes" });
    }

    fn tick(&mut self, _cx: &mut Context) {
        self.log("ticks");
    }

    fn is_busy(&self) -> bool {
        NOW.get() < self.busy_until * MILLISECOND
    }

    fn finish(&mut self, end: End, _cx: &mut Context) {
        self.log(&format!("ends {} at", end.time / MILLISECOND));
    }
}

fn poll_or_skip(descriptors: &mut [PollFd], clock: RunClock, deadline: u64) -> io::Result<()> {
    if rustix::event::poll(descriptors, Some(&Timespec::default()))? == 0 {
        NOW.set(NOW.get().max(clock.monotonic_at(deadline).0));
    }
    Ok(())
}

struct Outcome {
    ending: Ending,
    log: Vec<String>,
    link: FakeLink,
}

/// `script` is acted by one more source, which has the supervisor's end of the control pipe.
fn run(subject: Subject, script: Vec<(u64, Act)>, fakes: Vec<Fake>) -> Outcome {
    NOW.set(0);
    let (plan, log) = (Plan::default(), Log::default());
    let (reader, writer) = io::pipe().unwrap();
    let director = Fake { acts: script, control: Some(OwnedFd::from(writer).into()), ..Fake::default() };
    let list = fakes
        .into_iter()
        .chain([director])
        .map(|fake| Box::new(Fake { log: log.clone(), ..fake }) as _)
        .collect();
    let (sink, link) = fake_sink(&plan);
    let refused = PerfRefused(Obstacle { cause: Cause::Kernel, text: String::new(), remedy: String::new() });
    let sources =
        Sources { list, sink, perf: Perf::new(Err(refused), Vec::new(), false), pause_requests: Vec::new() };
    let members = Members::find(&subject, &Output::start(io::sink()).unwrap().0).unwrap();

    let mut run = Run::new(sources, members, Affinity::new(), OwnedFd::from(reader).into());
    run.poll = poll_or_skip;
    run.begin(&plan, &subject).unwrap();
    let (ending, end) = run.record().unwrap();
    run.into_sources().sink.finish(end);
    Outcome { ending, log: log.take(), link }
}

const LAUNCHED: Subject = Subject::Launched { pid: 1 };

fn named(name: &'static str) -> Fake {
    Fake { name, ..Fake::default() }
}

fn stop_at(time: u64) -> (u64, Act) {
    (time, Act::Send(ToCollector::Stop { reaped: None }))
}

#[test]
fn sources_tick_each_second_and_finish_in_their_order() {
    let outcome = run(LAUNCHED, vec![stop_at(2500)], vec![named("a"), named("b")]);
    let ticks = ["a ticks 1000", "b ticks 1000", "a ticks 2000", "b ticks 2000"];
    let end = [
        "a prepares to pause 2500",
        "b prepares to pause 2500",
        "a ends 2500 at 2500",
        "b ends 2500 at 2500",
    ];
    assert_eq!(outcome.log, [ticks, end].concat());
    assert_eq!(outcome.ending, Ending::Stopped(None));
}

#[test]
fn a_descriptor_wakes_the_loop_for_its_own_source_only() {
    let wakers = [(); 2].map(|()| Waker::new().unwrap());
    let script = vec![(30, Act::Wake(wakers[1].clone())), (70, Act::Wake(wakers[0].clone())), stop_at(90)];
    let fakes =
        ["a", "b"].into_iter().zip(wakers).map(|(name, waker)| Fake { waker: Some(waker), ..named(name) });
    assert_eq!(run(LAUNCHED, script, fakes.collect()).log[..2], ["b readable 30", "a readable 70"]);
}

#[test]
fn each_change_of_pause_reaches_the_sources_and_the_result_once() {
    let script = vec![
        (100, Act::Send(ToCollector::Pause)),
        (200, Act::Send(ToCollector::Pause)),
        (300, Act::RequestPause(false)),
        (400, Act::Send(ToCollector::Resume)),
        stop_at(500),
    ];
    let mut outcome = run(LAUNCHED, script, vec![named("a")]);
    assert_eq!(
        outcome.log[..4],
        ["a prepares to pause 100", "a pauses 100", "a prepares to resume 300", "a resumes 300"]
    );
    let seen = outcome.link.catch_up();
    let changes: Vec<_> =
        seen.records.iter().filter(|record| matches!(record, Record::Paused { .. })).cloned().collect();
    assert_eq!(
        changes,
        [(100, true), (300, false)].map(|(time, paused)| Record::Paused { time: time * MILLISECOND, paused })
    );
    // The supervisor hears of the state only once the program has changed it.
    assert_eq!(seen.messages[1..], [FromCollector::Paused(false), FromCollector::Paused(false)]);
}

#[test]
fn a_running_subject_is_resumed_when_set_up_ends_with_no_pause_in_the_result() {
    let mut outcome = run(Subject::Pids(vec![std::process::id()]), vec![stop_at(10)], vec![named("a")]);
    assert_eq!(outcome.log[..2], ["a prepares to resume 0", "a resumes 0"]);
    assert!(!outcome.link.catch_up().records.iter().any(|record| matches!(record, Record::Paused { .. })));
}

#[test]
fn the_end_waits_for_a_busy_source_but_not_for_long() {
    let last_call = |busy_until| {
        let fake = Fake { busy_until, acts: vec![(150, Act::CloseControl)], ..named("a") };
        let mut outcome = run(LAUNCHED, vec![(100, Act::CloseControl)], vec![fake]);
        assert_eq!(outcome.ending, Ending::SupervisorGone);
        outcome.log.pop().unwrap()
    };
    assert_eq!(
        [0, 150, 9000].map(last_call),
        ["a ends 100 at 100", "a ends 100 at 150", "a ends 100 at 350"]
    );
}

#[test]
fn the_method_is_stated_again_when_a_better_metric_is_on_offer() {
    let fakes = vec![
        Fake { offer: Some((1500, Rank::Main)), ..named("a") },
        Fake { offer: Some((0, Rank::Totals)), ..named("b") },
    ];
    let mut outcome = run(LAUNCHED, vec![stop_at(4000)], fakes);
    let stated: Vec<_> = outcome
        .link
        .catch_up()
        .records
        .iter()
        .filter(|record| matches!(record, Record::Method(_)))
        .cloned()
        .collect();
    let method = |metric: &str| {
        Record::Method(Method { name: "a".into(), description: "a; b".into(), default_metric: metric.into() })
    };
    assert_eq!(stated, ["b-metric", "a-metric"].map(method));
}
