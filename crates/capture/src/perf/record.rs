//! One record of any type.

use farprof_elf::{FileOffset, ProcessAddr};

use super::{Fields, Layout, PerfSample, fields, read_fields};
use crate::{FileIdentity, MappedFile, Moment, TaskEvent};

const MMAP: u32 = 1;
const LOST: u32 = 2;
const COMM: u32 = 3;
const EXIT: u32 = 4;
const THROTTLE: u32 = 5;
const FORK: u32 = 7;
const READ: u32 = 8;
const SAMPLE: u32 = 9;
const MMAP2: u32 = 10;
const LOST_SAMPLES: u32 = 13;
const SWITCH: u32 = 14;
const SWITCH_CPU_WIDE: u32 = 15;

/// Means an exec in `COMM`, a switch away in `SWITCH`, and data in `MMAP`.
const MISC_BIT_13: u16 = 1 << 13;
/// Means still runnable in `SWITCH`, and a build-id in `MMAP2`.
const MISC_BIT_14: u16 = 1 << 14;

#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    /// On the event's own clock. What the record lacks is zero.
    pub at: Moment,
    /// The id of the event, or of the one that it was inherited from.
    pub event_id: u64,
    pub body: Body<'a>,
}

#[derive(Debug, Clone, Copy)]
pub enum Body<'a> {
    Sample(PerfSample<'a>),
    Task(TaskEvent<'a>),
    /// A mapping that is not executable, for an event that asks for those.
    DataMap(TaskEvent<'a>),
    Lost(u64),
    Throttled,
    /// What an inherited event counted in a thread that is ending.
    FinalCount {
        pid: u32,
        tid: u32,
        value: u64,
        running_ns: u64,
    },
    SwitchIn,
    SwitchOut {
        preempted: bool,
    },
    Other,
}

impl<'a> Record<'a> {
    /// The length of the record that starts with `header`.
    pub fn length(header: &[u8; 8]) -> usize {
        u16::from_le_bytes([header[6], header[7]]).into()
    }

    pub fn is_sample(bytes: &[u8]) -> bool {
        Fields(bytes).u32() == Some(SAMPLE)
    }

    /// The time of a whole record, without decoding the rest.
    pub fn time(layout: &Layout, bytes: &[u8]) -> Option<u64> {
        let count = |some: u64| 8 * (layout.sample_type & some).count_ones() as usize;
        let offset = match Fields(bytes).u32()? {
            _ if layout.sample_type & fields::TIME == 0 => return None,
            SAMPLE => 8 + count(fields::IDENTIFIER | fields::IP | fields::TID),
            _ if !layout.sample_id_all => return None,
            _ => bytes
                .len()
                .checked_sub(8 + count(fields::ID | fields::STREAM_ID | fields::CPU | fields::IDENTIFIER))?,
        };
        Fields(bytes.get(offset..)?).u64()
    }

    /// Decodes one whole record, header included. `None` if it is too short for its type.
    pub fn parse(layout: &Layout, bytes: &'a [u8]) -> Option<Self> {
        let mut body = Fields(bytes);
        let (kind, misc) = (body.u32()?, body.u32()? as u16);
        if kind == SAMPLE {
            return PerfSample::parse(layout, misc, body);
        }
        let (at, event_id) = take_trailer(layout, &mut body)?;
        let body = match kind {
            MMAP | MMAP2 if misc & MISC_BIT_13 == 0 => Body::Task(mapping(kind, misc, body)?),
            MMAP | MMAP2 => mapping(kind, misc, body).map_or(Body::Other, Body::DataMap),
            COMM => {
                let (pid, tid, exec) = (body.u32()?, body.u32()?, misc & MISC_BIT_13 != 0);
                Body::Task(TaskEvent::Name { pid, tid, name: body.text(), exec })
            }
            FORK | EXIT => {
                let (pid, parent_pid, tid, parent_tid) = (body.u32()?, body.u32()?, body.u32()?, body.u32()?);
                let fork = TaskEvent::Fork { pid, tid, parent_pid, parent_tid };
                Body::Task(if kind == FORK { fork } else { TaskEvent::Exit { pid, tid } })
            }
            LOST => Body::Lost(body.u64().and(body.u64())?),
            LOST_SAMPLES => Body::Lost(body.u64()?),
            THROTTLE => Body::Throttled,
            READ if layout.read_format & read_fields::GROUP == 0 => {
                let (pid, tid, value) = (body.u32()?, body.u32()?, body.u64()?);
                body.u64_if(layout.read_format & read_fields::TIME_ENABLED != 0)?;
                let running_ns = body.u64_if(layout.read_format & read_fields::TIME_RUNNING != 0)?;
                Body::FinalCount { pid, tid, value, running_ns }
            }
            SWITCH | SWITCH_CPU_WIDE if misc & MISC_BIT_13 == 0 => Body::SwitchIn,
            SWITCH | SWITCH_CPU_WIDE => Body::SwitchOut { preempted: misc & MISC_BIT_14 != 0 },
            _ => Body::Other,
        };
        Some(Self { at, event_id, body })
    }
}

/// Splits off the `sample_id` that ends every record but a sample.
fn take_trailer(layout: &Layout, body: &mut Fields) -> Option<(Moment, u64)> {
    let all = fields::TID | fields::TIME | fields::ID | fields::STREAM_ID | fields::CPU | fields::IDENTIFIER;
    let present = if layout.sample_id_all { layout.sample_type & all } else { 0 };
    let start = body.0.len().checked_sub(8 * present.count_ones() as usize)?;
    let mut trailer = Fields(body.0.split_off(start..)?);
    let mut next = |field: u64| trailer.u64_if(present & field != 0);
    let (task, time, id) = (next(fields::TID)?, next(fields::TIME)?, next(fields::ID)?);
    let (_, cpu, identifier) = (next(fields::STREAM_ID)?, next(fields::CPU)?, next(fields::IDENTIFIER)?);
    Some((Moment { time, pid: task as u32, tid: (task >> 32) as u32, cpu: cpu as u32 }, id.max(identifier)))
}

fn mapping(kind: u32, misc: u16, mut body: Fields) -> Option<TaskEvent> {
    let (pid, _tid) = (body.u32()?, body.u32()?);
    let (start, length, offset) = (ProcessAddr(body.u64()?), body.u64()?, FileOffset(body.u64()?));
    let mut identity = FileIdentity::Unknown;
    if kind == MMAP2 {
        // Twenty-four bytes for the file, then its protection and flags.
        let file = body.bytes(32)?;
        identity = if misc & MISC_BIT_14 != 0 {
            FileIdentity::BuildId(&file[4..4 + usize::from(file[0].min(20))])
        } else {
            FileIdentity::Inode(Fields(&file[8..]).u64()?)
        };
    }
    Some(TaskEvent::Map { pid, mapped: MappedFile { start, length, offset, path: body.text(), identity } })
}
