//! Chooses, for each function, the bytes that a jump can safely replace.

use std::ops::Range;

use farprof_elf::{ElfAddr, Machine};
use farprof_unwind::ElfTables;

use crate::arch::{Encoder, decode};
use crate::instruction::{Flow, Operand};
use crate::survey::{Survey, Symbols, code_in};
use crate::trampoline::Hook;

/// A write to another process can be cut short only between pages, so no patch spans two.
const PAGE: u64 = 4096;
/// A landing mark, then an instruction of the greatest length in the last byte of a jump.
const MAX_SITE_BYTES: usize = 4 + 4 + 15;
/// How far a two-byte jump reaches, either way.
const SHORT_REACH: u64 = 126;

/// What to patch.
pub struct Wanted<'a> {
    pub function: &'a dyn Fn(u64) -> bool,
    pub hooks: &'a [(u64, Hook)],
    /// False where a signal handler may throw: the program's unwinder knows no trampoline.
    pub moves_faults: bool,
}

pub(crate) struct Site {
    pub entry: u64,
    /// Where the jump goes, which is after any landing mark.
    pub start: u64,
    /// The file's bytes from `start`, and how many of them move to the trampoline.
    pub code: [u8; MAX_SITE_BYTES],
    pub moved: u8,
    /// Where a short jump at `start` leads to the long one, in the padding nearby.
    pub island: Option<u64>,
    pub hook: Option<Hook>,
}

/// Bytes to write over the binary's code.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Edit {
    pub address: u64,
    pub bytes: Vec<u8>,
    /// What must be there beforehand.
    pub expected: Vec<u8>,
}

pub struct Plan {
    pub(crate) machine: Machine,
    pub(crate) encoder: &'static Encoder,
    /// Sorted. Each has a counter, in this order.
    pub(crate) sites: Vec<Site>,
    /// The wanted functions that have no site: no jump fits, or their first instruction is the top of a loop.
    pub refused: Vec<ElfAddr>,
    /// All that a trampoline must be able to reach.
    pub(crate) reached: Range<u64>,
}

struct Planner<'a> {
    survey: Survey<'a>,
    tables: &'a ElfTables,
    encoder: &'static Encoder,
    wanted: &'a Wanted<'a>,
    reached: Range<u64>,
}

