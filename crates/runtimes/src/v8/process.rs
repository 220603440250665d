//! What is known of one process's functions, and how each is read from its `SharedFunctionInfo`.
//!
//! A `JSFunction` is one closure. Closures are often young, and move or die within milliseconds, so none is
//! cached. All the closures of a function have one `SharedFunctionInfo`, which leads to its name, its script
//! and its bytecode. Only a full collection moves those.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::code::{Bytecode, Code};
use super::heap::{Heap, Object, small_integer};
use super::layout::Layout;
use super::script::Script;
use crate::cache::{Cache, Found, Identity, Reading};
use crate::function::Function;
use crate::memory::{read, word_at};
use crate::names::Name;

const SHARED_DATA: usize = 8;
const DEBUG_INFO_SCRIPT: usize = 24;
const SCRIPT_SOURCE: usize = 8;
const SCRIPT_NAME: usize = 16;
const SCRIPT_LINE_OFFSET: usize = 24;
const SCRIPT_TYPE: usize = 48;
const WASM_SCRIPT: u32 = 3;
const SCRIPT_ID: usize = 64;
const SCOPE_VARIABLE_COUNT: usize = 24;
const SCOPE_EARLY_POSITIONS: usize = 32;
/// From this many variables on, a scope has a table of their names in place of a list.
const LISTED_NAMES: u32 = 75;
const MAX_SCRIPTS: usize = 1 << 14;

pub struct JsFunction {
    pub function: Function,
    pub script: Rc<Script>,
}

/// A script, with its functions by their first and last characters.
struct LoadedScript {
    script: Rc<Script>,
    functions: RefCell<FxHashMap<(u32, u32), Rc<JsFunction>>>,
}

/// A `SharedFunctionInfo`.
pub struct Shared {
    /// `None` for a built-in, or a function of C++ or WebAssembly.
    pub function: Option<Rc<JsFunction>>,
    /// Tagged.
    pub bytecode: Option<u64>,
    /// Its address with its scope and its script, and the address of the script's id with that.
    identity: [(u64, Vec<u8>); 2],
}

impl Shared {
    pub fn identity(&self) -> Identity {
        let mut identity = Identity::default();
        for (address, bytes) in self.identity.iter().filter(|(_, bytes)| !bytes.is_empty()) {
            identity.add(*address, bytes);
        }
        identity
    }
}

pub struct Process {
    pub layout: Rc<Layout>,
    pub heap: Heap,
    /// For the sample in hand.
    pub reading: Reading,
    pub bytecodes: Cache<Bytecode>,
    pub codes: Cache<Code>,
    /// The pages of executable memory that hold no JavaScript, each with when that was found.
    pub foreign_pages: FxHashMap<u64, u64>,
    shared: Cache<Shared>,
    /// By id, name and length, which a move does not change. Each worker counts its ids afresh.
    scripts: FxHashMap<(u64, String, u64), Rc<LoadedScript>>,
    /// The same, by address and id, which saves reading the name.
    script_objects: FxHashMap<(u64, u64), Rc<LoadedScript>>,
}

impl Process {
    pub fn new(pid: u32, layout: Rc<Layout>) -> Self {
        Self {
            layout,
            heap: Heap::new(pid),
            reading: Reading { pid, sampled_at: 0, now: 0 },
            bytecodes: Cache::default(),
            codes: Cache::default(),
            foreign_pages: FxHashMap::default(),
            shared: Cache::default(),
            scripts: FxHashMap::default(),
            script_objects: FxHashMap::default(),
        }
    }

    /// A closure that has moved keeps this field at its old address, until that is reused.
    pub fn shared_of(&mut self, closure: u64) -> Option<Rc<Shared>> {
        let shared = self.heap.field(closure, self.layout.function_shared)?;
        self.shared(shared)
    }

    /// `tagged` has just been read from the live process.
    pub fn shared(&mut self, tagged: u64) -> Option<Rc<Shared>> {
        match self.shared.find(tagged, self.reading) {
            Found::Current(shared) => Some(shared),
            Found::InDoubt | Found::Nothing => self.read_shared(tagged),
        }
    }

