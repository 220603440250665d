//! Recognises a binary that holds PHP, and says how that version lays out its structures.

use std::ops::Range;

use farprof_capture::LoadedModule;
use farprof_elf::{Elf, ElfAddr};
use farprof_unwind::Rule;

use crate::aarch64;
use crate::interpreter::cold_part;

pub const KNOWN: &str = "It reads PHP 8.1 to 8.5, as built by GCC without thread safety";
/// Every build has this header for HTTP, and the version follows it.
const VERSION_MARK: &[u8] = b"X-Powered-By: PHP/";
const PROLOGUE_BYTES: usize = 96;

// By their DWARF numbers. PHP's source asks GCC for these registers.
pub const FRAME_REGISTER: u16 = if aarch64::IS_NATIVE { 27 } else { 14 };
pub const PLACE_REGISTER: u16 = if aarch64::IS_NATIVE { 28 } else { 15 };

/// Offsets are in bytes.
pub struct Layout {
    /// The address of `executor_globals.vm_stack`. `current_execute_data` is two words later.
    pub vm_stack: ElfAddr,
    // In `zend_op_array`.
    pub temporaries: usize,
    pub variables: usize,
    pub opcode_count: usize,
    pub opcodes: usize,
    /// The first and the last line follow it.
    pub file: usize,
    /// The functions that it defines when it runs. Their number lies 12 bytes before.
    pub closures: usize,
    /// `execute_ex`, and the piece that the compiler split from it.
    evaluator: [Range<u64>; 2],
    /// Where it keeps its caller's two registers, below its caller's stack pointer. Its tables do not say.
    pub saved: [(u16, i64); 2],
}

impl Layout {
    /// `None` for any other file. `Err` names a PHP that cannot be read.
    pub fn recognise(module: &LoadedModule) -> Option<Result<Self, String>> {
        let elf = module.elf()?;
        let hot = elf.export("zend_call_function").and(elf.export("execute_ex"))?;
        let version = version(elf).unwrap_or("of an unknown version");
        let (vm_stack, temporaries, variables, opcode_count, opcodes, file, closures) =
            match version.rsplit_once('.') {
                Some(("8.1", _)) => (472, 64, 60, 68, 72, 144, 184),
                Some(("8.2", _)) => (472, 56, 76, 80, 88, 152, 192),
                Some(("8.3", _)) => (472, 64, 72, 76, 80, 144, 184),
                Some(("8.4", _)) => (472, 72, 92, 96, 104, 168, 200),
                Some(("8.5", _)) => (496, 72, 92, 96, 104, 168, 200),
                _ => return Some(Err(format!("PHP {version}"))),
            };
        let Some(globals) = elf.export("executor_globals") else {
            return Some(Err(format!("a thread-safe PHP {version}")));
        };
        let Some((saved, body)) = saved_registers(module, hot.start) else {
            return Some(Err(format!("an unusual build of PHP {version}")));
        };
        let cold = module.tables().and_then(|tables| cold_part(tables, &(hot.start.0..hot.end.0)));
        let (vm_stack, evaluator) =
            (ElfAddr(globals.start.0 + vm_stack), [body..hot.end.0, cold.unwrap_or_default()]);
        Some(Ok(Self {
            vm_stack,
            temporaries,
            variables,
            opcode_count,
            opcodes,
            file,
            closures,
            evaluator,
            saved,
        }))
    }

    pub fn evaluates(&self, address: u64) -> bool {
        self.evaluator.iter().any(|part| part.contains(&address))
    }
}

fn version(elf: &Elf) -> Option<&str> {
    let data = elf.bytes().get(elf.section(".rodata")?.stored)?;
    let rest = &data[memchr::memmem::find(data, VERSION_MARK)? + VERSION_MARK.len()..];
    let length = rest.iter().take(16).take_while(|byte| byte.is_ascii_digit() || **byte == b'.').count();
    str::from_utf8(&rest[..length]).ok()
}

/// Finds the evaluator's stores of the two registers, and gives the address after both too. They also show that it
/// keeps its state there.
fn saved_registers(module: &LoadedModule, start: ElfAddr) -> Option<([(u16, i64); 2], u64)> {
    let prologue = module.elf()?.bytes_from(start)?.get(..PROLOGUE_BYTES)?;
    let store = |number: u16| {
        let mut windows =
            (start.0..).zip(prologue.windows(5)).step_by(if aarch64::IS_NATIVE { 4 } else { 1 });
        windows.find_map(|(address, code)| {
            let decode = if aarch64::IS_NATIVE { aarch64_store } else { x86_64_store };
            let Store { is_from_frame_pointer, offset, length } = decode(code, number)?;
            let Rule::Simple { from_frame_pointer, cfa_offset, .. } = module.rule(ElfAddr(address)) else {
                return None;
            };
            let slot = offset - i64::from(cfa_offset);
            (from_frame_pointer == is_from_frame_pointer).then_some(((number, slot), address + length))
        })
    };
    let (frame, place) = (store(FRAME_REGISTER)?, store(PLACE_REGISTER)?);
    Some(([frame.0, place.0], frame.1.max(place.1)))
}

/// An instruction that stores a register on the stack.
struct Store {
    is_from_frame_pointer: bool,
    offset: i64,
    length: u64,
}

/// `mov [rbp + n], REGISTER` or `mov [rsp + n], REGISTER`.
fn x86_64_store(code: &[u8], register: u16) -> Option<Store> {
    let (is_from_frame_pointer, offset, length) = match *code {
        [0x4c, 0x89, operands, offset, _] if u16::from(operands) == 0x45 | (register & 7) << 3 => {
            (true, offset, 4)
        }
        [0x4c, 0x89, operands, 0x24, offset] if u16::from(operands) == 0x44 | (register & 7) << 3 => {
            (false, offset, 5)
        }
        _ => return None,
    };
    Some(Store { is_from_frame_pointer, offset: (offset as i8).into(), length })
}

/// `stp FIRST, SECOND, [sp, n]` or `str FIRST, [sp, n]`.
fn aarch64_store(code: &[u8], register: u16) -> Option<Store> {
    let word = aarch64::instructions(code).next()?;
    let [is_first, is_second] = [word, word >> 10].map(|field| field & 31 == register.into());
    let words = match word & 0xffc0_03e0 {
        0xa900_03e0 if is_first || is_second => (word >> 15 & 0x7f) + u32::from(is_second),
        0xf900_03e0 if is_first => word >> 10 & 0xfff,
        _ => return None,
    };
    Some(Store { is_from_frame_pointer: false, offset: 8 * i64::from(words), length: 4 })
}