impl Planner<'_> {
    /// A site for a jump of `jump_bytes`, if every instruction under it can be moved.
    fn site(&mut self, index: usize, jump_bytes: usize, moves_calls: bool) -> Option<Site> {
        let (elf, piece) = (self.tables.elf(), &self.survey.pieces[index]);
        let entry = piece.range.start;
        let code = code_in(elf, entry..piece.padding.end);
        let first = decode(elf.machine, code, entry)?;
        let landing = if first.flow == Flow::Landing { first.length } else { 0 };
        let (start, code) = (entry + landing as u64, &code[landing..]);
        let end = start + jump_bytes as u64;
        if self.survey.targets.any_in(entry + 1..end)
            || self.survey.reserved.any_in(entry..end)
            || start / PAGE != (end - 1) / PAGE
            || piece.is_obscure
        {
            return None;
        }
        let (mut covered, mut moved, mut is_live) = (0, 0, true);
        while covered < jump_bytes {
            let instruction = decode(elf.machine, &code[covered..], start + covered as u64)?;
            covered += instruction.length;
            let is_safe = match instruction.flow {
                flow if !is_live => flow == Flow::Padding,
                // It would return into the jump, unless it comes last.
                Flow::Call(_) if !moves_calls || covered < jump_bytes => false,
                Flow::Landing => false,
                _ => instruction.is_movable && (self.wanted.moves_faults || !instruction.may_fault),
            };
            if !is_safe {
                return None;
            }
            if let Flow::Call(to) | Flow::Jump(to) | Flow::Branch(to) = instruction.flow {
                self.reached = self.reached.start.min(to)..self.reached.end.max(to);
            }
            if let Operand::Address(to) | Operand::Memory(to) = instruction.operand
                && self.encoder.must_reach_data
            {
                self.reached = self.reached.start.min(to)..self.reached.end.max(to);
            }
            if is_live {
                (moved, is_live) = (covered, instruction.falls_through());
            }
        }
        let hook = self.wanted.hooks.iter().find(|hook| hook.0 == entry).map(|hook| hook.1);
        let mut site =
            Site { entry, start, code: [0; MAX_SITE_BYTES], moved: moved as u8, island: None, hook };
        site.code[..covered].copy_from_slice(&code[..covered]);
        Some(site)
    }

    /// Keeps later islands off these bytes.
    fn take(&mut self, start: u64, bytes: usize) {
        for address in start..start + bytes as u64 {
            self.survey.reserved.add(address);
        }
    }

    fn long_site(&mut self, index: usize, moves_calls: bool) -> Option<Site> {
        let jump_bytes = self.encoder.jump_bytes;
        let site = self.site(index, jump_bytes, moves_calls)?;
        self.take(site.start, jump_bytes);
        Some(site)
    }

    /// For a function that is jumped into, as glibc's `memmove` is three bytes from its start.
    fn short_site(&mut self, index: usize) -> Option<Site> {
        let ((_, short_bytes), jump_bytes) = (self.encoder.short_jump?, self.encoder.jump_bytes);
        let site = self.site(index, short_bytes, false)?;
        self.take(site.start, short_bytes);
        let (Survey { pieces, targets, reserved, .. }, page) = (&self.survey, site.start / PAGE * PAGE);
        let reach =
            site.start.saturating_sub(SHORT_REACH).max(page)..(site.start + SHORT_REACH).min(page + PAGE);
        let nearby = pieces[pieces.partition_point(|piece| piece.padding.end <= reach.start)..]
            .iter()
            .take_while(|piece| piece.padding.start < reach.end)
            .filter(|piece| !targets.any_in(piece.padding.clone()));
        let island = nearby
            .flat_map(|piece| {
                let end = piece.padding.end.min(reach.end);
                piece.padding.start.max(reach.start)..(end + 1).saturating_sub(jump_bytes as u64)
            })
            .find(|island| !reserved.any_in(*island..island + jump_bytes as u64));
        let Some(island) = island else {
            self.survey.reserved.remove(site.start..site.start + short_bytes as u64);
            return None;
        };
        self.take(island, jump_bytes);
        Some(Site { island: Some(island), ..site })
    }
}

impl Plan {
    /// `None` for a binary in which no function can be found.
    pub fn new(tables: &ElfTables, symbols: Symbols, wanted: &Wanted) -> Option<Self> {
        let (encoder, survey) = (Encoder::of(tables.elf().machine)?, Survey::of(tables, symbols)?);
        let reached = survey.pieces.first()?.range.start..survey.pieces.last()?.range.end;
        let mut planner = Planner { survey, tables, encoder, wanted, reached };
        let (mut sites, mut refused, mut awkward) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..planner.survey.pieces.len() {
            let piece = &planner.survey.pieces[index];
            let entry = piece.range.start;
            if !piece.is_function
                || !((wanted.function)(entry) || wanted.hooks.iter().any(|hook| hook.0 == entry))
            {
                continue;
            }
            if piece.loops {
                refused.push(ElfAddr(entry));
            } else if let Some(site) = planner.long_site(index, false) {
                sites.push(site);
            } else {
                awkward.push((index, entry));
            }
        }
        // A moved call comes last, since its return is mispredicted.
        for (index, entry) in awkward {
            match planner.short_site(index).or_else(|| planner.long_site(index, true)) {
                Some(site) => sites.push(site),
                None => refused.push(ElfAddr(entry)),
            }
        }
        sites.sort_by_key(|site| site.entry);
        Some(Self { machine: tables.elf().machine, encoder, sites, refused, reached: planner.reached })
    }

    /// The functions that are counted, sorted, which is the order of their counters.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = ElfAddr> {
        self.sites.iter().map(|site| ElfAddr(site.entry))
    }

    pub fn counts(&self, entry: ElfAddr) -> bool {
        self.sites.binary_search_by_key(&entry.0, |site| site.entry).is_ok()
    }
}