    /// Reads it afresh, since it may have been compiled or tiered up.
    pub fn read_shared(&mut self, tagged: u64) -> Option<Rc<Shared>> {
        let layout = self.layout.clone();
        let (types, version) = (&layout.types, layout.version);
        let shared = self.heap.typed(tagged, types.shared, version.shared_script + 8)?;
        let part = |object: &Object, start: usize| {
            Some((object.address + start as u64, object.bytes.get(start..)?.to_vec()))
        };
        let mut identity = [part(&shared, version.shared_scope)?, Default::default()];
        let mut script = self.heap.object(shared.word(version.shared_script), SCRIPT_ID + 8)?;
        if script.kind == types.debug_info {
            script = self.heap.object(script.word(DEBUG_INFO_SCRIPT), SCRIPT_ID + 8)?;
        }
        let (mut function, mut bytecode) = (None, None);
        if script.kind == types.script && small_integer(script.word(SCRIPT_TYPE)) != Some(WASM_SCRIPT) {
            identity[1] = part(&script, SCRIPT_ID)?;
            // Baseline code and an interpreter's data each wrap the bytecode.
            let mut data = shared.word(SHARED_DATA);
            for _ in 0..3 {
                let Some(object) = self.heap.object(data, version.code_data + 8) else { break };
                bytecode = (object.kind == types.bytecode).then_some(data);
                let offset = match object.kind {
                    kind if kind == types.code => version.code_data,
                    kind if kind == types.interpreter_data => 8,
                    _ => break,
                };
                data = object.word(offset);
            }
            function = Some(self.read_function(&shared, &script)?);
        }
        let value = Shared { function, bytecode, identity };
        let identity = value.identity();
        Some(self.shared.insert(tagged..tagged + 1, value, identity, self.reading))
    }

    fn read_function(&mut self, shared: &Object, script: &Object) -> Option<Rc<JsFunction>> {
        let loaded = self.script(script)?;
        let scope = shared.word(self.layout.version.shared_scope);
        let (names, start, end) = match self.heap.typed(scope, self.layout.types.scope, 48) {
            Some(scope) => self.names_in_scope(&scope)?,
            // It has yet to be compiled, so its data has its inferred name and its positions.
            None => {
                self.heap.string(scope)?;
                let data = self.heap.object(shared.word(SHARED_DATA), 24)?;
                ([scope, data.word(8)], data.word(16) as u32, (data.word(16) >> 32) as u32)
            }
        };
        let mut functions = loaded.functions.borrow_mut();
        let function = functions.entry((start, end)).or_insert_with(|| {
            let script = loaded.script.clone();
            let name = names.into_iter().find_map(|name| self.heap.text(name));
            let name = Name {
                function: name
                    .as_deref()
                    .unwrap_or(if start == 0 { "<module>" } else { "<anonymous>" })
                    .into(),
                owner: Some(script.owner.clone()),
                file: Some(script.file.clone()),
                line: script.line(start),
            };
            Rc::new(JsFunction { function: Function::new(name, script.line(end)), script })
        });
        Some(function.clone())
    }

    /// The function's own name and the one inferred for it, and its first and last characters.
    fn names_in_scope(&mut self, scope: &Object) -> Option<([u64; 2], u32, u32)> {
        let variables = small_integer(scope.word(SCOPE_VARIABLE_COUNT))?;
        let words = u64::from(variables) + if variables < LISTED_NAMES { variables.into() } else { 1 };
        let after_variables = scope.address + 8 * (1 + self.layout.scope_variables + words);
        let tail: [u8; 40] = read(self.heap.pid, after_variables)?;
        let [name, _, third, fourth, fifth] = std::array::from_fn(|at| word_at(&tail, 8 * at));
        // The scope of a whole script has no inferred name.
        let (start, end) = match small_integer(third) {
            _ if self.layout.version.has_early_positions => {
                (scope.word(SCOPE_EARLY_POSITIONS), scope.word(SCOPE_EARLY_POSITIONS + 8))
            }
            Some(_) => (third, fourth),
            None => (fourth, fifth),
        };
        Some(([name, third], small_integer(start)?, small_integer(end)?))
    }

    fn script(&mut self, script: &Object) -> Option<Rc<LoadedScript>> {
        let id = script.word(SCRIPT_ID);
        if let Some(known) = self.script_objects.get(&(script.address, id)) {
            return Some(known.clone());
        }
        let name = self.heap.text(script.word(SCRIPT_NAME)).unwrap_or_else(|| "<eval>".to_owned());
        let source = self.heap.string(script.word(SCRIPT_SOURCE));
        if self.script_objects.len() >= MAX_SCRIPTS {
            (self.scripts, self.script_objects) = Default::default();
        }
        let line_offset = small_integer(script.word(SCRIPT_LINE_OFFSET))?;
        let length = source.as_ref().map_or(0, |(_, length)| *length);
        let loaded = self.scripts.entry((id, name, length)).or_insert_with_key(|(_, name, _)| {
            let script = Rc::new(Script::read(&mut self.heap, name, line_offset, source));
            Rc::new(LoadedScript { script, functions: RefCell::default() })
        });
        self.script_objects.insert((script.address, id), loaded.clone());
        Some(loaded.clone())
    }
}
