//! Turns expressions and structured control flow into BPF instructions.
//!
//! Every variable is a word on the program's stack, which is freed at the end of its block. The
//! verifier does not carry a test's bounds back to the stack, so mask an index where it is used.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Not, Shl, Shr, Sub};
use std::os::fd::{AsFd, AsRawFd};

use super::Map;

const STACK_BYTES: i16 = 512;
const FRAME: u8 = 10;
/// Registers 6 to 8 hold the right sides of operations, and 9 what [`Code::pin`] was given. Helpers leave them alone.
const FIRST_SPARE: u8 = 6;
const PINNED: u8 = 9;

// Operation codes, from the kernel's instruction-set.rst. `BY_REGISTER` turns an immediate form into the other.
const BY_REGISTER: u8 = 0x08;
const MOVE: u8 = 0xb7;
const ADD: u8 = 0x07;
const LOAD_WIDE: u8 = 0x18;
const LOAD: u8 = 0x79;
const STORE: u8 = 0x7b;
const ATOMIC_ADD: u8 = 0xdb;
const JUMP: u8 = 0x05;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
/// In a call's source register: its number is a function's id in the kernel's BTF.
const BY_BTF_ID: u8 = 2;

/// What lets a program load from any address of the kernel, at a fraction of a helper's cost. The verifier
/// turns the call of this function into a move, and a load that faults gives zero.
#[derive(Clone, Copy)]
pub struct Cast {
    pub(super) function: i32,
    pub(super) structure: i32,
}

/// The kernel's functions that programs may call, by their numbers in `bpf.h`.
#[derive(Clone, Copy)]
pub enum Helper {
    Lookup = 1,
    Update = 2,
    Delete = 3,
    MonotonicTime = 5,
    Random = 7,
    Cpu = 8,
    /// The pid in the high half, and the thread's id in the low.
    TaskIds = 14,
    PerfOutput = 25,
    Task = 35,
    ReadUser = 112,
    ReadKernel = 113,
    ReadKernelText = 115,
}

#[derive(Clone, Copy)]
pub struct Variable(i16);

/// An expression of 64-bit words. It has no effects, and is worked out each time that it is used.
#[derive(Clone)]
pub struct Value(Node);

#[derive(Clone)]
enum Node {
    Constant(i64),
    Register(u8),
    /// A map, or with `true` the first value of an array.
    Map(i32, bool),
    Load(Box<Node>, i16),
    Operation(u8, Box<Node>, Box<Node>),
}

/// A comparison, by its jump's code and that of its opposite.
pub struct Test([u8; 2], Node, Node);

#[derive(Clone, Copy)]
pub struct Label(usize);

impl From<i64> for Value {
    fn from(constant: i64) -> Self {
        Self(Node::Constant(constant))
    }
}

impl From<Variable> for Value {
    fn from(variable: Variable) -> Self {
        Self(Node::Load(Box::new(Node::Register(FRAME)), variable.0))
    }
}

impl From<&Map> for Value {
    fn from(map: &Map) -> Self {
        Self(Node::Map(map.as_fd().as_raw_fd(), false))
    }
}

impl Value {
    /// The address of an array's first value.
    pub fn contents(array: &Map) -> Self {
        Self(Node::Map(array.as_fd().as_raw_fd(), true))
    }

    /// The word at this index from a pointer that the verifier knows.
    pub fn word(self, index: usize) -> Self {
        match self.0 {
            Node::Operation(ADD, base, offset) if matches!(*offset, Node::Constant(0..4096)) => {
                let Node::Constant(offset) = *offset else { unreachable!("it has just matched") };
                Self(Node::Load(base, offset as i16 + 8 * index as i16))
            }
            base => Self(Node::Load(Box::new(base), 8 * index as i16)),
        }
    }

