//! Bounds what a process logs, and counts what it leaves out.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use farprof_wire::log::{Line, Process};
use log::{Level, Log, Metadata, Record};

pub const MAX_LINE_BYTES: usize = 2000;
/// Errors from one call site soon repeat themselves.
const ERRORS_A_SITE: u32 = 32;
/// Enough for a line about each library of a large program.
const STEPS_A_SITE: u32 = 256;
/// The host's call sites serve every target.
const HOST_FACTOR: u32 = 8;
/// A call site that has had its share gets one line this often.
const TRICKLE: Duration = Duration::from_secs(10);

/// Where a process's lines go. It must not log.
pub trait Outlet: Send + Sync {
    /// While this is false, lines are counted and dropped.
    fn has_room(&self) -> bool {
        true
    }

    fn send(&self, line: Line);
}

/// A line of this moment, cut to [`MAX_LINE_BYTES`].
pub fn line(process: Process, mut text: String) -> Line {
    if text.len() > MAX_LINE_BYTES {
        text.truncate(text.floor_char_boundary(MAX_LINE_BYTES - 3));
        text.push_str("...");
        text.shrink_to_fit();
    }
    let unix_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    Line { unix_ns, process, text }
}

struct Site {
    /// Its file and line.
    place: (&'static str, u32),
    logged: u32,
    last_logged: Instant,
    left_out: u64,
}

impl Site {
    fn take_count(&mut self) -> Option<String> {
        let ((file, line), count) = (self.place, std::mem::take(&mut self.left_out));
        (count > 0).then(|| format!("left out {count} more lines from {file}:{line}"))
    }
}

pub struct Logger {
    process: Process,
    outlet: Box<dyn Outlet>,
    sites: Mutex<Vec<Site>>,
    /// Lines for which the outlet had no room.
    unsent: AtomicU64,
}

impl Logger {
    pub fn new(process: Process, outlet: Box<dyn Outlet>) -> Self {
        Self { process, outlet, sites: Mutex::default(), unsent: AtomicU64::new(0) }
    }

    fn sites(&self) -> MutexGuard<'_, Vec<Site>> {
        self.sites.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forward(&self, line: Line) {
        if self.outlet.has_room() {
            self.say_unsent();
            self.outlet.send(line);
        } else {
            self.unsent.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn say(&self, text: String) {
        self.outlet.send(line(self.process, text));
    }

    fn say_unsent(&self) {
        if let count @ 1.. = self.unsent.swap(0, Ordering::Relaxed) {
            self.say(format!("left out {count} lines while the link was behind"));
        }
    }

    fn log_at(&self, now: Instant, record: &Record) {
        let share = if record.level() == Level::Info { STEPS_A_SITE } else { ERRORS_A_SITE };
        let share = if self.process == Process::Host { share * HOST_FACTOR } else { share };
        let place = (record.file_static().unwrap_or_default(), record.line().unwrap_or_default());
        let mut sites = self.sites();
        let index = sites.iter().position(|site| site.place == place).unwrap_or(sites.len());
        if index == sites.len() {
            sites.push(Site { place, logged: 0, last_logged: now, left_out: 0 });
        }
        let site = &mut sites[index];
        if site.logged >= share && now < site.last_logged + TRICKLE {
            site.left_out += 1;
            return;
        }
        (site.logged, site.last_logged) = (site.logged.saturating_add(1), now);
        let count = if self.outlet.has_room() { site.take_count() } else { None };
        drop(sites);
        if let Some(count) = count {
            self.say(count);
        }
        self.forward(line(self.process, record.args().to_string()));
    }
}

impl Log for Logger {
    /// Libraries may log what we must not, such as a URL with a password.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("farprof")
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            self.log_at(Instant::now(), record);
        }
    }

    /// The counts go out even to a full outlet: there is at most one for each call site.
    fn flush(&self) {
        let counts: Vec<_> = self.sites().iter_mut().filter_map(Site::take_count).collect();
        for count in counts {
            self.say(count);
        }
        self.say_unsent();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Holds this many lines.
    #[derive(Clone)]
    struct Queue(Arc<Mutex<Vec<String>>>, usize);

    impl Outlet for Queue {
        fn has_room(&self) -> bool {
            self.0.lock().unwrap().len() < self.1
        }

        fn send(&self, line: Line) {
            self.0.lock().unwrap().push(line.text);
        }
    }

    fn logger(room: usize) -> (Logger, impl Fn() -> Vec<String>) {
        let queue = Queue(Arc::default(), room);
        let logger = Logger::new(Process::Collector, Box::new(queue.clone()));
        (logger, move || std::mem::take(&mut *queue.0.lock().unwrap()))
    }

    fn fail(logger: &Logger, now: Instant, line: u32) {
        let mut record = Record::builder();
        record.level(Level::Warn).file_static(Some("a.rs")).line(Some(line));
        logger.log_at(now, &record.args(format_args!("failure {line}")).build());
    }

    #[test]
    fn a_flood_from_one_site_is_counted_and_hides_no_other() {
        let ((logger, take), now) = (logger(1000), Instant::now());
        for _ in 0..10_032 {
            fail(&logger, now, 1);
        }
        assert_eq!(take(), ["failure 1"; 32]);
        fail(&logger, now, 2);
        for _ in 0..3 {
            fail(&logger, now + TRICKLE, 1);
        }
        logger.flush();
        let counts = ["left out 10000 more lines from a.rs:1", "left out 2 more lines from a.rs:1"];
        assert_eq!(take(), ["failure 2", counts[0], "failure 1", counts[1]]);
    }

    #[test]
    fn a_full_outlet_gets_nothing_but_the_count() {
        let ((logger, take), now) = (logger(2), Instant::now());
        for line in 1..=7 {
            fail(&logger, now, line);
        }
        assert_eq!(take(), ["failure 1", "failure 2"]);
        fail(&logger, now, 8);
        logger.forward(line(Process::Symbolizer, "dropped".to_owned()));
        logger.flush();
        let behind = |count| format!("left out {count} lines while the link was behind");
        assert_eq!(take(), [behind(5), "failure 8".to_owned(), behind(1)]);
    }

    #[test]
    fn libraries_are_not_heard() {
        let (logger, take) = logger(9);
        for target in ["ureq::run", "farprof_sys::perf"] {
            logger.log(&Record::builder().target(target).args(format_args!("{target}")).build());
        }
        assert_eq!(take(), ["farprof_sys::perf"]);
    }

    #[test]
    fn a_long_line_is_cut_between_characters() {
        let text = line(Process::Host, "é".repeat(5000)).text;
        assert!(text.len() <= MAX_LINE_BYTES && text.ends_with("é..."));
    }
}
