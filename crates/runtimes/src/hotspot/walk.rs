//! Walks a stack through the JVM's generated code, and the native code between its stretches.
//!
//! A frame that has made a call is laid out as its code blob says. The innermost may be half built, or in a
//! stub that describes nothing. Its caller is then the first of a few candidates that is a real call site.

use std::iter::successors;
use std::rc::Rc;

use farprof_capture::Walked;
use farprof_unwind::{Cursor, Registers};
use farprof_wire::{Frame, MAX_STACK_FRAMES, StackEnd};

use super::code_cache::{Blob, Code, StubKind};
use super::cpu::{CALL_BYTES, CPU, FrameState};
use super::interpreter::Codelet;
use super::method::Method;
use super::nmethod::Nmethod;
use super::{Vm, aarch64};
use crate::aarch64::{IS_NATIVE as IS_AARCH64, LINK_REGISTER};
use crate::cache::Reading;
use crate::memory::read;
use crate::names::{Interner, Name};

// An interpreted frame's words, below its frame pointer.
const SENDER_SP: u64 = 8;
/// Zero unless the frame is in a Java call.
const LAST_SP: u64 = 16;
const METHOD: u64 = 24;
/// JDK 8's frames lack the class's mirror.
const BYTECODE_POINTER_8: u64 = 56;
/// The call stub lies within this distance of the address that methods return to.
const CALL_STUB_BYTES: u64 = 256;
/// A stub with a frame this small has its return address or its caller's `rbp` on top, and never a stale word.
const SMALL_STUB_BYTES: u64 = 16;
/// The most that code pushes beyond its frame, to save registers around a call.
const MAX_PUSHED_WORDS: u64 = 64;

/// The frame of the interpreter's code that takes a monitor. The compilers' stubs have names of their own.
pub const MONITOR_ENTER: &str = "monitorenter";

type Step = Result<Cursor, StackEnd>;

pub struct Walk<'a, 'b> {
    pub vm: &'a mut Vm,
    pub interner: &'a mut Interner,
    pub walked: &'a mut Walked<'b>,
    pub frames: &'a mut Vec<Frame>,
    pub reading: Reading,
    /// The `JavaThread`, if a frame has shown it.
    pub thread: Option<u64>,
    /// The innermost method whose line is known.
    pub leaf: Option<Rc<Method>>,
    /// How many frames came before the first caller that was picked from candidates, until the walk bears that out.
    pub sure_frames: Option<usize>,
    /// The link register of the frame in hand, if it is known.
    pub link: Option<u64>,
}

fn returning_to(pc: u64, sp: u64, fp: Option<u64>) -> Cursor {
    Cursor { pc, sp, fp, sp_is_exact: true, interrupted: false }
}

impl Walk<'_, '_> {
    /// Appends the frames from `at` outwards. `registers` are that frame's, as far as they are known.
    pub fn run(&mut self, mut at: Cursor, mut registers: Registers) -> StackEnd {
        let (mut is_java_callee, mut is_native_callee) = (false, !at.interrupted);
        while self.frames.len() < MAX_STACK_FRAMES {
            let caller = if self.vm.code.holds(at.address()) {
                if std::mem::take(&mut is_native_callee) && IS_AARCH64 && !at.interrupted {
                    at.sp += aarch64::pushed_for_call(self.reading.pid, at.pc);
                }
                self.link = registers.get(LINK_REGISTER);
                self.step(at, &std::mem::take(&mut registers), &mut is_java_callee)
            } else {
                let code = &self.vm.code;
                (is_java_callee, is_native_callee) = (false, true);
                self.walked.resume_until(at, self.frames, |address| code.holds(address))
            };
            at = match caller {
                Ok(caller) if caller.sp > at.sp || at.interrupted && !caller.interrupted => caller,
                Ok(_) => return self.cut(StackEnd::BadUnwindInfo),
                Err(end) => return self.cut(end),
            };
        }
        StackEnd::TooDeep
    }

    /// A candidate that leads nowhere was a stale return address.
    fn cut(&mut self, end: StackEnd) -> StackEnd {
        if let Some(sure) = self.sure_frames
            && !matches!(end, StackEnd::Complete | StackEnd::CopyExhausted | StackEnd::OtherStack)
        {
            self.frames.truncate(sure);
        }
        end
    }

