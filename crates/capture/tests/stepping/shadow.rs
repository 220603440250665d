//! A shadow stack, kept from the calls and returns that single steps show.

use std::collections::HashMap;

use farprof_capture::Unwound;
use farprof_wire::{Frame, StackEnd};

/// With the last byte of the call instruction.
pub enum Step {
    Call(Frame),
    Return(Frame),
    Other,
}

pub trait Stepper {
    /// From what a sample would have: the registers, and the stack from its pointer up.
    fn sample(&mut self) -> Unwound;
    /// `None` once the program has ended.
    fn step(&mut self) -> Option<Step>;
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub stacks: usize,
    pub whole: usize,
    /// Those with a caller that was not there, or without one that was.
    pub wrong: usize,
    /// The first few that were cut or wrong.
    pub examples: Vec<(&'static str, Unwound)>,
}

impl Verdict {
    /// Unwinds after one step in `stride`. The callers from before the first step show themselves as they are
    /// returned to. Those that never are must be the same in all whole stacks.
    pub fn check(&mut self, program: &mut impl Stepper, steps: usize, stride: usize) {
        let (mut shadow, mut returned_to, mut stacks) = (Vec::new(), Vec::new(), Vec::new());
        for step in 0..steps {
            if step % stride == 0 {
                stacks.push((program.sample(), shadow.clone(), returned_to.len()));
            }
            match program.step() {
                Some(Step::Call(frame)) => shadow.push(frame),
                Some(Step::Return(frame)) if shadow.pop().is_none() => returned_to.push(frame),
                Some(_) => {}
                None => break,
            }
        }
        let mut outer_parts = HashMap::<_, Vec<_>>::new();
        for (stack, shadow, returns) in &stacks {
            let known: Vec<_> = shadow.iter().rev().chain(&returned_to[*returns..]).collect();
            let (callers, is_whole) = (&stack.frames[1..], stack.end == StackEnd::Complete);
            if callers.iter().zip(&known).any(|(found, known)| found != *known)
                || is_whole && callers.len() < known.len()
            {
                self.count_wrong(stack);
            } else if is_whole {
                outer_parts.entry(&callers[known.len()..]).or_default().push(stack);
            } else {
                self.keep("cut", stack);
            }
            self.whole += usize::from(is_whole);
        }
        self.stacks += stacks.len();
        let mut groups: Vec<_> = outer_parts.into_values().collect();
        groups.sort_by_key(Vec::len);
        groups.iter().rev().skip(1).flatten().for_each(|stack| self.count_wrong(stack));
    }

    fn count_wrong(&mut self, stack: &Unwound) {
        self.wrong += 1;
        self.keep("wrong", stack);
    }

    fn keep(&mut self, kind: &'static str, stack: &Unwound) {
        let same = || self.examples.iter().filter(|example| example.0 == kind);
        if same().count() < 8
            && same().all(|example| example.1.frames.last() != stack.frames.last() || kind == "wrong")
        {
            self.examples.push((kind, stack.clone()));
        }
    }
}
