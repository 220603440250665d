//! The layouts of the objects that lead to a thread's name and to asyncio's tasks.

use core::ops::RangeInclusive;

use crate::{Layout, columns};

#[derive(Clone)]
pub struct ObjectLayout {
    // In a type.
    pub type_name: usize,
    pub basic_size: usize,
    pub type_flags: usize,
    pub dict_offset: usize,
    /// The names of its instances' attributes.
    pub shared_keys: usize,
    // In a dictionary, a set and a weak reference.
    pub dict_keys: usize,
    pub dict_values: usize,
    pub set_mask: usize,
    pub set_table: usize,
    pub referent: usize,
    /// In a frame.
    pub globals: usize,
    /// In a generator or coroutine: its frame, or up to 3.10 a pointer to it.
    pub generator_frame: usize,
    /// In a frame: the end of its stack of values, as a count from 3.10 to 3.13 and otherwise as a pointer.
    pub values_end: usize,
    /// The byte that says whether a generator is suspended, and the values that mean so. It is in the frame
    /// in 3.10. Before that, `values_end` is null unless it is.
    pub state: Option<(usize, RangeInclusive<usize>)>,
}

impl ObjectLayout {
    pub fn of(layout: &Layout) -> Option<Self> {
        let mut next = columns(include_str!("objects.txt"), layout.minor, layout.is_free_threaded)?;
        Some(Self {
            type_name: next()?,
            basic_size: next()?,
            type_flags: next()?,
            dict_offset: next()?,
            shared_keys: next()?,
            dict_keys: next()?,
            dict_values: next()?,
            set_mask: next()?,
            set_table: next()?,
            referent: next()?,
            globals: next()?,
            generator_frame: next()?,
            values_end: next()?,
            state: next().and_then(|state| Some((state, next()?..=next()?))),
        })
    }
}