    fn step(&mut self, at: Cursor, registers: &Registers, is_java_callee: &mut bool) -> Step {
        let was_java_callee = std::mem::replace(is_java_callee, true);
        if at.pc == self.vm.call_stub_return {
            self.sure_frames = None;
            self.thread = at.fp.and_then(|fp| self.word(fp.wrapping_add_signed(CPU.call_stub_thread)).ok());
            return self.by_frame_pointer(&at);
        }
        let Some(blob) = self.blob(at.address()) else { return self.give_up() };
        match &blob.code {
            Code::Interpreter(interpreter) => {
                self.interpreted(at, interpreter.codelet(at.address()), registers)
            }
            Code::Compiled(nmethod) => self.compiled(at, &blob, nmethod, was_java_callee),
            Code::Stub(_, StubKind::Upcall) if !at.interrupted => self.by_frame_pointer(&at),
            // Only a virtual thread's barrier is returned to in this way. The frames beyond it are on the heap.
            Code::Stub(..) if was_java_callee && blob.frame_bytes == 0 => Err(StackEnd::OtherStack),
            Code::Stub(frame, kind) => {
                *is_java_callee = false;
                self.frames.push(*frame);
                self.sure_frames.get_or_insert(self.frames.len());
                self.stub(at, &blob, *kind, registers)
            }
        }
    }

