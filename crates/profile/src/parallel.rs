//! Spreads work over a few threads, each with one state of its own.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Result;

/// Each worker holds a table of weights, so more of them would cost more memory than they save time.
pub const MAX_WORKERS: usize = 8;

/// Visits each item once, and returns at least one state.
pub fn fold<'a, T: Sync, S: Send>(
    items: &'a [T],
    new_state: impl Fn() -> S + Sync,
    visit: impl Fn(&mut S, &'a T) -> Result<()> + Sync,
) -> Result<Vec<S>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut state = new_state();
        while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
            visit(&mut state, item)?;
        }
        Ok(state)
    };
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..workers.min(items.len())).map(|_| scope.spawn(work)).collect();
        let others = others
            .into_iter()
            .map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        std::iter::once(work()).chain(others).collect()
    })
}

/// The answers are in the order of the items.
pub fn map<'a, T: Sync, A: Send>(
    items: &'a [T],
    answer: impl Fn(&'a T) -> Result<A> + Sync,
) -> Result<Vec<A>> {
    let numbered: Vec<_> = items.iter().enumerate().collect();
    let parts = fold(&numbered, Vec::new, |answers, &(index, item)| {
        answers.push((index, answer(item)?));
        Ok(())
    })?;
    let mut answers: Vec<_> = parts.into_iter().flatten().collect();
    answers.sort_by_key(|answer| answer.0);
    Ok(answers.into_iter().map(|answer| answer.1).collect())
}
