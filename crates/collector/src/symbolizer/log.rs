//! Carries the symbolizer's debug log to the collector. It goes over the symbolizer's stderr, so
//! that a panic or a failed allocation is logged too.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};

use farprof_log::{Line, Logged, MAX_LINE_BYTES, Outlet, Process};

const OPTION: &str = "--debug-log";

struct ToStderr;

impl Outlet for ToStderr {
    fn send(&self, line: Line) {
        // Without a collector there is nobody to tell.
        let _ = io::stderr().write_all((line.text.replace('\n', "\\n") + "\n").as_bytes());
    }
}

/// For the symbolizer's process.
pub fn start_log_if_asked() {
    if std::env::args_os().any(|argument| argument == OPTION) {
        farprof_log::start(Process::Symbolizer, ToStderr);
    }
}

/// Makes the symbolizer log, if this process does.
pub fn ask(symbolizer: &mut Command) {
    if farprof_log::is_on() {
        symbolizer.arg(OPTION).stderr(Stdio::piped());
    }
}

/// Forwards what the symbolizer logs, on a thread that ends when the symbolizer does.
pub fn forward(symbolizer: &mut Child) -> Option<JoinHandle<()>> {
    let mut stderr = BufReader::new(symbolizer.stderr.take()?);
    let mut forward_line = move || {
        let mut bytes = Vec::new();
        let read = stderr.by_ref().take(2 * MAX_LINE_BYTES as u64).read_until(b'\n', &mut bytes);
        let text = String::from_utf8_lossy(bytes.trim_ascii_end());
        if !text.is_empty() {
            farprof_log::forward(farprof_log::line(Process::Symbolizer, text.into_owned()));
        }
        matches!(read, Ok(1..))
    };
    // A short run could otherwise end before the symbolizer has logged its start.
    forward_line();
    thread::Builder::new().spawn(move || while forward_line() {}).ok_or_log("follow the symbolizer's log")
}
