//! The BPF programs that follow processes, and count their system calls.
//!
//! Invariant: each byte of a thread's own account in the kernel is counted once, for a call that was
//! seen or else as unseen.

use std::io;

use farprof_sys::arch as places;
use farprof_sys::bpf::{Code, Helper, Value, Variable};

use super::super::calls::{Amount, CALL_NUMBERS, MAX_MESSAGES, MESSAGE_BYTES, MESSAGE_LENGTH_AT, Op};
use super::super::rows::{BYTES, COUNT, STORAGE};
use super::maps::*;
use super::naming::Naming;
use super::program::{Program, mix, scratch};
use crate::arch;

/// A thread's state starts with the key of the call that it is in.
pub mod thread {
    /// The object that a copy reads from.
    pub const SOURCE: usize = super::key::WORDS;
    /// The call's entry in the table, or zero between calls.
    pub const CALL: usize = SOURCE + 1;
    pub const START: usize = CALL + 1;
    pub const STACK_POINTER: usize = START + 1;
    pub const ARGUMENTS: usize = STACK_POINTER + 1;
    /// Its account, as far as that has been counted.
    pub const ACCOUNT: usize = ARGUMENTS + 3;
}

/// `struct task_io_accounting` starts with bytes, calls and bytes of storage: each read, then written.
const ACCOUNT_WORDS: usize = 6;
const _: () = assert!(thread::ACCOUNT + ACCOUNT_WORDS == THREAD_WORDS);
const DIRECTIONS: [Op; 2] = [Op::Read, Op::Write];
/// Enough to reach the program's own frames from below the C library's buffering.
const CALLER_WORDS: usize = 40;
/// Of the calls that move no data, one in this many looks at its thread's account. The rest cost next to nothing.
const OTHER_CALLS_A_LOOK: i64 = 16;

fn byte(word: impl Into<Value>, index: i64) -> Value {
    (word.into() >> (8 * index)) & 0xff
}

/// A call's entry in the table, which is zero if it moves no data.
fn entry_of(code: &mut Code, program: &Program, number: Variable) -> Variable {
    let (entry, last) = (code.variable(0), CALL_NUMBERS as i64 - 1);
    code.when(!number.exceeds(last), |code| {
        code.set(entry, (Value::contents(&program.maps.calls) + ((number & last) << 3)).word(0));
    });
    entry
}

/// Copies the thread's account to the scratch memory. A kernel that keeps none leaves zeros there.
fn read_account(code: &mut Code, program: &Program) {
    if let Ok([account, _]) = program.offsets(["task_struct.ioac.rchar", "task_struct.ioac.write_bytes"]) {
        code.block(|code, _| {
            let task = code.call(Helper::Task, []);
            code.copy_words(program.at(scratch::ACCOUNT), task + account, 0..ACCOUNT_WORDS);
        });
    }
}

/// How much a word of the account has grown since it was last counted.
fn growth(program: &Program, state: Variable, word: usize) -> Value {
    program.at(scratch::ACCOUNT).word(word) - state.word(thread::ACCOUNT + word)
}

fn mark_counted(code: &mut Code, program: &Program, state: Variable, words: impl IntoIterator<Item = usize>) {
    for word in words {
        code.store(state, thread::ACCOUNT + word, program.at(scratch::ACCOUNT).word(word));
    }
}

/// Counts what the account has gained outside the calls that are seen.
fn count_unseen(code: &mut Code, program: &Program, task: Variable, state: Variable) {
    read_account(code, program);
    for (side, op) in DIRECTIONS.into_iter().enumerate() {
        let [bytes, calls, storage] = [side, side + 2, side + 4].map(|word| growth(program, state, word));
        code.when((bytes.clone() | calls.clone() | storage.clone()).is_not(0), |code| {
            program.start_record(
                code,
                task,
                program.at(scratch::ZEROS),
                (op as i64 | key::UNSEEN << 8).into(),
            );
            for (metric, value) in [(BYTES, bytes), (COUNT, calls), (STORAGE, storage)] {
                program.set_sum(code, metric, value);
            }
            program.count(code);
            mark_counted(code, program, state, [side, side + 2, side + 4]);
        });
    }
}

