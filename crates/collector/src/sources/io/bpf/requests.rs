//! The BPF programs for requests that end later than the call that made them: io_uring's, and block devices'.

use std::io;

use farprof_sys::bpf::{Code, Helper, Value, Variable};

use super::super::calls::{CALL_NUMBERS, Op, RING_OPCODES};
use super::super::rows::{BYTES, COUNT, TIME};
use super::maps::*;
use super::naming::Naming;
use super::program::{Program, scratch};
use super::system_calls::thread;

/// Where a request's entry has its start.
const START: usize = key::WORDS;
/// Of a request that several were merged into, only so many get their time.
const MAX_MERGED: i64 = 64;

fn forget(code: &mut Code, program: &Program, request: Variable) {
    code.run(Helper::Delete, [(&program.maps.requests).into(), request.address()]);
}

/// Exits unless the running thread is followed.
fn followed_task(code: &mut Code, program: &Program) -> Variable {
    let task = code.call(Helper::TaskIds, []);
    let standing = program.standing(code, task);
    code.exit_if(standing.is_not(RECORDED as i64));
    code.exit_if(task.is(0));
    task
}

/// Starts a record with the object and the site of the call that the thread is in, if any.
fn start_in_call(code: &mut Code, program: &Program, task: Variable, kind: Variable) {
    program.start_record(code, task, program.at(scratch::ZEROS), kind.into());
    code.block(|code, end| {
        let state = code.lookup(&program.maps.threads, task);
        code.jump_if(state.is(0), end);
        code.jump_if(state.word(thread::CALL).is(0), end);
        program.start_record(code, task, state.into(), kind.into());
        code.jump_if(state.word(thread::SOURCE).is(0), end);
        code.jump_if((kind & 0xff).is_not(Op::Read as i64), end);
        code.store(program.record(), key::OBJECT, state.word(thread::SOURCE));
    });
}

/// Keeps the record's key until the request ends.
fn remember(code: &mut Code, program: &Program, request: Variable) {
    let now = code.call(Helper::MonotonicTime, []);
    code.store(program.record(), START, now);
    code.run(
        Helper::Update,
        [(&program.maps.requests).into(), request.address(), program.record(), 0.into()],
    );
}

/// Starts a record with a request's key, and forgets the request. Gives its start.
fn recall(code: &mut Code, program: &Program, request: Variable, entry: Variable) -> Variable {
    let [task, start] = code.array([entry.word(key::TASK), entry.word(START)]);
    program.start_record(code, task, entry.into(), entry.word(key::KIND));
    forget(code, program, request);
    start
}

fn count_unfollowed(code: &mut Code, program: &Program, task: Variable) {
    program.start_record(code, task, program.at(scratch::ZEROS), (Op::Submit as i64).into());
    program.set_sum(code, COUNT, 1);
    program.count(code);
}

/// For `io_uring_submit_req(request)`.
pub fn submit(code: &mut Code, program: &Program) -> io::Result<()> {
    // `cmd` came with Linux 6.0, as did this prototype.
    let [opcode, _] = program.offsets(["io_kiocb.opcode", "io_kiocb.cmd"])?;
    let request = code.variable(code.context.word(0));
    let earlier = code.lookup(&program.maps.requests, request);
    // The last request at this address ended with no completion, as `IOSQE_CQE_SKIP_SUCCESS` asks.
    code.block(|code, end| {
        code.jump_if(earlier.is(0), end);
        let [task, device] = code.array([earlier.word(key::TASK), earlier.word(key::KIND) >> 32]);
        forget(code, program, request);
        code.jump_if(device.is_not(0), end);
        count_unfollowed(code, program, task);
    });
    let (task, opcode) = (followed_task(code, program), code.read(request + opcode, 1));
    code.exit_if(opcode.exceeds(RING_OPCODES as i64 - 1));
    let entry = Value::contents(&program.maps.calls) + ((opcode & (RING_OPCODES as i64 - 1)) << 3);
    let op = code.variable(entry.word(CALL_NUMBERS));
    code.exit_if(op.is(0));
    start_in_call(code, program, task, op);
    remember(code, program, request);
    Ok(())
}

/// For `io_uring_complete(ring, request, ...)`.
pub fn complete(code: &mut Code, program: &Program) -> io::Result<()> {
    let [file, result] = program.offsets(["io_kiocb.file", "io_kiocb.cqe.res"])?;
    let (naming, request) = (Naming::new(program)?, code.variable(code.context.word(1)));
    // The results of a multishot request do not say which request they belong to.
    code.when(request.is(0), |code| {
        let task = followed_task(code, program);
        count_unfollowed(code, program, task);
        code.jump(code.end);
    });
    let entry = code.lookup(&program.maps.requests, request);
    code.exit_if(entry.is(0));
    code.exit_if((entry.word(key::KIND) >> 32).is_not(0));
    let (now, start) = (code.call(Helper::MonotonicTime, []), recall(code, program, request, entry));
    let (file, result) = (code.read(request + file, 8), code.read(request + result, 4));
    let object = naming.identify(code, file, 0.into());
    code.store(program.record(), key::OBJECT, object);
    code.when((result >> 31).is(0), |code| program.set_sum(code, BYTES, result));
    program.set_latency(code, start.into(), now);
    program.count(code);
    Ok(())
}

/// For `block_bio_queue(bio)`.
pub fn queue(code: &mut Code, program: &Program) -> io::Result<()> {
    let [device, number, flags, size] =
        program.offsets(["bio.bi_bdev", "block_device.bd_dev", "bio.bi_opf", "bio.bi_iter.bi_size"])?;
    let bio = code.variable(code.context.word(0));
    forget(code, program, bio);
    let task = followed_task(code, program);
    let device = code.read(bio + device, 8);
    let (number, operation, bytes) =
        (code.read(device + number, 4), code.read(bio + flags, 1), code.read(bio + size, 4));
    // `REQ_OP_READ` and `REQ_OP_WRITE` are 0 and 1. A flush is a write of nothing.
    code.exit_if(operation.exceeds(1));
    let kind = code.variable(operation + Op::Read as i64);
    code.when(bytes.is(0), |code| code.set(kind, Op::Sync as i64));
    code.set(kind, (number << 32) | kind | (key::DEVICE << 8));
    start_in_call(code, program, task, kind);
    remember(code, program, bio);
    program.set_sum(code, BYTES, bytes);
    program.set_sum(code, COUNT, 1);
    program.count(code);
    Ok(())
}

/// For `block_rq_complete(request, ...)`.
pub fn finish(code: &mut Code, program: &Program) -> io::Result<()> {
    let [first, next] = program.offsets(["request.bio", "bio.bi_next"])?;
    let (now, bio) = (code.call(Helper::MonotonicTime, []), code.read(code.context.word(0) + first, 8));
    code.repeat(MAX_MERGED, |code, _, end| {
        code.jump_if(bio.is(0), end);
        let entry = code.lookup(&program.maps.requests, bio);
        code.when(entry.is_not(0), |code| {
            let start = recall(code, program, bio, entry);
            program.set_sum(code, TIME, now - start);
            program.count(code);
        });
        let following = code.read(bio + next, 8);
        code.set(bio, following);
    });
    Ok(())
}
