//! Which lines of source a hot function needs, and reading them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use farprof_log::{Logged, info};
use farprof_wire::{AddressLines, SourceSpan, SourceText};

use crate::Places;
use crate::places::Located;

/// Lines with no code for longer than this are taken to lie between functions.
const MAX_GAP_LINES: u32 = 60;
/// For a signature that starts above the first line with code.
const LINES_BEFORE: u32 = 2;
const LINES_AFTER: u32 = 1;
const MAX_FILE_BYTES: u64 = 32 << 20;
const BOM: &str = "\u{feff}";

/// The lines of a function, and of what is inlined into it at the `sampled` addresses.
pub fn spans(lines: &[AddressLines], sampled: &[u64]) -> Vec<SourceSpan> {
    let mut functions = BTreeMap::<_, (BTreeSet<u32>, bool)>::new();
    for entry in lines {
        let is_sampled = sampled.binary_search(&entry.address).is_ok();
        for (depth, frame) in entry.frames.iter().enumerate() {
            let Some(file) = frame.file.as_ref().filter(|_| frame.line > 0) else { continue };
            let (lines, is_wanted) = functions.entry((depth > 0, file, &frame.function)).or_default();
            lines.insert(frame.line);
            *is_wanted |= depth == 0 || is_sampled;
        }
    }
    let mut spans = Vec::new();
    for ((_, path, _), (lines, _)) in functions.into_iter().filter(|(_, (_, is_wanted))| *is_wanted) {
        for run in Vec::from_iter(lines).chunk_by(|above, below| below - above <= MAX_GAP_LINES) {
            spans.push(SourceSpan {
                path: path.to_string(),
                first_line: run[0].saturating_sub(LINES_BEFORE).max(1),
                last_line: run[run.len() - 1].saturating_add(LINES_AFTER),
                md5: None,
                built: None,
            });
        }
    }
    spans
}

pub struct SourceFile {
    text: String,
    /// Why it may differ from what was compiled. With no text, why it was refused.
    pub doubt: Option<String>,
}

impl SourceFile {
    /// The best match for `span`'s file: at its path in a root, or by the longest suffix of its
    /// path in the source directories.
    pub fn find(span: &SourceSpan, places: &Places) -> Option<Self> {
        let exact = places.roots.iter().filter_map(|root| root.locate(&span.path)).map(|place| (place, true));
        let mut similar: Vec<_> = places
            .sources
            .named(&span.path)
            .iter()
            .map(|file| (shared_suffix(file, &span.path), file))
            .collect();
        // A toolchain's `src/lib.rs` or `string.h` is not the project's.
        let needed =
            if span.path.starts_with("/rustc/") || span.path.starts_with("/usr/include/") { 3 } else { 1 };
        similar.sort_by_key(|(shared, file)| (std::cmp::Reverse(*shared), file.components().count()));
        let longest = similar.first().map_or(0, |(shared, _)| *shared).max(needed);
        let is_only = similar.iter().filter(|(shared, _)| *shared == longest).count() == 1;
        // A checksum can vouch for a file wherever it lies.
        similar.retain(|(shared, _)| *shared == longest || span.md5.is_some() && *shared >= needed);
        let similar = similar.into_iter().map(|(_, file)| (Located::at(file), is_only));

        let mut best: Option<Self> = None;
        for (place, is_only) in exact.chain(similar) {
            let Some(file) = Self::read(&place, is_only, span, places) else { continue };
            info!("source {} is {}. {}", span.path, place.shown, file.doubt.as_deref().unwrap_or_default());
            if file.doubt.is_none() {
                return Some(file);
            }
            best.get_or_insert(file);
        }
        if best.is_none() {
            info!("source {} was not found", span.path);
        }
        best
    }

    fn read(place: &Located, is_only: bool, span: &SourceSpan, places: &Places) -> Option<Self> {
        let mut bytes = Vec::new();
        place
            .open()?
            .take(MAX_FILE_BYTES)
            .read_to_end(&mut bytes)
            .ok_or_log(format_args!("read {}", place.shown))?;
        if bytes.contains(&0) {
            return None;
        }
        let mut text = String::from_utf8_lossy(&bytes).trim_start_matches(BOM).replace("\r\n", "\n");
        let shown = format!("{}{}", places.side, place.shown);
        let doubt = match span.md5 {
            // A checkout on another system changes the line ends, and nothing else.
            Some(sum)
                if [&bytes, text.as_bytes(), text.replace('\n', "\r\n").as_bytes()]
                    .iter()
                    .any(|form| has_checksum(form, sum)) =>
            {
                None
            }
            Some(_) => {
                text.clear();
                Some(format!("{shown} has changed since it was compiled: its checksum differs"))
            }
            None if !is_only => Some(format!("{shown} is one of several files that match equally well")),
            None if place.written().zip(span.built).is_some_and(|(written, built)| written > built) => {
                Some(format!("{shown} is newer than the program, so it may have changed"))
            }
            None if text.lines().count() < span.last_line.saturating_sub(LINES_AFTER) as usize => {
                Some(format!("{shown} is too short, so it has changed since it was compiled"))
            }
            None => None,
        };
        Some(Self { text, doubt })
    }

    pub fn excerpt(&self, span: &SourceSpan) -> SourceText {
        let lines = self
            .text
            .split_inclusive('\n')
            .take(span.last_line as usize)
            .skip(span.first_line.saturating_sub(1) as usize);
        SourceText {
            path: span.path.clone(),
            first_line: span.first_line,
            text: lines.collect(),
            doubt: self.doubt.clone(),
        }
    }
}

/// How many components the ends of two paths share.
fn shared_suffix(file: &Path, path: &str) -> usize {
    file.iter().rev().zip(path.rsplit('/')).take_while(|(ours, theirs)| ours == theirs).count()
}

/// GNU as writes a checksum backwards.
fn has_checksum(bytes: &[u8], sum: [u8; 16]) -> bool {
    let actual = md5::compute(bytes).0;
    actual == sum || actual.iter().rev().eq(&sum)
}
