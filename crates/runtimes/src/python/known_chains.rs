//! Picks the callers of a sampled frame from the chains that reads have shown.

use super::chain::{LiveFrame, is_same_path};
use super::history::History;
use super::thread::Thread;

pub struct KnownChains<'a> {
    pub thread: &'a Thread,
    pub history: &'a History,
    pub is_prompt: bool,
}

impl KnownChains<'_> {
    /// Finds a chain that ends with the frame's code at the frame's address, and that `fits`. Gives its frames
    /// from index `start(chain)` on.
    ///
    /// The read that followed the sample is tried first. Then comes the latest stored chain, unless it ran
    /// under a long call that has since returned. Where several brief calls lead to the frame, taking the
    /// latest picks each about as often as it runs.
    pub fn chain_to(
        &self,
        frame: &LiveFrame,
        fits: impl Fn(&[LiveFrame]) -> bool,
        start: impl Fn(&[LiveFrame]) -> usize,
    ) -> Option<Vec<LiveFrame>> {
        let live = &*self.thread.live;
        if self.is_prompt
            && let Some(index) = live.iter().rposition(|other| other.is_same_call(frame))
            && let chain = &live[..=index]
            && fits(chain)
        {
            return Some(chain[start(chain)..].to_vec());
        }

        let long_running = self.thread.long_running(self.is_prompt).len();
        let mut fitting = self.history.chains_to(self.thread.tid, frame).filter_map(|chain| {
            let callers = &chain[..chain.len() - 1];
            // The same function may be called by native code in one chain, and not in the other.
            let is_alike = |(one, other): &(&LiveFrame, &LiveFrame)| {
                one.runs(&other.code) && one.is_entry == other.is_entry
            };
            let shared = callers.iter().zip(live).take_while(is_alike).count();
            // A brief call may have returned since the sample, so only a missing long call counts.
            let has_ended = callers[shared..].iter().any(|frame| frame.code.runs_long());
            let is_ruled_out = has_ended && self.is_prompt || shared < long_running.min(callers.len());
            (!is_ruled_out && fits(chain)).then_some((chain, shared, has_ended))
        });
        let (latest, shared, has_ended) = fitting.next()?;
        // A late read cannot tell which of two long calls was running.
        let differs = |other: &[LiveFrame]| !is_same_path(&other[start(other)..], &latest[start(latest)..]);
        if !self.is_prompt && fitting.any(|(other, _, ended)| (has_ended || ended) && differs(other)) {
            return None;
        }
        // The shared outer calls may have moved to other lines, so those come from the newer read.
        let moved = shared.saturating_sub(1);
        Some(live[..moved].iter().chain(&latest[moved..]).skip(start(latest)).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::super::chain::groups;
    use super::super::code::Code;
    use super::*;

    #[test]
    fn a_stored_chain_keeps_its_native_calls() {
        let codes = [1, 2, 3, 4].map(|id| Rc::new(Code::brief(id)));
        let chain = |length: usize, native: u64| -> Rc<[LiveFrame]> {
            let frame = |code: &Rc<Code>| LiveFrame {
                address: 100 * code.id,
                code: code.clone(),
                offset: 0,
                is_entry: code.id == native,
                in_generator: false,
            };
            codes[..length].iter().map(frame).collect()
        };
        let (mut thread, mut history, stored) = (Thread::new(1), History::default(), chain(4, 2));
        history.remember(1, &stored, 0);
        thread.live = chain(3, 0);
        let known = KnownChains { thread: &thread, history: &history, is_prompt: true };
        assert_eq!(groups(&known.chain_to(&stored[3], |_| true, |_| 0).unwrap()).count(), 2);
    }
}
