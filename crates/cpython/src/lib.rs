//! The layouts of CPython's structures, for each supported version.
//!
//! The heap shim reads them from inside the process, and the collector from outside. So this crate is
//! `no_std`, and its caller supplies the reads. The offsets are in `layouts.txt`.
#![no_std]

mod objects;

use core::ffi::CStr;

pub use self::objects::ObjectLayout;

/// Offsets in one version's structures.
#[derive(Clone, Copy)]
pub struct Layout {
    pub minor: usize,
    pub is_free_threaded: bool,
    /// In the thread state: its innermost frame, or the C structure that holds that at `via`.
    pub current: usize,
    pub via: Option<usize>,
    // In a frame.
    pub previous: usize,
    pub code: usize,
    pub instruction: usize,
    /// Negative while the frame runs, and so while it cannot be in a call to Python code.
    pub stack_top: Option<usize>,
    /// Tells where a native call of the interpreter began. Without it, each frame has its own.
    pub entry: Option<usize>,
    /// The value at `entry` of a frame that only marks such a place. Without it, `entry` is a flag.
    pub marker: Option<usize>,
    // In a code object.
    pub name: usize,
    pub line_table: usize,
    pub bytecode: usize,
    pub file: usize,
    pub first_line: usize,
    // In a string, where the characters start.
    pub ascii_text: usize,
    pub wide_text: usize,
    // In a code object again: its name without its class, and the tuple of the names that it uses.
    pub short_name: usize,
    pub names: usize,
    pub flags: usize,
    /// Of the two counts of words that follow `frame_header` bytes in each of its frames.
    pub locals: usize,
    pub stack_size: usize,
    pub frame_header: usize,
    /// The first field after an object's header: the length of `bytes`, `str`, `tuple` and, from 3.11 on, code.
    pub length: usize,
    pub bytes_data: usize,
    pub tuple_items: usize,
    /// In bits: the width of a string's characters, which its flags `compact` and `ascii` follow.
    pub string_kind: usize,
    /// In a code object: the array of each thread's own copy of the bytecode.
    pub bytecode_copies: Option<usize>,
}

/// Why a build has no layout.
pub enum UnknownBuild {
    Old,
    Version { minor: usize, is_free_threaded: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Python code called it.
    Inner,
    /// Native code called it.
    Entry,
    /// It runs nothing, and makes its callee an entry.
    Marker,
}

pub struct RawFrame {
    pub previous: u64,
    pub code: u64,
    pub instruction: u64,
    pub role: Role,
    /// Whether it is known not to be in a call to Python code.
    pub is_running: bool,
}

impl Layout {
    /// `version` is the value of `Py_Version`, which came with 3.11.
    pub fn of_build(version: Option<u32>, exports: impl Fn(&CStr) -> bool) -> Result<Self, UnknownBuild> {
        let is_free_threaded = exports(c"_Py_DecRefShared");
        let first_exported_by = [(c"Py_NewRef", 10), (c"PyFrame_GetBack", 9), (c"PyConfig_Clear", 8)];
        let older = || first_exported_by.into_iter().find(|(name, _)| exports(name)).map(|(_, minor)| minor);
        let minor =
            version.map(|version| version as usize >> 16 & 0xff).or_else(older).ok_or(UnknownBuild::Old)?;
        Self::of(minor, is_free_threaded).ok_or(UnknownBuild::Version { minor, is_free_threaded })
    }

    fn of(minor: usize, is_free_threaded: bool) -> Option<Self> {
        let mut next = columns(include_str!("layouts.txt"), minor, is_free_threaded)?;
        Some(Self {
            minor,
            is_free_threaded,
            current: next()?,
            via: next(),
            previous: next()?,
            code: next()?,
            instruction: next()?,
            stack_top: next(),
            entry: next(),
            marker: next(),
            name: next()?,
            line_table: next()?,
            bytecode: next()?,
            file: next()?,
            first_line: next()?,
            ascii_text: next()?,
            wide_text: next()?,
            short_name: next()?,
            names: next()?,
            flags: next()?,
            locals: next()?,
            stack_size: next()?,
            frame_header: next()?,
            length: next()?,
            bytes_data: next()?,
            tuple_items: next()?,
            string_kind: next()?,
            bytecode_copies: next(),
        })
    }

    /// The offset of an object's type, which ends its header.
    pub fn object_type(&self) -> usize {
        self.length - 8
    }

    /// Since 3.11 a code object holds its bytecode, and one native call runs many frames.
    pub fn is_inlined(&self) -> bool {
        self.entry.is_some()
    }

    /// Zero if the thread has none. Here and below, `read` gives the aligned word at an address.
    pub fn innermost_frame(&self, state: u64, read: &mut impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        let current = field(state, self.current, read)?;
        self.via.map_or(Some(current), |via| field(current, via, read))
    }

    pub fn frame(&self, address: u64, read: &mut impl FnMut(u64) -> Option<u64>) -> Option<RawFrame> {
        let mut field = |offset| field(address, offset, read);
        let role = match (self.entry.map_or(Some(1), &mut field)? as u8, self.marker) {
            (owner, Some(marker)) if usize::from(owner) >= marker => Role::Marker,
            (1.., None) => Role::Entry,
            _ => Role::Inner,
        };
        let instruction = field(self.instruction)?;
        Some(RawFrame {
            previous: field(self.previous)?,
            // From 3.14 on, a reference has a tag in its low bits.
            code: field(self.code)? & !7,
            instruction: if self.is_inlined() { instruction } else { instruction as i32 as u64 },
            role,
            is_running: (self.stack_top.map_or(Some(0), field)? as i32) < 0,
        })
    }

    /// Whether it is a function's, and not the body of a module or a class, or the text given to `exec`.
    pub fn is_function(&self, code: u64, read: &mut impl FnMut(u64) -> Option<u64>) -> Option<bool> {
        const CO_OPTIMIZED: u64 = 1;
        Some(field(code, self.flags, read)? & CO_OPTIMIZED != 0)
    }

    /// Tells a code object from a later one at its address.
    pub fn fingerprint(&self, code: u64, read: &mut impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        let first_line = field(code, self.first_line, read)? as u32;
        let bytecode = if self.is_inlined() { self.length } else { self.bytecode };
        [self.name, self.file, self.line_table, bytecode].into_iter().try_fold(
            u64::from(first_line),
            |hash, offset| {
                Some((hash.rotate_left(29) ^ field(code, offset, read)?).wrapping_mul(0x9e37_79b9_7f4a_7c15))
            },
        )
    }
}

/// Gives the columns of one build's row in turn. A column that it lacks is `None`.
fn columns(table: &str, minor: usize, is_free_threaded: bool) -> Option<impl FnMut() -> Option<usize>> {
    let is_own = |name: &str| {
        name.ends_with('t') == is_free_threaded && name.trim_end_matches('t').parse() == Ok(minor)
    };
    let mut rows = table.lines().map(str::split_ascii_whitespace);
    let mut row = rows.find_map(|mut row| row.next().is_some_and(is_own).then_some(row))?;
    Some(move || row.next()?.parse().ok())
}

/// A field that is narrower than a word comes with what follows it in the upper bits.
fn field(start: u64, offset: usize, read: &mut impl FnMut(u64) -> Option<u64>) -> Option<u64> {
    Some(read(start.checked_add(offset as u64 & !7)?)? >> (8 * (offset % 8)))
}
