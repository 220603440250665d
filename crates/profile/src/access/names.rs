//! Names the labels that a recording stored as stacks: see [`deferred_label`].

use farprof_wire::access::*;
use farprof_wire::{Analysis, Frame, ModuleKind, StackEnd, StackId};
use rustc_hash::FxHashMap;

use crate::names::{Inlined, Locator};
use crate::open::list_key;
use crate::segment::{Segment, Stacks};
use crate::sites::asker;
use crate::{Place, Profile, Result, function_name, is_library};

/// A function with one of these in its name only passes a request on, as `zmalloc` and `sqlite3DbMallocRaw` do.
const WRAPPERS: [&str; 4] = ["malloc", "calloc", "realloc", "memalign"];

/// The function in a block's name, such as `heap:grow@table.c:12`.
pub(crate) fn allocator_of(object: &str) -> Option<&str> {
    let site = object.split_once(':').filter(|(kind, _)| [HEAP, MMAP].contains(kind))?.1;
    site.split('@').next()
}

fn is_wrapper(place: &Place) -> bool {
    let name = place.function.to_lowercase();
    // In a stripped library, the export that it was called under says more than an address does.
    let is_unnamed = place.module.contains(".so") && place.function.starts_with(place.module);
    is_library(place) || is_unnamed || WRAPPERS.iter().any(|wrapper| name.contains(wrapper))
}

fn outwards(stacks: &Stacks, stack: StackId) -> impl Iterator<Item = Frame> {
    let node = |stack: StackId| stacks.nodes.get(stack.0.checked_sub(StackEnd::ROOTS)? as usize);
    let nodes = std::iter::successors(node(stack), move |callee| node(callee.parent));
    nodes.map(|node| stacks.frames[node.frame.0 as usize])
}

impl Profile {
    pub(crate) fn name_data(&mut self) -> Result<()> {
        let is_collected = self.sources.iter().any(|source| source.run.analysis == Analysis::MemoryAccess);
        if !is_collected && !self.has_accesses() {
            return Ok(());
        }
        KEYS.into_iter().for_each(|key| list_key(&mut self.label_keys, key));
        for index in 0..self.segments.len() {
            let mut labels = std::mem::take(&mut self.segments[index].labels);
            let (segment, mut known) = (&self.segments[index], FxHashMap::default());
            let (stacks, mut locator) = (segment.stacks(self)?, Locator::new(self));
            for (key, value) in labels.values_mut().flatten().filter(|label| KEYS.contains(&&*label.0)) {
                let Some((stack, text)) = parse_deferred(value) else { continue };
                let name = known.entry((key.clone(), value.clone())).or_insert_with(|| {
                    let frames = outwards(&stacks, stack);
                    match key == DATA_OBJECT && [HEAP, MMAP].contains(&text) {
                        true => self.block_name(text, segment, frames, &mut locator),
                        false => self.datum_name(key, segment, frames).unwrap_or_else(|| text.to_owned()),
                    }
                });
                value.clone_from(name);
            }
            for labels in labels.values_mut() {
                labels.retain(|(key, value)| key != DATA_FIELD || !value.is_empty());
            }
            self.segments[index].labels = labels;
        }
        Ok(())
    }

    fn block_name(
        &self,
        kind: &str,
        segment: &Segment,
        frames: impl Iterator<Item = Frame>,
        locator: &mut Locator,
    ) -> String {
        let (mut places, mut in_library) = (Vec::new(), Vec::new());
        for frame in frames {
            let first = places.len();
            locator.locate(segment, frame, Inlined::All, |own| places.insert(first, self.names.place(&own)));
            in_library.extend(places[first..].iter().map(is_wrapper));
            if in_library[first..].contains(&false) {
                break;
            }
        }
        let Some(place) = places.get(asker(0..places.len(), &places, &in_library)) else {
            return format!("[{kind}]");
        };
        match place.file.filter(|_| place.line > 0).and_then(|path| path.rsplit('/').next()) {
            Some(file) => format!("{kind}:{}@{file}:{}", place.function, place.line),
            None => format!("{kind}:{}", place.function),
        }
    }

    fn datum_name(
        &self,
        key: &str,
        segment: &Segment,
        mut frames: impl Iterator<Item = Frame>,
    ) -> Option<String> {
        let frame = frames.next()?;
        let module = *self.parts[segment.part].modules.get(&frame.module)?;
        let [name, rest] = self.names.stored(module, ModuleKind::Elf, segment.index, frame.address).1 else {
            return None;
        };
        let (name, rest) = (function_name(name.function.as_deref()?), rest.function.as_deref()?);
        match key {
            DATA_OBJECT => Some(name),
            _ => (!rest.is_empty()).then(|| name + rest),
        }
    }
}
