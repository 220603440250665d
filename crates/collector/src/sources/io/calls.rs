//! The system calls and io_uring operations that move data, and what their arguments mean.

use farprof_wire::io::{FAULT, READ, WRITE};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    Read = 1,
    Write,
    Sync,
    /// `vmsplice`, whose direction its arguments do not give.
    Splice,
    Fault,
    /// Asynchronous requests whose files and results the method does not see.
    Submit,
    /// `io_uring_enter`, where its requests are followed. They take its stack.
    EnterRing,
    /// `mremap`, which moves a mapping with no perf record.
    Remap,
}

impl Op {
    const ALL: [Self; 8] = [
        Self::Read,
        Self::Write,
        Self::Sync,
        Self::Splice,
        Self::Fault,
        Self::Submit,
        Self::EnterRing,
        Self::Remap,
    ];

    pub fn numbered(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|op| *op as u8 == number)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => READ,
            Self::Write => WRITE,
            Self::Sync => "sync",
            Self::Splice => "splice",
            Self::Fault => FAULT,
            Self::Submit | Self::EnterRing => "submit",
            Self::Remap => "remap",
        }
    }
}

/// How to tell the bytes that a call moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    Nothing,
    Result,
    /// The result counts the `mmsghdr`s of its second argument that were used.
    Messages,
}

/// The size of an `mmsghdr`, where its length lies, and the most that one call takes.
pub const MESSAGE_BYTES: usize = size_of::<libc::mmsghdr>();
pub const MESSAGE_LENGTH_AT: usize = std::mem::offset_of!(libc::mmsghdr, msg_len);
pub const MAX_MESSAGES: usize = 1024;

#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub op: Op,
    /// The argument that is its descriptor.
    pub descriptor: Option<usize>,
    /// The argument that a copy within the kernel reads from. It counts as a read and a write, as it does
    /// in the kernel's account, and the write has the time.
    pub source: Option<usize>,
    pub amount: Amount,
}

/// Above every number that [`Call::numbered`] knows.
pub const CALL_NUMBERS: usize = 512;
/// The `libc` crate lacks it for aarch64.
const SYS_SENDFILE: libc::c_long = if cfg!(target_arch = "aarch64") { 71 } else { 40 };
const SYS_SYNC_FILE_RANGE: libc::c_long = if cfg!(target_arch = "aarch64") { 84 } else { 277 };

impl Call {
    #[allow(non_upper_case_globals, reason = "they are the C library's names")]
    pub fn numbered(number: libc::c_long) -> Option<Self> {
        use libc::*;
        let (op, descriptor, source, amount) =
            match number {
                SYS_read | SYS_pread64 | SYS_readv | SYS_preadv | SYS_preadv2 | SYS_recvfrom
                | SYS_recvmsg => (Op::Read, Some(0), None, Amount::Result),
                SYS_write | SYS_pwrite64 | SYS_writev | SYS_pwritev | SYS_pwritev2 | SYS_sendto
                | SYS_sendmsg => (Op::Write, Some(0), None, Amount::Result),
                SYS_recvmmsg => (Op::Read, Some(0), None, Amount::Messages),
                SYS_sendmmsg => (Op::Write, Some(0), None, Amount::Messages),
                SYS_SENDFILE => (Op::Write, Some(0), Some(1), Amount::Result),
                SYS_splice | SYS_copy_file_range => (Op::Write, Some(2), Some(0), Amount::Result),
                SYS_tee => (Op::Write, Some(1), Some(0), Amount::Result),
                SYS_vmsplice => (Op::Splice, Some(0), None, Amount::Result),
                SYS_fsync | SYS_fdatasync | SYS_SYNC_FILE_RANGE | SYS_syncfs => {
                    (Op::Sync, Some(0), None, Amount::Nothing)
                }
                SYS_sync | SYS_msync => (Op::Sync, None, None, Amount::Nothing),
                SYS_io_submit | SYS_io_uring_enter => (Op::Submit, None, None, Amount::Nothing),
                SYS_mremap => (Op::Remap, None, None, Amount::Nothing),
                _ => return None,
            };
        Some(Self { op, descriptor, source, amount })
    }
}

/// Above every opcode that [`ring_op`] knows.
pub const RING_OPCODES: usize = 64;

/// What a request of io_uring does, by its opcode in `io_uring.h`.
pub fn ring_op(opcode: usize) -> Option<Op> {
    match opcode {
        // READV, READ_FIXED, RECVMSG, READ, RECV, READ_MULTISHOT, READV_FIXED
        1 | 4 | 10 | 22 | 27 | 49 | 60 => Some(Op::Read),
        // WRITEV, WRITE_FIXED, SENDMSG, WRITE, SEND, SPLICE, TEE, SEND_ZC, SENDMSG_ZC, WRITEV_FIXED
        2 | 5 | 9 | 23 | 26 | 30 | 33 | 47 | 48 | 61 => Some(Op::Write),
        // FSYNC, SYNC_FILE_RANGE
        3 | 8 => Some(Op::Sync),
        _ => None,
    }
}
