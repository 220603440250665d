//! aarch64. The decoder knows no SVE, so that is classed by the groups of its encoding.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

use crate::instruction::{FIRST_VECTOR, Registers, is_any, starts_with_any};
use crate::{Class, Flow, Instruction};

/// The text of one instruction, and the address in it.
fn disassemble(address: u64, word: &[u8; 4]) -> Option<(String, Option<u64>)> {
    let instruction = InstDecoder::default().decode(&mut U8Reader::new(word)).ok()?;
    let text = instruction.to_string();
    let offset = (instruction.operands.iter())
        .find_map(|operand| if let Operand::PCOffset(offset) = operand { Some(*offset) } else { None });
    // The library writes a target as `$+0x10`.
    let Some((offset, (before, _))) = offset.zip(text.rsplit_once('$')) else { return Some((text, None)) };
    let is_page = instruction.opcode == Opcode::ADRP;
    let target = if is_page { address & !0xfff } else { address }.wrapping_add_signed(offset);
    Some((format!("{before}{target:#x}"), Some(target)))
}

pub fn text(address: u64, code: &[u8]) -> String {
    let word = code.first_chunk().unwrap_or(&[0; 4]);
    disassemble(address, word)
        .map_or_else(|| format!(".inst {:#010x}", u32::from_le_bytes(*word)), |both| both.0)
}

pub fn decode(start: u64, code: &[u8], scalable_bits: u32) -> Vec<Instruction> {
    // The page that `adrp` last put in each register.
    let mut pages = [None; 32];
    let decode_one = |(word, address): (&[u8; 4], u64)| {
        let bits = u32::from_le_bytes(*word);
        let mut instruction = match disassemble(address, word) {
            _ if bits >> 25 & 15 == 2 => scalable(bits, scalable_bits),
            Some((text, referent)) => Instruction { referent, ..describe(&text) },
            None => Instruction::default(),
        };
        let within_page = pages[(bits >> 5 & 31) as usize].zip(offset_in_page(bits));
        let page = instruction.referent.take_if(|_| bits & 0x9f00_0000 == 0x9000_0000);
        for (register, held) in pages.iter_mut().enumerate() {
            if instruction.writes >> register & 1 != 0
                || matches!(instruction.flow, Flow::Jump | Flow::Return)
            {
                *held = page;
            }
        }
        let referent = instruction.referent.or(within_page.map(|(page, offset)| page | offset));
        Instruction { address, length: 4, referent, ..instruction }
    };
    code.as_chunks().0.iter().zip((start..=u64::MAX).step_by(4)).map(decode_one).collect()
}

/// What an `add`, or a load or store with an unsigned offset, adds to its register.
fn offset_in_page(bits: u32) -> Option<u64> {
    let immediate = u64::from(bits >> 10 & 0xfff);
    match bits {
        _ if bits & 0xffc0_0000 == 0x9100_0000 => Some(immediate),
        _ if bits & 0xff80_0000 == 0x3d80_0000 => Some(immediate << 4),
        _ if bits & 0x3b00_0000 == 0x3900_0000 => Some(immediate << (bits >> 30)),
        _ => None,
    }
}

/// The registers that some operands name.
fn registers(operands: &str) -> impl Iterator<Item = Registers> {
    operands.split([' ', ',', '{', '}', '[', ']', '.']).filter_map(|word| {
        let (kind, number) = word.split_at_checked(1)?;
        let number = number.parse::<u32>().ok().filter(|number| *number < 32)?;
        Some(1 << if "wx".contains(kind) { number } else { FIRST_VECTOR + number })
    })
}

