//! perf.data. This reads the container and puts the records in order; `capture` decodes and unwinds them.

mod arch;
mod compressed;
mod container;
mod events;
mod features;
mod replay;

use std::io::Write;

use farprof_capture::perf::Record;

use self::container::Container;
use crate::binaries::{Binaries, KERNEL};
use crate::input::spool;
use crate::origin::ThisMachine;
use crate::output::Output;
use crate::{Error, Import, Imported, Input, Origin, Result};

const MAGIC: &[u8] = b"PERFILE2";
/// Written by a big-endian machine, or by a perf from before 2012.
const OTHER_MAGICS: [&[u8]; 2] = [b"2ELIFREP", b"PERFFILE"];

pub fn has_magic(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) || OTHER_MAGICS.iter().any(|magic| bytes.starts_with(magic))
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    array(bytes, at).map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    array(bytes, at).map(u64::from_le_bytes)
}

/// The record that `bytes` start with, if all of it is there.
fn first_record(bytes: &[u8]) -> Option<&[u8]> {
    bytes.get(..farprof_capture::perf::Record::length(bytes.first_chunk()?))
}

fn text(padded: &[u8]) -> &[u8] {
    padded.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// One of the kernel's records.
#[derive(Clone, Copy)]
struct Entry<'a> {
    time: u64,
    /// `None` for a sample of no listed event.
    event: Option<u32>,
    bytes: &'a [u8],
}

/// perf writes each CPU's records in batches. One without a time stays after the one before it.
fn in_order<'a>(container: &mut Container<'a>) -> Vec<Entry<'a>> {
    let (events, mut time) = (&container.events, 0);
    let entries = std::mem::take(&mut container.records).into_iter().map(|bytes| {
        let event = events.of(bytes);
        let own = event.and_then(|event| Record::time(&events.list[event].layout, bytes));
        time = own.filter(|time| *time != u64::MAX).unwrap_or(time);
        Entry { time, event: event.map(|event| event as u32), bytes }
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|entry| entry.time);
    entries
}

pub fn import(mut import: Import, input: &Input, out: &mut dyn Write) -> Result<Imported> {
    if !input.bytes().starts_with(MAGIC) {
        return Err(Error::Unreadable(
            "it is a perf.data from a big-endian machine, or from before 2012\n\
             Import the output of `perf script | inferno-collapse-perf` instead."
                .into(),
        ));
    }
    let mut unpacked = Vec::new();
    let mut container = Container::read(input.bytes())?;
    input.parts.iter().for_each(|part| container.add_records(part));
    let mut is_whole = !input.is_cut;
    for pieces in std::mem::take(&mut container.compressed) {
        unpacked.push(spool(|out| compressed::unpack(&pieces, out).map(|whole| is_whole &= whole))?);
    }
    unpacked.iter().for_each(|records| container.add_records(records));
    if container.events.are_too_many() {
        return Err(Error::too_many_metrics());
    }
    let entries = in_order(&mut container);

    let Container { mut events, features, cut, has_hardware_trace, .. } = container;
    if features.event_names.len() == events.list.len() {
        let names = events.list.iter_mut().zip(&features.event_names).filter(|(_, name)| !name.is_empty());
        names.for_each(|(event, name)| event.name.clone_from(name));
    }
    let mut output = Output::start(&import, &features.machine.hostname, out)?;
    if let Some(place) = cut.or((!is_whole).then(|| "before its end".into())) {
        output.cut_off(&place);
    }
    if has_hardware_trace {
        output.warn(
            "Its hardware trace was left out. To turn that into samples, run `perf inject --itrace` first.",
        );
    }
    let kernel_id = features.build_ids.get(KERNEL.as_bytes()).copied();
    let mut this_machine = ThisMachine::if_it_made(&features.machine, kernel_id, input.written);
    let origin: Option<&mut dyn Origin> = match import.origin.take() {
        Some(origin) => Some(origin),
        None => this_machine.as_mut().map(|machine| machine as _),
    };
    let mut binaries = Binaries::new(&import, origin);
    binaries.build_ids.extend(&features.build_ids);
    replay::replay(&entries, &events, &features, binaries, output)
}