    fn blob(&mut self, address: u64) -> Option<Rc<Blob>> {
        self.vm.code.holds(address).then(|| self.vm.code.blob(address, self.reading, self.interner))?
    }

    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        self.walked.memory.word(address).ok_or(StackEnd::CopyExhausted)
    }

    fn give_up(&mut self) -> Step {
        self.frames.push(self.interner.names.unknown());
        Err(StackEnd::NoUnwindInfo)
    }

    fn by_frame_pointer(&mut self, at: &Cursor) -> Step {
        let fp = at.fp.filter(|fp| *fp >= at.sp).ok_or(StackEnd::BadUnwindInfo)?;
        self.past_frame(fp, 16)
    }

    /// The caller of a frame of `bytes`, which ends with the caller's frame pointer and the return address.
    fn past_frame(&mut self, sp: u64, bytes: u64) -> Step {
        let end = sp.wrapping_add(bytes);
        Ok(returning_to(self.word(end.wrapping_sub(8))?, end, self.word(end.wrapping_sub(16)).ok()))
    }

    /// The caller of code that has pushed `bytes`, and has left the frame pointer and any link register alone.
    fn past_pushed(&mut self, at: &Cursor, bytes: u64) -> Step {
        let slot = at.sp.wrapping_add(bytes);
        if IS_AARCH64 {
            return Ok(returning_to(self.link.ok_or(StackEnd::NoUnwindInfo)?, slot, at.fp));
        }
        Ok(returning_to(self.word(slot)?, slot.wrapping_add(8), at.fp))
    }

    /// Whether a Java method can return to `pc`.
    fn is_call_site(&mut self, pc: u64) -> bool {
        pc == self.vm.call_stub_return
            || self.blob(pc.wrapping_sub(1)).is_some_and(|blob| match &blob.code {
                Code::Interpreter(interpreter) => interpreter.codelet(pc) == Codelet::Return,
                Code::Compiled(nmethod) => {
                    nmethod.describes(pc) || pc >= nmethod.code.end || nmethod.is_wrapper()
                }
                Code::Stub(..) => false,
            })
    }

    /// A method returns to a stub if native code called it through one, or if its callers are on the heap.
    fn is_in_stub(&mut self, pc: u64) -> bool {
        self.blob(pc).is_some_and(|blob| blob.frame_bytes == 0 && matches!(blob.code, Code::Stub(..)))
    }

    /// Whether `caller` is a Java call site, and its stack pointer leads to another.
    fn is_java_caller(&mut self, caller: &Cursor) -> bool {
        let compiled = self.blob(caller.address()).filter(|blob| matches!(blob.code, Code::Compiled(_)));
        self.is_call_site(caller.pc)
            && compiled.is_none_or(|blob| {
                let Ok(next) = self.past_frame(caller.sp, blob.frame_bytes) else { return true };
                self.is_call_site(next.pc) || self.is_in_stub(next.pc)
            })
    }

    /// The first Java caller with one of these return addresses and one of these stack pointers.
    fn java_caller(&mut self, at: &Cursor, pcs: &[Option<u64>], sps: &[Option<u64>]) -> Step {
        let pairs = pcs.iter().flatten().flat_map(|pc| sps.iter().flatten().map(move |sp| (*pc, *sp)));
        let mut candidates = pairs.map(|(pc, sp)| returning_to(pc, sp, at.fp));
        candidates.find(|caller| self.is_java_caller(caller)).ok_or(StackEnd::NoUnwindInfo)
    }

    /// Whether the instruction before `pc` is generated code's call into `blob`.
    fn calls_into(&self, pc: u64, blob: &Blob) -> bool {
        let pid = self.reading.pid;
        let target = || {
            let target = (CPU.call_target)(&read(pid, pc - CALL_BYTES as u64)?, pc)?;
            Some(if IS_AARCH64 { aarch64::past_trampoline(pid, target) } else { target })
        };
        self.vm.code.holds(pc) && target().is_some_and(|target| blob.range.contains(&target))
    }

    fn sender_sp(&self, registers: &Registers) -> Option<u64> {
        registers.get((CPU.sender_sp)(self.vm.version))
    }

    fn interpreted(&mut self, at: Cursor, codelet: Codelet, registers: &Registers) -> Step {
        let (method_register, sender_register) = (registers.get(CPU.method), self.sender_sp(registers));
        if let Codelet::Entry { frame_start, .. } = codelet
            && frame_start.is_none_or(|start| at.pc <= start + CPU.entering_bytes)
            && at.interrupted
        {
            let Some(method) = method_register.and_then(|method| self.vm.methods.at(method, self.reading))
            else {
                return self.give_up();
            };
            self.frames.push(method.frame(Some(0), self.interner));
            let has_started = frame_start.is_some_and(|start| at.pc > start);
            let on_stack =
                self.past_pushed(&at, if has_started { 8 } else { 0 }).ok().map(|caller| caller.pc);
            let fp = if has_started && IS_AARCH64 { self.by_frame_pointer(&at)?.fp } else { at.fp };
            // The return address moves through a register while room is made for the locals.
            let pcs = [on_stack, registers.get(CPU.entry_return)];
            return self.java_caller(&Cursor { fp, ..at }, &pcs, &[sender_register]);
        }
        if matches!(codelet, Codelet::Entry { frame_start: None, .. }) {
            // The entry of an intrinsic has called native code, with no frame of its own.
            return self.give_up();
        }
        let is_entering = at.interrupted && matches!(codelet, Codelet::Entry { .. });
        let fp = at.fp.unwrap_or(0);
        let mut slot = |below: u64| {
            fp.checked_sub(below).filter(|slot| *slot >= at.sp).and_then(|slot| self.walked.memory.word(slot))
        };
        let (sender_sp, last_sp, method) = (slot(SENDER_SP), slot(LAST_SP), slot(METHOD));
        let saved_pointer = slot(if self.vm.version == 8 { BYTECODE_POINTER_8 } else { CPU.bytecode_slot });
        let is_being_built = is_entering && fp >= at.sp && fp - at.sp < CPU.bytecode_slot;
        if at.interrupted
            && last_sp != Some(0)
            && !is_being_built
            && !matches!(codelet, Codelet::Invoke | Codelet::Return)
        {
            // It has removed its frame, so the frame pointer is no longer its own.
            let values =
                |numbers: &[u16]| Vec::from_iter(numbers.iter().map(|number| registers.get(*number)));
            let pcs = [vec![self.past_pushed(&at, 0).ok().map(|caller| caller.pc)], values(CPU.exit_returns)];
            return self.java_caller(&at, &pcs.concat(), &values(CPU.exit_sps)).or_else(|_| self.give_up());
        }
        if fp < at.sp {
            return self.give_up();
        }
        let mut caller = self.by_frame_pointer(&at)?;
        caller.sp = sender_sp.or(sender_register).ok_or(StackEnd::BadUnwindInfo)?;

        let takes_monitor =
            matches!(codelet, Codelet::MonitorEnter | Codelet::Entry { takes_monitor: true, .. });
        if takes_monitor && !at.interrupted {
            self.frames.push(self.interner.frame(Name::plain(MONITOR_ENTER)));
        }
        let method = method.or(method_register).and_then(|method| self.vm.methods.at(method, self.reading));
        self.leaf = self.leaf.take().or(method.clone());
        let frame = method.and_then(|method| {
            if method.bytecode.is_empty() || is_entering {
                return Some(method.frame(Some(0), self.interner));
            }
            let mut pointers = [registers.get(CPU.bytecode_pointer), saved_pointer].into_iter().flatten();
            let index =
                (pointers.find(|pointer| method.bytecode.contains(pointer))? - method.bytecode.start) as u32;
            // `monitorenter` steps past itself before it blocks.
            let back = u32::from(codelet == Codelet::MonitorEnter && !at.interrupted);
            Some(method.frame(Some(index.saturating_sub(back)), self.interner))
        });
        self.frames.push(frame.unwrap_or(self.interner.names.unknown()));
        Ok(caller)
    }

    fn compiled(&mut self, mut at: Cursor, blob: &Blob, nmethod: &Nmethod, is_java_callee: bool) -> Step {
        if !at.interrupted && at.pc >= nmethod.code.end {
            at.pc = self.word(at.sp.wrapping_add(nmethod.original_pc_slot))?;
        }
        let is_described = !at.interrupted && (nmethod.describes(at.pc) || nmethod.is_wrapper());
        if is_java_callee && !is_described {
            // Other code has taken the place of that which was sampled.
            return self.give_up();
        }
        let (state, address) = match at.interrupted {
            true => nmethod.stop_at(self.reading.pid, at.pc, blob.frame_bytes),
            false => (FrameState::Whole, at.address()),
        };
        let is_in_body = state == FrameState::Whole && at.pc >= nmethod.framed;
        let methods = &mut self.vm.methods;
        let scope =
            is_in_body.then(|| nmethod.scope_at(address, self.reading, methods, self.interner)).flatten();
        if let Some(scope) = scope {
            self.leaf.get_or_insert_with(|| scope.method.clone());
            self.frames
                .extend(successors(Some(&scope), |scope| scope.caller.as_ref()).map(|scope| scope.frame));
        } else if is_described && !nmethod.is_wrapper() {
            self.frames.push(self.interner.names.unknown());
        } else {
            let Some(method) = methods.at(nmethod.method, self.reading) else { return self.give_up() };
            self.frames.push(method.frame((at.pc < nmethod.framed).then_some(0), self.interner));
        }

        let caller = match state {
            FrameState::Pushed(bytes) => self.past_pushed(&at, bytes),
            FrameState::OnlyLink => self.past_frame(at.sp, 16),
            FrameState::Whole => self.past_frame(at.sp, blob.frame_bytes),
        }?;
        if is_described {
            return Ok(caller);
        }
        self.sure_frames.get_or_insert(self.frames.len());
        if self.is_java_caller(&caller) {
            return Ok(caller);
        }
        // Between calls, the code may have saved registers below its frame.
        for pushed in 1..=MAX_PUSHED_WORDS {
            if let Ok(caller) = self.past_frame(at.sp, blob.frame_bytes + 8 * pushed)
                && self.calls_into(caller.pc, blob)
                && self.is_java_caller(&caller)
            {
                return Ok(caller);
            }
        }
        if self.is_in_stub(caller.pc) { Ok(caller) } else { Err(StackEnd::NoUnwindInfo) }
    }

    fn stub(&mut self, at: Cursor, blob: &Blob, kind: StubKind, registers: &Registers) -> Step {
        if blob.frame_bytes > 0 && !at.interrupted {
            let caller = self.past_frame(at.sp, blob.frame_bytes)?;
            // A method that polls on its way out has no frame left, and no description there.
            let interrupted = kind == StubKind::Safepoint && !self.is_call_site(caller.pc);
            if interrupted || self.is_call_site(caller.pc) || self.calls_into(caller.pc, blob) {
                return Ok(Cursor { interrupted, ..caller });
            }
        }
        let bare = self.past_pushed(&at, 0).ok();
        match kind {
            StubKind::Frameless => return self.past_pushed(&at, 0),
            // An adapter holds the return address in a register while it moves the arguments.
            StubKind::Dispatch if at.interrupted => {
                let sps = [bare.map(|caller| caller.sp), self.sender_sp(registers), Some(at.sp)];
                let pcs = [bare.map(|caller| caller.pc), registers.get(CPU.entry_return)];
                return self.java_caller(&at, &pcs, &sps);
            }
            // It may have aligned the stack for a call.
            StubKind::Unwind => {
                let candidates = [0, 8].map(|pushed| self.past_pushed(&at, pushed).ok());
                let caller = candidates.into_iter().flatten().find(|caller| self.is_java_caller(caller));
                return caller.ok_or(StackEnd::NoUnwindInfo);
            }
            _ => {}
        }
        let framed = self.by_frame_pointer(&at).ok();
        if at.pc.abs_diff(self.vm.call_stub_return) < CALL_STUB_BYTES {
            return framed.filter(|caller| !self.vm.code.holds(caller.pc)).ok_or(StackEnd::NoUnwindInfo);
        }
        let whole = self.past_frame(at.sp, blob.frame_bytes).ok().filter(|_| blob.frame_bytes > 0);
        if blob.frame_bytes > 0 {
            // A stub with a frame of its own may have been jumped to, so the call does not lead to it.
            let own = framed.filter(|caller| caller.sp <= at.sp + blob.frame_bytes);
            let small = bare.filter(|_| blob.frame_bytes <= SMALL_STUB_BYTES);
            if let Some(caller) =
                [own, small, whole].into_iter().flatten().find(|caller| self.is_java_caller(caller))
            {
                return Ok(caller);
            }
        }
        // A link register keeps the return address after a frame has been built.
        let mut candidates = if IS_AARCH64 { vec![framed, whole, bare] } else { vec![bare, framed, whole] };
        candidates.extend((1..=MAX_PUSHED_WORDS).map(|words| self.past_pushed(&at, 8 * words).ok()));
        let caller = candidates.into_iter().flatten().find(|caller| self.calls_into(caller.pc, blob));
        let caller = caller.ok_or(StackEnd::NoUnwindInfo)?;
        Ok(Cursor { sp: caller.sp + if kind == StubKind::SubtypeCheck { 16 } else { 0 }, ..caller })
    }
}
