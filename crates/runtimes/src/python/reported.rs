//! The Python frames that the heap shim reports, from inside the thread that allocates.

use farprof_capture::{AddressSpace, LoadedModule};
use farprof_wire::{Frame, ModuleId};

use super::code_cache::CodeCache;
use super::interpreter::Interpreter;
use crate::Runtimes;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ReportedFrame {
    /// `None` for one that is not shown.
    frame: Option<Frame>,
    is_entry: bool,
}

/// The interpreter of a program that has the shim.
pub struct ReportedPython {
    module: ModuleId,
    interpreter: Interpreter,
    codes: CodeCache,
    unknown: Frame,
}

impl ReportedPython {
    /// `module` is in `space`. `Err` says why its Python frames cannot be read.
    pub fn recognise(
        module: &LoadedModule,
        space: &AddressSpace,
        runtimes: &mut Runtimes,
    ) -> Option<Result<Self, String>> {
        let interpreter = Interpreter::recognise(module)?;
        let (start, _, address) = space.modules().find(|(_, own, _)| own.id == module.id)?;
        let unknown = runtimes.python()?.interner.names.unknown();
        Some(interpreter.map(|interpreter| Self {
            module: module.id,
            codes: interpreter.codes(start.0.wrapping_sub(address.0)),
            interpreter,
            unknown,
        }))
    }

    /// Names a frame from the three words that the shim sent. It is unknown if its code has been freed since.
    pub fn frame(
        &mut self,
        pid: u32,
        [code, instruction, fingerprint]: [u64; 3],
        runtimes: &mut Runtimes,
    ) -> ReportedFrame {
        let found = self.codes.with_fingerprint(pid, code & !1, fingerprint);
        let frame = if let Some(found) = found
            && let Some(offset) = self.codes.offset_in(pid, &found, instruction)
            && let Some(python) = runtimes.python()
        {
            found.frame(offset, &mut python.interner)
        } else {
            Some(self.unknown)
        };
        ReportedFrame { frame, is_entry: code & 1 != 0 }
    }

    /// Gives the frames of a stack with `python` in place of the interpreter's. All are outermost first.
    pub fn interleave(
        &self,
        native: &[Frame],
        python: &[ReportedFrame],
        is_complete: bool,
        mut give: impl FnMut(Frame),
    ) {
        let evaluates =
            |frame: &Frame| frame.module == self.module && self.interpreter.evaluates(frame.address);
        let mut groups = python.chunk_by(|_, callee| !callee.is_entry);
        // The innermost call of the evaluator may be setting up or clearing away its frame.
        let spare =
            native.iter().filter(|frame| evaluates(frame)).count().checked_sub(groups.clone().count());
        let fits = is_complete && matches!(spare, Some(0 | 1)) && !python.is_empty();
        let mut is_inside = false;
        for frame in native {
            is_inside |= evaluates(frame);
            if !evaluates(frame) {
                if !is_inside || frame.module != self.module || !self.interpreter.owns(frame.address) {
                    give(*frame);
                }
            } else if fits {
                for frame in groups.next().unwrap_or_default().iter().filter_map(|frame| frame.frame) {
                    give(frame);
                }
            } else {
                give(self.unknown);
            }
        }
    }
}
