//! Queues messages for the supervisor, so that a slow link never keeps us from the rings.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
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
}

pub struct Writer(JoinHandle<std::io::Result<()>>);

fn size_of(message: &FromCollector) -> usize {
    if let FromCollector::Chunk(chunk) = message { chunk.0.len() } else { 0 }
}

impl Output {
    pub fn start(mut pipe: impl Write + Send + 'static) -> Result<(Self, Writer)> {
        let (queue, queued) = mpsc::channel();
        let output = Self { queue, queued_bytes: Arc::default() };
        let queued_bytes = output.queued_bytes.clone();
        let writer = std::thread::Builder::new().spawn(move || {
            for message in queued {
                link::send(&mut pipe, &message)?;
                queued_bytes.fetch_sub(size_of(&message), Ordering::Relaxed);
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
        self.queued_bytes.load(Ordering::Relaxed) > CONGESTED_BYTES
    }
}

impl Writer {
    /// Waits until `Done` or `Failed` is written.
    pub fn wait(self) -> Result<()> {
        Ok(self.0.join().map_err(|_| anyhow!("the collector's writer failed"))??)
    }
}
