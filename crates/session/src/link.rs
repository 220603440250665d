//! Carries messages and several byte streams over one pipe.
//!
//! Invariants: sending a message never blocks, and messages overtake queued data. A stream's
//! writer waits only for that stream's reader. At most one window of each stream is held.

use std::collections::VecDeque;
use std::io::{self, BufReader, Read, Write};
use std::marker::PhantomData;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use farprof_log::Logged;
use farprof_wire::link::{receive, send};
use farprof_wire::session::{Packet, Stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lock;

/// Fills a link of 80 Mbit/s with a round trip of 50 ms.
const WINDOW_BYTES: usize = 512 << 10;
/// The most data that a message has to wait behind.
const PACKET_BYTES: usize = 32 << 10;
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A link that stays silent for this long is dead.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Flow {
    /// Bytes that we sent, and have had no credit for.
    in_flight: usize,
    refused: bool,
    received: VecDeque<u8>,
    /// Bytes that we read, and have given no credit for.
    taken: usize,
    ended: bool,
}

#[derive(Default)]
struct State {
    urgent: VecDeque<Vec<u8>>,
    data: VecDeque<Vec<u8>>,
    flows: [Flow; Stream::COUNT],
    /// `None` while we are not listening, since silence then says nothing of the other side.
    listening_since: Option<Instant>,
    closing: bool,
    sending_over: bool,
    receiving_over: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    queued: Condvar,
    sending_over: Condvar,
    flow_changed: [Condvar; Stream::COUNT],
}

fn encode(packet: &Packet<impl Serialize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    // An oversized message writes nothing. None of ours comes near the limit.
    let _ = send(&mut bytes, packet);
    bytes
}

impl Shared {
    fn queue(&self, state: &mut State, packet: &Packet<impl Serialize>) {
        if !state.sending_over {
            let in_order = matches!(packet, Packet::Data(..) | Packet::End(_));
            if in_order { &mut state.data } else { &mut state.urgent }.push_back(encode(packet));
            self.queued.notify_one();
        }
    }

    fn wait_for_flow(
        &self,
        stream: Stream,
        waiting: impl Fn(&State, &Flow) -> bool,
    ) -> MutexGuard<'_, State> {
        self.flow_changed[stream as usize]
            .wait_while(lock(&self.state), |state| waiting(state, &state.flows[stream as usize]))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn end(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.flow_changed.iter().chain([&self.queued, &self.sending_over]).for_each(Condvar::notify_all);
    }

    fn send_all(&self, mut to: impl Write) -> io::Result<()> {
        loop {
            let idle = |state: &mut State| state.urgent.is_empty() && state.data.is_empty() && !state.closing;
            let waited = self.queued.wait_timeout_while(lock(&self.state), HEARTBEAT, idle);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let bytes = match state.urgent.pop_front().or_else(|| state.data.pop_front()) {
                Some(bytes) => bytes,
                None if state.closing => return Ok(()),
                None => encode(&Packet::<()>::Heartbeat),
            };
            drop(state);
            to.write_all(&bytes)?;
            to.flush()?;
        }
    }

    /// Takes in packets up to the next message.
    fn receive_message<M: DeserializeOwned>(&self, mut from: impl Read) -> io::Result<M> {
        lock(&self.state).listening_since = Some(Instant::now());
        loop {
            let packet = receive(&mut from)?;
            let mut state = lock(&self.state);
            state.listening_since = Some(Instant::now());
            let stream = match &packet {
                Packet::Data(stream, _)
                | Packet::End(stream)
                | Packet::Credit(stream, _)
                | Packet::Refuse(stream) => *stream as usize,
                Packet::Heartbeat | Packet::Message(_) => 0,
            };
            let flow = &mut state.flows[stream];
            match packet {
                Packet::Heartbeat => continue,
                Packet::Message(message) => {
                    state.listening_since = None;
                    return Ok(message);
                }
                Packet::Data(_, bytes) if flow.received.len() + bytes.len() > WINDOW_BYTES => {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "more data came than was asked for",
                    ));
                }
                Packet::Data(_, bytes) => flow.received.extend(bytes),
                Packet::End(_) => flow.ended = true,
                Packet::Credit(_, bytes) => flow.in_flight = flow.in_flight.saturating_sub(bytes as usize),
                Packet::Refuse(_) => flow.refused = true,
            }
            self.flow_changed[stream].notify_all();
        }
    }
}

/// One end of a link, which sends messages of type `M`.
pub struct Link<M> {
    shared: Arc<Shared>,
    sends: PhantomData<fn(M)>,
}

impl<M> Clone for Link<M> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), sends: PhantomData }
    }
}

impl<M: Serialize> Link<M> {
    /// Starts the link's two threads. `deliver` gets each message, and last the error that ended
    /// the link: `UnexpectedEof` when the other side closed it.
    pub fn open<In: DeserializeOwned>(
        from: impl Read + Send + 'static,
        to: impl Write + Send + 'static,
        mut deliver: impl FnMut(io::Result<In>) + Send + 'static,
    ) -> Self {
        let shared = Arc::<Shared>::default();
        let (sender, receiver) = (shared.clone(), shared.clone());
        thread::spawn(move || {
            // The receiving thread reports a broken link, after the messages that came before it.
            sender.send_all(to).ok_or_log("write to the link");
            sender.end(|state| state.sending_over = true);
        });
        thread::spawn(move || {
            let mut from = BufReader::with_capacity(2 * PACKET_BYTES, from);
            let error = loop {
                match receiver.receive_message(&mut from) {
                    Ok(message) => deliver(Ok(message)),
                    Err(error) => break error,
                }
            };
            receiver.end(|state| state.receiving_over = true);
            deliver(Err(error));
        });
        Self { shared, sends: PhantomData }
    }

