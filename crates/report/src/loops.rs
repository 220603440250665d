//! `report loops`, and the summary's findings about loops.

use std::io;

use farprof_profile::{HotLoop, Limit, LoopFacts, Profile, Query, Summary};
use serde_json::json;

use crate::cells::lower_bounds;
use crate::tables::{Numbers, TEXT_ROWS, introduce, say_omitted};
use crate::text::{Grid, file_name, shorten};
use crate::units::percent;
use crate::{Columns, Format, Output, Result, metric_facts, weight_cells};

/// More would push the rest of the summary off the screen.
const FINDINGS: usize = 3;
const FACTS: [&str; 10] = [
    "function",
    "module",
    "source-file",
    "source-line",
    "address",
    "depth",
    "vector-bits",
    "move-bits",
    "target-vector-bits",
    "limits",
];
const MIX: &[&str] = &[
    "instructions",
    "vector",
    "scalar-float",
    "scalar-integer",
    "divisions",
    "loads",
    "stores",
    "atomics",
    "branches",
    "calls",
];

pub const LOOP_HEADINGS: [&str; 6] = ["Function", "Source", "Depth", "Vectors", "Instructions", "Limited by"];

pub fn write_loops(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let loops = profile.loops(&output.limited(query, TEXT_ROWS))?;
    let (table, rows) = (&loops.table, loops.table.rows.iter().zip(&loops.facts));
    let lower_bounds = lower_bounds(profile, query, &table.metrics)?;
    if output.format != Format::Text {
        let columns = Columns::default().plain(FACTS).plain(["loop"]).with_parts("mix", MIX);
        let rows = rows.map(|(row, facts)| {
            let facts = json!(facts);
            let cells = FACTS.iter().map(|name| facts[name].clone());
            cells
                .chain([json!(row.keys[0]), facts["mix"].clone()])
                .chain(weight_cells(&row.weights))
                .collect()
        });
        let facts = metric_facts(&table.metrics, &table.totals, &lower_bounds);
        return Ok(output.rows(facts, &columns.metrics(&table.metrics), rows)?);
    }
    if !introduce(output, query, &table.metrics, &table.totals, &lower_bounds)? {
        return Ok(());
    }
    if profile.modules.iter().all(|module| module.code.is_empty()) {
        let text =
            "Loops are found in machine code, and this result holds none. Collect it without --no-sources.";
        return Ok(output.paragraph("", text)?);
    }
    let numbers = Numbers::new(&table.metrics[..1], table.totals[0], true);
    let mut grid = Grid::new(numbers.headings(), LOOP_HEADINGS.map(str::to_owned).to_vec());
    rows.for_each(|(row, facts)| grid.push(numbers.cells(row), loop_cells(facts).to_vec()));
    writeln!(output.out)?;
    grid.write(output)?;
    say_omitted(output, table.omitted)?;
    let outside = percent(loops.outside, table.totals[0]);
    let text =
        format!("{outside} is in no loop of its own function, or in code that the result does not hold.");
    Ok(output.paragraph("", if loops.outside > 0 { &text } else { "" })?)
}

/// The cells under [`LOOP_HEADINGS`].
pub fn loop_cells(facts: &LoopFacts) -> [String; 6] {
    let widest = facts.target_vector_bits.map_or(String::new(), |bits| format!(" of {bits}"));
    let vectors = match (facts.vector_bits, facts.move_bits) {
        (0, 1..) if facts.mix.scalar_float == 0 => format!("moves {}{widest}", facts.move_bits),
        (0, _) => "scalar".to_owned(),
        (bits, _) => format!("{bits}{widest}"),
    };
    let mix = facts.mix;
    let counts = [
        (mix.vector, "vec"),
        (mix.scalar_float, "fp"),
        (mix.scalar_integer, "int"),
        (mix.divisions, "div"),
        (mix.loads, "ld"),
        (mix.stores, "st"),
        (mix.atomics, "atomic"),
        (mix.calls, "call"),
    ];
    let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}"));
    let limits = facts.limits.iter().filter_map(|limit| match limit {
        Limit::Division => Some("division"),
        Limit::SumInOrder => Some("sum in order"),
        Limit::Chain => Some("chain of additions"),
        Limit::Scalar | Limit::Narrow => None,
    });
    [
        facts.function.to_owned(),
        place(facts),
        facts.depth.to_string(),
        vectors,
        format!("{}: {}", mix.instructions, Vec::from_iter(counts).join(", ")),
        Vec::from_iter(limits).join(", "),
    ]
}

fn place(facts: &LoopFacts) -> String {
    let line = facts.source_file.zip(facts.source_line);
    line.map_or_else(|| facts.address.clone(), |(file, line)| format!("{}:{line}", file_name(file)))
}

pub(crate) fn write_findings(output: &mut Output, loops: &[HotLoop], summary: &Summary) -> io::Result<()> {
    for (index, HotLoop { facts, own }) in loops.iter().take(FINDINGS).enumerate() {
        let is_scalar = facts.limits.contains(&Limit::Scalar);
        let widest = facts
            .target_vector_bits
            .map_or(String::new(), |bits| format!(", and the target has {bits}-bit vectors"));
        let finding = match facts.limits[0] {
            Limit::Division => format!(
                "{}waits on division or square root. Hoist it, or multiply by a reciprocal.",
                if is_scalar { "is scalar, and " } else { "" }
            ),
            Limit::SumInOrder => "is a scalar reduction or recurrence: each addition waits for the one before. \
                                  If it is a sum, let the compiler reorder it, with `omp simd reduction` or -ffast-math."
                .to_owned(),
            Limit::Chain => {
                "waits on a chain of dependent additions. Sum into several accumulators.".to_owned()
            }
            Limit::Scalar => format!(
                "is scalar{widest}. -fopt-info-vec-missed or -Rpass-analysis=loop-vectorize says why."
            ),
            Limit::Narrow => format!("is narrow: {} bits{widest}. Try -march=native.", facts.vector_bits),
        };
        let (function, share) = (shorten(facts.function, 50), percent(*own, summary.totals[0]));
        if index == 0 {
            writeln!(output.out)?;
        }
        output.paragraph("Loop", &format!("{function} at {} ({share}) {finding}", place(facts)))?;
    }
    Ok(())
}
