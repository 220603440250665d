//! Recognises a CPython binary by its exports, which stripping leaves, or else by its symbol table.

use std::ffi::CStr;
use std::ops::Range;

use farprof_capture::LoadedModule;
use farprof_cpython::{Layout, ObjectLayout, UnknownBuild};
use farprof_elf::{Elf, ElfAddr, Machine};
use rustc_hash::FxHashMap;

use super::code_cache::CodeCache;
use super::embedded;
use super::process::Process;
use crate::interpreter::cold_part;

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";

pub struct Interpreter {
    pub layout: Layout,
    objects: ObjectLayout,
    code_type: ElfAddr,
    /// `_PyRuntime`, which has the GIL.
    runtime: Range<u64>,
    /// Its parts of a program that it is linked into. `None` if the whole file is its own.
    own_code: Option<Vec<Range<u64>>>,
    /// The function that runs bytecode, and the piece that the compiler split from it.
    evaluator: [Range<u64>; 2],
    /// Its code before the first bytecode runs.
    entry: Range<u64>,
}

impl Interpreter {
    /// `None` for any other file. `Err` says why its Python frames cannot be read.
    pub fn recognise(module: &LoadedModule) -> Option<Result<Self, String>> {
        let elf = module.elf().filter(|elf| elf.machine.is_64_bit())?;
        let path = &module.definition.path;
        let is_exported = elf.export("PyCode_Type").is_some() && elf.export(EVALUATOR).is_some();
        if !is_exported {
            elf.section(embedded::RUNTIME_SECTION)?;
        }
        let symbols = if is_exported { FxHashMap::default() } else { embedded::symbols(elf) };
        let symbol = |name: &str| symbols.get(name).cloned().or_else(|| elf.export(name));
        let (Some(code_type), Some(hot)) = (symbol("PyCode_Type"), symbol(EVALUATOR)) else {
            return Some(Err(format!(
                "{path} has Python linked in, but is stripped of its symbols, so its stacks are native only. \
                 Keep the symbol table, or link with -rdynamic."
            )));
        };
        let version = symbol("Py_Version").and_then(|version| elf.bytes_from(version.start)?.first_chunk());
        let has = |name: &CStr| name.to_str().is_ok_and(|name| symbol(name).is_some());
        let layout = match Layout::of_build(version.copied().map(u32::from_le_bytes), has) {
            Ok(layout) => layout,
            Err(build) => {
                let build = match build {
                    UnknownBuild::Version { minor, is_free_threaded: false } => format!("Python 3.{minor}"),
                    UnknownBuild::Version { minor, .. } => format!("a free-threaded Python 3.{minor}"),
                    UnknownBuild::Old => "Python 3.7 or older".to_owned(),
                };
                return Some(Err(format!(
                    "{path} is {build}, so its stacks are native only. Python frames need CPython 3.8 to 3.15, \
                     or a free-threaded 3.13 or 3.14."
                )));
            }
        };
        let file_name = path.rsplit('/').next().unwrap_or_default();
        let is_alone = file_name.trim_start_matches("lib").starts_with("python");
        let hot = hot.start.0..hot.end.0;
        let cold = module.tables().and_then(|tables| cold_part(tables, &hot)).unwrap_or_default();
        // From 3.11 on, the evaluator jumps back to its start for each Python call, so being there proves nothing.
        let entry_bytes = if layout.is_inlined() { None } else { entry_bytes(elf, hot.start) };
        let entry = hot.start..hot.start + entry_bytes.unwrap_or(0);
        Some(Ok(Self {
            layout,
            objects: ObjectLayout::of(&layout)?,
            code_type: code_type.start,
            runtime: symbol("_PyRuntime").map_or(0..0, |runtime| runtime.start.0..runtime.end.0),
            own_code: (!is_alone).then(|| embedded::interpreter_code(elf)),
            evaluator: [hot, cold],
            entry,
        }))
    }

    /// A process that has it loaded `bias` above its own addresses.
    pub fn process(&self, bias: u64) -> Process {
        let runtime = self.runtime.start.wrapping_add(bias)..self.runtime.end.wrapping_add(bias);
        Process::new(self.codes(bias), self.objects.clone(), runtime)
    }

    /// Whether code of its file is the interpreter's, and not that of a program that it is linked into.
    pub fn owns(&self, address: u64) -> bool {
        self.own_code.as_ref().is_none_or(|parts| {
            parts
                .get(parts.partition_point(|part| part.end <= address))
                .is_some_and(|part| part.contains(&address))
        })
    }

    /// For a process that has it loaded `bias` above its own addresses.
    pub fn codes(&self, bias: u64) -> CodeCache {
        CodeCache::new(self.layout, self.code_type.0.wrapping_add(bias))
    }

    pub fn evaluates(&self, address: u64) -> bool {
        self.evaluator.iter().any(|part| part.contains(&address))
    }

    /// Whether the evaluator has yet to run any bytecode, so that its stack holds an earlier call's values.
    pub fn is_entering(&self, address: u64) -> bool {
        self.entry.contains(&address)
    }
}

/// The distance to the evaluator's first computed jump, which runs its first instruction.
fn entry_bytes(elf: &Elf, start: u64) -> Option<u64> {
    const MOST: usize = 1024;
    let mut code = elf.bytes_from(ElfAddr(start))?.windows(4).take(MOST).enumerate();
    let is_jump = |(offset, bytes): &(usize, &[u8])| match elf.machine {
        Machine::X86_64 => matches!(bytes, [0xff, 0x24 | 0xe0..=0xe7, ..]),
        Machine::Aarch64 => offset % 4 == 0 && matches!(bytes, [_, 0..=3, 0x1f, 0xd6]),
        Machine::X86 | Machine::Arm | Machine::Riscv64 | Machine::Other => false,
    };
    code.find(is_jump).map(|(offset, _)| offset as u64)
}
