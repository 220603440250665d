//! Work for rustc: one generic pipeline, instantiated for many types.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap, VecDeque};
use std::fmt::Debug;
use std::hash::Hash;

fn pipeline<T: Clone + Debug + Hash + Ord + From<u64>>(count: u64) -> String {
    let mut items: Vec<T> = (0..count).map(|number| T::from(number * 7919 % 101)).collect();
    items.sort();
    let mut counts: HashMap<T, usize> = HashMap::new();
    for item in &items {
        *counts.entry(item.clone()).or_default() += 1;
    }
    let mut ordered: BTreeMap<T, usize> = counts.into_iter().filter(|(_, seen)| *seen > 1).collect();
    ordered.remove(&T::from(3));
    let keys: BTreeSet<T> = ordered.keys().rev().step_by(2).cloned().collect();
    let mut heap: BinaryHeap<T> = items.iter().filter(|item| keys.contains(item)).cloned().collect();
    let queue: VecDeque<T> = std::iter::from_fn(|| heap.pop()).take(9).collect();
    format!("{ordered:?} {queue:?}")
}

macro_rules! instantiate {
    ($($name:ident: $field:ty),*) => {
        $(
            #[derive(Clone, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
            struct $name($field, Option<String>);

            impl From<u64> for $name {
                fn from(number: u64) -> Self {
                    Self(number as $field, (number % 3 == 0).then(|| number.to_string()))
                }
            }
        )*

        fn main() {
            let count = std::env::args().count() as u64 * 500;
            $(println!("{}", pipeline::<$name>(count));)*
        }
    };
}

instantiate!(A: u8, B: u16, C: u32, D: u64, E: u128, F: i8, G: i16, H: i32);
