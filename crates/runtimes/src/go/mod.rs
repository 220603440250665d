//! Joins a goroutine's stack to the system stack on which it runs the Go runtime's work and C calls.
//!
//! Ordinary Go code needs nothing from here: it is unwound and named like any ELF file. But the garbage
//! collector, parts of the allocator and C functions run on the thread's own stack, and the sample copies
//! only that one. Unwinding then stops at the function that switched stacks, such as
//! `runtime.systemstack`. The callers beyond the switch come from one of two places:
//!
//! 1. Go keeps frame pointers, which lead from one stack to the other. The kernel follows them when it
//!    takes the sample, so its call chain has the goroutine's return addresses.
//! 2. C code may have used the frame pointer register for something else. The goroutine's stack is then
//!    read from live memory, and is used only if it still shows the call that was sampled.
//!
//! Otherwise the stack is marked as cut at the switch.

use std::iter::successors;

use farprof_capture::{LoadedModule, TaskEvent, Walked};
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_sys::memory::ThreadMemory;
use farprof_unwind::{Arch, Cursor, ElfTables, Memory, Rule};
use farprof_wire::{Frame, MAX_STACK_FRAMES, ModuleId, StackEnd};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::schedule::{PROMPT_NS, WakeSchedule};
use crate::{Context, Rewritten, Runtime};

const MAX_CACHED: usize = 1 << 17;
/// How far above its call the runtime keeps the address of a C function.
const C_CALL_WORDS: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    /// The outermost frame of a stack.
    Root,
    /// It returns to the very start of `systemstack_switch`, so its address must not be moved back by one.
    BeforeStub,
    /// It switches stacks. Holds the start of its function.
    Switch(ElfAddr),
}

#[derive(Default)]
pub struct Go {
    modules: FxHashSet<ModuleId>,
    /// `None` for code that is not Go's.
    kinds: FxHashMap<Frame, Option<Kind>>,
    /// Calls to a switch, by the frames on either side of them.
    switch_calls: FxHashMap<[Frame; 2], Option<Frame>>,
    /// The callers that every live read has agreed on, by the switch's frame pointer and its second caller.
    reads: FxHashMap<(u64, u64), Vec<Frame>>,
}

/// A Go binary in one process.
#[derive(Clone, Copy)]
struct Binary<'a> {
    id: ModuleId,
    tables: &'a ElfTables,
    bias: u64,
}

impl Binary<'_> {
    fn call_before(&self, return_address: u64) -> Frame {
        Frame { module: self.id, address: return_address.wrapping_sub(self.bias).wrapping_sub(1) }
    }

    fn callee(&self, call: Frame) -> Option<ElfAddr> {
        self.tables.direct_callee(ElfAddr(call.address.wrapping_add(1)))
    }

    /// Recovers the frame that called `switch`, between `inner` and `outer`. Its function is the one that
    /// `outer` calls, or else the one that defines the closure `inner`. If that function calls `switch` in
    /// several places, the frame gets the function's start.
    fn call_between(&self, [inner, outer]: [Frame; 2], switch: ElfAddr) -> Option<Frame> {
        let go = self.tables.go()?;
        let function = match self.callee(outer) {
            Some(callee) => go.function(callee.0)?.range,
            None => go.function(inner.address).filter(|_| inner.module == self.id)?.enclosing()?.range,
        };
        let frames = function.clone().map(|address| Frame { module: self.id, address });
        let mut calls = frames.filter(|frame| self.callee(*frame) == Some(switch));
        let first = calls.next()?;
        Some(if calls.next().is_none() { first } else { Frame { address: function.start, ..first } })
    }

    /// Whether the live goroutine at `fp` last called the C function that holds `address`.
    fn calls_c(&self, fp: u64, address: u64, memory: &mut ThreadMemory) -> bool {
        let c_function = |address: ElfAddr| {
            let is_go = self.tables.go().is_some_and(|go| go.function(address.0).is_some());
            self.tables.function_bounds(address).filter(|bounds| bounds.start == address && !is_go)
        };
        let mut words = (0..C_CALL_WORDS).filter_map(|index| memory.word(fp.wrapping_add(8 * index)));
        let Some(wrapper) = words.find_map(|word| c_function(ElfAddr(word.wrapping_sub(self.bias)))) else {
            return false;
        };
        // A wrapper with no result jumps to its function, or to a stub for one in a library.
        let address = ElfAddr(address.wrapping_sub(self.bias));
        let is_ours = self.tables.elf().bytes_from(address).is_some();
        let leads_there = |target| match self.tables.function_bounds(target) {
            Some(function) if is_ours => function.contains(&address),
            _ => !is_ours && self.tables.is_stub(target),
        };
        wrapper.contains(&address) || self.tables.direct_jump(wrapper.end).is_some_and(leads_there)
    }
}

/// The return addresses that the kernel found beyond the frame `at`.
fn sampled_callers<'a>(walked: &mut Walked<'a>, at: &Cursor) -> &'a [u64] {
    let (chain, first) = (walked.chain, walked.registers.get(Arch::NATIVE.frame_pointer()));
    // The chain skips the caller of a function that sets no frame pointer. If `at` is such a caller,
    // it is found by its frame pointer.
    let records = successors(first, |fp| walked.memory.word(*fp));
    let by_record = || records.take(chain.len()).position(|fp| Some(fp) == at.fp);
    chain
        .iter()
        .position(|address| *address == at.pc)
        .or_else(by_record)
        .map_or(&[], |last| &chain[last + 1..])
}

