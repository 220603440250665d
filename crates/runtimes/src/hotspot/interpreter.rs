//! HotSpot's interpreter, which it generates at start-up as a series of codelets: one for each bytecode, and
//! some to enter a method or return to one.

use super::cpu::CPU;
use super::structs::Structs;
use crate::memory::{number_at, read_c_string, read_vec, read_word, word_at};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Codelet {
    /// Enters a method. Its frame starts with the instruction at `frame_start`, if it builds one.
    Entry {
        frame_start: Option<u64>,
        takes_monitor: bool,
    },
    /// Calls a method.
    Invoke,
    /// Methods return here.
    Return,
    MonitorEnter,
    Other,
}

pub struct Layout {
    queue: u64,
    buffer: u64,
    used: u64,
    size: usize,
    description: usize,
}

impl Layout {
    pub fn new(structs: &Structs) -> Option<Self> {
        Some(Self {
            queue: structs.field("AbstractInterpreter::_code")?,
            buffer: structs.field("StubQueue::_stub_buffer")?,
            used: structs.field("StubQueue::_queue_end")?,
            size: structs.offset("InterpreterCodelet::_size")?,
            description: structs.offset("InterpreterCodelet::_description")?,
        })
    }

    pub fn read(&self, pid: u32) -> Option<Interpreter> {
        let queue = read_word(pid, self.queue)?;
        let start = read_word(pid, queue.wrapping_add(self.buffer))?;
        let code = read_vec(pid, start, u64::from(read_word(pid, queue.wrapping_add(self.used))? as u32))?;
        let (mut codelets, mut rest) = (Vec::new(), &code[..]);
        while !rest.is_empty() {
            let address = start + (code.len() - rest.len()) as u64;
            let own =
                rest.split_off(..number_at(rest, self.size, 4) as usize).filter(|own| !own.is_empty())?;
            let description = read_c_string::<128>(pid, word_at(own, self.description)).unwrap_or_default();
            let codelet = match description.as_str() {
                entry if entry.starts_with("method entry") => Codelet::Entry {
                    frame_start: (CPU.interpreter_frame_start)(own).map(|offset| address + offset as u64),
                    takes_monitor: entry.contains("zerolocals_synchronized"),
                },
                other if other.contains("return entry") || other.contains("deoptimization") => {
                    Codelet::Return
                }
                other if other.contains("invoke") => Codelet::Invoke,
                "monitorenter" => Codelet::MonitorEnter,
                _ => Codelet::Other,
            };
            codelets.push((address, codelet));
        }
        Some(Interpreter { codelets })
    }
}

pub struct Interpreter {
    /// By their starts.
    codelets: Vec<(u64, Codelet)>,
}

impl Interpreter {
    pub fn codelet(&self, address: u64) -> Codelet {
        let before = self.codelets.partition_point(|(start, _)| *start <= address);
        self.codelets[..before].last().map_or(Codelet::Other, |(_, codelet)| *codelet)
    }
}
