//! Where in a file a span begins and ends.
//!
//! A function's return is seen at its own return instructions, or at the instructions that it returns
//! to. The kernel's return probes are no option: they rewrite the stack, which breaks exceptions,
//! Go and unwinding.

use farprof_capture::LoadedModule;
use farprof_elf::{Elf, ElfAddr, Machine};
use farprof_patch::{Flow, decode};
use farprof_unwind::{Arch, ElfTables, Rule};
use farprof_wire::latency::SpanSpec;

use crate::breakpoints::starts_with_loop;
use crate::functions::NamedFunctions;

/// A function may go on in this many others: its cold part, and those that it jumps to in place of a call.
const MAX_PIECES: usize = 16;
/// The most functions in one file that a name may match, as a template's instances do.
pub const MAX_FUNCTIONS: usize = 16;

/// What a hit at some instruction means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A function's first instruction. It may be the top of a loop too.
    Entry {
        is_loop: bool,
    },
    /// A return instruction, in the function itself or in one that it jumps to.
    Return {
        is_own: bool,
    },
    /// A call of the function.
    Call,
    /// The instruction after a call.
    AfterCall,
    /// A USDT probe, or the entry of a function that is used as one.
    ProbeBegin,
    ProbeEnd,
}

/// One function, or all of one file's probes for one span.
#[derive(Debug, Clone, Default)]
pub struct Sites {
    /// An index into the plan's spans.
    pub span: usize,
    pub begins: Vec<(ElfAddr, Role)>,
    /// `None` for a function that may leave in a way that cannot be followed.
    pub ends: Option<Vec<(ElfAddr, Role)>>,
    pub semaphores: Vec<ElfAddr>,
    pub is_go: bool,
}

pub struct Finder {
    specs: Vec<SpanSpec>,
    functions: NamedFunctions,
    /// The span of each name in `functions`, and its role if the span is not the function itself.
    function_spans: Vec<(usize, Option<Role>)>,
    /// Of the providers that were asked for, to tell the user if the wanted ones are not there.
    pub other_probes: Vec<String>,
    /// The spans whose name matched too many functions in some file.
    pub too_broad: Vec<usize>,
    /// Those whose name is an indirect function's in some file, as `memcpy` is.
    pub indirect: Vec<usize>,
}

impl Finder {
    pub fn new(plan: &farprof_wire::collector::Plan) -> Self {
        let specs = plan.knobs.spans.clone();
        let named = specs.iter().enumerate().flat_map(|(span, spec)| match spec {
            SpanSpec::Function(name) => vec![((span, None), name.clone())],
            SpanSpec::Between { begin, end } => {
                vec![
                    ((span, Some(Role::ProbeBegin)), begin.clone()),
                    ((span, Some(Role::ProbeEnd)), end.clone()),
                ]
            }
            SpanSpec::Usdt { .. } | SpanSpec::Itt(_) => Vec::new(),
        });
        let (function_spans, names): (_, Vec<_>) = named.unzip();
        Self {
            specs,
            functions: NamedFunctions::new(&names, plan),
            function_spans,
            other_probes: Vec::new(),
            too_broad: Vec::new(),
            indirect: Vec::new(),
        }
    }

    /// `pid` is a process that has the module.
    pub fn find(&mut self, pid: u32, module: &LoadedModule) -> Vec<Sites> {
        let Some(elf) = module.elf().filter(|elf| Arch::of(elf.machine) == Some(Arch::NATIVE)) else {
            return Vec::new();
        };
        let mut found = self.probes(elf);
        if !self.functions.is_empty() {
            let symbols = self.functions.symbols(pid, elf, &module.definition.path);
            let mut all = self.functions.find(&symbols, false);
            for (asked, ((span, _), (name, _))) in
                self.function_spans.iter().zip(self.functions.all()).enumerate()
            {
                // An old version may have the same name, and gets no calls.
                if elf.has_indirect_function(name) {
                    all.retain(|named| named.asked != asked);
                    self.indirect.push(*span);
                } else if all.iter().filter(|named| named.asked == asked).count() > MAX_FUNCTIONS {
                    all.retain(|named| named.asked != asked);
                    self.too_broad.push(*span);
                }
            }
            for named in all {
                let (entry, tables) = (named.entry, module.tables());
                let is_go = tables.and_then(|tables| tables.go()?.function(entry.0)).is_some();
                let (span, role) = self.function_spans[named.asked];
                if let Some(role) = role {
                    let site = |own| if role == own { vec![(entry, role)] } else { Vec::new() };
                    let (begins, ends) = (site(Role::ProbeBegin), Some(site(Role::ProbeEnd)));
                    found.push(Sites { span, begins, ends, semaphores: Vec::new(), is_go });
                    continue;
                }
                let ends = tables.and_then(|tables| returns_of(tables, entry));
                // Two probes on one instruction fire in no set order.
                let ends = ends.filter(|ends| ends.iter().all(|(address, _)| *address != entry));
                found.push(Sites {
                    span,
                    begins: vec![(entry, Role::Entry { is_loop: starts_with_loop(module, entry) })],
                    ends,
                    semaphores: Vec::new(),
                    is_go,
                });
            }
        }
        found
    }

