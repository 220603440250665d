//! 64-bit RISC-V.

use disc_v::Isa;

use crate::instruction::{FIRST_VECTOR, Registers, is_any, starts_with_any};
use crate::{Class, Instruction};

pub fn text(instruction: &Instruction, code: &[u8]) -> String {
    match (instruction.length, instruction.referent) {
        // `auipc` and `jalr`, by the assembler's names for the pair. A call's offset is in ra.
        (8, Some(target)) if code.starts_with(&[0x97]) && code[1] & 15 == 0 => format!("call {target:#x}"),
        (8, Some(target)) => format!("tail {target:#x}"),
        _ => disc_v::decode_bytes(Isa::Rv64, instruction.address, code)
            .map_or_else(|| crate::linked::data_text(code), |found| found.to_string()),
    }
}

/// The registers that some operands name. Floating-point and vector registers are not told apart.
fn registers(operands: &str) -> impl Iterator<Item = Registers> {
    operands.split([',', '(', ')']).filter_map(|word| {
        let (kind, number) =
            word.split_at(word.find(|letter: char| letter.is_ascii_digit()).unwrap_or(word.len()));
        let (first, count) = match kind {
            "ra" | "sp" => return Some(if kind == "ra" { 1 << 1 } else { 1 << 2 }),
            "t" => (5, 7),
            "s" => (12, 12),
            "a" => (24, 8),
            "ft" => (FIRST_VECTOR, 12),
            "fs" => (FIRST_VECTOR + 12, 12),
            "fa" => (FIRST_VECTOR + 24, 8),
            "v" => (FIRST_VECTOR, 32),
            _ => return None,
        };
        Some(1 << (first + number.parse::<u32>().ok().filter(|number| *number < count)?))
    })
}

/// Describes each instruction in turn.
pub fn describer(vector_bits: u32) -> impl FnMut(&str) -> Instruction {
    // There is no indexed load, so an index is added first. These registers hold such sums.
    let mut sums: Registers = 0;
    move |text| {
        let (name, operands) = text.split_once(' ').unwrap_or((text, ""));
        let (values, address) = operands.rsplit_once('(').unwrap_or((operands, ""));
        let accesses = |starts: &str| !address.is_empty() && starts_with_any(name, starts);
        let (loads, stores, class) =
            (accesses("l fl vl amo"), accesses("s fs vs amo"), classify(name, !address.is_empty()));
        let results = usize::from((loads || !stores) && !starts_with_any(name, "j beq bne blt bge bgt ble"));
        let union = |registers: &mut dyn Iterator<Item = Registers>| registers.fold(0, |all, one| all | one);
        let (writes, addressing) =
            (union(&mut registers(values).take(results)), union(&mut registers(address)));
        let is_indexed = addressing & sums != 0;
        sums = if is_any(name, "add sh2add sh3add sh2add.uw sh3add.uw") {
            sums | writes
        } else {
            sums & !writes
        };
        let accumulates = starts_with_any(name, "vfmacc vfnmacc vfmsac vfnmsac vfmadd vmacc");
        Instruction {
            class,
            vector_bits: if name.starts_with('v') && (class != Class::Other || loads || stores) {
                vector_bits
            } else {
                0
            },
            loads,
            stores,
            reads: union(&mut registers(values).skip(if accumulates { 0 } else { results })) | addressing,
            writes,
            addressing,
            is_indexed,
            ..Instruction::default()
        }
    }
}

fn classify(name: &str, has_address: bool) -> Class {
    let moves = "fmv fence csr ecall vset vmv vfmv vslide vrgather vmerge vcompress .";
    match name.strip_prefix('v').unwrap_or(name) {
        _ if starts_with_any(name, "lr. sc. amo") => Class::Atomic,
        _ if has_address || is_any(name, "mv li lui auipc") || starts_with_any(name, moves) => Class::Other,
        plain if starts_with_any(plain, "div rem fdiv fsqrt") => Class::Divide,
        plain if starts_with_any(plain, "fadd fsub fmadd fmsub fnm fmacc fmsac") => Class::FloatAdd,
        plain if plain.starts_with('f') => Class::Float,
        _ => Class::Integer,
    }
}
