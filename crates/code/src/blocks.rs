//! Basic blocks, and the edges between them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::instruction::{self, Case, Registers, is_any, starts_with_any};
use crate::{Class, Flow, Instruction, loops};

/// How far before an indirect jump the load from its table can be.
const SWITCH_INSTRUCTIONS: usize = 8;
/// So many jumps through one table are those with which each case of an interpreter goes to the next.
const THREADED_JUMPS: usize = 3;

/// Instructions that run one after another. A call does not end a block.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Block {
    pub instructions: Range<usize>,
    pub successors: Vec<usize>,
    /// Whether a jump leads here, so that a listing needs its label.
    pub is_target: bool,
    pub innermost_loop: Option<usize>,
}

pub fn never_returns(function: &str) -> bool {
    let name = function.trim_end_matches("@plt");
    let names = "abort exit _exit _Exit quick_exit pthread_exit err errx longjmp _longjmp siglongjmp \
                 __longjmp_chk __assert_fail __stack_chk_fail __chk_fail __cxa_throw __cxa_rethrow \
                 _Unwind_Resume std::terminate";
    let starts = "std::__throw_ __cxa_throw_ core::panicking:: core::slice::index::slice_ \
                  core::str::slice_error_fail core::option::unwrap_failed core::option::expect_failed \
                  core::result::unwrap_failed core::cell::panic_ alloc::alloc::handle_alloc_error \
                  alloc::raw_vec::handle_error _gfortran_runtime_error _gfortran_os_error _gfortran_stop_ \
                  _gfortran_error_stop_ runtime.panic runtime.goPanic runtime.gopanic runtime.throw";
    // Go's `morestack` does return, and then the function starts again, but that is no loop of the program's.
    is_any(name, names) || starts_with_any(name, starts) || name.starts_with("runtime.morestack")
}

pub fn holding(blocks: &[Block], instruction: usize) -> usize {
    blocks.partition_point(|block| block.instructions.end <= instruction)
}

pub fn find(instructions: &[Instruction], cases: &[Case]) -> Vec<Block> {
    let at = |target: u64| {
        instruction::holding(instructions, target).filter(|index| instructions[*index].address == target)
    };
    let target_of = |jump: &Instruction| at(jump.target()?);
    let cases: BTreeSet<_> = cases.iter().filter_map(|case| Some((case.switch, at(case.address)?))).collect();
    let mut is_target = vec![false; instructions.len()];
    instructions
        .iter()
        .filter_map(target_of)
        .chain(cases.iter().map(|case| case.1))
        .for_each(|target| is_target[target] = true);

    let mut blocks = Vec::<Block>::new();
    // Padding after a jump is a block of its own, which nothing reaches.
    let mut is_dead = false;
    for (index, instruction) in instructions.iter().enumerate() {
        let before = index.checked_sub(1).map(|before| instructions[before].flow);
        let is_padding = instruction.class == Class::Padding;
        match blocks.last_mut() {
            Some(block) if !is_target[index] && before == Some(Flow::Next) && is_padding >= is_dead => {
                block.instructions.end += 1;
            }
            _ => {
                is_dead = is_padding && !matches!(before, None | Some(Flow::Next | Flow::Branch));
                let (instructions, is_target) = (index..index + 1, is_target[index]);
                blocks.push(Block { instructions, is_target, ..Block::default() });
            }
        }
    }
    for index in 0..blocks.len() {
        let last = &instructions[blocks[index].instructions.end - 1];
        let goes_on = matches!(last.flow, Flow::Next | Flow::Branch) && index + 1 < blocks.len();
        let target = target_of(last).map(|target| holding(&blocks, target));
        blocks[index].successors = goes_on.then_some(index + 1).into_iter().chain(target).collect();
    }
    for (switch, case) in cases {
        let (switch, case) = (holding(&blocks, switch), holding(&blocks, case));
        blocks[switch].successors.push(case);
    }
    connect_switches(instructions, &mut blocks);
    blocks
}

/// If the block ends with a jump through a table: what tells that table from others.
fn table_of(instructions: &[Instruction], block: &Block) -> Option<(Registers, Option<u64>)> {
    let last = || instructions[block.instructions.clone()].iter().rev().take(SWITCH_INSTRUCTIONS);
    // After an epilogue it is a tail call.
    (last().next()?.flow == Flow::Indirect && !last().any(|instruction| instruction.pops)).then_some(())?;
    let load = last().find(|instruction| instruction.loads && instruction.is_indexed)?;
    Some((load.addressing, last().filter(|one| one.class != Class::Call).find_map(|one| one.referent)))
}

/// Jump tables are data, which a result lacks. Their cases are the blocks that nothing else leads to.
/// With several tables it is unknown whose case a block is, and a wrong guess could close a false
/// loop. So then only a switch that is in a loop anyway gets cases: those that follow it.
fn connect_switches(instructions: &[Instruction], blocks: &mut [Block]) {
    let mut by_table = BTreeMap::<_, Vec<usize>>::new();
    for (index, block) in blocks.iter().enumerate() {
        table_of(instructions, block)
            .into_iter()
            .for_each(|table| by_table.entry(table).or_default().push(index));
    }
    let Some(commonest) = by_table.values().max_by_key(|jumps| jumps.len()) else { return };
    let threaded = if commonest.len() >= THREADED_JUMPS { &commonest[..] } else { &[] };
    let mut switches: Vec<_> = by_table.values().flatten().copied().collect();
    switches.sort_unstable();
    let is_padding = |block: &Block| {
        instructions[block.instructions.clone()].iter().all(|instruction| instruction.class == Class::Padding)
    };
    let (mut is_reached, mut is_in_cycle) = (vec![false; blocks.len()], vec![false; blocks.len()]);
    for (index, block) in blocks.iter().enumerate() {
        if index == 0 || is_reached[index] || block.is_target || !is_padding(block) {
            block.successors.iter().for_each(|next| is_reached[*next] = true);
        }
    }
    for block in loops::outermost_cycles(blocks).into_iter().flatten() {
        is_in_cycle[block] = true;
    }
    for case in (1..blocks.len()).filter(|case| !is_reached[*case]) {
        let switch = switches[switches.partition_point(|switch| *switch < case).saturating_sub(1)];
        // The block before a switch checks the index, and leads to the default case.
        let is_sure = switches.len() == 1 || is_in_cycle[switch.saturating_sub(1)];
        if let Some(&switch) =
            threaded.last().or(is_sure.then_some(&switch)).filter(|_| !is_padding(&blocks[case]))
        {
            blocks[switch].successors.push(case);
            blocks[case].is_target = true;
        }
    }
    // One of a threaded interpreter's jumps stands for all, which spares an edge from each to every case.
    if let Some((last, others)) = threaded.split_last() {
        others.iter().for_each(|other| blocks[*other].successors.push(*last));
    }
}
