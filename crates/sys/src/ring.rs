//! Drains one perf ring buffer. It does not decode records.
//!
//! Invariant: only the kernel moves the head. Only we move the tail, and the kernel leaves the
//! bytes between the two alone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use farprof_log::Logged;
use rustix::mm::{MapFlags, ProtFlags};

use crate::perf::{Event, abi};

pub struct Ring {
    owner: Event,
    pub(crate) control: NonNull<abi::ControlPage>,
    page: usize,
    size: usize,
    /// Where the next record starts. The kernel learns of it in [`Ring::release`].
    tail: u64,
}

// SAFETY: the ring owns its mapping, which any thread may use or unmap.
unsafe impl Send for Ring {}
// SAFETY: through a shared reference, the ring is only read.
unsafe impl Sync for Ring {}

impl Ring {
    /// `size` is a power of two, and at least a page. `EPERM` means that it exceeds the user's
    /// allowance of locked memory.
    pub fn map(owner: Event, size: usize) -> io::Result<Self> {
        let page = rustix::param::page_size();
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        let base = unsafe {
            rustix::mm::mmap(ptr::null_mut(), page + size, protection, MapFlags::SHARED, &owner, 0)
        };
        let base = base.logged(format_args!("map a ring of {size} bytes"))?;
        let control = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { owner, control, page, size, tail: 0 })
    }

    pub fn owner(&self) -> &Event {
        &self.owner
    }

    /// The position up to which records are whole.
    pub fn head(&self) -> u64 {
        // SAFETY: `self` owns the mapping, the field is aligned, and all our accesses are atomic.
        let low_half = unsafe { AtomicU32::from_ptr((&raw mut (*self.control.as_ptr()).data_head).cast()) };
        // A 32-bit kernel's count wraps, which takes about a minute of samples.
        self.tail + u64::from(low_half.load(Ordering::Acquire).wrapping_sub(self.tail as u32))
    }

    /// The position of the next unread record.
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// The record at `position`, in two parts if it wraps around the ring's end. `None` outside
    /// the unread records.
    pub fn record_at(&self, position: u64) -> Option<(&[u8], &[u8])> {
        let available = self.head().checked_sub(position).filter(|_| position >= self.tail)?;
        let available = (available as usize).min(self.size);
        let start = position as usize & (self.size - 1);
        let before_end = available.min(self.size - start);
        // SAFETY: both ranges are within the data pages and between the tail and the head, so
        // the kernel does not write them until `release`, which needs the borrow to have ended.
        let (first, second) = unsafe {
            let data = self.control.as_ptr().cast::<u8>().add(self.page);
            (
                std::slice::from_raw_parts(data.add(start), before_end),
                std::slice::from_raw_parts(data, available - before_end),
            )
        };
        // Records are 8-byte aligned, so a header never wraps.
        let header: &[u8; 8] = first.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([header[6], header[7]])).max(header.len());
        let in_first = length.min(first.len());
        Some((&first[..in_first], second.get(..length - in_first)?))
    }

    /// The records that can be read now, oldest first.
    pub fn unread(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let (mut position, head) = (self.tail, self.head());
        std::iter::from_fn(move || {
            let record = self.record_at(position).filter(|_| position < head)?;
            position += (record.0.len() + record.1.len()) as u64;
            Some(record)
        })
    }

    /// Gives the kernel the space of the records before `position`.
    pub fn release(&mut self, position: u64) {
        self.tail = position;
        // SAFETY: as in `head`.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.control.as_ptr()).data_tail) }
            .store(position, Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.control.as_ptr().cast(), self.page + self.size) };
    }
}
