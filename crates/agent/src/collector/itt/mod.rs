//! Serves a launched program that is instrumented with ITT, whatever the analysis.
//!
//! A thread of its own empties the lanes, so that the program never waits for the main loop.

mod inbox;
mod spans;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use farprof_capture::{Moment, TaskEvent, Unwound};
use farprof_lanes::itt::{Request, VARIABLE};
use farprof_lanes::{Listener, Shared, kernel};
use farprof_wire::collector::LoginUser;
use farprof_wire::threading::{FRAME, TASK};
use farprof_wire::{Frame, Metric, Record, Series, SeriesId, StackEnd, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, epoll, eventfd};

use self::inbox::Inbox;
use super::recording::{Recording, Row};
use super::{MILLISECOND, SECOND, libraries};

const LIBRARY_VARIABLE: &str = "INTEL_LIBITTNOTIFY64";
/// A span that has been open for this long is written in parts, so that a cut-off result has it.
const LONG_OPEN: u64 = 5 * SECOND;
/// How late a sample may reach its ring.
const SAMPLE_DELAY: u64 = 2 * MILLISECOND;

/// Says which task a thread was in.
#[derive(Clone)]
pub struct TaskFinder {
    shared: &'static Shared,
    inbox: Arc<Mutex<Inbox>>,
}

pub struct Itt {
    finder: TaskFinder,
    pub environment: Vec<(String, String)>,
    /// Readable when the supervisor or the program wants something.
    either: OwnedFd,
    /// By their key, and whether they are of single spans. Only those in use are defined.
    series: FxHashMap<(&'static str, bool), (SeriesId, Frame)>,
    lost: u64,
}

impl TaskFinder {
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn task_at(&self, tid: u32, time: u64) -> Option<Arc<str>> {
        (self.shared.lanes_used() > 0).then(|| self.inbox().task_at(tid, time))?
    }

    pub fn task_at_own_time(&self, tid: u32, reading: u64) -> Option<Arc<str>> {
        (self.shared.lanes_used() > 0).then(|| self.inbox().task_at_own_time(tid, reading))?
    }
}

impl Itt {
    pub fn start(
        user: LoginUser,
        paused: bool,
        control: BorrowedFd,
        recording: &mut Recording,
    ) -> Result<Self> {
        let library = libraries::ITT.install(user)?;
        let alert = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for file in [control, alert.as_fd()] {
            epoll::add(&either, file, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }

        let (clock, (send, started)) = (recording.clock, mpsc::channel());
        // A thread can stand for only one segment, and the main one may have the heap's.
        std::thread::Builder::new().spawn(move || {
            let made = farprof_sys::shared::create(user.uid, user.gid, fastrand::u64(..)).map(
                |(shared, address)| {
                    let inbox = Arc::new(Mutex::new(Inbox::new(shared, alert, clock, paused)));
                    (TaskFinder { shared, inbox }, address)
                },
            );
            let finder = made.as_ref().ok().map(|made| made.0.clone());
            let _ = send.send(made);
            let mut listener = Listener::default();
            while let Some(finder) = &finder {
                listener.wait(finder.shared, Duration::from_secs(60));
                finder.inbox().read();
            }
        })?;
        let (finder, address) = started.recv()?.context("the target refuses System V shared memory")?;
        finder.shared.paused.store(paused.into(), SeqCst);
        recording.task_finder = Some(finder.clone());
        let environment =
            vec![(LIBRARY_VARIABLE.to_owned(), library), (VARIABLE.to_string_lossy().into_owned(), address)];
        Ok(Self { finder, environment, either, series: FxHashMap::default(), lost: 0 })
    }

    /// Readable when the supervisor has a message, or [`Self::take_requests`] is due.
    pub fn alert(&self) -> BorrowedFd<'_> {
        self.either.as_fd()
    }

    /// The samples up to about `time` must have been taken in.
    pub fn take_requests(&self, time: u64) -> Vec<Request> {
        let mut inbox = self.finder.inbox();
        let _ = rustix::io::read(&inbox.alert, &mut [0; 8]);
        inbox.forget_before(time.saturating_sub(SAMPLE_DELAY));
        std::mem::take(&mut inbox.news.requests)
    }

