//! Text for a terminal: names made safe and short, and columns that fit.

use std::borrow::Cow;
use std::io;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::{Block, Output};

/// As one word of a shell's command line.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| "''".to_owned(), |word| word.into_owned())
}

/// The last part of a target's path, which has slashes whatever the host.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `text` as one line that cannot steer a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |character: char| {
        character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        if is_unsafe(character) { safe.extend(character.escape_default()) } else { safe.push(character) }
    }
    safe.into()
}

/// `text` as one line that a spreadsheet does not run as a formula.
pub fn for_spreadsheet(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", printable(text))
}

/// Fits a name or path into `width` columns, giving up the least telling parts first: nested
/// generic arguments, then outer namespaces or directories, then the middle.
pub fn shorten(name: &str, width: usize) -> String {
    let mut name = name.to_owned();
    let steps: [fn(&str) -> String; 4] = [
        |name| fold_generics(name, 2),
        |name| fold_generics(name, 1),
        |name| fold_generics(name, 0),
        drop_inner_namespaces,
    ];
    for step in steps {
        if name.width() > width {
            name = step(&name);
        }
    }
    if name.width() <= width {
        return name;
    }
    let mut last = name.as_str();
    for start in outer_separators(&name) {
        last = &name[start..];
        if last.width() < width {
            return format!("…{last}");
        }
    }
    let last = last.trim_start_matches([':', '/']);
    if last.width() <= width {
        return last.to_owned();
    }
    // A library's name ends in versions and hashes, and a source line's in its number.
    let tail_width = if last.contains(".so") { 0 } else { (width.saturating_sub(1) / 2).min(8) };
    let tail: String = take_columns(last.chars().rev(), tail_width).chars().rev().collect();
    format!("{}…{tail}", take_columns(last.chars(), width.saturating_sub(tail.width() + 1)))
}

/// Where each `::` or `/` starts, other than those in brackets or before a closure's number.
fn outer_separators(name: &str) -> impl Iterator<Item = usize> {
    let mut depth = 0_usize;
    name.char_indices().filter_map(move |(place, character)| {
        match character {
            '<' | '(' | '{' => depth += 1,
            '>' | ')' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        let next = name[place..].strip_prefix("::").or(name[place..].strip_prefix('/'))?;
        (depth == 0 && !next.starts_with(['{', '<'])).then_some(place)
    })
}

fn take_columns(characters: impl Iterator<Item = char>, width: usize) -> String {
    let mut used = 0;
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used <= width
    };
    characters.take_while(fits).collect()
}

/// Replaces generic arguments nested deeper than `kept` with `<…>`.
fn fold_generics(name: &str, kept: usize) -> String {
    // Rust's `<Type as Trait>::method` is a path, not an argument list.
    let kept = kept + usize::from(name.starts_with('<'));
    let (mut folded, mut depth) = (String::new(), 0);
    for (place, character) in name.char_indices() {
        let before = &name[..place];
        let is_operator =
            before.trim_end_matches(['<', '>', '=']).ends_with("operator") || before.ends_with('-');
        if character == '>' && !is_operator {
            depth = usize::saturating_sub(depth, 1);
        }
        if depth <= kept {
            folded.push(character);
        }
        if character == '<' && !is_operator {
            depth += 1;
            folded.extend((depth == kept + 1).then_some('…'));
        }
    }
    folded
}

/// `<a::b::Type as c::Trait>::method` gives `<Type as Trait>::method`.
fn drop_inner_namespaces(name: &str) -> String {
    let Some((inner, method)) = name.strip_prefix('<').and_then(|name| name.rsplit_once(">::")) else {
        return name.to_owned();
    };
    let types: Vec<_> = inner.split(" as ").map(|path| path.rsplit("::").next().unwrap_or(path)).collect();
    format!("<{}>::{method}", types.join(" as "))
}

/// Breaks a paragraph between words.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split_whitespace().map(printable) {
        match lines.last_mut().filter(|line| line.width() + 1 + word.width() <= width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(word.into_owned()),
        }
    }
    lines
}

/// A table of text, with its numbers on the left and its names on the right.
#[derive(Default)]
pub struct Grid {
    /// How many of the columns are numbers.
    numbers: usize,
    /// Each has what goes before its first name, and its cells. The first is the heading.
    rows: Vec<(String, Vec<String>)>,
}