    /// Shifts right, and keeps the sign.
    pub fn signed_shift(self, bits: i64) -> Self {
        Self(Node::Operation(0xc7, Box::new(self.0), Box::new(Node::Constant(bits))))
    }
}

impl Variable {
    /// As [`Value::word`].
    pub fn word(self, index: usize) -> Value {
        Value::from(self).word(index)
    }

    pub fn address(self) -> Value {
        Value(Node::Register(FRAME)) + i64::from(self.0)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $code:literal,)*) => {
        operators!(Value: $($operator $method $code,)*);
        operators!(Variable: $($operator $method $code,)*);
    };
    ($left:ident: $($operator:ident $method:ident $code:literal,)*) => {
        $(impl<T: Into<Value>> $operator<T> for $left {
            type Output = Value;

            fn $method(self, right: T) -> Value {
                Value(Node::Operation($code, Box::new(Value::from(self).0), Box::new(right.into().0)))
            }
        })*

        impl $left {
            pub fn is(self, right: impl Into<Value>) -> Test {
                Test([0x15, 0x55], Value::from(self).0, right.into().0)
            }

            pub fn is_not(self, right: impl Into<Value>) -> Test {
                !self.is(right)
            }

            /// As unsigned numbers.
            pub fn exceeds(self, right: impl Into<Value>) -> Test {
                Test([0x25, 0xb5], Value::from(self).0, right.into().0)
            }

            pub fn is_negative(self) -> Test {
                Test([0xc5, 0x75], Value::from(self).0, Node::Constant(0))
            }
        }
    };
}

operators!(Add add 0x07, Sub sub 0x17, Mul mul 0x27, BitOr bitor 0x47, BitAnd bitand 0x57, Shl shl 0x67,
    Shr shr 0x77, BitXor bitxor 0xa7,);

impl Not for Test {
    type Output = Self;

    fn not(self) -> Self {
        Self([self.0[1], self.0[0]], self.1, self.2)
    }
}

/// A program that is being written. It panics if the program outgrows BPF's stack or registers.
pub struct Code {
    instructions: Vec<u64>,
    /// Where each label is.
    labels: Vec<usize>,
    jumps: Vec<(usize, Label)>,
    stack_used: i16,
    cast: Option<Cast>,
    /// Points to the tracepoint's arguments.
    pub context: Variable,
    pub end: Label,
}

impl Code {
    pub fn new(cast: Option<Cast>) -> Self {
        let (instructions, jumps) = Default::default();
        let mut code = Self {
            instructions,
            labels: vec![0],
            jumps,
            stack_used: 8,
            cast,
            context: Variable(-8),
            end: Label(0),
        };
        code.emit(STORE, FRAME, 1, -8, 0);
        code
    }

    fn emit(&mut self, code: u8, target: u8, source: u8, offset: i16, immediate: i32) {
        let start = u16::from_le_bytes([code, target | source << 4]);
        self.instructions
            .push(u64::from(start) | u64::from(offset as u16) << 16 | u64::from(immediate as u32) << 32);
    }

    fn emit_wide(&mut self, target: u8, meaning: u8, value: i64) {
        self.emit(LOAD_WIDE, target, meaning, 0, value as i32);
        self.emit(0, 0, 0, 0, (value >> 32) as i32);
    }

    /// Leaves the value in `target`, and may overwrite the registers from `spare` on.
    fn evaluate(&mut self, node: &Node, target: u8, spare: u8) {
        match node {
            Node::Constant(constant) => match i32::try_from(*constant) {
                Ok(small) => self.emit(MOVE, target, 0, 0, small),
                Err(_) => self.emit_wide(target, 0, *constant),
            },
            Node::Register(source) => self.emit(MOVE | BY_REGISTER, target, *source, 0, 0),
            Node::Map(map, is_contents) => {
                self.emit_wide(target, 1 + u8::from(*is_contents), i64::from(*map))
            }
            Node::Load(base, offset) => match **base {
                Node::Register(base) => self.emit(LOAD, target, base, *offset, 0),
                _ => {
                    self.evaluate(base, target, spare);
                    self.emit(LOAD, target, target, *offset, 0);
                }
            },
            Node::Operation(code, left, right) => {
                self.evaluate(left, target, spare);
                self.apply(*code, target, right, spare);
            }
        }
    }