    /// Call it at each change, once the sampler has done so, since it lets the thread that asked go on.
    pub fn set_paused(&self, paused: bool, time: u64) {
        let mut inbox = self.finder.inbox();
        inbox.settle(time, 0);
        inbox.rows.recording_since = (!paused).then_some(time);
        // It counts the changes, so that a thread cannot miss one that is soon undone.
        self.finder.shared.paused.fetch_add(1, SeqCst);
        kernel::wake(&self.finder.shared.paused);
    }

    pub fn detach(&self) {
        self.finder.shared.close();
        kernel::wake(&self.finder.shared.paused);
    }

    /// Call it after the sampler's.
    pub fn tick(&mut self, recording: &mut Recording) {
        let now = recording.now();
        self.finder.inbox().end_dead_threads();
        self.write(now, if recording.ends_segment(now) { 0 } else { LONG_OPEN }, recording);
        self.finder.inbox().forget_before(now.saturating_sub(SECOND / 4));
    }

    pub fn finish(mut self, end: u64, recording: &mut Recording) {
        self.detach();
        self.write(end, 0, recording);
        if self.finder.shared.absent.load(Relaxed) != 0 {
            recording
                .warn("The ITT calls of threads that began under a seccomp filter are not recorded.".into());
        }
        let lost = self.lost.saturating_add(self.finder.shared.threads_without_lane.load(Relaxed));
        if lost > 0 {
            recording.warn(format!(
                "{lost} ITT calls were not recorded: there were too many at once. Mark larger pieces of work."
            ));
        }
    }

    fn write(&mut self, time: u64, age: u64, recording: &mut Recording) {
        let mut inbox = self.finder.inbox();
        inbox.settle(time, age);
        // A name's own lane may have been read just before it was defined.
        let rows = std::mem::take(&mut inbox.rows.rows);
        let (thread_names, marks) =
            (std::mem::take(&mut inbox.news.thread_names), std::mem::take(&mut inbox.news.marks));
        inbox.read();
        self.lost = inbox.rows.lost;
        if inbox.news.has_foreign_threads {
            recording
                .warn("The ITT tasks of processes in a pid namespace of their own are not recorded.".into());
        }
        for (pid, tid, name) in thread_names {
            recording.apply(&TaskEvent::Name { pid, tid, name: inbox.name(name).as_bytes(), exec: false });
        }
        marks.into_iter().for_each(|(time, name)| {
            recording.run_record(Record::Mark { time, name: inbox.name(name).to_string() })
        });
        let names: Vec<_> = rows.iter().map(|row| inbox.name(row.name)).collect();
        drop(inbox);

        for (row, name) in rows.into_iter().zip(names) {
            let (key, capture) = (if row.is_frame { FRAME } else { TASK }, &mut recording.capture);
            let labels = capture.writer.labels(&[(key.to_owned(), name.to_string())]);
            let at = Moment { time: row.time, pid: row.pid, tid: row.tid, cpu: UNKNOWN_CPU };
            let values = [row.nanoseconds, row.count];
            if recording.is_congested() {
                let (series, marker) = self.series(key, false, recording);
                let length = if row.is_single { row.nanoseconds } else { 0 };
                if recording.sheds(Row {
                    length,
                    frame: Some(marker),
                    ..Row::new(series, at, labels, &values)
                }) {
                    continue;
                }
            }
            let (series, marker) = self.series(key, row.is_single, recording);
            let stack = Unwound { frames: vec![marker], end: StackEnd::Unstated };
            recording.capture.write(at, &stack, series, labels, &values);
        }
    }

    fn series(&mut self, key: &'static str, is_single: bool, recording: &mut Recording) -> (SeriesId, Frame) {
        *self.series.entry((key, is_single)).or_insert_with(|| {
            let metrics = vec![
                Metric::new(&format!("{key}-time"), Unit::Nanoseconds),
                Metric::new(&format!("{key}-count"), Unit::Count),
            ];
            let (name, capture) =
                (format!("{}{key}s", if is_single { "" } else { "short " }), &mut recording.capture);
            (
                capture.writer.add_series(Series { name, metrics, spans: is_single }),
                capture.marker(&format!("[{key}]")),
            )
        })
    }
}
