//! LLVM's sample profile, as text, for `clang -fprofile-sample-use`.
//!
//! The compiler wants to know how often each line ran. A sample measures time, so where the result
//! holds the code, every instruction of a basic block gets the block's samples over its length.

use std::collections::BTreeMap;
use std::io::{self, Write};

use farprof_code::Class;
use farprof_profile::{Key, Profile, Query};
use farprof_wire::{ModuleKind, SourceFrame};

use crate::text::printable;
use crate::{Error, Result};

/// Counts are whole numbers, and only their ratios matter. They add up to about this.
const ALL_COUNTS: f64 = 1e9;
/// The length that a block is taken to have where the result lacks its code.
const USUAL_BLOCK: f64 = 4.0;

/// A line's distance from its function's first, and its discriminator.
type Line = (u16, u32);
/// An index into [`Profile::modules`], and an address there.
type Address = (usize, u64);

/// A function, or one inlined call of it.
#[derive(Default)]
struct Samples<'a> {
    entries: u64,
    /// Each line's count, and its callees' weights.
    lines: BTreeMap<Line, (u64, BTreeMap<&'a str, u64>)>,
    inlined: BTreeMap<(Line, &'a str), Samples<'a>>,
}

pub fn write_llvm_sample(profile: &Profile, query: &Query, out: &mut dyn Write) -> Result<()> {
    let query = Query { no_inline: true, ..profile.first_metric_only(query) };
    let (mut own, mut calls) = (BTreeMap::<Address, f64>::new(), BTreeMap::<(Address, Address), u64>::new());
    profile.walk_stacks(&query, &[Key::Function, Key::Address], |visit| {
        let addresses = visit.frames.iter().map(|frame| {
            let (module, address) = frame.place().address?;
            (profile.modules[module as usize].module.kind == ModuleKind::Elf)
                .then_some((module as usize, address))
        });
        let addresses: Vec<_> = addresses.collect();
        if let Some(Some(leaf)) = addresses.last() {
            *own.entry(*leaf).or_default() += visit.values[0] as f64;
        }
        for call in addresses.windows(2).filter_map(|pair| pair[0].zip(pair[1])) {
            let weight = calls.entry(call).or_default();
            *weight = weight.saturating_add(visit.values[0]);
        }
        Ok::<_, Error>(())
    })?;

    let scale = ALL_COUNTS / own.values().sum::<f64>().max(1.0);
    let mut functions = Functions { profile, by_name: BTreeMap::new() };
    let mut decoded = BTreeMap::new();
    for (&(module, address), weight) in &own {
        match profile.code_at(module, address) {
            Some(code) => drop(decoded.insert((module, code.start), code)),
            None => functions.raise((module, address), (weight * scale / USUAL_BLOCK) as u64),
        }
    }
    for code in decoded.into_values() {
        let function = &code.function;
        for (index, block) in function.blocks.iter().enumerate() {
            let instructions = &function.instructions[block.instructions.clone()];
            let (first, last) = (instructions[0].address, instructions[instructions.len() - 1].last());
            let weight: f64 = own.range((code.module, first)..=(code.module, last)).map(|own| own.1).sum();
            let count = (weight * scale / instructions.len() as f64) as u64;
            let working =
                block.instructions.clone().filter(|at| function.instructions[*at].class != Class::Padding);
            for address in working.filter_map(|at| code.lines_address(at)) {
                functions.raise((code.module, address), count);
            }
            if let Some(samples) = functions.holder((code.module, first)).filter(|_| index == 0) {
                samples.entries = count.max(samples.entries);
            }
        }
    }
    for (&(caller, callee), &weight) in &calls {
        if let (Some(callee), Some((_, callees))) = (functions.symbol(callee), functions.line(caller)) {
            let sum = callees.entry(callee).or_default();
            *sum = sum.saturating_add(weight);
        }
    }

    functions.by_name.retain(|_, samples| samples.total() > 0);
    if functions.by_name.is_empty() {
        return Err(Error::NoLines);
    }
    for (name, samples) in &functions.by_name {
        writeln!(out, "{}:{}:{}", printable(name), samples.total(), samples.entries)?;
        samples.write(out, 1)?;
    }
    Ok(())
}

struct Functions<'a> {
    profile: &'a Profile,
    by_name: BTreeMap<&'a str, Samples<'a>>,
}

