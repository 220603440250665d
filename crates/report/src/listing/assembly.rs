//! Joins the weights of a function's addresses to the code that the result holds.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use farprof_profile::{HotCode, Key, Place, Profile, Query, Row, Table, Value, Weight};
use serde::Serialize;

use super::{CHOOSE_ONE, Listing, focused, line_value};
use crate::Result;

/// A row's keys, after those that a source listing has too. `label` is set where a jump leads, and
/// `target` on a jump within the function. `depth` counts the loops around the row.
pub const ASSEMBLY_KEYS: [&str; 7] = ["address", "inlined", "block", "loop", "depth", "label", "target"];

/// A loop, as the rows from its first instruction to its last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Bracket {
    pub rows: Range<usize>,
    pub depth: u32,
    pub name: String,
}

/// The places that were sampled in one function's code, by address.
type Sampled<'a> = BTreeMap<u64, &'a Place<'a>>;

struct Lister<'a> {
    profile: &'a Profile,
    weights: HashMap<Option<(u32, u64)>, Vec<Weight>>,
    metrics: usize,
    shows_inlined: bool,
    rows: Vec<Row>,
    brackets: Vec<Bracket>,
}

/// An instruction's own weight is all that was sampled at it, whatever was inlined there. A
/// function that was inlined is shown as it lies in each of its callers, within the whole of its loop.
pub fn assembly_listing(profile: &Profile, query: &Query) -> Result<Listing> {
    let query = focused(profile, query)?;
    let detail = profile.function_addresses(&query)?;
    let weights = profile.address_weights(&query, detail.rows.iter().map(|row| &row.0))?.rows;
    let mut lister = Lister {
        profile,
        weights: weights.into_iter().map(|(place, weights)| (place.address, weights)).collect(),
        metrics: detail.metrics.len(),
        shows_inlined: !query.no_inline,
        rows: Vec::new(),
        brackets: Vec::new(),
    };

    // By function, then by the module and the start of the code that holds each address.
    let mut parts = BTreeMap::<_, Sampled>::new();
    for (place, _) in &detail.rows {
        let Some((module, address)) = place.address else { continue };
        let start = profile.modules[module as usize].code_around(address).map(|(start, _)| start);
        parts.entry((place.function, module as usize, start)).or_default().entry(address).or_insert(place);
    }

    let (mut notes, mut builds) = (Vec::new(), HashMap::new());
    for ((function, module, start), sampled) in parts {
        let name = &profile.modules[module].name;
        if *builds.entry((function, name)).or_insert(module) != module {
            notes.push(format!("Several builds of {name} are listed, one after another. {CHOOSE_ONE}"));
        }
        if let Some(code) = start.and_then(|start| profile.code_at(module, start)) {
            notes.extend(lister.list_code(code, function, &sampled));
            continue;
        }
        lister.list_addresses(&sampled);
        notes.push(match start {
            Some(_) => format!(
                "farprof cannot decode the code of {name} ({}). Look these addresses up with objdump.",
                profile.architecture_of(module)
            ),
            None => format!(
                "The result lacks some or all of the code of {function}. Code is kept only for hot functions \
                 outside the kernel, and not with --no-sources."
            ),
        });
    }
    let table =
        Table { metrics: detail.metrics, totals: detail.totals, rows: lister.rows, ..Table::default() };
    Listing::new(&query, table, &ASSEMBLY_KEYS, lister.brackets, notes)
}

