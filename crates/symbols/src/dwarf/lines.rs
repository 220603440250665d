//! One unit's line table. It keeps where each sequence starts, and no rows.

use std::ops::Range;
use std::sync::Arc;

use gimli::{CompleteLineProgram, LineSequence, UnitRef};
use rustc_hash::FxHashMap;

use super::Slice;
use crate::intervals::{Interval, Intervals};

/// The MD5 of each source file that has one in the debug data.
pub type Checksums = FxHashMap<Arc<str>, [u8; 16]>;

pub struct LineTable<'a> {
    program: CompleteLineProgram<Slice<'a>>,
    sequences: Vec<LineSequence<Slice<'a>>>,
    index: Intervals,
    paths: FxHashMap<u64, Option<Arc<str>>>,
}

/// A file's number in the line table, and a line in it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Position {
    pub file: Option<u64>,
    pub line: u32,
    pub discriminator: u32,
}

impl<'a> LineTable<'a> {
    pub fn read(program: gimli::IncompleteLineProgram<Slice<'a>>) -> gimli::Result<Self> {
        let (program, sequences) = program.sequences()?;
        let ranges =
            sequences.iter().enumerate().filter_map(|(at, rows)| Interval::new(rows.start..rows.end, at));
        let index = Intervals::new(ranges.collect());
        Ok(Self { program, sequences, index, paths: FxHashMap::default() })
    }

    /// The position of each of `addresses`, which are sorted.
    pub fn positions(&self, addresses: &[u64]) -> gimli::Result<Vec<Position>> {
        let mut positions = vec![Position::default(); addresses.len()];
        for (sequence, members) in self.index.group(addresses) {
            let mut rows = self.program.resume_from(&self.sequences[sequence]);
            let (mut members, mut current) = (members.into_iter().peekable(), Position::default());
            while members.peek().is_some()
                && let Some((_, row)) = rows.next_row()?
            {
                while let Some(member) = members.next_if(|member| addresses[*member] < row.address()) {
                    positions[member] = current;
                }
                current = Position {
                    file: Some(row.file_index()),
                    line: row.line().map_or(0, |line| line.get() as u32),
                    discriminator: row.discriminator() as u32,
                };
            }
        }
        Ok(positions)
    }

    /// The start of `function`, and each address in it that has a row.
    pub fn row_addresses(&self, function: Range<u64>) -> gimli::Result<Vec<u64>> {
        let Some(sequence) = self.index.find(function.start) else { return Ok(Vec::new()) };
        let (mut rows, mut addresses) =
            (self.program.resume_from(&self.sequences[sequence]), vec![function.start]);
        while let Some((_, row)) = rows.next_row()?.filter(|(_, row)| row.address() < function.end) {
            addresses.extend(Some(row.address()).filter(|address| *address > function.start));
        }
        Ok(addresses)
    }

    pub fn path(
        &mut self,
        file: u64,
        unit: UnitRef<'_, Slice<'a>>,
        checksums: &mut Checksums,
    ) -> Option<Arc<str>> {
        let header = self.program.header();
        let read = || {
            let entry = header.file(file)?;
            let text = |value| unit.attr_string(value).ok();
            // Directory zero is the unit's own.
            let directory = entry.directory(header).filter(|_| entry.directory_index() != 0).and_then(text);
            let path: Arc<str> = join([unit.comp_dir, directory, Some(text(entry.path_name())?)]).into();
            if header.file_has_md5() && *entry.md5() != [0; 16] {
                checksums.insert(path.clone(), *entry.md5());
            }
            Some(path)
        };
        self.paths.entry(file).or_insert_with(read).clone()
    }
}

/// Joins the parts of a path, and takes out `.`, so that one file has one spelling.
pub fn join<const N: usize>(parts: [Option<Slice<'_>>; N]) -> String {
    let mut path = String::new();
    for part in parts.into_iter().flatten() {
        let part = part.to_string_lossy();
        if part.starts_with('/') {
            path = "/".to_owned();
        }
        for name in part.split('/').filter(|name| !matches!(*name, "" | ".")) {
            if !path.is_empty() && !path.ends_with('/') {
                path.push('/');
            }
            path.push_str(name);
        }
    }
    path
}
