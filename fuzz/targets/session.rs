//! What one of farprof's processes reads from another: fences, frames, messages and credit.
#![no_main]

use std::io::{self, Cursor, Write};

use farprof_fuzz::{sow, stored};
use farprof_session::Link;
use farprof_wire::collector::{FromCollector, ToCollector};
use farprof_wire::fence::{Fenced, Unfenced};
use farprof_wire::link::{receive, send};
use farprof_wire::session::*;

fn seeds() -> [Vec<u8>; 2] {
    let result = stored("farprof").swap_remove(0);
    let mut frames = Vec::new();
    for packet in [
        Packet::Message(FromSupervisor::Began),
        Packet::Heartbeat,
        Packet::Data(Stream::Profile, result[..200].to_vec()),
        Packet::Credit(Stream::Stdin, 7),
        Packet::End(Stream::Profile),
        Packet::Message(FromSupervisor::Finished(Outcome::default())),
    ] {
        send(&mut frames, &packet).unwrap();
    }
    let mut fenced = Fenced(b"Welcome!".to_vec());
    fenced.write_all(&frames).unwrap();
    [frames, fenced.0]
}

fn receive_as<Message: serde::de::DeserializeOwned>(bytes: &[u8]) {
    let _ = receive::<Message>(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat()[..]);
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    receive_as::<Request>(bytes);
    receive_as::<ToSupervisor>(bytes);
    receive_as::<FromSupervisor>(bytes);
    receive_as::<ToCollector>(bytes);
    receive_as::<FromCollector>(bytes);
    let _ = io::copy(&mut Unfenced::new(bytes), &mut io::sink());

    let (sender, messages) = std::sync::mpsc::channel::<io::Result<FromSupervisor>>();
    let deliver = move |message| drop(sender.send(message));
    let link = Link::<ToSupervisor>::open(Cursor::new(bytes.to_vec()), io::sink(), deliver);
    let _ = io::copy(&mut link.reader(Stream::Profile), &mut io::sink());
    assert!(messages.iter().last().is_some_and(|last| last.is_err()));
    link.abandon();
});

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], size: usize, max_size: usize, seed: u32| {
    farprof_fuzz::numbers::mutate(bytes, size, max_size, seed)
});
