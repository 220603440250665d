//! A script's file name and lines.

use std::sync::Arc;

use super::heap::{Characters, Heap, Object};

/// Node.js cannot load a longer one from a file.
const MAX_CHARACTERS: u64 = 512 << 20;

pub struct Script {
    pub file: Arc<str>,
    /// Shown as the module of its functions.
    pub owner: Arc<str>,
    first_line: u32,
    /// The position of each line's last character. `None` if the source could not be read.
    line_ends: Option<Vec<u32>>,
}

impl Script {
    /// `name` is a path, a URL, or whatever else the script was compiled under.
    pub fn read(heap: &mut Heap, name: &str, line_offset: u32, source: Option<(Object, u64)>) -> Self {
        let file = name.strip_prefix("file://").map_or_else(|| name.to_owned(), path_in_url);
        let line_ends =
            source.filter(|(_, length)| *length <= MAX_CHARACTERS).and_then(|(source, length)| {
                let mut lines = LineEnds::default();
                heap.scan(&source, 0..length, &mut |characters| lines.add(characters))?;
                Some(lines.ends)
            });
        let first_line = line_offset.wrapping_add(1);
        Self { owner: module_name(&file).into(), file: file.into(), first_line, line_ends }
    }

    /// Zero if it is not known.
    pub fn line(&self, character: u32) -> u32 {
        let before = |ends: &Vec<u32>| ends.partition_point(|end| *end < character) as u32;
        self.line_ends
            .as_ref()
            .map_or(0, |ends| self.first_line.wrapping_add(before(ends)).cast_signed().max(0) as u32)
    }
}

#[derive(Default)]
struct LineEnds {
    ends: Vec<u32>,
    scanned: u32,
    after_return: Option<u32>,
}

impl LineEnds {
    fn add(&mut self, characters: Characters) {
        match characters {
            Characters::Latin1(bytes) => {
                let ends = memchr::memchr2_iter(10, 13, bytes).map(|at| (at, bytes[at].into()));
                self.add_ends(ends, bytes.len());
            }
            Characters::Utf16(pairs) => {
                let units = pairs.iter().copied().map(u16::from_le_bytes).enumerate();
                self.add_ends(
                    units.filter(|(_, unit)| matches!(unit, 10 | 13 | 0x2028 | 0x2029)),
                    pairs.len(),
                );
            }
        }
    }

    /// `ends` are the characters that end lines, with their places in a run of `length`.
    fn add_ends(&mut self, ends: impl Iterator<Item = (usize, u16)>, length: usize) {
        let first = self.scanned;
        self.scanned += length as u32;
        for (at, unit) in ends.map(|(at, unit)| (first + at as u32, unit)) {
            if unit == 10 && self.after_return == Some(at) {
                self.ends.pop();
            }
            self.after_return = (unit == 13).then_some(at + 1);
            self.ends.push(at);
        }
    }
}

fn path_in_url(url: &str) -> String {
    let mut pieces = url.split(['?', '#']).next().unwrap_or_default().split('%');
    let mut path = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let escaped = piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        path.push(escaped.unwrap_or(b'%'));
        path.extend(&piece.as_bytes()[if escaped.is_some() { 2 } else { 0 }..]);
    }
    String::from_utf8_lossy(&path).into_owned()
}

/// A library's file keeps its package, and an index its directory, since many have the same name.
fn module_name(file: &str) -> &str {
    let parts = usize::from(file.rsplit('/').next().is_some_and(|name| name.starts_with("index.")));
    match file.rsplit_once("/node_modules/") {
        Some((_, in_package)) => in_package,
        None if file.starts_with("node:") => file,
        None => file.rmatch_indices('/').nth(parts).map_or(file, |(index, _)| &file[index + 1..]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_and_a_line_feed_end_one_line_even_across_runs() {
        let mut lines = LineEnds::default();
        lines.add(Characters::Latin1(b"a\nb\rc\r"));
        lines.add(Characters::Utf16(&[[10, 0], [10, 0], [10, 1], [0x28, 0x20]]));
        assert_eq!(lines.ends, [1, 3, 6, 7, 9]);
    }

    #[test]
    fn files_are_named_as_their_users_know_them() {
        assert_eq!(path_in_url("/srv/gr%C3%B6%20e/100%.mjs?v=2"), "/srv/grö e/100%.mjs");
        let files = ["/a/node_modules/b/node_modules/c/d.js", "/a/b/index.js", "/a/b.js", "node:fs/promises"];
        assert_eq!(files.map(module_name), ["c/d.js", "b/index.js", "b.js", "node:fs/promises"]);
    }
}
