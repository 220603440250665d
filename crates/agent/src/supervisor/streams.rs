//! Joins the program's stdin, stdout and stderr to the link.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::Sender;
use std::thread;

use farprof_log::Logged;
use farprof_session::StreamWriter;
use farprof_wire::session::Stream;
use rustix::event::{PollFd, PollFlags, poll};

use super::HostLink;
use super::session::Event;

/// How much of a stream's end is kept, to explain a failure.
const TAIL_BYTES: usize = 2048;

pub fn keep_tail(tail: &mut Vec<u8>, more: &[u8]) {
    tail.extend(&more[more.len().saturating_sub(TAIL_BYTES)..]);
    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
}

/// While this lives, output is forwarded. After that, only what the pipes already hold is: a
/// child in the background may keep them open for ever.
pub struct Forwarding {
    _running: PipeWriter,
}

/// The program's three streams. Two [`Event::OutputEnded`] will follow.
pub fn forward(link: &HostLink, events: &Sender<Event>) -> io::Result<([OwnedFd; 3], Forwarding)> {
    let (stdin, mut feed) = io::pipe()?;
    let mut input = link.reader(Stream::Stdin);
    thread::spawn(move || io::copy(&mut input, &mut feed));

    let (finished, running) = io::pipe()?;
    let output = |stream| -> io::Result<OwnedFd> {
        let (from, programs_end) = io::pipe()?;
        let (to, finished, events) = (link.writer(stream), finished.try_clone()?, events.clone());
        thread::spawn(move || {
            let mut tail = Vec::new();
            // An error closes the pipe, so the program learns that nobody reads it.
            pump(from, to, &finished, &mut tail).ok_or_log("forward the program's output");
            events.send(Event::OutputEnded(stream, tail))
        });
        Ok(programs_end.into())
    };
    Ok(([stdin.into(), output(Stream::Stdout)?, output(Stream::Stderr)?], Forwarding { _running: running }))
}

fn pump(
    mut from: PipeReader,
    mut to: StreamWriter,
    finished: &PipeReader,
    tail: &mut Vec<u8>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut left = None;
    loop {
        if left.is_none() {
            let mut watched = [PollFd::new(&from, PollFlags::IN), PollFd::new(finished, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[1].revents().is_empty() {
                left = Some(rustix::io::ioctl_fionread(&from)?);
            }
        }
        let length = from.by_ref().take(left.unwrap_or(u64::MAX)).read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        left = left.map(|left| left - length as u64);
        keep_tail(tail, &buffer[..length]);
        to.write_all(&buffer[..length])?;
    }
}
