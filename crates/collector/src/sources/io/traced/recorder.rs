//! Turns the system calls of stopped threads into rows.

use std::rc::Rc;

use farprof_capture::{Moment, Unwound};
use farprof_sys::arch;
use farprof_sys::memory::{ThreadMemory, read_process};
use farprof_sys::ptrace::RegisterSet;
use farprof_unwind::{Arch, Registers};
use rustc_hash::FxHashMap;

use super::super::calls::{Amount, Call, MAX_MESSAGES, MESSAGE_BYTES, MESSAGE_LENGTH_AT, Op};
use super::super::objects::{Descriptors, NO_OBJECT};
use super::super::rows::{Kind, Rows, Stack, What, mark_incomplete};
use super::account::Account;
use super::rings::{Request, Rings};
use crate::sink::Sink;

/// A system call that a thread is in.
pub struct Entered {
    pub number: libc::c_long,
    pub arguments: [u64; 6],
    /// For one that moves data: what it is, and the names of its descriptor and of its source.
    io: Option<(Call, [Rc<str>; 2])>,
    start: u64,
}

impl Entered {
    pub fn new(number: libc::c_long, arguments: [u64; 6]) -> Self {
        Self { number, arguments, io: None, start: 0 }
    }

    /// Whether an interruption could make it return with part of its data moved.
    pub fn can_be_cut_short(&self) -> bool {
        let waits_for_all = |flags: usize| self.arguments[flags] & libc::MSG_WAITALL as u64 != 0;
        match self.number {
            libc::SYS_recvfrom => waits_for_all(3),
            libc::SYS_recvmsg => waits_for_all(2),
            _ => self.io.as_ref().is_some_and(|(call, _)| matches!(call.op, Op::Write | Op::Splice)),
        }
    }
}

pub struct Recorder {
    pub rows: Rows,
    pub paused: bool,
    descriptors: Descriptors,
    rings: FxHashMap<u32, Rings>,
}

impl Recorder {
    pub fn new(paused: bool, sink: &mut Sink) -> Self {
        Self {
            rows: Rows::new(sink),
            paused,
            descriptors: Descriptors::default(),
            rings: FxHashMap::default(),
        }
    }

    /// Its process has ended, or has loaded a new program.
    pub fn forget(&mut self, pid: u32) {
        self.rings.remove(&pid);
    }

    /// Writes what the account has gained outside the calls that were seen. Returns whether it could be read.
    pub fn settle(&mut self, account: &mut Account, at: Moment, sink: &mut Sink) -> bool {
        let is_readable = account.read();
        for (op, sums) in account.take_rest().into_iter().filter(|_| !self.paused) {
            self.rows.write_unseen(at, op, sums, sink);
        }
        is_readable
    }

    pub fn enter(
        &mut self,
        entered: &mut Entered,
        account: &mut Account,
        set: &RegisterSet,
        at: Moment,
        sink: &mut Sink,
    ) {
        self.collect_completions(at, sink);
        let is_followed =
            entered.number == libc::SYS_io_uring_enter && self.submit(entered, set, at, sink).is_some();
        let call = Call::numbered(entered.number).filter(|call| call.op != Op::Remap && !is_followed);
        entered.io = call.map(|call| {
            self.settle(account, at, sink);
            let mut name =
                |place: usize| self.descriptors.name(at.pid, at.tid, entered.arguments[place] as i32);
            (
                call,
                [call.descriptor, call.source].map(|place| place.map_or_else(|| NO_OBJECT.into(), &mut name)),
            )
        });
        entered.start = sink.now();
    }

