//! The log behind `--debug-log`. Say what was done with [`info!`], and pass an error that the code
//! goes on without through [`Logged`].
//!
//! Invariants: until [`start`], a call costs one load and formats nothing. After it, each call site
//! has a limit of its own, a full [`Outlet`] is never waited for, and every line left out is counted.
//!
//! Never log an environment value, a program's arguments, a password or a program's memory.

mod logger;

use std::fmt::Display;
use std::panic::Location;
use std::sync::OnceLock;

pub use farprof_wire::log::{Line, Process};
pub use log::info;
use log::{Level, LevelFilter, Log, Record};

use self::logger::Logger;
pub use self::logger::{MAX_LINE_BYTES, Outlet, line};

/// How many lines an [`Outlet`] should hold for a stalled link: a megabyte at the most.
pub const MAX_QUEUED_LINES: usize = 512;

static LOGGER: OnceLock<Logger> = OnceLock::new();

/// Turns the log on for this process, and logs its start. A second call does nothing.
pub fn start(process: Process, outlet: impl Outlet + 'static) {
    if log::set_logger(LOGGER.get_or_init(|| Logger::new(process, Box::new(outlet)))).is_ok() {
        log::set_max_level(LevelFilter::Info);
        let (version, architecture) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
        info!("started: farprof {version} on {architecture}, pid {}", std::process::id());
    }
}

#[inline]
pub fn is_on() -> bool {
    log::max_level() != LevelFilter::Off
}

/// Passes on another process's line, or counts it if there is no room.
pub fn forward(line: Line) {
    if let Some(logger) = LOGGER.get() {
        logger.forward(line);
    }
}

/// Logs how many lines were left out. Call it before the process's last message.
pub fn flush() {
    if let Some(logger) = LOGGER.get() {
        logger.flush();
    }
}

/// Logs an error as `cannot STEP: ERROR`. Give the step as a literal or with `format_args!`, so
/// that nothing is formatted while the log is off.
pub trait Logged<T> {
    /// Returns the result as it is.
    fn logged(self, step: impl Display) -> Self;

    /// Takes the place of `.ok()` and `let _ =`.
    fn ok_or_log(self, step: impl Display) -> Option<T>;
}

impl<T, E: Display> Logged<T> for Result<T, E> {
    #[inline]
    #[track_caller]
    fn logged(self, step: impl Display) -> Self {
        if let Err(error) = &self {
            log_failure(&step, error);
        }
        self
    }

    #[inline]
    #[track_caller]
    fn ok_or_log(self, step: impl Display) -> Option<T> {
        self.logged(step).ok()
    }
}

#[cold]
#[inline(never)]
#[track_caller]
fn log_failure(step: &dyn Display, error: &dyn Display) {
    if is_on() {
        let site = Location::caller();
        log::logger().log(
            &Record::builder()
                .args(format_args!("cannot {step}: {error:#}"))
                .level(Level::Warn)
                .target(module_path!())
                .file_static(Some(site.file()))
                .line(Some(site.line()))
                .build(),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct NeverFormatted;

    impl Display for NeverFormatted {
        fn fmt(&self, _: &mut std::fmt::Formatter) -> std::fmt::Result {
            panic!("it was formatted");
        }
    }

    #[test]
    fn nothing_is_formatted_while_the_log_is_off() {
        info!("{NeverFormatted}");
        assert_eq!(Err::<u8, _>(NeverFormatted).ok_or_log(NeverFormatted), None);
    }
}
