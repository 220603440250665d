//! Finishes a read or write that a stop has cut short, so that the program gets the whole count.
//!
//! A call that has moved some bytes cannot be restarted. So the thread repeats it for the rest, and
//! stays traced until that returns. It then gets its registers back, with the sum as the result.
//!
//! Invariant: if we die at any step, the program still gets a true count. For that, the repeated
//! call is made from [`ptrace::resume_stub`], which adds up and restores the registers by itself.

use std::fs::File;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::LazyLock;

use farprof_log::Logged;
use farprof_sys::ptrace::{self, RESUME_FRAME_BYTES, RegisterSet, Stopped};
use farprof_sys::stop::{Stop, SystemCall, has_pending_signal, has_signal_to_take};
use farprof_sys::{memory, procfs};
use object::read::elf::FileHeader;

/// The kernel's `MAX_RW_COUNT` with its largest page size. No call moves much more.
const MAX_BYTES: u64 = 0x7fff_0000;
const MAX_IOVECS: u64 = 1024;
/// The results of a call that a signal kept from moving any bytes: EINTR and ERESTARTSYS.
const INTERRUPTED: [i64; 2] = [-4, -512];

/// Where a call's arguments describe its data.
#[derive(Clone, Copy)]
enum Shape {
    /// The index of the buffer's argument. Its length follows.
    Buffer(usize),
    /// An array of `iovec` and its length, as the second and third arguments.
    Vector,
    /// A `msghdr`, as the second argument.
    Message,
    /// The index of the length. The kernel has advanced the file offsets.
    Length(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Read,
    Write,
    /// With `MSG_WAITALL`.
    ReceiveAll,
    /// From a file.
    Copy,
    Random,
}

/// `None` for a call that no signal shortens, or that may return short in any case.
fn classify(call: &SystemCall) -> Option<(Shape, Direction)> {
    let flags = |index: usize| call.arguments[index] as i32;
    let sends = |index| (flags(index) & libc::MSG_DONTWAIT == 0).then_some(Direction::Write);
    let receives = |index| {
        let asked = flags(index) & (libc::MSG_WAITALL | libc::MSG_DONTWAIT | libc::MSG_PEEK);
        (asked == libc::MSG_WAITALL).then_some(Direction::ReceiveAll)
    };
    Some(match call.number {
        libc::SYS_read | libc::SYS_pread64 => (Shape::Buffer(1), Direction::Read),
        libc::SYS_readv => (Shape::Vector, Direction::Read),
        libc::SYS_write => (Shape::Buffer(1), Direction::Write),
        libc::SYS_writev => (Shape::Vector, Direction::Write),
        libc::SYS_sendto => (Shape::Buffer(1), sends(3)?),
        libc::SYS_sendmsg => (Shape::Message, sends(2)?),
        libc::SYS_recvfrom => (Shape::Buffer(1), receives(3)?),
        libc::SYS_recvmsg => (Shape::Message, receives(2)?),
        libc::SYS_sendfile => (Shape::Length(3), Direction::Copy),
        libc::SYS_copy_file_range => (Shape::Length(4), Direction::Copy),
        libc::SYS_getrandom => (Shape::Buffer(0), Direction::Random),
        _ => return None,
    })
}

/// Whether such a call on this descriptor moves all its bytes, unless a signal or an error ends it.
fn moves_all(tid: u32, descriptor: u32, direction: Direction) -> Option<bool> {
    if direction == Direction::Random {
        return Some(true);
    }
    let path = format!("/proc/{tid}/fd/{descriptor}");
    let file = std::fs::metadata(&path).ok()?;
    let kind = file.file_type();
    let device = kind.is_char_device().then(|| (libc::major(file.rdev()), libc::minor(file.rdev())));
    let blocks = || {
        let info = procfs::read_text(format!("/proc/{tid}/fdinfo/{descriptor}"))?;
        Some(i32::from_str_radix(procfs::field(&info, "flags")?, 8).ok()? & libc::O_NONBLOCK == 0)
    };
    let is_terminal = matches!(device, Some((4 | 5 | 136..=143, _)));
    Some(match direction {
        // /dev/zero, /dev/full, /dev/random and /dev/urandom
        Direction::Read | Direction::Random => matches!(device, Some((1, 5 | 7..=9))),
        Direction::Write => (kind.is_fifo() || kind.is_socket() || is_terminal) && blocks()?,
        Direction::ReceiveAll => is_stream_socket(tid, &path, file.ino())? && blocks()?,
        Direction::Copy => kind.is_file() || kind.is_socket() && blocks()?,
    })
}

/// A datagram is shorter than its buffer even with `MSG_WAITALL`.
fn is_stream_socket(tid: u32, path: &str, inode: u64) -> Option<bool> {
    let mut protocol = [0; 32];
    rustix::fs::getxattr(path, "system.sockprotoname", &mut protocol).ok()?;
    if !protocol.starts_with(b"UNIX\0") {
        return Some(protocol.starts_with(b"TCP") || protocol.starts_with(b"UNIX-STREAM"));
    }
    // Before Linux 5.15, all types of local socket have that one name.
    let (sockets, inode) = (procfs::read_text(format!("/proc/{tid}/net/unix"))?, inode.to_string());
    Some(sockets.lines().any(|line| {
        let fields: Vec<_> = line.split_ascii_whitespace().collect();
        matches!(fields[..], [_, _, _, _, "0001", _, own, ..] if own == inode)
    }))
}

fn read_words(stop: &Stop, address: u64, count: usize) -> Option<Vec<u64>> {
    let (tid, width) = (stop.thread.tid, stop.set.width());
    let mut bytes = vec![0; width * count];
    if memory::read_process(tid, address, &mut bytes).ok()? != bytes.len() {
        return None;
    }
    Some(bytes.chunks(width).map(farprof_elf::little_endian).collect())
}

/// The address and length of each of a call's buffers.
fn buffers(stop: &Stop, call: &SystemCall, shape: Shape) -> Option<Vec<[u64; 2]>> {
    let (array, count) = match shape {
        Shape::Buffer(index) => return Some(vec![[call.arguments[index], call.arguments[index + 1]]]),
        Shape::Length(index) => return Some(vec![[0, call.arguments[index]]]),
        Shape::Vector => (call.arguments[1], call.arguments[2]),
        Shape::Message => {
            let header = read_words(stop, call.arguments[1], 4)?;
            (header[2], header[3])
        }
    };
    Some(read_words(stop, array, 2 * count.min(MAX_IOVECS) as usize)?.as_chunks().0.to_vec())
}

/// Puts the stub in the unused end of a page of the kernel's, and gives its address.
fn place_stub(tid: u32, process: &File, registers: &RegisterSet) -> Option<u64> {
    /// Arm's kernels fill that with an undefined instruction, or leave zeros.
    const FILLERS: [[u8; 4]; 2] = [[0; 4], 0xe7fd_def1_u32.to_le_bytes()];
    let stub = ptrace::resume_stub(registers);
    let address = match registers.is_32_bit() {
        true => end_of_signal_page(tid)? - stub.len() as u64,
        false => padding_of_vdso(tid, process, stub.len())?,
    };
    let mut found = vec![0; stub.len()];
    process.read_exact_at(&mut found, address).ok()?;
    if found != stub {
        if !found.chunks(4).all(|word| FILLERS.iter().any(|filler| filler.starts_with(word))) {
            return None;
        }
        process.write_all_at(stub, address).ok_or_log(format_args!("write a stub for thread {tid}"))?;
    }
    Some(address)
}

/// Every 32-bit Arm process has that page, though not always a vdso.
fn end_of_signal_page(tid: u32) -> Option<u64> {
    procfs::parse_maps(&procfs::read_maps(tid).ok()?).find(|map| map.path == b"[sigpage]").map(|map| map.end)
}

fn padding_of_vdso(tid: u32, process: &File, length: usize) -> Option<u64> {
    const SECTION_HEADER_BYTES: usize = 64;
    static VDSO: LazyLock<Option<&[u8]>> = LazyLock::new(memory::own_vdso);
    let (own, endian) = ((*VDSO)?, object::LittleEndian);
    let header = object::elf::FileHeader64::parse(own).ok()?;
    let first = header.e_shoff(endian) as usize;
    let end = first + SECTION_HEADER_BYTES * usize::from(header.e_shnum(endian));
    let last_header = own.get(end.checked_sub(SECTION_HEADER_BYTES)?..end)?;
    // Where the section headers fill the page, as on RISC-V, the first of them is still empty.
    let offset =
        if end + length <= own.len() { end } else { (length <= SECTION_HEADER_BYTES).then_some(first)? };
    let auxv = std::fs::read(format!("/proc/{tid}/auxv")).ok()?;
    let mut entries = auxv.as_chunks().0.iter().map(|entry| u128::from_le_bytes(*entry));
    let vdso = entries.find(|entry| *entry as libc::c_ulong == libc::AT_SYSINFO_EHDR)? >> 64;
    let address = (vdso as u64).checked_add(offset as u64)?;

    // The program may have moved its vdso, and put something else there.
    let mut found = vec![0; last_header.len()];
    process
        .read_exact_at(&mut found, (vdso as u64).checked_add((end - SECTION_HEADER_BYTES) as u64)?)
        .ok()?;
    (found == last_header).then_some(address)
}

/// A call that has moved only some of its bytes.
pub struct Transfer {
    call: SystemCall,
    shape: Shape,
    buffers: Vec<[u64; 2]>,
    done: u64,
    /// As they were when the call first returned.
    registers: RegisterSet,
    /// Whether the repeated call has begun.
    has_entered: bool,
}

impl Transfer {
    /// `None` unless the stop has cut a call short.
    pub fn cut_by(stop: &Stop) -> Option<Self> {
        let (tid, call) = (stop.thread.tid, stop.finished_call(|call| classify(call).is_some())?);
        let (shape, direction) = classify(&call)?;
        let done = u64::try_from(call.result).ok().filter(|done| *done > 0)?;
        let buffers = buffers(stop, &call, shape)?;
        let transfer = Self { call, shape, buffers, done, registers: stop.set, has_entered: false };
        transfer.rest()?;
        let output = call.arguments[if call.number == libc::SYS_copy_file_range { 2 } else { 0 }];
        (moves_all(tid, output as u32, direction)? && !has_signal_to_take(&stop.thread)?).then_some(transfer)
    }

