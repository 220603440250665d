//! A thread's own account of its I/O, which the kernel keeps in /proc.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::super::calls::Op;
use super::super::rows::{STORAGE, Sums};

#[derive(Default)]
pub struct Account {
    file: Option<File>,
    /// Of what was read, then of what was written: how much has been counted, and the latest reading.
    counted: [Sums; 2],
    latest: [Sums; 2],
}

impl Account {
    /// Starts from zero, as a new thread's does.
    pub fn open(pid: u32, tid: u32) -> Self {
        Self { file: File::open(format!("/proc/{pid}/task/{tid}/io")).ok(), ..Self::default() }
    }

    /// Returns false if it cannot be read.
    pub fn read(&mut self) -> bool {
        let mut text = [0; 256];
        let Some(Ok(length)) = self.file.as_ref().map(|file| file.read_at(&mut text, 0)) else {
            return false;
        };
        let mut numbers = text[..length].split(|byte| *byte == b'\n').map(|line| {
            line.iter()
                .filter(|byte| byte.is_ascii_digit())
                .fold(0, |number, digit| 10 * number + u64::from(digit - b'0'))
        });
        let [rchar, wchar, syscr, syscw, read_bytes, write_bytes] =
            std::array::from_fn(|_| numbers.next().unwrap_or(0));
        self.latest = [[rchar, syscr, 0, read_bytes], [wchar, syscw, 0, write_bytes]];
        true
    }

    /// What has not been counted yet.
    pub fn take_rest(&mut self) -> [(Op, Sums); 2] {
        let before = std::mem::replace(&mut self.counted, self.latest);
        let growth = |side: usize| {
            std::array::from_fn(|metric| self.latest[side][metric].saturating_sub(before[side][metric]))
        };
        [(Op::Read, growth(0)), (Op::Write, growth(1))]
    }

    /// Counts the bytes and calls of a call that has just ended. Gives its bytes of storage, in its own direction.
    pub fn take_call(&mut self, op: Op) -> u64 {
        for (counted, latest) in self.counted.iter_mut().zip(&self.latest) {
            counted[..STORAGE].copy_from_slice(&latest[..STORAGE]);
        }
        let side = usize::from(op != Op::Read);
        let latest = self.latest[side][STORAGE];
        latest.saturating_sub(std::mem::replace(&mut self.counted[side][STORAGE], latest))
    }
}
