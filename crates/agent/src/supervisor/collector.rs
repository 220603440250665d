//! The collector's process, as the supervisor sees it. Only it is raised by `--sudo`.

use std::io::{self, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::anyhow;
use farprof_log::{Logged, info};
use farprof_session::{invalid, records_of};
use farprof_wire::collector::{FromCollector, ToCollector};
use farprof_wire::link::{receive, send};
use farprof_wire::{RUN_SEGMENT, Record, SealedChunk};

use super::session::Event;
use super::streams::keep_tail;

const GREETING: &str = "farprof: the collector runs\n";
const PASSWORD_PROMPT: &str = "farprof: sudo wants a password";

/// Tells the supervisor that stdin is now the collector's, and no longer sudo's.
pub fn announce_collector() {
    eprint!("{GREETING}");
}

pub enum CollectorEvent {
    NeedPassword,
    Running,
    Said(FromCollector),
    /// Its stdout has closed without `Done` or `Failed`. This is the end of its stderr.
    Vanished(String),
    NotStored(io::Error),
}

pub type ChunkHandler = Box<dyn FnMut(SealedChunk) -> io::Result<()> + Send>;

pub struct Collector {
    pub pid: u32,
    stdin: PipeWriter,
    clock_ahead_ns: Arc<AtomicI64>,
}

pub struct Spawned {
    pub pid: u32,
    pub stdin: PipeWriter,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
}

pub fn command(sudo: bool) -> io::Result<Command> {
    let agent = super::agent_path()?;
    let mut command = Command::new(if sudo { "sudo".as_ref() } else { agent.as_os_str() });
    if sudo {
        command.args(["-S", "-p", PASSWORD_PROMPT, "--"]).arg(&agent);
    }
    // Its own group keeps the terminal's signals away.
    farprof_sys::signals::reset_in(command.arg("collect").process_group(0));
    Ok(command)
}

pub fn spawn(sudo: bool) -> anyhow::Result<Spawned> {
    let sudo = sudo && !rustix::process::geteuid().is_root();
    let ((input, stdin), (stdout, output), (stderr, errors)) = (io::pipe()?, io::pipe()?, io::pipe()?);
    let child =
        command(sudo)?.stdin(input).stdout(output).stderr(errors).spawn().map_err(|error| match sudo {
            true => anyhow!("cannot run sudo: {error}\nLog in as root, or leave out --sudo."),
            false => anyhow!("cannot start the collector: {error}"),
        })?;
    info!("spawned {} as pid {}", if sudo { "sudo for the collector" } else { "the collector" }, child.id());
    Ok(Spawned { pid: child.id(), stdin, stdout, stderr })
}

impl Collector {
    /// Its chunks go to `on_chunk`, which may block.
    pub fn watch(
        Spawned { pid, stdin, stdout, stderr }: Spawned,
        on_chunk: ChunkHandler,
        events: &Sender<Event>,
    ) -> Self {
        let clock_ahead_ns = Arc::<AtomicI64>::default();
        let (last_words_sender, last_words) = channel();
        let (events, stderr_events, ahead) = (events.clone(), events.clone(), clock_ahead_ns.clone());
        thread::spawn(move || last_words_sender.send(watch_stderr(stderr, &stderr_events)));
        thread::spawn(move || {
            events.send(Event::Collector(relay(stdout, on_chunk, &ahead, &last_words, &events)))
        });
        Self { pid, stdin, clock_ahead_ns }
    }

    /// A collector that has gone is noticed by its stdout.
    pub fn send(&mut self, message: &ToCollector) {
        send(&self.stdin, message).ok_or_log("write to the collector");
    }

    pub fn give_password(&mut self, password: &str) {
        self.stdin.write_all(format!("{password}\n").as_bytes()).ok_or_log("answer sudo");
    }

    pub fn correct_clock(&self, ahead_ns: i64) {
        self.clock_ahead_ns.store(ahead_ns, Ordering::SeqCst);
    }
}

fn watch_stderr(mut stderr: PipeReader, events: &Sender<Event>) -> String {
    let (mut tail, mut buffer) = (Vec::new(), [0; 1024]);
    while let Ok(length @ 1..) = stderr.read(&mut buffer) {
        keep_tail(&mut tail, &buffer[..length]);
        for (sign, event) in
            [(PASSWORD_PROMPT, CollectorEvent::NeedPassword), (GREETING, CollectorEvent::Running)]
        {
            if let Some(at) = tail.windows(sign.len()).position(|window| window == sign.as_bytes()) {
                tail.drain(..at + sign.len());
                let _ = events.send(Event::Collector(event));
            }
        }
    }
    String::from_utf8_lossy(&tail).trim().to_owned()
}

/// Passes on all that the collector says, and returns its last event.
fn relay(
    stdout: PipeReader,
    mut on_chunk: ChunkHandler,
    clock_ahead_ns: &AtomicI64,
    last_words: &Receiver<String>,
    events: &Sender<Event>,
) -> CollectorEvent {
    let mut stdout = BufReader::with_capacity(64 << 10, stdout);
    let mut storing = true;
    loop {
        let event = match receive(&mut stdout) {
            Ok(FromCollector::Chunk(_)) if !storing => continue,
            Ok(FromCollector::Chunk(chunk)) => {
                let stored =
                    on_hosts_clock(chunk, clock_ahead_ns.load(Ordering::SeqCst)).and_then(&mut on_chunk);
                let Err(error) = stored else { continue };
                storing = false;
                CollectorEvent::NotStored(error)
            }
            Ok(FromCollector::Log(line)) => {
                farprof_log::forward(line);
                continue;
            }
            Ok(last @ (FromCollector::Done | FromCollector::Failed(_))) => return CollectorEvent::Said(last),
            Ok(message) => CollectorEvent::Said(message),
            // The symbolizer may hold stderr open a little longer.
            Err(error) => {
                info!("the collector has gone without a last message: {error}");
                return CollectorEvent::Vanished(
                    last_words.recv_timeout(Duration::from_secs(2)).unwrap_or_default(),
                );
            }
        };
        let _ = events.send(Event::Collector(event));
    }
}

fn on_hosts_clock(chunk: SealedChunk, ahead_ns: i64) -> io::Result<SealedChunk> {
    let parsed = chunk.parse().map_err(invalid)?;
    if ahead_ns == 0 || parsed.segment != RUN_SEGMENT {
        return Ok(chunk);
    }
    let mut records = records_of(&parsed)?;
    for record in &mut records {
        if let Record::Started { unix_ns } = record {
            *unix_ns = unix_ns.saturating_sub_signed(ahead_ns);
        }
    }
    Ok(Record::seal(RUN_SEGMENT, &records))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fast_clock_is_set_back() {
        let records =
            |unix_ns| Record::seal(RUN_SEGMENT, &[Record::Started { unix_ns }, Record::End { time: 5 }]);
        assert_eq!(on_hosts_clock(records(1000), 300).unwrap(), records(700));
    }
}
