//! Recognises a binary that holds V8, and says where the fields of its objects are.
//!
//! Node.js exports some of the layout as `v8dbg_*` constants. The rest is fixed for each version of V8, so
//! only the versions in [`VERSIONS`] are read.

use std::ops::Range;

use farprof_capture::LoadedModule;
use farprof_elf::{Elf, ElfAddr};
use farprof_unwind::{Binary as _, ElfTables};

use crate::aarch64::{self, IS_NATIVE as IS_AARCH64};

/// The interpreter's `ldr x2, [x21, x1]; blr x2`, or `mov rcx, [r15 + 8 * r10]; call rcx`. Every interpreted frame
/// returns to just after it.
const DISPATCH: &[u8] =
    if IS_AARCH64 { b"\xa2\x6a\x61\xf8\x40\0\x3f\xd6" } else { b"\x4b\x8b\x0c\xd7\xff\xd1" };
/// `stp d14, d15, [sp, -16]!; stp d12, d13, [sp, -16]!`
const ENTRY_START: &[u8] = b"\xee\x3f\xbf\x6d\xec\x37\xbf\x6d";
/// The built-ins take about 2 MB, and the interpreter's entry is within this much of their start.
const BUILTINS_HEAD: usize = 256 << 10;
const BYTECODE_SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";

/// What the constants leave out. Offsets are in bytes.
#[derive(Clone, Copy)]
pub struct Version {
    number: (u32, u32),
    /// In a `SharedFunctionInfo`.
    pub shared_scope: usize,
    pub shared_script: usize,
    /// Whether a `ScopeInfo` has its source positions before its variables, and not after.
    pub has_early_positions: bool,
    /// In a `BytecodeArray`.
    pub bytecode_positions: usize,
    /// In a `Code`: its deoptimisation data or its bytecode. Its table of positions is the next word.
    pub code_data: usize,
    pub code_flags: usize,
    pub code_size: usize,
    /// How many flags lie below each offset in a table of positions.
    pub position_flags: u32,
}

const NODE_20: Version = Version {
    number: (11, 3),
    shared_scope: 16,
    shared_script: 32,
    has_early_positions: false,
    bytecode_positions: 32,
    code_data: 16,
    code_flags: 48,
    code_size: 56,
    position_flags: 1,
};
const NODE_22: Version =
    Version { number: (12, 4), bytecode_positions: 24, code_data: 8, code_size: 52, ..NODE_20 };
const NODE_24: Version = Version {
    number: (13, 6),
    shared_scope: 24,
    shared_script: 40,
    has_early_positions: true,
    code_flags: 52,
    code_size: 56,
    ..NODE_22
};
const NODE_26: Version = Version { number: (14, 6), position_flags: 2, ..NODE_24 };
pub const KNOWN: &str = "It reads Node.js 20, 22, 24 and 26, without pointer compression";
const VERSIONS: [Version; 4] = [NODE_20, NODE_22, NODE_24, NODE_26];

/// Instance types, which each object's map holds.
pub struct Types {
    pub bytecode: u16,
    pub code: u16,
    pub debug_info: u16,
    pub instructions: u16,
    pub interpreter_data: u16,
    pub scope: u16,
    pub script: u16,
    pub shared: u16,
    pub shared_wrapper: Option<u16>,
    pub byte_arrays: [u16; 2],
}

pub struct Layout {
    pub version: Version,
    pub types: Types,
    /// In a `JSFunction`.
    pub function_shared: u64,
    /// The sizes of the headers of a `BytecodeArray` and of an `InstructionStream`.
    pub bytecode_header: u64,
    pub instructions_header: u64,
    /// Counted in words after the map.
    pub scope_variables: u64,
    /// Indexes in deoptimisation data. The inlining positions follow the function.
    pub deopt_literals: usize,
    pub deopt_id: usize,
    pub deopt_function: usize,
    /// The kinds of code after this one are optimised.
    pub baseline_kind: u64,
    pub regexp_frame: u64,
    pub wasm_frame: u64,
    /// Three rows, one for each width of operands. Empty if the binary was stripped of them.
    pub bytecode_sizes: Vec<u8>,
    /// The interpreter and the other machine code that V8 generated when it was built.
    pub builtins: Range<u64>,
    /// On aarch64, those among them that C++ calls.
    pub entries: Vec<Range<u64>>,
}

impl Layout {
    /// `None` for any other file. `Err` names a V8 that cannot be read.
    pub fn recognise(module: &LoadedModule) -> Option<Result<Self, String>> {
        let elf = module.elf()?;
        let part = |name| constant(elf, &format!("_ZN2v88internal7Version6{name}_E"));
        elf.export("v8dbg_SmiTag")?;
        let number = part("major").zip(part("minor"));
        let version = VERSIONS.into_iter().find(|known| Some(known.number) == number);
        let is_plain = constant(elf, "v8dbg_TaggedSize") == Some(8);
        let layout = version.filter(|_| is_plain).and_then(|version| Self::read(module.tables()?, version));
        Some(layout.ok_or_else(|| match number {
            Some((major, minor)) if version.is_some() => format!("an unusual build of V8 {major}.{minor}"),
            Some((major, minor)) => format!("V8 {major}.{minor}"),
            None => "an unknown version of V8".to_owned(),
        }))
    }