/// For `sys_enter(regs, number)`.
pub fn enter(code: &mut Code, program: &Program) -> io::Result<()> {
    let maps = program.maps;
    let number = code.variable(code.context.word(1));
    let call = entry_of(code, program, number);
    code.block(|code, end| {
        code.jump_if(call.is_not(0), end);
        code.jump_if(number.is(libc::SYS_execve), end);
        let count = || program.at(scratch::OTHER_CALLS).word(0);
        code.store(program.at(scratch::OTHER_CALLS), 0, count() + 1);
        code.exit_if((count() & (OTHER_CALLS_A_LOOK - 1)).is_not(0));
    });
    let task = code.call(Helper::TaskIds, []);
    let state = code.lookup(&maps.threads, task);
    code.when(state.is(0), |code| {
        let standing = program.standing(code, task);
        code.exit_if(standing.is(0));
        code.when(standing.is(AWAITS_EXEC as i64), |code| {
            code.exit_if(number.is_not(libc::SYS_execve));
            let [pid, recorded] = code.array([task >> 32, (RECORDED as i64).into()]);
            code.run(Helper::Update, [(&maps.followed).into(), pid.address(), recorded.address(), 0.into()]);
        });
        code.run(
            Helper::Update,
            [(&maps.threads).into(), task.address(), program.at(scratch::ZEROS), 0.into()],
        );
        let new = code.lookup(&maps.threads, task);
        code.when(new.is(0), |code| {
            program.count_overflow(code);
            code.jump(code.end);
        });
        code.set(state, new);
        read_account(code, program);
        mark_counted(code, program, state, 0..ACCOUNT_WORDS);
    });
    code.store(state, thread::CALL, 0);
    count_unseen(code, program, task, state);

    code.exit_if(call.is(0));
    let register = |place: usize| program.at(scratch::REGISTERS).word(place);
    let (place, mask, native) = arch::NATIVE_MODE;
    let wanted = places::ARGUMENTS.into_iter().take(3).chain([place, places::SP, places::PC]);
    code.copy_words(program.at(scratch::REGISTERS), code.context.word(0), wanted.chain(arch::LINK_REGISTER));
    // A 32-bit program numbers its calls differently, so all that it does is unseen.
    code.exit_if((register(place) & mask).is_not(native));
    for (index, place) in places::ARGUMENTS.into_iter().take(3).enumerate() {
        code.store(state, thread::ARGUMENTS + index, register(place));
    }

    let naming = Naming::new(program)?;
    let [files, table, size, slots] =
        program.offsets(["task_struct.files", "files_struct.fdt", "fdtable.max_fds", "fdtable.fd"])?;
    let current = code.call(Helper::Task, []);
    for (word, argument) in [(key::OBJECT, byte(call, 1)), (thread::SOURCE, byte(call, 2))] {
        let last = code.variable(state.word(word));
        code.store(state, word, 0);
        code.block(|code, end| {
            code.jump_if(argument.clone().is(0), end);
            let descriptor = (state + ((argument & 3) << 3)).word(thread::ARGUMENTS - 1) & 0xffff_ffff;
            let table = code.follow(current, &[files, table]);
            let (size, slots) = (code.read(table + size, 4), code.read(table + slots, 8));
            code.jump_if(!size.exceeds(descriptor.clone()), end);
            let file = code.read(slots + (descriptor << 3), 8);
            let object = naming.identify(code, file, last.into());
            code.store(state, word, object);
        });
    }
    describe_site(code, program, state, current)?;
    code.store(state, thread::CALL, call);
    let now = code.call(Helper::MonotonicTime, []);
    code.store(state, thread::START, now);
    Ok(())
}

/// Tells apart the places that a call is made from, for far less than a stack costs.
fn describe_site(code: &mut Code, program: &Program, state: Variable, current: Variable) -> io::Result<()> {
    let [mm, start, end] =
        program.offsets(["task_struct.mm", "mm_struct.start_code", "mm_struct.end_code"])?;
    let register = |place: usize| program.at(scratch::REGISTERS).word(place);
    let hash = code.variable(0);
    [places::SP, places::PC].into_iter().for_each(|place| mix(code, hash, register(place)));
    code.store(state, key::PLACE, hash);
    code.store(state, thread::STACK_POINTER, register(places::SP));

    let mm = code.read(current + mm, 8);
    let (start, end) = (code.read(mm + start, 8), code.read(mm + end, 8));
    code.run(
        Helper::ReadUser,
        [program.at(scratch::STACK), (8 * CALLER_WORDS as i64).into(), register(places::SP)],
    );
    let words = (0..CALLER_WORDS).map(|index| program.at(scratch::STACK + index).word(0));
    let signature_bits = i64::from(arch::code_mask().leading_zeros());
    // As one expression, the hash stays in a register.
    let hash = words.chain(arch::LINK_REGISTER.map(register)).fold(Value::from(hash), |hash, word| {
        let word = if signature_bits == 0 { word } else { word << signature_bits >> signature_bits };
        // Only addresses in the program's own code count, since data would make every call differ.
        let is_code = ((word.clone() - end) & (start - word.clone())).signed_shift(63);
        hash * 31 + (is_code & word)
    });
    code.store(state, key::CALLERS, hash);
    Ok(())
}

