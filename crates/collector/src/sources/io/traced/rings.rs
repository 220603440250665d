//! Follows io_uring's requests by reading its rings in the program, while a thread is stopped.
//!
//! The layouts are those of the kernel's `io_uring.h`. A completion is found at the next stop, so its
//! latency is an upper bound.

use std::collections::VecDeque;
use std::rc::Rc;

use farprof_capture::Unwound;
use farprof_sys::memory::read_process;
use rustc_hash::FxHashMap;

use super::super::calls::{Op, ring_op};

// Flags of `io_uring_setup`. A kernel thread polls the first kind of ring, and later kinds have other layouts.
const SQPOLL: u32 = 1 << 1;
const SQE128: u32 = 1 << 10;
const CQE32: u32 = 1 << 11;
const NO_MMAP: u32 = 1 << 14;
const NO_SQARRAY: u32 = 1 << 16;
const FIRST_UNKNOWN_FLAG: u32 = 1 << 18;
// The offsets at which its parts are mapped.
const SQ_RING: u64 = 0;
const CQ_RING: u64 = 0x800_0000;
const SQES: u64 = 0x1000_0000;
// Flags of a request, of a completion, and of `io_uring_enter`.
const FIXED_FILE: u8 = 1 << 0;
const SKIP_SUCCESS: u8 = 1 << 6;
const MORE: u32 = 1 << 1;
const NOTIFICATION: u32 = 1 << 3;
const REGISTERED_RING: u64 = 1 << 4;
// Operations of `io_uring_register`.
const REGISTER_FILES: u64 = 2;
const CHANGE_FILES: [u64; 4] = [3, 6, 13, 14];
const REGISTER_RINGS: u64 = 20;
const RESIZE: u64 = 33;
const MAX_REGISTERED: u64 = 1 << 16;

fn read<const N: usize>(tid: u32, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (read_process(tid, address, &mut bytes).ok()? == N).then_some(bytes)
}

fn number(bytes: &[u8], at: usize) -> u32 {
    bytes[at..].first_chunk().map_or(0, |bytes| u32::from_ne_bytes(*bytes))
}

fn read_number(tid: u32, address: u64) -> Option<u32> {
    read(tid, address).map(u32::from_ne_bytes)
}

/// A request that moves data.
#[derive(Clone)]
pub struct Request {
    pub op: Op,
    pub object: Rc<str>,
    pub tid: u32,
    pub start: u64,
    pub stack: Rc<Unwound>,
}

/// `struct io_uring_params`, as the kernel filled it in.
struct Layout([u8; 120]);

impl Layout {
    const SQ_ENTRIES: usize = 0;
    const CQ_ENTRIES: usize = 4;
    const FLAGS: usize = 8;
    const SQ_HEAD: usize = 40;
    const SQ_TAIL: usize = 44;
    const SQ_ARRAY: usize = 64;
    const CQ_TAIL: usize = 84;
    const CQES: usize = 100;

    fn get(&self, field: usize) -> u64 {
        number(&self.0, field).into()
    }

    fn has(&self, flags: u32) -> bool {
        number(&self.0, Self::FLAGS) & flags != 0
    }
}

struct Ring {
    layout: Layout,
    /// Where the submission ring, the completion ring and the requests are mapped.
    parts: [u64; 3],
    /// How far each ring has been read.
    submitted: u32,
    completed: u32,
    files: Vec<Rc<str>>,
    /// By `user_data`, oldest first. `None` for a request that moves no data.
    pending: FxHashMap<[u8; 8], VecDeque<Option<Request>>>,
}

/// The rings of one process.
#[derive(Default)]
pub struct Rings {
    by_descriptor: FxHashMap<i32, Ring>,
    /// The descriptor that a thread has registered under an index.
    registered: FxHashMap<(u32, u32), i32>,
    /// Requests under way have shared a `user_data`, so their results may have been swapped.
    pub was_ambiguous: bool,
}

impl Rings {
    /// Takes note of a call that has succeeded. `name` names a descriptor.
    pub fn observe(
        &mut self,
        tid: u32,
        call: libc::c_long,
        arguments: [u64; 6],
        result: u64,
        mut name: impl FnMut(i32) -> Rc<str>,
    ) -> Option<()> {
        let [first, second, third, fourth, fifth, sixth] = arguments;
        match call {
            libc::SYS_io_uring_setup => {
                self.by_descriptor.remove(&(result as i32));
                let layout = Layout(read(tid, second)?);
                let (parts, submitted, completed, files, pending) = Default::default();
                if !layout.has(SQPOLL | NO_MMAP | !(FIRST_UNKNOWN_FLAG - 1)) {
                    self.by_descriptor
                        .insert(result as i32, Ring { layout, parts, submitted, completed, files, pending });
                }
            }
            libc::SYS_mmap => {
                let parts = &mut self.by_descriptor.get_mut(&(fifth as i32))?.parts;
                match sixth {
                    // One mapping may hold both rings.
                    SQ_RING => *parts = [result, if parts[1] == 0 { result } else { parts[1] }, parts[2]],
                    CQ_RING => parts[1] = result,
                    SQES => parts[2] = result,
                    _ => {}
                }
            }
            libc::SYS_close => _ = self.by_descriptor.remove(&(first as i32)),
            libc::SYS_io_uring_register if second == REGISTER_RINGS => {
                for update in (0..result).map_while(|index| read::<16>(tid, third + 16 * index)) {
                    self.registered.insert((tid, number(&update, 0)), number(&update, 8) as i32);
                }
            }
            libc::SYS_io_uring_register => {
                // The top bit says that the ring is named by its index.
                let descriptor = self.descriptor(tid, first, second as u32 >> 31 == 1)?;
                let (ring, operation) = (self.by_descriptor.get_mut(&descriptor)?, second & 0x7fff_ffff);
                if operation == REGISTER_FILES {
                    let numbers = (0..fourth.min(MAX_REGISTERED))
                        .map_while(|index| read_number(tid, third + 4 * index));
                    ring.files =
                        numbers.map_while(|number| i32::try_from(number).ok()).map(&mut name).collect();
                } else if CHANGE_FILES.contains(&operation) {
                    ring.files.clear();
                } else if operation == RESIZE {
                    self.by_descriptor.remove(&descriptor);
                }
            }
            _ => {}
        }
        Some(())
    }