    pub fn leave(
        &mut self,
        entered: &Entered,
        account: &mut Account,
        set: &RegisterSet,
        at: Moment,
        sink: &mut Sink,
    ) {
        let (&Entered { number, arguments, .. }, Moment { pid, tid, .. }) = (entered, at);
        let result = u64::try_from(set.signed(arch::RESULT)).ok();
        if number == libc::SYS_io_uring_setup {
            self.rings.entry(pid).or_default();
        }
        if let Some((rings, result)) = self.rings.get_mut(&pid).zip(result) {
            rings.observe(tid, number, arguments, result, |number| self.descriptors.name(pid, tid, number));
        }
        if number == libc::SYS_io_uring_enter {
            self.collect_completions(at, sink);
        }
        let Some((call, [object, source])) = &entered.io else { return };
        account.read();
        let fetched = call.source.map(|_| account.take_call(Op::Read));
        let storage = account.take_call(call.op);
        if self.paused {
            return;
        }
        let bytes = match call.amount {
            Amount::Nothing => 0,
            Amount::Result => result.unwrap_or(0),
            Amount::Messages => bytes_of_messages(tid, arguments[1], result.unwrap_or(0) as usize),
        };
        let (stack, time) = (unwind(set, at, sink), at.time.saturating_sub(entered.start));
        if let Some(fetched) = fetched {
            let what = What { op: Op::Read, object: Some(source), kind: Kind::Source };
            self.rows.write(at, what, Stack::Own(&stack), [bytes, 1, 0, fetched], sink);
        }
        let what = What { op: call.op, object: Some(object), kind: Kind::call_that_took(time) };
        self.rows.write(at, what, Stack::Own(&stack), [bytes, 1, time, storage], sink);
        if call.op == Op::Submit {
            say_unfollowed(at, sink);
        }
    }

    fn submit(&mut self, entered: &Entered, set: &RegisterSet, at: Moment, sink: &mut Sink) -> Option<()> {
        let (rings, mut stack) = (self.rings.get_mut(&at.pid)?, None);
        let outcome = rings.submit(at.tid, entered.arguments, |op, file| Request {
            op,
            object: file.map_or_else(|name| name, |number| self.descriptors.name(at.pid, at.tid, number)),
            tid: at.tid,
            stack: stack.get_or_insert_with(|| Rc::new(unwind(set, at, sink))).clone(),
            start: sink.now(),
        });
        if std::mem::take(&mut rings.was_ambiguous) {
            let text = "Requests of io_uring shared their user_data, so some may have each other's bytes. \
                        BPF tells them apart: add --sudo.";
            sink.warn_of_detail(text.to_owned());
        }
        outcome
    }

    fn collect_completions(&mut self, at: Moment, sink: &mut Sink) {
        let Some(rings) = self.rings.get_mut(&at.pid) else { return };
        let outcome = rings.collect(at.tid, |Request { op, object, tid, start, stack }, bytes| {
            let time = at.time.saturating_sub(*start);
            let what = What { op: *op, object: Some(object), kind: Kind::call_that_took(time) };
            if !self.paused {
                self.rows.write(
                    Moment { tid: *tid, ..at },
                    what,
                    Stack::Own(stack),
                    [bytes, 1, time, 0],
                    sink,
                );
            }
        });
        if outcome.is_none() && !self.paused {
            say_unfollowed(at, sink);
        }
    }
}

fn say_unfollowed(at: Moment, sink: &mut Sink) {
    let text = "Some asynchronous requests count only as io-op=submit, with no files or bytes: Linux AIO, or \
                an io_uring that the kernel polls or that was set up earlier. BPF follows such a ring: add --sudo.";
    mark_incomplete(at, text.to_owned(), sink);
}

fn unwind(set: &RegisterSet, at: Moment, sink: &mut Sink) -> Unwound {
    let mut registers = Registers::default();
    for number in 0..=Arch::NATIVE.program_counter() {
        registers.set(number, Some(set.get(arch::place_of(number))));
    }
    sink.unwind_still(at.pid, at.tid, &registers, &mut ThreadMemory::new(at.tid)).clone()
}

fn bytes_of_messages(tid: u32, address: u64, count: usize) -> u64 {
    let mut headers = vec![0; count.min(MAX_MESSAGES) * MESSAGE_BYTES];
    let _ = read_process(tid, address, &mut headers);
    let lengths =
        headers.chunks(MESSAGE_BYTES).filter_map(|header| header[MESSAGE_LENGTH_AT..].first_chunk());
    lengths.map(|length| u64::from(u32::from_ne_bytes(*length))).sum()
}
