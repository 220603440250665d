//! The machine code that a profile holds, with the source of its instructions and names for its loops.

use std::collections::BTreeMap;

use farprof_code::{Callee, Function, InstructionSet};
use rustc_hash::FxHashMap;

use crate::names::{Inlined, Location, Locator, Text};
use crate::{Place, Profile};

/// A loop belongs to an inlined function if that has this share of its instructions. Compilers move a few.
const OWNED_SHARE: f64 = 0.75;

/// By module and start.
pub(crate) type AllCode = BTreeMap<(usize, u64), HotCode>;

/// One function's code.
pub struct HotCode {
    /// An index into [`Profile::modules`].
    pub module: usize,
    pub start: u64,
    pub set: InstructionSet,
    pub function: Function,
    /// For each instruction, the address whose stored lines are its own.
    lines: Vec<Option<u64>>,
    /// One for each of the function's loops.
    pub(crate) loops: Vec<LoopSource>,
}

impl HotCode {
    /// Where [`Profile::stored_names`] has the frames of an instruction.
    pub fn lines_address(&self, instruction: usize) -> Option<u64> {
        self.lines[instruction]
    }
}

pub(crate) struct LoopSource {
    /// The value of the `loop` key.
    pub name: Text,
    /// The function in which it is written, which may be inlined, and its line there.
    pub location: Location,
    /// How many inlined frames that function is below the one that holds the code.
    pub inline_depth: usize,
}

impl Profile {
    /// The code that holds `address` in one of [`Profile::modules`], if it is stored and can be decoded.
    pub fn code_at(&self, module: usize, address: u64) -> Option<&HotCode> {
        let (start, _) = self.modules.get(module)?.code_around(address)?;
        self.all_code().get(&(module, start))
    }

    /// All of it is read together, since a loop's name depends on those of its namesakes.
    pub(crate) fn all_code(&self) -> &AllCode {
        self.code.get_or_init(|| {
            let (mut all, mut names) = (AllCode::new(), FxHashMap::<_, u32>::default());
            for (module, info) in self.modules.iter().enumerate() {
                for mut code in info.code.keys().filter_map(|start| self.decode(module, *start)) {
                    for source in &mut code.loops {
                        let count = names.entry((&info.name, source.name)).or_default();
                        *count += 1;
                        if *count > 1 {
                            source.name =
                                self.names.intern(&format!("{} #{count}", self.names.text(source.name)));
                        }
                    }
                    all.insert((module, code.start), code);
                }
            }
            all
        })
    }

    /// As `uname -m` would name the instruction set of a module's code.
    pub fn architecture_of(&self, module: usize) -> &str {
        let info = &self.modules[module];
        let machine = self.sources[info.source].machine.as_ref().map(|machine| &machine.architecture);
        info.architecture.as_ref().or(machine).map_or("unknown", String::as_str)
    }

    /// The widest vectors of the machine that a module ran on. Results of 0.1.0 do not say.
    pub fn target_vector_bits(&self, module: usize) -> Option<u32> {
        self.sources[self.modules[module].source].vector_bits
    }

    /// Its loops' names may still be those of others.
    pub(crate) fn decode(&self, module: usize, start: u64) -> Option<HotCode> {
        let info = &self.modules[module];
        let set = InstructionSet::named(self.architecture_of(module), self.target_vector_bits(module))?;
        let callee = |address| Callee {
            name: self.symbol_at(module, address),
            code: info.code.get(&address).map(Vec::as_slice),
        };
        let function = Function::decode(set, start, &info.code[&start], callee)?;
        let has_lines = |address: &u64| self.names.has_lines(module, *address);
        let (is_lined, mut carried) = (info.lined_code.contains(&start), None);
        let lines = function.instructions.iter().map(|instruction| {
            // A caller's address lies within its call instruction.
            let mut own = (instruction.address..=instruction.last()).filter(has_lines);
            let (first, last) = (own.next(), own.next_back());
            let found = first.or(carried);
            carried = last.or(found).filter(|_| is_lined);
            found
        });
        let mut code = HotCode { module, start, set, lines: lines.collect(), function, loops: Vec::new() };
        code.loops = (0..code.function.loops.len()).map(|index| self.source_of_loop(&code, index)).collect();
        Some(code)
    }

    /// The function that holds an instruction, then each one that is inlined there.
    pub(crate) fn locations_at(&self, locator: &mut Locator, code: &HotCode, index: usize) -> Vec<Location> {
        let address = code.lines[index].unwrap_or(code.function.instructions[index].address);
        let mut locations = Vec::new();
        locator.locate_in(code.module, 0, address, Inlined::All, |location| locations.push(location));
        locations
    }

