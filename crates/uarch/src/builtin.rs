//! The models that need no tables. Their events and formulas are in `builtin.txt`.

use std::collections::BTreeMap;

use farprof_wire::uarch::{Core, Operator, Scale, Term};

use crate::formula::{self, Formula};
use crate::model::{GENERAL, metric_name};
use crate::processor::integer;
use crate::{Definition, Event, Model, Processor, Result};

const TEXT: &str = include_str!("builtin.txt");
const ARM_LIMITED: u32 = 0x41;
const MICROSOFT: u32 = 0x6d;

/// The name of a core, its slots in a cycle, and its sections.
fn recognise(core: &Core) -> Option<(&'static str, u32, &'static str)> {
    let lists = |alias: &str| core.aliases.iter().any(|own| own == alias);
    let stalled_cycles = "arm arm-cycles";
    Some(match Processor::of(core) {
        // The tree is for one kind of core, and the large ones run what matters.
        Processor::Intel { .. } if core.pmu != "cpu" && core.pmu != "cpu_core" => return None,
        Processor::Intel { family, model, .. } => match (family, model) {
            (6, 0x2a | 0x2d | 0x3a | 0x3e | 0x3c | 0x3f | 0x45 | 0x46 | 0x3d | 0x47 | 0x4f | 0x56) => {
                ("Sandy Bridge to Broadwell", 4, "intel sandy-bridge")
            }
            (6, 0x4e | 0x5e | 0x55 | 0x8e | 0x9e | 0xa5 | 0xa6) => {
                ("Skylake", 4, "intel sandy-bridge skylake")
            }
            (6, 0x6a | 0x6c | 0x7d | 0x7e | 0x8c | 0x8d | 0xa7) => {
                ("Ice Lake", 5, "intel metrics-register ice-lake")
            }
            (6, 0x8f | 0xcf | 0x97 | 0x9a | 0xb7 | 0xba | 0xbf) => {
                ("Golden Cove", 6, "intel metrics-register golden-cove")
            }
            (6, 0xaa | 0xac | 0xb5 | 0xad | 0xae) => {
                ("Redwood Cove", 6, "intel metrics-register golden-cove")
            }
            (6, 0xbd | 0xc5 | 0xc6) => ("Lion Cove", 8, "intel metrics-register golden-cove lion-cove"),
            (6, 0xcc | 0xd5 | 0xe5) => ("Cougar Cove", 8, "intel metrics-register golden-cove lion-cove"),
            (6, 0xbe) => ("Gracemont", 5, "intel atom"),
            (6, 0xaf | 0xb6) => ("Crestmont", 6, "intel atom crestmont"),
            _ if lists("slots") && lists("topdown-retiring") => {
                ("a recent Intel core", 1, "intel metrics-register")
            }
            _ => return None,
        },
        Processor::Amd { family: 0x19, model: 0x10..=0x1f | 0x60.. } => ("Zen 4", 6, "zen4"),
        Processor::Amd { family: 0x1a, .. } => ("Zen 5 or 6", 8, "zen4 zen5"),
        Processor::Arm { implementer, part, revision } => match (implementer, part) {
            (ARM_LIMITED, 0xd0c) => ("Neoverse N1", 5, stalled_cycles),
            (ARM_LIMITED, 0xd40) => ("Neoverse V1", 8, "arm neoverse-v2 neoverse-v1"),
            (ARM_LIMITED, 0xd49) if revision >= (0, 3) => ("Neoverse N2", 5, "arm neoverse-v2"),
            (ARM_LIMITED | MICROSOFT, 0xd49) => ("Neoverse N2", 5, "arm neoverse-v2 early-neoverse-n2"),
            (ARM_LIMITED, 0xd4f) => ("Neoverse V2", 8, "arm neoverse-v2"),
            (ARM_LIMITED, 0xd8e) => ("Neoverse N3", 5, "arm neoverse-v2 neoverse-v3"),
            (ARM_LIMITED, 0xd83 | 0xd84) => ("Neoverse V3", 10, "arm neoverse-v2 neoverse-v3"),
            _ if lists("stall_frontend") && lists("stall_backend") => ("an Arm core", 1, stalled_cycles),
            _ => return None,
        },
        _ => return None,
    })
}