    fn probes(&mut self, elf: &Elf) -> Vec<Sites> {
        let mut found = Vec::new();
        for (span, spec) in self.specs.iter().enumerate() {
            let SpanSpec::Usdt { provider, begin, end } = spec else { continue };
            let (mut sites, mut ends) = (Sites { span, ..Sites::default() }, Vec::new());
            for probe in elf.usdt_probes().into_iter().filter(|probe| probe.provider == provider) {
                // DTrace spells `query__start` as `query-start`.
                let is = |typed: &str| probe.name.replace("__", "-") == typed.replace("__", "-");
                if is(begin) {
                    sites.begins.push((probe.address, Role::ProbeBegin));
                } else if is(end) {
                    ends.push((probe.address, Role::ProbeEnd));
                } else {
                    self.other_probes.push(probe.name.to_owned());
                    continue;
                }
                sites.semaphores.extend(probe.semaphore.filter(|at| !sites.semaphores.contains(at)));
            }
            if !sites.begins.is_empty() || !ends.is_empty() {
                found.push(Sites { ends: Some(ends), ..sites });
            }
        }
        found
    }
}

/// Those of the function that has `address`.
pub fn bounds_of(tables: &ElfTables, address: ElfAddr) -> Option<std::ops::Range<ElfAddr>> {
    let go = tables.go().and_then(|go| go.function(address.0));
    go.map(|go| ElfAddr(go.range.start)..ElfAddr(go.range.end)).or_else(|| tables.function_bounds(address))
}

/// Every instruction by which a call of the function at `entry` can return.
fn returns_of(tables: &ElfTables, entry: ElfAddr) -> Option<Vec<(ElfAddr, Role)>> {
    let elf = tables.elf();
    let (mut pieces, mut returns) = (vec![bounds_of(tables, entry)?], Vec::new());
    for piece in 0.. {
        let Some(bounds) = pieces.get(piece).cloned() else { break };
        let code = elf.bytes_from(bounds.start)?.get(..(bounds.end.0 - bounds.start.0) as usize)?;
        let mut offset = 0;
        while offset < code.len() {
            let address = ElfAddr(bounds.start.0 + offset as u64);
            let instruction = decode(elf.machine, &code[offset..], address.0)?;
            match instruction.flow {
                // The other ends are traps.
                Flow::End if instruction.is_movable => {
                    returns.push((address, Role::Return { is_own: piece == 0 }))
                }
                Flow::Jump(target) | Flow::Branch(target)
                    if pieces.iter().all(|known| !known.contains(&ElfAddr(target))) =>
                {
                    if pieces.len() == MAX_PIECES || tables.is_stub(ElfAddr(target)) {
                        return None;
                    }
                    pieces.push(bounds_of(tables, ElfAddr(target))?);
                }
                // With its frame still there, it is a `switch`.
                Flow::IndirectJump if !has_frame(tables.rule(address)) => return None,
                _ => {}
            }
            offset += instruction.length;
        }
    }
    Some(returns)
}

fn has_frame(rule: Rule) -> bool {
    matches!(rule, Rule::Simple { from_frame_pointer, cfa_offset, .. }
        if from_frame_pointer || cfa_offset > Arch::NATIVE.return_address_bytes())
}

/// The instructions after the file's own direct calls of `entry`. Data may pass for such a call, so only
/// a breakpoint, which changes no code, may go there.
pub fn after_calls(elf: &Elf, tables: &ElfTables, entry: ElfAddr) -> Vec<(ElfAddr, Role)> {
    let mut found = Vec::new();
    for segment in elf.segments.iter().filter(|segment| segment.executable) {
        let code = elf.bytes_from(segment.address).unwrap_or_default();
        let ends: Box<dyn Iterator<Item = usize>> = match elf.machine {
            Machine::X86_64 | Machine::X86 => {
                Box::new(memchr::memchr_iter(0xe8, code).map(|start| start + 5))
            }
            Machine::Aarch64 | Machine::Other => Box::new((4..=code.len()).step_by(4)),
            Machine::Arm | Machine::Riscv64 => Box::new(std::iter::empty()),
        };
        let ends = ends.map(|end| ElfAddr(segment.address.0.wrapping_add(end as u64)));
        found.extend(
            ends.filter(|end| tables.direct_callee(*end) == Some(entry)).map(|end| (end, Role::AfterCall)),
        );
    }
    found
}
