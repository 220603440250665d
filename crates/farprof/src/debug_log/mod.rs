//! Writes the file of `--debug-log`: this process's lines, and those that the targets send.
//!
//! Each line is written at once, so the file is whole however the run ends.

mod redact;

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use farprof_log::{Line, Outlet, Process};
use farprof_report::text::printable;
use farprof_session::lock;
use farprof_wire::session::FromSupervisor;

pub use self::redact::Redactor;

/// A target is not trusted to keep to its own limits, and a run can last for months.
const MAX_FILE_BYTES: u64 = 64 << 20;

static LOG: Mutex<Option<LogFile<File>>> = Mutex::new(None);

thread_local! {
    /// The target that this thread's lines are about.
    static TARGET: RefCell<Option<String>> = const { RefCell::new(None) };
}

struct LogFile<W> {
    file: W,
    redactor: Redactor,
    names_targets: bool,
    bytes_left: u64,
    left_out: u64,
}

impl<W: Write> LogFile<W> {
    fn format(&self, line: &Line, target: Option<&str>) -> String {
        let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(line.unix_ns);
        let text = match target.filter(|_| self.names_targets) {
            Some(target) => format!("[{target}] {}", line.text),
            None => line.text.clone(),
        };
        let text = self.redactor.redact(text.trim_end());
        let (time, process) = (humantime::format_rfc3339_millis(time), line.process.name());
        format!("{time} {process:10} {}\n", printable(&text))
    }

    fn write(&mut self, line: &Line, target: Option<&str>) -> io::Result<()> {
        if self.bytes_left == 0 {
            self.left_out += 1;
            return Ok(());
        }
        let text = self.format(line, target);
        self.bytes_left = self.bytes_left.saturating_sub(text.len() as u64);
        self.file.write_all(text.as_bytes())
    }

    /// Writes the last line, even to a full log.
    fn finish(&mut self, ending: &str) -> io::Result<()> {
        self.bytes_left = u64::MAX;
        if self.left_out > 0 {
            let text = format!("left out the last {} lines, since the log was full", self.left_out);
            self.write(&farprof_log::line(Process::Host, text), None)?;
        }
        self.write(&farprof_log::line(Process::Host, ending.to_owned()), None)
    }
}

/// A log that cannot be written is given up, and the run goes on.
fn with_log(work: impl FnOnce(&mut LogFile<File>) -> io::Result<()>) {
    let mut log = lock(&LOG);
    if let Some(Err(error)) = log.as_mut().map(work) {
        *log = None;
        drop(log);
        crate::terminal::say(format_args!("the debug log ends here, since it cannot be written: {error}"));
    }
}

struct ToFile;

impl Outlet for ToFile {
    fn send(&self, line: Line) {
        let target = TARGET.with_borrow(Option::clone);
        with_log(|log| log.write(&line, target.as_deref()));
    }
}

/// Under MPI, each rank has a file of its own.
pub fn start(path: &Path, redactor: Redactor) -> Result<()> {
    let path = match crate::collect::paths::mpi_rank() {
        Some(rank) => path.with_added_extension(format!("rank{rank}")),
        None => path.to_owned(),
    };
    let file = create(&path).map_err(|error| {
        anyhow!("cannot write the debug log {}: {error}\nGive --debug-log another file.", path.display())
    })?;
    let log = LogFile { file, redactor, names_targets: false, bytes_left: MAX_FILE_BYTES, left_out: 0 };
    *lock(&LOG) = Some(log);
    farprof_log::start(Process::Host, ToFile);
    Ok(())
}

fn create(path: &Path) -> io::Result<File> {
    // `--debug-log ./app` is a forgotten value, and must not cost the user a program or a result.
    let mut start = Vec::new();
    if path.is_file() {
        File::open(path)?.take(512).read_to_end(&mut start)?;
    }
    if start.contains(&0) || start.starts_with(b"#!") {
        return Err(io::Error::other("it holds a program or other data, which would be lost"));
    }
    let mut options = File::options();
    options.write(true).create(true).truncate(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.open(path)?;
    // An earlier file may be readable by others. A terminal or a pipe is left as it is.
    #[cfg(unix)]
    if file.metadata()?.is_file() {
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    }
    Ok(file)
}

/// From here on, each line says which target it is about.
pub fn name_targets() {
    if let Some(log) = &mut *lock(&LOG) {
        log.names_targets = true;
    }
}

pub fn finish(ending: &str) {
    farprof_log::flush();
    with_log(|log| log.finish(ending));
}

/// While this lives, the thread's lines are about one target.
pub struct About(Option<String>);

pub fn about(target: &impl ToString) -> About {
    About(TARGET.replace(farprof_log::is_on().then(|| target.to_string())))
}

impl Drop for About {
    fn drop(&mut self) {
        TARGET.set(self.0.take());
    }
}

/// Takes the lines that come over one connection, and puts them on this machine's clock.
pub struct TargetLog {
    target: String,
    /// The least that a line's arrival has been after its own time: the clocks' difference, and
    /// the link's delay.
    least_delay_ns: i128,
}

impl TargetLog {
    pub fn new(target: &impl ToString) -> Self {
        Self { target: target.to_string(), least_delay_ns: i128::MAX }
    }

    pub fn write(&mut self, line: Line) {
        // A target does not speak for the host.
        let process = if line.process == Process::Host { Process::Supervisor } else { line.process };
        let mut arrived = farprof_log::line(process, line.text);
        arrived.unix_ns = self.on_our_clock(line.unix_ns, arrived.unix_ns);
        with_log(|log| log.write(&arrived, Some(&self.target)));
    }

    fn on_our_clock(&mut self, written_ns: u64, arrived_ns: u64) -> u64 {
        self.least_delay_ns = self.least_delay_ns.min(i128::from(arrived_ns) - i128::from(written_ns));
        (i128::from(written_ns) + self.least_delay_ns).try_into().unwrap_or(arrived_ns)
    }

    /// Wraps what receives a link's messages, so that it gets all but the lines.
    pub fn intercept(
        mut self,
        mut deliver: impl FnMut(io::Result<FromSupervisor>) + Send,
    ) -> impl FnMut(io::Result<FromSupervisor>) + Send {
        move |message| match message {
            Ok(FromSupervisor::Log(line)) => self.write(line),
            other => deliver(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_stays_one_line_and_a_full_log_counts_the_rest() {
        let redactor = Redactor::default();
        let mut log = LogFile { file: Vec::new(), redactor, names_targets: true, bytes_left: 1, left_out: 0 };
        let text = "a\nb\x1b[2J".to_owned();
        let line = Line { unix_ns: 86_400_012_000_000, process: Process::Collector, text };
        for _ in 0..3 {
            log.write(&line, Some("web1")).unwrap();
        }
        log.finish("ended").unwrap();
        let text = String::from_utf8(log.file).unwrap();
        let [first, count, last] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
        assert_eq!(first, r"1970-01-02T00:00:00.012Z collector  [web1] a\nb\u{1b}[2J");
        assert!(count.contains("left out the last 2 lines") && last.ends_with("host       ended"), "{text}");
    }

    #[test]
    fn a_wrong_clock_and_a_stalled_link_change_no_time() {
        let mut log = TargetLog::new(&"board");
        assert_eq!(log.on_our_clock(5, 1_000_005), 1_000_005);
        assert_eq!(log.on_our_clock(25, 9_000_000), 1_000_025);
    }
}