    /// What is left of the first buffer that is not used up.
    fn rest(&self) -> Option<[u64; 2]> {
        let (mut skipped, most) = (self.done, MAX_BYTES.checked_sub(self.done).filter(|most| *most > 0)?);
        for &[address, length] in &self.buffers {
            if skipped < length {
                return Some([address.wrapping_add(skipped), (length - skipped).min(most)]);
            }
            skipped -= length;
        }
        None
    }

    /// The stack pointer during the repeated call.
    fn frame(&self) -> u64 {
        self.call.sp.wrapping_sub(RESUME_FRAME_BYTES)
    }

    /// Has the thread repeat the call for the rest. [`Self::advance`] must get each of its stops.
    /// If that is not possible, the thread is let go with the count so far.
    pub fn resume(mut self, thread: Stopped) -> Option<Self> {
        if self.prepare(&thread).is_none() {
            self.finish(thread);
            return None;
        }
        self.has_entered = false;
        thread.run_to_system_call().ok().map(|()| self)
    }

    fn prepare(&self, thread: &Stopped) -> Option<()> {
        let process = File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{}/mem", thread.tid))
            .ok_or_log(format_args!("open /proc/{}/mem", thread.tid))?;
        let (stub, [address, length]) = (place_stub(thread.tid, &process, &self.registers)?, self.rest()?);
        // The thread goes back to its own code first, since a repeat's frame is about to be replaced.
        thread.set_registers(self.returning()).ok()?;

        let width = self.registers.width();
        let mut words = vec![self.done, self.call.pc];
        words.extend(&self.call.arguments);
        words.push(self.call.sp);
        let iovec = self.frame() + (width * words.len()) as u64;
        words.extend([address, length]);
        // With no address and no control data, which went with the first bytes.
        let message = self.frame() + (width * words.len()) as u64;
        words.extend([0, 0, iovec, 1, 0, 0, 0]);
        let bytes: Vec<u8> =
            words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(width)).collect();
        process.write_all_at(&bytes, self.frame()).ok()?;

