//! Gives stacks to calls that were only counted, from those that were taken at the same site.
//!
//! Invariant: the shares of a sum add up to it.

use std::hash::{BuildHasher, Hash};
use std::rc::Rc;

use farprof_capture::Unwound;
use farprof_wire::StackEnd;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::rows::{COUNT, Sums};

/// Each table keeps up to twice this many sites. BPF forgets sooner, and then takes a new stack.
const KEPT: usize = 1 << 15;
const MAX_STACKS_A_SITE: usize = 64;

/// Where a call was made, from the narrowest description to the widest.
#[derive(Clone, Copy)]
pub struct Site {
    exact: u64,
    wider: [u64; 2],
}

impl Site {
    pub fn new(exact: impl Hash, wider: [(u32, u64); 2]) -> Self {
        Self { exact: FxBuildHasher.hash_one(exact), wider: wider.map(|key| FxBuildHasher.hash_one(key)) }
    }
}

/// The stacks of the latest round in which a site had any.
#[derive(Default)]
struct Taken {
    round: u64,
    /// They were picked at random. Otherwise they are the round's first calls, which may be unlike the rest.
    are_drawn: bool,
    stacks: Vec<(Rc<Unwound>, Sums)>,
}

/// Forgets what has not been used while [`KEPT`] others were.
struct Recent<T>([FxHashMap<u64, T>; 2]);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Recent<T> {
    fn get(&mut self, key: u64) -> Option<&mut T> {
        if let Some(old) = self.0[1].remove(&key) {
            self.insert(key, old);
        }
        self.0[0].get_mut(&key)
    }

    fn insert(&mut self, key: u64, value: T) {
        if self.0[0].len() >= KEPT {
            self.0[1] = std::mem::take(&mut self.0[0]);
        }
        self.0[0].insert(key, value);
    }
}

#[derive(Default)]
pub struct Sites {
    round: u64,
    exact: Recent<Taken>,
    /// The innermost frames that all of a wider site's stacks share.
    common: Recent<Rc<Unwound>>,
}

impl Sites {
    pub fn next_round(&mut self) {
        self.round += 1;
    }

    pub fn add(&mut self, site: Site, stack: &Rc<Unwound>, sums: Sums, is_drawn: bool) {
        for key in site.wider {
            match self.common.get(key) {
                Some(common) if common == stack => {}
                Some(common) => {
                    let shared =
                        common.frames.iter().zip(&stack.frames).take_while(|(one, other)| one == other);
                    *common = Rc::new(Unwound {
                        frames: shared.map(|pair| *pair.0).collect(),
                        end: StackEnd::Unstated,
                    });
                }
                None => self.common.insert(key, stack.clone()),
            }
        }
        let round = self.round;
        let fresh = || Taken { round, are_drawn: is_drawn, stacks: vec![(stack.clone(), sums)] };
        let Some(taken) = self.exact.get(site.exact) else { return self.exact.insert(site.exact, fresh()) };
        if taken.round != round || is_drawn && !taken.are_drawn {
            *taken = fresh();
        } else if let Some((_, known)) = taken.stacks.iter_mut().find(|known| known.0 == *stack) {
            known.iter_mut().zip(sums).for_each(|(known, more)| *known += more);
        } else if taken.stacks.len() < MAX_STACKS_A_SITE {
            taken.stacks.push((stack.clone(), sums));
        }
    }

    /// Divides `sums` among the site's stacks. It has one share with no stack if none is known.
    pub fn share(&mut self, site: Site, sums: Sums) -> Vec<(Option<Rc<Unwound>>, Sums)> {
        let Some(Taken { stacks, .. }) = self.exact.get(site.exact) else {
            let common = site.wider.into_iter().find_map(|key| self.common.get(key).cloned());
            return vec![(common.filter(|common| !common.frames.is_empty()), sums)];
        };
        let mut shares: Vec<_> =
            stacks.iter().map(|(stack, _)| (Some(stack.clone()), Sums::default())).collect();
        for (metric, sum) in sums.into_iter().enumerate() {
            let is_known = stacks.iter().any(|(_, taken)| taken[metric] > 0);
            let weights =
                stacks.iter().map(|(_, taken)| if is_known { taken[metric] } else { taken[COUNT].max(1) });
            let (whole, mut weighed, mut given) = (weights.clone().map(u128::from).sum::<u128>(), 0, 0);
            for (weight, (_, share)) in weights.zip(&mut shares) {
                weighed += u128::from(weight);
                share[metric] = (u128::from(sum) * weighed / whole) as u64 - given;
                given += share[metric];
            }
        }
        shares.retain(|(_, share)| *share != Sums::default());
        shares
    }
}

#[cfg(test)]
mod tests {
    use farprof_wire::{Frame, ModuleId};
    use proptest::prelude::*;

    use super::*;

    fn stack(addresses: &[u64]) -> Rc<Unwound> {
        let frames = addresses.iter().map(|&address| Frame { module: ModuleId(0), address }).collect();
        Rc::new(Unwound { frames, end: StackEnd::Complete })
    }

    fn site(exact: u8) -> Site {
        Site::new(exact, [(1, 1), (1, 2)])
    }

    #[test]
    fn a_site_with_no_stack_of_its_own_gets_only_the_frames_that_its_neighbours_share() {
        let mut sites = Sites::default();
        assert_eq!(sites.share(site(9), [5, 1, 0, 0]), [(None, [5, 1, 0, 0])]);
        sites.add(site(1), &stack(&[1, 2, 3, 9]), [1; 4], false);
        sites.add(site(2), &stack(&[1, 2, 4, 9]), [1; 4], false);
        assert_eq!(sites.share(site(9), [1; 4])[0].0.as_ref().unwrap().frames, stack(&[1, 2]).frames);
    }

    #[test]
    fn stacks_that_were_drawn_replace_the_first_ones() {
        let mut sites = Sites::default();
        sites.add(site(1), &stack(&[1]), [1; 4], false);
        sites.add(site(1), &stack(&[2]), [10, 1, 0, 0], true);
        sites.add(site(1), &stack(&[3]), [30, 1, 0, 0], true);
        let expected = [(Some(stack(&[2])), [100, 10, 0, 0]), (Some(stack(&[3])), [300, 10, 0, 0])];
        assert_eq!(sites.share(site(1), [400, 20, 0, 0]), expected);
    }

    proptest! {
        #[test]
        fn shares_add_up(
            taken in prop::collection::vec((0..3_u8, 0..5_u64, [0..3_u64, 0..2, 0..1 << 40, 0..2], any::<bool>()), 0..30),
            sums in [0..1_u64 << 60, 0..9, 0..1 << 50, 0..9],
        ) {
            let mut sites = Sites::default();
            for (exact, leaf, sums, is_drawn) in taken {
                sites.add(site(exact), &stack(&[leaf]), sums, is_drawn);
            }
            let shares = sites.share(site(0), sums);
            prop_assert_eq!([0, 1, 2, 3].map(|metric| shares.iter().map(|share| share.1[metric]).sum::<u64>()), sums);
        }
    }
}
