//! The unwind rules that one thread of ours has looked up.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use farprof_elf::ElfAddr;
use farprof_unwind::{Followed, Rule, Way};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::LoadedModule;

/// About 4 MB. Past this many addresses, the cache starts afresh.
const MAX_ADDRESSES: usize = 440_000;
const ADDRESS_BYTES: usize = 8;

/// Look-ups are bound by cache misses, so entries are small: few rules are distinct.
#[derive(Default)]
pub(crate) struct Rules {
    /// By the module's id.
    modules: Vec<ModuleRules>,
    addresses: usize,
    distinct: Vec<Rule>,
    distinct_numbers: FxHashMap<Rule, u32>,
    distinct_followed: FxHashSet<Arc<Followed>>,
}

#[derive(Default)]
struct ModuleRules {
    /// By the address's offset from the module's first.
    numbers: FxHashMap<u32, u32>,
    /// The end and number of each row that has been read, by its start. Most of a function is one row, so
    /// this spares many new addresses a search of the tables.
    rows: BTreeMap<u32, (u32, u32)>,
    had_debug_frame: bool,
    /// By the program counter, whether it is a return address, and the way.
    followed: FxHashMap<(u64, bool, Way), Option<Arc<Followed>>>,
    /// The functions whose tables may be wrong.
    doubted: Vec<Range<ElfAddr>>,
}

#[inline]
fn key_of(module: &LoadedModule, address: ElfAddr) -> Option<u32> {
    u32::try_from(address.0.wrapping_sub(module.first_address.0)).ok()
}

impl Rules {
    #[inline]
    pub fn at(&mut self, module: &LoadedModule, address: ElfAddr) -> Rule {
        let key = key_of(module, address);
        let known = self.modules.get(module.id.0 as usize);
        let known = known.filter(|known| known.had_debug_frame == module.has_debug_frame());
        match key.and_then(|key| known?.numbers.get(&key)) {
            Some(number) => self.distinct[*number as usize],
            None if module.elf().is_none() => Rule::Missing,
            None => self.add(module, address, key),
        }
    }

    /// The module's own part, once there is room for more.
    fn of(&mut self, module: &LoadedModule) -> &mut ModuleRules {
        if self.addresses >= MAX_ADDRESSES {
            *self = Self::default();
        }
        let (index, had_debug_frame) = (module.id.0 as usize, module.has_debug_frame());
        if index >= self.modules.len() {
            self.modules.resize_with(index + 1, ModuleRules::default);
        }
        let known = &mut self.modules[index];
        if known.had_debug_frame != had_debug_frame {
            *known = ModuleRules { had_debug_frame, ..ModuleRules::default() };
        }
        known
    }

    fn number_of(&mut self, rule: Rule) -> u32 {
        *self.distinct_numbers.entry(rule).or_insert_with(|| {
            self.distinct.push(rule);
            self.distinct.len() as u32 - 1
        })
    }

    #[cold]
    fn add(&mut self, module: &LoadedModule, address: ElfAddr, key: Option<u32>) -> Rule {
        let known = self.of(module);
        let row = key.and_then(|key| known.rows.range(..=key).next_back().filter(|(_, row)| key < row.0));
        let mut number = match row {
            Some((_, row)) => row.1,
            None => self.read_row(module, address),
        };
        let is_doubted = matches!(self.distinct[number as usize], Rule::Simple { .. } | Rule::General)
            && self.modules[module.id.0 as usize].doubted.iter().any(|bounds| bounds.contains(&address));
        if is_doubted {
            number = self.number_of(Rule::Doubtful);
        }
        self.modules[module.id.0 as usize].numbers.extend(key.map(|key| (key, number)));
        self.addresses += 1;
        self.distinct[number as usize]
    }

    /// Reads the tables, and gives the rule's number.
    fn read_row(&mut self, module: &LoadedModule, address: ElfAddr) -> u32 {
        let (rule, extent) = module.tables().and_then(|tables| tables.rule_with_extent(address)).unzip();
        let rule = rule.unwrap_or_else(|| module.rule(address));
        let (number, known) = (self.number_of(rule), &mut self.modules[module.id.0 as usize]);
        if let Some(extent) = extent
            && let (Some(start), Some(end)) = (key_of(module, extent.start), key_of(module, extent.end))
        {
            known.rows.insert(start, (end, number));
            self.addresses += 2;
        }
        if let Rule::Simple { from_frame_pointer: false, cfa_offset: ..=8, frame_pointer_slot: 0, .. } = rule
        {
            known.doubted.extend(module.tables().and_then(|tables| tables.with_bare_table(address)));
        }
        number
    }

    /// As [`farprof_unwind::ElfTables::follow`].
    pub fn followed(
        &mut self,
        module: &LoadedModule,
        pc: ElfAddr,
        is_return_address: bool,
        way: Way,
    ) -> Option<Followed> {
        let (tables, key) = (module.tables()?, (pc.0, is_return_address, way));
        if let Some(known) = self.of(module).followed.get(&key) {
            return known.as_deref().copied();
        }
        let followed = tables.follow(pc, is_return_address, way);
        let shared = followed.map(|followed| {
            self.distinct_followed.get(&followed).cloned().unwrap_or_else(|| {
                let new = Arc::new(followed);
                self.distinct_followed.insert(new.clone());
                self.addresses += size_of::<Followed>() / ADDRESS_BYTES;
                new
            })
        });
        self.of(module).followed.insert(key, shared);
        self.addresses += size_of_val(&key) / ADDRESS_BYTES + 1;
        followed
    }

    /// From now on, the instructions of the function at `address` go before its table.
    pub fn doubt(&mut self, module: &LoadedModule, address: ElfAddr) -> Option<()> {
        let (bounds, known) = (module.tables()?.function_bounds(address)?, self.of(module));
        known
            .numbers
            .retain(|key, _| !bounds.contains(&ElfAddr(module.first_address.0.wrapping_add((*key).into()))));
        known.doubted.push(bounds);
        Some(())
    }
}