    /// The same for each of its instructions. Results of 0.1.0 have lines only where there are samples.
    pub fn places_in(&self, code: &HotCode) -> Vec<Vec<Place<'_>>> {
        let mut locator = Locator::new(self);
        let places = |index| {
            let locations = self.locations_at(&mut locator, code, index);
            locations.iter().map(|location| self.names.place(location)).collect()
        };
        (0..code.lines.len()).map(places).collect()
    }

    pub fn loop_name(&self, code: &HotCode, index: usize) -> &str {
        self.names.text(code.loops[index].name)
    }

    /// A loop is where the test that repeats it is, as compilers have it in their reports.
    fn source_of_loop(&self, code: &HotCode, index: usize) -> LoopSource {
        let (function, mut locator) = (&code.function, Locator::new(self));
        let mut known = |instructions: &mut dyn Iterator<Item = usize>| -> Vec<Vec<Location>> {
            let all = instructions.map(|instruction| self.locations_at(&mut locator, code, instruction));
            all.filter(|frames| frames.iter().any(|frame| frame.line > 0)).collect()
        };
        let (body, tests) =
            (known(&mut function.own_instructions(index)), known(&mut function.tests_of(index)));
        let tests = if tests.is_empty() { &body } else { &tests };

        let place_of = |frames: &[Location]| {
            let is_within = |other: &[Location], depth: usize| {
                other.len() > depth
                    && (0..=depth).all(|level| other[level].function == frames[level].function)
            };
            let owns = |depth: &usize| {
                body.iter().filter(|other| is_within(other, *depth)).count() as f64
                    >= OWNED_SHARE * body.len() as f64
            };
            // An iterator's loop is written in the standard library, but it is its caller's to change.
            let is_own = |depth: &usize| !crate::owner::is_standard(&self.names.place(&frames[*depth]));
            let depth = (1..frames.len()).rev().filter(is_own).find(owns).unwrap_or(0);
            (depth, frames[depth])
        };
        const MAX_TESTS: usize = 64;
        let places =
            tests.iter().take(MAX_TESTS).map(|frames| place_of(frames)).filter(|place| place.1.line > 0);
        let header = function.blocks[function.loops[index].header].instructions.start;
        let holder = self.locations_at(&mut locator, code, header)[0];
        let (inline_depth, location) = places
            .min_by_key(|(depth, location)| (*depth, location.line))
            .unwrap_or((0, Location { file: None, line: 0, ..holder }));

        let address = function.instructions[header].address;
        let (holder, place) = (self.names.place(&holder).function, self.names.place(&location));
        let name = match place.file.and_then(|file| file.rsplit('/').next()) {
            Some(file) => format!("{holder} at {file}:{}", place.line),
            None => format!("{holder} at {address:#x}"),
        };
        let location = Location { address: Some((code.module as u32, address)), ..location };
        LoopSource { name: self.names.intern(&name), location, inline_depth }
    }
}

/// How loops take part in stacks, as with VTune's `-loop-mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LoopMode {
    /// Only through the `loop` key.
    #[default]
    FunctionOnly,
    /// Each loop is a frame below its function's.
    LoopAndFunction,
    /// Loops are the only frames.
    LoopOnly,
}

impl Profile {
    /// Gives one frame's locations their block, and adds a step for each loop around it, as if the
    /// loop were an inlined function. So a loop's total has the loops and the calls within it.
    pub(crate) fn add_loops(&self, locations: &mut Vec<Location>, mode: LoopMode, has_steps: bool) {
        let found = locations[0].address.and_then(|(module, address)| {
            let code = self.code_at(module as usize, address)?;
            Some((code, code.function.block_of(code.function.instruction_at(address)?)))
        });
        let (frames, mut around) = (std::mem::take(locations), Vec::new());
        let block = found.map(|(code, block)| {
            around.extend(
                code.function.loops_around(block).filter(|_| has_steps).map(|index| &code.loops[index]),
            );
            self.names.intern(&format!("{:#x}", code.function.address_of(block)))
        });
        let mut in_loop = None;
        for (depth, frame) in frames.iter().enumerate() {
            locations.extend((mode != LoopMode::LoopOnly).then_some(Location { block, in_loop, ..*frame }));
            while let Some(source) =
                around.pop_if(|outer| outer.inline_depth <= depth || depth + 1 == frames.len())
            {
                in_loop = Some(source.name);
                let function = match mode {
                    LoopMode::FunctionOnly => frame.function,
                    _ => Some(self.names.intern(&format!("[Loop in {}]", self.names.text(source.name)))),
                };
                locations.push(Location { block, in_loop, function, ..*frame });
            }
        }
    }
}