    fn apply(&mut self, code: u8, target: u8, right: &Node, spare: u8) {
        if let Node::Constant(constant) = *right
            && let Ok(small) = i32::try_from(constant)
        {
            return self.emit(code, target, 0, 0, small);
        }
        assert!(spare < PINNED, "an expression is nested too deeply");
        self.evaluate(right, spare, spare + 1);
        self.emit(code | BY_REGISTER, target, spare, 0, 0);
    }

    /// Variables that lie one after another, so that the first one's address is that of them all.
    pub fn array<const N: usize>(&mut self, values: [Value; N]) -> [Variable; N] {
        self.stack_used += 8 * N as i16;
        assert!(self.stack_used <= STACK_BYTES, "a BPF program has too many variables");
        let variables = std::array::from_fn(|index| Variable(8 * index as i16 - self.stack_used));
        variables.iter().zip(values).for_each(|(variable, value)| self.set(*variable, value));
        variables
    }

    pub fn variable(&mut self, value: impl Into<Value>) -> Variable {
        self.array([value.into()])[0]
    }

    /// Keeps one value in a register for the rest of the program, where it is quicker to reach than a variable.
    pub fn pin(&mut self, value: impl Into<Value>) -> Value {
        self.evaluate(&value.into().0, PINNED, FIRST_SPARE);
        Value(Node::Register(PINNED))
    }

    pub fn set(&mut self, variable: Variable, value: impl Into<Value>) {
        self.evaluate(&value.into().0, 0, FIRST_SPARE);
        self.emit(STORE, FRAME, 0, variable.0, 0);
    }

    fn write(&mut self, code: u8, pointer: Value, index: usize, value: Value) {
        self.evaluate(&pointer.0, 1, FIRST_SPARE);
        self.evaluate(&value.0, 0, FIRST_SPARE);
        self.emit(code, 1, 0, 8 * index as i16, 0);
    }

    /// Sets the word that [`Value::word`] reads.
    pub fn store(&mut self, pointer: impl Into<Value>, index: usize, value: impl Into<Value>) {
        self.write(STORE, pointer.into(), index, value.into());
    }

    /// Adds to such a word, atomically.
    pub fn add(&mut self, pointer: impl Into<Value>, index: usize, value: impl Into<Value>) {
        self.write(ATOMIC_ADD, pointer.into(), index, value.into());
    }

    /// Calls a helper, and ignores its result.
    pub fn run<const N: usize>(&mut self, helper: Helper, arguments: [Value; N]) {
        (1..)
            .zip(arguments)
            .for_each(|(register, argument)| self.evaluate(&argument.0, register, FIRST_SPARE));
        self.emit(CALL, 0, 0, 0, helper as i32);
    }

    pub fn call<const N: usize>(&mut self, helper: Helper, arguments: [Value; N]) -> Variable {
        self.run(helper, arguments);
        self.stack_used += 8;
        assert!(self.stack_used <= STACK_BYTES, "a BPF program has too many variables");
        self.emit(STORE, FRAME, 0, -self.stack_used, 0);
        Variable(-self.stack_used)
    }

    /// A pointer to the value, or zero. The key starts with this variable.
    pub fn lookup(&mut self, map: impl Into<Value>, key: Variable) -> Variable {
        self.call(Helper::Lookup, [map.into(), key.address()])
    }

    /// Reads an unsigned number from the kernel's memory. A bad address gives zero.
    pub fn read(&mut self, address: Value, bytes: i64) -> Variable {
        let value = self.variable(0);
        self.read_into(value, address, bytes);
        value
    }