impl Grid {
    pub fn new(number_headings: Vec<String>, name_headings: Vec<String>) -> Self {
        let mut grid = Self { numbers: number_headings.len(), rows: Vec::new() };
        grid.push(number_headings, name_headings);
        grid
    }

    pub fn push(&mut self, numbers: Vec<String>, names: Vec<String>) {
        self.push_indented(numbers, String::new(), names);
    }

    pub fn push_indented(&mut self, numbers: Vec<String>, indent: String, names: Vec<String>) {
        self.rows
            .push((indent, numbers.iter().chain(&names).map(|cell| printable(cell).into_owned()).collect()));
    }

    fn widths(&self, limit: Option<usize>) -> Vec<usize> {
        const NARROWEST: usize = 11;
        // Where nothing is cut, one long name must not push every other row apart.
        const WIDEST_PADDING: usize = 60;
        let mut widths = vec![0; self.rows[0].1.len()];
        for (indent, cells) in &self.rows {
            for (column, (width, cell)) in widths.iter_mut().zip(cells).enumerate() {
                *width = (cell.width() + if column == self.numbers { indent.width() } else { 0 }).max(*width);
            }
        }
        let Some(limit) = limit else {
            return widths.into_iter().map(|width| width.min(WIDEST_PADDING)).collect();
        };
        widths.iter_mut().for_each(|width| *width = limit.min(*width));
        while widths.iter().map(|width| width + 2).sum::<usize>() > limit + 2 {
            // The first name says the most, so it keeps over twice the room of any other.
            let spare = |&column: &usize| widths[column] * if column == self.numbers { 2 } else { 5 };
            let names = (self.numbers..widths.len()).filter(|&column| widths[column] > NARROWEST);
            let Some(widest) = names.max_by_key(spare) else { break };
            widths[widest] -= 1;
        }
        widths
    }

    pub fn write(&self, output: &mut Output) -> io::Result<()> {
        let indented = |(indent, cells): &(String, Vec<String>)| {
            let indent = |column| {
                if column == self.numbers { indent.replace("  ", "\u{2003}") } else { String::new() }
            };
            cells.iter().enumerate().map(|(column, cell)| indent(column) + cell).collect::<Vec<_>>()
        };
        let rows = || self.rows.iter().map(indented).collect();
        if output.gathers(|| Block::Grid { numbers: self.numbers, rows: rows() }) {
            return Ok(());
        }
        let widths = self.widths(output.width);
        for (row, (indent, cells)) in self.rows.iter().enumerate() {
            let mut line = String::new();
            for (column, (cell, &width)) in cells.iter().zip(&widths).enumerate() {
                let indent = if column == self.numbers { indent.as_str() } else { "" };
                let room = width.saturating_sub(indent.width());
                let cell = if output.width.is_some() && column >= self.numbers {
                    &shorten(cell, room)
                } else {
                    cell
                };
                let padding = " ".repeat(room.saturating_sub(cell.width()));
                line.extend(if column < self.numbers {
                    [indent, &padding, cell, "  "]
                } else {
                    [indent, cell, &padding, "  "]
                });
            }
            if row == 0 {
                output.heading(line.trim_end())?
            } else {
                writeln!(output.out, "{}", line.trim_end())?
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_keep_their_telling_parts() {
        let map = "std::map<std::basic_string<char, std::char_traits<char>>, int>::operator<<";
        assert_eq!(shorten(map, 50), "std::map<std::basic_string<…>, int>::operator<<");
        assert_eq!(shorten(map, 30), "std::map<…>::operator<<");
        let drop = "<alloc::vec::Vec<app::Token> as core::ops::drop::Drop>::drop";
        assert_eq!(shorten(drop, 30), "<Vec<…> as Drop>::drop");
        assert_eq!(shorten("rustc_middle::ty::context::intern_type", 24), "…::context::intern_type");
        assert_eq!(shorten("llvm::AnalysisManager<F>::getResultImpl", 30), "…::getResultImpl");
        assert_eq!(shorten("app::server::serve::{closure#0}", 24), "…::serve::{closure#0}");
        assert_eq!(shorten("libLLVM.so.22.1-rust-1.95.0", 11), "libLLVM.so…");
    }

    #[test]
    fn a_shortened_name_always_fits() {
        for width in 1..40 {
            for name in ["関数の名前::<とても<長い>>::名前です", "a<b<c", ">>><<<", "/usr/lib/x/y.c"]
            {
                assert!(shorten(name, width).width() <= width, "{name} in {width}");
            }
        }
    }
}
