//! A relay that stands in for the network: it limits the rate, adds delay, counts bytes, and breaks.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// Every connection to one target. Clones share their state.
#[derive(Clone, Default)]
pub struct Link(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    bits_per_second: Option<u64>,
    round_trip: Duration,
    uploaded: u64,
    downloaded: u64,
    cut_at_upload: Option<u64>,
    connections: usize,
    open: Vec<Arc<Connection>>,
}

struct Connection {
    host: UnixStream,
    target: UnixStream,
    hung: AtomicBool,
}

impl Link {
    /// Sets the rate of each direction, and the round trip, from now on.
    pub fn shape(&self, bits_per_second: u64, round_trip: Duration) {
        let mut state = self.state();
        (state.bits_per_second, state.round_trip) = (Some(bits_per_second), round_trip);
    }

    /// Bytes from the host to the target so far, with ssh's own.
    pub fn uploaded(&self) -> u64 {
        self.state().uploaded
    }

    /// Bytes from the target to the host so far, with ssh's own.
    pub fn downloaded(&self) -> u64 {
        self.state().downloaded
    }

    /// How many connections have been made.
    pub fn connections(&self) -> usize {
        self.state().connections
    }

    /// Closes the open connections, so that both sides notice. New ones work.
    pub fn cut(&self) {
        for connection in self.state().open.drain(..) {
            connection.hung.store(false, SeqCst);
            let _ = connection.host.shutdown(Shutdown::Both);
            let _ = connection.target.shutdown(Shutdown::Both);
        }
    }

    /// Cuts the link once, after `bytes` more have gone to the target.
    pub fn cut_after_uploading(&self, bytes: u64) {
        let mut state = self.state();
        state.cut_at_upload = Some(state.uploaded + bytes);
    }

    /// Makes the open connections pass nothing more, not even their end. New ones work.
    pub fn hang(&self) {
        self.state().open.iter().for_each(|connection| connection.hung.store(true, SeqCst));
    }

    /// Ends a [`Self::hang`]: what was held up goes through.
    pub fn recover(&self) {
        self.state().open.iter().for_each(|connection| connection.hung.store(false, SeqCst));
    }

    pub(crate) fn join(&self, host: UnixStream, target: UnixStream) {
        let connection = Arc::new(Connection { host, target, hung: AtomicBool::new(false) });
        let mut state = self.state();
        state.connections += 1;
        state.open.retain(|open| Arc::strong_count(open) > 1);
        state.open.push(connection.clone());
        for upload in [true, false] {
            let (link, connection) = (self.clone(), connection.clone());
            thread::spawn(move || link.relay(&connection, upload));
        }
    }

    fn relay(&self, connection: &Connection, upload: bool) {
        let Connection { host, target, hung } = connection;
        let (mut from, mut to) = if upload { (host, target) } else { (target, host) };
        let wait_while_hung = || {
            while hung.load(SeqCst) {
                thread::sleep(Duration::from_millis(20));
            }
        };
        let (wire, in_flight) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
        thread::scope(|scope| {
            scope.spawn(move || {
                for (arrival, bytes) in in_flight {
                    thread::sleep(arrival.saturating_duration_since(Instant::now()));
                    wait_while_hung();
                    if to.write_all(&bytes).is_err() {
                        let _ = from.shutdown(Shutdown::Read);
                        break;
                    }
                    self.count(bytes.len() as u64, upload);
                }
                wait_while_hung();
                let _ = to.shutdown(Shutdown::Write);
            });
            let (mut buffer, mut busy_until) = ([0; 4096], Instant::now());
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                let (rate, round_trip) = {
                    let state = self.state();
                    (state.bits_per_second, state.round_trip)
                };
                let seconds = rate.map_or(0.0, |rate| length as f64 * 8.0 / rate as f64);
                busy_until = busy_until.max(Instant::now()) + Duration::from_secs_f64(seconds);
                if wire.send((busy_until + round_trip / 2, buffer[..length].into())).is_err() {
                    break;
                }
                // Reading a little ahead keeps the wire full when a sleep runs late.
                thread::sleep(
                    busy_until.saturating_duration_since(Instant::now() + Duration::from_millis(10)),
                );
            }
            drop(wire);
        });
    }

    fn count(&self, bytes: u64, upload: bool) {
        let mut state = self.state();
        *if upload { &mut state.uploaded } else { &mut state.downloaded } += bytes;
        let uploaded = state.uploaded;
        if state.cut_at_upload.take_if(|limit| uploaded >= *limit).is_some() {
            drop(state);
            self.cut();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}