impl Lister<'_> {
    fn add_row<'p>(
        &mut self,
        first_keys: [Value; 5],
        more_keys: [Value; 7],
        at: impl Iterator<Item = &'p Place<'p>>,
    ) {
        let mut sums = None::<Vec<Weight>>;
        for weights in at.filter_map(|place| self.weights.get(&place.address)) {
            match &mut sums {
                Some(sums) => sums.iter_mut().zip(weights).for_each(|(sum, more)| {
                    (sum.own, sum.total) =
                        (sum.own.saturating_add(more.own), sum.total.saturating_add(more.total));
                }),
                None => sums = Some(weights.clone()),
            }
        }
        let weights = sums.unwrap_or_else(|| vec![Weight::default(); self.metrics]);
        self.rows.push(Row { keys: first_keys.into_iter().chain(more_keys).collect(), weights });
    }

    fn list_addresses(&mut self, sampled: &Sampled) {
        for place in sampled.values() {
            let mut more = [const { Value::Missing }; 7];
            more[0] = place.value(&Key::Address);
            self.add_row(first_keys(place.function, place, String::new()), more, [*place].into_iter());
        }
    }

    /// Gives a note if other functions' instructions are shown too.
    fn list_code(&mut self, code: &HotCode, name: &str, sampled: &Sampled) -> Option<String> {
        let (profile, function) = (self.profile, &code.function);
        let (places, shown) = (profile.places_in(code), shown_part(code, sampled));
        let bytes = &profile.modules[code.module].code[&code.start];
        let hex = |address: u64| Value::Text(format!("{address:#x}"));
        let label = |block: usize| format!(".L{block}");

        let row_of =
            |instruction: usize| self.rows.len() + instruction.clamp(shown.start, shown.end) - shown.start;
        let brackets = function.loops.iter().enumerate().map(|(index, found)| {
            let (extent, name) = (function.extent(index), profile.loop_name(code, index).to_owned());
            Bracket { rows: row_of(extent.start)..row_of(extent.end), depth: found.depth, name }
        });
        self.brackets.extend(brackets.filter(|bracket| !bracket.rows.is_empty()));

        let mut holder = None;
        for index in shown {
            let (instruction, block) = (&function.instructions[index], function.block_of(index));
            let mut text = code.set.text(instruction, &bytes[(instruction.address - code.start) as usize..]);
            let target = instruction.target().and_then(|target| function.instruction_at(target));
            let referent = || profile.symbol_at(code.module, instruction.referent?);
            if let Some(referent) = target.map(|target| label(function.block_of(target))).or_else(referent) {
                text += &format!(" <{referent}>");
            }
            let (frames, innermost) = (&places[index], &places[index][places[index].len() - 1]);
            let own = frames.iter().find(|frame| frame.function == name);
            holder = holder.or(own.is_none().then_some(frames[0].function));
            let is_other = own.is_none() || self.shows_inlined && innermost.function != name;
            let around = function.blocks[block].innermost_loop;
            let is_labelled =
                function.blocks[block].is_target && function.blocks[block].instructions.start == index;
            let more = [
                hex(instruction.address),
                if is_other { innermost.function.into() } else { Value::Missing },
                hex(function.address_of(block)),
                around.map_or(Value::Missing, |around| profile.loop_name(code, around).into()),
                Value::Number(around.map_or(0, |around| function.loops[around].depth.into())),
                if is_labelled { Value::Text(label(block)) } else { Value::Missing },
                target.map_or(Value::Missing, |target| hex(function.instructions[target].address)),
            ];
            // A caller's address lies within its call instruction.
            let here = sampled.range(instruction.address..=instruction.last()).map(|(_, here)| *here);
            self.add_row(first_keys(name, own.unwrap_or(innermost), text), more, here);
        }
        holder.map(|holder| {
            format!("{name} is inlined into {holder}. Only its own instructions have weights here: list {holder} for all.")
        })
    }
}

fn first_keys(function: &str, place: &Place, text: String) -> [Value; 5] {
    [
        function.into(),
        place.module.into(),
        place.value(&Key::SourceFile),
        line_value(place.line),
        Value::Text(text),
    ]
}

/// All instructions, or for an inlined function those from its first sample to its last, widened to
/// whole blocks and to the innermost loops that it is in.
fn shown_part(code: &HotCode, sampled: &Sampled) -> Range<usize> {
    let function = &code.function;
    let around = |address: &u64| {
        let block = &function.blocks[function.block_of(function.instruction_at(*address)?)];
        Some(block.innermost_loop.map_or(block.instructions.clone(), |around| function.extent(around)))
    };
    let part = sampled.keys().filter_map(around).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    part.filter(|_| sampled.values().all(|place| place.inlined)).unwrap_or(0..function.instructions.len())
}