    fn read(tables: &ElfTables, version: Version) -> Option<Self> {
        let elf = tables.elf();
        let value = |name: &str| constant(elf, &format!("v8dbg_{name}")).map(u64::from);
        let kind = |name: &str| value(&format!("type_{name}_TYPE")).map(|kind| kind as u16);
        let index = |name: &str| value(&format!("DeoptimizationData{name}Index")).map(|index| index as usize);
        let byte_array = kind("ByteArray__BYTE_ARRAY")?;
        let builtins = find_builtins(tables)?;
        Some(Self {
            version,
            types: Types {
                bytecode: kind("BytecodeArray__BYTECODE_ARRAY")?,
                code: kind("Code__CODE")?,
                debug_info: kind("DebugInfo__DEBUG_INFO")?,
                instructions: kind("InstructionStream__INSTRUCTION_STREAM")?,
                interpreter_data: kind("InterpreterData__INTERPRETER_DATA")?,
                scope: kind("ScopeInfo__SCOPE_INFO")?,
                script: kind("Script__SCRIPT")?,
                shared: kind("SharedFunctionInfo__SHARED_FUNCTION_INFO")?,
                shared_wrapper: kind("SharedFunctionInfoWrapper__SHARED_FUNCTION_INFO_WRAPPER"),
                byte_arrays: [byte_array, kind("TrustedByteArray__TRUSTED_BYTE_ARRAY").unwrap_or(byte_array)],
            },
            function_shared: value("class_JSFunction__shared__SharedFunctionInfo")?,
            bytecode_header: value("class_BytecodeArray__data__uintptr_t")?,
            instructions_header: if version.number == NODE_20.number { 16 } else { 32 },
            scope_variables: value("scopeinfo_idx_first_vars")?,
            deopt_literals: index("LiteralArray")?,
            deopt_id: index("OptimizationId")?,
            deopt_function: index("InliningPositions")?.checked_sub(1)?,
            baseline_kind: value("CodeKindBaseline")?,
            regexp_frame: value("frametype_IrregexpFrame")?,
            wasm_frame: value("frametype_WasmFrame")?,
            bytecode_sizes: bytecode_sizes(elf).unwrap_or_default(),
            entries: if IS_AARCH64 { find_entries(elf, builtins.start)? } else { Vec::new() },
            builtins,
        })
    }
}

/// Whether `address` is where a bytecode's handler returns to.
pub fn follows_dispatch(elf: &Elf, address: u64) -> bool {
    let code = elf.bytes_from(ElfAddr(address.wrapping_sub(DISPATCH.len() as u64)));
    code.is_some_and(|code| code.starts_with(DISPATCH))
}

fn constant(elf: &Elf, name: &str) -> Option<u32> {
    // A zero has no bytes in the file.
    let bytes = elf.bytes_from(elf.export(name)?.start).and_then(<[u8]>::first_chunk);
    Some(bytes.copied().map_or(0, u32::from_le_bytes))
}

fn bytecode_sizes(elf: &Elf) -> Option<Vec<u8>> {
    let table = elf.symbol(BYTECODE_SIZES)?;
    Some(elf.bytes_from(table.start)?.get(..(table.end.0 - table.start.0) as usize)?.to_vec())
}

/// The built-ins are one long gap in the unwind tables. This needs no symbols.
fn find_builtins(tables: &ElfTables) -> Option<Range<u64>> {
    let header = tables.tables().eh_frame_hdr;
    let start =
        |pair: &[u8; 8]| header.address.wrapping_add_signed((i64::from_le_bytes(*pair) as i32).into());
    let gaps = header.search_table()?.1.windows(2).map(|pairs| start(&pairs[0])..start(&pairs[1]));
    gaps.filter(|gap| gap.end.wrapping_sub(gap.start) > BUILTINS_HEAD as u64).find_map(|gap| {
        let start = tables.function_bounds(ElfAddr(gap.start)).map_or(gap.start, |last| last.end.0);
        let head = tables.elf().bytes_from(ElfAddr(start))?.get(..BUILTINS_HEAD)?;
        memchr::memmem::find(head, DISPATCH).map(|_| start..gap.end)
    })
}

fn find_entries(elf: &Elf, builtins: u64) -> Option<Vec<Range<u64>>> {
    let head = elf.bytes_from(ElfAddr(builtins))?.get(..BUILTINS_HEAD)?;
    let entry = |start: usize| {
        let length = 4 * aarch64::instructions(&head[start..]).position(|word| word == aarch64::RETURN)?;
        Some(builtins + start as u64..builtins + (start + length) as u64)
    };
    memchr::memmem::find_iter(head, ENTRY_START).map(entry).collect()
}
