//! One kind of core's events and top-down tree.

use std::collections::BTreeMap;

use farprof_wire::uarch::Scale;

use crate::Result;
use crate::formula::Formula;
use crate::processor::integer;

/// In [`Event::counters`], the general counters. Intel's fixed ones come above them.
pub(crate) const GENERAL: u64 = u32::MAX as u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    /// `config` and `config1` of `perf_event_attr`.
    pub config: [u64; 2],
    /// A bit for each counter that can count it.
    pub counters: u64,
    /// The first of the registers that can hold `config1`, and how many of them there are.
    pub register: Option<(u64, usize)>,
    /// A period that gives 1,500 samples a second at worst, as Intel's `SampleAfterValue` does.
    pub period: u64,
}

impl Event {
    pub(crate) fn general(config: u64, period: u64) -> Self {
        Self { config: [config, 0], counters: GENERAL, register: None, period }
    }
}

/// A node of the tree.
#[derive(Debug, Clone, PartialEq)]
pub struct Definition {
    pub name: String,
    pub level: u8,
    pub scale: Scale,
    pub description: String,
    pub formula: Result<Formula>,
}

#[derive(Debug, Clone, Default)]
pub struct Model {
    pub name: String,
    /// By name, in capitals.
    pub events: BTreeMap<String, Event>,
    /// In preorder.
    pub nodes: Vec<Definition>,
    /// The event that gives `slots`, and how many each of its counts is.
    pub slots: Option<(String, u32)>,
    /// The event of unhalted cycles.
    pub cycles: String,
    /// What to count in place of an event that a thread cannot have to itself.
    pub replacements: BTreeMap<String, Formula>,
    /// The same, for an event of Intel's metrics register: it cannot be sampled, and hypervisors hide it.
    pub stand_ins: BTreeMap<String, Formula>,
    /// Whether events have Intel's or AMD's fields, which modifiers set.
    pub is_x86: bool,
}

/// `Frontend_Bound` as `frontend-bound`.
pub(crate) fn metric_name(vendor_name: &str) -> String {
    vendor_name.trim().to_lowercase().replace(['_', ' ', ','], "-")
}

/// Each of Intel's modifiers, with the first bit and the width of its field in `config`.
const MODIFIERS: [(&str, u32, u32); 5] =
    [("EQ", 36, 1), ("C", 24, 8), ("E", 18, 1), ("I", 23, 1), ("U", 8, 8)];

impl Model {
    /// An event by its vendor's name, with any of Intel's modifiers, as in `UOPS_RETIRED.MS:c1:e1`.
    pub fn event(&self, name: &str) -> Result<Event> {
        let name = name.to_uppercase();
        let mut parts = name.split(':');
        let base = parts.next().unwrap_or_default();
        let mut event = *self.events.get(base).ok_or_else(|| format!("{} has no event {base}", self.name))?;
        for modifier in parts {
            let field = MODIFIERS.iter().find_map(|&(prefix, first, width)| {
                let value = integer(modifier.strip_prefix(prefix)?).filter(|value| value >> width == 0)?;
                Some((((1_u64 << width) - 1) << first, value << first))
            });
            match (field.filter(|_| self.is_x86), modifier.strip_prefix("OCR_MSR_VAL=").and_then(integer)) {
                (Some((mask, bits)), _) => {
                    event.config[0] = event.config[0] & !mask | bits;
                    // A fixed counter has no such fields.
                    event.counters = if event.counters & GENERAL == 0 { GENERAL } else { event.counters };
                }
                (_, Some(response)) if event.register.is_some() => event.config[1] = response,
                _ => return Err(format!("`:{}` is no modifier of {base}", modifier.to_lowercase())),
            }
        }
        Ok(event)
    }
}
