//! Picks a chain of frames that a read has shown, for a frame that a sample had.

use super::chain::{LiveFrame, is_same_path};
use super::history::History;
use super::thread::Thread;

pub struct KnownChains<'a> {
    pub thread: &'a Thread,
    pub history: &'a History,
    pub is_prompt: bool,
}

impl KnownChains<'_> {
    /// A chain that ends with the frame's code at its address, and `fits`. It is given from `start` on.
    ///
    /// That is the read which followed the sample, or else the latest that was not under a call which had
    /// ended by then. Where several brief calls lead to the frame, the latest is a fair draw among them.
    pub fn chain_to(
        &self,
        frame: &LiveFrame,
        fits: impl Fn(&[LiveFrame]) -> bool,
        start: impl Fn(&[LiveFrame]) -> usize,
    ) -> Option<Vec<LiveFrame>> {
        let live = &*self.thread.live;
        let index = live.iter().rposition(|other| self.is_prompt && other.is_same_call(frame));
        if let Some(chain) = index.map(|index| &live[..=index]).filter(|chain| fits(chain)) {
            return Some(chain[start(chain)..].to_vec());
        }

        let lasting = self.thread.lasting(self.is_prompt).len();
        let mut fitting = self.history.chains_to(self.thread.tid, frame).filter_map(|chain| {
            let callers = &chain[..chain.len() - 1];
            let shared = callers.iter().zip(live).take_while(|(one, other)| one.runs(&other.code)).count();
            // That a brief call is not in the read says nothing against it.
            let has_ended = callers[shared..].iter().any(|frame| frame.code.lasts());
            let is_ruled_out = has_ended && self.is_prompt || shared < lasting.min(callers.len());
            (!is_ruled_out && fits(chain)).then_some((chain, shared, has_ended))
        });
        let (latest, shared, has_ended) = fitting.next()?;
        // A late read cannot tell which of two long calls was running.
        let differs = |other: &[LiveFrame]| !is_same_path(&other[start(other)..], &latest[start(latest)..]);
        if !self.is_prompt && fitting.any(|(other, _, ended)| (has_ended || ended) && differs(other)) {
            return None;
        }
        // The calls that both have may have moved on to other lines.
        let moved = shared.saturating_sub(1);
        Some(live[..moved].iter().chain(&latest[moved..]).skip(start(latest)).cloned().collect())
    }
}
