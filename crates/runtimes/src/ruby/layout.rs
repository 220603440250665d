//! Recognises a binary that holds CRuby, by its exports, and says how that version lays out its structures.

use std::ops::Range;

use farprof_capture::LoadedModule;
use farprof_elf::ElfAddr;
use farprof_unwind::ElfTables;
use rustc_hash::FxHashMap;

use super::yjit;
use crate::aarch64::IS_NATIVE as IS_AARCH64;

pub const KNOWN: &str = "It reads Ruby 3.1 to 3.4 and 4.0, as built by GCC";

// By their DWARF numbers. Ruby's source asks for these two.
pub const PLACE_REGISTER: u16 = if IS_AARCH64 { 19 } else { 14 };
pub const FRAME_REGISTER: u16 = if IS_AARCH64 { 20 } else { 15 };
/// Where the execution context may be: in YJIT's register, or in the compiler's choice.
pub const CONTEXT_REGISTERS: &[u16] =
    if IS_AARCH64 { &[21, 22, 23, 24, 25, 26, 27, 28] } else { &[yjit::CONTEXT_REGISTER, 3, 6, 13] };
/// `ldr x19, [x20]` or `mov r14, [r15]`. Before it, the frame has changed and the place has not.
pub const LOAD_PLACE: &[u8] = if IS_AARCH64 { b"\x93\x02\x40\xf9" } else { b"\x4d\x8b\x37" };
/// `str x19, [x20]` or `jmp [r14]`, with which the evaluator goes on to an instruction. GCC gives it at least 80 of
/// the one, or ten of the other.
const DISPATCH: &[u8] = if IS_AARCH64 { b"\x93\x02\0\xf9" } else { b"\x41\xff\x26" };
const MIN_DISPATCHES: u32 = if IS_AARCH64 { 32 } else { 4 };

/// Offsets and sizes are in bytes.
pub struct Layout {
    /// Of an `rb_control_frame_t`.
    pub frame_bytes: u64,
    /// Of `insns_info`, in an `rb_iseq_constant_body`.
    pub line_info: usize,
    /// Up to 3.1, a short string has its length in its flags, and a first line is a Ruby integer.
    pub is_before_3_2: bool,
    /// `vm_exec_core`, which has no symbol in a stripped file.
    pub evaluator: Range<u64>,
}

impl Layout {
    /// `None` for any other file. `Err` names a Ruby that cannot be read.
    pub fn recognise(module: &LoadedModule) -> Option<Result<Self, String>> {
        let elf = module.elf()?;
        let version = elf.bytes_from(elf.export("ruby_api_version")?.start)?.as_chunks().0;
        let [major, minor] = version.first_chunk()?.map(u32::from_le_bytes);
        let (frame_bytes, line_info) = match (major, minor) {
            (3, 1) => (64, 120),
            (3, 2) => (64, 112),
            (3, 3 | 4) | (4, 0) => (56, 112),
            _ => return Some(Err(format!("Ruby {major}.{minor}"))),
        };
        let evaluator = module.tables().and_then(find_evaluator);
        let is_before_3_2 = (major, minor) < (3, 2);
        let layout = evaluator.map(|evaluator| Self { frame_bytes, line_info, is_before_3_2, evaluator });
        Some(layout.ok_or_else(|| format!("an unusual build of Ruby {major}.{minor}")))
    }
}

/// The function with the most dispatches. They also show that it keeps its state in the usual registers.
fn find_evaluator(tables: &ElfTables) -> Option<Range<u64>> {
    let mut counts = FxHashMap::<Range<u64>, u32>::default();
    for segment in tables.elf().segments.iter().filter(|segment| segment.executable) {
        for offset in memchr::memmem::find_iter(tables.elf().bytes_from(segment.address)?, DISPATCH) {
            let address = segment.address.0 + offset as u64;
            if let Some(function) = tables.function_bounds(ElfAddr(address)) {
                *counts.entry(function.start.0..function.end.0).or_default() += 1;
            }
        }
    }
    let (function, count) = counts.into_iter().max_by_key(|(_, count)| *count)?;
    (count >= MIN_DISPATCHES).then_some(function)
}
