//! Runs a seccomp filter, which is a classic BPF program, as the kernel would.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// `arch` in `seccomp_data`.
#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
#[cfg(target_arch = "arm")]
const AUDIT_ARCH: u32 = 0x4000_0028;
#[cfg(target_arch = "riscv64")]
const AUDIT_ARCH: u32 = 0xc000_00f3;

/// The room for a process's filters. The longest has 4,096 instructions.
pub const WORDS: usize = 4096 + 64;
const RET_ALLOW: u32 = 0x7fff;
const RET_LOG: u32 = 0x7ffc;
const DATA_BYTES: u32 = 64;

/// A word of `seccomp_data`. `None` for the instruction pointer, which differs from call to call.
fn data(offset: u32, number: u32, arguments: &[usize; 6]) -> Option<u32> {
    match offset / 4 {
        0 => Some(number),
        1 => Some(AUDIT_ARCH),
        2 | 3 => None,
        word => Some((*arguments.get(word as usize / 2 - 2)? as u64 >> (32 * (word % 2))) as u32),
    }
}

/// Whether every one of `filters` plainly allows a system call. Each is its length and then its instructions.
pub fn allows(mut filters: &[AtomicU64], number: u32, arguments: &[usize; 6]) -> bool {
    while let Some((length, words)) = filters.split_first() {
        let Some((program, rest)) = words.split_at_checked(length.load(Relaxed) as usize) else {
            return false;
        };
        if !matches!(verdict(program, number, arguments).map(|value| value >> 16), Some(RET_ALLOW | RET_LOG))
        {
            return false;
        }
        filters = rest;
    }
    true
}

/// What the filter returns for a system call. `None` if that cannot be told.
fn verdict(program: &[AtomicU64], number: u32, arguments: &[usize; 6]) -> Option<u32> {
    let (mut a, mut x, mut memory, mut next) = (0_u32, 0_u32, [0_u32; 16], 0);
    loop {
        let word = program.get(next)?.load(Relaxed);
        let (code, if_true, if_false, k) =
            (word as u16, (word >> 16) as u8, (word >> 24) as u8, (word >> 32) as u32);
        let operand = if code & 8 == 0 { k } else { x };
        next += 1;
        match code {
            // Loads and stores.
            0x00 => a = k,
            0x20 => a = data(k, number, arguments)?,
            0x60 => a = *memory.get(k as usize)?,
            0x80 => a = DATA_BYTES,
            0x01 => x = k,
            0x61 => x = *memory.get(k as usize)?,
            0x81 => x = DATA_BYTES,
            0x02 => *memory.get_mut(k as usize)? = a,
            0x03 => *memory.get_mut(k as usize)? = x,
            0x07 => x = a,
            0x87 => a = x,
            // Returns.
            0x06 => return Some(k),
            0x16 => return Some(a),
            // Jumps, which only go forwards.
            0x05 => next += k as usize,
            _ if code & 7 == 5 => {
                let holds = match code >> 4 {
                    1 => a == operand,
                    2 => a > operand,
                    3 => a >= operand,
                    4 => a & operand != 0,
                    _ => return None,
                };
                next += usize::from(if holds { if_true } else { if_false });
            }
            // Arithmetic.
            _ if code & 7 == 4 => {
                a = match code >> 4 {
                    0 => a.wrapping_add(operand),
                    1 => a.wrapping_sub(operand),
                    2 => a.wrapping_mul(operand),
                    3 => a.checked_div(operand)?,
                    4 => a | operand,
                    5 => a & operand,
                    6 => a.checked_shl(operand)?,
                    7 => a.checked_shr(operand)?,
                    8 => a.wrapping_neg(),
                    10 => a ^ operand,
                    _ => return None,
                }
            }
            _ => return None,
        }
    }
}
