//! What a loop's own instructions do, and what holds them back.

use serde::Serialize;

use crate::instruction::FIRST_VECTOR;
use crate::{Class, Function, Instruction};

/// An addition of floating-point numbers takes two to four cycles, in which a current core issues
/// about this many other instructions. A loop with more than that is not held back by its additions.
const INSTRUCTIONS_PER_ADDITION: usize = 10;

/// Counts of instructions. One that computes from memory counts both as arithmetic and as a load.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Mix {
    pub instructions: usize,
    /// Arithmetic on several elements at once.
    pub vector: usize,
    pub scalar_float: usize,
    pub scalar_integer: usize,
    /// Divisions and square roots, which also count as one of the three above.
    pub divisions: usize,
    pub loads: usize,
    pub stores: usize,
    pub atomics: usize,
    pub branches: usize,
    pub calls: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Body {
    pub mix: Mix,
    /// Of the widest arithmetic. Zero if all is scalar, or if a sum in order sets the pace of the rest.
    pub vector_bits: u32,
    /// Of the widest load or store of a vector.
    pub move_bits: u32,
    /// Whether each floating-point addition must wait for the one before, with too little else to do.
    pub has_chain: bool,
    /// Whether that chain adds one element at a time.
    pub sums_in_order: bool,
    /// Whether one load gives the address of another, as in a list or a table look-up.
    pub chases_pointers: bool,
}

impl Function {
    pub fn body_of(&self, index: usize) -> Body {
        let own = self.own_instructions(index).map(|own| &self.instructions[own]);
        let own: Vec<_> = own.filter(|instruction| instruction.class != Class::Padding).collect();
        let count =
            |is_counted: &dyn Fn(&Instruction) -> bool| own.iter().filter(|one| is_counted(one)).count();
        let is_scalar = |one: &Instruction| one.is_arithmetic() && one.vector_bits == 0;
        let is_integer = |one: &Instruction| {
            one.class == Class::Integer || one.class == Class::Divide && one.writes >> FIRST_VECTOR == 0
        };
        let scalar_float = count(&|one| is_scalar(one) && !is_integer(one));
        // Scalar code takes an absolute value with a vector's `and`.
        let is_vector = |one: &Instruction| {
            one.vector_bits > 0
                && (one.is_arithmetic() || one.class == Class::FloatLogic && scalar_float == 0)
        };
        let widest = |is_counted: &dyn Fn(&Instruction) -> bool| {
            own.iter().filter(|one| is_counted(one)).map(|one| one.vector_bits).max().unwrap_or(0)
        };
        let mix = Mix {
            instructions: own.len(),
            vector: count(&is_vector),
            scalar_float,
            scalar_integer: count(&|one| is_scalar(one) && is_integer(one)),
            divisions: count(&|one| one.class == Class::Divide),
            loads: count(&|one| one.loads),
            stores: count(&|one| one.stores),
            atomics: count(&|one| one.class == Class::Atomic),
            branches: count(&|one| one.class == Class::Branch),
            calls: count(&|one| one.class == Class::Call),
        };
        let is_simple = self.loops[index].is_innermost && mix.calls == 0;
        let limits =
            |is_link| is_simple && longest_chain(&own, is_link) * INSTRUCTIONS_PER_ADDITION >= own.len();
        let loaded = own.iter().filter(|one| one.loads).fold(0, |all, one| all | one.writes);
        let sums_in_order = limits(|one| one.class == Class::FloatAdd && one.vector_bits == 0);
        Body {
            mix,
            vector_bits: if sums_in_order { 0 } else { widest(&is_vector) },
            move_bits: widest(&|one| one.class == Class::Other),
            has_chain: limits(|one| one.class == Class::FloatAdd),
            sums_in_order,
            chases_pointers: own.iter().any(|one| one.loads && one.addressing & loaded != 0),
        }
    }
}

/// The most links on a path of dependencies from a register at the start of a turn of the loop to the
/// same register at its end. Instructions are taken in the order of their addresses.
fn longest_chain(body: &[&Instruction], is_link: fn(&Instruction) -> bool) -> usize {
    let vectors =
        |registers: u64| (0..32).filter(move |number| registers >> (FIRST_VECTOR + number) & 1 != 0);
    let written = body.iter().fold(0, |all, one| all | one.writes);
    let through = |start: u32| {
        let mut links = [None; 32];
        links[start as usize] = Some(0);
        for one in body {
            let before = vectors(one.reads).filter_map(|read| links[read as usize]).max();
            let after = before.map(|before: usize| before + usize::from(is_link(one)));
            vectors(one.writes).for_each(|write| links[write as usize] = after);
        }
        links[start as usize]
    };
    vectors(written).filter_map(through).max().unwrap_or(0)
}