fn lines_of(section: &str) -> impl Iterator<Item = &'static str> {
    let lines = TEXT.lines().skip_while(move |line| line.trim_matches(['[', ']']) != section).skip(1);
    lines.take_while(|line| !line.starts_with('[')).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// What the names in formulas stand for.
struct Names<'a> {
    formulas: BTreeMap<&'static str, &'static str>,
    model: &'a Model,
    width: u32,
    smt: bool,
}

impl Names<'_> {
    fn parse(&self, text: &str) -> Result<Formula> {
        formula::parse(text, &|name| match (name, self.formulas.get(name)) {
            (_, Some(text)) => self.parse(text),
            ("width", _) => Ok(formula::number(self.width.into())),
            ("smt", _) => Ok(formula::number(u8::from(self.smt).into())),
            _ if name.ends_with("_ANY") || self.model.event(name).is_ok() => {
                Ok(formula::event(&name.to_uppercase()))
            }
            _ => Err(format!("this core has no {name}")),
        })
    }
}

impl Model {
    /// It has no nodes for a core that is not known.
    pub fn builtin(core: &Core) -> Self {
        let processor = Processor::of(core);
        let is_x86 = matches!(processor, Processor::Intel { .. } | Processor::Amd { .. });
        let mut model = Self { name: processor.to_string(), is_x86, ..Self::default() };
        let Some((name, width, sections)) = recognise(core) else { return model };
        model.name = name.to_owned();

        let (mut formulas, mut nodes, mut substitutes) = (BTreeMap::new(), Vec::new(), Vec::new());
        for line in sections.split(' ').flat_map(lines_of) {
            let (head, text) = line.split_once(" = ").unwrap_or((line, ""));
            match head.split(' ').collect::<Vec<_>>()[..] {
                ["event", name, ref numbers @ ..] => {
                    let number = |place: usize| numbers.get(place).copied().and_then(integer);
                    let event = Event::general(number(0).unwrap_or(0), number(1).unwrap_or(0));
                    model.events.insert(
                        name.to_uppercase(),
                        Event { counters: number(2).unwrap_or(GENERAL), ..event },
                    );
                }
                [kind @ ("replace" | "stand-in"), name] => substitutes.push((kind, name, text)),
                [kind, name] => {
                    let is_new = formulas.insert(name, text).is_none();
                    nodes.extend((is_new && kind != "let").then_some((kind, name)));
                }
                _ => unreachable!("builtin.txt has a bad line: {line}"),
            }
        }

        let names = Names { formulas, model: &model, width, smt: core.smt };
        // A node that names what its core lacks is left out.
        let nodes = nodes.into_iter().filter_map(|(level, name)| {
            let percent =
                [names.parse(name).ok()?, formula::number(100.0), vec![Term::Operator(Operator::Multiply)]];
            let scale = match level.ends_with('%') {
                true => Scale::OfParent,
                false => Scale::Share(if name.ends_with("cycles") { "cycles" } else { "slots" }.to_owned()),
            };
            let level = level.trim_end_matches('%').parse().ok()?;
            let (name, description, formula) = (metric_name(name), String::new(), Ok(percent.concat()));
            Some(Definition { name, level, scale, description, formula })
        });
        let nodes = nodes.collect();
        let of_kind = |wanted: &str| {
            let own = substitutes.iter().filter(|(kind, ..)| *kind == wanted);
            own.filter_map(|(_, name, text)| Some((name.to_string(), names.parse(text).ok()?))).collect()
        };
        let (replacements, stand_ins) = (of_kind("replace"), of_kind("stand-in"));
        let cycles = names.formulas["cycles"].to_uppercase();
        // With SMT, this divides a core's slots between its threads.
        let slots = if sections.contains("metrics-register") {
            ("TOPDOWN.SLOTS_P".to_owned(), 1)
        } else {
            (cycles.clone(), width)
        };
        Self { nodes, replacements, stand_ins, cycles, slots: Some(slots), ..model }
    }
}
