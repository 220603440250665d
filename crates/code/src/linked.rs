//! What 32-bit Arm and RISC-V share. The unwinder's decoder knows their flow of control, the mode of Arm's code, and
//! the data within it.

use farprof_unwind::linked::Flow as Linked;
use farprof_unwind::sweep::{Item, sweep};
use farprof_unwind::{Arch, Placed};

use crate::instruction::{Case, Form};
use crate::{Class, Flow, Instruction, InstructionSet};

/// `describe` gives what an instruction's text tells.
pub fn decode(
    (set, arch): (InstructionSet, Arch),
    start: u64,
    code: &[u8],
    mut describe: impl FnMut(&str) -> Instruction,
) -> (Vec<Instruction>, Vec<Case>) {
    let (mut instructions, mut all_cases) = (Vec::<Instruction>::new(), Vec::new());
    let code = Placed { address: start, bytes: code };
    sweep(
        arch,
        code,
        |address| address == start,
        |pc, item| {
            let (found, cases) = match item {
                Item::Code(found, cases) => (found, cases),
                Item::Data(length) => {
                    if let Some(call) = instructions.last_mut().filter(|last| last.class == Class::Call) {
                        call.flow = Flow::Stop;
                    }
                    let data =
                        Instruction { class: Class::Padding, form: Form::Data, ..Instruction::default() };
                    return instructions.push(Instruction { address: pc, length, ..data });
                }
            };
            let (address, condition) = (pc & !1, found.condition);
            all_cases.extend(
                cases.into_iter().map(|case| Case { switch: instructions.len(), address: case & !1 }),
            );
            let (flow, class, referent) = match found.flow {
                Linked::Next => (Flow::Next, found.is_padding.then_some(Class::Padding), None),
                Linked::Call(target) => (Flow::Next, Some(Class::Call), target),
                Linked::Jump(target) => (Flow::Jump, Some(Class::Branch), Some(target)),
                Linked::Indirect | Linked::Switch(_) => (Flow::Indirect, Some(Class::Branch), None),
                Linked::Return(_) => (Flow::Return, Some(Class::Other), None),
                Linked::Trap if found.is_padding => (Flow::Next, Some(Class::Padding), None),
                Linked::Trap => (Flow::Stop, Some(Class::Other), None),
            };
            let (length, referent) = (found.length, referent.map(|target| target & !1));
            let form = if pc & 1 == 1 { Form::Thumb { condition } } else { Form::Plain };
            let placed = Instruction { address, length, form, referent, ..Instruction::default() };
            let described = describe(&set.text(&placed, code.bytes_from(address)));
            instructions.push(Instruction {
                address,
                length,
                form,
                referent,
                flow: if found.is_conditional() && flow != Flow::Next { Flow::Branch } else { flow },
                class: class.unwrap_or(described.class),
                pops: found.moves(arch.stack_pointer() as u8) > 0,
                // The cases are known, and need not be guessed.
                is_indexed: described.is_indexed && !matches!(found.flow, Linked::Switch(_)),
                ..described
            });
        },
    );
    (instructions, all_cases)
}

pub fn data_text(bytes: &[u8]) -> String {
    let value = bytes.iter().rfold(0u64, |value, byte| value << 8 | u64::from(*byte));
    let directive = match bytes.len() {
        4 => ".word",
        2 => ".short",
        _ => ".byte",
    };
    format!("{directive} {value:#0digits$x}", digits = 2 + 2 * bytes.len())
}
