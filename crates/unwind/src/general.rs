//! Leaves a frame by its whole row: any base register, expressions, and every saved register.

use gimli::{
    CfaRule, EvaluationResult, EvaluationStorage, Location, Piece, RegisterRule, UnwindExpression, Value,
};

use crate::tables::{Bytes, Function, Row};
use crate::{Arch, End, Memory, Registers};

struct OnStack;

impl<'a> EvaluationStorage<Bytes<'a>> for OnStack {
    type Stack = [Value; 16];
    type ExpressionStack = [(Bytes<'a>, Bytes<'a>); 0];
    type Result = [Piece<Bytes<'a>>; 1];
}

/// Gives the caller's registers, with the return address as its program counter.
pub(crate) fn step(
    arch: Arch,
    function: &Function,
    address: u64,
    registers: &Registers,
    memory: &mut impl Memory,
) -> Result<Registers, End> {
    let mut frame = Frame { arch, function, registers, memory };
    function.with_row(address, |row| frame.caller(row)).ok_or(End::BadUnwindInfo)?
}

struct Frame<'a, 'tables, M> {
    arch: Arch,
    function: &'a Function<'tables>,
    registers: &'a Registers,
    memory: &'a mut M,
}

impl<M: Memory> Frame<'_, '_, M> {
    fn caller(&mut self, row: &Row) -> Result<Registers, End> {
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.register(register.0)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => self.evaluate(expression, None)?,
        };
        // Assembly may keep its CFA in a scratch register, across calls to its own helpers. A link register
        // must be forgotten, though, or it would pass for the caller's return address.
        let kept = if self.arch.has_link_register() { self.arch.abi().callee_saved } else { u64::MAX };
        let mut caller = self.registers.keeping(kept);
        caller.set(self.arch.stack_pointer(), Some(cfa));
        for (register, rule) in row.registers() {
            caller.set(register.0, self.restore(register.0, rule, cfa).ok());
        }
        let column = self.function.return_address_column();
        let return_address = match row.register(column) {
            Some(rule) => self.restore(column.0, &rule, cfa)?,
            None if self.arch.has_link_register() => self.register(column.0)?,
            None => return Err(End::BadUnwindInfo),
        };
        caller.set(self.arch.program_counter(), Some(return_address));
        Ok(caller)
    }

    fn register(&self, register: u16) -> Result<u64, End> {
        self.registers.get(register).ok_or(End::BadUnwindInfo)
    }

    fn restore(&mut self, register: u16, rule: &RegisterRule<usize>, cfa: u64) -> Result<u64, End> {
        let slot = match *rule {
            RegisterRule::Offset(offset) => cfa.wrapping_add_signed(offset),
            RegisterRule::Expression(expression) => self.evaluate(expression, Some(cfa))?,
            RegisterRule::SameValue => return self.register(register),
            RegisterRule::Register(other) => return self.register(other.0),
            RegisterRule::ValOffset(offset) => return Ok(cfa.wrapping_add_signed(offset)),
            RegisterRule::ValExpression(expression) => return self.evaluate(expression, Some(cfa)),
            _ => return Err(End::BadUnwindInfo),
        };
        // An epilogue has popped the register, though the row still names its slot.
        let popped = self.register(self.arch.stack_pointer()).is_ok_and(|sp| slot < sp)
            && register != self.arch.program_counter();
        self.arch
            .word(self.memory, slot)
            .map_or_else(|| if popped { self.register(register) } else { Err(End::OutOfStack) }, Ok)
    }

    fn evaluate(&mut self, at: UnwindExpression<usize>, initial: Option<u64>) -> Result<u64, End> {
        let expression = self.function.expression(at).ok_or(End::BadUnwindInfo)?;
        let mut evaluation = gimli::Evaluation::<_, OnStack>::new_in(expression.0, self.function.encoding());
        evaluation.set_max_iterations(256);
        if let Some(initial) = initial {
            evaluation.set_initial_value(initial);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| End::BadUnwindInfo)? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.register(register.0)?))
                }
                EvaluationResult::RequiresMemory { address, size: size @ 1..=8, .. } => {
                    let word = self.arch.word(self.memory, address).ok_or(End::OutOfStack)?;
                    evaluation.resume_with_memory(Value::Generic(word & u64::MAX >> (64 - 8 * size)))
                }
                _ => return Err(End::BadUnwindInfo),
            };
        }
        match evaluation.as_result() {
            [Piece { location: Location::Address { address }, .. }] => Ok(*address),
            _ => Err(End::BadUnwindInfo),
        }
    }
}
