//! Folded text: a line for each stack, as `outermost;...;innermost WEIGHT`.

use std::borrow::Cow;
use std::io::Write;

use encoding_rs::Encoding;
use farprof_wire::*;
use rustc_hash::FxHashMap;

use crate::named::NamedFrames;
use crate::output::Output;
use crate::{Error, Import, Imported, Input, Result};

/// The binary formats have control bytes among their first few.
pub fn is_text(start: &[u8]) -> bool {
    let is_binary = |byte: &u8| matches!(byte, 0..=8 | 0x0e..=0x19);
    Encoding::for_bom(start).is_some() || !start.iter().any(is_binary)
}

/// Some tools write whole weights as `12.0`. `12.000` may be twelve thousand, so it is refused.
fn weight(word: &str) -> Option<u64> {
    let (whole, fraction) = word.split_once('.').unwrap_or((word, "0"));
    whole.parse().ok().filter(|_| fraction.len() != 3 && fraction.bytes().all(|digit| digit == b'0'))
}

fn split(line: &str) -> Option<(&str, u64)> {
    let (stack, word) = line.rsplit_once(char::is_whitespace)?;
    Some((stack.trim_end(), weight(word)?))
}

fn bad_line(number: usize, line: &str) -> Error {
    let shown = &line[line.floor_char_boundary(line.len().saturating_sub(60))..];
    Error::Unreadable(format!(
        "line {number} does not end in a space and a whole, unsigned weight: `{shown}`\n\
         Folded text has lines like `main;parse;scan 42`. Correct or remove it, or import a perf.data or pprof file."
    ))
}

/// UTF-8, or UTF-16 with a byte order mark, as PowerShell writes.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let fault = is_malformed.then(|| text.split_once(char::REPLACEMENT_CHARACTER)).flatten();
    // A file that is cut off may end within a character.
    if let Some((before, _)) = fault.filter(|(_, after)| !after.is_empty()) {
        let line = before.split('\n').count();
        return Err(Error::Unreadable(format!(
            "line {line} is not UTF-8; it may be Latin-1\nSave it as UTF-8."
        )));
    }
    Ok(text)
}

pub fn import(import: Import, input: &Input, out: &mut dyn Write) -> Result<Imported> {
    let text = decode(input.bytes())?;
    // DOS tools end a file with Ctrl-Z.
    let text = text.trim_end_matches(['\x1a', char::REPLACEMENT_CHARACTER]);
    let lines = text.lines().flat_map(|line| line.split('\r'));
    // Files that were joined have a byte order mark each.
    let lines = (1..).zip(lines.map(|line| line.trim_start_matches('\u{feff}').trim()));
    let mut lines = lines.filter(|(_, line)| !line.is_empty() && !is_comment(line)).peekable();
    let has_two_weights = |(_, line)| split(line).is_some_and(|(stack, _)| split(stack).is_some());
    if lines.clone().nth(1).is_some() && lines.clone().all(has_two_weights) {
        return Err(Error::Unreadable(
            "every line has two weights, as for a differential flame graph\n\
             Import each side's own file, and compare them with `farprof diff`."
                .into(),
        ));
    }

    let metric = import.folded_metric.clone().unwrap_or_else(|| Metric::new(metrics::SAMPLES, Unit::Count));
    let (mut output, mut writer) = (Output::start(&import, "", out)?, ResultWriter::default());
    let series =
        writer.add_series(Series { name: "folded".into(), metrics: vec![metric.clone()], spans: false });
    let process = writer.add_process(Process { pid: 0, name: NO_PROCESS.into() });
    let thread = writer.add_thread(Thread { process, tid: 0, name: NO_PROCESS.into() });
    let mut named = NamedFrames::default();
    let module = named.add_module("[imported]", Vec::new(), &mut writer);
    let (mut known, mut frames) = (FxHashMap::<&str, Frame>::default(), Vec::new());
    let may_be_cut = input.is_cut || !text.ends_with(['\n', '\r']);
    while let Some((number, line)) = lines.next() {
        let is_last = lines.peek().is_none();
        // A gzip file that is cut may end within a weight.
        let Some((stack, weight)) = split(line).filter(|_| !(is_last && input.is_cut)) else {
            let is_bad_weight = line.rsplit_once(char::is_whitespace).is_some_and(|(_, word)| {
                word.trim_start_matches('-').starts_with(|first: char| first.is_ascii_digit())
            });
            if !is_last || !may_be_cut || known.is_empty() || is_bad_weight && !input.is_cut {
                return Err(bad_line(number, line));
            }
            output.cut_off(&format!("in line {number}"));
            break;
        };
        frames.clear();
        for name in stack.split(';').map(str::trim).filter(|name| !name.is_empty()) {
            frames.push(*known.entry(name).or_insert_with(|| {
                named.add(module, vec![SourceFrame { function: Some(name.into()), ..SourceFrame::default() }])
            }));
        }
        let stack = writer.stack(StackEnd::Unstated, &frames);
        writer.sample(series, Sample { thread, stack, cpu: UNKNOWN_CPU, ..Sample::default() }, &[weight]);
        if writer.is_full() {
            end_segment(&mut writer, &named, &mut output)?;
        }
    }
    if known.is_empty() {
        return Err(Error::Unreadable(
            "it has no stacks\nFolded text has lines like `main;parse;scan 42`.".into(),
        ));
    }
    end_segment(&mut writer, &named, &mut output)?;
    let description = "imported from folded text, which has no times".into();
    output.finish(Method { name: "folded".into(), description, default_metric: metric.name }, 0)
}

/// A frame's name can start with `#` too.
fn is_comment(line: &str) -> bool {
    line.starts_with("# ") || line.starts_with('#') && split(line).is_none()
}

fn end_segment(writer: &mut ResultWriter, named: &NamedFrames, output: &mut Output) -> Result<()> {
    let flushed = writer.finish_segment();
    let names = named.name(&flushed);
    Ok(output.write(flushed.chunks.into_iter().chain(names))?)
}
