//! Names a sampled frame whose instruction is not in the sample.
//!
//! While the evaluator pushes or pops a frame, it may hold only the frame's address. In call-heavy code that is a
//! tenth of the time. The address tells the function if one function has long been its only tenant.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::code::Code;

/// With the read that must agree too, under 6% of such samples can then go to the wrong one of two tenants.
const MIN_SAMPLES: u32 = 6;
const MAX_ADDRESSES: usize = 1 << 14;

/// By a frame's address: the code of the last sample there, and how many in a row have had it.
#[derive(Default)]
pub struct Tenants(FxHashMap<u64, (Rc<Code>, u32)>);

impl Tenants {
    pub fn sampled(&mut self, address: u64, code: &Rc<Code>) {
        if self.0.len() >= MAX_ADDRESSES {
            self.0.clear();
        }
        match self.0.get_mut(&address) {
            Some((last, samples)) if Rc::ptr_eq(last, code) => *samples = samples.saturating_add(1),
            _ => _ = self.0.insert(address, (code.clone(), 1)),
        }
    }

    pub fn sole(&self, address: u64) -> Option<&Rc<Code>> {
        self.0.get(&address).filter(|(_, samples)| *samples >= MIN_SAMPLES).map(|(code, _)| code)
    }
}
