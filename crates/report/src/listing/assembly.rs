//! Joins the weights of a function's addresses to the code that the result holds.

use std::collections::{BTreeMap, HashMap};

use farprof_profile::{Key, Place, Profile, Query, Row, Table, Value, Weight};

use super::disassemble::{Instruction, disassemble};
use super::{CHOOSE_ONE, Listing, focused, line_value};
use crate::Result;

/// An instruction's own weight is all that was sampled at it, whatever was inlined there. A
/// function that was inlined is shown as it lies in each of its callers.
pub fn assembly_listing(profile: &Profile, query: &Query) -> Result<Listing> {
    let query = focused(profile, query)?;
    let detail = profile.function_addresses(&query)?;
    let by_address = |keys: &[Key]| -> Result<HashMap<_, _>> {
        let mut rows = profile.places_around(&query, &[&[Key::Module, Key::Address], keys].concat())?.rows;
        rows.retain(|(_, weights)| keys.is_empty() || weights.iter().any(|weight| weight.own > 0));
        Ok(rows.into_iter().map(|(place, weights)| (place.address, (place.function, weights))).collect())
    };
    let (weights, innermost) = (by_address(&[])?, by_address(&[Key::Function])?);

    // By function, then by the module and the start of the code that holds each address.
    let mut parts = BTreeMap::<_, BTreeMap<u64, &Place<'_>>>::new();
    for (place, _) in &detail.rows {
        let Some((module, address)) = place.address else { continue };
        let code = profile.modules[module as usize].code.range(..=address).next_back();
        let start =
            code.filter(|(start, code)| address - **start < code.len() as u64).map(|(start, _)| *start);
        parts.entry((place.function, module as usize, start)).or_default().entry(address).or_insert(place);
    }

    let (mut rows, mut notes) = (Vec::new(), Vec::new());
    let mut builds = HashMap::new();
    for ((function, module, start), sampled) in parts {
        let info = &profile.modules[module];
        if *builds.entry((function, &info.name)).or_insert(module) != module {
            notes
                .push(format!("Several builds of {} are listed, one after another. {CHOOSE_ONE}", info.name));
        }
        let machine = profile.sources[info.source].machine.as_ref().map(|machine| &machine.architecture);
        let architecture = info.architecture.as_ref().or(machine).map_or("unknown", String::as_str);
        let name_of = |address| profile.function_starting_at(module, address);
        let code = start.and_then(|start| disassemble(architecture, start, &info.code[&start], name_of));
        let mut instructions = code.unwrap_or_else(|| {
            notes.push(match start {
                Some(_) => format!(
                    "farprof cannot decode the code of {} ({architecture}). Look these addresses up with objdump.",
                    info.name
                ),
                None => format!(
                    "The result lacks some or all of the code of {function}. Code is kept only for hot functions \
                     outside the kernel, and not with --no-sources."
                ),
            });
            sampled
                .keys()
                .map(|address| Instruction { address: *address, last: *address, text: String::new() })
                .collect()
        });
        if let (Some(first), Some(last)) = (sampled.keys().next(), sampled.keys().next_back())
            && sampled.values().all(|place| place.inlined)
        {
            instructions.retain(|instruction| instruction.last >= *first && instruction.address <= *last);
        }
        let module = sampled.values().next().map_or("", |place| place.module);
        for Instruction { address, last, text } in instructions {
            let (mut sum, mut place, mut inlined) = (None::<Vec<Weight>>, None, Value::Missing);
            // A caller's address lies within its call instruction.
            for here in sampled.range(address..=last).map(|(_, here)| *here) {
                let Some((_, weights)) = weights.get(&here.address) else { continue };
                match &mut sum {
                    Some(sum) => sum.iter_mut().zip(weights).for_each(|(sum, more)| {
                        (sum.own, sum.total) =
                            (sum.own.saturating_add(more.own), sum.total.saturating_add(more.total));
                    }),
                    None => sum = Some(weights.clone()),
                }
                place = Some(here);
                let inner = innermost.get(&here.address).map(|(function, _)| Value::from(*function));
                inlined = inner.filter(|inner| *inner != function.into()).unwrap_or(inlined);
            }
            let keys = vec![
                function.into(),
                module.into(),
                place.map_or(Value::Missing, |place| place.value(&Key::SourceFile)),
                line_value(place.map_or(0, |place| place.line)),
                Value::Text(text),
                Value::Text(format!("{address:#x}")),
                inlined,
            ];
            rows.push(Row {
                keys,
                weights: sum.unwrap_or_else(|| vec![Weight::default(); detail.metrics.len()]),
            });
        }
    }
    let table = Table { metrics: detail.metrics, totals: detail.totals, rows, ..Table::default() };
    Listing::new(&query, table, &["address", "inlined"], notes)
}
