//! The unwind rules that one thread of ours has looked up.

use farprof_elf::ElfAddr;
use farprof_unwind::Rule;
use rustc_hash::FxHashMap;

use crate::LoadedModule;

/// About 4 MB. Past this many addresses, the cache starts afresh.
const MAX_ADDRESSES: usize = 440_000;

/// Look-ups are bound by cache misses, so entries are small: few rules are distinct.
#[derive(Default)]
pub(crate) struct Rules {
    /// By the module's id.
    modules: Vec<ModuleRules>,
    addresses: usize,
    distinct: Vec<Rule>,
    distinct_numbers: FxHashMap<Rule, u32>,
}

#[derive(Default)]
struct ModuleRules {
    /// By the address's offset from the module's first.
    numbers: FxHashMap<u32, u32>,
    had_debug_frame: bool,
}

impl Rules {
    #[inline]
    pub fn at(&mut self, module: &LoadedModule, address: ElfAddr) -> Rule {
        let key = u32::try_from(address.0.wrapping_sub(module.first_address.0)).ok();
        let known = self.modules.get(module.id.0 as usize);
        let known = known.filter(|known| known.had_debug_frame == module.has_debug_frame());
        match key.and_then(|key| known?.numbers.get(&key)) {
            Some(number) => self.distinct[*number as usize],
            None if module.elf().is_none() => Rule::Missing,
            None => self.add(module, address, key),
        }
    }

    #[cold]
    fn add(&mut self, module: &LoadedModule, address: ElfAddr, key: Option<u32>) -> Rule {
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
        let rule = module.rule(address);
        let number = *self.distinct_numbers.entry(rule).or_insert_with(|| {
            self.distinct.push(rule);
            self.distinct.len() as u32 - 1
        });
        known.numbers.extend(key.map(|key| (key, number)));
        self.addresses += 1;
        rule
    }
}
