//! Machine code as text, with the targets of calls named.

use iced_x86::{Formatter, IntelFormatter, OpKind};
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

pub struct Instruction {
    pub address: u64,
    /// The address of its last byte.
    pub last: u64,
    pub text: String,
}

/// An instruction's length and text, and the address that it refers to.
type Decoded = (usize, String, Option<u64>);

/// `architecture` is as `uname -m` prints it. `name_of` names the function at an address.
pub fn disassemble(
    architecture: &str,
    start: u64,
    code: &[u8],
    name_of: impl Fn(u64) -> Option<String>,
) -> Option<Vec<Instruction>> {
    let decoded = match architecture {
        "x86_64" => x86(64, start, code),
        "i686" => x86(32, start, code),
        "aarch64" => aarch64(start, code),
        _ => return None,
    };
    start.checked_add(code.len() as u64)?;
    let mut next = start;
    let instructions = decoded.into_iter().map(|(length, mut text, target)| {
        if let Some(name) = target.and_then(&name_of) {
            text += &format!(" <{name}>");
        }
        let address = next;
        next += length as u64;
        Instruction { address, last: next - 1, text }
    });
    Some(instructions.collect())
}

fn x86(bits: u32, start: u64, code: &[u8]) -> Vec<Decoded> {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    let instructions =
        iced_x86::Decoder::with_ip(bits, code, start, iced_x86::DecoderOptions::NONE).into_iter();
    let decoded = instructions.map(|instruction| {
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        let branch = matches!(instruction.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64)
            .then(|| instruction.near_branch_target());
        let slot = instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
        (instruction.len().max(1), text, branch.or(slot))
    });
    decoded.collect()
}

fn aarch64(start: u64, code: &[u8]) -> Vec<Decoded> {
    let decoder = InstDecoder::default();
    let decoded = code.as_chunks::<4>().0.iter().enumerate().map(|(index, word)| {
        let Ok(instruction) = decoder.decode(&mut U8Reader::new(word)) else {
            return (4, format!(".inst {:#010x}", u32::from_le_bytes(*word)), None);
        };
        let text = instruction.to_string();
        let offset = instruction
            .operands
            .iter()
            .find_map(|operand| if let Operand::PCOffset(offset) = operand { Some(*offset) } else { None });
        // The library writes a target as `$+0x10`.
        let Some((offset, (before, _))) = offset.zip(text.rsplit_once('$')) else { return (4, text, None) };
        let address = start.wrapping_add(4 * index as u64);
        let is_page = instruction.opcode == Opcode::ADRP;
        let target = if is_page { address & !0xfff } else { address }.wrapping_add_signed(offset);
        (4, format!("{before}{target:#x}"), (!is_page).then_some(target))
    });
    decoded.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(architecture: &str, code: &[u8]) -> Vec<String> {
        let name_of = |address| (address == 0x2000).then(|| "callee".to_owned());
        disassemble(architecture, 0x1000, code, name_of)
            .unwrap()
            .into_iter()
            .map(|instruction| instruction.text)
            .collect()
    }

    #[test]
    fn calls_are_named_on_both_architectures() {
        let x86 = [0xe8, 0xfb, 0x0f, 0, 0, 0xff, 0x15, 0xf5, 0x0f, 0, 0, 0x75, 0xf3];
        assert_eq!(
            texts("x86_64", &x86),
            ["call 0x2000 <callee>", "call qword ptr [0x2000] <callee>", "jne 0x1000"]
        );
        let arm = [0x9400_0400_u32, 0x54ff_ffe1, 0xb000_0000, 0xd65f_03c0].map(u32::to_le_bytes);
        assert_eq!(
            texts("aarch64", arm.as_flattened()),
            ["bl 0x2000 <callee>", "b.ne 0x1000", "adrp x0, 0x2000", "ret"]
        );
    }

    #[test]
    fn thirty_two_bit_code_has_its_own_decoding_or_none() {
        let code = [0x40, 0xa1, 0x10, 0, 0, 0, 0xe8, 0xf5, 0x0f, 0, 0];
        assert_eq!(texts("i686", &code), ["inc eax", "mov eax, [0x10]", "call 0x2000 <callee>"]);
        assert!(disassemble("arm", 0, &code, |_| None).is_none());
    }

    #[test]
    fn any_bytes_are_covered_exactly_once() {
        let mut random = fastrand::Rng::with_seed(3);
        let code: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(200_000).collect();
        for architecture in ["x86_64", "i686", "aarch64"] {
            let instructions = disassemble(architecture, 0, &code, |_| None).unwrap();
            assert_eq!(instructions.last().unwrap().last, code.len() as u64 - 1);
        }
    }
}
