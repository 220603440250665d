//! A function in a source file, and what is counted of the stacks that hold such functions.

use std::cell::Cell;

use farprof_sys::procfs;
use farprof_wire::{Doubt, Frame, ModuleId, Note, SourceSpan};

use crate::Context;
use crate::names::{Interner, Name};

/// A function is hot with this many samples, and one in `HOT_SHARE` of all so far.
const HOT_SAMPLES: u64 = 5;
const HOT_SHARE: u64 = 200;
const MAX_SOURCE_LINES: u32 = 1000;
/// The share of stacks with unknown frames from which the summary explains them.
const NOTABLE_UNKNOWN: f64 = 0.02;

pub struct Function {
    /// With the line of its definition.
    pub name: Name,
    last_line: u32,
    /// How many stacks have had it innermost. `None` once it is hot.
    samples: Cell<Option<u64>>,
}

/// A Java file has a path within its source tree, which `--source-dir` can give.
fn is_findable(file: &str) -> bool {
    file.starts_with('/') || [".java", ".kt", ".scala"].iter().any(|ending| file.ends_with(ending))
}

impl Function {
    pub fn new(name: Name, last_line: u32) -> Self {
        Self { name, last_line, samples: Cell::new(Some(0)) }
    }

    pub fn has_line(&self, line: u32) -> bool {
        (self.name.line..=self.last_line).contains(&line)
    }

    /// With no `line`, the frame is at the function's definition.
    pub fn frame(&self, line: Option<u32>, interner: &mut Interner) -> Frame {
        interner.frame(Name { line: line.unwrap_or(self.name.line), ..self.name.clone() })
    }

    /// Counts a sample. Gives its source when it first has `enough` of them.
    fn count(&self, enough: u64) -> Option<SourceSpan> {
        let samples = self.samples.get()? + 1;
        self.samples.set((samples < enough).then_some(samples));
        let path = self.name.file.as_ref().filter(|file| samples >= enough && is_findable(file))?;
        let first_line = self.name.line.max(1);
        let last_line = self.last_line.clamp(first_line, first_line.saturating_add(MAX_SOURCE_LINES));
        Some(SourceSpan { path: path.to_string(), first_line, last_line, md5: None, built: None })
    }
}

/// Counts the stacks of one language.
#[derive(Default)]
pub struct Tally {
    stacks: u64,
    unknown_stacks: u64,
    has_names: bool,
}

impl Tally {
    /// Stores the source of the innermost function, `leaf`, once it is hot. `module` is one of the process's.
    pub fn count(
        &mut self,
        pid: u32,
        module: ModuleId,
        leaf: Option<&Function>,
        has_unknown: bool,
        context: &mut Context,
    ) {
        self.stacks += 1;
        self.unknown_stacks += u64::from(has_unknown);
        self.has_names |= leaf.is_some();
        if let Some(span) = leaf.and_then(|leaf| leaf.count(HOT_SAMPLES.max(self.stacks / HOT_SHARE))) {
            let built = procfs::start_time(pid).map(|seconds| seconds as u64 + 1);
            context.sources.push((module, SourceSpan { built, ..span }));
        }
    }

    /// Explains the unknown frames, if there are many. `why` is the reason where the process can be read.
    pub fn note(&self, language: &str, why: &str) -> Option<Note> {
        let share = self.unknown_stacks as f64 / self.stacks as f64;
        let (doubt, why) = if self.has_names {
            (Doubt::Nothing, why)
        } else {
            let why = "the process had ended, or this user may not read its memory. Add --sudo, or have farprof launch it";
            (Doubt::Detail, why)
        };
        let percent = (share * 100.0).round() as u32;
        let text = format!("{percent}% of {language} stacks have [unknown {language}] frames: {why}.");
        (share >= NOTABLE_UNKNOWN).then_some(Note { doubt, text })
    }
}
