//! Reads a list of environment variables, and copies one without the shim.

use core::ffi::{CStr, c_char};
use core::slice;

use farprof_shm::kernel;

use crate::os::WORD;

pub type Text = *const c_char;
pub type List = *const Text;

const PRELOAD: &CStr = c"LD_PRELOAD";
const OWN_NAME: &[u8] = b"libfarprof-";
/// A copy that fits is made on the stack. A child of `vfork` would leave a mapping to its parent.
const STACK_WORDS: usize = 512;

/// # Safety
/// `list` is null, or strings followed by null.
pub unsafe fn strings<'a>(list: List) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: as the caller says.
    (0..).map_while(move |index| unsafe {
        (!list.is_null() && !(*list.add(index)).is_null()).then(|| CStr::from_ptr(*list.add(index)))
    })
}

fn value_of<'a>(entry: &'a CStr, name: &CStr) -> Option<&'a CStr> {
    CStr::from_bytes_with_nul(entry.to_bytes_with_nul().strip_prefix(name.to_bytes())?.strip_prefix(b"=")?)
        .ok()
}

/// # Safety
/// As for [`strings`].
pub unsafe fn variable<'a>(variables: List, name: &CStr) -> Option<&'a CStr> {
    // SAFETY: as the caller says.
    unsafe { strings(variables) }.find_map(|entry| value_of(entry, name))
}

unsafe fn preloads<'a>(variables: List) -> impl Iterator<Item = &'a [u8]> + Clone {
    // SAFETY: as for the caller.
    let value = unsafe { variable(variables, PRELOAD) }.unwrap_or_default();
    value.to_bytes().split(|byte| b": ".contains(byte)).filter(|path| !path.is_empty())
}

fn is_shim(path: &[u8]) -> bool {
    path.rsplit(|byte| *byte == b'/').next().is_some_and(|name| name.starts_with(OWN_NAME))
}

/// # Safety
/// As for [`strings`].
pub unsafe fn has_shim(variables: List) -> bool {
    // SAFETY: as the caller says.
    unsafe { preloads(variables) }.any(is_shim)
}

/// Makes the copy in the zeroed words that `room` gives. `None` if the shim is not there.
///
/// # Safety
/// As for [`strings`]. `room` gives as many words as it is asked for.
pub unsafe fn copy_without_shim(variables: List, room: impl FnOnce(usize) -> Option<usize>) -> Option<List> {
    // SAFETY: as the caller says.
    let (entries, paths) = unsafe { has_shim(variables).then(|| (strings(variables), preloads(variables)))? };
    let others = paths.filter(|path| !is_shim(path));
    let entry = (PRELOAD.to_bytes().iter().chain(b"="))
        .chain(others.clone().flat_map(|path| path.iter().chain(b":")));
    // The zeros end both parts.
    let (slots, length) = (entries.clone().count() + 1, entry.clone().count());
    let start = room(slots + length.div_ceil(size_of::<Text>()))? as *mut Text;
    // SAFETY: the memory is long enough for both.
    let (list, text) = unsafe {
        (slice::from_raw_parts_mut(start, slots), slice::from_raw_parts_mut(start.add(slots).cast(), length))
    };
    text[..length - 1].iter_mut().zip(entry).for_each(|(slot, byte): (&mut u8, _)| *slot = *byte);
    let kept = entries.filter(|entry| value_of(entry, PRELOAD).is_none()).map(CStr::as_ptr);
    let new = others.take(1).map(|_| text.as_ptr().cast());
    list.iter_mut().zip(kept.chain(new)).for_each(|(slot, entry)| *slot = entry);
    Some(list.as_ptr())
}

/// Runs `work` with a copy that lacks the shim, or with `variables` if none can be made.
///
/// # Safety
/// As for [`strings`].
#[inline(never)]
pub unsafe fn without_shim<T>(variables: List, work: impl FnOnce(List) -> T) -> T {
    let (mut on_stack, mut mapping) = ([0_usize; STACK_WORDS], None);
    let on_stack = on_stack.as_mut_ptr() as usize;
    let room = |words: usize| {
        if words <= STACK_WORDS {
            return Some(on_stack);
        }
        kernel::reserve(WORD * words).inspect(|start| mapping = Some(*start..start + WORD * words))
    };
    // SAFETY: as the caller says. The copy is not used after `work`.
    unsafe {
        let result = work(copy_without_shim(variables, room).unwrap_or(variables));
        if let Some(mapping) = mapping {
            kernel::unmap(mapping);
        }
        result
    }
}