    fn read_into(&mut self, value: Variable, address: Value, bytes: i64) {
        let Some(Cast { function, structure }) = self.cast else {
            return self.run(Helper::ReadKernel, [value.address(), bytes.into(), address]);
        };
        let load = match bytes {
            1 => 0x71,
            2 => 0x69,
            4 => 0x61,
            _ => LOAD,
        };
        self.evaluate(&address.0, 1, FIRST_SPARE);
        self.emit(MOVE, 2, 0, 0, structure);
        self.emit(CALL, 0, BY_BTF_ID, 0, function);
        self.emit(load, 0, 0, 0, 0);
        self.emit(STORE, FRAME, 0, value.0, 0);
    }

    /// Copies the words at these indexes from the kernel's memory, and perhaps those before them.
    pub fn copy_words(&mut self, to: Value, from: Value, indexes: impl Iterator<Item = usize>) {
        if self.cast.is_none() {
            let bytes = indexes.max().map_or(0, |last| 8 * (last as i64 + 1));
            return self.run(Helper::ReadKernel, [to, bytes.into(), from]);
        }
        for index in indexes {
            self.block(|code, _| {
                let word = code.read(from.clone() + 8 * index as i64, 8);
                code.store(to.clone(), index, word);
            });
        }
    }

    /// The word at the end of a chain of pointers, each of which lies at an offset from the last.
    pub fn follow(&mut self, start: Variable, offsets: &[i64]) -> Variable {
        let value = self.variable(start);
        for offset in offsets {
            self.read_into(value, value + *offset, 8);
        }
        value
    }

    pub fn jump_if(&mut self, Test([code, _], left, right): Test, label: Label) {
        self.evaluate(&left, 0, FIRST_SPARE);
        self.apply(code, 0, &right, FIRST_SPARE);
        self.jumps.push((self.instructions.len() - 1, label));
    }

    /// It must end a [`Self::when`], since the verifier refuses code that nothing reaches.
    pub fn jump(&mut self, label: Label) {
        self.jumps.push((self.instructions.len(), label));
        self.emit(JUMP, 0, 0, 0, 0);
    }

    pub fn exit_if(&mut self, test: Test) {
        self.jump_if(test, self.end);
    }

    /// `body` gets the label of its end.
    pub fn block(&mut self, body: impl FnOnce(&mut Self, Label)) {
        let (end, stack_used) = (Label(self.labels.len()), self.stack_used);
        self.labels.push(0);
        body(self, end);
        (self.labels[end.0], self.stack_used) = (self.instructions.len(), stack_used);
    }

    pub fn when(&mut self, test: Test, body: impl FnOnce(&mut Self)) {
        self.block(|code, end| {
            code.jump_if(!test, end);
            body(code);
        });
    }

    /// Runs `body` up to `times` times, with its count and the label that ends the loop.
    pub fn repeat(&mut self, times: i64, body: impl FnOnce(&mut Self, Variable, Label)) {
        self.block(|code, end| {
            let (index, top) = (code.variable(0), Label(code.labels.len()));
            code.labels.push(code.instructions.len());
            code.block(|code, _| body(code, index, end));
            code.emit(LOAD, 0, FRAME, index.0, 0);
            code.emit(ADD, 0, 0, 0, 1);
            code.emit(STORE, FRAME, 0, index.0, 0);
            code.jump_if(index.is_not(times), top);
        });
    }

    pub(super) fn finish(mut self) -> Vec<u64> {
        self.labels[self.end.0] = self.instructions.len();
        self.emit(MOVE, 0, 0, 0, 0);
        self.emit(EXIT, 0, 0, 0, 0);
        for (place, label) in self.jumps {
            let offset =
                i16::try_from(self.labels[label.0] as i64 - place as i64 - 1).expect("a short program");
            self.instructions[place] |= u64::from(offset as u16) << 16;
        }
        self.instructions
    }
}
