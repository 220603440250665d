//! How much memory the perf rings of one run may pin, all together.
//!
//! The kernel holds an ordinary user to a limit, but not root: there, rings that are too large
//! bring the OOM killer and no error.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Room for a ring of 8 MiB, which holds 128 samples with stacks, and a small one beside it.
const MAX_A_CPU: usize = 9_000_000;
const MAX_IN_ALL: usize = 512_000_000;
/// Rings take at most one part in this many of the memory that is free.
const FREE_MEMORY_SHARE: u64 = 16;

/// In bytes, on a machine with `cpus` CPUs and `free` bytes of memory.
fn allowance(cpus: usize, free: Option<u64>) -> usize {
    let share = free.map_or(usize::MAX, |free| (free / FREE_MEMORY_SHARE) as usize);
    cpus.saturating_mul(MAX_A_CPU).min(MAX_IN_ALL).min(share)
}

/// What rings of these sizes pin: each has a control page too.
pub fn pinned(sizes: &[usize], page: usize) -> usize {
    sizes.iter().map(|size| size + page).sum()
}

/// Halves the largest ring, or the last of several. Returns false if each is one page already.
pub fn shrink(sizes: &mut [usize], page: usize) -> bool {
    let Some(largest) = sizes.iter_mut().max().filter(|size| **size > page) else { return false };
    *largest /= 2;
    true
}

/// Shrinks rings, whose sizes are powers of two, until they pin at most `limit` bytes. Returns
/// whether that is possible.
pub fn fit(sizes: &mut [usize], limit: usize, page: usize) -> bool {
    while pinned(sizes, page) > limit {
        if !shrink(sizes, page) {
            return false;
        }
    }
    true
}

/// The bytes that no ring has taken.
#[derive(Clone)]
pub struct RingBudget(Arc<AtomicUsize>);

/// Keep it for as long as its rings are mapped.
pub struct Lease {
    budget: RingBudget,
    bytes: usize,
}

impl RingBudget {
    pub fn new(cpus: usize, free: Option<u64>) -> Self {
        Self(Arc::new(AtomicUsize::new(allowance(cpus, free))))
    }

    /// Where memory is scarce, rings take half their usual share.
    pub fn for_this_machine() -> Self {
        let free = farprof_sys::scarce_memory().map(|free| free / 2).or_else(farprof_sys::free_memory);
        Self::new(farprof_sys::procfs::online_cpus().len(), free)
    }

    pub fn left(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Takes `bytes`, or what is left if that is less.
    pub fn lease(&self, bytes: usize) -> Lease {
        let bytes = bytes.min(self.left());
        self.0.fetch_sub(bytes, Relaxed);
        Lease { budget: self.clone(), bytes }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;
    /// Task records, samples, stacks at switches, and switches.
    const THREADING: [usize; 4] = [256 * KIB, 8 * MIB, 16 * MIB, 4 * MIB];

    fn fitted<const N: usize>(mut sizes: [usize; N], cpus: usize, free: usize) -> [usize; N] {
        assert!(fit(&mut sizes, allowance(cpus, Some(free as u64)) / cpus, 4 * KIB));
        sizes
    }

    #[test]
    fn the_largest_rings_give_way_first() {
        assert_eq!(fitted([256 * KIB, 8 * MIB], 8, 8000 * MIB), [256 * KIB, 8 * MIB]);
        assert_eq!(fitted(THREADING, 8, 8000 * MIB), [256 * KIB, 4 * MIB, 2 * MIB, 2 * MIB]);
        assert_eq!(fitted(THREADING, 64, 100_000 * MIB), [256 * KIB, 2 * MIB, 2 * MIB, 2 * MIB]);
        assert_eq!(fitted(THREADING, 4, 200 * MIB), [256 * KIB, MIB, MIB, 512 * KIB]);
    }

    #[test]
    fn a_lease_is_given_back_with_its_rings() {
        let budget = RingBudget::new(1, None);
        let leases = [budget.lease(5_000_000), budget.lease(5_000_000)];
        assert_eq!(budget.left(), 0);
        drop(leases);
        assert_eq!(budget.left(), MAX_A_CPU);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn rings_keep_to_all_three_limits(
            pages in prop::collection::vec(0..14u32, 1..5),
            cpus in 1..2000usize,
            free in (20..42u32).prop_map(|bits| 3usize << bits),
            page in prop::sample::select(vec![4 * KIB, 64 * KIB]),
        ) {
            let mut sizes: Vec<usize> = pages.iter().map(|bits| page << bits).collect();
            if fit(&mut sizes, allowance(cpus, Some(free as u64)) / cpus, page) {
                let each = pinned(&sizes, page);
                prop_assert!(each <= 9_000_000 && each * cpus <= 512_000_000 && each * cpus <= free / 16);
            }
            prop_assert!(sizes.iter().all(|size| size.is_power_of_two() && *size >= page));
        }
    }
}
