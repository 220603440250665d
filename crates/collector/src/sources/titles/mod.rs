//! Names each process that has set its title by that title. The kernel gives no record of one, so it polls.

use farprof_sys::clock;
use rustc_hash::FxHashMap;

use crate::MILLISECOND;
use crate::budget::overhead::Chore;
use crate::processes::title::title_of;
use crate::source::{Context, End, Source};

const INTERVAL: u64 = 100 * MILLISECOND;
/// Titles that share fewer words than this are of different roles, and not one role's states.
const MIN_SHARED_WORDS: usize = 2;

#[derive(Default)]
pub struct Titles {
    known: FxHashMap<u32, String>,
    next_reading: u64,
}

/// A title often ends with a state, such as PostgreSQL's `idle` or `SELECT`, which one name for all of the
/// process's samples must not have.
fn lasting_part(known: &str, new: &str) -> String {
    let words = known.split(' ').zip(new.split(' ')).take_while(|(one, other)| one == other);
    let shared: Vec<_> = words.map(|(word, _)| word).collect();
    if shared.len() >= MIN_SHARED_WORDS { shared.join(" ") } else { new.to_owned() }
}

impl Titles {
    fn read(&mut self, cx: &mut Context) {
        let before = clock::own_thread_cpu();
        self.known.retain(|pid, _| cx.sink.tasks().is_alive(*pid));
        for pid in cx.sink.tasks().sampled_processes().collect::<Vec<_>>() {
            let Some(title) = title_of(pid) else { continue };
            let known = self.known.entry(pid).or_default();
            *known = lasting_part(known, &title);
            cx.sink.processes().set_title(pid, known);
        }
        let rest = Chore::TITLES.interval_after(clock::own_thread_cpu() - before);
        self.next_reading = cx.sink.now() + rest.max(INTERVAL);
    }
}

impl Source for Titles {
    /// It sets no deadline: the loop wakes whenever there are new samples to name.
    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.next_reading {
            self.read(cx);
        }
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.read(cx);
    }
}

#[cfg(test)]
mod tests {
    use super::lasting_part;

    #[test]
    fn a_state_is_dropped_and_a_new_role_replaces_the_old() {
        assert_eq!(
            lasting_part("postgres: ann shop idle", "postgres: ann shop SELECT"),
            "postgres: ann shop"
        );
        assert_eq!(lasting_part("nginx: master process", "nginx: worker process"), "nginx: worker process");
    }
}