/// The name by which the compiler knows a function before it clones or splits it.
fn source_name(symbol: &str) -> Option<&str> {
    let clones = [".cold", ".llvm.", ".part.", ".isra.", ".constprop."];
    let end = clones.iter().filter_map(|suffix| symbol.find(suffix)).min().unwrap_or(symbol.len());
    // The format gives these a meaning, and has no escapes.
    let is_plain = !symbol.contains([' ', ':'])
        && symbol.starts_with(|first: char| first == '_' || first.is_alphabetic());
    is_plain.then_some(&symbol[..end])
}

impl<'a> Functions<'a> {
    fn symbol(&self, (module, address): Address) -> Option<&'a str> {
        let (symbol, frames) = self.profile.stored_names(module, address);
        source_name(
            symbol
                .and_then(|symbol| symbol.name.as_deref())
                .or_else(|| frames.first()?.function.as_deref())?,
        )
    }

    fn holder(&mut self, address: Address) -> Option<&mut Samples<'a>> {
        Some(self.by_name.entry(self.symbol(address)?).or_default())
    }

    fn line(&mut self, address: Address) -> Option<&mut (u64, BTreeMap<&'a str, u64>)> {
        let line_of = |frame: &SourceFrame| {
            let offset = frame.line.wrapping_sub(frame.start_line) as u16;
            (frame.line > 0 && frame.start_line > 0).then_some((offset, first_number(frame.discriminator).0))
        };
        let (_, frames) = self.profile.stored_names(address.0, address.1);
        let mut samples = self.holder(address)?;
        for pair in frames.windows(2) {
            let call = (line_of(&pair[0])?, source_name(pair[1].function.as_deref()?)?);
            samples = samples.inlined.entry(call).or_default();
        }
        Some(samples.lines.entry(line_of(frames.last()?)?).or_default())
    }

    /// A line has run at least as often as each of its instructions.
    fn raise(&mut self, address: Address, count: u64) {
        let innermost = self.profile.stored_names(address.0, address.1).1.last();
        let copies = innermost.map_or(0, |frame| first_number(first_number(frame.discriminator).1).0).max(1);
        if let Some((most, _)) = self.line(address) {
            *most = (count * u64::from(copies)).max(*most);
        }
    }
}

/// LLVM packs numbers into a discriminator: the one that it looks samples up by, then how many iterations one run
/// of unrolled or vectorised code stands for. This gives the first, and the rest. A set low bit stands for zero.
/// Otherwise five bits follow, then a flag for seven more.
fn first_number(packed: u32) -> (u32, u32) {
    match packed >> 1 {
        rest if packed & 1 != 0 => (0, rest),
        rest if rest & 0x20 != 0 => (rest >> 1 & 0xfe0 | rest & 0x1f, packed >> 14),
        rest => (rest & 0x1f, packed >> 7),
    }
}

impl Samples<'_> {
    fn total(&self) -> u64 {
        self.lines.values().map(|line| line.0).chain(self.inlined.values().map(Self::total)).sum()
    }

    fn write(&self, out: &mut dyn Write, depth: usize) -> io::Result<()> {
        let start = |(offset, discriminator): Line| match discriminator {
            0 => format!("{:depth$}{offset}:", ""),
            _ => format!("{:depth$}{offset}.{discriminator}:", ""),
        };
        for (line, (count, callees)) in &self.lines {
            write!(out, "{} {count}", start(*line))?;
            // Calls are not counted, so the line's count is shared out by the callees' time.
            let all = callees.values().map(|weight| *weight as f64).sum::<f64>();
            for (callee, weight) in callees {
                write!(out, " {}:{}", printable(callee), (*count as f64 * *weight as f64 / all) as u64)?;
            }
            writeln!(out)?;
        }
        for ((line, callee), samples) in self.inlined.iter().filter(|call| call.1.total() > 0) {
            writeln!(out, "{} {}:{}", start(*line), printable(callee), samples.total())?;
            samples.write(out, depth + 1)?;
        }
        Ok(())
    }
}