/// For `sys_exit(regs, result)`.
pub fn exit(code: &mut Code, program: &Program) -> io::Result<()> {
    let [saved_number] = program.offsets([arch::SAVED_CALL_NUMBER])?;
    let number = code.read(code.context.word(0) + saved_number, 4);
    let entry = entry_of(code, program, number);
    code.exit_if(entry.is(0));
    let task = code.call(Helper::TaskIds, []);
    let state = code.lookup(&program.maps.threads, task);
    code.exit_if(state.is(0));
    let call = code.variable(state.word(thread::CALL));
    code.exit_if(call.is(0));
    let (now, result) = (code.call(Helper::MonotonicTime, []), code.variable(code.context.word(1)));
    code.store(state, thread::CALL, 0);
    let is = |op: Op| byte(call, 0).is(op as i64);
    code.when(is(Op::Remap), |code| {
        code.exit_if(result.is_negative());
        let words = [state.word(thread::ARGUMENTS), result.into(), state.word(thread::ARGUMENTS + 2)];
        words.into_iter().enumerate().for_each(|(word, value)| code.store(program.record(), word, value));
        program.send(code, (REMAP_OUTPUT as i64).into());
        code.jump(code.end);
    });

    let moved = code.variable(0);
    code.block(|code, end| {
        code.jump_if(result.is_negative(), end);
        code.when(byte(call, 3).is(Amount::Result as i64), |code| code.set(moved, result));
        code.jump_if(byte(call, 3).is_not(Amount::Messages as i64), end);
        // The sum stays in the scratch memory, so that the verifier sees each way out as the same.
        program.set_sum(code, BYTES, 0);
        code.repeat(MAX_MESSAGES as i64, |code, index, done| {
            code.jump_if(!code.context.word(1).exceeds(index), done);
            let at =
                index * MESSAGE_BYTES as i64 + state.word(thread::ARGUMENTS + 1) + MESSAGE_LENGTH_AT as i64;
            let length = code.variable(0);
            code.run(Helper::ReadUser, [length.address(), 4.into(), at]);
            code.add(program.record(), record::SUMS + BYTES, length);
        });
        code.set(moved, program.record().word(record::SUMS + BYTES));
    });
    read_account(code, program);
    mark_counted(code, program, state, 0..4);
    let take_storage = |code: &mut Code, side: usize| {
        program.set_sum(code, STORAGE, growth(program, state, 4 + side));
        mark_counted(code, program, state, [4 + side]);
    };
    code.when(byte(call, 2).is_not(0), |code| {
        program.start_record(code, task, state.into(), (Op::Read as i64 | key::SOURCE << 8).into());
        code.store(program.record(), key::OBJECT, state.word(thread::SOURCE));
        program.set_sum(code, COUNT, 1);
        program.set_sum(code, BYTES, moved);
        take_storage(code, 0);
        program.count_or_send(code, now, state.word(thread::STACK_POINTER));
    });
    program.start_record(code, task, state.into(), byte(call, 0));
    code.when(!is(Op::EnterRing), |code| program.set_latency(code, state.word(thread::START), now));
    program.set_sum(code, BYTES, moved);
    for (op, side) in [(Op::Read, 0), (Op::Write, 1), (Op::Sync, 1)] {
        code.when(is(op), |code| take_storage(code, side));
    }
    program.count_or_send(code, now, state.word(thread::STACK_POINTER));
    Ok(())
}

/// For `sched_process_fork(parent, child)`.
pub fn fork(code: &mut Code, program: &Program) -> io::Result<()> {
    let [pid, tid] = program.offsets(["task_struct.tgid", "task_struct.pid"])?;
    let task = code.call(Helper::TaskIds, []);
    let standing = program.standing(code, task);
    code.exit_if(standing.is_not(RECORDED as i64));
    let [child, thread] = [pid, tid].map(|field| code.read(code.context.word(1) + field, 4));
    // A new thread's account starts at zero. If the table is full, its first call says so.
    code.set(thread, (child << 32) | thread);
    code.run(
        Helper::Update,
        [(&program.maps.threads).into(), thread.address(), program.at(scratch::ZEROS), 0.into()],
    );
    code.exit_if(program.control(control::FOLLOWS_ALL).is_not(0));
    let followed = (&program.maps.followed).into();
    let outcome = code.call(Helper::Update, [followed, child.address(), standing.address(), 0.into()]);
    code.when(outcome.is_not(0), |code| program.count_overflow(code));
    Ok(())
}

/// For `sched_process_exit`, which runs in the thread that ends.
pub fn end(code: &mut Code, program: &Program) -> io::Result<()> {
    let [signals, live] = program.offsets(["task_struct.signal", "signal_struct.live"])?;
    let task = code.call(Helper::TaskIds, []);
    let state = code.lookup(&program.maps.threads, task);
    code.when(state.is_not(0), |code| {
        count_unseen(code, program, task, state);
        code.run(Helper::Delete, [(&program.maps.threads).into(), task.address()]);
    });
    let current = code.call(Helper::Task, []);
    let signals = code.read(current + signals, 8);
    let (live_threads, pid) = (code.read(signals + live, 4), code.variable(task >> 32));
    code.exit_if(live_threads.is_not(0));
    code.run(Helper::Delete, [(&program.maps.followed).into(), pid.address()]);
    Ok(())
}