fn describe(text: &str) -> Instruction {
    let (name, operands) = text.split_once(' ').unwrap_or((text, ""));
    let flow = match name {
        "b" => Flow::Jump,
        _ if starts_with_any(name, "b. bc. cbz cbnz tbz tbnz") => Flow::Branch,
        _ if name.starts_with("ret") => Flow::Return,
        _ if is_any(name, "brk udf hlt") => Flow::Stop,
        _ if name.starts_with("br") => Flow::Indirect,
        _ => Flow::Next,
    };
    let class = if matches!(flow, Flow::Next | Flow::Return | Flow::Stop) {
        classify(name, operands)
    } else {
        Class::Branch
    };
    let (loads, stores) = (name.starts_with("ld"), name.starts_with("st"));
    let (values, address) = match loads || stores {
        true => operands.rsplit_once('[').unwrap_or((operands, "")),
        false => (operands, ""),
    };
    let has_shape = |shapes: &str| values.split(['.', ',', '}']).any(|shape| is_any(shape, shapes));
    let vector_bits = match () {
        _ if class == Class::Other && !loads && !stores => 0,
        _ if has_shape("16b 8h 4s 2d") || values.starts_with('q') && (loads || stores) => 128,
        _ if has_shape("8b 4h 2s") => 64,
        _ => 0,
    };
    let has_result =
        !stores && class != Class::Branch && !starts_with_any(name, "cmp cmn tst ccmp fcmp fccmp");
    let results = if loads { usize::MAX } else { usize::from(has_result) };
    let union = |registers: &mut dyn Iterator<Item = Registers>| registers.fold(0, |all, one| all | one);
    let writes = union(&mut registers(values).take(results));
    let addressing = union(&mut registers(address));
    let accumulates = starts_with_any(name, "fmla fmls mla mls");
    Instruction {
        flow,
        class,
        vector_bits,
        loads,
        stores,
        reads: union(&mut registers(values).skip(if accumulates { 0 } else { results })) | addressing,
        writes,
        addressing,
        is_indexed: addressing.count_ones() > 1,
        pops: loads && values.contains("x30") || text.starts_with("add sp"),
        ..Instruction::default()
    }
}

fn classify(name: &str, operands: &str) -> Class {
    let moves = "ld st mov fmov dup ins umov smov zip uzp trn ext tbl tbx xtn adr prf mrs msr dmb dsb isb ret \
                 brk udf hlt bti hint pac aut yield svc csel fcsel";
    let is_atomic =
        starts_with_any(name, "ldadd ldclr ldset ldeor stadd stclr stset swp cas ldxr ldaxr stxr stlxr");
    match name {
        "nop" => Class::Padding,
        _ if name == "bl" || name.starts_with("blr") => Class::Call,
        _ if is_atomic => Class::Atomic,
        _ if starts_with_any(name, moves) || operands.is_empty() => Class::Other,
        _ if is_any(name, "fdiv fsqrt sdiv udiv") => Class::Divide,
        _ if starts_with_any(name, "fadd fsub fmadd fmsub fnmadd fnmsub fmla fmls") => Class::FloatAdd,
        _ if name.starts_with('f') || name.ends_with("cvtf") => Class::Float,
        _ => Class::Integer,
    }
}

fn scalable(bits: u32, scalable_bits: u32) -> Instruction {
    let accumulator = 1 << (FIRST_VECTOR + (bits & 31));
    if bits & 0xff3f_e000 == 0x6518_2000 {
        // `fadda` adds the elements to a scalar, one after another.
        return Instruction {
            class: Class::FloatAdd,
            reads: accumulator,
            writes: accumulator,
            ..Default::default()
        };
    }
    let is_predicated = bits >> 21 & 1 == 0;
    let is_prefix = bits & 0xff3e_e000 == 0x0410_2000;
    // An `orr` of a register with itself is a move.
    let is_logic = bits & 0xff20_fc00 == 0x0420_3000 && bits >> 5 & 31 != bits >> 16 & 31;
    let class = match bits >> 24 {
        _ if bits & 0xff3e_e000 == 0x650c_8000 || bits & 0xff3f_e000 == 0x650d_a000 => Class::Divide,
        0x64 | 0x65 => Class::Float,
        0x24 | 0x44 | 0x45 => Class::Integer,
        _ if is_logic => Class::Integer,
        // The rest of this group counts elements, makes indices and copies registers.
        0x04 if is_predicated && !is_prefix || !is_predicated && matches!(bits >> 13 & 7, 0 | 3 | 4) => {
            Class::Integer
        }
        _ => Class::Other,
    };
    let (loads, stores) = (matches!(bits >> 29, 4..=6), bits >> 29 == 7);
    let vector_bits = if class != Class::Other || loads || stores { scalable_bits } else { 0 };
    Instruction { class, vector_bits, loads, stores, ..Instruction::default() }
}
