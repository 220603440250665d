//! PHP's functions: their names, their opcodes' lines, and what each of their calls names.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::layout::Layout;
use crate::cache::{Cache, Found, Identity, Reading};
use crate::function::Function;
use crate::memory::{number_at, read, read_vec, read_word, word_at};
use crate::names::{Interner, Name};

// In `zend_function`, of either kind.
const HEADER_BYTES: usize = 184;
const INTERNAL_HEADER_BYTES: usize = 24;
const INTERNAL: u8 = 1;
pub const USER: [u8; 2] = [2, 4];
const FLAGS: usize = 4;
const NAME: usize = 8;
const CLASS: usize = 16;
const IS_FROM_TRAIT: u64 = 1 << 20;
// In `zend_class_entry` and `zend_string`.
const CLASS_NAME: u64 = 8;
const STRING_LENGTH: u64 = 16;
const MAX_STRING_BYTES: u64 = 4 << 10;

// In `zend_op`.
pub const OP_BYTES: usize = 32;
const OPERAND: usize = 12;
const LINE: usize = 24;
const OPCODE: usize = 28;
const OPERAND_TYPE: usize = 30;
const CONSTANT: u8 = 1;

/// The opcodes that start a call, and name the function in their second operand if that is constant.
const INIT_CALL: [u8; 8] = [59, 61, 69, 112, 113, 118, 128, 209];
const NEW: u8 = 68;
const DO_INTERNAL_CALL: u8 = 129;
const DO_CALL: [u8; 4] = [60, DO_INTERNAL_CALL, 130, 131];
/// `strlen(...)` starts a call, and makes a closure of it.
const MAKE_CLOSURE: u8 = 202;
const RETURN: [u8; 2] = [62, 111];
const CREATE_GENERATOR: u8 = 139;

/// A frame starts with a `zend_execute_data`, and has a slot for each variable and temporary.
const FRAME_HEADER_BYTES: u64 = 80;
pub const SLOT_BYTES: u64 = 16;

fn string(pid: u32, address: u64, identity: &mut Identity) -> Option<String> {
    let length =
        read_word(pid, address.wrapping_add(STRING_LENGTH)).filter(|length| *length <= MAX_STRING_BYTES)?;
    let start = address + STRING_LENGTH + 8;
    let bytes = read_vec(pid, start, length + 1).filter(|bytes| bytes.ends_with(&[0]))?;
    identity.add(start, &bytes);
    // An anonymous class has its place in the source after a zero.
    Some(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?).into_owned())
}