    pub fn send(&self, message: M) {
        self.shared.queue(&mut lock(&self.shared.state), &Packet::Message(message));
    }

    /// How many messages wait for the pipe.
    pub fn backlog(&self) -> usize {
        lock(&self.shared.state).urgent.len()
    }

    /// The one writer of `stream`. Dropping it ends the stream.
    pub fn writer(&self, stream: Stream) -> StreamWriter {
        StreamWriter { shared: self.shared.clone(), stream }
    }

    /// The one reader of `stream`. Dropping it makes the other side's writes fail.
    pub fn reader(&self, stream: Stream) -> StreamReader {
        StreamReader { shared: self.shared.clone(), stream }
    }

    /// When the link counts as dead, unless something arrives first.
    pub fn dead_at(&self) -> Instant {
        lock(&self.shared.state).listening_since.unwrap_or_else(Instant::now) + SILENCE_LIMIT
    }

    /// Gives the link up: its streams' readers and writers stop waiting.
    pub fn abandon(&self) {
        self.shared.end(|state| (state.closing, state.receiving_over) = (true, true));
    }

    /// Sends what is queued, for as long as the other side is alive, then closes the pipe.
    pub fn close(&self) {
        self.shared.end(|state| state.closing = true);
        while let Some(left) = self.dead_at().checked_duration_since(Instant::now()) {
            let busy = |state: &mut State| !state.sending_over && !state.receiving_over;
            let waited = self.shared.sending_over.wait_timeout_while(lock(&self.shared.state), left, busy);
            if !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
                break;
            }
        }
    }
}

pub struct StreamWriter {
    shared: Arc<Shared>,
    stream: Stream,
}

impl Write for StreamWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let broken = |state: &State, flow: &Flow| flow.refused || state.sending_over || state.receiving_over;
        let mut state = self
            .shared
            .wait_for_flow(self.stream, |state, flow| flow.in_flight == WINDOW_BYTES && !broken(state, flow));
        if broken(&state, &state.flows[self.stream as usize]) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let flow = &mut state.flows[self.stream as usize];
        let length = bytes.len().min(PACKET_BYTES).min(WINDOW_BYTES - flow.in_flight);
        flow.in_flight += length;
        self.shared.queue(&mut state, &Packet::<()>::Data(self.stream, bytes[..length].to_vec()));
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for StreamWriter {
    fn drop(&mut self) {
        self.shared.queue(&mut lock(&self.shared.state), &Packet::<()>::End(self.stream));
    }
}

/// Gives all that arrived before the link broke, then `UnexpectedEof`.
pub struct StreamReader {
    shared: Arc<Shared>,
    stream: Stream,
}

impl Read for StreamReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.shared.wait_for_flow(self.stream, |state, flow| {
            flow.received.is_empty() && !flow.ended && !state.receiving_over
        });
        let flow = &mut state.flows[self.stream as usize];
        if flow.received.is_empty() && !flow.ended {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let length = flow.received.read(buffer)?;
        flow.taken += length;
        if flow.taken >= WINDOW_BYTES / 8 {
            let credit = Packet::<()>::Credit(self.stream, std::mem::take(&mut flow.taken) as u32);
            self.shared.queue(&mut state, &credit);
        }
        Ok(length)
    }
}

impl Drop for StreamReader {
    fn drop(&mut self) {
        self.shared.queue(&mut lock(&self.shared.state), &Packet::<()>::Refuse(self.stream));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    type End = (Link<u32>, Receiver<io::Result<u32>>);

    fn open(from: io::PipeReader, to: io::PipeWriter) -> End {
        let (sender, messages) = channel();
        (Link::open(from, to, move |message| drop(sender.send(message))), messages)
    }

    fn pair() -> (End, End) {
        let ((near_in, far_out), (far_in, near_out)) = (io::pipe().unwrap(), io::pipe().unwrap());
        (open(near_in, near_out), open(far_in, far_out))
    }

    #[test]
    fn an_unread_stream_holds_up_only_its_own_writer() {
        let ((near, _), (far, messages)) = pair();
        let mut unread = near.writer(Stream::Stdout);
        let stalled = thread::spawn(move || unread.write_all(&[0; 2 * WINDOW_BYTES]));

        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<u8> = (0..3 * WINDOW_BYTES).map(|_| random.u8(..)).collect();
        let (mut writer, mut received) = (near.writer(Stream::Profile), Vec::new());
        thread::scope(|scope| {
            let mut rest = &sent[..];
            scope.spawn(move || {
                while !rest.is_empty() {
                    rest = &rest[writer.write(&rest[..random.usize(1..100_000).min(rest.len())]).unwrap()..];
                }
            });
            far.reader(Stream::Profile).read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
        near.send(7);
        assert_eq!(messages.recv().unwrap().unwrap(), 7);

        assert!(!stalled.is_finished());
        drop(far.reader(Stream::Stdout));
        assert_eq!(stalled.join().unwrap().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }

    #[test]
    fn a_broken_link_yields_its_data_and_is_no_clean_end() {
        let ((near, _), (far, _messages)) = pair();
        let mut writer = near.writer(Stream::Profile);
        writer.write_all(b"kept").unwrap();
        near.close();
        let mut received = Vec::new();
        assert!(far.reader(Stream::Profile).read_to_end(&mut received).is_err());
        assert_eq!(received, b"kept");
    }

    #[test]
    fn data_beyond_the_credit_ends_the_link() {
        let ((from, mut peer), (_unread, to)) = (io::pipe().unwrap(), io::pipe().unwrap());
        let (_link, messages) = open(from, to);
        send(&mut peer, &Packet::<u32>::Data(Stream::Stdout, vec![0; WINDOW_BYTES + 1])).unwrap();
        assert_eq!(messages.recv().unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
