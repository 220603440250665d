//! Keeps farprof from acting on a mapped file that was truncated under it, and so read as zeros.

use std::io::{self, Write};
use std::panic;

/// Runs `command`. Zeros in place of bytes that were checked earlier can make it fail or panic in any
/// way, so the truncation is reported instead. Unwinding removes its temporary files.
pub fn guard<T>(command: impl FnOnce() -> anyhow::Result<T> + panic::UnwindSafe) -> anyhow::Result<T> {
    farprof_elf::survive_truncated_files();
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if check().is_ok() {
            report_panic(panic);
        }
    }));
    let outcome = panic::catch_unwind(command);
    if !matches!(outcome, Ok(Ok(_))) {
        check()?;
    }
    outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
}

/// Call it before anything that came of a mapped file is shown or kept.
pub fn check() -> io::Result<()> {
    if farprof_elf::has_read_truncated_file() {
        return Err(io::Error::other(
            "a result, input or debug file was truncated while farprof was reading it\n\
             Run the command again once nothing is overwriting that file.",
        ));
    }
    Ok(())
}

/// Passes nothing on once [`check`] fails.
pub struct Checked<W>(pub W);

impl<W: Write> Write for Checked<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        check()?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        check()?;
        self.0.flush()
    }
}