impl Runtime for Go {
    fn observe(&mut self, _: &TaskEvent, module: Option<&LoadedModule>, _: &mut Context) {
        if let Some(module) = module
            && module.elf().is_some_and(|elf| elf.is_go())
        {
            self.modules.insert(module.id);
        }
    }

    fn is_in_use(&self) -> bool {
        !self.modules.is_empty()
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        if !self.is_in_use() {
            return Rewritten::No;
        }
        if self.kinds.len().max(self.reads.len()).max(self.switch_calls.len()) > MAX_CACHED {
            (self.kinds, self.switch_calls, self.reads) = Default::default();
        }
        let (space, first_user) = (walked.space, frames.len() - walked.cursors.len());
        let mut switch = None;
        for (index, (frame, at)) in frames[first_user..].iter_mut().zip(&*walked.cursors).enumerate() {
            if !self.modules.contains(&frame.module) {
                continue;
            }
            let Some((module, _)) = space.find(ProcessAddr(at.address())) else { continue };
            let Some(tables) = module.tables() else { continue };
            match self.kind(*frame, tables) {
                Some(Kind::BeforeStub) => frame.address += 1,
                Some(Kind::Switch(_)) => {
                    let bias = at.address().wrapping_sub(frame.address);
                    switch = Some((index, *at, Binary { id: frame.module, tables, bias }));
                    break;
                }
                _ => {}
            }
        }
        let Some((index, at, binary)) = switch else { return Rewritten::No };
        frames.truncate(first_user + index + 1);

        let sampled = sampled_callers(walked, &at);
        let (mut callers, mut is_complete) = self.go_frames(binary, sampled.iter().copied());
        if !is_complete
            && let Some(live) = self.live_callers(walked, index, binary, &callers, &mut context.schedule)
        {
            (callers, is_complete) = live;
        }
        for caller in callers {
            if let Some(Kind::Switch(switch)) = frames.last().and_then(|last| self.kind(*last, binary.tables))
                && binary.callee(caller) != Some(switch)
            {
                // Up to Go 1.20 a switch has no frame of its own, so frame pointers skip its caller.
                let key = [frames[frames.len().saturating_sub(2)], caller];
                let Some(call) =
                    *self.switch_calls.entry(key).or_insert_with(|| binary.call_between(key, switch))
                else {
                    is_complete = false;
                    break;
                };
                frames.push(call);
            }
            frames.push(caller);
        }
        *walked.end = if is_complete { StackEnd::Complete } else { StackEnd::OtherStack };
        Rewritten::Restructured
    }
}

impl Go {
    fn kind(&mut self, frame: Frame, tables: &ElfTables) -> Option<Kind> {
        *self.kinds.entry(frame).or_insert_with(|| {
            let function = tables.go()?.function(frame.address)?;
            Some(match tables.rule(ElfAddr(frame.address)) {
                _ if function.precedes_switch_stub(frame.address) => Kind::BeforeStub,
                Rule::Root => Kind::Root,
                Rule::Missing if function.switches_stacks() => Kind::Switch(ElfAddr(function.range.start)),
                _ => Kind::Plain,
            })
        })
    }

    /// The frames of return addresses as far as they are Go's, and whether they reach the root.
    fn go_frames(&mut self, binary: Binary, addresses: impl Iterator<Item = u64>) -> (Vec<Frame>, bool) {
        let mut frames = Vec::new();
        for frame in addresses.take(MAX_STACK_FRAMES).map(|address| binary.call_before(address)) {
            let Some(kind) = self.kind(frame, binary.tables) else { break };
            frames.push(frame);
            if kind == Kind::Root {
                return (frames, true);
            }
        }
        (frames, false)
    }

    /// Reads the callers of the switch at `index` from live memory. Gives those that the sample must have
    /// had too, and whether they reach the root.
    fn live_callers(
        &mut self,
        walked: &Walked,
        index: usize,
        binary: Binary,
        sampled: &[Frame],
        schedule: &mut WakeSchedule,
    ) -> Option<(Vec<Frame>, bool)> {
        let (fp, mut memory) = (walked.cursors[index].fp?, ThreadMemory::new(walked.at.tid));
        let mut record = fp;
        let addresses = std::iter::from_fn(|| {
            let address = memory.word(record.checked_add(8)?)?;
            record = memory.word(record)?;
            Some(address)
        });
        let (callers, is_complete) = self.go_frames(binary, addresses);
        if walked.is_still {
            return is_complete.then_some((callers, true));
        }
        schedule.sampled(walked, true);
        let callee = walked.cursors[..index].last()?.address();
        let fits = if sampled.is_empty() {
            binary.calls_c(fp, callee, &mut memory)
        } else {
            callers.starts_with(sampled)
        };
        if !is_complete || !fits {
            return None;
        }
        // After a late read, only the callers that all reads at this frame pointer agree on are trusted.
        let mut is_first = false;
        let common = self.reads.entry((fp, callers.get(1)?.address)).or_insert_with(|| {
            is_first = true;
            callers.clone()
        });
        common.truncate(common.iter().zip(&callers).take_while(|(one, other)| one == other).count());
        if schedule.now().saturating_sub(walked.at.time) < PROMPT_NS {
            return Some((callers, true));
        }
        (!is_first && common.len() > sampled.len()).then(|| (common.clone(), *common == callers))
    }
}
