//! The host's end of the program's stdin, stdout and stderr.

use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::thread;

use farprof_remote::Target;
use farprof_session::{StreamReader, StreamWriter};
use farprof_wire::session::{Collect, Stream};

/// A longer line may be broken by another target's output.
const WHOLE_LINE_BYTES: u64 = 64 << 10;

/// Gives every target a copy of stdin.
pub fn feed_input(mut targets: Vec<StreamWriter>) {
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while !targets.is_empty() {
            let Ok(length @ 1..) = read_in_foreground(&mut buffer) else { break };
            targets.retain_mut(|target| target.write_all(&buffer[..length]).is_ok());
        }
    });
}

/// Reading the terminal from a background job would stop farprof, and so break the link.
#[cfg(unix)]
fn read_in_foreground(buffer: &mut [u8]) -> io::Result<usize> {
    nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGTTIN).thread_block()?;
    loop {
        match io::stdin().read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) if io::stdin().is_terminal() => thread::sleep(std::time::Duration::from_millis(300)),
            read => return read,
        }
    }
}

#[cfg(not(unix))]
fn read_in_foreground(buffer: &mut [u8]) -> io::Result<usize> {
    io::stdin().read(buffer)
}

/// Copies one of the program's outputs until it ends. `shared_by` names the target when there
/// are several: their lines then stay whole, and at a terminal each starts with its target.
pub fn copy_output(from: StreamReader, stream: Stream, shared_by: Option<&str>) -> io::Result<()> {
    let (mut to, terminal): (Box<dyn Write>, _) = match stream {
        Stream::Stdout => (Box::new(io::stdout()), io::stdout().is_terminal()),
        _ => (Box::new(io::stderr()), io::stderr().is_terminal()),
    };
    let prefix = shared_by.filter(|_| terminal).map(|target| format!("{target}: ")).unwrap_or_default();
    let mut from = BufReader::with_capacity(64 << 10, from);
    loop {
        let mut piece = prefix.clone().into_bytes();
        if shared_by.is_some() {
            // A broken link still yields the start of its last line.
            let _ = from.by_ref().take(WHOLE_LINE_BYTES).read_until(b'\n', &mut piece);
        } else {
            piece.extend(from.fill_buf().unwrap_or_default());
            from.consume(piece.len());
        }
        if piece.len() == prefix.len() {
            return Ok(());
        }
        to.write_all(&piece)?;
        to.flush()?;
    }
}

/// Lets a local program take farprof's own streams, terminal and environment. The agent must be
/// started before what this returns is dropped.
#[cfg(unix)]
pub fn share_if_local(target: &Target, request: &mut Collect) -> impl Send + use<> {
    use std::os::fd::{AsFd, AsRawFd, OwnedFd};

    use farprof_wire::session::{Surroundings, Work};

    use super::request::bytes;

    let (Work::Launch(launch), true, None) = (&mut request.work, target.is_local(), &request.detach) else {
        return None;
    };
    let inheritable = |stream| -> Option<OwnedFd> {
        // The shell that starts the agent uses the low numbers.
        let copy = rustix::io::fcntl_dupfd_cloexec(stream, 20).ok()?;
        rustix::io::fcntl_setfd(&copy, rustix::io::FdFlags::empty()).ok().map(|()| copy)
    };
    let standard = (io::stdin(), io::stdout(), io::stderr());
    let copies = [
        inheritable(standard.0.as_fd())?,
        inheritable(standard.1.as_fd())?,
        inheritable(standard.2.as_fd())?,
    ];
    launch.surroundings = Some(Surroundings {
        streams: copies.each_ref().map(AsRawFd::as_raw_fd),
        // It is zero if the group's leader is outside our pid namespace, which rustix does not allow for.
        process_group: nix::unistd::getpgrp().as_raw(),
        environment: std::env::vars_os().map(|(name, value)| (bytes(name), bytes(value))).collect(),
    });
    Some(copies)
}

/// Only a Linux host can be its own target.
#[cfg(not(unix))]
pub fn share_if_local(_: &Target, _: &mut Collect) -> impl Send + use<> {}