/// With its class. The name of a closure has its line from 8.4 on, which an edit would change.
fn full_name(pid: u32, header: &[u8], file: &str, identity: &mut Identity) -> Option<String> {
    let name = match word_at(header, NAME) {
        0 => return Some("{main}".to_owned()),
        address => string(pid, address, identity)?,
    };
    Some(match word_at(header, CLASS) {
        _ if name.contains("{closure") => "{closure}".to_owned(),
        0 => name,
        // All the classes that use a trait share its opcodes, so the file stands in for the trait.
        _ if number_at(header, FLAGS, 4) & IS_FROM_TRAIT != 0 && !file.is_empty() => {
            format!("{}::{name}", file_name(file).trim_end_matches(".php"))
        }
        class => {
            let class = read_word(pid, class.wrapping_add(CLASS_NAME))?;
            format!("{}::{name}", string(pid, class, identity)?)
        }
    })
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn short_name(name: &str) -> &str {
    name.rsplit([':', '\\']).next().unwrap_or(name)
}

/// An opcode that makes a call.
pub struct Site {
    /// The address of the constant that names the function, if there is one.
    constant: Option<u64>,
    name: OnceCell<Option<String>>,
    /// Whether the compiler knew that the function is built in.
    is_internal: bool,
    /// The built-in function that it was seen to call.
    pub seen_internal: OnceCell<Arc<str>>,
    /// From its own frame to its callee's, as last seen.
    pub distance: Cell<u64>,
}

impl Site {
    fn name(&self, pid: u32) -> Option<&str> {
        let name = || string(pid, read_word(pid, self.constant?)?, &mut Identity::default());
        self.name.get_or_init(name).as_deref()
    }

    /// Whether its source names `function`, whatever the class or namespace.
    pub fn names(&self, pid: u32, function: &str) -> bool {
        self.name(pid).is_some_and(|name| short_name(name).eq_ignore_ascii_case(short_name(function)))
    }

    /// The built-in function that it calls, if it is known to call one.
    pub fn internal(&self, pid: u32) -> Option<Arc<str>> {
        if self.is_internal
            && let Some(name) = self.name(pid)
        {
            return Some(self.seen_internal.get_or_init(|| name.into()).clone());
        }
        self.seen_internal.get().cloned()
    }
}

struct Op {
    line: u32,
    returns: bool,
    frame: Cell<Option<Frame>>,
}

pub struct Code {
    pub function: Function,
    /// The `zend_function` that it was last reached through. Each closure object has a copy of that.
    owner: Cell<u64>,
    pub opcodes: Range<u64>,
    ops: Vec<Op>,
    sites: FxHashMap<u64, Site>,
    /// Past this opcode, the frame is a generator's, and lies on the heap.
    creates_generator: Option<u64>,
    /// The least that its frame takes.
    pub frame_bytes: u64,
}

impl Code {
    fn op(&self, place: u64) -> Option<&Op> {
        self.ops.get(place.checked_sub(self.opcodes.start)? as usize / OP_BYTES)
    }

    pub fn site(&self, place: u64) -> Option<&Site> {
        self.sites.get(&place)
    }

    pub fn returns_at(&self, place: u64) -> bool {
        self.op(place).is_some_and(|op| op.returns)
    }

    pub fn is_generator_at(&self, place: u64) -> bool {
        self.creates_generator.is_some_and(|creation| place > creation)
    }

    /// `place` is the address of an opcode, or zero.
    pub fn frame(&self, place: u64, interner: &mut Interner) -> Frame {
        let Some(op) = self.op(place) else { return self.function.frame(None, interner) };
        let frame = op.frame.get().unwrap_or_else(|| self.function.frame(Some(op.line), interner));
        op.frame.set(Some(frame));
        frame
    }

    fn read(pid: u32, layout: &Layout, header: &[u8], identity: &mut Identity) -> Option<Self> {
        let (start, count) = (word_at(header, layout.opcodes), number_at(header, layout.opcode_count, 4));
        let bytes = read_vec(pid, start, count * OP_BYTES as u64).filter(|bytes| !bytes.is_empty())?;
        for op in [0, bytes.len() - OP_BYTES] {
            identity.add(start + (op + LINE) as u64, &bytes[op + LINE..op + OP_BYTES]);
        }
        let file = string(pid, word_at(header, layout.file), identity)?;
        let [first_line, last_line] = [8, 12].map(|offset| number_at(header, layout.file + offset, 4) as u32);
        let function = full_name(pid, header, &file, identity)?.into();
        let name = Name {
            function,
            owner: Some(file_name(&file).into()),
            file: Some(file.into()),
            line: first_line,
        };

        let slots = number_at(header, layout.variables, 4) + number_at(header, layout.temporaries, 4);
        let frame_bytes = FRAME_HEADER_BYTES + SLOT_BYTES * slots;
        let (mut ops, mut sites, mut started, mut creates_generator) =
            (Vec::new(), FxHashMap::default(), Vec::new(), None);
        for (place, op) in (start..).step_by(OP_BYTES).zip(bytes.chunks_exact(OP_BYTES)) {
            let opcode = op[OPCODE];
            if INIT_CALL.contains(&opcode) || opcode == NEW {
                let constant = place.wrapping_add_signed((number_at(op, OPERAND, 4) as i32).into());
                started.push((opcode, (op[OPERAND_TYPE] == CONSTANT && opcode != NEW).then_some(constant)));
            } else if DO_CALL.contains(&opcode) {
                let (init, constant) = started.pop()?;
                let name = if init == NEW { Some("__construct".to_owned()).into() } else { OnceCell::new() };
                sites.insert(
                    place,
                    Site {
                        constant,
                        name,
                        is_internal: opcode == DO_INTERNAL_CALL,
                        seen_internal: OnceCell::new(),
                        distance: Cell::new(frame_bytes),
                    },
                );
            } else if opcode == MAKE_CLOSURE {
                started.pop();
            } else if opcode == CREATE_GENERATOR {
                creates_generator = Some(place);
            }
            ops.push(Op {
                line: number_at(op, LINE, 4) as u32,
                returns: RETURN.contains(&opcode),
                frame: Cell::default(),
            });
        }
        Some(Self {
            function: Function::new(name, last_line),
            owner: Cell::new(0),
            opcodes: start..start + bytes.len() as u64,
            ops,
            sites,
            creates_generator,
            frame_bytes,
        })
    }
}

pub enum Callee {
    User(Rc<Code>),
    Internal(Rc<Arc<str>>),
}

/// The functions of one process.
pub struct Codes {
    pub layout: Rc<Layout>,
    pub reading: Reading,
    /// By their opcodes.
    codes: Cache<Code>,
    internal: Cache<Arc<str>>,
}

impl Codes {
    pub fn new(pid: u32, layout: Rc<Layout>) -> Self {
        Self {
            layout,
            reading: Reading { pid, sampled_at: 0, now: 0 },
            codes: Cache::default(),
            internal: Cache::default(),
        }
    }

    /// The function that has an opcode at `place`, if it has been read.
    pub fn holding(&mut self, place: u64) -> Option<Rc<Code>> {
        match self.codes.find(place, self.reading) {
            Found::Current(code) if (place - code.opcodes.start).is_multiple_of(OP_BYTES as u64) => {
                Some(code)
            }
            _ => None,
        }
    }

    /// The function of a frame that has this `zend_function`, and whose last saved opcode may be at `place`.
    pub fn of_frame(&mut self, function: u64, place: u64) -> Option<Callee> {
        let pid = self.reading.pid;
        if let Some(code) = self.holding(place).filter(|code| code.owner.get() == function) {
            return Some(Callee::User(code));
        } else if let Found::Current(name) = self.internal.find(function, self.reading) {
            return Some(Callee::Internal(name));
        }
        let header: [u8; HEADER_BYTES] =
            read(pid, Some(function).filter(|address| address.is_multiple_of(8))?)?;
        if header[0] == INTERNAL {
            let read = |identity: &mut Identity| {
                identity.add(function, &header[..INTERNAL_HEADER_BYTES]);
                Some(full_name(pid, &header, "", identity)?.into())
            };
            return self.internal.get(function, self.reading, read).map(Callee::Internal);
        } else if !USER.contains(&header[0]) {
            return None;
        }
        let start = word_at(&header, self.layout.opcodes);
        let code = match self.codes.find(start, self.reading) {
            Found::Current(code) if code.opcodes.start == start => code,
            Found::InDoubt => return None,
            _ => {
                let mut identity = Identity::default();
                let code = Code::read(pid, &self.layout, &header, &mut identity)?;
                self.codes.insert(code.opcodes.clone(), code, identity, self.reading)
            }
        };
        code.owner.set(function);
        Some(Callee::User(code))
    }
}
