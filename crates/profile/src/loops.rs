//! The weight of each loop, and what limits the hot ones.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use farprof_code::{Body, Class, Mix};
use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::weights::add;
use crate::{HotCode, Key, Profile, Query, Result, Summary, Table, Value};

/// A loop with this share of the profile is worth tuning.
const HOT_SHARE: f64 = 0.05;
/// A timer's interrupt is taken once the slow instruction retires, along with the next few.
const SKID: usize = 3;
/// The share of a loop's samples that must be that close after a division.
const DIVISION_SHARE: f64 = 0.4;
/// Compilers stop at 256 bits by choice, since wider vectors slow some processors down.
const NARROW_BITS: u32 = 128;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct LoopFacts<'a> {
    /// The function in which it is written, which may have been inlined.
    pub function: &'a str,
    pub module: &'a str,
    pub source_file: Option<&'a str>,
    pub source_line: Option<u32>,
    /// Of its first instruction.
    pub address: String,
    /// One for the outermost loops of a function's code.
    pub depth: u32,
    /// As [`Body::vector_bits`].
    pub vector_bits: u32,
    /// Of the widest vector that it loads or stores.
    pub move_bits: u32,
    /// The widest that the machine has, if known.
    pub target_vector_bits: Option<u32>,
    pub mix: Mix,
    pub limits: Vec<Limit>,
}

impl LoopFacts<'_> {
    /// Whether the two are one loop of the source, inlined twice and compiled alike.
    fn is_copy_of(&self, other: &Self) -> bool {
        let source = |facts: &Self| (facts.function, facts.source_file, facts.source_line, facts.vector_bits);
        self.source_line.is_some() && source(self) == source(other) && self.limits == other.limits
    }
}

/// What holds an innermost loop back. The first of a loop's is the one to fix first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    Division,
    /// Its floating-point additions depend on each other, and each takes one element.
    SumInOrder,
    /// They depend on each other, as vectors.
    Chain,
    Scalar,
    Narrow,
}

#[derive(Debug)]
pub struct Loops<'a> {
    /// By `loop` and `module`. A loop's own weight is without the loops and calls within it.
    pub table: Table,
    /// One for each row.
    pub facts: Vec<LoopFacts<'a>>,
    /// The first metric's weight of the samples whose own instruction is in no known loop.
    pub outside: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct HotLoop<'a> {
    #[serde(flatten)]
    pub facts: LoopFacts<'a>,
    #[serde(rename = "self")]
    pub own: u64,
}

/// The first metric's own weight at each address of stored code, by module.
pub type CodeWeights = BTreeMap<(usize, u64), u64>;

impl Profile {
    pub fn loops(&self, query: &Query) -> Result<Loops<'_>> {
        let all = Query { limit: None, sort: None, ..query.clone() };
        let mut table = self.table_by(&all, vec![Key::Loop, Key::Module])?;
        let outside = table.rows.extract_if(.., |row| row.keys[0] == Value::Missing);
        let outside = outside.fold(0, |sum: u64, row| sum.saturating_add(row.weights[0].own));
        table.arrange(query, crate::table::Order::OWN)?;

        let mut by_name = FxHashMap::<[Value; 2], _>::default();
        for code in self.all_code().values() {
            for (index, source) in code.loops.iter().enumerate() {
                let module = self.names.place(&source.location).module;
                by_name.insert([self.loop_name(code, index).into(), module.into()], (code, index));
            }
        }
        table.rows.retain(|row| by_name.contains_key(&row.keys[..]));
        let summary = self.summary(&all)?;
        let facts = table.rows.iter().map(|row| by_name[&row.keys[..]]);
        let facts = facts.map(|(code, index)| self.facts_of(code, index, &summary).facts).collect();
        Ok(Loops { table, facts, outside })
    }

    /// The hot loops that something holds back, hottest first. It decodes only hot functions.
    pub fn limited_loops(&self, summary: &Summary) -> Vec<HotLoop<'_>> {
        let is_hot = |own: u64| own > 0 && own as f64 >= HOT_SHARE * summary.totals[0] as f64;
        let mut functions = BTreeMap::new();
        for (&(module, address), &own) in &summary.code_weights {
            if let Some((start, _)) = self.modules[module].code_around(address) {
                add(functions.entry((module, start)).or_default(), own);
            }
        }
        functions.retain(|_, own| is_hot(*own));
        let mut hot = Vec::<HotLoop>::new();
        for code in functions.into_keys().filter_map(|(module, start)| self.decode(module, start)) {
            for new in (0..code.loops.len()).map(|index| self.facts_of(&code, index, summary)) {
                match hot.iter_mut().find(|known| known.facts.is_copy_of(&new.facts)) {
                    Some(known) => add(&mut known.own, new.own),
                    None if new.own > 0 => hot.push(new),
                    None => {}
                }
            }
        }
        hot.retain(|hot| is_hot(hot.own) && !hot.facts.limits.is_empty());
        hot.sort_by_key(|hot| Reverse(hot.own));
        hot
    }

    fn facts_of(&self, code: &HotCode, index: usize, summary: &Summary) -> HotLoop<'_> {
        let (function, body) = (&code.function, code.function.body_of(index));
        let (mut own, mut after_division, mut since_division) = (0, 0, SKID);
        for instruction in function.own_instructions(index).map(|own| &function.instructions[own]) {
            since_division = if instruction.class == Class::Divide { 0 } else { since_division + 1 };
            let here = (code.module, instruction.address)..=(code.module, instruction.last());
            for (_, &weight) in summary.code_weights.range(here) {
                add(&mut own, weight);
                add(&mut after_division, if since_division <= SKID { weight } else { 0 });
            }
        }
        let found = &function.loops[index];
        let target_vector_bits = self.target_vector_bits(code.module);
        let is_time = [CPU_TIME, SAMPLES, "cycles"].contains(&&*summary.metrics[0].name);
        let waits_on_division = own > 0 && after_division as f64 >= DIVISION_SHARE * own as f64;
        let limits = match is_time && found.is_innermost {
            true => limits(&body, found.blocks.len(), waits_on_division, target_vector_bits),
            false => Vec::new(),
        };
        let place = self.names.place(&code.loops[index].location);
        let facts = LoopFacts {
            function: place.function,
            module: place.module,
            source_file: place.file,
            source_line: Some(place.line).filter(|line| *line > 0),
            address: format!("{:#x}", function.address_of(found.header)),
            depth: found.depth,
            vector_bits: body.vector_bits,
            move_bits: body.move_bits,
            target_vector_bits,
            mix: body.mix,
            limits,
        };
        HotLoop { facts, own }
    }
}

fn limits(body: &Body, blocks: usize, waits_on_division: bool, target_bits: Option<u32>) -> Vec<Limit> {
    let mix = body.mix;
    // Any integer loop is scalar, but only a straight pass over arrays is worth naming as that.
    let walks_arrays = blocks == 1 && mix.loads > 0 && body.move_bits == 0 && !body.chases_pointers;
    let could_be_vector = mix.calls + mix.atomics == 0 && (mix.scalar_float > 0 || walks_arrays);
    let is_narrow = (1..=NARROW_BITS).contains(&body.vector_bits) && target_bits > Some(NARROW_BITS);
    let limits = [
        (Limit::Division, waits_on_division),
        (Limit::SumInOrder, body.sums_in_order),
        (Limit::Chain, body.has_chain && !body.sums_in_order),
        (Limit::Scalar, body.vector_bits == 0 && could_be_vector),
        (Limit::Narrow, is_narrow),
    ];
    limits.into_iter().filter_map(|(limit, holds)| holds.then_some(limit)).collect()
}
