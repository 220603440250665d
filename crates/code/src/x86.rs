//! x86, in 32 and 64 bits.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Formatter, InstructionInfoFactory, IntelFormatter, Mnemonic,
    OpAccess, OpKind, Register,
};

use crate::instruction::{FIRST_VECTOR, Registers, is_any, starts_with_any};
use crate::{Class, Flow, Instruction};

/// Where programs that are not position-independent are linked. A smaller displacement is an offset.
const LOWEST_FIXED_ADDRESS: u64 = 0x40_0000;

pub fn text(bits: u32, address: u64, code: &[u8]) -> String {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    let mut text = String::new();
    formatter.format(&Decoder::with_ip(bits, code, address, DecoderOptions::NONE).decode(), &mut text);
    text
}

pub fn decode(bits: u32, start: u64, code: &[u8]) -> Vec<Instruction> {
    let mut factory = InstructionInfoFactory::new();
    let instructions = Decoder::with_ip(bits, code, start, DecoderOptions::NONE).into_iter();
    instructions.map(|decoded| describe(&decoded, &mut factory)).collect()
}

fn describe(decoded: &iced_x86::Instruction, factory: &mut InstructionInfoFactory) -> Instruction {
    let info = factory.info(decoded);
    let is_read = |access| !matches!(access, OpAccess::None | OpAccess::Write | OpAccess::NoMemAccess);
    let is_written = |access| {
        !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
    };
    let registers = |is_wanted: fn(OpAccess) -> bool| {
        let used = info.used_registers().iter().filter(|used| is_wanted(used.access()));
        used.fold(0, |all, used| all | bit(used.register()))
    };
    let (class, vector_bits) = classify(decoded);
    let adds_to_stack =
        decoded.mnemonic() == Mnemonic::Add && bit(decoded.op0_register()) == bit(Register::RSP);
    Instruction {
        address: decoded.ip(),
        length: decoded.len().max(1) as u8,
        flow: match decoded.flow_control() {
            FlowControl::ConditionalBranch => Flow::Branch,
            FlowControl::UnconditionalBranch => Flow::Jump,
            FlowControl::IndirectBranch => Flow::Indirect,
            FlowControl::Return => Flow::Return,
            FlowControl::Exception => Flow::Stop,
            _ if matches!(decoded.mnemonic(), Mnemonic::Hlt | Mnemonic::Int3) => Flow::Stop,
            _ => Flow::Next,
        },
        class,
        referent: referent(decoded),
        vector_bits,
        loads: info.used_memory().iter().any(|memory| is_read(memory.access())),
        stores: class != Class::Call && info.used_memory().iter().any(|memory| is_written(memory.access())),
        reads: registers(is_read),
        writes: registers(is_written),
        addressing: bit(decoded.memory_base()) | bit(decoded.memory_index()),
        is_indexed: decoded.memory_index() != Register::None,
        pops: adds_to_stack || matches!(decoded.mnemonic(), Mnemonic::Pop | Mnemonic::Leave),
        ..Instruction::default()
    }
}

fn bit(register: Register) -> Registers {
    match register.full_register() {
        full if full.is_gpr() => 1 << full.number(),
        full if full.is_vector_register() => 1 << (FIRST_VECTOR as usize + full.number()),
        _ => 0,
    }
}

fn referent(decoded: &iced_x86::Instruction) -> Option<u64> {
    if matches!(decoded.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64) {
        return Some(decoded.near_branch_target());
    }
    let is_flat = decoded.segment_prefix() == Register::None;
    let address = decoded.memory_displacement64();
    let is_address = decoded.is_ip_rel_memory_operand() || is_flat && address >= LOWEST_FIXED_ADDRESS;
    (is_address && decoded.op_kinds().any(|kind| kind == OpKind::Memory)).then_some(address)
}

/// By the mnemonic, whose spelling is regular: `v`, then `p` for integer vectors or a suffix for floats.
fn classify(decoded: &iced_x86::Instruction) -> (Class, u32) {
    let name = format!("{:?}", decoded.mnemonic()).to_ascii_lowercase();
    let operands = || (0..decoded.op_count()).map(|operand| decoded.op_register(operand));
    let vectors = operands().filter(|register| register.is_vector_register() || register.is_mm());
    let bits = vectors.map(|register| 8 * register.size() as u32).max().unwrap_or(0);
    if bits == 0 {
        return (classify_scalar(decoded, &name), 0);
    }
    let name = name.strip_prefix('v').unwrap_or(&name);
    let sources: Vec<_> = operands().rev().take(2).collect();
    if starts_with_any(name, "pxor xorp psub pcmpeq") && matches!(sources[..], [a, b] if a == b) {
        // It makes a constant.
        return (Class::Other, 0);
    }
    let is_packed = ["ps", "pd", "ph"].iter().any(|suffix| name.ends_with(suffix));
    let moves = "mov broadcast pbroadcast pmov maskmov pmaskmov gather pgather scatter pscatter lddqu \
                 shuf pshuf unpck punpck pack perm palignr align insert pinsr extract pextr blend pblend \
                 compress pcompress expand pexpand pslldq psrldq";
    let (class, is_vector) = match name {
        _ if starts_with_any(name, moves) => {
            let moved = 8 * decoded.memory_size().size() as u32;
            return (Class::Other, if moved >= 128 { moved } else { 0 });
        }
        _ if starts_with_any(name, "p aes sha gf2p8") => (Class::Integer, true),
        _ if starts_with_any(name, "and or xor") => (Class::FloatLogic, true),
        _ if starts_with_any(name, "div sqrt") => (Class::Divide, is_packed),
        _ if starts_with_any(name, "add sub hadd hsub fmadd fmsub fnmadd fnmsub") => {
            (Class::FloatAdd, is_packed)
        }
        _ if name.starts_with("cvt") => {
            (Class::Float, is_packed || name.ends_with("dq") || name.ends_with("qq"))
        }
        _ => (Class::Float, is_packed),
    };
    (class, if is_vector { bits } else { 0 })
}

fn classify_scalar(decoded: &iced_x86::Instruction, name: &str) -> Class {
    let touches_memory = decoded.op_kinds().any(|kind| kind == OpKind::Memory);
    let integer = "add adc sub sbb inc dec neg not and andn or xor shl shr sar sal rol ror rorx shlx shrx sarx \
                   shld shrd mul imul mulx adcx adox lea cmp test bt bsf bsr lzcnt tzcnt popcnt bswap crc32";
    match decoded.flow_control() {
        FlowControl::Call | FlowControl::IndirectCall => Class::Call,
        FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
            Class::Branch
        }
        _ if decoded.has_lock_prefix() || name == "xchg" && touches_memory => Class::Atomic,
        _ if is_any(name, "nop int3") => Class::Padding,
        _ if starts_with_any(name, "div idiv fdiv fidiv fsqrt fprem") => Class::Divide,
        _ if starts_with_any(name, "fadd fsub fiadd fisub") => Class::FloatAdd,
        _ if starts_with_any(name, "fmul fimul fcom fucom fabs fchs") => Class::Float,
        _ if is_any(name, integer) => Class::Integer,
        _ => Class::Other,
    }
}
