//! Launches that wait for their work, and the clock of a device.

use farprof_shm::gpu::OPENCL_LAUNCH;
use rustc_hash::FxHashMap;

/// A program may queue this much work ahead. Launches that CUDA only captures into a graph never get any.
const MAX_WAITING: usize = 1 << 19;
/// After a CUDA launch has had work, it is kept for at least this many others, since a graph has more.
const KEPT_AFTER_WORK: usize = 1 << 14;

/// Holds its latest `N` entries at least, and twice as many at most.
struct Recent<T, const N: usize>([FxHashMap<u64, T>; 2]);

impl<T, const N: usize> Recent<T, N> {
    fn new() -> Self {
        Self(Default::default())
    }

    fn insert(&mut self, id: u64, value: T) {
        if self.0[0].len() >= N {
            self.0.swap(0, 1);
            self.0[0].clear();
        }
        self.0[0].insert(id, value);
    }

    fn remove(&mut self, id: u64) -> Option<T> {
        self.0.iter_mut().find_map(|generation| generation.remove(&id))
    }
}

pub struct Launches<T> {
    waiting: Recent<T, MAX_WAITING>,
    begun: Recent<T, KEPT_AFTER_WORK>,
}

impl<T: Clone> Launches<T> {
    pub fn new() -> Self {
        Self { waiting: Recent::new(), begun: Recent::new() }
    }

    pub fn add(&mut self, id: u64, launch: T) {
        self.waiting.insert(id, launch);
    }

    /// The launch of a piece of work.
    pub fn of_work(&mut self, id: u64) -> Option<T> {
        let launch = self.waiting.remove(id).or_else(|| self.begun.remove(id))?;
        if id & OPENCL_LAUNCH == 0 {
            self.begun.insert(id, launch.clone());
        }
        Some(launch)
    }

    /// Those of OpenCL's whose work has not been reported.
    pub fn unfinished(&self) -> impl Iterator<Item = &T> {
        self.waiting.0.iter().flatten().filter(|(id, _)| *id & OPENCL_LAUNCH != 0).map(|(_, launch)| launch)
    }
}

/// Turns an OpenCL device's times into ours. A command is queued, by the device's clock, during the call
/// that launches it. So each one bounds the offset, which moves only as far as it must, and so follows drift.
#[derive(Default)]
pub struct DeviceClock(Option<i64>);

impl DeviceClock {
    /// What to add to the device's times.
    pub fn offset(&mut self, [before, after]: [u64; 2], queued: u64) -> i64 {
        let [least, most] = [before, after].map(|time| time.wrapping_sub(queued) as i64);
        *self.0.insert(self.0.unwrap_or(least).min(most).max(least))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_graph_keeps_its_launch_and_memory_stays_bounded() {
        let mut launches = Launches::new();
        launches.add(1, 1);
        for id in 2..10 * KEPT_AFTER_WORK as u64 {
            launches.add(id, id);
            launches.add(OPENCL_LAUNCH | id, id);
            assert_eq!([id, OPENCL_LAUNCH | id].map(|id| launches.of_work(id)), [Some(id); 2]);
            assert!(id % 1000 != 0 || launches.of_work(1) == Some(1));
        }
        let held = launches.waiting.0.iter().chain(&launches.begun.0).map(|generation| generation.len());
        assert!(held.sum::<usize>() <= 2 * KEPT_AFTER_WORK);
    }

    #[test]
    fn a_drifting_clock_is_followed_to_within_one_call() {
        let (mut random, mut clock) = (fastrand::Rng::with_seed(1), DeviceClock::default());
        for launch in 0..10_000_u64 {
            let (before, call) = (launch * 100_000, random.u64(1000..50_000));
            let queued = before + random.u64(..call);
            let on_device = (1 << 60) + queued + queued / 10_000;
            let found = on_device.wrapping_add_signed(clock.offset([before, before + call], on_device));
            assert!((before..=before + call).contains(&found));
        }
    }
}