    fn descriptor(&self, tid: u32, given: u64, is_index: bool) -> Option<i32> {
        if is_index { self.registered.get(&(tid, given as u32)).copied() } else { Some(given as i32) }
    }

    /// Takes the requests that an `io_uring_enter` is about to submit. `None` if some cannot be followed.
    /// `request` gets the descriptor, or the name of a registered file.
    pub fn submit(
        &mut self,
        tid: u32,
        [given, most, _, flags, ..]: [u64; 6],
        mut request: impl FnMut(Op, Result<i32, Rc<str>>) -> Request,
    ) -> Option<()> {
        let descriptor = self.descriptor(tid, given, flags & REGISTERED_RING != 0)?;
        let Ring { layout, parts: [start, _, requests], submitted, files, pending, .. } =
            self.by_descriptor.get_mut(&descriptor)?;
        let [head, tail] =
            [Layout::SQ_HEAD, Layout::SQ_TAIL].map(|field| read_number(tid, *start + layout.get(field)));
        let (head, entries) = (head?, layout.get(Layout::SQ_ENTRIES));
        let offered = u64::from(tail?.wrapping_sub(head)).min(most & 0xffff_ffff).min(entries) as u32;
        // Some were offered before and not taken. If the head has passed them, another process has submitted.
        let known = submitted.wrapping_sub(head);
        let mut is_whole = u64::from(known) <= entries;
        for position in (if is_whole { known } else { 0 }..offered).map(|index| head.wrapping_add(index)) {
            *submitted = position.wrapping_add(1);
            let mut index = u64::from(position) % entries;
            if !layout.has(NO_SQARRAY) {
                index = read_number(tid, *start + layout.get(Layout::SQ_ARRAY) + 4 * index)?.into();
            }
            let entry = read::<40>(tid, *requests + index * if layout.has(SQE128) { 128 } else { 64 })?;
            let (op, flags, number) = (ring_op(entry[0].into()), entry[1], number(&entry, 4));
            if flags & SKIP_SUCCESS != 0 {
                is_whole &= op.is_none();
                continue;
            }
            let registered = || {
                files.get(number as usize).cloned().unwrap_or(format!("[registered file {number}]").into())
            };
            let new = op.map(|op| {
                request(op, if flags & FIXED_FILE == 0 { Ok(number as i32) } else { Err(registered()) })
            });
            let namesakes = pending.entry(*entry.last_chunk()?).or_default();
            let kind = |request: &Option<Request>| {
                request.as_ref().map(|request| (request.op, request.object.clone()))
            };
            self.was_ambiguous |= namesakes.back().is_some_and(|last| kind(last) != kind(&new));
            namesakes.push_back(new);
        }
        is_whole.then_some(())
    }

    /// Gives each request that has completed, with its bytes. `None` if completions were overwritten.
    pub fn collect(&mut self, tid: u32, mut give: impl FnMut(&Request, u64)) -> Option<()> {
        let mut is_whole = true;
        for Ring { layout, parts, completed, pending, .. } in self.by_descriptor.values_mut() {
            let tail =
                (!pending.is_empty()).then(|| read_number(tid, parts[1] + layout.get(Layout::CQ_TAIL)));
            let (Some(Some(tail)), entries) = (tail, layout.get(Layout::CQ_ENTRIES)) else { continue };
            let new = tail.wrapping_sub(std::mem::replace(completed, tail));
            is_whole &= u64::from(new) <= entries;
            for back in (1..=new.min(entries as u32)).rev() {
                let offset =
                    u64::from(tail.wrapping_sub(back)) % entries * if layout.has(CQE32) { 32 } else { 16 };
                let entry = read::<16>(tid, parts[1] + layout.get(Layout::CQES) + offset)?;
                let (id, result, flags) =
                    (entry.first_chunk()?, number(&entry, 8) as i32, number(&entry, 12));
                let Some(namesakes) = pending.get_mut(id) else { continue };
                if let Some(Some(request)) = namesakes.front().filter(|_| flags & NOTIFICATION == 0) {
                    give(request, result.try_into().unwrap_or(0));
                }
                if flags & MORE == 0 && namesakes.pop_front().is_some() && namesakes.is_empty() {
                    pending.remove(id);
                }
            }
        }
        is_whole.then_some(())
    }
}
