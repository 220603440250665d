//! Where a command's answer goes: a terminal, a pipe or a file.

use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, bail};
use farprof_report::{Format, Output};

use super::{failure, is_result};
use crate::truncation::Checked;

/// Runs `write` on stdout or stderr, fitted to it if it is a terminal.
pub fn print(
    stream: impl Write + IsTerminal,
    format: Format,
    write: impl FnOnce(&mut Output) -> farprof_report::Result<()>,
) -> anyhow::Result<()> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let is_terminal = stream.is_terminal();
    let measured = is_terminal.then(|| terminal_size::terminal_size().map_or(80, |size| size.0.0.into()));
    let width =
        variable("COLUMNS").and_then(|columns| columns.parse().ok()).filter(|width| *width > 0).or(measured);
    let color =
        is_terminal && variable("NO_COLOR").is_none() && variable("TERM").is_none_or(|term| term != "dumb");
    let mut out = BufWriter::with_capacity(1 << 16, Checked(stream));
    write(&mut Output { out: &mut out, format, width, color, blocks: None }).map_err(failure)?;
    out.flush().map_err(failure)
}

/// Unlike `print!`, it gives an error when the reader has left.
pub fn print_text(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    write_output(None, |out| Ok(out.write_all(text.as_ref())?))
}

/// Writes to stdout, or to a file that appears whole or not at all. It never replaces a result.
pub fn write_output(
    path: Option<&Path>,
    write: impl FnOnce(&mut (dyn Write + Send)) -> farprof_report::Result<()>,
) -> anyhow::Result<()> {
    let buffered = |out: &mut (dyn Write + Send)| {
        let mut out = BufWriter::with_capacity(1 << 18, Checked(out));
        write(&mut out).map_err(failure)?;
        out.flush().map_err(failure)
    };
    let Some(path) = path.filter(|path| *path != Path::new("-") && *path != Path::new("/dev/stdout")) else {
        return buffered(&mut std::io::stdout());
    };
    let cannot_write = || format!("cannot write {}", path.display());
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        // A device or a pipe must not be renamed over.
        return buffered(&mut File::options().write(true).open(path).with_context(cannot_write)?);
    }
    if is_result(path) {
        bail!(
            "{} is a result, and results are never overwritten\nGive another name with -o.",
            path.display()
        );
    }
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let directory = target.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(directory).with_context(cannot_write)?;
    buffered(file.as_file_mut())?;
    file.persist(&target).with_context(cannot_write)?;
    Ok(())
}