        let mut repeat = SystemCall { pc: stub, sp: self.frame(), ..self.call };
        match self.shape {
            Shape::Buffer(index) => repeat.arguments[index..][..2].copy_from_slice(&[address, length]),
            Shape::Vector => repeat.arguments[1..3].copy_from_slice(&[iovec, 1]),
            Shape::Message => repeat.arguments[1] = message,
            Shape::Length(index) => repeat.arguments[index] = length,
        }
        thread.set_registers(repeat.about_to_be_made(self.registers)).ok()
    }

    /// Takes the thread's next stop. `None` once the thread has been let go.
    pub fn advance(mut self, thread: Stopped) -> Option<Self> {
        let (result, sp) = SystemCall::result_and_sp(&thread.registers().ok()?);
        // An exec by another thread can have given this id to that one.
        if sp != self.frame() {
            return None;
        }
        if thread.at_system_call && self.has_entered {
            return self.add(result, thread);
        }
        // A stop that is not the call's start is for a signal, which ends the call unless it is ignored.
        if !thread.at_system_call && has_signal_to_take(&thread) != Some(false) {
            self.finish(thread);
            return None;
        }
        self.has_entered = thread.at_system_call;
        thread.run_to_system_call().ok().map(|()| self)
    }

    /// Takes the result of the repeated call.
    fn add(mut self, result: i64, thread: Stopped) -> Option<Self> {
        let is_whole = self.rest().is_some_and(|[_, length]| result as u64 == length);
        self.done += result.max(0) as u64;
        // An ignored signal cuts short the call of a thread that is traced.
        let was_cut = (result > 0 || INTERRUPTED.contains(&result)) && has_pending_signal(&thread);
        if (is_whole || was_cut) && self.rest().is_some() && has_signal_to_take(&thread) == Some(false) {
            return self.resume(thread);
        }
        self.finish(thread);
        None
    }

    fn returning(&self) -> RegisterSet {
        SystemCall::with_result(self.registers, self.done)
    }

    fn finish(&self, thread: Stopped) {
        let _ = thread.set_registers(self.returning());
    }
}
