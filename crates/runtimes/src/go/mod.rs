//! Joins a goroutine's stack to the work that it does on its thread's: the runtime's, and calls to C.
//!
//! The sample's copy is of the thread's stack alone. But Go keeps frame pointers, which lead from one
//! stack to the other, and the kernel follows them as it samples. Where C code has used that register
//! for something else, the goroutine is read afterwards, and must still show a call to that code.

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
    Root,
    /// It stands for the instruction after it.
    BeforeStub,
    /// With the start of its function.
    Switch(ElfAddr),
}

#[derive(Default)]
pub struct Go {
    modules: FxHashSet<ModuleId>,
    /// `None` for code that is not Go's.
    kinds: FxHashMap<Frame, Option<Kind>>,
    /// Calls to a switch, by the frames on either side of them.
    switch_calls: FxHashMap<[Frame; 2], Option<Frame>>,
    /// The inner frames that all reads have shown from a frame pointer, by the caller of its function.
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

    /// The call to `switch` that lies between two frames, or the start of its function if that has several.
    /// The function is the one that `outer` calls, or else the one that holds the closure of `inner`.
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
    // Code that leaves the register alone is not in the chain, and nor is its caller.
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
            let module = self.modules.contains(&frame.module).then(|| space.find(ProcessAddr(at.address())));
            let Some(tables) = module.flatten().and_then(|(module, _)| module.tables()) else { continue };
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
        let (mut callers, mut is_whole) = self.go_frames(binary, sampled.iter().copied());
        if !is_whole
            && let Some(live) = self.live_callers(walked, index, binary, &callers, &mut context.schedule)
        {
            (callers, is_whole) = live;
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
                    is_whole = false;
                    break;
                };
                frames.push(call);
            }
            frames.push(caller);
        }
        *walked.end = if is_whole { StackEnd::Complete } else { StackEnd::OtherStack };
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

    /// The callers of the switch at `index` as they are now, as far as they are sure to be the sample's, and
    /// whether they reach the root.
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
        let (callers, is_whole) = self.go_frames(binary, addresses);
        if walked.is_still {
            return is_whole.then_some((callers, true));
        }
        schedule.sampled(walked.at, true);
        let callee = walked.cursors[..index].last()?.address();
        let fits = if sampled.is_empty() {
            binary.calls_c(fp, callee, &mut memory)
        } else {
            callers.starts_with(sampled)
        };
        (is_whole && fits).then_some(())?;
        // A late read will do as far as this place has only ever had one chain of callers.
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
