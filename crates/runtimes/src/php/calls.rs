//! Pieces together the callers of a frame that no read has shown at its depth.
//!
//! A call always puts its callee's frame at the same distance from its caller's. So the search goes outwards
//! through the calls that have been seen, until it meets the chain that was just read at exactly the right depth.
//! The result is used only if there is just one way to do that.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::code::Code;
use super::stack::LiveCall;
use crate::call_tree::Call;

const MAX_CALLEES: usize = 1 << 16;
const CALLS_PER_CALLEE: usize = 64;
/// Longer paths fit by chance too often.
const MAX_PATH: usize = 6;
const MAX_STEPS: u32 = 512;

struct SeenCall {
    caller: Rc<Code>,
    place: u64,
    distance: u64,
    /// Whether native code lies between.
    is_top: bool,
}

/// By the callee's address, which its entry keeps from being reused.
#[derive(Default)]
pub struct SeenCalls(FxHashMap<*const Code, (Rc<Code>, Vec<SeenCall>)>);

fn is_same_frame(one: &Call<Code>, other: &Call<Code>) -> bool {
    one.depth == other.depth && one.code.as_ref().map(Rc::as_ptr) == other.code.as_ref().map(Rc::as_ptr)
}

impl SeenCalls {
    pub fn learn(&mut self, chain: &[LiveCall]) {
        if self.0.len() >= MAX_CALLEES {
            self.0.clear();
        }
        for (outer, inner) in chain.iter().zip(chain.iter().skip(1)) {
            let (Some(caller), Some(callee)) = (&outer.call.code, &inner.call.code) else { continue };
            let (place, distance) = (outer.call.place, inner.call.depth - outer.call.depth);
            if let Some(site) = caller.site(place).filter(|_| !inner.is_top) {
                site.distance.set(distance);
            }
            let (_, calls) = self.0.entry(Rc::as_ptr(callee)).or_insert_with(|| (callee.clone(), Vec::new()));
            if calls.len() < CALLS_PER_CALLEE
                && !calls.iter().any(|call| call.place == place && call.distance == distance)
            {
                calls.push(SeenCall { caller: caller.clone(), place, distance, is_top: inner.is_top });
            }
        }
    }

    fn to(&self, frame: &Call<Code>) -> &[SeenCall] {
        frame.code.as_ref().and_then(|code| self.0.get(&Rc::as_ptr(code))).map_or(&[], |(_, calls)| calls)
    }

    /// The distances at which this frame's function has been called.
    pub fn distances_to(&self, frame: &Call<Code>) -> impl Iterator<Item = u64> {
        self.to(frame).iter().map(|call| call.distance)
    }

    /// The callers of `leaf` within its activation, innermost first. `outer` is the frame that made the native
    /// call, if there is one.
    pub fn callers(
        &self,
        leaf: &Call<Code>,
        outer: Option<&Call<Code>>,
        live: &[LiveCall],
    ) -> Option<Vec<Call<Code>>> {
        // Only that activation of the live chain can be met.
        let start = match outer {
            Some(outer) => live
                .iter()
                .position(|live| is_same_frame(&live.call, outer) && live.call.place == outer.place)
                .map_or(live.len(), |index| index + 1),
            None => 0,
        };
        let length = live.iter().skip(start + 1).take_while(|live| !live.is_top).count() + 1;
        let live = &live[start..live.len().min(start + length)];
        let mut search =
            Search { seen: self, outer, live, path: vec![leaf.clone()], found: Vec::new(), steps: 0 };
        search.extend();
        if search.found.len() == 1 && search.steps < MAX_STEPS { search.found.pop() } else { None }
    }
}

struct Search<'a> {
    seen: &'a SeenCalls,
    outer: Option<&'a Call<Code>>,
    live: &'a [LiveCall],
    /// Innermost first, from the leaf on.
    path: Vec<Call<Code>>,
    found: Vec<Vec<Call<Code>>>,
    steps: u32,
}

impl Search<'_> {
    fn extend(&mut self) {
        let Some(frame) = self.path.last().cloned() else { return };
        self.steps += 1;
        if let Ok(index) = self.live.binary_search_by_key(&frame.depth, |live| live.call.depth)
            && is_same_frame(&self.live[index].call, &frame)
        {
            return self.finish(index);
        } else if self.path.len() > MAX_PATH || self.steps >= MAX_STEPS || self.found.len() > 1 {
            return;
        }
        for call in self.seen.to(&frame) {
            let depth = frame.depth.saturating_sub(call.distance);
            let caller = Call { code: Some(call.caller.clone()), place: call.place, depth };
            if call.is_top {
                if self.outer.is_some_and(|outer| is_same_frame(outer, &caller) && outer.place == call.place)
                {
                    self.finish(0);
                }
            } else if depth > self.outer.map_or(0, |outer| outer.depth) {
                self.path.push(caller);
                self.extend();
                self.path.pop();
            }
        }
    }

    /// The path goes on with the first `count` live frames.
    fn finish(&mut self, count: usize) {
        let outer = self.live[..count].iter().rev().map(|live| &live.call);
        let path: Vec<_> = self.path[1..].iter().chain(outer).cloned().collect();
        let is_same = |other: &&mut Vec<Call<Code>>| {
            other.len() == path.len() && other.iter().zip(&path).all(|(one, other)| is_same_frame(one, other))
        };
        let Some(known) = self.found.iter_mut().find(is_same) else { return self.found.push(path) };
        // The same functions, by calls on other lines.
        for (known, _) in known.iter_mut().zip(&path).filter(|(known, new)| known.place != new.place) {
            known.place = 0;
        }
    }
}
