//! 32-bit Arm, in both its instruction sets.

use thumb_asm::Cond;
use thumb_asm::isa::{Target, decode_halfwords};
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv7::InstDecoder;

use crate::instruction::{FIRST_VECTOR, Form, Registers, starts_with_any};
use crate::{Class, Instruction};

const ALWAYS: u8 = 14;

pub fn text(instruction: &Instruction, code: &[u8]) -> String {
    let half = |index: usize| code.as_chunks().0.get(index).map_or(0, |half| u16::from_le_bytes(*half));
    let (address, word) = (instruction.address as u32, u32::from(half(1)) << 16 | u32::from(half(0)));
    let found = match instruction.form {
        Form::Thumb { condition } => thumb([half(0), half(1)], address, condition),
        _ => arm(word, instruction),
    };
    // The address of a literal is no operand.
    found.map(|text| text.replace("], 0x", "] @ 0x")).unwrap_or_else(|| {
        match (instruction.form, instruction.length) {
            (Form::Plain, _) => format!(".inst {word:#010x}"),
            (_, 2) => format!(".inst.n {:#06x}", half(0)),
            _ => format!(".inst.w {:#010x}", word.rotate_left(16)),
        }
    })
}

/// `condition` may come from an earlier `it`.
fn thumb([first, second]: [u16; 2], address: u32, condition: u8) -> Option<String> {
    let mut instruction = decode_halfwords(first, second, address, Target::Union)?;
    let Some(condition) =
        Cond::from_bits(condition).filter(|_| condition < ALWAYS && instruction.cond.is_none())
    else {
        return Some(instruction.to_string());
    };
    // There the narrow forms set no flags.
    instruction.sets_flags &= first >= 0xe800;
    let mut text = instruction.to_string();
    text.insert_str(text.find(['.', ' ']).unwrap_or(text.len()), condition.suffix());
    Some(text)
}

fn arm(word: u32, instruction: &Instruction) -> Option<String> {
    // The library for this set knows no floating point or NEON, whose Thumb encodings differ only in the top byte.
    let (condition, rest) = ((word >> 28) as u8, word & 0xff_ffff);
    let as_thumb = match word >> 24 {
        0xf2 => Some(0xef00_0000 | rest),
        0xf3 => Some(0xff00_0000 | rest),
        // So with `pld` and `nop`.
        0xf5 if word & 0xf0_f000 == 0xd0_f000 => Some(0xf890_0000 | word & 0xf_ffff),
        0xe3 if rest == 0x20_f000 => Some(0xbf00_0000),
        0xf4 if word >> 20 & 1 == 0 => Some(0xf900_0000 | rest),
        ..0xf0 if matches!(word >> 24 & 15, 12..=14) && word >> 9 & 7 == 5 => {
            Some(0xe000_0000 | word << 4 >> 4)
        }
        _ => None,
    };
    if let Some(word) = as_thumb {
        return thumb(
            [(word >> 16) as u16, word as u16],
            (instruction.address as u32).wrapping_add(4),
            condition,
        );
    }
    let text = InstDecoder::default().decode(&mut U8Reader::new(&word.to_le_bytes())).ok()?.to_string();
    // The library writes a target as `$+0x10`.
    Some(match instruction.referent.zip(text.rsplit_once('$')) {
        Some((target, (before, _))) => format!("{before}{target:#x}"),
        None => text,
    })
}

/// The registers that some operands name. Vector registers of different sizes are not told apart.
fn registers(operands: &str) -> impl Iterator<Item = Registers> {
    operands.split([' ', ',', '{', '}', '[', ']', '!', '-', ':']).filter_map(|word| {
        let named = ["sb", "sl", "fp", "ip", "sp", "lr"].iter().position(|name| *name == word);
        let numbered = || {
            let (kind, number) = word.split_at_checked(1)?;
            let number = number.parse::<u32>().ok().filter(|number| *number < 32)?;
            "rsdq".contains(kind).then_some(if kind == "r" { number } else { FIRST_VECTOR + number })
        };
        Some(1 << named.map(|index| 9 + index as u32).or_else(numbered)?)
    })
}

pub fn describe(text: &str) -> Instruction {
    let (name, operands) = text.split_once(' ').unwrap_or((text, ""));
    let (loads, stores) =
        (starts_with_any(name, "ld pop vld vpop tb"), starts_with_any(name, "st push vst vpush"));
    let class = classify(name, operands);
    let (values, address) = match (operands.split_once('['), operands.split_once('{')) {
        (Some(both), _) if loads || stores => both,
        (None, Some((base, list))) if loads || stores => (list, base),
        _ => (operands, ""),
    };
    let has = |kind: char| {
        values.split([' ', '{']).any(|word| word.starts_with(kind) && registers(word).next().is_some())
    };
    let vector_bits = match () {
        _ if !name.starts_with('v')
            || class == Class::Other && !starts_with_any(name, "vld1 vld2 vld3 vld4 vst1 vst2 vst3 vst4") =>
        {
            0
        }
        _ if has('q') || class == Class::Other && registers(values).count() > 1 => 128,
        _ if has('d') && !name.contains("f64") => 64,
        _ => 0,
    };
    let has_result = !stores && !starts_with_any(name, "cmp cmn tst teq vcmp bx blx cb");
    let results = if loads { usize::MAX } else { usize::from(has_result) };
    let union = |registers: &mut dyn Iterator<Item = Registers>| registers.fold(0, |all, one| all | one);
    let addressing = union(&mut registers(address));
    let accumulates = starts_with_any(name, "vmla vmls vfm vfnm vnmla vnmls");
    Instruction {
        class,
        vector_bits,
        loads,
        stores,
        reads: union(&mut registers(values).skip(if accumulates { 0 } else { results })) | addressing,
        writes: union(&mut registers(values).take(results)),
        addressing,
        is_indexed: addressing.count_ones() > 1,
        ..Instruction::default()
    }
}

fn classify(name: &str, operands: &str) -> Class {
    let moves = "ld st push pop mov adr it pl mrs msr mrc mcr dmb dsb isb svc .inst \
                 vld vst vpush vpop vmov vmrs vmsr vdup vext vzip vuzp vtrn vtb vrev vswp";
    let is_float = name.contains(".f");
    match () {
        _ if starts_with_any(name, "ldrex strex") => Class::Atomic,
        _ if starts_with_any(name, moves) || operands.is_empty() => Class::Other,
        _ if starts_with_any(name, "sdiv udiv vdiv vsqrt") => Class::Divide,
        _ if is_float && starts_with_any(name, "vadd vsub vmla vmls vfm vfnm vnmla vnmls") => Class::FloatAdd,
        _ if is_float => Class::Float,
        _ => Class::Integer,
    }
}
