//! Packs events into groups that fit a core's counters.
//!
//! Groups take turns on the hardware. The events of one formula should count over the same time, so they share a
//! group where they fit in one, even if an event must then be counted twice.

use crate::Event;
use crate::model::GENERAL;

pub(crate) struct Groups<'a> {
    /// How many general counters a group may take.
    free: usize,
    pub groups: Vec<Vec<(&'a str, Event)>>,
}

/// Whether the kernel could give each event a counter. It serves the choosiest first.
pub(crate) fn fit(events: impl Iterator<Item = Event>, free: usize) -> bool {
    let mut events: Vec<_> = events.collect();
    events.sort_by_key(|event| event.counters.count_ones());
    let mut taken = 0_u64;
    for event in &events {
        let open = event.counters & !taken;
        let sharers = events.iter().filter(|other| other.register == event.register).count();
        if open == 0 || event.register.is_some_and(|(_, registers)| sharers > registers) {
            return false;
        }
        taken |= 1 << open.trailing_zeros();
    }
    (taken & GENERAL).count_ones() as usize <= free
}

impl<'a> Groups<'a> {
    pub fn new(free: usize) -> Self {
        Self { free: free.max(1), groups: Vec::new() }
    }

    /// The group that has all of `events`, if any. Otherwise the first that has `event`.
    pub fn place_of(&self, event: &str, events: &[&str]) -> Option<(usize, usize)> {
        let position = |group: &[(&str, Event)], name: &str| group.iter().position(|own| own.0 == name);
        let has_all = |group: &Vec<_>| events.iter().all(|name| position(group, name).is_some());
        let mut homes = self.groups.iter().position(has_all).into_iter().chain(0..self.groups.len());
        homes.find_map(|home| Some((home, position(&self.groups[home], event)?)))
    }

    /// Returns whether they fit in one.
    pub fn add_together(&mut self, events: &[(&'a str, Event)]) -> bool {
        let lacked_by = |group: &[(&str, Event)]| {
            events
                .iter()
                .filter(|event| group.iter().all(|own| own.0 != event.0))
                .copied()
                .collect::<Vec<_>>()
        };
        let empty = Vec::new();
        let homes = self.groups.iter().chain([&empty]).enumerate().filter_map(|(home, group)| {
            let new = lacked_by(group);
            fit(group.iter().chain(&new).map(|event| event.1), self.free).then_some((home, new))
        });
        let Some((home, new)) = homes.min_by_key(|(home, new)| (new.len(), *home)) else { return false };
        match self.groups.get_mut(home) {
            Some(group) => group.extend(new),
            None if new.is_empty() => {}
            None => self.groups.push(new),
        }
        true
    }

    /// Adds those that no group has yet.
    pub fn add_anywhere(&mut self, events: &[(&'a str, Event)]) {
        for event in events {
            self.add_together(&[*event]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_and_registers_limit_a_group() {
        let on = |counters| Event { counters, ..Event::general(0, 1) };
        let offcore = Event { register: Some((0x1a6, 2)), ..on(0xf) };
        for (events, free, fits) in [
            (vec![on(0xff), on(0xf), on(0xf), on(0xf), on(0x1)], 7, true),
            (vec![on(0xf); 5], 7, false),
            (vec![on(0x1), on(0x1)], 7, false),
            (vec![on(GENERAL), on(GENERAL), on(1 << 34)], 2, true),
            (vec![on(GENERAL); 3], 2, false),
            (vec![offcore; 2], 4, true),
            (vec![offcore; 3], 4, false),
        ] {
            assert_eq!(fit(events.iter().copied(), free), fits, "{events:x?}");
        }
    }

    #[test]
    fn any_formulas_get_groups_that_fit_and_keep_small_ones_whole() {
        let (names, mut random) =
            (Vec::from_iter((0..30).map(|n| n.to_string())), fastrand::Rng::with_seed(1));
        for _ in 0..200 {
            let event =
                |_| Event { counters: [0x1, 0xf, 0xff, 0xff][random.usize(..4)], ..Event::general(0, 1) };
            let all: Vec<_> =
                names.iter().map(String::as_str).zip((0..30).map(event).collect::<Vec<_>>()).collect();
            let mut groups = Groups::new(random.usize(1..8));
            for _ in 0..20 {
                let size = random.usize(1..10);
                let wanted = random.choose_multiple(all.iter().copied(), size);
                let is_whole = groups.add_together(&wanted);
                assert_eq!(is_whole, fit(wanted.iter().map(|event| event.1), groups.free));
                groups.add_anywhere(&wanted);
                let names: Vec<_> = wanted.iter().map(|event| event.0).collect();
                let homes: Vec<_> =
                    names.iter().map(|name| groups.place_of(name, &names).unwrap().0).collect();
                assert!(!is_whole || homes.iter().all(|home| *home == homes[0]));
            }
            assert!(groups.groups.iter().all(|group| fit(group.iter().map(|event| event.1), groups.free)));
        }
    }
}
