//! Queues messages for the supervisor, so that a slow link never keeps us from the rings.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
use farprof_log::{Line, MAX_QUEUED_LINES, Outlet};
use farprof_wire::collector::FromCollector;
use farprof_wire::link;

/// Past this, samples are shed. Definitions and names follow samples, so they stop growing too.
const CONGESTED_BYTES: usize = 2 << 20;
/// A backlog up to this size is normal: a busy machine produces less in a second.
const USUAL_BYTES: usize = 512 << 10;

#[derive(Clone)]
pub struct Output {
    queue: mpsc::Sender<FromCollector>,
    queued_bytes: Arc<AtomicUsize>,
    /// The debug log has a limit of its own, so that it never causes samples to be shed.
    queued_lines: Arc<AtomicUsize>,
}

pub struct Writer(JoinHandle<std::io::Result<()>>);

fn size_of(message: &FromCollector) -> usize {
    if let FromCollector::Chunk(chunk) = message { chunk.0.len() } else { 0 }
}

impl Output {
    pub fn start(mut pipe: impl Write + Send + 'static) -> Result<(Self, Writer)> {
        let (queue, queued) = mpsc::channel();
        let output = Self { queue, queued_bytes: Arc::default(), queued_lines: Arc::default() };
        let (queued_bytes, queued_lines) = (output.queued_bytes.clone(), output.queued_lines.clone());
        let writer = std::thread::Builder::new().spawn(move || {
            for message in queued {
                link::send(&mut pipe, &message)?;
                queued_bytes.fetch_sub(size_of(&message), Ordering::Relaxed);
                if let FromCollector::Log(_) = message {
                    queued_lines.fetch_sub(1, Ordering::Relaxed);
                }
                if matches!(message, FromCollector::Done | FromCollector::Failed(_)) {
                    break;
                }
            }
            Ok(())
        })?;
        Ok((output, Writer(writer)))
    }

    pub fn send(&self, message: FromCollector) {
        self.queued_bytes.fetch_add(size_of(&message), Ordering::Relaxed);
        // If the supervisor is gone, the end of our stdin says so.
        let _ = self.queue.send(message);
    }

    /// The bytes that wait for the link, beyond the usual.
    pub fn backlog(&self) -> usize {
        self.queued_bytes.load(Ordering::Relaxed).saturating_sub(USUAL_BYTES)
    }

    pub fn is_congested(&self) -> bool {
        self.backlog() > (CONGESTED_BYTES - USUAL_BYTES) >> farprof_sys::table_halvings()
    }
}

impl Outlet for Output {
    fn has_room(&self) -> bool {
        self.queued_lines.load(Ordering::Relaxed) < MAX_QUEUED_LINES
    }

    fn send(&self, line: Line) {
        self.queued_lines.fetch_add(1, Ordering::Relaxed);
        Output::send(self, FromCollector::Log(line));
    }
}

impl Writer {
    /// Waits until `Done` or `Failed` is written.
    pub fn wait(self) -> Result<()> {
        Ok(self.0.join().map_err(|_| anyhow!("the collector's writer failed"))??)
    }
}

#[cfg(test)]
mod tests {
    use farprof_log::{MAX_LINE_BYTES, Process};

    use super::*;

    #[test]
    fn a_stalled_link_holds_few_lines_and_sheds_no_samples_for_them() {
        let (mut stalled, pipe) = std::io::pipe().unwrap();
        let (output, writer) = Output::start(pipe).unwrap();
        let mut sent = 0;
        while output.has_room() {
            Outlet::send(&output, farprof_log::line(Process::Collector, "x".repeat(MAX_LINE_BYTES)));
            sent += 1;
            assert!(sent < 4 * MAX_QUEUED_LINES);
        }
        assert_eq!(output.backlog(), 0);
        output.send(FromCollector::Done);
        while link::receive::<FromCollector>(&mut stalled).unwrap() != FromCollector::Done {
            sent -= 1;
        }
        writer.wait().unwrap();
        assert!(sent == 0 && output.has_room());
    }
}
